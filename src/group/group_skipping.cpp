// CUDA calls that some ranks make without meeting on the host: see Dispatcher::skips_meeting.
#include "group/group.h"

namespace pgcore {

// No meeting ends without this rank, so a peer that has passed the call has skipped it.
bool Group::peer_skips_meeting(const Call& call) {
  const ActiveCall active{call, calls() + 1, 0, waiter(timeout(call), call.interrupt)};
  const std::vector<int>& ranks = topology_.local();
  const auto skipped = [&] {
    return std::any_of(ranks.begin(), ranks.end(),
                       [&](int rank) { return health_.passed(rank, active.number); });
  };
  const auto late = [&] {
    std::vector<int> found;
    std::copy_if(ranks.begin(), ranks.end(), std::back_inserter(found),
                 [&](int rank) { return health_.call_of(rank) < active.number; });
    return found;
  };
  const auto settled = [&] { return skipped() || late().empty(); };
  // A peer may come and then leave, so they are asked again after their presence.
  const auto look = [&] {
    const std::vector<int> gone = health_.probe(late());
    if (!gone.empty() && !settled() && health_.call_of(gone[0]) < active.number) {
      health_.raise(health_.peer_error(gone, active.describe()));
    }
  };
  const auto words = [&] { return active.describe(); };
  health_.enter(active.number, false);
  health_.wakeups().wake_all();
  try {
    while (!active.waiter.spin(settled) &&
           !active.waiter.block({settled, look, words, false, late})) {
      if (const std::vector<int> absent = late(); !absent.empty()) active.time_out(absent);
    }
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
    throw;
  }
  return skipped();
}

}  // namespace pgcore
