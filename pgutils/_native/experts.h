// What experts.pxi needs of the core, and Cython cannot say.
#pragma once

#include "blocking.h"
#include "call/experts.h"
#include "cuda/dispatcher.h"
#include "group/group.h"

namespace pgcore::python {

// `inputs` is a list of what owns the caller's memory.
inline int run_holding(Group& group, Call& call, PyObject* inputs) {
  if (call.on_device()) return run_blocking(group, call);
  libtorch::Holds holds;
  return run_holding_all(group, call, holds, inputs);
}

inline ExpertFault* watch_for_faults(Group& group, pgkernel::Status* spare) {
  return &group.gpu().watch(*spare).expert_fault;
}

inline void raise_fault(Group& group, const ExpertFault& fault) {
  group.health().check();
  group.health().raise(expert_error(fault));
}

}  // namespace pgcore::python
