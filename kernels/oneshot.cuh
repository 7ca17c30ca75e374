// All-reduce in one hop: every rank sends everything to every peer, and adds what it gets.
// A rank sends (ranks - 1) * size bytes.
#pragma once

#include "lamport.cuh"

namespace pgkernel {

PG_INLINE void oneshot_allreduce(const Worker& worker, const ReduceArgs& args) {
  const LaunchInfo& info = args.info;
  const Range range = worker.share(args.in.packs);
  const u32 slots = (args.in.packs + kWarp - 1) / kWarp * kWarp;
  for_each<kDepth>(
      range, [&](u32 i) { return load(args.in, i); },
      [&](u32 i, const Pack& own) {
        worker.leave_if_broken();
#pragma unroll
        for (u32 turn = 1; turn < kRanks; ++turn) {
          const u32 peer = (info.rank + turn) % kRanks;
          char* inbox = lamport_stage(worker, peer);
          post<kExact>(inbox_slot(inbox, slots, peer, info.rank, i), own);
        }
      });

  worker.leave_if_broken();
  char* inbox = lamport_stage(worker, info.rank);
  Output(args).write<kPartsDepth>(
      range, [&](u32 i) { return load_parts<load_shared>(load(args.in, i), inbox, slots, i); },
      [&](u32 i, Parts& parts) {
        complete_parts(worker, parts, inbox, slots, i);
        return reduce(parts, info.rank, args.average);
      });
}

PG_KERNEL(pg_oneshot, ReduceArgs) {
  collective<Checker::Apart>(args.info,
                             [&](const Worker& worker) { oneshot_allreduce(worker, args); });
}

}  // namespace pgkernel
