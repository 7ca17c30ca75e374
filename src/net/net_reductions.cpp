// The collectives of NetRoute that reduce: within each host in rank order, then the hosts' partial
// results in order of their lowest rank. That rules out adding along a tree or a ring: each element
// is finished in one place, from the partial results of all hosts.
#include <limits>

#include "net/net_route.h"

namespace pgcore {

namespace {

Reduction first_step(Reduction reduction) {
  reduction.stage = Stage::ToPartial;
  return reduction;
}

}  // namespace

// Where every host has one rank, its input is its partial result, and need not be widened.
std::size_t NetRoute::partial_size(DType dtype) const {
  return itemsize(topology_.widest == 1 ? dtype : partial_dtype(dtype));
}

Reduction NetRoute::last_step(Reduction reduction) const {
  reduction.stage = topology_.widest == 1 ? Stage::Whole : Stage::FromPartial;
  return reduction;
}

Ride NetRoute::first_shot(Algorithm algorithm, const Sum& sum) const {
  const std::size_t wide = partial_size(sum.reduction.dtype);
  if (algorithm == Algorithm::OneShot) return costs_.shown(sum.count * wide, sum.rooted());
  return costs_.traded(ceil_div(sum.count, hosts_) * wide, /*rooted=*/false);
}

Ride NetRoute::second_shot(const Sum& sum) const {
  return costs_.shown(ceil_div(sum.count, hosts_) * itemsize(sum.reduction.dtype), sum.rooted());
}

// Reading costs two thirds of a copy.
double NetRoute::finishing_cost(Algorithm algorithm, const Sum& sum) const {
  const double read = 2.0 / 3 * sum.count * partial_size(sum.reduction.dtype);
  if (algorithm == Algorithm::OneShot) return Costs::local(hosts_ * read);
  return Costs::local(read + (1 - 1.0 / hosts_) * sum.count * itemsize(sum.reduction.dtype));
}

double NetRoute::riding_cost(Algorithm algorithm, const Sum& sum) const {
  const bool oneshot = algorithm == Algorithm::OneShot;
  const std::size_t bytes = sum.count * itemsize(sum.reduction.dtype);
  const std::size_t share = oneshot ? sum.count : ceil_div(sum.count, hosts_);
  if (!fits(share * partial_size(sum.reduction.dtype) + Packet::kWrapping,
            bytes + Packet::kWrapping)) {
    return std::numeric_limits<double>::infinity();
  }
  return Costs::local((topology_.widest - 1) * bytes) + first_shot(algorithm, sum).cost +
         (oneshot ? 0 : second_shot(sum).cost) + finishing_cost(algorithm, sum);
}

double NetRoute::piped_cost(Algorithm algorithm, const Sum& sum) const {
  const DType dtype = sum.reduction.dtype;
  const double others = hosts_ - 1, each = others * sum.count / narrowest_;
  const double shares = each / hosts_ * (partial_size(dtype) + itemsize(dtype)) / 2;
  return finishing_cost(algorithm, sum) / narrowest_ +
         (algorithm == Algorithm::OneShot ? costs_.piped(1, others, each * partial_size(dtype))
                                          : costs_.piped(2, others, shares));
}

Algorithm NetRoute::choose(const Sum& sum) const {
  const auto cost = [&](Algorithm algorithm) {
    return std::min(riding_cost(algorithm, sum), piped_cost(algorithm, sum));
  };
  return cost(Algorithm::OneShot) <= cost(Algorithm::TwoShot) ? Algorithm::OneShot
                                                              : Algorithm::TwoShot;
}

Algorithm NetRoute::choose(DType dtype, std::size_t bytes) const {
  const Reduction reduction{dtype, ReduceOp::SUM, topology_.size};
  return choose({reduction, nullptr, nullptr, bytes / itemsize(dtype), Packet::kEveryone});
}

void NetRoute::allreduce(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                         std::byte* out, std::size_t bytes) {
  if (bytes == 0) return meet(active, 0);
  const Call& call = active.call;
  const Sum sum{reduction, in, out, bytes / itemsize(reduction.dtype),
                has_root(call.what) ? int(call.root) : Packet::kEveryone};
  const Algorithm algorithm = call.algorithm == Algorithm::Auto ? choose(sum) : call.algorithm;
  if (riding_cost(algorithm, sum) > piped_cost(algorithm, sum)) {
    return pipe_allreduce(active, sum, algorithm);
  }
  if (algorithm == Algorithm::OneShot) return ride_oneshot(active, sum);
  ride_twoshot(active, sum);
}

bool NetRoute::collect_partial(ActiveCall& active, const Reduction& reduction,
                               const std::byte*& data, std::size_t count) {
  std::vector<Packet>& packets = meeting_.packets;
  packets.clear();
  if (topology_.widest == 1) return true;
  const std::size_t bytes = count * itemsize(reduction.dtype);
  packets.push_back({topology_.rank, topology_.local()[0], data, bytes});
  const bool agreed = meeting_.collect(active);
  if (agreed && meeting_.leads()) {
    check_packets(rounds_.size(), [&](const Packet&) { return bytes; });
    for (int index = 0; index < rounds_.size(); ++index) sources_[index] = packets[index].data;
    reduce(first_step(reduction), sources_.data(), rounds_.size(), count, partial_);
  }
  packets.clear();
  data = partial_;
  return agreed;
}

void NetRoute::reduce_packets(const Reduction& reduction, std::size_t count, std::byte* out) {
  const std::size_t bytes = count * partial_size(reduction.dtype);
  check_packets(count ? hosts_ : 0, [&](const Packet&) { return bytes; });
  if (count == 0) return;
  std::fill_n(sources_.begin(), hosts_, meeting_.packets[0].data);
  for (const Packet& packet : meeting_.packets) {
    sources_[topology_.host_of[packet.from]] = packet.data;
  }
  reduce(last_step(reduction), sources_.data(), hosts_, count, out);
}

// Each host gets the partial results of all.
void NetRoute::ride_oneshot(ActiveCall& active, const Sum& sum) {
  std::vector<Packet>& packets = meeting_.packets;
  const int me = topology_.rank;
  const std::size_t bytes = sum.count * itemsize(sum.reduction.dtype);
  const std::byte* partial = sum.in;
  bool agreed = collect_partial(active, sum.reduction, partial, sum.count);
  packets.push_back({me, sum.root, partial, sum.count * partial_size(sum.reduction.dtype)});
  agreed = meeting_.cross(active, agreed, first_shot(Algorithm::OneShot, sum).crossing);

  const bool alone = rounds_.size() == 1;
  const bool wanted = sum.root == Packet::kEveryone || topology_.is_local(sum.root);
  if (agreed && wanted && meeting_.leads() && (sum.out || !alone)) {
    reduce_packets(sum.reduction, sum.count, alone ? sum.out : share_);
    packets.assign(1, {me, sum.root, share_, bytes});
  }
  meeting_.spread(active, agreed);
  if (alone || !sum.out) return;
  check_packets(1, [&](const Packet&) { return bytes; });
  copy_bytes(sum.out, packets[0].data, bytes);
}

// Each host finishes a share, and a second crossing gathers the shares.
void NetRoute::ride_twoshot(ActiveCall& active, const Sum& sum) {
  std::vector<Packet>& packets = meeting_.packets;
  const int me = topology_.rank;
  const std::size_t item = itemsize(sum.reduction.dtype), wide = partial_size(sum.reduction.dtype);
  const std::size_t share = ceil_div(sum.count, hosts_), shares = ceil_div(sum.count, share);
  const auto length = [&](std::size_t host) { return window(sum.count, host * share, share); };
  const std::byte* partial = sum.in;
  bool agreed = collect_partial(active, sum.reduction, partial, sum.count);
  for (std::size_t host = 0; host < shares; ++host) {
    packets.push_back(
        {me, topology_.hosts[host][0], partial + host * share * wide, length(host) * wide});
  }
  agreed = meeting_.cross(active, agreed, first_shot(Algorithm::TwoShot, sum).crossing);
  if (agreed && meeting_.leads()) {
    const std::size_t ours = length(topology_.host);
    reduce_packets(sum.reduction, ours, share_);
    packets.assign(ours ? 1 : 0, {me, sum.root, share_, ours * item});
    agreed = meeting_.cross(active, true, second_shot(sum).crossing);
  }
  meeting_.spread(active, agreed);
  if (!sum.out) return;
  const auto host_of = [&](const Packet& packet) { return topology_.host_of[packet.from]; };
  check_packets(shares, [&](const Packet& packet) { return length(host_of(packet)) * item; });
  for (const Packet& packet : packets) {
    copy_bytes(sum.out + host_of(packet) * share * item, packet.data, packet.bytes);
  }
}

// A host's first ranks each reduce a slice of a chunk for the host, and then with the ranks in the
// same place on the other hosts. In two shots, each host finishes a share of that slice.
void NetRoute::pipe_allreduce(ActiveCall& active, const Sum& sum, Algorithm algorithm) {
  const bool oneshot = algorithm == Algorithm::OneShot, alone = rounds_.size() == 1;
  const int here = topology_.host, me = rounds_.index();
  const std::size_t item = itemsize(sum.reduction.dtype), wide = partial_size(sum.reduction.dtype);
  const std::size_t shares = oneshot ? 1 : hosts_, all_shares = shares * narrowest_;
  const bool doubling = !oneshot && !sum.rooted() && doubles(ceil_div(sum.count, hosts_) * item);
  const std::size_t fewest_chunks =
      doubling ? 1 : ceil_div(sum.count, pipeline_.piece(hosts_ - 1) / wide * all_shares);
  // These three count elements.
  const std::size_t share = round_up(ceil_div(sum.count, fewest_chunks * all_shares), kLine);
  const std::size_t slice = share * shares, whole = slice * narrowest_;

  const auto wants = [&](int host) {
    return sum.root == Packet::kEveryone || host == topology_.host_of[sum.root];
  };
  const auto offset = [&](int host) { return oneshot ? 0 : host * share; };
  const auto length = [&](int host, std::size_t chunk) -> std::size_t {
    if (me >= narrowest_ || (oneshot && !wants(host))) return 0;
    return window(sum.count, chunk * whole + me * slice + offset(host), share);
  };
  std::size_t offsets[kMaxLocalRanks + 1];
  const auto slices = [&](std::size_t chunk) {
    for (int index = 0; index <= rounds_.size(); ++index) {
      offsets[index] = std::min(window(sum.count, chunk * whole, whole), index * slice) * item;
    }
    return Parts{offsets};
  };
  const auto for_each_other = [&](auto visit) {
    for (std::size_t step = 1; me < narrowest_ && step < hosts_; ++step) {
      visit(next_host(step), topology_.hosts[next_host(step)][me]);
    }
  };

  const auto start = [&](Lane& lane, std::size_t chunk) {
    lane.result = alone && sum.out ? sum.out + chunk * whole * item : lane.take(slice * item);
    for_each_other([&](int host, int rank) {
      std::byte* const landing = lane.take(length(here, chunk) * wide);
      lane.first.receive(rank, landing, length(here, chunk) * wide);
      lane.sources[host] = landing;
    });
    const std::byte* partial = sum.in + chunk * whole * item;
    if (topology_.widest > 1) {
      std::byte* const reduced = lane.take(slice * wide);
      local_.reduce_scatter(active, first_step(sum.reduction), partial, reduced, slices(chunk));
      partial = reduced;
    }
    if (oneshot) partial = lane.sendable(partial, slices(chunk).bytes(me) / item * wide);
    lane.sources[here] = partial + offset(here) * wide;
    for_each_other([&](int host, int rank) {
      const std::size_t bytes = length(host, chunk) * wide;
      lane.first.send(rank, lane.sendable(partial + offset(host) * wide, bytes), bytes);
    });
  };
  const auto combine = [&](Lane& lane, std::size_t chunk) {
    if (const std::size_t count = length(here, chunk)) {
      reduce(last_step(sum.reduction), lane.sources.data(), hosts_, count,
             lane.result + offset(here) * item);
    }
  };
  const auto combine_and_share = [&](Lane& lane, std::size_t chunk) {
    if (me >= narrowest_) return;
    combine(lane, chunk);
    lane.give_back(lane.sources[next_host(1)]);
    if (doubling) {
      for (std::size_t host = 0; host <= hosts_; ++host) {
        received_[host] = std::min(sum.count, host * share) * item;
      }
      const Parts parts{received_.data()};
      return gather_by_doubling(active, lane, lane.result + parts.start(here), lane.result, parts);
    }
    for_each_other([&](int host, int rank) {
      if (!wants(here)) return;
      lane.receive(lane.second, rank, lane.result + offset(host) * item,
                   length(host, chunk) * item);
    });
    const std::size_t bytes = length(here, chunk) * item;
    const std::byte* const ours = lane.sendable(lane.result + offset(here) * item, bytes);
    for_each_other([&](int host, int rank) {
      if (wants(host)) lane.second.send(rank, ours, bytes);
    });
  };
  const auto gather = [&](Lane& lane, std::size_t chunk) {
    if (alone || !wants(here)) return;
    std::byte* const to = sum.out ? sum.out + chunk * whole * item : nullptr;
    local_.allgatherv(active, lane.result, to, slices(chunk));
  };
  meet(active, 0);
  const std::size_t chunks = ceil_div(sum.count, whole);
  if (!oneshot) return pipeline_.run(active, chunks, start, combine_and_share, gather);
  pipeline_.run(active, chunks, start, [&](Lane& lane, std::size_t chunk) {
    combine(lane, chunk);
    gather(lane, chunk);
  });
}

void NetRoute::reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                              std::byte* out, Parts parts) {
  const int size = topology_.size, me = topology_.rank;
  const std::size_t item = itemsize(reduction.dtype), wide = partial_size(reduction.dtype);
  const std::size_t bytes = parts.start(size), longest = parts.longest(size) / item * wide;
  const std::size_t for_a_host = topology_.widest * (longest + Packet::kWrapping);
  const std::size_t others = hosts_ - 1;
  const Ride ride = costs_.traded(for_a_host, /*rooted=*/false);
  if (!fits(for_a_host, bytes + Packet::kWrapping) ||
      ride.cost + Costs::local((topology_.widest - 1) * bytes) >
          costs_.piped(1, others, others * longest)) {
    return pipe_reduce_scatter(active, reduction, in, out, parts);
  }
  const bool agreed = collect_partial(active, reduction, in, bytes / item);
  for (int rank = 0; rank < size; ++rank) {
    if (parts.bytes(rank) == 0) continue;
    meeting_.packets.push_back(
        {me, rank, in + parts.start(rank) / item * wide, parts.bytes(rank) / item * wide});
  }
  meeting_.spread(active, meeting_.cross(active, agreed, ride.crossing));
  reduce_packets(reduction, parts.bytes(me) / item, out);
}

// On each host, a rank's porter reduces that rank's part for the host, and sends it there.
void NetRoute::pipe_reduce_scatter(ActiveCall& active, const Reduction& reduction,
                                   const std::byte* in, std::byte* out, Parts parts) {
  const int me = topology_.rank;
  const std::size_t item = itemsize(reduction.dtype), wide = partial_size(reduction.dtype);
  const std::size_t piece = pipeline_.piece(porter_load()) / wide * item;
  const std::size_t longest = parts.longest(topology_.size);
  const auto widened = [&](std::size_t bytes) { return bytes / item * wide; };
  const auto start = [&](Lane& lane, std::size_t chunk) {
    const std::size_t done = chunk * piece, ours = widened(window(parts.bytes(me), done, piece));
    for (std::size_t step = hosts_ - 1; step > 0; --step) {
      std::byte* const landing = lane.take(ours);
      lane.first.receive(porter(next_host(step), me), landing, ours);
      lane.sources[next_host(step)] = landing;
    }
    // A rank's own part comes last, since the network does not wait for it.
    for (std::size_t step = 1; step <= most_carried_; ++step) {
      const std::size_t turn = step % most_carried_;
      const auto give = [&](int index) {
        if (turn >= carried_[index].size()) return Span{in, 0};
        const int rank = carried_[index][turn];
        return Span{in + parts.start(rank) + done, window(parts.bytes(rank), done, piece)};
      };
      const Span mine = give(rounds_.index());
      const std::byte* partial = mine.data;
      if (topology_.widest > 1) {
        std::byte* const reduced = lane.take(widened(mine.bytes));
        trade_locally(active, window(longest, done, piece), give, [&](auto at, auto most) {
          if (const std::size_t count = window(mine.bytes, at, most) / item) {
            reduce(first_step(reduction), sources_.data(), rounds_.size(), count,
                   reduced + widened(at));
          }
        });
        partial = reduced;
      }
      if (turn == 0) {
        lane.sources[topology_.host] = partial;
      } else if (const std::size_t bytes = widened(mine.bytes)) {
        lane.first.send(carried_[rounds_.index()][turn], lane.sendable(partial, bytes), bytes);
      }
    }
  };
  const auto combine = [&](Lane& lane, std::size_t chunk) {
    if (const std::size_t count = window(parts.bytes(me), chunk * piece, piece) / item) {
      reduce(last_step(reduction), lane.sources.data(), hosts_, count, out + chunk * piece);
    }
  };
  meet(active, 0);
  pipeline_.run(active, ceil_div(longest, piece), start, combine);
}

}  // namespace pgcore
