// Where sums go: straight to the output, or with PG_FUSED through bias, residual and RMSNorm.
//
// Output::write(range, fetch, finish) takes the sum of pack i from finish(i, fetch(i)). `fetch`
// only starts loads; `finish` may wait.
#pragma once

#include "arithmetic.cuh"

namespace pgkernel {

#if !PG_FUSED

template <bool Passing = false>
class Output {
 public:
  PG_INLINE explicit Output(const ReduceArgs& args) : out_(args.out) {}

  template <int Depth, class Fetch, class Finish>
  PG_INLINE void write(const Range& range, Fetch fetch, Finish finish) {
    for_each<Depth>(range, fetch,
                    [&](u32 i, auto& fetched) { store<Passing>(out_, i, finish(i, fetched)); });
  }

 private:
  const Span& out_;
};

#else

// A block splits into groups of `row_threads`, each of which takes a row at a time. Each rank uses
// its own bias, residual and weight, so only sums cross between GPUs.
template <bool Passing = false>
class Output {
 public:
  PG_INLINE explicit Output(const ReduceArgs& args) : out_(args.out), with_(args.epilogue) {}

  // The range holds whole rows, and the whole block must call.
  template <int Depth, class Fetch, class Finish>
  PG_INLINE void write(const Range& range, Fetch fetch, Finish finish) {
    const u32 width = out_.row_packs;
    const u32 threads = with_.row_threads;
    const u32 row_group = threadIdx.x / threads;
    const u32 member = threadIdx.x - row_group * threads;
    const u32 batch = blockDim.x / threads * width;
#pragma unroll 1
    for (u32 first = range.first + range.block * batch; first < range.end;
         first += range.blocks * batch) {
      const u32 row = first + row_group * width;
      const u32 end = row < range.end ? width : 0;
      // A thread keeps its first pack, and reads any others back. Keeping two spills registers.
      Pack kept = {}, weight = {};
      float squares = 0;
#pragma unroll 1
      for (u32 column = member; column < end; column += threads) {
        auto fetched = fetch(row + column);
        const Pack residual = load<Passing>(with_.residual, row + column);
        if (column == member && with_.weight.data) weight = load(with_.weight, column);
        Pack inter = finish(row + column, fetched);
        if (with_.bias.data) inter = add(inter, load(with_.bias, column));
        inter = add(inter, residual);
        store<Passing>(out_, row + column, inter);
        const Floats values = widen(inter);
#pragma unroll
        for (int e = 0; e < kPerPack; ++e) squares = fmaf(values.of[e], values.of[e], squares);
        if (column == member) kept = inter;
      }
      const float factor = __frsqrt_rn(row_total(squares, row_group) / with_.hidden + with_.eps);
#pragma unroll 1
      for (u32 column = member; column < end; column += threads) {
        if (column != member) {
          kept = load(out_, row + column);
          if (with_.weight.data) weight = load(with_.weight, column);
        }
        write_normed(row, column, kept, weight, factor);
      }
    }
  }

 private:
  PG_INLINE float row_total(float value, u32 row_group) {
    constexpr u32 kWarps = kMaxRowThreads / kWarp;
    // Two sets in turn, so that one barrier a row is enough.
    __shared__ float of_warp[2][max_threads(kRanks) / kWarp];
    const u32 warps = with_.row_threads / kWarp;
#pragma unroll
    for (u32 gap = kWarp / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(kAllLanes, value, gap);
    turn_ ^= 1;
    if (lane() == 0) of_warp[turn_][threadIdx.x / kWarp] = value;
    __syncthreads();
    value = lane() % kWarps < warps ? of_warp[turn_][row_group * warps + lane() % kWarps] : 0;
#pragma unroll
    for (u32 gap = kWarps / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(kAllLanes, value, gap);
    return value;
  }

  PG_INLINE void write_normed(u32 row, u32 column, const Pack& inter, const Pack& weight,
                              float factor) const {
    Floats values = widen(inter);
    const Floats weights = widen(weight);
#pragma unroll
    for (int e = 0; e < kPerPack; ++e) {
      values.of[e] *= factor;
      if (with_.weight.data) values.of[e] *= weights.of[e];
    }
    if (!with_.scale) return store<Passing>(with_.normed, row + column, narrow(values));

    const float scale = __uint_as_float(load_private(reinterpret_cast<const u32*>(with_.scale)));
    u64 bytes = 0;
#pragma unroll
    for (int e = 0; e < kPerPack; ++e)
      bytes |= u64(float8_e4m3fn::encode(values.of[e] / scale)) << 8 * e;
    const u32 element = column * kPerPack;
    const u32 count = min(with_.hidden - element, u32(kPerPack));
    char* to = with_.normed.data + u64(row / out_.row_packs) * with_.hidden + element;
    if (count < kPerPack || !aligned(to, kPerPack)) {
#pragma unroll 1
      for (u32 e = 0; e < count; ++e) to[e] = char(bytes >> 8 * e);
    } else if (kPerPack == 8) {
      *reinterpret_cast<u64*>(to) = bytes;
    } else {
      *reinterpret_cast<u32*>(to) = u32(bytes);
    }
  }

  const Span& out_;
  const Epilogue& with_;
  u32 turn_ = 0;
};

#endif

}  // namespace pgkernel
