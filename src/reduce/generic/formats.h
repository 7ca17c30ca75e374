// How each dtype is read into the type that it accumulates in, and written back.
//
// A format has `Raw`, a vector as it lies in memory, of elements of `kItem` bytes; `Value`, what
// arithmetic is done on; and `decode` and `encode` between them. `encode` rounds to nearest even,
// and makes every NaN the canonical one.
#pragma once

#include "reduce/generic/vector.h"

namespace pgcore {
namespace {

PGCORE_INLINE Floats canonical(Floats x) { return x == x ? x : (Floats)(Words{} + 0x7FC00000u); }
PGCORE_INLINE Vector<double> canonical(Vector<double> x) {
  return x == x ? x : (Vector<double>)(Vector<std::uint64_t>{} + 0x7FF8000000000000u);
}

template <class T>
struct Integer {
  using Raw = Vector<T>;
  using Value = Raw;
  static constexpr std::size_t kItem = sizeof(T);
  static PGCORE_INLINE Value decode(Raw x) { return x; }
  static PGCORE_INLINE Raw encode(Value x) { return x; }
};

struct Boolean : Integer<std::uint8_t> {
  static PGCORE_INLINE Value decode(Raw x) { return (Value)(x != 0) & 1; }
};

template <class T>
struct Real : Integer<T> {
  static PGCORE_INLINE Vector<T> encode(Vector<T> x) { return canonical(x); }
};

// A float narrower than fp32, in integer steps. Magnitudes from `Special` up are infinity or NaN,
// and what is too large becomes `Overflow`.
template <class RawVector, int MantissaBits, int Bias, int Special, int Overflow, int Nan>
struct SmallFloat {
  using Raw = RawVector;
  using Value = Floats;
  static constexpr std::size_t kItem = sizeof(Raw) / kFloatLanes;

  static constexpr int kShift = 23 - MantissaBits;
  static constexpr int kSignShift = 32 - 8 * kItem;
  static constexpr std::uint32_t kSign = 0x80000000u >> kSignShift;
  static constexpr std::uint32_t kRebias = (127u - Bias) << 23;
  static constexpr float kLeastSubnormal = 1.0f / (1 << (Bias - 1 + MantissaBits));
  static constexpr float kLeastNormal = 1.0f / (1 << (Bias - 1));

  static PGCORE_INLINE Floats decode(Raw raw) {
    const Words bits = widen(raw);
    const Ints magnitude = (Ints)(bits & (kSign - 1));
    const Words normal = ((Words)magnitude << kShift) + kRebias;
    const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * kLeastSubnormal);
    Words result = magnitude < (1 << MantissaBits) ? subnormal : normal;
    result = magnitude >= Special ? result | 0x7F800000u : result;
    return (Floats)(result | (bits & kSign) << kSignShift);
  }

  static PGCORE_INLINE Raw encode(Floats x) {
    const Words magnitude = (Words)x & 0x7FFFFFFFu;
    // The last place of this number is worth the least subnormal, so adding it does the rounding.
    const Floats aligner = Floats{} + kLeastSubnormal * (1 << 23);
    const Words subnormal = (Words)((Floats)magnitude + aligner) - (Words)aligner;
    const Words half = (magnitude >> kShift & 1) + ((1u << (kShift - 1)) - 1);
    const Words normal = (magnitude - kRebias + half) >> kShift;
    Ints result = (Ints)((Floats)magnitude < kLeastNormal ? subnormal : normal);
    result = result < Overflow ? result : Ints{} + Overflow;
    const Words with_sign = (Words)result | ((Words)x >> kSignShift & kSign);
    Raw raw;
    narrow(x == x ? with_sign : Words{} + Nan, raw);
    return raw;
  }
};

using E4M3 = SmallFloat<Bytes, 3, 7, 0x7F, 0x7E, 0x7F>;
using E5M2 = SmallFloat<Bytes, 2, 15, 0x7C, 0x7C, 0x7E>;

#if defined(PGCORE_NATIVE_HALF)
struct Half {
  using Raw = Shorts;
  using Value = Floats;
  static constexpr std::size_t kItem = 2;
  static PGCORE_INLINE Floats decode(Raw x) { return from_half(x); }
  static PGCORE_INLINE Raw encode(Floats x) { return to_half(canonical(x)); }
};
#else
using Half = SmallFloat<Shorts, 10, 15, 0x7C00, 0x7C00, 0x7E00>;
#endif

// The bf16 is the upper half of each word.
PGCORE_INLINE Words round_to_bfloat(Floats x) {
  const Words bits = (Words)canonical(x);
  return bits + 0x7FFFu + (bits >> 16 & 1);
}

struct BFloat {
  using Raw = Shorts;
  using Value = Floats;
  static constexpr std::size_t kItem = 2;
  static PGCORE_INLINE Floats decode(Raw x) { return (Floats)(widen(x) << 16); }
  static PGCORE_INLINE Raw encode(Floats x) {
    Raw raw;
    narrow(round_to_bfloat(x) >> 16, raw);
    return raw;
  }
};

struct FloatPair {
  Floats even, odd;
};

// bf16 with no shuffle, for where it is both read and written and the order of lanes is free.
struct PairedBFloat {
  using Raw = Words;
  using Value = FloatPair;
  static constexpr std::size_t kItem = 2;
  static PGCORE_INLINE Value decode(Raw x) {
    return {(Floats)(x << 16), (Floats)(x & 0xFFFF0000u)};
  }
  static PGCORE_INLINE Raw encode(Value x) {
    return round_to_bfloat(x.even) >> 16 | (round_to_bfloat(x.odd) & 0xFFFF0000u);
  }
};

}  // namespace
}  // namespace pgcore
