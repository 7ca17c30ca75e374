// One collective call, as the caller made it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "call/collectives.h"
#include "call/fusion.h"
#include "call/view.h"

namespace pgcore {

struct ExpertCall;
class Coalesced;

namespace cuda {
struct CustomLaunch;
struct MnnvlBuffer;
}  // namespace cuda

// How an all-reduce moves its data, where pgutils.tp asks for one way.
enum class Transfer : std::uint8_t { Any, Push, UserBuffer, CopyEngine, Mnnvl };

// Polled during a wait, on the caller's thread. True ends the wait with ErrorKind::Interrupt.
using Interrupt = bool (*)();

// A lock that the caller holds and that other threads may need: the interpreter's. Giving it up
// costs a short call much of its time, and getting it back can cost milliseconds.
class CallersLock {
 public:
  // Does nothing the second time.
  virtual void release() = 0;

 protected:
  ~CallersLock() = default;
};

// Whether the owner of a call's input can keep that memory for good. Bytes may then go to other
// hosts from there, though a send cannot be cancelled when the call fails.
struct Keeper {
  bool offered = false;
  mutable bool needed = false;  // the owner reads it once the call has ended

  explicit operator bool() const { return offered; }
  void keep() const { needed = true; }
};

// Lengths along a dim, one for each rank.
struct Sizes {
  bool given = false;
  std::vector<std::int64_t> of;
};

struct Call {
  Collective what = Collective::Barrier;
  ReduceOp op = ReduceOp::SUM;
  Algorithm algorithm = Algorithm::Auto;
  Transfer transfer = Transfer::Any;
  bool follows = false;  // a further step of the caller's last call, with no number of its own
  bool aside = false;    // an asynchronous CUDA call of torch.distributed, on its side stream
  std::int64_t root = 0;
  std::int64_t dim = 0;

  // Views of device memory must be contiguous. An in-place call has `out` equal to `in`. Without
  // `out`, a result is put in `result`, in host memory, and `out` is set to describe it; its
  // `device` then tells where the result belongs.
  View in, out;
  Buffer result;

  // The binding's place for a result that is made on a device, if it can make one.
  void* made = nullptr;

  // The parts of the result, or for reduce_scatter of the input. Filled in when not given.
  Sizes sizes;
  Sizes send_sizes;  // alltoallv only
  Fusion fusion;
  const ExpertCall* experts = nullptr;
  const Coalesced* coalesced = nullptr;
  void* stream = nullptr;                      // a CUstream, for device memory
  const cuda::MnnvlBuffer* mnnvl = nullptr;    // for Transfer::Mnnvl; null means the group's own
  const cuda::CustomLaunch* custom = nullptr;  // a kernel that its caller has set up

  double timeout = -1;            // seconds; negative means the group's
  bool inherits_timeout = false;  // it was the group's when the call was queued
  Interrupt interrupt = nullptr;
  CallersLock* lock = nullptr;  // released unless the call is over within microseconds
  Keeper keeper;
  std::string refusal;  // why, for Collective::Refusal

  bool on_device() const { return in.on_device() || out.on_device(); }
  void release_lock() const {
    if (lock) lock->release();
  }
};

}  // namespace pgcore
