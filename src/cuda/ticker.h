// A thread that looks after something while callers are busy, or wait inside CUDA.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/process.h"

namespace pgcore::cuda {

class Ticker {
 public:
  // Calls `tick` every 25 ms, until that returns false.
  explicit Ticker(std::function<bool()> tick)
      : thread_(start_thread([this, tick = std::move(tick)] {
          while (!sleep() && tick()) {
          }
        })) {}
  ~Ticker() { stop(); }

  // False if it was stopped before.
  bool stop() {
    if (!thread_.joinable()) return false;
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
    return true;
  }

 private:
  bool sleep() {
    std::unique_lock lock(mutex_);
    return wake_.wait_for(lock, std::chrono::milliseconds(25), [&] { return stopping_; });
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace pgcore::cuda
