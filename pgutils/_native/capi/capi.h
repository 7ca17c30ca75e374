// The extension's side of <pgutils/abi.h>.
#pragma once

#include <pgutils/abi.h>

#include <cstring>

#include "group/group.h"

// A handle, for one consumer's pgutils::Group.
struct pgutils::abi::Group {
  std::shared_ptr<pgcore::Group> native;
  // Borrowed. The list of open groups holds it until `native` is closed.
  PyObject* python = nullptr;
  std::vector<int> job_ranks;
  std::string backend;
  int local_rank = 0, local_size = 0;
  GroupInfo info{};
};

namespace pgcore::capi {

namespace api = pgutils::abi;
using Handle = api::Group;

// For the binding, with the GIL. `describe` fills a handle from a pgutils.Group, or returns -1.
PyObject* make_capsule(int (*describe)(PyObject* group, Handle* handle));
// Its methods make and end groups for C++ callers.
void set_server(PyObject* server);
// Both are None after shutdown.
void set_standing(PyObject* world, PyObject* local);
// At exit: lets the threads that are in set-up leave Python, and turns later ones away. Lets the
// callbacks of the works that closing has ended run.
void close_python();

// A caller's stay in the core: it gives up the GIL, if it has it.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

  bool released() const { return saved_ != nullptr; }

  // Only Python's main thread has signals to check.
  Interrupt interrupt = nullptr;

 private:
  PyThreadState* saved_ = nullptr;
};

// In a catch block.
const api::Error* export_error() noexcept;

template <class F>
const api::Error* guarded(F action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception&) {
    return export_error();
  }
}

// A consumer's struct, with zero for the fields that its headers did not have.
template <class Struct>
Struct widen(const Struct* theirs) {
  Struct ours{};
  if (theirs->size >= sizeof ours) return *theirs;
  std::memcpy(&ours, theirs, theirs->size);
  return ours;
}

// The parts of the table that are in calls.cpp and experts.cpp.
void add_calls(api::Api& table);
void add_experts(api::Api& table);

}  // namespace pgcore::capi
