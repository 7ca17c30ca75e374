#include "shm/rounds.h"

#include "base/helper_thread.h"

namespace pgcore {

std::vector<int> Rounds::missing() const {
  std::vector<int> ranks;
  for (int i = 0; i < size_; ++i) {
    if (!arrived(i)) ranks.push_back(topology_.local()[i]);
  }
  return ranks;
}

std::uint32_t Rounds::started(int index) const {
  const std::uint32_t even = slots_[0][index].round.load(std::memory_order_acquire);
  const std::uint32_t odd = slots_[1][index].round.load(std::memory_order_acquire);
  return std::int32_t(odd - even) > 0 ? odd : even;
}

std::vector<int> Rounds::behind() const {
  const std::uint32_t own = started();
  std::vector<int> ranks;
  for (int i = 0; i < size_; ++i) {
    if (std::int32_t(own - started(i)) > 0) ranks.push_back(topology_.local()[i]);
  }
  return ranks;
}

void Rounds::wait_on_helper(const Health& health) const {
  const auto over = [&] { return complete() || health.broken(); };
  if (!stay_awake_until(over)) {
    while (!over()) health.wakeups().sleep(Waiter::kTick, true, over);
  }
  if (!complete()) throw health.failure();
}

// A peer may arrive and then leave or go on, so its flag is read again after its state.
void Rounds::inspect(const ActiveCall& active) const {
  Health& health = active.waiter.health;
  std::vector<int> gone, ahead;
  for (int rank : missing()) {
    const bool passed = health.passed(rank, active.number), left = health.gone(rank);
    if (arrived(topology_.index_of[rank])) continue;
    if (passed) ahead.push_back(rank);
    if (left) gone.push_back(rank);
  }
  if (!ahead.empty()) {
    std::vector<int> here;
    for (int rank : topology_.local()) {
      if (!std::binary_search(ahead.begin(), ahead.end(), rank)) here.push_back(rank);
    }
    const std::string text =
        cat("ranks disagree on call ", health.journal().calls(), " of group \"", health.name(),
            "\": ", name_ranks(ahead), " launched it on the GPU, while rank ", topology_.rank,
            " made it on the host, as ", describe(active.call), health.last_calls());
    health.raise(Error(ErrorKind::Mismatch, text,
                       active.call.what == Collective::Refusal ? std::vector{topology_.rank}
                                                               : minority({ahead, here})));
  }
  if (!gone.empty()) health.raise(health.peer_error(gone, active.describe()));
  active.check_other_hosts();
}

void Rounds::wait(const ActiveCall& active) const {
  if (on_helper_) return wait_on_helper(active.waiter.health);
  active.call.release_lock();
  const auto ready = [&] { return complete(); };
  const auto look = [&] { inspect(active); };
  const auto words = [&] { return active.describe(); };
  const auto ranks = [&] { return active.late_ranks(missing()); };
  Slot* const slots = slots_[round_ & 1];
  slots[index_].waited_in.store(round_, std::memory_order_relaxed);
  const double start = now();
  if (!active.waiter.block({ready, look, words, true, ranks})) {
    if (const std::vector<int> late = missing(); !late.empty()) active.time_out(late);
  }
  if (active.call.what == Collective::SetUp || topology_.host_count() > 1) return;
  // The last to come is the one that did not have to wait. Across hosts, see LastComer.
  for (int i = 0; i < size_; ++i) {
    if (slots[i].waited_in.load(std::memory_order_relaxed) == round_) continue;
    return active.waiter.health.journal().add_wait(topology_.local()[i], now() - start);
  }
}

// A sender wakes those who sleep here as it finishes its round.
std::size_t Rounds::await_feed(const ActiveCall& active, int index, std::size_t read) const {
  const std::atomic<std::size_t>& written = feed(index).written;
  std::size_t found = 0;
  const auto ready = [&] { return (found = written.load(std::memory_order_acquire)) > read; };
  if (active.waiter.spin(ready)) return found;
  active.call.release_lock();
  Health& health = active.waiter.health;
  const int sender = topology_.local()[index];
  const auto look = [&] {
    if (health.gone(sender) && !ready())
      health.raise(health.peer_error({sender}, active.describe()));
  };
  const auto words = [&] { return active.describe(); };
  const auto ranks = [&] { return std::vector{sender}; };
  if (!active.waiter.block({ready, look, words, true, ranks})) active.time_out({sender});
  return found;
}

}  // namespace pgcore
