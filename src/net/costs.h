// What each way across hosts costs a rank, in bytes sent. Only their order matters.
#pragma once

#include "net/meeting.h"

namespace pgcore {

// A way for a call's data to ride with a meeting.
struct Ride {
  double cost;
  Crossing crossing;
};

class Costs {
 public:
  // `message` is the number of bytes that take as long as a message's latency.
  Costs(const Topology& topology, std::size_t message);

  // The cheapest meeting in which each host has that many bytes for everyone, or for each other
  // host. If only a root sends or gets them, a direct crossing would be mostly empty messages.
  Ride shown(double bytes, bool rooted) const;
  Ride traded(double bytes, bool rooted) const;
  // One in which a single host has them for everyone.
  Ride announced(double bytes) const;

  // An empty meeting, then stages that each send that many messages and bytes.
  double piped(int stages, double messages, double bytes) const;
  // Reading or copying bytes on a host.
  static double local(double bytes);

 private:
  double together(double messages) const;
  Ride in_rounds(double bytes) const;
  Ride direct(double bytes, double wrapped) const;

  const double hosts_, rounds_, message_;
  const int slot_copies_;  // of a packet, on its way to and from the leaders
};

}  // namespace pgcore
