// One call on a side stream: after what its caller's stream holds, and beside what that gets next.
#pragma once

#include "cuda/streams.h"

namespace pgcore::cuda {

class Aside {
 public:
  void begin(int device, Stream callers, Stream side) {
    const OnDevice on(device_ = device);
    event_ = mark(callers);
    PG_CUDA(cuStreamWaitEvent, side_ = side, event_.get(), 0);
  }
  void end() {
    const OnDevice on(device_);
    PG_CUDA(cuEventRecord, event_.get(), side_);
  }
  void join(Stream waiter) const {
    const OnDevice on(device_);
    PG_CUDA(cuStreamWaitEvent, waiter, event_.get(), 0);
  }
  bool is_completed() const {
    const OnDevice on(device_);
    return has_happened(event_);
  }

 private:
  int device_ = 0;
  Stream side_ = nullptr;
  OwnedEvent event_;
};

}  // namespace pgcore::cuda
