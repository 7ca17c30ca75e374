// The module of the kernels that only move bytes, for one PG_RANKS.
#include "messages.cuh"
#include "parts.cuh"

namespace pgkernel {

// Each rank's send[p] becomes rank p's receive[rank]. That serves every collective that only
// moves data, along any dim.
PG_INLINE void exchange(Channel& channel, const PartsArgs& args, u32 packs, u32 chunk) {
  stream_parts(channel, args, packs, chunk,
               [&](char* received, u32 first) { store_parts(received, args, first, chunk); });
}

PG_KERNEL(pg_exchange, PartsArgs) {
  collective<Checker::Works>(args.info, [&](const Worker& worker) {
    Channel channel(worker);
    exchange(channel, args, args.packs, args.chunk);
  });
}

// Each rank knows only its own sizes. The headers bring the others', for a check and for the
// number of rounds, so a graph needs no host to replay this.
PG_KERNEL(pg_exchange_ragged, RaggedArgs) {
  const auto work = [&](const Worker& worker) {
    Channel channel(worker);
    __shared__ u32 packs;
    const u32 peer = threadIdx.x;
    const bool wrong = peer < kRanks && ragged_length(channel.word()) != args.expected[peer];
    if (wrong) report(worker.info, worker.epoch, kWrongSize, peer);
    const u32 longest = __reduce_max_sync(kAllLanes, ragged_longest(channel.word()));
    if (threadIdx.x == 0) packs = longest;
    if (__syncthreads_or(wrong)) leave();
    exchange(channel, args.parts, packs, parts_chunk(packs, worker.count, kRanks));
  };
  collective<Checker::Works>(args.parts.info, work, Words{args.word_for});
}

// The self-test of new peer memory. It waits for nothing, so it cannot hang: one thread writes
// `mark` to pack `rank` of every rank, and the hosts look afterwards.
extern "C" __global__ void pg_probe(char* base, u64 stride, char* multicast, u32 rank, u32 mark) {
  const Pack pack = {mark, mark, mark, mark};
  if (multicast) return store_multicast(at(multicast, rank), pack);
  for (u32 peer = 0; peer < kRanks; ++peer) {
    store_shared(at(of_rank({base, stride}, peer), rank), pack);
  }
}

// Its second half: reads the mark that each rank wrote to itself, into this rank's next packs.
extern "C" __global__ void pg_probe_reads(char* base, u64 stride, char*, u32 rank, u32) {
  for (u32 peer = 0; peer < kRanks; ++peer) {
    const Pack pack = load_shared(at(of_rank({base, stride}, peer), peer));
    store_private(at(of_rank({base, stride}, rank), kRanks + peer), pack);
  }
}

}  // namespace pgkernel
