#include "net/meeting.h"

namespace pgcore {

namespace {

// About the longest message. Only what is used of it takes room.
constexpr std::size_t kMessageBytes = 1 << 20;
// What all ranks together can show each other without knowing sizes, and the least for one rank,
// which holds a shape.
constexpr std::size_t kShownBytes = 128 << 10, kLeastCapacity = 384;

// A message is an envelope, then packets. Each is a label, then its bytes, padded to a label's.
struct Envelope {
  std::uint64_t digest;
  std::uint32_t bytes;
  std::uint32_t agreed : 1;  // whether all that its sender has heard from have that digest
  LastComer::Mark least_wait : LastComer::kBits;
};
struct Label {
  std::int32_t from, to;
  std::uint64_t bytes;
};
static_assert(2 * sizeof(Label) <= Packet::kWrapping && sizeof(Envelope) <= Packet::kWrapping);

std::size_t wrapped_bytes(const Packet& packet) {
  return sizeof(Label) + round_up(packet.bytes, sizeof(Label));
}

std::size_t wrapped_bytes(const std::vector<Packet>& packets) {
  std::size_t bytes = 0;
  for (const Packet& packet : packets) bytes += wrapped_bytes(packet);
  return bytes;
}

std::byte* wrap(const Packet& packet, std::byte* to) {
  const Label label{packet.from, packet.to, packet.bytes};
  std::memcpy(to, &label, sizeof label);
  copy_bytes(to + sizeof label, packet.data, packet.bytes);
  return to + wrapped_bytes(packet);
}

void wrap(const std::vector<Packet>& packets, std::byte* to) {
  for (const Packet& packet : packets) to = wrap(packet, to);
}

bool is_power_of_two(int number) { return (number & (number - 1)) == 0; }

[[noreturn]] void refuse_damaged(int sender) {
  fail(ErrorKind::Backend, "rank ", sender, " sent a damaged part of a collective");
}

}  // namespace

int Meeting::round_count(int hosts) {
  int count = 0;
  while (1 << count < hosts) ++count;
  return count;
}

// A message holds what half of the hosts have for one other.
Meeting::Meeting(Link& link, const Topology& topology, Rounds& rounds)
    : topology_(topology),
      rounds_(rounds),
      hosts_(topology.host_count()),
      paired_(is_power_of_two(hosts_)),
      capacity_(std::max(kLeastCapacity, round_down(kShownBytes / topology.size, kLine))),
      room_(std::max(kMessageBytes / (hosts_ / 2),
                     topology.widest * (capacity_ + Packet::kWrapping))),
      message_bytes_(round_up(sizeof(Envelope) + hosts_ / 2 * room_, kLine)),
      direct_bytes_(round_up(sizeof(Envelope) + room_, kLine)),
      sends_(link, Channel::Meeting),
      rests_sent_(link, Channel::Rest),
      rests_(link, Channel::Rest) {
  if (!leads()) return;
  const std::size_t row = round_count(hosts_) * message_bytes_;
  round_outboxes_ = link.allocate(row);
  direct_outboxes_ = link.allocate(hosts_ * direct_bytes_);
  std::byte* for_rounds = link.allocate(2 * row);
  std::byte* const for_others = link.allocate(hosts_ * direct_bytes_);
  for (int index = 0; index < 2 * hosts_; ++index) {
    const int distance = index % hosts_;
    Inbox inbox{{link, Channel::Meeting}, for_others + distance * direct_bytes_, direct_bytes_};
    if (distance && is_power_of_two(distance)) {
      inbox.data = std::exchange(for_rounds, for_rounds + message_bytes_);
      inbox.bytes = message_bytes_;
    }
    inboxes_.push_back(inbox);
  }
  for (int step = 1; step < hosts_; step *= 2) expect(parity_, step);
}

std::size_t Meeting::room_for_a_rank() const {
  return topology_.widest > 1 ? kSlotBytes : hosts_ * room_;
}

int Meeting::distance(int from_host, int to_host) const {
  if (paired_) return from_host ^ to_host;
  return to_host - from_host + (to_host < from_host ? hosts_ : 0);
}

int Meeting::distance_to(const Packet& packet) const {
  return distance(topology_.host, topology_.host_of[packet.to]);
}

// The leader that this one sends to, for a direction of 1, or receives from, for -1.
int Meeting::leader(int distance, int direction) const {
  const int here = topology_.host;
  const int host = paired_ ? here ^ distance : (here + hosts_ + direction * distance) % hosts_;
  return topology_.hosts[host][0];
}

void Meeting::expect(int parity, int distance) {
  Inbox& box = inbox(parity, distance);
  box.receive.receive_whole(leader(distance, -1), box.data, box.bytes);
}

// Writes the envelope before that many bytes of packets.
void Meeting::seal(std::byte* message, std::size_t bytes, bool agreed) const {
  const Envelope envelope{digest_, std::uint32_t(bytes), agreed, last_comer_.least()};
  std::memcpy(message, &envelope, sizeof envelope);
}

void Meeting::send(int distance, const std::byte* message) {
  const std::size_t bytes = sizeof(Envelope) + load_bytes<Envelope>(message).bytes;
  const std::size_t first = sends_.first_part(bytes);
  sends_.send(leader(distance, 1), message, first);
  rests_sent_.send(leader(distance, 1), message + first, bytes - first);
  if (is_power_of_two(distance)) expect(1 - parity_, distance);
}

// Whether its sender agrees. The message is whole once `rests_` have come.
bool Meeting::receive(const ActiveCall& active, int distance) {
  Inbox& box = inbox(parity_, distance);
  box.receive.wait(active);
  const auto envelope = load_bytes<Envelope>(box.data);
  const std::size_t bytes = sizeof envelope + envelope.bytes, first = sends_.first_part(bytes);
  if (bytes > box.bytes) refuse_damaged(leader(distance, -1));
  last_comer_.hear(envelope.least_wait);
  rests_.receive(leader(distance, -1), box.data + first, bytes - first);
  return envelope.agreed && envelope.digest == digest_;
}

void Meeting::unwrap_inbox(int distance) {
  const std::byte* const message = inbox(parity_, distance).data;
  unwrap(message + sizeof(Envelope), load_bytes<Envelope>(message).bytes, leader(distance, -1));
}

void Meeting::unwrap(const std::byte* from, std::size_t bytes, int sender) {
  for (std::size_t at = 0; at < bytes; at += wrapped_bytes(packets.back())) {
    if (bytes - at < sizeof(Label)) refuse_damaged(sender);
    const auto label = load_bytes<Label>(from + at);
    if (label.bytes > bytes - at - sizeof label || label.from < 0 || label.from >= topology_.size ||
        label.to < Packet::kEveryone || label.to >= topology_.size) {
      refuse_damaged(sender);
    }
    packets.push_back({label.from, label.to, from + at + sizeof label, label.bytes});
  }
}

bool Meeting::collect(ActiveCall& active) {
  last_comer_.enter(active);
  if (rounds_.size() == 1) return true;
  const std::size_t bytes = leads() ? 0 : wrapped_bytes(packets);
  if (bytes) wrap(packets, rounds_.outgoing(bytes));
  const bool agreed = rounds_.round(active, bytes);
  for (int index = 1; agreed && leads() && index < rounds_.size(); ++index) {
    unwrap(rounds_.incoming(index), rounds_.incoming_bytes(index), topology_.local()[index]);
    last_comer_.hear_local(active, index);
  }
  return agreed;
}

// Wraps the packets that leave in that round, and forgets those that are not needed here any more.
// One for a rank takes the steps that add up to its distance. One for everyone doubles its reach.
std::size_t Meeting::load_for_round(std::byte* message, int step) {
  const int here = topology_.host;
  std::byte* to = message + sizeof(Envelope);
  std::size_t bytes = 0, kept = 0;
  for (const Packet& packet : packets) {
    const bool to_all = packet.to == Packet::kEveryone;
    const bool leaves = to_all ? distance(topology_.host_of[packet.from], here) + step < hosts_
                               : distance_to(packet) & step;
    if (leaves) {
      bytes += wrapped_bytes(packet);
      if (sizeof(Envelope) + bytes > message_bytes_) refuse_damaged(packet.from);
      to = wrap(packet, to);
    }
    if (to_all || !leaves) packets[kept++] = packet;
  }
  packets.resize(kept);
  return bytes;
}

bool Meeting::cross_in_rounds(const ActiveCall& active, bool agreed) {
  std::byte* message = round_outboxes_;
  for (int step = 1; step < hosts_; step *= 2, message += message_bytes_) {
    seal(message, agreed ? load_for_round(message, step) : 0, agreed);
    send(step, message);
    agreed &= receive(active, step);
    rests_.wait(active);
    if (agreed) unwrap_inbox(step);
  }
  return agreed || cross_directly(active, false, true);
}

// Wraps the packets for the host at that distance, which are the last, and forgets them.
std::size_t Meeting::load_for_host(std::byte* message, int host_distance) {
  std::size_t bytes = 0;
  for (; !packets.empty() && distance_to(packets.back()) == host_distance; packets.pop_back()) {
    std::byte* const to = message + sizeof(Envelope) + bytes;
    bytes += wrapped_bytes(packets.back());
    if (bytes > room_) refuse_damaged(packets.back().from);
    wrap(packets.back(), to);
  }
  return bytes;
}

bool Meeting::cross_directly(const ActiveCall& active, bool agreed, bool after_rounds) {
  const auto for_each_distance = [&](auto visit) {
    for (int distance = hosts_ - 1; distance > 0; --distance) {
      if (!after_rounds || !is_power_of_two(distance)) visit(distance);
    }
  };
  for_each_distance([&](int distance) {
    if (!is_power_of_two(distance)) expect(parity_, distance);
  });
  if (!agreed) packets.clear();
  std::byte* message = direct_outboxes_;
  if (packets.empty() || packets[0].to == Packet::kEveryone) {
    const std::size_t bytes = wrapped_bytes(packets);
    if (bytes > room_) refuse_damaged(topology_.rank);
    wrap(packets, message + sizeof(Envelope));
    seal(message, bytes, agreed);
    for_each_distance([&](int distance) { send(distance, message); });
  } else {
    std::sort(packets.begin(), packets.end(),
              [&](const Packet& a, const Packet& b) { return distance_to(a) < distance_to(b); });
    for_each_distance([&](int distance) {
      const std::size_t bytes = load_for_host(message, distance);
      seal(message, bytes, agreed);
      send(distance, message);
      // Memory that has just been used is in the cache.
      if (!sends_.ended() || !rests_sent_.ended()) message += direct_bytes_;
    });
  }
  for_each_distance([&](int distance) { agreed &= receive(active, distance); });
  rests_.wait(active);
  if (agreed) for_each_distance([&](int distance) { unwrap_inbox(distance); });
  return agreed;
}

bool Meeting::cross(ActiveCall& active, bool agreed, Crossing crossing) {
  last_comer_.enter(active);
  if (!leads()) return agreed;
  digest_ = active.digest + int(crossing);
  agreed = crossing == Crossing::Direct ? cross_directly(active, agreed, false)
                                        : cross_in_rounds(active, agreed);
  parity_ = 1 - parity_;
  sends_.wait(active);
  rests_sent_.wait(active);
  return agreed;
}

// The leader says that hosts disagree by coming with another digest. A full slot has more to come.
void Meeting::spread(ActiveCall& active, bool agreed) {
  if (rounds_.size() == 1) {
    if (!agreed) throw Disagreement();
    return last_comer_.leave(active);
  }
  if (leads()) last_comer_.show(active);
  const std::size_t total = leads() && agreed ? wrapped_bytes(packets) : 0;
  spill_.resize(total < kSlotBytes ? 0 : total);
  if (total) wrap(packets, total < kSlotBytes ? rounds_.outgoing(total) : spill_.data());
  ActiveCall verdict = active;
  if (leads() && !agreed) verdict.digest = ~active.digest;
  std::size_t done = 0;
  do {
    const std::size_t bytes = window(total, done, kSlotBytes);
    if (total >= kSlotBytes) copy_bytes(rounds_.outgoing(bytes), spill_.data() + done, bytes);
    if (!rounds_.round(verdict, bytes) || !agreed) throw Disagreement();
    const std::byte* const piece = rounds_.incoming(0);
    done += rounds_.incoming_bytes(0);
    if (!leads() && done >= kSlotBytes) {
      spill_.insert(spill_.end(), piece, piece + rounds_.incoming_bytes(0));
    }
  } while (rounds_.incoming_bytes(0) == kSlotBytes);
  last_comer_.hear_local(active, 0);
  last_comer_.leave(active);

  packets.clear();
  unwrap(done < kSlotBytes ? rounds_.incoming(0) : spill_.data(), done, topology_.local()[0]);
  const auto for_another = [&](const Packet& packet) {
    return packet.to != Packet::kEveryone && packet.to != topology_.rank;
  };
  packets.erase(std::remove_if(packets.begin(), packets.end(), for_another), packets.end());
}

void Meeting::give_up() {
  for (Transfers* some : {&sends_, &rests_sent_, &rests_}) some->give_up();
  for (Inbox& box : inboxes_) box.receive.give_up();
}

}  // namespace pgcore
