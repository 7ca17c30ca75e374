// Loads, stores and loops over packs.
#pragma once

#include "abi.h"

#define PG_INLINE __device__ __forceinline__

namespace pgkernel {

constexpr u32 kRanks = PG_RANKS;
constexpr u32 kAllLanes = 0xFFFFFFFF;

PG_INLINE u32 lane() { return threadIdx.x % kWarp; }

struct Pack {
  u32 word[4];
};

// Every access is volatile assembly, so that none moves above the wait for the previous kernel.
#define PG_PACK_ACCESS(load, store, order)                                                         \
  PG_INLINE Pack load(const char* from) {                                                          \
    Pack pack;                                                                                     \
    asm volatile("ld" order ".global.v4.u32 {%0, %1, %2, %3}, [%4];"                               \
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])  \
                 : "l"(from)                                                                       \
                 : "memory");                                                                      \
    return pack;                                                                                   \
  }                                                                                                \
  PG_INLINE void store(char* to, const Pack& pack) {                                               \
    asm volatile("st" order ".global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pack.word[0]), \
                 "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])                           \
                 : "memory");                                                                      \
  }
PG_PACK_ACCESS(load_private, store_private, "")
// For memory that another GPU reads or writes while this kernel runs. Each word is atomic, the
// pack is not.
PG_PACK_ACCESS(load_shared, store_shared, ".relaxed.sys")
// For data that passes once, and should be the first to leave the cache.
PG_PACK_ACCESS(load_passing, store_passing, ".cs")
#undef PG_PACK_ACCESS

#define PG_WORD_ACCESS(Word, type, reg, load, load_order, store, store_order)                   \
  PG_INLINE Word load(const Word* from) {                                                       \
    Word word;                                                                                  \
    asm volatile("ld" load_order ".global" type " %0, [%1];"                                    \
                 : "=" reg(word)                                                                \
                 : "l"(from)                                                                    \
                 : "memory");                                                                   \
    return word;                                                                                \
  }                                                                                             \
  PG_INLINE void store(Word* to, Word word) {                                                   \
    asm volatile("st" store_order ".global" type " [%0], %1;" ::"l"(to), reg(word) : "memory"); \
  }
PG_WORD_ACCESS(u32, ".u32", "r", load_private, "", store_private, "")
PG_WORD_ACCESS(u64, ".u64", "l", load_private, "", store_private, "")
PG_WORD_ACCESS(u32, ".u32", "r", load_shared, ".relaxed.sys", store_shared, ".relaxed.sys")
PG_WORD_ACCESS(u64, ".u64", "l", load_shared, ".relaxed.sys", store_shared, ".relaxed.sys")
PG_WORD_ACCESS(u32, ".u32", "r", load_acquire, ".acquire.sys", store_release, ".release.sys")
PG_WORD_ACCESS(u64, ".u64", "l", load_acquire, ".acquire.sys", store_release, ".release.sys")
#undef PG_WORD_ACCESS

PG_INLINE void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Orders accesses to one place through different addresses, as a multicast one and its own are.
PG_INLINE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

// One store that the switch delivers to every rank. It moves bits, whatever the type says.
PG_INLINE void store_multicast(char* to, const Pack& pack) {
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "f"(__uint_as_float(pack.word[0])), "f"(__uint_as_float(pack.word[1])),
               "f"(__uint_as_float(pack.word[2])), "f"(__uint_as_float(pack.word[3]))
               : "memory");
#else
  __trap();  // no such device reports multicast
#endif
}

PG_INLINE char* at(char* packs, u32 number) { return packs + u64(number) * kPackBytes; }
PG_INLINE char* of_rank(const Peers& peers, u32 rank) { return peers.base + rank * peers.stride; }
PG_INLINE bool aligned(const void* pointer, u32 bytes) { return u64(pointer) % bytes == 0; }

// Packs that are cut short, unaligned or in strided rows. Out of line, to keep hot loops short.
struct Place {
  char* data;
  u32 bytes;
};

PG_INLINE Place locate(char* data, u64 row_bytes, u64 stride, u32 row_packs, u32 number) {
  const u32 row = number / row_packs;
  const u64 offset = u64(number - row * row_packs) * kPackBytes;
  return {data + row * stride + offset, u32(min(row_bytes - offset, u64(kPackBytes)))};
}

__device__ __noinline__ Pack load_edge(char* data, u64 row_bytes, u64 stride, u32 row_packs,
                                       u32 number) {
  const Place place = locate(data, row_bytes, stride, row_packs, number);
  if (place.bytes == kPackBytes && aligned(place.data, kPackBytes)) return load_private(place.data);
  Pack pack = {};
#pragma unroll
  for (u32 b = 0; b < kPackBytes; ++b) {
    if (b < place.bytes) pack.word[b / 4] |= u32((unsigned char)place.data[b]) << b % 4 * 8;
  }
  return pack;
}

__device__ __noinline__ void store_edge(char* data, u64 row_bytes, u64 stride, u32 row_packs,
                                        u32 number, Pack pack) {
  if (!data) return;  // a rank that gets no result
  const Place place = locate(data, row_bytes, stride, row_packs, number);
  if (place.bytes == kPackBytes && aligned(place.data, kPackBytes)) {
    return store_private(place.data, pack);
  }
#pragma unroll
  for (u32 b = 0; b < kPackBytes; ++b) {
    if (b < place.bytes) place.data[b] = char(pack.word[b / 4] >> b % 4 * 8);
  }
}

template <bool Passing = false>
PG_INLINE Pack load(const Span& span, u32 number) {
  if (number < span.direct) [[likely]] {
    return Passing ? load_passing(at(span.data, number)) : load_private(at(span.data, number));
  }
  return load_edge(span.data, span.row_bytes, span.stride, span.row_packs, number);
}

template <bool Passing = false>
PG_INLINE void store(const Span& span, u32 number, const Pack& pack) {
  if (number < span.direct) [[likely]] {
    char* to = at(span.data, number);
    return Passing ? store_passing(to, pack) : store_private(to, pack);
  }
  store_edge(span.data, span.row_bytes, span.stride, span.row_packs, number, pack);
}

// The numbers from `first` to `end`, shared among `blocks` blocks, of which this is `block`.
struct Range {
  u32 first, end;
  u32 block = 0, blocks = 1;
  u32 threads = blockDim.x;  // the first of each block, which take part
};

// use(number, fetch(number)) for every `step`th number from `first` to `end`, with `Depth` fetches
// in flight.
template <int Depth, class Fetch, class Use>
PG_INLINE void for_every(u32 first, u32 end, u32 step, Fetch fetch, Use use) {
#pragma unroll 1
  for (u32 i = first; i < end; i += Depth * step) {
    // Left unset, those that are skipped would hold their registers throughout the kernel.
    decltype(fetch(i)) fetched[Depth] = {};
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      if (d == 0 || i + d * step < end) fetched[d] = fetch(i + d * step);
    }
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      if (d == 0 || i + d * step < end) use(i + d * step, fetched[d]);
    }
  }
}

// The same for this thread's numbers. Warps take turns across blocks, so that a short range still
// spreads over all of them.
template <int Depth, class Fetch, class Use>
PG_INLINE void for_each(const Range& range, Fetch fetch, Use use) {
  const u32 warp = threadIdx.x / kWarp * range.blocks + range.block;
  for_every<Depth>(range.first + warp * kWarp + lane(), range.end, range.blocks * range.threads,
                   fetch, use);
}

constexpr u32 kOthers = kRanks > 1 ? kRanks - 1 : 1;

// The ranks but `rank`, in order, and the inverse.
PG_INLINE u32 other_rank(u32 rank, u32 index) { return index + (index >= rank); }
PG_INLINE u32 other_index(u32 rank, u32 other) { return other - (other > rank); }

// A pack from each rank. This rank's stands apart, so that no load waits to learn its place.
struct Parts {
  Pack own;
  Pack others[kOthers];
};

// An inbox has `slots` packs for each other rank.
PG_INLINE char* inbox_slot(char* inbox, u32 slots, u32 owner, u32 sender, u32 slot) {
  return at(inbox, other_index(owner, sender) * slots + slot);
}

template <Pack (*Load)(const char*)>
PG_INLINE Parts load_parts(const Pack& own, char* inbox, u32 slots, u32 slot) {
  Parts parts;
  parts.own = own;
#pragma unroll
  for (u32 k = 0; k < kOthers; ++k) parts.others[k] = Load(at(inbox, k * slots + slot));
  return parts;
}

constexpr int kPartsDepth = kRanks <= 2 ? 2 : 1;

// Deals runs of packs to the ranks in turn. A slot numbers the packs that one rank is dealt.
struct Deal {
  u32 run;

  struct Card {
    u32 owner, slot, pack;
  };

  PG_INLINE u32 slots(u32 packs) const { return (packs + run * kRanks - 1) / (run * kRanks) * run; }
  PG_INLINE u32 pack(u32 owner, u32 slot) const {
    return (slot / run * kRanks + owner) * run + slot % run;
  }
  PG_INLINE Card card(u32 pack) const {
    return {pack / run % kRanks, pack / (run * kRanks) * run + pack % run, pack};
  }
  // Counts through the packs of all ranks but `rank`, each starting at its neighbour.
  PG_INLINE Card foreign(u32 rank, u32 index) const {
    const u32 owner = (rank + 1 + index / run % kOthers) % kRanks;
    const u32 slot = index / run / kOthers * run + index % run;
    return {owner, slot, pack(owner, slot)};
  }
};

}  // namespace pgkernel
