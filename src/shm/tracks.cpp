#include "shm/tracks.h"

#include <set>

namespace pgcore {

Tracks::Work Tracks::divide(const ActiveCall& active, int count, std::size_t length) {
  for (int number = further_.size() + 1; number < count; ++number) {
    further_.push_back(std::make_unique<Further>(rounds_, number));
  }
  return {active, *this, further_.data(), ++job_, length, count};
}

// With fewer threads than tracks, each takes its tracks in order. That cannot deadlock: every rank
// is working on the lowest track that it has not finished.
void Tracks::Work::take_part(int thread, int threads, Body body) const {
  try {
    for (int number = thread; number < count; number += threads) {
      const Strip strip{part_start(length, number, count, kUnit),
                        part_start(length, number + 1, count, kUnit)};
      if (number == 0) {
        body(active, tracks.first_, strip);
        continue;
      }
      Further& own = *further[number - 1];
      own.rounds.set_on_helper(thread != 0);
      body(active, own.track, strip);
      own.finished.store(job, std::memory_order_release);
      own.rounds.wake_sleepers();
    }
    if (thread == 0) tracks.await_helpers(active, count);
  } catch (...) {
    active.waiter.health.fail_midway(current_error());  // which ends the other tracks' waits
    throw;
  }
}

void Tracks::await_helpers(const ActiveCall& active, int count) const {
  const auto end = further_.begin() + count - 1;
  const auto ready = [&] {
    bool all = true;  // with no early exit, so that the cache misses overlap
    for (auto track = further_.begin(); track != end; ++track) {
      all &= (*track)->finished.load(std::memory_order_acquire) == job_;
    }
    return all;
  };
  if (active.waiter.spin(ready)) return;
  active.call.release_lock();

  const auto behind = [&] {
    std::set<int> ranks;
    for (auto track = further_.begin(); track != end; ++track) {
      for (int rank : (*track)->rounds.behind()) ranks.insert(rank);
    }
    return std::vector<int>(ranks.begin(), ranks.end());
  };
  const auto rounds_started = [&] {
    std::uint32_t sum = 0;
    for (auto track = further_.begin(); track != end; ++track) sum += (*track)->rounds.started();
    return sum;
  };
  // A peer may finish and then leave, so its flags are read again after its state.
  const auto look = [&] {
    Health& health = active.waiter.health;
    for (int rank : behind()) {
      if (!health.gone(rank)) continue;
      if (const std::vector<int> late = behind(); std::count(late.begin(), late.end(), rank)) {
        health.raise(health.peer_error({rank}, active.describe()));
      }
    }
  };
  const auto words = [&] { return active.describe(); };
  for (std::uint32_t before = rounds_started();
       !active.waiter.block({ready, look, words, true, behind});) {
    const std::vector<int> late = behind();
    const std::uint32_t after = rounds_started();
    if (after == before && !late.empty()) active.time_out(late);
    before = after;
  }
}

}  // namespace pgcore
