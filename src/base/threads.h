// Running a large job on the cores that this rank may use.
//
// The threads are those of the OpenMP runtime that the process has loaded, if any: torch's spin
// after each operation, so they are awake, and threads of our own would have to fight them.
#pragma once

#include <vector>

#include "base/util.h"

namespace pgcore {

inline constexpr int kMaxThreads = 32;
// A shorter part of a job takes less time than handing it over.
inline constexpr std::size_t kLeastBytesPerThread = 8 << 10;
// A job that waits for no peer gains from here: starting and joining threads takes some 3 us.
inline constexpr std::size_t kLeastParallelBytes = 64 << 10;

struct ThreadLimits {
  int cores = 1;     // this rank's share of its machine
  int fallback = 0;  // the most threads where no OpenMP runtime says; 0 for no limit
  int forced = 0;    // if not 0, the number of threads, whatever the others say
};

// For the whole process.
void set_thread_limits(const ThreadLimits& limits);

// The CPUs that the calling thread and its helpers may run on.
std::vector<int> allowed_cpus();

// The most threads that a job of the calling thread could have.
int thread_count();
// How many threads a job that reads that many bytes is worth now. Ask once for each job.
int threads_for(std::size_t bytes);

// What the threads of one job are handed. Its body follows it, so that both come with one wait for
// the caller's cache.
struct ThreadJob {
  struct Outcome;

  // Runs it, from the calling thread.
  void run();
  // One thread's part.
  void take_part(int index, int count) const noexcept;

  void (*call_body)(const ThreadJob& job, int index, int count);
  int threads;
  double start = 0;
  Outcome* outcome = nullptr;
};

// Calls `body(index, count)` on `count` threads at once, and returns when all have. `count` is at
// most `threads`, and index 0 is the calling thread. Throws that thread's exception, or else the
// first of any other. A short job captures by value: each reference costs a helper a cache miss.
template <class F>
void run_on_threads(int threads, const F& body) {
  struct alignas(kApart) WithBody : ThreadJob {
    F body;
  };
  const auto call_body = [](const ThreadJob& job, int index, int count) {
    static_cast<const WithBody&>(job).body(index, count);
  };
  WithBody{{call_body, threads}, body}.run();
}

// Where part `index` of `count` starts, if all but the last end at a multiple of `unit`.
constexpr std::size_t part_start(std::size_t total, int index, int count, std::size_t unit = 1) {
  return std::min(total, ceil_div(total, unit) * index / count * unit);
}

// Calls `body(begin, end)` for ranges that cover `items`, in a job that reads that many bytes.
template <class F>
void parallel_for(std::size_t items, std::size_t bytes, const F& body) {
  const int threads = bytes < kLeastParallelBytes || items < 2 ? 1 : threads_for(bytes);
  if (threads == 1) return body(std::size_t{0}, items);
  run_on_threads(std::min<std::size_t>(threads, items), [items, body](int index, int count) {
    body(part_start(items, index, count), part_start(items, index + 1, count));
  });
}

}  // namespace pgcore
