// What a group does for its CUDA dispatcher.
#pragma once

#include "base/util.h"
#include "call/call.h"
#include "sync/health.h"

namespace pgcore::cuda {

// The methods that take a call need the group's queue, which Dispatcher::run holds, and each gives
// the call a number: all ranks must use them alike.
class Owner {
 public:
  virtual Health& health() = 0;
  // Seconds that the call may wait; possibly infinite.
  virtual double timeout(const Call& call) const = 0;

  // Publishes a call that kernels will check, without waiting. Returns its number.
  virtual std::uint64_t announce(const Call& call) = 0;
  // Meets all ranks. Throws a Mismatch error, with the group usable, if they disagree.
  virtual void agree(const Call& call) = 0;
  // Meets only this host's ranks. With several hosts a disagreement breaks the group, and the other
  // hosts find one in the next call that they meet in.
  virtual void agree_locally(const Call& call) = 0;
  // Runs the call on copies in host memory, agreement included, but not `call.fusion`.
  virtual void run_on_host(Call& call) = 0;
  // As run_on_host(), unless all ranks are `able` to use their GPUs. Then it returns true as soon
  // as they agree, with `shape` that of the result if it had to be learnt, and `call.sizes` known.
  virtual bool meet_or_run_on_host(Call& call, bool able, View& shape) = 0;
  // On one host. Waits until all ranks have come to the call that this one is about to make; true
  // as soon as one has announced it in place of meeting. It gives the call no number.
  virtual bool peer_skips_meeting(const Call& call) = 0;
  // Lets `action` make collective calls of its own on the group, from this thread.
  virtual void lend_queue(FunctionRef<void()> action) = 0;

  // Any thread: as Mailbox::tell, and as a wait takes in what has come.
  virtual bool tell(int peer, const void* note, std::size_t bytes) = 0;
  virtual void take_mail() = 0;

 protected:
  ~Owner() = default;
};

}  // namespace pgcore::cuda
