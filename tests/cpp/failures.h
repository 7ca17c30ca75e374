// Scenarios in which calls fail.
#pragma once

#include "calls.h"

// Rank 0 makes each mistake. The others must hear of it, and the group must go on.
SCENARIO(bad_arguments) {
  const int size = g->getSize();
  const PgHelper helper{g};
  int x = 1;
  Ints out(size, -1);
  const auto refused = [&](pgutils::ErrorKind kind, const char* words, std::function<void()> call) {
    if (g->getRank() == 0) {
      const auto error = thrown<pgutils::Error>(call);
      PGCHECK_THROW_WITH_INFO(error.kind() == kind && has(error, words), error.what());
    } else {
      const auto error = thrown<pgutils::MismatchError>([&] { g->allreduce(x)->wait(); });
      PGCHECK_THROW_WITH_INFO(has(error, words), error.what());
    }
    EXPECT(x == 1 && out == Ints(size, -1) && g->barrier()->wait());
  };
  const auto value = pgutils::ErrorKind::Value, type = pgutils::ErrorKind::Type;
  refused(value, "one for each", [&] { helper.allgatherv(x, out, Ints{}); });
  refused(value, "sizes[0] is 2", [&] { helper.allgatherv(x, out, Ints(size, 2)); });
  refused(value, "from 0 up",
          [&] { helper.allgatherv(x, out, std::vector<std::size_t>(size, -1)); });
  refused(value, "but the result is", [&] { helper.allgatherv(x, x, Ints(size, 1)); });
  refused(type, "not defined for int32", [&] { g->allreduce(x, {ReduceOp::AVG}); });
  refused(value, "op 99", [&] { g->allreduce(x, {ReduceOp(99)}); });
  refused(value, "root=9", [&] { g->broadcast(x, 9); });
  refused(type, "null pointer", [&] { g->allreduce(static_cast<Ints*>(nullptr)); });
  refused(value, "null pointer", [&] { g->allreduce(wrap_tensor(static_cast<int*>(nullptr), 2)); });
  refused(value, "check its size", [&] { g->allreduce(wrap_tensor(&x, std::size_t(-1))); });
  refused(type, "shape", [&] { g->allreduce(wrap_tensor(x).shaped({2, 2})); });
  refused(value, "needs an output", [&] { g->allgather(wrap_tensor(x).on_device(0, nullptr)); });

  thrown<pgutils::ValueError>([&] { g->send(x, size); });
  thrown<pgutils::ValueError>([&] { g->send(x, 0, pgutils::kAnyTag); });
  thrown<pgutils::ValueError>([&] { g->recv(x, 0, -2); });
  thrown<pgutils::ValueError>([&] { g->recv(x, -2); });
  thrown<pgutils::TypeError>([&] { g->allgather(x)->values<float>(); });
  thrown<pgutils::ValueError>([&] { g->allgather(x, out)->values<int>(); });
}

SCENARIO(macros) {
  const auto place = [](int line) { return std::string(__FILE__) + ":" + std::to_string(line); };
  int calls = 0;
  const auto info = [&] { return "step " + std::to_string(++calls); };
  PGCHECK_THROW_WITH_INFO(++calls == 1, info());
  EXPECT(calls == 1);

  auto error = thrown<pgutils::Error>([&] { PGCHECK_THROW(calls == 7); });
  EXPECT(error.what() == place(__LINE__ - 1) + ": calls == 7 failed: it gave false");
  error = thrown<pgutils::Error>([&] { PGCHECK_THROW_WITH_INFO(pgutils::WorkPtr(), info()); });
  const std::string start = place(__LINE__ - 1) + ": pgutils::WorkPtr() failed (step 2)";
  EXPECT(error.what() == start + ": it gave an empty work");

  Ints data(g->getRank() == 0 ? 2 : 3);
  const int line = __LINE__ + 2;
  try {
    PGCHECK_THROW(g->allreduce(data));
    throw std::logic_error("a mismatch passed");
  } catch (const pgutils::MismatchError& outer) {
    const auto cause = thrown<pgutils::MismatchError>([&] { std::rethrow_if_nested(outer); });
    EXPECT(outer.what() == place(line) + ": g->allreduce(data) failed: " + cause.what());
    EXPECT(outer.ranks() == cause.ranks() && cause.ranks().at(0) == 0);
  }
  try {
    PGCHECK_THROW(data.at(9) == 0);
    throw std::logic_error("an exception passed");
  } catch (const pgutils::BackendError& outer) {
    thrown<std::out_of_range>([&] { std::rethrow_if_nested(outer); });
  }
}

SCENARIO(checked_sum) {
  std::vector<float> data(args[0]);
  PGCHECK_THROW(g->allreduce(data));
}

SCENARIO(dropped_failure) {
  Ints data(g->getRank() + 1);
  g->allreduce(data);
  thrown<pgutils::MismatchError>([&] { g->synchronize(); });
}

SCENARIO(impatient) { g->barrier({50ms})->wait(); }
SCENARIO(aborting) { g->abort("no more requests"); }

// These never end by themselves, while a peer stays away.
SCENARIO(stuck_in_wait) { g->barrier()->wait(); }
SCENARIO(stuck_in_poll) {
  const auto work = g->barrier();
  while (!work->isCompleted()) std::this_thread::sleep_for(1ms);
  work->wait();
}
SCENARIO(stuck_in_recv) { g->recv({}, 1, 77)->wait(); }
SCENARIO(stuck_in_split) { g->split(0); }

// In and out of the core, for longer than the interpreter takes to end.
SCENARIO(calling_for_ever) {
  for (;;) thrown<pgutils::Error>([&] { g->barrier(); });
}
