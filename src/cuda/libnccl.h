// The NCCL that torch has loaded, and one communicator of it. The declarations follow nccl.h.
#pragma once

#include <array>
#include <atomic>
#include <future>
#include <mutex>

#include "cuda/driver.h"

namespace pgcore::cuda {

// What one rank makes, and all join a communicator with.
using NcclName = std::array<char, 128>;

// These throw ErrorKind::Backend.
void load_nccl();
NcclName new_nccl_name();

// The NCCL calls of all this process's groups that are under way. Freeing memory would wait for
// them.
inline std::atomic<long> g_nccl_calls{0};

// NCCL runs a communicator's calls one after the other, whatever their streams, and its kernels
// wait for ever. One thread at a time may call into it, but any may abort.
class Communicator {
 public:
  // Null until join(); and for good if it is torch's, which keeps torch's ways.
  explicit Communicator(void* handle = nullptr) : handle_(handle) {}

  // Waits for the other of two ranks, with no deadline.
  void join(const NcclName& name, int rank);
  // Sends from rank 0 or receives on rank 1. The first waits on the host until both have called.
  void transfer(bool receives, void* data, std::size_t bytes, Stream stream);
  // Keeps abort() from freeing it under a call.
  std::unique_lock<std::timed_mutex> hold() { return std::unique_lock(in_nccl_); }

  bool owned() const { return handle_ != nullptr; }
  bool ended() const { return ended_; }
  // Both free it on a thread, since NCCL waits for its graphs to be deleted, and for ranks on its
  // host. The first also ends its kernels.
  void abort();
  std::future<void> destroy();

 private:
  std::atomic<void*> handle_;
  std::timed_mutex in_nccl_;
  std::atomic<bool> ended_{false};
};

}  // namespace pgcore::cuda
