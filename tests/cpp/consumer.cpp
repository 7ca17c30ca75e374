// The entry points of the consumer without torch, for ctypes.PyDLL. One translation unit, so that
// the templates compile once.
#include <cstdio>
#include <thread>

#include "calls.h"
#include "experts.h"
#include "failures.h"
#include "waiting.h"

std::map<std::string, Scenario>& scenarios() {
  static auto& all = *new std::map<std::string, Scenario>;
  return all;
}

namespace {

template <class F>
PyObject* entry(F action) {
  try {
    action();
    Py_RETURN_NONE;
  } catch (...) {
    pgutils::set_python_error();
    return nullptr;
  }
}

struct Released {
  ~Released() { PyEval_RestoreThread(state); }
  PyThreadState* state = PyEval_SaveThread();
};

std::function<void()> prepare(const char* name, PyObject* group, PyObject* list) {
  Numbers args;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    args.push_back(PyLong_AsLongLong(PyList_GetItem(list, i)));
  }
  return [scenario = scenarios().at(name), g = pgutils::AnyGroup(group).group, args] {
    scenario(g, args);
  };
}

struct Background {
  explicit Background(std::function<void()> task)
      : thread([this, task] {
          try {
            task();
          } catch (...) {
            error = std::current_exception();
          }
        }) {}
  void join() {
    thread.join();
    if (error) std::rethrow_exception(error);
  }
  std::exception_ptr error;
  std::thread thread;
};

// A runtime's static object, which joins its threads after the interpreter has gone.
struct AtExit {
  ~AtExit() {
    for (auto& background : threads) {
      try {
        background->join();
      } catch (const pgutils::Error& error) {
        std::printf("thread ended with: %s\n", error.what());
      }
    }
    if (!kept) return;
    std::printf("after Python: world is %s\n", pgutils::get_world_pg() ? "set" : "null");
    std::printf("after Python: %s\n", thrown<pgutils::Error>([&] { kept->barrier(); }).what());
    std::printf("after Python: %s\n", thrown<pgutils::Error>([&] { kept->split(0); }).what());
  }
  std::vector<std::unique_ptr<Background>> threads;
  std::shared_ptr<pgutils::Group> kept;
} g_exit;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

PyObject* load() {
  return entry([] { pgutils::import_api(); });
}

// "gil": here, with the GIL. "released": here, without. "thread": on a C++ thread, while this one
// keeps the GIL throughout. "free_thread": the same, with the GIL free.
PyObject* run(const char* name, const char* how, PyObject* group, PyObject* args) {
  return entry([&] {
    const std::function<void()> task = prepare(name, group, args);
    const std::string mode = how;
    std::optional<Released> released;
    if (mode == "released" || mode == "free_thread") released.emplace();
    mode == "gil" || mode == "released" ? task() : Background(task).join();
  });
}

PyObject* start(const char* name, PyObject* group, PyObject* args) {
  return entry(
      [&] { g_exit.threads.push_back(std::make_unique<Background>(prepare(name, group, args))); });
}

PyObject* join() {
  return entry([] {
    const std::unique_ptr<Background> last = std::move(g_exit.threads.back());
    g_exit.threads.pop_back();
    const Released released;
    last->join();
  });
}

PyObject* keep_world() {
  return entry([] { g_exit.kept = pgutils::get_world_pg(); });
}

PyObject* init_pg(PyObject* world, PyObject* local) {
  return entry([&] { pgutils::init_pg(world, local); });
}

// Calls `function`. What it raises becomes a C++ exception, and then a Python one again.
PyObject* round_trip(PyObject* function) {
  return entry([&] {
    if (!PyObject_CallNoArgs(function)) pgutils::throw_python_error();
  });
}
}
#pragma GCC visibility pop
