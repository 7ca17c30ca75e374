// The step that every collective across hosts begins with. It compares all ranks' digests, and
// carries packets, which are all the data of a small call.
//
// The first rank of each host, its leader, collects its host's packets, crosses to the other hosts,
// and spreads what came. A packet says where it goes, so a leader needs no call to pass it on.
#pragma once

#include "net/last_comer.h"
#include "net/transfers.h"
#include "shm/route.h"

namespace pgcore {

struct Packet {
  static constexpr int kEveryone = -1;
  // The most that a packet takes up beyond its bytes.
  static constexpr std::size_t kWrapping = 32;

  int from, to;
  const std::byte* data;
  std::size_t bytes;
};

// Ranks that make different calls still meet, though they cross in different ways. A direct leader
// has sent all that the others' rounds wait for. Those find that they disagree, and then send to
// the hosts that their rounds left out, which is all that the direct one waits for.
enum class Crossing {
  // In round k of log2(hosts), a leader sends to the host 2^k away, and passes on the packets whose
  // way leads there.
  InRounds,
  // It sends to every other host at once. Its packets are all for everyone, or none is.
  Direct,
};

class Meeting {
 public:
  Meeting(Link& link, const Topology& topology, Rounds& rounds);

  static int round_count(int hosts);
  // These count packets with their wrapping. What one host may send each other host, or everyone;
  // what may travel if only one host sends, and to everyone; and what one rank may send in all.
  std::size_t room_for_a_host() const { return room_; }
  std::size_t room_for_a_root() const { return message_bytes_ - Packet::kWrapping; }
  std::size_t room_for_a_rank() const;
  // The longest packet with which all ranks can write to everyone.
  std::size_t capacity() const { return capacity_; }

  // Before a meeting, what this rank sends. After it, what came for this rank or for everyone, its
  // own included, in no order. Those last until the next step of any kind.
  std::vector<Packet> packets;

  // Throws Disagreement on all ranks, or on none.
  void hold(ActiveCall& active, Crossing crossing) {
    spread(active, cross(active, collect(active), crossing));
  }

  // Its parts, between which a leader may change `packets`, or cross twice. The first two tell it
  // whether all agree so far. It collects its host's packets in the order of their ranks.
  bool leads() const { return topology_.index == 0; }
  bool collect(ActiveCall& active);
  bool cross(ActiveCall& active, bool agreed, Crossing crossing);
  void spread(ActiveCall& active, bool agreed);

  // No meeting can follow.
  void give_up();

 private:
  // Where the message of the host at some distance lands.
  struct Inbox {
    Transfers receive;
    std::byte* data;
    std::size_t bytes;
  };

  int distance(int from_host, int to_host) const;
  int distance_to(const Packet& packet) const;
  int leader(int distance, int direction) const;
  Inbox& inbox(int parity, int distance) { return inboxes_[parity * hosts_ + distance]; }
  void expect(int parity, int distance);
  void seal(std::byte* message, std::size_t bytes, bool agreed) const;
  void send(int distance, const std::byte* message);
  bool receive(const ActiveCall& active, int distance);
  std::size_t load_for_round(std::byte* message, int step);
  std::size_t load_for_host(std::byte* message, int host_distance);
  bool cross_in_rounds(const ActiveCall& active, bool agreed);
  bool cross_directly(const ActiveCall& active, bool agreed, bool after_rounds);
  void unwrap_inbox(int distance);
  void unwrap(const std::byte* from, std::size_t bytes, int sender);

  const Topology& topology_;
  Rounds& rounds_;
  const int hosts_;
  const bool paired_;  // partners send to each other, which lets TCP acknowledge with the reply
  const std::size_t capacity_, room_;
  const std::size_t message_bytes_, direct_bytes_;  // the longest message of each crossing
  // Two rows, which take turns: the receives of the rounds are posted a crossing ahead.
  std::vector<Inbox> inboxes_;
  int parity_ = 0;
  std::byte *round_outboxes_ = nullptr, *direct_outboxes_ = nullptr;
  std::uint64_t digest_ = 0;  // of the call and its crossing
  LastComer last_comer_;
  Transfers sends_, rests_sent_, rests_;
  std::vector<std::byte> spill_;  // what is spread, if a slot does not hold it
};

}  // namespace pgcore
