// The collectives of NetRoute that only move data.
#include "net/net_route.h"

namespace pgcore {

namespace {
constexpr auto kNothing = [](Lane&, std::size_t) {};
}  // namespace

void NetRoute::allgatherv(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts) {
  const int size = topology_.size, me = topology_.rank;
  const std::size_t longest = parts.longest(size), total = parts.start(size) - parts.start(0);
  std::size_t senders = 0;
  for (int rank = 0; rank < size; ++rank) {
    if (longest && parts.bytes(rank) == total) {
      return broadcast(active, in, out ? out + parts.start(rank) : nullptr, total, rank);
    }
    senders += parts.bytes(rank) != 0;
  }
  const std::size_t wrapped = longest + Packet::kWrapping, others = hosts_ - 1;
  const Ride ride = costs_.shown(topology_.widest * longest, /*rooted=*/false);
  if (!fits(topology_.widest * wrapped, wrapped) ||
      ride.cost > costs_.piped(1, others, others * longest)) {
    if (topology_.widest > 1) return pipe_allgather(active, in, out, parts);
    return pipe_allgather_alone(active, in, out, parts);
  }
  meeting_.packets.clear();
  if (parts.bytes(me)) meeting_.packets.push_back({me, Packet::kEveryone, in, parts.bytes(me)});
  meeting_.hold(active, ride.crossing);
  check_packets(senders, [&](const Packet& packet) { return parts.bytes(packet.from); });
  for (const Packet& packet : meeting_.packets) {
    if (out) copy_bytes(out + parts.start(packet.from), packet.data, packet.bytes);
  }
}

// Every host has one rank.
void NetRoute::pipe_allgather_alone(ActiveCall& active, const std::byte* in, std::byte* out,
                                    Parts parts) {
  const std::size_t longest = parts.longest(topology_.size);
  const auto give = [&](int) { return Span{in, parts.bytes(topology_.rank)}; };
  if (!doubles(longest)) return pipe_pairs(active, give, out, parts, longest, /*in_place=*/false);
  const auto gather = [&](Lane& lane, std::size_t) {
    gather_by_doubling(active, lane, in, out, parts);
  };
  meet(active, 0);
  pipeline_.run(active, 1, gather, kNothing);
}

bool NetRoute::doubles(std::size_t longest) const {
  constexpr std::size_t kFewestHosts = 7;  // from here on, it spares half of the messages
  return topology_.widest == 1 && hosts_ >= kFewestHosts && pipeline_.are_short(hosts_, longest);
}

// The lane holds the parts from this rank's on. At each step, a rank gets as many as it has.
void NetRoute::gather_by_doubling(const ActiveCall& active, Lane& lane, const std::byte* ours,
                                  std::byte* out, Parts parts) {
  const std::size_t me = topology_.rank, total = parts.start(hosts_) - parts.start(0);
  const auto offset = [&](std::size_t step) {
    const bool wraps = me + step > hosts_;
    return parts.start(me + step - wraps * hosts_) + wraps * total - parts.start(me);
  };
  std::byte* const all = lane.take(total);
  copy_bytes(all, ours, parts.bytes(me));
  std::size_t placed = 0;
  const auto place_up_to = [&](std::size_t step) {
    for (; out && placed < step; ++placed) {
      const int rank = next_host(placed);
      lane.copy_out(out + parts.start(rank), placed ? all + offset(placed) : ours,
                    parts.bytes(rank));
    }
  };
  for (std::size_t step = 1; step < hosts_; step *= 2) {
    const std::size_t count = std::min(step, hosts_ - step);
    lane.second.receive(next_host(step), all + offset(step), offset(step + count) - offset(step));
    lane.second.send(next_host(hosts_ - step), all, offset(count));
    place_up_to(step);
    lane.second.wait(active);
  }
  place_up_to(hosts_);
}

// A part crosses to each other host once, to its porter there, who shows it to that host.
void NetRoute::pipe_allgather(ActiveCall& active, const std::byte* in, std::byte* out,
                              Parts parts) {
  const int me = topology_.rank;
  const bool alone = rounds_.size() == 1;
  const std::vector<int>& mine = carried_[rounds_.index()];
  const std::size_t piece = std::min(pipeline_.piece(porter_load()), kSlotBytes);
  const auto length = [&](int rank, std::size_t chunk) {
    return window(parts.bytes(rank), chunk * piece, piece);
  };
  const auto place = [&](int rank, std::size_t chunk) {
    return out + parts.start(rank) + chunk * piece;
  };
  const auto start = [&](Lane& lane, std::size_t chunk) {
    for (std::size_t turn = mine.size() - 1; turn > 0; --turn) {
      const int rank = mine[turn];
      std::byte* const to = alone && out ? place(rank, chunk) : nullptr;
      lane.sources[turn] = lane.receive(lane.first, rank, to, length(rank, chunk));
    }
    const std::size_t bytes = length(me, chunk);
    lane.sources[0] = lane.sendable(in + chunk * piece, bytes);
    for (std::size_t step = 1; step < hosts_; ++step) {
      lane.first.send(porter(next_host(step), me), lane.sources[0], bytes);
    }
    if (out) lane.copy_out(place(me, chunk), in + chunk * piece, bytes);
  };
  const auto show = [&](Lane& lane, std::size_t chunk) {
    for (std::size_t turn = 0; !alone && turn < most_carried_; ++turn) {
      const std::size_t bytes = turn < mine.size() ? length(mine[turn], chunk) : 0;
      copy_bytes(rounds_.outgoing(bytes), lane.sources[turn], bytes);
      rounds_.round(active, bytes);
      for (int index = 0; out && index < rounds_.size(); ++index) {
        if (turn >= carried_[index].size()) continue;
        const int rank = carried_[index][turn];
        if (rank != me)
          lane.copy_out(place(rank, chunk), rounds_.incoming(index), length(rank, chunk));
      }
    }
  };
  meet(active, 0);
  pipeline_.run(active, ceil_div(parts.longest(topology_.size), piece), start, show);
}

void NetRoute::broadcast(ActiveCall& active, const std::byte* in, std::byte* out, std::size_t bytes,
                         int root) {
  const std::size_t wrapped = bytes + Packet::kWrapping, others = hosts_ - 1;
  if (wrapped > std::min(meeting_.room_for_a_root(), meeting_.room_for_a_rank()) ||
      costs_.announced(bytes).cost > costs_.piped(others > 1 ? 2 : 1, others, bytes)) {
    return pipe_broadcast(active, in, out, bytes, root);
  }
  meeting_.packets.clear();
  if (topology_.rank == root) meeting_.packets.push_back({root, Packet::kEveryone, in, bytes});
  meeting_.hold(active, Crossing::InRounds);
  check_packets(1, [&](const Packet&) { return bytes; });
  if (out) copy_bytes(out, meeting_.packets[0].data, bytes);
}

// The root deals each chunk out among the other hosts, who send each other their shares. So no host
// sends or receives more than the data once.
void NetRoute::pipe_broadcast(ActiveCall& active, const std::byte* in, std::byte* out,
                              std::size_t bytes, int root) {
  const int me = topology_.rank, home = topology_.host_of[root], here = topology_.host;
  const int root_porter = porter(here, root);
  const std::size_t others = hosts_ - 1, most = pipeline_.piece(others) * others;
  const std::size_t share = round_up(ceil_div(bytes, ceil_div(bytes, most) * others), kLine);
  const std::size_t whole = share * others;
  const auto offset = [&](int host) { return (host - (host > home)) * share; };
  const auto length = [&](int host, std::size_t chunk) {
    return window(bytes, chunk * whole + offset(host), share);
  };
  const auto for_each_other = [&](auto visit) {
    for (std::size_t step = 1; step < hosts_; ++step) {
      if (const int host = next_host(step); host != home) visit(host, porter(host, root));
    }
  };
  const bool passes_on = me == root_porter && me != root;
  const auto start = [&](Lane& lane, std::size_t chunk) {
    if (me == root) {
      for_each_other([&](int host, int rank) {
        const std::size_t part = length(host, chunk);
        lane.first.send(rank, lane.sendable(in + chunk * whole + offset(host), part), part);
      });
    }
    if (!passes_on) return;
    lane.result = out ? out + chunk * whole : lane.take(whole);
    const auto receive = [&](Transfers& stage, int host, int rank) {
      return lane.receive(stage, rank, lane.result + offset(host), length(host, chunk));
    };
    lane.sources[0] = receive(lane.first, here, root);
    for_each_other([&](int host, int rank) { receive(lane.second, host, rank); });
  };
  const auto pass_on = [&](Lane& lane, std::size_t chunk) {
    if (!passes_on) return;
    for_each_other(
        [&](int, int rank) { lane.second.send(rank, lane.sources[0], length(here, chunk)); });
  };
  const auto show = [&](Lane& lane, std::size_t chunk) {
    const std::size_t part = window(bytes, chunk * whole, whole);
    const std::byte* const from = passes_on ? lane.result : in + chunk * whole;
    std::byte* const to = out ? out + chunk * whole : nullptr;
    if (rounds_.size() == 1) return copy_bytes(to, from, to ? part : 0);
    std::size_t offsets[kMaxLocalRanks + 1];
    for (int index = 0; index <= rounds_.size(); ++index) {
      offsets[index] = index > topology_.index_of[root_porter] ? part : 0;
    }
    local_.allgatherv(active, from, to, {offsets});
  };
  meet(active, 0);
  if (others == 1) return pipeline_.run(active, ceil_div(bytes, whole), start, show);
  pipeline_.run(active, ceil_div(bytes, whole), start, pass_on, show);
}

void NetRoute::alltoallv(ActiveCall& active, const std::byte* in, std::byte* out, Traffic traffic) {
  const int size = topology_.size, me = topology_.rank;
  std::size_t senders = 0;
  for (int rank = 0; rank < size; ++rank) {
    sent_[rank + 1] = sent_[rank] + traffic.bytes(me, rank);
    received_[rank + 1] = received_[rank] + traffic.bytes(rank, me);
    senders += received_[rank + 1] != received_[rank];
  }
  const Parts sent{sent_.data()}, received{received_.data()};
  const std::size_t wrapped = traffic.longest + Packet::kWrapping;
  const std::size_t pairs = topology_.widest * topology_.widest, others = size - narrowest_;
  const Ride ride = costs_.traded(pairs * wrapped, has_root(active.call.what));
  if (!fits(pairs * wrapped, size * wrapped) ||
      ride.cost > costs_.piped(1, others, others * traffic.longest)) {
    const auto give = [&](int rank) { return Span{in + sent.start(rank), sent.bytes(rank)}; };
    return pipe_pairs(active, give, out, received, traffic.longest, in == out);
  }
  meeting_.packets.clear();
  for (int rank = 0; rank < size; ++rank) {
    if (sent.bytes(rank)) {
      meeting_.packets.push_back({me, rank, in + sent.start(rank), sent.bytes(rank)});
    }
  }
  meeting_.hold(active, ride.crossing);
  check_packets(senders, [&](const Packet& packet) { return received.bytes(packet.from); });
  for (const Packet& packet : meeting_.packets) {
    copy_bytes(out + received.start(packet.from), packet.data, packet.bytes);
  }
}

// Each rank sends straight to each rank on another host. They pair off in turns, and a chunk has as
// few turns as fill it, so that pieces stay long however many ranks there are.
void NetRoute::pipe_pairs(ActiveCall& active, FunctionRef<Span(int rank)> give, std::byte* out,
                          Parts taken, std::size_t longest, bool in_place) {
  const int size = topology_.size, me = topology_.rank;
  const bool by_bits = (size & (size - 1)) == 0;  // and then no rank sits a turn out
  const auto partner = [&](int turn) {
    return by_bits ? me ^ (turn + 1) : (turn + size - me) % size;
  };
  const std::size_t turns = size - by_bits;
  const std::size_t piece = std::clamp<std::size_t>(longest, 1, pipeline_.piece(1));
  const std::size_t turns_at_once = pipeline_.transfers(piece);
  const std::size_t chunks_a_piece = ceil_div(turns, turns_at_once);
  const auto start = [&](Lane& lane, std::size_t chunk) {
    const std::size_t done = chunk / chunks_a_piece * piece;
    const std::size_t first = chunk % chunks_a_piece * turns_at_once;
    const auto for_each_partner = [&](auto visit) {
      for (std::size_t turn = first; turn < std::min(turns, first + turns_at_once); ++turn) {
        if (const int rank = partner(turn); !topology_.is_local(rank)) visit(rank);
      }
    };
    const auto given = [&](int rank) {
      const Span whole = give(rank);
      return Span{whole.data + done, window(whole.bytes, done, piece)};
    };
    const auto place = [&](int rank) { return out + taken.start(rank) + done; };
    const auto length = [&](int rank) { return window(taken.bytes(rank), done, piece); };
    for_each_partner([&](int rank) {
      lane.receive(lane.first, rank, out ? place(rank) : nullptr, length(rank), in_place);
    });
    for_each_partner([&](int rank) {
      const auto [data, bytes] = given(rank);
      lane.first.send(rank, lane.sendable(data, bytes), bytes);
    });
    if (first > 0 || !out) return;
    const auto give_here = [&](int index) { return given(topology_.local()[index]); };
    const auto take = [&](std::size_t at, std::size_t most) {
      for (int index = 0; index < rounds_.size(); ++index) {
        const int rank = topology_.local()[index];
        lane.copy_out(place(rank) + at, sources_[index], window(length(rank), at, most));
      }
    };
    trade_locally(active, window(longest, done, piece), give_here, take);
  };
  meet(active, 0);
  pipeline_.run(active, ceil_div(longest, piece) * chunks_a_piece, start, kNothing);
}

}  // namespace pgcore
