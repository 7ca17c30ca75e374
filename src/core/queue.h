// The order of a group's collectives. Each takes a ticket, and runs when its ticket is served: a
// blocking call on its caller's thread, a queued one on the progress thread or on a thread that
// waits for it.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "core/operation.h"
#include "core/util.h"

namespace pgcore {

class Queue {
 public:
  // `execute` runs a queued call and completes it. It never throws.
  explicit Queue(std::function<void(QueuedCall&)> execute) : execute_(std::move(execute)) {}

  // `tick` is called now and then while earlier calls run. It cannot end the wait, since a ticket
  // must be served, but it can break the group, which ends those calls.
  void acquire(FunctionRef<void()> tick) {
    const std::uint64_t ticket = next_.fetch_add(1);
    if (serving_.load() != ticket) wait_for(ticket, tick);
    holder_.store(pthread_self(), std::memory_order_relaxed);
  }

  void release() {
    holder_.store(0, std::memory_order_relaxed);
    const std::uint64_t following = serving_.fetch_add(1) + 1;
    if (next_.load() != following) notify();
  }

  bool held_here() const { return holder_.load(std::memory_order_relaxed) == pthread_self(); }

  // False once the queue has stopped.
  bool submit(QueuedCall& work);
  bool has_queued_calls() const { return queued_ != 0; }

  // Runs the next queued call here if its turn has come, which spares a hop to the progress thread.
  bool help(Interrupt interrupt);

  // Joins the progress thread, once the queued calls are done.
  void stop();

 private:
  void wait_for(std::uint64_t ticket, FunctionRef<void()> tick);
  void notify();
  bool front_is_due() const { return !calls_.empty() && calls_.front()->ticket == serving_; }
  void serve();

  const std::function<void(QueuedCall&)> execute_;
  std::atomic<std::uint64_t> next_{0}, serving_{0};
  std::atomic<pthread_t> holder_{0};
  std::atomic<int> queued_{0};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<QueuedCall*> calls_;
  std::thread thread_;
  bool stopped_ = false;
};

}  // namespace pgcore
