#include "net/costs.h"

namespace pgcore {

namespace {

// A meeting's messages are read only when all have come. Past this, they have left the cache.
constexpr double kCachedBytes = 256 << 10;

double out_of_cache(double bytes) { return Costs::local(3 * std::max(0.0, bytes - kCachedBytes)); }

Ride cheaper(Ride a, Ride b) { return b.cost < a.cost ? b : a; }

}  // namespace

Costs::Costs(const Topology& topology, std::size_t message)
    : hosts_(topology.host_count()),
      rounds_(Meeting::round_count(topology.host_count())),
      message_(message),
      slot_copies_(topology.widest > 1 ? 2 : 0) {}

// Memory is some four times as fast as a network.
double Costs::local(double bytes) { return bytes / 4; }

// Messages that go out together share their time on the wire, but not the processor's.
double Costs::together(double messages) const { return message_ * (1 + 0.75 * (messages - 1)); }

Ride Costs::in_rounds(double bytes) const {
  const double copies = local((1 + slot_copies_) * bytes) + out_of_cache(bytes);
  return {rounds_ * message_ + bytes + copies, Crossing::InRounds};
}

// `wrapped` bytes are copied into messages.
Ride Costs::direct(double bytes, double wrapped) const {
  const double copies = local(wrapped + slot_copies_ * bytes) + out_of_cache(bytes);
  return {together(hosts_ - 1) + bytes + copies, Crossing::Direct};
}

Ride Costs::shown(double bytes, bool rooted) const {
  const double all = (hosts_ - 1) * bytes;
  return rooted ? in_rounds(all) : cheaper(in_rounds(all), direct(all, bytes));
}

Ride Costs::traded(double bytes, bool rooted) const {
  const Ride passed_on = in_rounds(rounds_ * hosts_ / 2 * bytes);
  const double all = (hosts_ - 1) * bytes;
  return rooted ? passed_on : cheaper(passed_on, direct(all, all));
}

Ride Costs::announced(double bytes) const { return in_rounds(rounds_ * bytes); }

double Costs::piped(int stages, double messages, double bytes) const {
  return in_rounds(0).cost + stages * (together(messages) + bytes);
}

}  // namespace pgcore
