// Lamport buffers: data that announces its own arrival, by replacing a sentinel. It costs no fence
// and no flag, but the reader has to put the sentinel back.
#pragma once

#include "launch.cuh"

namespace pgkernel {

// Where this launch's buffer lies in each workspace. Peers write it without asking: see launch.cuh.
PG_INLINE u64 lamport_stage(const Worker& worker) {
  return kLamportOffset + worker.epoch % 2 * kLamportStageBytes;
}

PG_INLINE char* lamport_stage(const Worker& worker, u32 rank) {
  return of_rank(worker.info.workspace, rank) + lamport_stage(worker);
}

PG_INLINE u32 greatest_word(const Pack& pack) {
  return max(max(pack.word[0], pack.word[1]), max(pack.word[2], pack.word[3]));
}

PG_INLINE bool arrived(const Pack& pack) { return greatest_word(pack) != kSentinel; }

// A word that is the sentinel travels as this one. Among most floats, that only changes a NaN.
constexpr u32 kStandIn = kSentinel - 1;

// Other data must be `Exact`. Its words are scrambled, so that common ones such as -1 do not look
// like either, and the rare pack that still does also travels whole, ahead, to another place.
PG_INLINE Pack scramble(Pack pack) {
#pragma unroll
  for (int w = 0; w < 4; ++w) pack.word[w] ^= kScramble;
  return pack;
}

template <bool Exact>
PG_INLINE void post(char* place, Pack pack) {
  if constexpr (Exact) {
    if (greatest_word(scramble(pack)) >= kStandIn) [[unlikely]] {
      store_shared(place + kEscapeDistance, pack);
      fence();
    }
    pack = scramble(pack);
  }
#pragma unroll
  for (int w = 0; w < 4; ++w) pack.word[w] = min(pack.word[w], kStandIn);
  store_shared(place, pack);
}

PG_INLINE void clear(char* place) {
  store_private(place, {kSentinel, kSentinel, kSentinel, kSentinel});
}

// What was posted to `place`, from what has arrived there. It frees the place.
template <bool Exact>
PG_INLINE Pack take(char* place, const Pack& pack) {
  clear(place);
  if (!Exact) return pack;
  if (greatest_word(pack) != kStandIn) [[likely]]
    return scramble(pack);
  fence();
  return load_shared(place + kEscapeDistance);
}

// packs[k] is a first look at place(k), for each bit k of `wanted`. Waits for those that came too
// early, all at once, and takes them. False means that the group is broken.
template <bool Exact, int Count, class Place>
PG_INLINE bool take_all(const Worker& worker, Pack (&packs)[Count], u32 wanted, Place place) {
  const bool complete = worker.wait([&] {
    u32 missing = 0;
#pragma unroll
    for (int k = 0; k < Count; ++k) missing |= u32(!arrived(packs[k])) << k;
    missing &= wanted;
    if (missing == 0) return true;
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      if (missing >> k & 1) packs[k] = load_shared(place(k));
    }
    return false;
  });
  if (!complete) return false;
#pragma unroll
  for (int k = 0; k < Count; ++k) {
    if (wanted >> k & 1) packs[k] = take<Exact>(place(k), packs[k]);
  }
  return true;
}

}  // namespace pgkernel
