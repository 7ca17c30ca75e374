// Streams a part for each pair of ranks through a channel, a chunk of every part in each round.
#pragma once

#include "bytes.cuh"
#include "channel.cuh"

namespace pgkernel {

// Deals the block's warps to the parts that reach as far as pack `first`, but for that of rank
// `skipped`. Each team calls move(team, rank of its part). There is a warp for each rank, at least.
template <class Move>
PG_INLINE void in_teams(const Span (&parts)[kMaxPeers], u32 first, u32 skipped, Move move) {
  const auto reaches = [&](u32 rank) { return rank != skipped && first < parts[rank].packs; };
  u32 teams = 0;
#pragma unroll
  for (u32 rank = 0; rank < kRanks; ++rank) teams += reaches(rank);
  if (teams == 0) return;
  const u32 warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, team = warp % teams;
  u32 mine = 0, seen = 0;
#pragma unroll
  for (u32 rank = 0; rank < kRanks; ++rank) {
    if (reaches(rank) && seen++ == team) mine = rank;
  }
  move(Team{warp / teams * kWarp + lane(), (warps - 1 - team + teams) / teams * kWarp}, mine);
}

// Of a part that is a single row, the bytes in the chunk that begins at pack `first`.
PG_INLINE u32 chunk_bytes(const Span& part, u32 first, u32 chunk) {
  return min(part.row_bytes - u64(first) * kPackBytes, u64(chunk) * kPackBytes);
}

// Sends each peer the chunk of its part that begins at pack `first`.
PG_INLINE void send_parts(const Channel& channel, const PartsArgs& args, u32 first, u32 chunk) {
  const u32 rank = args.info.rank;
  in_teams(args.send, first, rank, [&](const Team team, u32 peer) {
    const Span& from = args.send[peer];
    char* const inbox = inbox_slot(channel.to(peer), chunk, peer, rank, 0);
    if (is_one_row(from)) {
      return copy_bytes<false>(team, inbox, at(from.data, first), chunk_bytes(from, first, chunk));
    }
    for_every<kDepth>(
        team.member, min(chunk, from.packs - first), team.threads,
        [&](u32 i) { return load(from, first + i); },
        [&](u32 i, const Pack& pack) { store_private(at(inbox, i), pack); });
  });
}

// Stores the chunks that have been `received`, and that of the part which this rank keeps.
PG_INLINE void store_parts(char* received, const PartsArgs& args, u32 first, u32 chunk) {
  const u32 rank = args.info.rank;
  in_teams(args.receive, first, kNoPeer, [&](const Team team, u32 peer) {
    const Span &own = args.send[rank], &to = args.receive[peer];
    char* const inbox = inbox_slot(received, chunk, rank, peer, 0);
    if (is_one_row(to)) {
      return copy_bytes<true>(team, at(to.data, first), peer == rank ? at(own.data, first) : inbox,
                              chunk_bytes(to, first, chunk));
    }
    for_every<kDepth>(
        team.member, min(chunk, to.packs - first), team.threads,
        [&](u32 i) { return peer == rank ? load(own, first + i) : load_passing(at(inbox, i)); },
        [&](u32 i, const Pack& pack) { store(to, first + i, pack); });
  });
}

// Sends all parts, of up to `packs` among all ranks, and calls receive(channel's buffer, first
// pack) for each chunk that came.
template <class Receive>
PG_INLINE void stream_parts(Channel& channel, const PartsArgs& args, u32 packs, u32 chunk,
                            Receive receive) {
  for (;; channel.advance()) {
    const u32 step = channel.step(), first = channel.start(step, chunk);
    if (first < packs) send_parts(channel, args, first, chunk);
    if (step > 0) receive(channel.written(args.info.rank), channel.start(step - 1, chunk));
    if (first >= packs) break;
  }
}

}  // namespace pgkernel
