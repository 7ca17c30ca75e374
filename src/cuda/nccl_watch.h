// NCCL's kernels wait for ever. This gives those of collectives a deadline, and ends them when the
// group breaks.
#pragma once

#include <deque>

#include "base/stopwatch.h"
#include "call/signature.h"
#include "cuda/libnccl.h"
#include "cuda/streams.h"
#include "cuda/ticker.h"
#include "sync/health.h"
#include "sync/shown_wait.h"

namespace pgcore::cuda {

class NcclWatch {
 public:
  // `communicator` is null if it is torch's.
  NcclWatch(Health& health, int device, std::shared_ptr<Communicator> communicator);
  ~NcclWatch() { stop(false); }

  // Runs `enqueue`, which puts the call on its stream.
  void run(const Call& call, double timeout, bool captured, FunctionRef<void()> enqueue);
  // Breaks the group if a wait of that length has lost a peer, or is over its time.
  void inspect(const std::string& call, double waited, double timeout);
  // Of the last call that was captured, whose replays are not watched here; negative if none was.
  double graph_timeout() const { return graph_timeout_; }
  void stop(bool abort);

 private:
  struct Pending {
    OwnedEvent end;  // null while NCCL is still being called
    Summary summary;
    double timeout;
    std::uint64_t number;
  };

  bool forget_ended();
  bool watch();
  void abort_communicator();

  Health& health_;
  const int device_;
  const std::shared_ptr<Communicator> communicator_;
  std::atomic<double> graph_timeout_{-1};

  std::mutex mutex_;
  std::deque<Pending> pending_;
  std::uint64_t calls_ = 0;

  // The watcher calls no driver, which a stuck kernel can block. The poller does that.
  ShownWait shown_;
  Stopwatch clock_;
  std::uint64_t oldest_ = 0;
  double since_ = 0;  // when that call was first seen to be the oldest
  Ticker watcher_, poller_;
};

}  // namespace pgcore::cuda
