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
  NcclWatch(Health& health, int device, void* communicator);
  ~NcclWatch() { stop(false); }

  // Runs `enqueue`, which puts the call on its stream, unless the communicator is gone.
  void run(const Call& call, double timeout, bool captured, FunctionRef<void()> enqueue);
  // Breaks the group if a wait of that length has lost a peer, or is over its time.
  void inspect(const std::string& call, double waited, double timeout);
  // Of the last call that was captured, whose replays are not watched here; negative if none was.
  double graph_timeout() const { return graph_timeout_; }
  void stop(bool abort);
  bool aborted() const { return communicator_.ended(); }

 private:
  struct Pending {
    OwnedEvent end;  // null while NCCL is still being called
    Summary summary;
    double timeout;
  };

  bool watch();
  void look();

  Health& health_;
  const int device_;
  Communicator communicator_;
  std::atomic<double> graph_timeout_{-1};

  std::mutex mutex_;
  std::deque<Pending> pending_;

  // The watcher's.
  ShownWait shown_;
  Stopwatch clock_;
  double since_ = 0;  // when the oldest call was first seen to be that
  Ticker watcher_;
};

}  // namespace pgcore::cuda
