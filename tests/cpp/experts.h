// Scenarios of version 1.2: route, dispatch and combine.
#pragma once

#include "calls.h"

namespace ep = pgutils::ep;
using Floats = std::vector<float>;

// Each rank has two experts. Its first token wants experts 0 and 1, and its second the last one.
SCENARIO(experts) {
  const int rank = g->getRank(), size = g->getSize(), last = 2 * size - 1;
  const ep::Experts experts(g, 2 * size, {0, 0, 4});
  EXPECT(experts.localBegin() == 2 * rank && experts.localEnd() == 2 * rank + 2);
  const Ints ids{1, 0, -1, last};
  const Floats x{1.f + rank, 2, 10.f + rank, 20}, weights{0.5, 0.25, 100, 3};
  const auto tokens = wrap_tensor(x).shaped({2, 2});

  std::optional<ep::Route> route = experts.route(wrap_tensor(ids).shaped({2, 2}));
  const Numbers counts{rank == 0 ? size : 0, rank == 0 || rank == size - 1 ? size : 0};
  const Numbers offsets{0, counts[0] ? 4 : 0, (counts[0] ? 4 : 0) + (counts[1] ? 4 : 0)};
  EXPECT(route->counts() == counts && route->offsets() == offsets && route->rows() == offsets[2]);

  Floats expected(2 * offsets[2]), rows(expected.size(), -1);
  for (int expert = 0; expert < 2; ++expert) {
    for (int source = 0; source < counts[expert]; ++source) {
      expected[2 * (offsets[expert] + source)] = (rank ? 10 : 1) + source;
      expected[2 * (offsets[expert] + source) + 1] = rank ? 20 : 2;
    }
  }
  EXPECT(route->dispatch(tokens)->values<float>() == expected);
  Ints sources(route->rows());
  PGCHECK_THROW(route->dispatch_all({tokens, Ints{rank + 1, rank + 1}}, {rows, sources}));
  EXPECT(rows == expected && (sources.empty() || sources[size - 1] == size));

  const auto y = wrap_tensor(rows).shaped({route->rows(), 2});
  EXPECT(route->combine(y)->values<float>() == Floats{2 * x[0], 4, x[2], 20});
  Floats out(4);
  const auto work = route->combine(y, weights, out, {60s});
  route.reset();  // the work has what it needs
  PGCHECK_THROW(work);
  EXPECT(out == Floats{0.75f * x[0], 1.5, 3 * x[2], 60});
}

SCENARIO(experts_errors) {
  using pgutils::TypeError, pgutils::ValueError;
  const int rank = g->getRank(), size = g->getSize();
  EXPECT(has(thrown<ValueError>([&] { ep::Experts(g, 0); }), "num_experts=0"));
  EXPECT(has(thrown<ValueError>([&] { ep::Experts(g, 2, {0, 8}); }), "needs max_tokens"));
  EXPECT(has(thrown<ValueError>([&] { ep::Experts(g, 2, {-1}); }), "max_tokens=-1"));
  EXPECT(has(thrown<ValueError>([&] { ep::Experts(nullptr, 2); }), "null group"));

  const ep::Experts experts(g, size, {2, 2});
  const auto column = [](Ints ids) {
    const std::int64_t count = ids.size();
    return wrap_tensor(std::move(ids)).shaped({count, 1});
  };
  for (const auto& fault : std::map<std::string, Ints>{
           {"to expert -2", {-2}}, {"routed 3 tokens", {-1, -1, -1}}, {"need 3 rows", {1, 1}}}) {
    const auto error = thrown<pgutils::Error>(
        [&] { experts.route(column(rank == 1 ? fault.second : Ints{rank ? -1 : 1})); });
    EXPECT(has(error, fault.first) && error.ranks() == Ints{1});
  }

  // Rank 1 makes the wrong call, and the others are told why.
  const ep::Route route = experts.route(column({rank}));
  const auto refused = [&](pgutils::ErrorKind kind, const char* words, auto wrong) {
    const auto error = thrown<pgutils::Error>(
        [&] { rank == 1 ? void(wrong()) : void(route.dispatch(Ints{7})->wait()); });
    EXPECT(has(error, words) && error.kind() == (rank == 1 ? kind : pgutils::ErrorKind::Mismatch));
  };
  constexpr auto kType = pgutils::ErrorKind::Type, kValue = pgutils::ErrorKind::Value;
  Floats one(1), two(2);
  refused(kType, "pass int32 or int64", [&] { return experts.route(one); });
  refused(kValue, "shaped({tokens, k})", [&] { return experts.route(Ints{0}); });
  refused(kType, "ids is missing", [&] { return experts.route({}); });
  refused(kValue, "at most", [&] { return ep::Experts(g, 9, {INT32_MAX}).route(column({0})); });
  refused(kValue, "the route has 1 tokens", [&] { return route.dispatch(two); });
  refused(kValue, "the result is float32[2]", [&] { return route.dispatch(Floats(1), one); });
  refused(kType, "the result is int32", [&] { return route.dispatch(Ints{7}, two); });
  refused(kValue, "overlaps", [&] { return route.dispatch(two[1], two); });
  refused(kValue, "overlaps", [&] { return route.dispatch_all({one, one}, {two, two}); });
  refused(kValue, "an output for each", [&] { return route.dispatch_all({one, one}, {two}); });
  refused(kValue, "host memory", [&] { return route.dispatch(wrap_tensor(one).on_device(0, {})); });
  refused(kValue, "the route has 2 rows", [&] { return route.combine(one); });
  refused(kType, "convert it to float16", [&] { return route.combine(Ints(2)); });
  refused(kType, "pass float32", [&] { return route.combine(two, 1.0); });
  refused(kValue, "as ids, [1, 1]", [&] { return route.combine(two, two); });
  refused(kValue, "overlaps", [&] { return route.combine(two, one, one); });

  const ep::Route other = experts.route(column({rank}));
  const auto mixed = [&] { (rank ? route : other).dispatch(one)->wait(); };
  EXPECT(has(thrown<pgutils::MismatchError>(mixed), "along the route of call"));
  EXPECT(route.combine(Floats{5, 6})->values<float>() == Floats{5});
}

SCENARIO(impatient_route) { ep::Experts(g, 2).route(wrap_tensor(0).shaped({1, 1}), {50ms}); }

// One layer on a Python test's tensors, whose experts change nothing.
SCENARIO(layer) {
  const auto [dtype, tokens, slots, hidden] = std::tuple(DType(args[0]), args[1], args[2], args[3]);
  const auto matrix = [&](int index, std::int64_t height, std::int64_t width, DType of) {
    void* const data = reinterpret_cast<void*>(args[index]);
    return wrap_tensor(data, height * width, of).shaped({height, width});
  };
  const ep::Experts experts(g, args[4], {args[5], args[6], args[7]});
  const ep::Route route = experts.route(matrix(9, tokens, slots, DType::Int64));
  EXPECT(route.rows() == args[8]);
  const auto rows = matrix(10, route.rows(), hidden, dtype);
  const DType wide = dtype == DType::Float64 ? dtype : DType::Float32;
  PGCHECK_THROW(route.dispatch(matrix(11, tokens, hidden, dtype), rows));
  PGCHECK_THROW(
      route.combine(rows, matrix(12, tokens, slots, wide), matrix(13, tokens, hidden, dtype)));
}
