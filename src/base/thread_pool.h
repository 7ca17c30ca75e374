// Threads of our own, for a process whose OpenMP runtime is missing or cannot serve.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/threads.h"

namespace pgcore {

class ThreadPool {
 public:
  // This process's. It is never freed, so exit joins nothing; a forked child gets a new one.
  static ThreadPool& get();

  // While one job runs, others get one thread.
  void run(const ThreadJob& job);

 private:
  struct Worker {
    alignas(kApart) std::atomic<bool> busy{false};  // set by the caller, cleared by the worker
    std::atomic<bool> asleep{false};
    const ThreadJob* job = nullptr;
    int count = 0;
    std::mutex mutex;
    std::condition_variable wake;
  };

  explicit ThreadPool(std::uint64_t process) : process_(process) {}
  // How many threads there are now, with the caller's.
  int grow(int threads);
  [[noreturn]] void serve(int index);

  const std::uint64_t process_;
  std::atomic<bool> taken_{false};
  int started_ = 1;
  Worker workers_[kMaxThreads];  // the first is unused: it stands for the caller
};

}  // namespace pgcore
