// Messages between two ranks. The data waits in an outbox on the sender's GPU, from where the
// receiver reads it. Each flag lies with the rank that polls it.
#pragma once

#include "launch.cuh"

namespace pgkernel {

// What this rank keeps of its messages with the launch's peer, and what that keeps.
PG_INLINE Pair* pairs_of(const LaunchInfo& info, u32 rank) {
  return reinterpret_cast<Pair*>(of_rank(info.workspace, rank) + kPairsOffset);
}
PG_INLINE Pair& mine(const LaunchInfo& info) { return pairs_of(info, info.rank)[info.peer]; }
PG_INLINE Pair& theirs(const LaunchInfo& info) { return pairs_of(info, info.peer)[info.rank]; }

// True in one thread of the grid, once all blocks have come here. It leaves `count` at 0.
PG_INLINE bool last_to_finish(u32* count) {
  __syncthreads();
  if (threadIdx.x != 0) return false;
  if (gridDim.x == 1) return true;
  __threadfence();
  return atomicInc(count, gridDim.x - 1) == gridDim.x - 1;
}

// Outside a graph the host has found room for a message, a parcel, so its sender never waits.
PG_KERNEL(pg_put, ParcelArgs) {
  const LaunchInfo& info = args.info;
  wait_for_previous_kernel();
  allow_next_kernel();
  for_each<kDepth>(
      {0, args.data.packs, blockIdx.x, gridDim.x}, [&](u32 i) { return load<true>(args.data, i); },
      [&](u32 i, const Pack& pack) { store_private(at(args.place, i), pack); });
  if (last_to_finish(&mine(info).blocks_done[0][args.slot])) {
    store_release(&theirs(info).parcel_ready[args.slot], args.number);
  }
}

PG_KERNEL(pg_get, ParcelArgs) {
  const LaunchInfo& info = args.info;
  wait_for_previous_kernel();
  const auto ready = [&] {
    return load_acquire(&mine(info).parcel_ready[args.slot]) == args.number;
  };
  if (!__syncthreads_and(threadIdx.x != 0 || wait_until<Waiter::Message>(info, 0, ready))) return;
  allow_next_kernel();
  for_each<kDepth>(
      {0, args.data.packs, blockIdx.x, gridDim.x},
      [&](u32 i) { return load_passing(at(args.place, i)); },
      [&](u32 i, const Pack& pack) { store(args.data, i, pack); });
  if (last_to_finish(&mine(info).blocks_done[1][args.slot])) {
    store_shared(&theirs(info).parcel_taken[args.slot], args.number);
  }
}

// In a graph, a pair's messages pass through a ring of pieces, in order. Both ends count the
// pieces on the device, so a graph can be replayed.
struct Piece {
  u32 slot, lap;

  // What announces it: the message's digest, and how many times the slot has been filled.
  PG_INLINE u64 mark(u64 digest) const { return (digest & ~kLapMask) | ((lap + 1) & kLapMask); }
  static constexpr u64 kLapMask = 0xFFFF;
};

// A full block, less its last warp, takes the longest run in two passes.
constexpr int kRingDepth = kLongestRun / 2 + 1;

// A block takes a run of pieces at a time. All warps but the last call copy(packs, place of a
// pack). Meanwhile each lane of the last calls done(piece) for the run before, and wait(piece) for
// the next, so that the others wait for neither a fence nor a flag's load.
template <class Wait, class Copy, class Done>
PG_INLINE void through_ring(const RingArgs& args, u64* counters, Wait wait, Copy copy, Done done) {
  wait_for_previous_kernel();
  const u64 start = load_shared(&counters[blockIdx.x]);
  if (__syncthreads_or(load_private(&control(args.info, args.info.rank)->broken))) return;
  const u32 start_pack = start % kPieces * kPiecePacks;
  const auto place = [&](u32 i) {
    return at(args.ring, (start_pack + i) % (kPieces * kPiecePacks));
  };

  const u32 copiers = blockDim.x - kWarp, stride = gridDim.x * args.run;
  const bool copies = threadIdx.x < copiers;
  const auto for_piece = [&](u32 first, auto use) {
    if (copies || lane() >= args.run || first + lane() >= args.pieces) return;
    const u64 number = start + first + lane();
    use(Piece{u32(number % kPieces), u32(number / kPieces)});
  };
  const auto wait_for_run = [&](u32 first) {
    bool met = true;
    for_piece(first, [&](Piece piece) { met = wait(piece); });
    return __syncthreads_and(met);
  };

  u32 first = blockIdx.x * args.run;
  if (!wait_for_run(first)) return;
  for (; first < args.pieces; first += stride) {
    // Not earlier: the next kernel could take the place that a peer on this GPU needs.
    if (first + stride >= args.pieces) allow_next_kernel();
    const u32 end = min((first + args.run) * kPiecePacks, args.data.packs);
    if (copies) copy(Range{first * kPiecePacks, end, 0, 1, copiers}, place);
    if (!wait_for_run(first + stride)) return;
    for_piece(first, done);
  }
  if (const u32 copy_number = blockIdx.x + threadIdx.x * gridDim.x; copy_number < kRingBlocks) {
    store_shared(&counters[copy_number], start + args.pieces);
  }
}

PG_KERNEL(pg_send, RingArgs) {
  const LaunchInfo& info = args.info;
  through_ring(
      args, mine(info).next_piece[0],
      [&](Piece piece) {
        const auto free = [&] {
          return load_shared(&mine(info).piece_taken[piece.slot]) == piece.lap;
        };
        return wait_until<Waiter::Message>(info, 0, free);
      },
      [&](const Range& packs, auto place) {
        for_each<kRingDepth>(
            packs, [&](u32 i) { return load<true>(args.data, i); },
            [&](u32 i, const Pack& pack) { store_private(place(i), pack); });
      },
      [&](Piece piece) {
        store_release(&theirs(info).piece_ready[piece.slot], piece.mark(info.digest));
      });
}

PG_KERNEL(pg_receive, RingArgs) {
  const LaunchInfo& info = args.info;
  through_ring(
      args, mine(info).next_piece[1],
      [&](Piece piece) {
        u64 difference;
        const bool came = wait_until<Waiter::Message>(info, 0, [&] {
          difference = load_acquire(&mine(info).piece_ready[piece.slot]) ^ piece.mark(info.digest);
          return (difference & Piece::kLapMask) == 0;
        });
        if (came && difference) report(info, 0, kWrongMessage, info.peer);
        return difference == 0;
      },
      [&](const Range& packs, auto place) {
        for_each<kRingDepth>(
            packs, [&](u32 i) { return load_passing(place(i)); },
            [&](u32 i, const Pack& pack) { store<true>(args.data, i, pack); });
      },
      [&](Piece piece) { store_shared(&theirs(info).piece_taken[piece.slot], piece.lap + 1); });
}

}  // namespace pgkernel
