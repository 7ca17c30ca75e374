// Carries failures both ways between a group and its kernels, which can only read and write a page
// of host memory.
#pragma once

#include <optional>

#include "cuda/kernel_waits.h"
#include "cuda/ticker.h"
#include "sync/health.h"

namespace pgcore::cuda {

class Monitor {
 public:
  // Starts a thread that watches the peers while the caller is busy, or waits inside CUDA.
  Monitor(Health& health, Status& status);
  ~Monitor() { stop(); }

  // Breaks the group if a kernel has failed.
  void check() {
    if (failed()) pass_on();
  }
  // The same, where no call is about to raise the error, and perhaps none ever will.
  void check_and_warn();
  // Ends every wait of this rank's kernels, now and later.
  void abort() { __atomic_store_n(&status_.abort, 1, __ATOMIC_RELAXED); }
  // Afterwards only its deadline ends a kernel's wait, unless it was aborted.
  void stop();

 private:
  bool failed() const {
    return __atomic_load_n(&status_.failure, __ATOMIC_ACQUIRE) || experts_failed();
  }
  bool experts_failed() const {
    return __atomic_load_n(&status_.expert_fault.kind, __ATOMIC_ACQUIRE);
  }
  bool watch();
  void pass_on();
  Error mismatch() const;
  Error failure_with(int peer) const;
  std::vector<int> absent() const;

  Health& health_;
  Status& status_;
  std::optional<KernelWaits> waits_;  // until the watcher ends
  Ticker watcher_;
};

}  // namespace pgcore::cuda
