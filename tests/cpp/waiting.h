// Scenarios of version 1.1: several buffers, deadlines of messages, and callbacks.
#pragma once

#include <future>

#include "calls.h"

SCENARIO(coalesced) {
  const int rank = g->getRank(), size = g->getSize();
  int one = rank;
  std::vector<double> small(3, 0.5);
  Ints large(300'000, rank);
  PGCHECK_THROW(g->allreduce_coalesced({one, small, large, large}, {ReduceOp::MAX}));
  EXPECT(one == size - 1 && large == Ints(300'000, size - 1));
  PGCHECK_THROW(g->allreduce_coalesced({small, wrap_tensor(large.data(), 1)}));
  EXPECT(small[2] == 0.5 * size && large[0] == size * (size - 1) && large[1] == size - 1);
  PGCHECK_THROW(g->allreduce_coalesced({}));

  const auto cut = [&](int at) {
    g->allreduce_coalesced({wrap_tensor(&small[0], at), wrap_tensor(&small[at], 3 - at)})->wait();
  };
  EXPECT(has(thrown<pgutils::MismatchError>([&] { cut(rank ? 1 : 2); }), "float64[2], float64[1]"));
  const auto bits = wrap_tensor(&one, 4, DType::UInt4);
  EXPECT(has(thrown<pgutils::TypeError>([&] { g->allreduce_coalesced({small, bits}); }),
             "buffers[1]: uint4 can be moved, but not reduced"));
  EXPECT(g->allgather(bits)->buffer().dtype() == DType::UInt4);
}

// Whichever thread fails the pending messages holds the lock that this receive's end needs.
SCENARIO(abort_under_gil) {
  const auto pending = g->recv({}, 1, 7);
  g->abort("enough");
  thrown<pgutils::PeerError>([&] { pending->wait(); });
}

SCENARIO(callbacks) {
  const int rank = g->getRank(), size = g->getSize();
  const int left = (rank + size - 1) % size, right = (rank + 1) % size;
  const auto late = g->recv({}, left, 0, {10ms});
  EXPECT(has(thrown<pgutils::TimeoutError>([&] { late->wait(); }), "waited 0.01 s"));

  const auto seen = std::make_shared<std::array<std::promise<int>, 3>>();
  const auto next = [&](int index) {
    std::future<int> value = (*seen)[index].get_future();
    return value.wait_for(30s) == std::future_status::ready ? value.get() : -2;
  };
  late.addCallback([seen](pgutils::Work& work) {
    thrown<pgutils::Error>([&] { work.wait(); });
    (*seen)[0].set_value(-1);
  });
  EXPECT(late->cancel() && next(0) == -1);

  // The callback keeps the work, so dropping it does not wait.
  g->recv({}, left).addCallback(
      [seen](pgutils::Work& work) { (*seen)[1].set_value(work.values<int>()[0]); });
  PGCHECK_THROW(g->barrier());
  const auto sent = g->send(rank, right, 0, {60s});
  sent->wait();
  bool at_once = false;
  sent.addCallback([&](pgutils::Work&) { at_once = true; });
  EXPECT(at_once);
  g->allgather(1).addCallback(
      [seen](pgutils::Work& work) { (*seen)[2].set_value(int(work.values<int>().size())); });
  PGCHECK_THROW(g->barrier());
  EXPECT(next(1) == left && next(2) == size);
}
