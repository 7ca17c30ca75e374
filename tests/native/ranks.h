// Ranks as threads, so that the sanitizers see both ends of every flag, ring and transfer.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "check.h"
#include "group/group.h"
#include "network.h"

namespace pgcore {

using Numbers = std::vector<std::int64_t>;
using Hosts = std::vector<int>;

// ThreadSanitizer knows memory by its address, so a host's ranks share one SharedMemory. A rank
// that closes gives up its SharedMemory, so where one closes early each maps the segment for
// itself.
enum class Memory { OneMapping, MappingEach };

struct NoLog final : Log {
  void warn(const std::string&, bool) override {}
};

using Groups = std::vector<std::shared_ptr<Group>>;

inline Groups make_groups(const Hosts& hosts, Network& network, Memory memory,
                          std::size_t message_cost) {
  const int size = hosts.size();
  Groups groups;
  std::map<int, std::shared_ptr<SharedMemory>> mappings;
  std::map<int, int> files;
  for (int rank = 0; rank < size; ++rank) {
    const Topology topology(rank, hosts);
    const std::size_t bytes = Segment::bytes(topology.local_size(), size);
    int& file = files[topology.host];
    if (topology.index == 0) {
      file = memfd_create("test", 0);
      CHECK(ftruncate(file, bytes) == 0, "no segment");
    }
    std::shared_ptr<SharedMemory>& mapping = mappings[topology.host];
    if (!mapping || memory == Memory::MappingEach) {
      mapping = std::make_shared<SharedMemory>(dup(file), bytes);
    }
    GroupOptions options;
    options.name = "test";
    options.rank = rank;
    options.hosts = hosts;
    options.mapping = mapping;
    options.transport = network.transport(rank);
    options.message_cost = message_cost;
    options.log = std::make_shared<NoLog>();
    options.timeout = 120;
    options.oversubscribed = true;
    options.oneshot_max = 4096;
    groups.push_back(make_group(options));
  }
  for (const auto& [host, file] : files) close(file);
  return groups;
}

// Runs `body(group)` on a thread for each rank.
inline void on_each(const Groups& groups, FunctionRef<void(Group&)> body) {
  std::vector<std::thread> threads;
  for (const auto& group : groups) threads.emplace_back([&] { body(*group); });
  for (std::thread& thread : threads) thread.join();
}

template <class F>
void on_ranks(const Hosts& hosts, F body, Memory memory = Memory::OneMapping) {
  Network network(hosts.size(), kLikeMpi, 0);
  on_each(make_groups(hosts, network, memory, 4096), [&](Group& group) { body(group); });
}

inline View view_of(Numbers& numbers) {
  return flat_view(numbers.data(), numbers.size(), DType::Int64);
}

inline Numbers ramp(std::size_t count, std::int64_t first, std::int64_t step = 1) {
  Numbers numbers(count);
  for (std::size_t i = 0; i < count; ++i) numbers[i] = first + step * std::int64_t(i);
  return numbers;
}

inline Numbers numbers_in(const View& view) {
  Numbers numbers(view.present() ? view.count() : 0);
  copy_bytes(numbers.data(), view.data, numbers.size() * sizeof numbers[0]);
  return numbers;
}

inline void prepare(Call& call, Collective what, Numbers& in) {
  call.what = what;
  call.in = view_of(in);
  if (what == Collective::AllReduce || what == Collective::Broadcast) call.out = call.in;
}

inline Numbers run(Group& group, Collective what, Numbers in, int root = 0) {
  Call call;
  prepare(call, what, in);
  call.root = root;
  group.run(call);
  return numbers_in(call.out);
}

inline void barrier(Group& group) {
  Call call;
  group.run(call);
}

inline Numbers receive(Group& group, int source, std::int64_t tag) {
  Message message;
  message.peer = source;
  message.tag = tag;
  group.receive(message);
  return numbers_in(message.buffer);
}

inline void send(Group& group, Numbers numbers, int peer, std::int64_t tag) {
  Message message;
  message.peer = peer;
  message.tag = tag;
  message.buffer = view_of(numbers);
  // Odd tags are lent to the wire, where they are long enough.
  message.keeper.offered = tag % 2;
  group.send(message);
  CHECK(!message.keeper.needed, "a lent send failed");
}

template <class F>
void expect(ErrorKind kind, const std::vector<int>& ranks, F action) {
  try {
    action();
  } catch (const Error& error) {
    CHECK(error.kind == kind && error.ranks == ranks, "%s", error.what());
    return;
  }
  CHECK(false, "no error");
}

}  // namespace pgcore
