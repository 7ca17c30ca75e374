// What the collectives of NetRoute share.
#include "net/net_route.h"

namespace pgcore {

NetRoute::NetRoute(Link& link, const Topology& topology, Rounds& rounds, LocalRoute& local,
                   std::size_t message_cost)
    : topology_(topology),
      rounds_(rounds),
      local_(local),
      hosts_(topology.host_count()),
      costs_(topology, message_cost),
      meeting_(link, topology, rounds),
      pipeline_(link, topology, message_cost),
      narrowest_(topology.widest),
      carried_(topology.local_size()),
      shown_(meeting_.capacity()),
      partial_(link.allocate(kSlotBytes * sizeof(float))),
      share_(link.allocate(meeting_.room_for_a_host())),
      incoming_(topology.size),
      sources_(topology.size),
      sent_(topology.size + 1),
      received_(topology.size + 1) {
  for (std::size_t step = 0; step < hosts_; ++step) {
    const std::vector<int>& ranks = topology.hosts[next_host(step)];
    narrowest_ = std::min<int>(narrowest_, ranks.size());
    for (int rank : ranks) {
      std::vector<int>& list = carried_[topology.index_of[porter(topology.host, rank)]];
      list.push_back(rank);
      most_carried_ = std::max(most_carried_, list.size());
    }
  }
}

int NetRoute::porter(int host, int rank) const {
  if (host == topology_.host_of[rank]) return rank;
  const std::vector<int>& ranks = topology_.hosts[host];
  return ranks[(topology_.host_of[rank] + topology_.index_of[rank]) % ranks.size()];
}

bool NetRoute::fits(std::size_t for_a_host, std::size_t for_a_rank) const {
  return for_a_host <= meeting_.room_for_a_host() && for_a_rank <= meeting_.room_for_a_rank();
}

void NetRoute::check_packets(std::size_t count,
                             FunctionRef<std::size_t(const Packet&)> bytes) const {
  bool sound = meeting_.packets.size() == count;
  for (const Packet& packet : meeting_.packets) sound &= packet.bytes == bytes(packet);
  if (!sound) fail(ErrorKind::Backend, "the parts of a collective arrived damaged");
}

// A rank that shows nothing sends no packet, so a barrier's messages do not grow with the group.
void NetRoute::meet(ActiveCall& active, std::size_t bytes) {
  meeting_.packets.clear();
  if (bytes) meeting_.packets.push_back({topology_.rank, Packet::kEveryone, shown_.data(), bytes});
  meeting_.hold(active, Crossing::InRounds);
  if (meeting_.packets.empty()) return;
  std::fill(incoming_.begin(), incoming_.end(), shown_.data());
  for (const Packet& packet : meeting_.packets) incoming_[packet.from] = packet.data;
}

void NetRoute::trade_locally(ActiveCall& active, std::size_t longest,
                             FunctionRef<Span(int index)> give,
                             FunctionRef<void(std::size_t offset, std::size_t most)> take) {
  const int size = rounds_.size(), me = rounds_.index();
  const std::size_t most = size == 1 ? longest : cell_bytes(size);
  for (std::size_t at = 0; at < longest; at += most) {
    for (int index = 0; index < size; ++index) {
      if (index == me) continue;
      const Span span = give(index);
      copy_bytes(rounds_.cell(index), span.data + at, window(span.bytes, at, most));
    }
    if (size > 1) rounds_.round(active, 0);
    rounds_.swap_cells();
    for (int index = 0; index < size; ++index) sources_[index] = rounds_.cell(index);
    sources_[me] = give(me).data + at;
    take(at, most);
  }
}

}  // namespace pgcore
