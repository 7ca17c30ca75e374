// A blocking call, for a caller that holds the GIL.
#pragma once

#include <array>
#include <new>

#include "buffers/hold.h"
#include "group/group.h"
#include "upcalls.h"

namespace pgcore::python {

// While the GIL is kept, nothing can take a tensor's memory away. So only a call that gives it up
// pays for holding that.
class KeptGil final : public CallersLock {
 public:
  // `hold` is called before the GIL is given up.
  explicit KeptGil(FunctionRef<void()> hold) : hold_(hold) {}

  void release() override {
    if (thread_) return;
    hold_();
    thread_ = PyEval_SaveThread();
  }
  // Not a destructor: as the interpreter exits, this ends the thread by unwinding its stack.
  void take_back() {
    if (thread_) PyEval_RestoreThread(std::exchange(thread_, nullptr));
  }

 private:
  const FunctionRef<void()> hold_;
  PyThreadState* thread_ = nullptr;
};

// Runs `action(gil)`, which may release it. -1 with a Python exception set, or 0.
template <class F>
int with_kept_gil(FunctionRef<void()> hold, F action) {
  KeptGil gil(hold);
  try {
    action(gil);
  } catch (const std::exception&) {
    gil.take_back();
    set_python_error();
    return -1;
  }
  gil.take_back();
  return 0;
}

// `source` and `owner` own the memory of the input and of the output.
template <class F>
int with_kept_gil(PyObject* source, PyObject* owner, const Keeper& keeper, F action) {
  // Not a std::optional, which GCC clears with a slow string instruction even while it is empty.
  using Pair = std::array<libtorch::Hold, 2>;
  alignas(Pair) std::byte room[sizeof(Pair)];
  Pair* holds = nullptr;
  const Finally let_go([&] {
    if (holds) holds->~Pair();
  });
  const auto hold = [&] {
    holds = new (room) Pair;
    (*holds)[0].take(source);
    if (owner != source) (*holds)[1].take(owner);
  };
  const int status = with_kept_gil(hold, action);
  if (status != 0 && keeper.needed) {
    Py_INCREF(source);
    (*holds)[0].keep_for_good();
  }
  return status;
}

inline void run_with_lock(Group& group, Call& call, CallersLock& lock) {
  call.lock = &lock;
  const Finally forget([&] { call.lock = nullptr; });
  group.run(call);
}

inline int run_blocking(Group& group, Call& call, PyObject* source = Py_None,
                        PyObject* owner = Py_None) {
  return with_kept_gil(source, owner, call.keeper,
                       [&](KeptGil& gil) { run_with_lock(group, call, gil); });
}

inline int run_holding_all(Group& group, Call& call, libtorch::Holds& holds, PyObject* owners) {
  return with_kept_gil([&] { holds.take(owners); },
                       [&](KeptGil& gil) { run_with_lock(group, call, gil); });
}

inline int run_with_sequel(Group& group, Call& call, const Sequel& sequel) {
  return with_kept_gil([] {},
                       [&](KeptGil& gil) {
                         gil.release();
                         group.run(call, sequel);
                       });
}

inline int run_message(Group& group, Message& message, bool receives, PyObject* owner) {
  return with_kept_gil(owner, owner, message.keeper, [&](KeptGil& gil) {
    gil.release();
    receives ? group.receive(message) : group.send(message);
  });
}

}  // namespace pgcore::python
