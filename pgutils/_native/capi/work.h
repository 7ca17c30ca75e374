// The extension's side of a C++ caller's work.
#pragma once

#include "capi/capi.h"

namespace pgcore::capi {

// Where the works of C++ callers end.
Completions& completions();

// Of a result that the extension allocated.
inline void describe_values(const View& view, const Buffer& memory, api::Result& into) {
  if (!memory.data()) return;
  into.dtype = view.dtype;
  into.data = memory.data();
  into.count = view.count();
}

struct Callback {
  void (*run)(void* argument);
  void* argument;
};

// Runs it here if the work has ended, and otherwise on the callbacks' thread.
void add_callback(api::Work& work, Callback callback);
// Whether any is still to return.
bool callbacks_due();

}  // namespace pgcore::capi

struct pgutils::abi::Work {
  virtual ~Work() = default;
  virtual pgcore::Operation& operation() = 0;
  virtual void wait(double timeout, pgcore::Interrupt interrupt) = 0;
  virtual bool cancel() = 0;
  // The wait of the last owner, which has nobody to throw to.
  virtual void finish(pgcore::Interrupt interrupt) = 0;
  virtual void describe(Result& into) = 0;

  // Before it starts.
  void join(const pgcore::capi::Handle& handle) {
    group = handle.native;
    operation().completion = {&pgcore::capi::completions(), this};
  }

  std::shared_ptr<pgcore::Group> group;
  std::atomic<bool> reported{false};  // a wait has thrown
  std::once_flag described;
  Result result;
  std::vector<pgcore::capi::Callback> callbacks;  // under the lock of callbacks.cpp
};
