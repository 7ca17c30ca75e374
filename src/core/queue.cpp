#include "core/queue.h"

#include "core/process.h"
#include "shm/waiter.h"

namespace pgcore {

void Queue::wait_for(std::uint64_t ticket, FunctionRef<void()> tick) {
  const auto limit = std::chrono::duration<double>(Waiter::kTick);
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, limit, [&] { return serving_ == ticket; });
    if (serving_ == ticket) return;
    lock.unlock();
    tick();
  }
}

void Queue::notify() {
  // Taking the lock closes the gap between a waiter's last look and its sleep.
  {
    std::lock_guard lock(mutex_);
  }
  changed_.notify_all();
}

bool Queue::submit(QueuedCall& work) {
  {
    std::lock_guard lock(mutex_);
    if (stopped_) return false;
    if (!thread_.joinable()) thread_ = start_thread([this] { serve(); });
    calls_.push_back(&work);
    work.ticket = next_.fetch_add(1);
    ++queued_;
  }
  changed_.notify_all();
  return true;
}

bool Queue::help(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  if (!front_is_due()) return false;
  QueuedCall& work = *calls_.front();
  calls_.pop_front();
  lock.unlock();
  holder_.store(pthread_self(), std::memory_order_relaxed);
  work.call.interrupt = interrupt;
  execute_(work);
  --queued_;
  release();
  return true;
}

void Queue::serve() {
  for (;;) {
    while (help(nullptr)) {
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return front_is_due() || (stopped_ && calls_.empty()); });
    if (calls_.empty()) return;
  }
}

void Queue::stop() {
  {
    std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

}  // namespace pgcore
