#include "base/thread_pool.h"

#include <unistd.h>

#include <system_error>

#include "base/helper_thread.h"
#include "base/process.h"

namespace pgcore {

ThreadPool& ThreadPool::get() {
  static std::atomic<ThreadPool*> current{nullptr};
  ThreadPool* pool = current.load(std::memory_order_acquire);
  if (pool && pool->process_ == this_process()) return *pool;
  ThreadPool* const fresh = new ThreadPool(this_process());
  if (current.compare_exchange_strong(pool, fresh)) return *fresh;
  delete fresh;
  return *pool;
}

int ThreadPool::grow(int threads) {
  try {
    for (; started_ < threads; ++started_) {
      start_thread([this, index = started_] { serve(index); }).detach();
    }
  } catch (const std::system_error&) {  // at the limit of threads: the job makes do with fewer
  }
  return started_;
}

void ThreadPool::run(const ThreadJob& job) {
  if (taken_.exchange(true, std::memory_order_acquire)) return job.take_part(0, 1);
  Finally give_back([&] { taken_.store(false, std::memory_order_release); });
  const int count = std::min(job.threads, grow(job.threads));
  for (int index = 1; index < count; ++index) {
    workers_[index].job = &job;
    workers_[index].count = count;
    workers_[index].busy.store(true, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with the sleeper's two steps
  for (int index = 1; index < count; ++index) {
    if (Worker& worker = workers_[index]; worker.asleep.load(std::memory_order_relaxed)) {
      std::lock_guard lock(worker.mutex);
      worker.wake.notify_one();
    }
  }
  job.take_part(0, count);
  const auto done = [&] {
    bool busy = false;  // with no early exit, so that the cache misses overlap
    for (int index = 1; index < count; ++index) {
      busy |= workers_[index].busy.load(std::memory_order_acquire);
    }
    return !busy;
  };
  while (!stay_awake_until(done)) usleep(50);
}

void ThreadPool::serve(int index) {
  Worker& worker = workers_[index];
  const auto has_job = [&] { return worker.busy.load(); };
  for (;;) {
    if (!stay_awake_until(has_job)) {
      std::unique_lock lock(worker.mutex);
      worker.asleep = true;
      worker.wake.wait(lock, has_job);
      worker.asleep = false;
    }
    worker.job->take_part(index, worker.count);
    worker.busy.store(false, std::memory_order_release);
  }
}

}  // namespace pgcore
