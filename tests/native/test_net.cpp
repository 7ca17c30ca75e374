// The protocol between hosts, on a network in memory. With an argument, it runs the long cases, and
// counts on that many hosts.
#include <cmath>
#include <numeric>

#include "ranks.h"

using namespace pgcore;

namespace {

// With the first, all that fits rides with the meeting; with the second, nothing does.
constexpr std::size_t kRide = 1 << 30, kPipe = 0, kUsual = 32 << 10;

Hosts one_rank_each(int count) {
  Hosts hosts(count);
  std::iota(hosts.begin(), hosts.end(), 0);
  return hosts;
}

void close_all(const Groups& groups) {
  // A rank that closes gives up the segment, which those of its host share here.
  on_each(groups, [](Group& group) {
    if (group.topology().local_size() == 1) group.close("", nullptr);
  });
}

void close_drained(const Groups& groups, const Network& network) {
  close_all(groups);
  for (const auto& group : groups) CHECK(group->link().drained(), "a clean close left something");
  CHECK(network.strays() == 0, "%zu sends were never received", network.strays());
}

// Floats whose sum depends on the order of adding.
float term(int rank, std::size_t index) {
  return std::ldexp(1.f + (rank * 37 + index) % 101 / 101.f, (rank * 7 + index) % 23);
}

float ordered_sum(const Topology& topology, std::size_t index) {
  float total = 0;
  for (const std::vector<int>& host : topology.hosts) {
    float partial = 0;
    for (int rank : host) partial += term(rank, index);
    total += partial;
  }
  return total;
}

void reduce_in_order(Group& group, Collective what, Algorithm algorithm, std::size_t count) {
  const Topology& topology = group.topology();
  const bool scatters = what == Collective::ReduceScatter;
  std::vector<float> terms(scatters ? count * topology.size : count);
  for (std::size_t i = 0; i < terms.size(); ++i) terms[i] = term(topology.rank, i);
  Call call;
  call.what = what;
  call.algorithm = algorithm;
  call.root = topology.size - 1;
  call.in = flat_view(terms.data(), terms.size(), DType::Float32);
  if (!scatters) call.out = call.in;
  group.run(call);
  const bool gets = what != Collective::Reduce || topology.rank == call.root;
  for (std::size_t i = 0; i < count; i += 1 + i / 50) {
    const float got = scatters ? reinterpret_cast<float*>(call.out.data)[i] : terms[i];
    const std::size_t index = scatters ? topology.rank * count + i : i;
    CHECK(got == (gets ? ordered_sum(topology, index) : term(topology.rank, i)), "%s, %zu of %zu",
          name(what), i, count);
  }
}

void ragged_alltoall(Group& group, std::int64_t n) {
  const int rank = group.topology().rank, size = group.topology().size;
  const auto part = [&](int from, int to) {
    return ramp((from + 2 * to) % 3 * n, from * size + to);
  };
  Numbers in, expected;
  Call call;
  for (int other = 0; other < size; ++other) {
    const Numbers sent = part(rank, other), got = part(other, rank);
    in.insert(in.end(), sent.begin(), sent.end());
    expected.insert(expected.end(), got.begin(), got.end());
    call.send_sizes.of.push_back(sent.size());
  }
  call.send_sizes.given = true;
  prepare(call, Collective::AllToAllV, in);
  group.run(call);
  CHECK(numbers_in(call.out) == expected, "%ld", n);
}

void alltoall_in_place(Group& group, std::int64_t n) {
  const std::int64_t rank = group.topology().rank, size = group.topology().size;
  Numbers numbers = ramp(n * size, rank * n * size), expected;
  for (int other = 0; other < size; ++other) {
    const Numbers got = ramp(n, (other * size + rank) * n);
    expected.insert(expected.end(), got.begin(), got.end());
  }
  Call call;
  prepare(call, Collective::AllToAll, numbers);
  call.out = call.in;
  call.keeper.offered = true;
  group.run(call);
  CHECK(numbers == expected, "%ld", n);
}

void every_collective(Group& group, std::int64_t n) {
  const std::int64_t rank = group.topology().rank, size = group.topology().size, root = size / 2;
  for (const Algorithm algorithm : {Algorithm::OneShot, Algorithm::TwoShot}) {
    reduce_in_order(group, Collective::AllReduce, algorithm, 8 * n);
    reduce_in_order(group, Collective::Reduce, algorithm, n);
  }
  reduce_in_order(group, Collective::ReduceScatter, Algorithm::Auto, 2 * n);
  Numbers all = ramp(n * size, 0), mine = ramp(n, rank * n);
  CHECK(run(group, Collective::AllGather, mine) == all, "%ld", n);
  CHECK(run(group, Collective::Broadcast, ramp(4 * n, rank), root) == ramp(4 * n, root), "%ld", n);
  Call scatter;
  scatter.what = Collective::Scatter;
  scatter.root = root;
  if (rank == root) scatter.in = view_of(all);
  group.run(scatter);
  CHECK(numbers_in(scatter.out) == mine, "%ld", n);
  const Numbers gathered = run(group, Collective::Gather, mine, root);
  CHECK(rank != root || gathered == all, "%ld", n);
  ragged_alltoall(group, n);
  alltoall_in_place(group, n);
}

// One rank makes a call that takes another way than the others', and the group goes on.
void disagreements(Group& group) {
  const bool odd = group.topology().rank == group.topology().size - 1;
  const std::vector<int> blamed{group.topology().size - 1};
  expect(ErrorKind::Mismatch, blamed,
         [&] { run(group, odd ? Collective::AllGather : Collective::Broadcast, ramp(9, 0)); });
  expect(ErrorKind::Mismatch, blamed,
         [&] { run(group, Collective::AllReduce, ramp(odd ? 3 : 200000, 0)); });
  every_collective(group, 1);
}

// The longest size takes several chunks, and the middle one spreads more than a slot.
void results(const Hosts& hosts, Transport::Traits traits, std::size_t message_cost) {
  Network network(hosts.size(), traits, 2e-4);
  on_each(make_groups(hosts, network, Memory::OneMapping, message_cost), [&](Group& group) {
    every_collective(group, message_cost == kRide ? 7000 : 34000);
    if (traits.eager) every_collective(group, 9000);  // which goes in parts
    disagreements(group);
  });
}

// A call of middle size crosses directly. Ranks that make it still meet those that make another.
void direct_crossings(int size, Transport::Traits traits) {
  constexpr std::int64_t kPart = 3000;
  Network network(size, traits, 2e-4);
  const Groups groups = make_groups(one_rank_each(size), network, Memory::OneMapping, kUsual);
  on_each(groups, [&](Group& group) { alltoall_in_place(group, kPart); });
  for (int rank = 0; rank < size; ++rank) {
    const Network::Count count = network.take_count(rank);
    CHECK(count.transfers == size - 1u && count.depth == 1, "%lu transfers, %lu deep",
          count.transfers, count.depth);
  }
  on_each(groups, [&](Group& group) {
    const auto disagree = [&](int odd, std::int64_t its_part, std::int64_t others_part) {
      const Numbers in((group.topology().rank == odd ? its_part : others_part) * size);
      expect(ErrorKind::Mismatch, {odd}, [&] { run(group, Collective::AllToAll, in); });
    };
    for (const std::int64_t other : {kPart / 1000, kPart + 1, kPart * 10}) {
      disagree(0, kPart, other);
      disagree(2, other, kPart);
    }
    every_collective(group, kPart);
  });
  close_drained(groups, network);
}

// Short parts are gathered in as many steps as a meeting has, also where some are empty.
void doubling() {
  constexpr int kSize = 7, kSteps = 3;
  Network network(kSize, kLikeMpi, 2e-4);
  const Groups groups = make_groups(one_rank_each(kSize), network, Memory::OneMapping, kPipe);
  on_each(groups, [](Group& group) { run(group, Collective::AllGather, Numbers(1000)); });
  CHECK(network.take_count(0).transfers == 2 * kSteps, "a meeting, and the steps");
  on_each(groups, [](Group& group) {
    for (const std::int64_t n : {20, 2500}) every_collective(group, n);
  });
  close_drained(groups, network);
}

// The most that one host sends in a call, with the longest chain; and what all send together.
struct Counts {
  Network::Count most;
  std::uint64_t bytes = 0;
};

void growth(int hosts) {
  Network network(hosts, kLikeMpi, 1e-4);
  const Groups groups = make_groups(one_rank_each(hosts), network, Memory::OneMapping, kUsual);
  const auto count = [&](Collective what, std::size_t bytes) {
    on_each(groups, [&](Group& group) {
      what == Collective::Barrier ? barrier(group) : void(run(group, what, Numbers(bytes / 8)));
    });
    Counts counts;
    for (int rank = 0; rank < hosts; ++rank) {
      const Network::Count one = network.take_count(rank);
      counts.most = {std::max(counts.most.transfers, one.transfers),
                     std::max(counts.most.bytes, one.bytes),
                     std::max(counts.most.depth, one.depth)};
      counts.bytes += one.bytes;
    }
    std::printf("%3d hosts, %-14s of %8zu B: %4lu transfers, %2lu deep, %8lu B at most\n", hosts,
                name(what), bytes, counts.most.transfers, counts.most.depth, counts.most.bytes);
    return counts;
  };
  const std::uint64_t n = hosts, rounds = std::ceil(std::log2(hosts));
  const std::uint64_t empty = 16 * rounds, packet = 32;  // of one number
  const auto one_meeting = [&](const Counts& counts, std::uint64_t packets_of_one_host) {
    return counts.most.transfers == rounds && counts.most.depth == rounds &&
           counts.most.bytes <= empty + packets_of_one_host * packet;
  };
  CHECK(one_meeting(count(Collective::Barrier, 0), 0), "barrier");
  CHECK(one_meeting(count(Collective::AllReduce, 8), n - 1), "allreduce");
  CHECK(one_meeting(count(Collective::AllGather, 8), n - 1), "allgather");
  CHECK(one_meeting(count(Collective::AllToAll, 8 * n), rounds * n / 2), "alltoall");
  CHECK(one_meeting(count(Collective::ReduceScatter, 8 * n), rounds * n / 2), "reduce_scatter");
  const Counts small = count(Collective::Broadcast, 8);
  CHECK(one_meeting(small, rounds) && small.bytes == n * empty + (n - 1) * packet, "broadcast");
  const Counts gather = count(Collective::Gather, 8);
  CHECK(one_meeting(gather, n / 2) && gather.bytes <= n * (empty + rounds * packet / 2), "gather");

  // Each rank learns its own sizes, and never the table of all.
  on_each(groups, [](Group& group) { ragged_alltoall(group, 0); });
  for (int rank = 0; rank < hosts; ++rank) {
    CHECK(network.take_count(rank).bytes <= 2 * empty + rounds * n / 2 * 48, "alltoallv");
  }

  // Large calls send the least that can be sent, to within the rounding of shares.
  const std::uint64_t large = n * std::max<std::uint64_t>(8 << 10, round_up((2 << 20) / n, 4096));
  const auto near = [&](std::uint64_t sent, std::uint64_t least) {
    return sent >= least && sent <= least + least / 50;
  };
  CHECK(near(count(Collective::AllReduce, large).most.bytes, 2 * (n - 1) * large / n), "allreduce");
  CHECK(near(count(Collective::Reduce, large).most.bytes, large), "reduce");
  const Counts broadcast = count(Collective::Broadcast, large);
  CHECK(near(broadcast.most.bytes, large) && near(broadcast.bytes, (n - 1) * large), "broadcast");
  CHECK(near(count(Collective::AllGather, large / n).most.bytes, (n - 1) * large / n), "allgather");
  CHECK(near(count(Collective::AllToAll, large).most.bytes, (n - 1) * large / n), "alltoall");
  close_drained(groups, network);
}

// Its caller could change it after a failure, and an eager send would then overtake that news.
void an_input_goes_only_by_consent(std::size_t eager) {
  Network network(2, {true, false, false, eager}, 0);
  const Groups groups = make_groups(one_rank_each(2), network, Memory::OneMapping, kPipe);
  on_each(groups, [&](Group& group) {
    const int rank = group.topology().rank;
    for (const std::size_t part : {40 << 10, 150 << 10, 400 << 10}) {
      Numbers in(2 * part / sizeof(Numbers::value_type));
      Call call;
      prepare(call, Collective::AllToAll, in);
      call.keeper.offered = true;
      group.run(call);
      const bool lent = network.take_count(rank).sources.count(call.in.data + (1 - rank) * part);
      CHECK(lent == (part == 400 << 10), "a part of %zu bytes", part);
    }
  });
  close_drained(groups, network);
}

// A rank is lost amid large calls. The others name it, and free their buffers at once.
void lost_peer(Transport::Traits traits, bool silent) {
  constexpr int kLost = 2;
  Network network(4, traits, 1e-4);
  const Groups groups = make_groups(one_rank_each(4), network, Memory::OneMapping, kPipe);
  on_each(groups, [&](Group& group) {
    const auto calls = [&] {
      for (int step = 0;; ++step) {
        if (step == 2 && group.topology().rank == kLost) {
          network.lose(kLost, silent);
          return group.abort("nobody hears this");
        }
        if (step == 2 && silent) group.set_timeout(0.2);
        CHECK(run(group, Collective::AllReduce, ramp(9000, 1)) == ramp(9000, 4, 4), "a wrong sum");
      }
    };
    if (group.topology().rank == kLost) return calls();
    expect(silent ? ErrorKind::Timeout : ErrorKind::Peer, {kLost}, calls);
  });
  close_all(groups);
  for (const auto& group : groups) CHECK(!group->link().drained(), "it ended in good order");
}

// Each rank leaves while its messages, and its peers' answers, are still on their way.
void goodbyes(Transport::Traits traits) {
  constexpr int kSize = 3, kMessages = 20;
  Network network(kSize, traits, 1e-3);
  const Groups groups = make_groups(one_rank_each(kSize), network, Memory::OneMapping, kUsual);
  on_each(groups, [&](Group& group) {
    const int rank = group.topology().rank;
    barrier(group);
    for (int i = 0; rank > 0 && i < kMessages; ++i) {
      CHECK(receive(group, rank - 1, i) == ramp(i * i * i * 19, i), "message %d", i);
    }
    for (int i = 0; rank + 1 < kSize && i < kMessages; ++i) {
      send(group, ramp(i * i * i * 19, i), rank + 1, i);
    }
    std::thread asking([&] {
      for (int i = 0; i < 20; ++i) group.link().probe((rank + 1) % kSize);
    });
    group.close("", nullptr);
    asking.join();
    CHECK(group.link().drained(), "rank %d", rank);
  });
  CHECK(network.frames_after_abort() == 0, "connections were closed before the goodbyes");
  CHECK(network.strays() == 0, "%zu sends were never received", network.strays());
}

void an_object_that_stops_breaks_the_group() {
  Network network(2, kLikeMpi, 0);
  const Groups groups = make_groups({0, 1}, network, Memory::OneMapping, kUsual);
  groups[0]->set_timeout(0.05);
  expect(ErrorKind::Timeout, {1}, [&] { receive(*groups[0], 1, 0); });
  CHECK(!groups[0]->health().broken(), "a receive that matched nothing");
  expect(ErrorKind::Timeout, {1}, [&] { receive(*groups[0], 1, kFirstPartTag); });
  CHECK(groups[0]->health().failure().ranks == std::vector<int>{1}, "the sender is the cause");
  close_all(groups);
}

// The rank that broke the group has told only its own host. Another leaves, and is not blamed.
void the_cause_comes_before_the_goodbye() {
  Network network(3, kLikeMpi, 1e-3);
  on_each(make_groups({0, 0, 1}, network, Memory::MappingEach, kUsual), [](Group& group) {
    const int rank = group.topology().rank;
    if (rank == 0) return group.health().fail(Error(ErrorKind::Peer, "out of paper", {0}), false);
    expect(ErrorKind::Peer, {0}, [&] { receive(group, 3 - rank, 0); });
    group.close("", nullptr);
  });
}

}  // namespace

// SharedMemory::release swaps pages under threads on their way out of a call, by design.
extern "C" const char* __tsan_default_suppressions() {
  return "race:pgcore::SharedMemory::release\n";
}

int main(int argc, char** argv) {
  if (argc > 1) {
    results({0, 1, 2, 3}, kLikeGloo, kRide);
    results({0, 0, 1, 1}, kLikeMpi, kPipe);
    results({0, 1, 0, 2, 1}, kLikeGloo, kPipe);
    direct_crossings(4, kLikeGloo);
    for (int hosts : {16, 45, std::atoi(argv[1])}) growth(hosts);
    return 0;
  }
  results({0, 1, 2}, kLikeMpi, kPipe);
  results({0, 1, 0}, kLikeGloo, kPipe);
  results({0, 1, 0, 2, 1}, kLikeMpi, kRide);
  direct_crossings(5, kLikeMpi);
  doubling();
  for (std::size_t eager : {0, 63 << 10}) an_input_goes_only_by_consent(eager);
  for (int hosts : {2, 5}) growth(hosts);
  for (const Transport::Traits& traits : {kLikeMpi, kLikeGloo}) goodbyes(traits);
  the_cause_comes_before_the_goodbye();
  an_object_that_stops_breaks_the_group();
  lost_peer(kLikeGloo, false);
  lost_peer(kLikeMpi, true);
  std::puts("the protocol holds");
}
