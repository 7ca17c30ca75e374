// The table for C++ callers: errors, the GIL, and the life of groups.
#define PY_SSIZE_T_CLEAN
#include "capi/capi.h"

#include <cxxabi.h>
#include <unistd.h>

#include "capi/work.h"
#include "upcalls.h"

namespace pgcore::capi {

namespace {

// A thread whose group has just been closed leaves Python well within this.
constexpr double kExitPatience = 2;

// Never freed, since a consumer's threads may call in while statics are destroyed.
struct State {
  std::mutex mutex;
  std::shared_ptr<const Handle> standing[2];
  int in_python = 0;
  bool exiting = false;
};
State* g_state = new State;
int (*g_describe)(PyObject*, Handle*) = nullptr;
PyObject* g_server = nullptr;

struct ExportedError : api::Error {
  explicit ExportedError(const pgcore::Error& error) : original(error) {
    static_cast<api::Error&>(*this) = {sizeof(api::Error), original.kind, original.what(),
                                       original.ranks.data(), original.ranks.size()};
  }
  const pgcore::Error original;
};
constexpr api::Error kNoMemory{sizeof(api::Error), ErrorKind::Memory, "out of memory", nullptr, 0};

// PyGILState_Check() says yes to every thread once the interpreter has gone.
bool holds_gil(PyThreadState* mine = PyGILState_GetThisThreadState()) {
  return mine && mine == _PyThreadState_UncheckedGet();
}

// Before 3.14, Python ends a thread that wants the GIL during finalization by unwinding its stack,
// which aborts the process at the first noexcept frame. This parks the thread, as 3.14 does.
template <class F>
auto or_park(F enter_python) {
  try {
    return enter_python();
  } catch (const __cxxabiv1::__forced_unwind&) {
    for (;;) pause();
  }
}

// Runs `action` with the GIL.
template <class F>
const api::Error* set_up(F action) noexcept {
  return guarded([&] {
    if (holds_gil()) return action();
    {
      std::lock_guard lock(g_state->mutex);
      if (g_state->exiting) fail(ErrorKind::Other, "Python is exiting, and every group is closed");
      ++g_state->in_python;
    }
    const PyGILState_STATE before = or_park(PyGILState_Ensure);
    Finally leave([&] {
      PyGILState_Release(before);
      std::lock_guard lock(g_state->mutex);
      --g_state->in_python;
    });
    action();
  });
}

// A new reference to the result of a method of the object that serves set-up.
template <class... Arguments>
PyObject* call_python(const char* method, const char* format, Arguments... arguments) {
  if (!g_server) fail(ErrorKind::Other, "pgutils is still being imported");
  PyObject* const result =
      or_park([&] { return PyObject_CallMethod(g_server, method, format, arguments...); });
  if (!result) python::throw_python_error();
  return result;
}

// Takes over the reference. Null for None.
std::unique_ptr<Handle> to_handle(PyObject* group) {
  Finally drop([&] { Py_DECREF(group); });
  if (group == Py_None) return nullptr;
  auto handle = std::make_unique<Handle>();
  if (g_describe(group, handle.get()) != 0) python::throw_python_error();
  return handle;
}

// With the GIL, under which an open group cannot be freed.
PyObject* python_of(Handle* handle) {
  const Health& health = handle->native->health();
  if (health.closed() || health.forked()) throw health.failure();
  return handle->python;
}

void raise_error(const api::Error* theirs) noexcept {
  const api::Error error = widen(theirs);
  PyObject* const cause = python::take_exception();
  try {
    throw Error(error.kind <= ErrorKind::Interrupt ? error.kind : ErrorKind::Other, error.text,
                {error.ranks, error.ranks + error.rank_count});
  } catch (const std::exception&) {
    python::set_python_error();
  }
  if (!cause) return;
  PyObject* const effect = python::take_exception();
  PyException_SetCause(effect, cause);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(effect)), effect);
  Py_DECREF(effect);
}

void add_errors(api::Api& table) {
  table.free_error = [](const api::Error* error) noexcept {
    if (error != &kNoMemory) delete static_cast<const ExportedError*>(error);
  };
  table.raise_error = raise_error;
  table.fetch_error = []() noexcept {
    return guarded([] {
      if (!PyErr_Occurred()) fail(ErrorKind::Other, "no Python exception is set");
      python::throw_python_error();
    });
  };
}

void add_set_up(api::Api& table) {
  table.from_python = [](PyObject* group, Handle** handle) noexcept {
    return set_up([&] {
      *handle = to_handle(call_python("wrap", "(O)", group ? group : Py_None)).release();
    });
  };
  table.from_c10d = [](const char* name, Handle** handle) noexcept {
    return set_up([&] { *handle = to_handle(call_python("wrap_c10d", "(s)", name)).release(); });
  };
  table.to_python = [](Handle* handle, PyObject** group) noexcept {
    return set_up([&] { *group = Py_NewRef(python_of(handle)); });
  };
  table.init_pg = [](Handle* world, Handle* local) noexcept {
    return set_up([&] {
      Py_DecRef(call_python("init_pg", "OO", python_of(world), local ? python_of(local) : Py_None));
    });
  };
  table.split = [](Handle* whole, const std::int64_t* color, std::int64_t key,
                   Handle** part) noexcept {
    return set_up([&] {
      PyObject* const group = python_of(whole);
      PyObject* const label = color ? PyLong_FromLongLong(*color) : Py_NewRef(Py_None);
      *part = to_handle(call_python("split", "ONL", group, label, (long long)key)).release();
    });
  };
  table.close = [](Handle* handle) noexcept -> const api::Error* {
    const Health& health = handle->native->health();
    if (health.closed() || health.forked()) return nullptr;
    return set_up([&] {
      if (!health.closed()) Py_DecRef(call_python("close", "(O)", handle->python));
    });
  };
}

void add_groups(api::Api& table) {
  table.standing = [](api::Standing which) noexcept {
    std::lock_guard lock(g_state->mutex);
    const std::shared_ptr<const Handle>& handle = g_state->standing[which != api::Standing::World];
    return handle ? new Handle(*handle) : nullptr;
  };
  // Never the last owner of an open group, so this cannot wait.
  table.release_group = [](Handle* handle) noexcept { delete handle; };
  table.info = [](Handle* handle) noexcept -> const api::GroupInfo* {
    const Topology& topology = handle->native->topology();
    handle->info = {sizeof(api::GroupInfo),  topology.rank,       topology.size,
                    handle->local_rank,      handle->local_size,  handle->job_ranks.data(),
                    handle->backend.c_str(), handle->native.get()};
    return &handle->info;
  };
  table.is_closed = [](Handle* handle) noexcept { return handle->native->health().closed(); };
  table.timeout = [](Handle* handle) noexcept { return handle->native->timeout(); };
  table.set_timeout = [](Handle* handle, double seconds) noexcept {
    return guarded([&] {
      if (!(seconds > 0)) {
        fail(ErrorKind::Value, "timeout=", seconds, " is not valid: use a positive time, or inf");
      }
      handle->native->set_timeout(seconds);
    });
  };
  table.synchronize = [](Handle* handle) noexcept {
    return guarded([&] { handle->native->synchronize(WithoutGil().interrupt); });
  };
  table.abort = [](Handle* handle, const char* reason) noexcept {
    const WithoutGil nogil;
    return guarded([&] { handle->native->abort(reason); });
  };
}

}  // namespace

WithoutGil::WithoutGil() {
  PyThreadState* const mine = PyGILState_GetThisThreadState();
  if (!mine) return;
  static thread_local const bool is_main = python::on_main_thread();
  if (is_main) interrupt = python::check_signals;
  if (holds_gil(mine)) saved_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  if (saved_) or_park([&] { PyEval_RestoreThread(saved_); });
}

const api::Error* export_error() noexcept {
  try {
    return new ExportedError(current_error());
  } catch (const std::bad_alloc&) {
    return &kNoMemory;
  }
}

PyObject* make_capsule(int (*describe)(PyObject*, Handle*)) {
  static api::Api table{};
  table.size = sizeof table;
  table.major = api::kMajor;
  table.minor = api::kMinor;
  add_errors(table);
  add_set_up(table);
  add_groups(table);
  add_calls(table);
  add_experts(table);
  g_describe = describe;
  // A child has none of the threads that were in set-up.
  pthread_atfork([] { g_state->mutex.lock(); }, [] { g_state->mutex.unlock(); },
                 [] {
                   g_state->in_python = 0;
                   g_state->mutex.unlock();
                 });
  return PyCapsule_New(&table, api::kCapsule, nullptr);
}

void set_server(PyObject* server) { Py_XSETREF(g_server, Py_NewRef(server)); }

void set_standing(PyObject* world, PyObject* local) {
  std::shared_ptr<const Handle> handles[] = {to_handle(Py_NewRef(world)),
                                             to_handle(Py_NewRef(local))};
  std::lock_guard lock(g_state->mutex);
  std::swap(handles, g_state->standing);
}

void close_python() {
  const WithoutGil nogil;
  std::unique_lock lock(g_state->mutex);
  g_state->exiting = true;
  for (const double end = now() + kExitPatience;
       (g_state->in_python > 0 || callbacks_due()) && now() < end;) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
}

}  // namespace pgcore::capi
