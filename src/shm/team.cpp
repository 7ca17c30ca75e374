#include "shm/team.h"

namespace pgcore {

std::string Turn::describe() const { return cat("call ", number, ", ", pgcore::describe(call)); }

void Turn::time_out(const std::vector<int>& waited_for) const {
  Health& health = waiter.health;
  std::vector<int> late;
  if (health.topology().host_count() > 1) {
    // The rank that this one waits for may itself be waiting for another.
    late = health.wire().survey(number);
    check_other_hosts();
    for (int rank : health.topology().local()) {
      if (health.call_of(rank) < number) late.push_back(rank);
    }
    std::sort(late.begin(), late.end());
  }
  health.raise(health.timeout_error(late.empty() ? waited_for : late, describe(), waiter.timeout));
}

void Turn::check_other_hosts() const {
  Health& health = waiter.health;
  if (const std::vector<int> left = health.left_before(number); !left.empty()) {
    health.raise(health.peer_error(left, describe()));
  }
}

std::vector<int> Team::missing() const {
  std::vector<int> ranks;
  for (int i = 0; i < size_; ++i) {
    if (!arrived(i)) ranks.push_back(topology_.local()[i]);
  }
  return ranks;
}

// A peer may arrive and then leave or go on, so its flag is read again after its state.
void Team::inspect(const Turn& turn) const {
  Health& health = turn.waiter.health;
  std::vector<int> gone, ahead;
  for (int rank : missing()) {
    const bool passed = health.passed(rank, turn.number), left = health.gone(rank);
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
        cat("ranks disagree on call ", turn.number, " of group \"", health.name(),
            "\": ", name_ranks(ahead), " launched it on the GPU, while rank ", topology_.rank,
            " made it on the host, as ", describe(turn.call), health.last_calls());
    health.raise(Error(ErrorKind::Mismatch, text,
                       turn.call.what == Collective::Refusal ? std::vector{topology_.rank}
                                                             : minority({ahead, here})));
  }
  if (!gone.empty()) health.raise(health.peer_error(gone, turn.describe()));
  turn.check_other_hosts();
}

void Team::wait(const Turn& turn) const {
  turn.call.release_lock();
  const auto ready = [&] { return complete(); };
  const auto look = [&] { inspect(turn); };
  const auto words = [&] { return cat(name_ranks(missing()), " in ", turn.describe()); };
  if (turn.waiter.block({ready, look, words, true})) return;
  if (const std::vector<int> late = missing(); !late.empty()) turn.time_out(late);
}

}  // namespace pgcore
