// What the hardware allows a collective: `limits CPU...` prints JSON with a cache line's round trip
// from the first CPU to each other one, the time in which the second reads what the first has just
// written, and the rate at which the first 1, 2, 4, ... CPUs copy.
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

constexpr int kBatches = 7;
using Clock = std::chrono::steady_clock;

// Runs batch(thread) on each CPU at once; gives the median over batches of the slowest's seconds.
template <class Batch>
double median_seconds(const std::vector<int>& cpus, Batch batch) {
  std::atomic<std::size_t> arrived{0};
  std::vector<std::vector<double>> seconds(kBatches + 1, std::vector<double>(cpus.size()));
  std::vector<std::thread> threads;
  for (std::size_t thread = 0; thread < cpus.size(); ++thread) {
    threads.emplace_back([&, thread] {
      cpu_set_t set;
      CPU_ZERO(&set);
      CPU_SET(cpus[thread], &set);
      if (sched_setaffinity(0, sizeof set, &set) != 0) {
        std::perror("cannot pin a thread");
        std::_Exit(1);
      }
      for (std::size_t round = 0; round < seconds.size(); ++round) {
        for (++arrived; arrived < (round + 1) * cpus.size();) std::this_thread::yield();
        const auto start = Clock::now();
        batch(thread);
        seconds[round][thread] = std::chrono::duration<double>(Clock::now() - start).count();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::vector<double> slowest;
  for (int round = 1; round <= kBatches; ++round) {  // round 0 warms up
    slowest.push_back(*std::max_element(seconds[round].begin(), seconds[round].end()));
  }
  std::sort(slowest.begin(), slowest.end());
  return slowest[kBatches / 2];
}

double round_trip_ns(int first, int second) {
  constexpr int kTrips = 20'000;
  alignas(128) static std::atomic<std::size_t> turn;
  turn = 0;
  const double seconds = median_seconds({first, second}, [](std::size_t thread) {
    for (int trip = 0; trip < kTrips; ++trip) {
      while (turn.load(std::memory_order_acquire) != thread) {
      }
      turn.store(1 - thread, std::memory_order_release);
    }
  });
  return seconds / kTrips * 1e9;
}

// Through one place after another, which the prefetcher does best with.
double handover_us(int first, int second, std::size_t bytes) {
  constexpr int kPlaces = 8, kTurns = 64;
  alignas(128) static std::atomic<std::size_t> turn;
  turn = 0;
  std::vector<char> places(kPlaces * bytes), own[2];
  std::vector<double> reads;
  median_seconds({first, second}, [&](std::size_t thread) {
    own[thread].resize(bytes, 1);
    for (int step = 0; step < kTurns; ++step) {
      char *const place = &places[step % kPlaces * bytes], *const mine = own[thread].data();
      while (turn.load(std::memory_order_acquire) != thread) {
      }
      const auto start = Clock::now();
      std::memcpy(thread ? mine : place, thread ? place : mine, bytes);
      if (thread) reads.push_back(std::chrono::duration<double>(Clock::now() - start).count());
      turn.store(1 - thread, std::memory_order_release);
    }
  });
  std::sort(reads.begin(), reads.end());
  return reads[reads.size() / 2] * 1e6;
}

// Counts bytes read plus bytes written.
double copy_gbs(const std::vector<int>& cpus) {
  const std::size_t bytes = (std::size_t{1} << 29) / cpus.size();  // together, past any cache
  std::vector<std::vector<char>> buffers(cpus.size());
  const double seconds = median_seconds(cpus, [&](std::size_t thread) {
    buffers[thread].resize(2 * bytes, 1);  // in the warm-up, so near this thread's CPU
    std::memcpy(buffers[thread].data(), buffers[thread].data() + bytes, bytes);
  });
  return 2.0 * bytes * cpus.size() / seconds / 1e9;
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<int> cpus;
  for (int i = 1; i < argc; ++i) cpus.push_back(std::atoi(argv[i]));
  std::printf("{\"round_trip_ns\": [");
  for (std::size_t i = 1; i < cpus.size(); ++i) {
    std::printf("%s%.1f", i > 1 ? ", " : "", round_trip_ns(cpus[0], cpus[i]));
  }
  std::printf("], \"handover_us\": {");
  for (std::size_t bytes = 4 << 10; cpus.size() > 1 && bytes <= 64 << 10; bytes *= 16) {
    std::printf("%s\"%zu\": %.2f", bytes > 4 << 10 ? ", " : "", bytes,
                handover_us(cpus[0], cpus[1], bytes));
  }
  std::printf("}, \"copy_gbs\": {");
  for (std::size_t n = 1; n <= cpus.size(); n *= 2) {
    std::printf("%s\"%zu\": %.1f", n > 1 ? ", " : "", n, copy_gbs({&cpus[0], &cpus[0] + n}));
  }
  std::printf("}}\n");
}
