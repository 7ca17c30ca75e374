// Floating-point packs, with the same bits as the host's reductions: sums in fp32, in rank order,
// rounded once, and one NaN. PG_TYPE names the element type.
#pragma once

#include "memory.cuh"

namespace pgkernel {

struct float32 {
  static constexpr int kPerWord = 1;
  static PG_INLINE void widen(u32 word, float* to) { to[0] = __uint_as_float(word); }
  static PG_INLINE u32 narrow(const float* from) {
    return from[0] != from[0] ? 0x7FC00000 : __float_as_uint(from[0]);
  }
};

// A conversion turns every NaN into 0x7FFF, the greatest signed 16-bit integer, so an integer
// minimum replaces it and nothing else.
struct float16 {
  static constexpr int kPerWord = 2;
  static PG_INLINE void widen(u32 word, float* to) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; "
        "cvt.f32.f16 %1, high; }"
        : "=f"(to[0]), "=f"(to[1])
        : "r"(word));
  }
  static PG_INLINE u32 narrow(const float* from) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(from[1]), "f"(from[0]));
    return __vmins2(word, 0x7E007E00);
  }
};

struct bfloat16 {
  static constexpr int kPerWord = 2;
  static PG_INLINE void widen(u32 word, float* to) {
    to[0] = __uint_as_float(word << 16);
    to[1] = __uint_as_float(word & 0xFFFF0000);
  }
  static PG_INLINE u32 narrow(const float* from) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(from[1]), "f"(from[0]));
    return __vmins2(word, 0x7FC07FC0);
  }
};

using Element = PG_TYPE;
constexpr int kPerPack = 4 * Element::kPerWord;

struct Floats {
  float of[kPerPack];
};

PG_INLINE Floats widen(const Pack& pack) {
  Floats floats;
#pragma unroll
  for (int w = 0; w < 4; ++w) Element::widen(pack.word[w], floats.of + w * Element::kPerWord);
  return floats;
}

PG_INLINE Pack narrow(const Floats& floats) {
  Pack pack;
#pragma unroll
  for (int w = 0; w < 4; ++w) pack.word[w] = Element::narrow(floats.of + w * Element::kPerWord);
  return pack;
}

PG_INLINE void accumulate(Floats& total, const Pack& pack) {
  const Floats part = widen(pack);
#pragma unroll
  for (int e = 0; e < kPerPack; ++e) total.of[e] += part.of[e];
}

PG_INLINE Pack add(const Pack& left, const Pack& right) {
  Floats total = widen(left);
  accumulate(total, right);
  return narrow(total);
}

// The reciprocal of a power of two is exact.
PG_INLINE float divide_by_ranks(float x) {
  if constexpr ((kRanks & (kRanks - 1)) == 0) return x * (1.0f / kRanks);
  return __fdiv_rn(x, kRanks);
}

PG_INLINE Pack sum(const Parts& parts, u32 rank, bool average) {
  // The first two may swap: addition commutes.
  Floats total = widen(parts.others[0]);
  if (rank <= 1) accumulate(total, parts.own);
#pragma unroll
  for (u32 k = 1; k < kOthers; ++k) {
    accumulate(total, parts.others[k]);
    if (rank == k + 1) accumulate(total, parts.own);
  }
  if (!PG_FUSED && average) {
#pragma unroll
    for (int e = 0; e < kPerPack; ++e) total.of[e] = divide_by_ranks(total.of[e]);
  }
  return narrow(total);
}

// Rounds to nearest even, and saturates. sm_80 has no instruction for it.
PG_INLINE u32 to_e4m3(float value) {
  if (value != value) return 0x7F;
  const u32 sign = __float_as_uint(value) >> 24 & 0x80;
  const float size = fminf(fabsf(value), 448.0f);
  // Below 2^-6 the step is 2^-9, which is also the last place of 2^14.
  if (size < 0x1p-6f) return sign | (__float_as_uint(size + 0x1p14f) & 0xF);
  const u32 bits = __float_as_uint(size);
  return sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
}

}  // namespace pgkernel
