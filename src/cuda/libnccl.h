// The NCCL that torch has loaded, and one communicator of it. The declarations follow nccl.h.
#pragma once

#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <vector>

#include "call/call.h"
#include "cuda/driver.h"

namespace pgcore::cuda {

// What one rank makes, and all join a communicator with.
using NcclName = std::array<char, 128>;

// A NCCL call that has waited less than this may have a peer that only left after doing its part.
inline constexpr double kNcclGrace = 0.5;

// These throw ErrorKind::Backend.
void load_nccl();
NcclName new_nccl_name();

// NCCL runs a communicator's calls one after the other, whatever their streams, and its kernels
// wait for ever. One thread at a time may call into it, but any may abort.
class Communicator {
 public:
  // Waits for the other ranks, with no deadline.
  void join(const NcclName& name, int rank, int size);

  // These queue work on flat buffers. The first between two ranks waits on the host for both.
  // Sends from rank 0 or receives on rank 1.
  void transfer(bool receives, void* data, std::size_t bytes, Stream stream);
  // An all-reduce, reduce-scatter, reduce, broadcast or all-gather.
  void run(const Call& call);
  // Sends and receives each other rank's part.
  void exchange(const std::vector<View>& sources, const std::vector<View>& targets, Stream stream);

  bool ended() const { return ended_; }
  // Both free it on a thread, since NCCL waits for its graphs to be deleted, and for ranks on its
  // host. The first also ends its kernels; the second waits for a second at most.
  void abort();
  static void destroy(const std::vector<Communicator*>& communicators);

 private:
  // Keeps abort() from freeing it under a call. Throws if it has ended.
  std::unique_lock<std::timed_mutex> hold();

  std::atomic<void*> handle_{nullptr};
  int rank_ = 0;
  std::timed_mutex in_nccl_;
  std::atomic<bool> ended_{false};
};

}  // namespace pgcore::cuda
