// The element-wise reduction: every source is read once, and the result is written once.
#pragma once

#include "reduce/generic/formats.h"

namespace pgcore {
namespace {

#define PGCORE_OPERATION(Name, expression)   \
  struct Name {                              \
    template <class V>                       \
    static PGCORE_INLINE V apply(V a, V b) { \
      return expression;                     \
    }                                        \
  }

PGCORE_OPERATION(Add, a + b);
PGCORE_OPERATION(Multiply, (a * b));
PGCORE_OPERATION(Least, a < b ? a : b);
PGCORE_OPERATION(Greatest, a > b ? a : b);
PGCORE_OPERATION(And, (a & b));
PGCORE_OPERATION(Or, a | b);
PGCORE_OPERATION(Xor, a ^ b);
// The two orders differ only for a NaN or for zeros of both signs. Or-ing their bits keeps the NaN,
// and the minus.
PGCORE_OPERATION(LeastReal, (V)((Words)Least::apply(a, b) | (Words)Least::apply(b, a)));
PGCORE_OPERATION(GreatestReal, -LeastReal::apply(-a, -b));

#undef PGCORE_OPERATION

template <class Op, class V>
PGCORE_INLINE V apply(V a, V b) {
  return Op::apply(a, b);
}
template <class Op>
PGCORE_INLINE FloatPair apply(FloatPair a, FloatPair b) {
  return {Op::apply(a.even, b.even), Op::apply(a.odd, b.odd)};
}

// Only sums of floats are ever divided.
template <class Op, class V>
PGCORE_INLINE V divide(Op, V x, int) {
  return x;
}
PGCORE_INLINE Floats divide(Add, Floats x, int by) { return x / static_cast<float>(by); }
PGCORE_INLINE Vector<double> divide(Add, Vector<double> x, int by) {
  return x / static_cast<double>(by);
}
PGCORE_INLINE FloatPair divide(Add op, FloatPair x, int by) {
  return {divide(op, x.even, by), divide(op, x.odd, by)};
}

template <class In, class Out, class Op>
void combine(const std::byte* const* sources, int source_count, std::size_t bytes, std::byte* out,
             std::byte* copy, int divisor) {
  using Read = typename In::Raw;
  using Written = typename Out::Raw;
  constexpr std::size_t kLanes = sizeof(Read) / In::kItem;
  // Several vectors at a time share the cost of the loop over sources. fp8 is bound by arithmetic.
  constexpr std::size_t kItem = In::kItem < Out::kItem ? In::kItem : Out::kItem;
  constexpr int kUnroll = kLanes * kItem == sizeof(Bytes) ? 1 : 4;
  const std::size_t count = bytes / kItem;

  // Conversions fill the processor's window, so it no longer runs far enough ahead to fetch lines.
  constexpr bool kConverts = In::kItem == 2 && sizeof(typename In::Value) > sizeof(Read);
  constexpr std::size_t kAhead = kConverts ? 512 : 0;
  const auto fetch = [&](std::size_t from, std::size_t to) {
    for (int source = 0; source < source_count; ++source) {
      for (std::size_t i = from; i < to; i += kLine) __builtin_prefetch(sources[source] + i, 0, 2);
    }
  };
  const std::size_t read_bytes = count * In::kItem;
  if (kAhead && read_bytes > kAhead) fetch(0, kAhead);

  std::size_t at = 0;
  for (; at + kUnroll * kLanes <= count; at += kUnroll * kLanes) {
    if (const std::size_t next = at * In::kItem + kAhead; kAhead && next < read_bytes) {
      fetch(next, next + kUnroll * sizeof(Read));
    }
    typename In::Value values[kUnroll];
    const std::byte* from = sources[0] + at * In::kItem;
#pragma GCC unroll 4
    for (int i = 0; i < kUnroll; ++i) values[i] = In::decode(load<Read>(from + i * sizeof(Read)));
    for (int source = 1; source < source_count; ++source) {
      from = sources[source] + at * In::kItem;
#pragma GCC unroll 4
      for (int i = 0; i < kUnroll; ++i) {
        values[i] = apply<Op>(values[i], In::decode(load<Read>(from + i * sizeof(Read))));
      }
    }
    if (divisor != 1) {
#pragma GCC unroll 4
      for (int i = 0; i < kUnroll; ++i) values[i] = divide(Op{}, values[i], divisor);
    }
    Written results[kUnroll];
#pragma GCC unroll 4
    for (int i = 0; i < kUnroll; ++i) {
      results[i] = Out::encode(values[i]);
      store(out + at * Out::kItem + i * sizeof(Written), results[i]);
    }
    if (copy) {
#pragma GCC unroll 4
      for (int i = 0; i < kUnroll; ++i) {
        store(copy + at * Out::kItem + i * sizeof(Written), results[i]);
      }
    }
  }

  // The rest goes through the same arithmetic, in pieces of a power of two lanes.
  while (at < count) {
    const std::size_t left = count - at;
    const std::size_t lanes =
        left >= kLanes ? kLanes : std::size_t{1} << (63 - __builtin_clzll(left));
    const std::size_t offset = at * In::kItem, size = lanes * In::kItem;
    auto value = In::decode(load_first<Read>(sources[0] + offset, size));
    for (int source = 1; source < source_count; ++source) {
      value = apply<Op>(value, In::decode(load_first<Read>(sources[source] + offset, size)));
    }
    if (divisor != 1) value = divide(Op{}, value, divisor);
    const Written result = Out::encode(value);
    store_first(out + at * Out::kItem, result, lanes * Out::kItem);
    if (copy) store_first(copy + at * Out::kItem, result, lanes * Out::kItem);
    at += lanes;
  }
}

}  // namespace
}  // namespace pgcore
