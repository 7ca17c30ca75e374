// Scenarios in which calls succeed.
#pragma once

#include <array>
#include <numeric>
#include <thread>

#include "scenario.h"

using namespace std::chrono_literals;
using pgutils::DType;
using pgutils::PgHelper;
using pgutils::ReduceOp;
using pgutils::wrap_tensor;
using Ints = std::vector<int>;

template <class F>
Ints each(int count, F value) {
  Ints values;
  for (int i = 0; i < count; ++i) values.push_back(value(i));
  return values;
}

// Rank r gives r copies of r.
inline Ints ragged(int size) {
  Ints all;
  for (int r = 0; r < size; ++r) all.insert(all.end(), r, r);
  return all;
}

SCENARIO(collectives) {
  const int rank = g->getRank(), size = g->getSize(), sum = size * (size - 1) / 2, last = size - 1;
  const Ints ranks = each(size, [](int r) { return r; });
  EXPECT(g->barrier()->wait());

  int x = rank, y = -1;
  g->allreduce(x);  // the work's last owner waits
  EXPECT(x == sum);
  g->allreduce_into(rank, y, {ReduceOp::MAX, 60s, pgutils::Algorithm::TwoShot})->wait();
  EXPECT(y == last);
  x = rank;
  g->reduce(x, last)->wait();
  EXPECT(x == (rank == last ? sum : rank));
  y = -1;
  g->reduce_into(rank + 5, y, 0, {ReduceOp::MIN})->wait();
  EXPECT(y == (rank == 0 ? 5 : -1));
  x = rank;
  g->broadcast(x, last)->wait();
  EXPECT(x == last);

  Ints out(size, -1);
  g->allgather(rank, out)->wait();
  EXPECT(out == ranks && g->allgather(rank)->values<int>() == ranks);
  const Ints column{rank, rank + size};
  EXPECT(g->allgather(wrap_tensor(column).shaped({2, 1}), {}, {60s, 1})->values<int>() ==
         each(2 * size, [](int i) { return i; }));
  const auto gathered = g->allgatherv(Ints(rank, rank));
  EXPECT(gathered->values<int>() == ragged(size));
  EXPECT(gathered->sizes() == Numbers(ranks.begin(), ranks.end()));

  g->reduce_scatter(ranks, x)->wait();
  EXPECT(x == rank * size);
  EXPECT(g->reduce_scatterv(ragged(size), {}, ranks)->values<int>() == Ints(rank, rank * size));
  g->alltoall(each(size, [&](int r) { return 10 * rank + r; }), out)->wait();
  EXPECT(out == each(size, [&](int r) { return 10 * r + rank; }));
  const auto exchanged = g->alltoallv(ragged(size), {}, ranks);
  EXPECT(exchanged->values<int>() == Ints(rank * size, rank));
  EXPECT(exchanged->sizes() == Numbers(size, rank));

  out.assign(size, -1);
  g->gather(rank, out, last)->wait();
  EXPECT(out == (rank == last ? ranks : Ints(size, -1)));
  (rank == last ? g->scatter(ranks, x, last) : g->scatter({}, x, last))->wait();
  EXPECT(x == rank);

  std::vector<float> large(300'001, float(rank));
  g->allreduce(large, {ReduceOp::AVG})->wait();
  EXPECT(large == std::vector<float>(300'001, float(sum) / float(size)));
  g->synchronize();
}

SCENARIO(messages) {
  const int rank = g->getRank(), size = g->getSize();
  const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  const auto any = g->recv({}, pgutils::kAnySource, 7);
  const auto large = g->send(Ints(500'000, rank), next, 8);  // the work owns this temporary
  g->send(Ints(rank + 1, 3), next, 7);
  EXPECT(any->values<int>() == Ints(previous + 1, 3));
  EXPECT(any->sourceRank() == previous && any->tag() == 7);
  Ints out(500'000);
  EXPECT(g->recv(out, previous, pgutils::kAnyTag)->tag() == 8 && out == Ints(500'000, previous));
  EXPECT(large->wait());

  int x = -1;
  auto pending = g->recv(x, previous, 9);
  EXPECT(thrown<pgutils::TimeoutError>([&] { pending->wait(1ms); }).ranks() == Ints{previous});
  pending.reset();  // withdrawn, since its wait ran out
  pending = g->recv(x, previous, 9);
  EXPECT(pending->cancel() && pending->isCompleted() && !pending->cancel());
  EXPECT(has(thrown<pgutils::Error>([&] { pending->wait(); }), "withdrawn"));
  thrown<std::range_error>([&] {
    const auto unwound = g->recv(x, previous, 9);
    throw std::range_error("");
  });
  g->barrier();
  g->send(rank, next, 9);
  EXPECT(g->recv({}, previous, 9)->values<int>() == Ints{previous} && x == -1);
}

// A work completes with no wait, also just after callers have been prompt.
SCENARIO(progress) {
  const int size = g->getSize();
  for (int round = 0; round < 12; ++round) {
    for (int i = 0; i < 40; ++i) {
      int x = i;
      g->allreduce(x)->wait();
      EXPECT(x == i * size);
    }
    Ints values(1 + round % 3, round);
    std::vector<pgutils::WorkPtr> works;
    for (int& value : values) works.push_back(g->allreduce(value));
    if (round % 4 == 1) works.back()->wait(60s);
    if (round % 4 == 2) g->synchronize();
    while (!works.back()->isCompleted()) std::this_thread::sleep_for(100us);
    EXPECT(values == Ints(values.size(), round * size));
  }
}

SCENARIO(forms) {
  const int rank = g->getRank(), size = g->getSize();
  const PgHelper helper{g};
  const Ints ranks = each(size, [](int r) { return r; });
  int scalar = rank, plain[2] = {rank, rank};
  const int constant = rank;
  Ints vector{rank}, out(size);
  const Ints fixed{rank};
  const auto in = [&](pgutils::Input input) {
    out.assign(size, -1);
    return helper.allgather(std::move(input), out)->wait() && out == ranks;
  };
  EXPECT(in(scalar) && in(constant) && in(&scalar) && in(&constant) && in(rank + 0));
  EXPECT(in(vector) && in(fixed) && in(&vector) && in(&fixed) && in(Ints{rank}));
  EXPECT(in(std::ref(scalar)) && in(std::cref(scalar)));
  EXPECT(in(std::ref(vector)) && in(std::cref(vector)));
  EXPECT(in(wrap_tensor(&scalar, 1)) && in(wrap_tensor(&constant, 1)));
  EXPECT(in(std::array<int, 1>{rank}) && in(wrap_tensor(&scalar, 1, DType::Int32)));
  int* pointer = &scalar;
  EXPECT(in(pointer) && in(std::ref(pointer)) && in(std::cref(pointer)));

  const auto in_place = [&](pgutils::Output data, int& value) {
    value = 1;
    return helper.allreduce(std::move(data))->wait() && value == size;
  };
  EXPECT(in_place(scalar, scalar) && in_place(&scalar, scalar));
  EXPECT(in_place(std::ref(scalar), scalar) && in_place(wrap_tensor(&scalar, 1), scalar));
  EXPECT(in_place(vector, vector[0]) && in_place(&vector, vector[0]));
  EXPECT(in_place(std::ref(vector), vector[0]) && in_place(plain, plain[1]));

  const auto bytes = wrap_tensor(static_cast<void*>(out.data()), size * sizeof(int));
  EXPECT(bytes.dtype() == DType::Int8 && bytes.data() == out.data());
  out.assign(size, -1);
  helper.allgather(wrap_tensor(static_cast<const void*>(&constant), sizeof(int)), bytes)->wait();
  EXPECT(out == ranks);

  const auto sized = [&](pgutils::Sizes sizes) {
    Ints all(ragged(size).size(), -1);
    return helper.allgatherv(Ints(rank, rank), all, sizes) && all == ragged(size);
  };
  const std::vector<std::size_t> wide(ranks.begin(), ranks.end());
  EXPECT(sized(ranks) && sized(std::cref(ranks)) && sized(wide) && sized(std::cref(wide)));
  EXPECT(sized(std::vector<std::uint8_t>(ranks.begin(), ranks.end())));
  const auto receive = helper.recv(scalar, rank, 3);
  PGCHECK_THROW(helper.send(41, rank, 3));
  EXPECT(receive->wait() && scalar == 41);
}

// Meets a Python rank that passes these dtypes, in this order, with 1 as its value.
template <class... Types>
void reduce_largest(pgutils::Group& g) {
  const auto one = [&](auto largest) {
    auto value = largest;
    g.allreduce(value, {ReduceOp::MAX})->wait();
    EXPECT(value == largest);
  };
  (one(std::is_same_v<Types, char> ? Types(127) : std::numeric_limits<Types>::max()), ...);
}

SCENARIO(types) {
  reduce_largest<bool, char, signed char, unsigned char, short, unsigned short, int, unsigned, long,
                 unsigned long, long long, unsigned long long, std::uint64_t, std::size_t, char16_t,
                 char32_t, float, double>(*g);
  std::complex<float> narrow(1, 2);
  std::complex<double> wide(1, 2);
  g->allreduce(narrow);
  g->allreduce(wide);
  EXPECT(narrow == std::complex<float>(2, 2) && wide == std::complex<double>(2, 2));
}

// Rank 0's half of test_cpp_meets_python.
SCENARIO(meet_python) {
  std::int64_t x = 1;
  g->allreduce(x);
  EXPECT(x == 3);
  std::vector<float> matrix(6, 1);
  g->allreduce(wrap_tensor(matrix).shaped({2, 3}));
  EXPECT(matrix == std::vector<float>(6, 3));
  std::uint16_t one = 0x3F80;
  g->allreduce(wrap_tensor(&one, 1, DType::BFloat16));
  EXPECT(one == 0x4000);
  EXPECT(g->allgatherv(Numbers{7})->values<std::int64_t>() == Numbers{7, 8, 9});
  g->send(std::string("hello"), 1, 4);
  EXPECT(g->recv({}, 1, 5)->values<double>() == std::vector<double>{0.5});
  const auto part = g->split(0, 1);
  EXPECT(part->getRank() == 1);
  PGCHECK_THROW(part->barrier());
  part->close();
}

SCENARIO(splitting) {
  const int rank = g->getRank(), size = g->getSize();
  const auto reversed = g->split(-3, -rank);
  EXPECT(reversed->getRank() == size - 1 - rank && *reversed != *g);
  EXPECT(reversed->allgather(rank)->values<int>() == reversed->getRanks());
  reversed->setTimeout(1500ms);
  EXPECT(reversed->getTimeout() == 1500ms);
  thrown<pgutils::ValueError>([&] { reversed->setTimeout(0s); });
  const auto first = g->split(rank == 0 ? std::optional<std::int64_t>(0) : std::nullopt);
  EXPECT(rank == 0 ? first->getSize() == 1 : !first);
  if (first) first->close();
  reversed->close();
  reversed->close();
  EXPECT(reversed->isClosed() &&
         has(thrown<pgutils::Error>([&] { reversed->barrier(); }), "closed"));
  EXPECT(has(thrown<pgutils::Error>([&] { reversed->to_python(); }), "closed"));
}

// `g` is Python's world; the arguments are use_mpi(), and local()'s rank and size.
SCENARIO(standing) {
  const auto world = pgutils::get_world_pg(), local = pgutils::get_local_pg();
  EXPECT(*world == *g && world == pgutils::get_world_pg() && *local != *world);
  EXPECT(pgutils::useMPI() == bool(args[0]));
  EXPECT(local->getRank() == args[1] && local->getSize() == args[2]);
  PGCHECK_THROW(local->barrier());
}

SCENARIO(no_world) {
  EXPECT(!pgutils::get_world_pg() && !pgutils::get_local_pg());
  thrown<pgutils::ConfigError>([] { PgHelper{pgutils::get_world_pg()}; });
}

// The arguments: device, stream, count, and the addresses of float[count], float[count * size] and
// float[count].
SCENARIO(on_device) {
  const auto at = [&](int index, std::size_t count) {
    return wrap_tensor(reinterpret_cast<float*>(args[index]), count)
        .on_device(int(args[0]), reinterpret_cast<void*>(args[1]));
  };
  const int rank = g->getRank(), size = g->getSize();
  const auto mine = at(3, args[2]);
  PGCHECK_THROW(g->allgather(mine, at(4, args[2] * size)));
  const auto receive = g->recv(at(5, args[2]), (rank + size - 1) % size);
  PGCHECK_THROW(g->send(mine, (rank + 1) % size));
  PGCHECK_THROW(receive);
  PGCHECK_THROW(PgHelper{g}.allreduce(mine));
}

// A consumer whose headers ended a struct earlier: what lies beyond its size is not read.
SCENARIO(shorter_structs) {
  namespace abi = pgutils::abi;
  const abi::Api* const api = pgutils::detail::api();
  int x = 1;
  const pgutils::Buffer buffer = wrap_tensor(x);
  abi::Buffer plain = buffer.memory.describe();
  plain.size = offsetof(abi::Buffer, problem);
  plain.problem = "beyond the end";
  abi::Call call{};
  call.size = offsetof(abi::Call, sizes);
  call.what = abi::Collective::AllReduce;
  call.in = call.out = &plain;
  call.sizes = reinterpret_cast<const std::int64_t*>(8);
  call.size_count = 1;
  abi::Work* work = nullptr;
  pgutils::detail::check(api, api->collective(g->handle(), &call, &work));
  api->release_work(work);
  EXPECT(x == g->getSize());
}
