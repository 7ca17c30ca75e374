// Two-hop all-reduce by tokens, in a buffer of three stages that may have a multicast address.
//
// A launch that does not collect ends while sums are still on their way. The next one clears them,
// once all peers have begun it; the one after that tells the peers so. Hence three stages.
#pragma once

#include "lamport.cuh"

namespace pgkernel {

PG_KERNEL(pg_mnnvl, MnnvlArgs) {
  collective<Checker::Apart>(args.reduce.info, [&](const Worker& worker) {
    const u32 rank = args.reduce.info.rank;
    const u32 state = load_private(&args.state[blockIdx.x]);
    // The caller holds the state, so it is not trusted with addresses.
    const u32 stage = state % 4 % kMnnvlStages;
    const u64 inbox = 2 * stage * args.half_bytes;
    const u64 sums = inbox + args.half_bytes;
    char* mine = of_rank(args.buffer, rank);

    lamport_reduce(worker, args.reduce, Deal{args.token_packs}, args.buffer, inbox,
                   [&](u32 i, const Pack& pack) {
                     if (args.multicast) return store_multicast(at(args.multicast + sums, i), pack);
                     post_to_next(kRanks, args.buffer, rank, sums, i, pack);
                   });
    if (args.multicast) fence_aliases();
    if (args.collect) lamport_collect(worker, args.reduce, mine + sums, args.multicast);

    if (const u32 left = min(u64(state / 4), args.half_bytes / kPackBytes)) {
      worker.meet();
      char* stale = mine + (2 * ((stage + kMnnvlStages - 1) % kMnnvlStages) + 1) * args.half_bytes;
      for_each<1>(
          worker.share(left), [&](u32 i) { return at(stale, i); },
          [](u32, char* place) { clear(place); });
    }

    // A later launch's multicast stores replace the sentinels that this one has put back.
    if (args.multicast) fence_aliases();
    __syncthreads();
    const u32 next = (stage + 1) % kMnnvlStages + (args.collect ? 0 : 4 * args.reduce.in.packs);
    for (u32 i = blockIdx.x + threadIdx.x * worker.count; i < kMaxWorkers;
         i += blockDim.x * worker.count) {
      store_private(&args.state[i], next);
    }
  });
}

}  // namespace pgkernel
