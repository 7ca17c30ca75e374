#include "base/threads.h"

#include <sched.h>

#include <exception>

#include "base/openmp.h"
#include "base/process.h"
#include "base/thread_pool.h"

namespace pgcore {

namespace {

// A change of affinity, or a runtime that has been loaded, is noticed within this time.
constexpr double kLookAgain = 0.1;

// Threads that start late were asleep, or have no core. One thread then takes the next jobs, until
// those have taken a few times as long as was lost: that bounds the cost of trying again.
constexpr double kLateFrom = 15e-6;
constexpr double kAloneBytesPerLostSecond = 4 * 10e9;
constexpr double kMostAloneBytes = 256 << 20;

std::atomic<int> g_cores{1}, g_fallback{0}, g_forced{0};

// What a calling thread knows of its helpers.
struct Caller {
  double next_look = 0;
  std::uint64_t process = 0;
  int cpus = 1;
  const OpenMp* openmp = nullptr;
  bool openmp_runs = false;
  std::size_t alone_bytes = 0;
  bool in_job = false;

  void look_around() {
    const double time = now();
    if (time < next_look && process == this_process()) return;
    next_look = time + kLookAgain;
    process = this_process();
    cpus = allowed_cpus().size();
    openmp = OpenMp::find();
    openmp_runs = openmp && OpenMp::can_run();
  }
  int cores() const { return std::min(cpus, g_cores.load(std::memory_order_relaxed)); }
};

thread_local Caller t_caller;

// Asks for all the lines of a job and its body at once.
void fetch(const void* job) {
  constexpr std::size_t kLongestJob = 256;
  for (std::size_t at = 0; at < kLongestJob; at += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(job) + at));
  }
}

// The whole team starts, even for fewer threads: GNU's runtime ends those that a region leaves out,
// and torch's next operation would have to start them again.
void join_team(void* argument) {
  fetch(argument);
  const ThreadJob& job = *static_cast<const ThreadJob*>(argument);
  const OpenMp& openmp = *OpenMp::find();
  const int index = openmp.thread_index(), count = std::min(job.threads, openmp.thread_count());
  if (index < count) job.take_part(index, count);
}

}  // namespace

void set_thread_limits(const ThreadLimits& limits) {
  g_cores = limits.cores;
  g_fallback = limits.fallback;
  g_forced = limits.forced;
  t_caller.next_look = 0;
}

std::vector<int> allowed_cpus() {
  constexpr int kMostCpus = 8192;  // Linux's own limit
  cpu_set_t mask[kMostCpus / CPU_SETSIZE] = {};
  sched_getaffinity(0, sizeof mask, mask);
  if (const OpenMp* const openmp = OpenMp::find()) {
    for (int cpu : openmp->places()) CPU_SET_S(cpu, sizeof mask, mask);
  }
  std::vector<int> cpus;
  for (std::size_t cpu = 0, count = CPU_COUNT_S(sizeof mask, mask); cpus.size() < count; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask)) cpus.push_back(cpu);
  }
  return cpus;
}

int thread_count() {
  Caller& caller = t_caller;
  // A thread of ours works while the caller's threads compute, and the cores are theirs.
  if (caller.in_job || t_background) return 1;
  if (const int forced = g_forced.load(std::memory_order_relaxed)) {
    return std::min(forced, kMaxThreads);
  }
  caller.look_around();
  const int wanted =
      caller.openmp ? caller.openmp->team_size() : g_fallback.load(std::memory_order_relaxed);
  return std::min({caller.cores(), wanted ? wanted : kMaxThreads, kMaxThreads});
}

int threads_for(std::size_t bytes) {
  const int threads = std::min<std::size_t>(bytes / kLeastBytesPerThread, thread_count());
  if (threads < 2) return 1;
  std::size_t& alone = t_caller.alone_bytes;
  if (bytes > alone || g_forced.load(std::memory_order_relaxed)) return threads;
  alone -= bytes;
  return 1;
}

// Helpers write it only if something is amiss, so it stays in the caller's cache.
struct ThreadJob::Outcome {
  std::exception_ptr own_error, error;
  std::atomic<bool> failed{false};
  double late = 0;  // seconds, of the last thread
};

void ThreadJob::take_part(int index, int count) const noexcept {
  fetch(this);
  if (index == count - 1) {
    if (const double late = now() - start; late >= kLateFrom) outcome->late = late;
  }
  bool& in_job = t_caller.in_job;
  in_job = true;
  try {
    call_body(*this, index, count);
  } catch (...) {
    if (index == 0) outcome->own_error = std::current_exception();
    if (!outcome->failed.exchange(true)) outcome->error = std::current_exception();
  }
  in_job = false;
}

void ThreadJob::run() {
  Caller& caller = t_caller;
  if (threads < 2 || caller.in_job) return call_body(*this, 0, 1);
  caller.look_around();
  Outcome ended;
  threads = std::min(threads, kMaxThreads);
  start = now();
  outcome = &ended;
  // A team larger than this rank's share would take its neighbours' cores.
  const int team = caller.openmp_runs ? caller.openmp->team_size() : 0;
  if (threads <= team && team <= caller.cores()) {
    caller.openmp->run(join_team, this);
  } else {
    ThreadPool::get().run(*this);
  }
  caller.alone_bytes = std::min(ended.late * kAloneBytesPerLostSecond, kMostAloneBytes);
  if (ended.error) std::rethrow_exception(ended.own_error ? ended.own_error : ended.error);
}

}  // namespace pgcore
