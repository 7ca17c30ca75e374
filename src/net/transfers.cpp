#include "net/transfers.h"

namespace pgcore {

std::size_t Transfers::first_part(std::size_t bytes) const {
  constexpr std::size_t kMostParts = 3;  // more cost as much as the round trip that they spare
  const std::size_t eager = link_.transport().traits.eager;
  return bytes > kMostParts * eager ? bytes : std::min(bytes, eager);
}

bool Transfers::goes_unasked(std::size_t bytes) const {
  constexpr std::size_t kLongestUsualLimit = 256 << 10;
  const std::size_t eager = link_.transport().traits.eager;
  return eager ? first_part(bytes) <= eager : bytes <= kLongestUsualLimit;
}

void Transfers::refuse(int rank, const char* why) {
  requests_.push_back({rank, false, Request::kFailed, 0, why});
}

void Transfers::send(int rank, const std::byte* data, std::size_t bytes) {
  for (std::size_t part; bytes; data += part, bytes -= part) {
    part = first_part(bytes);
    if (!link_.count_send(rank, part)) return refuse(rank, "it has left the group");
    requests_.push_back(link_.transport().send(rank, channel_, data, part));
  }
}

void Transfers::receive(int rank, std::byte* data, std::size_t bytes) {
  for (std::size_t part; bytes; data += part, bytes -= part) {
    part = first_part(bytes);
    receive_whole(rank, data, part);
  }
}

void Transfers::receive_whole(int rank, std::byte* data, std::size_t bytes) {
  if (link_.closed()) return refuse(rank, "the group is closed");
  requests_.push_back(link_.transport().receive(rank, channel_, data, bytes));
}

bool Transfers::ended() {
  return std::all_of(requests_.rbegin(), requests_.rend(),
                     [&](Request& request) { return link_.transport().ended(request); });
}

void Transfers::wait(const ActiveCall& active) {
  for (Request& request : requests_) {
    wait(active, request);
    if (request.receives) link_.count_receive(request.peer);
  }
  requests_.clear();
}

void Transfers::wait(const ActiveCall& active, Request& request) {
  const auto ready = [&] { return link_.transport().ended(request); };
  if (!active.waiter.spin(ready)) {
    const auto look = [&] { active.check_other_hosts(); };
    const auto words = [&] { return active.describe(); };
    const auto missing = [&] { return active.late_ranks({}); };
    if (!active.waiter.block({ready, look, words, false, missing})) active.time_out({});
  }
  if (request.state == Request::kDone) return;
  // A lost connection mostly means a lost rank, or a group that has broken: find out which.
  Health& health = active.waiter.health;
  active.check_other_hosts();
  link_.survey(active.number);
  active.check_other_hosts();
  health.raise(Error(ErrorKind::Backend,
                     cat("rank ", health.topology().rank, " could not ",
                         request.receives ? "receive from" : "send to", " rank ", request.peer,
                         " in ", active.describe(), ": ", request.failure)));
}

// The requests stay, since a signal handler may do this under a wait for one.
void Transfers::give_up() {
  for (Request& request : requests_) {
    if (!link_.transport().give_up(request)) link_.abandon();
  }
}

}  // namespace pgcore
