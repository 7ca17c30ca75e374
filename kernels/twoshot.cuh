// All-reduce in two hops, for what fits the Lamport buffer: each rank adds its share, and sends
// the sums to all. A rank sends 2 * (ranks - 1) / ranks * size bytes.
#pragma once

#include "lamport.cuh"

namespace pgkernel {

PG_KERNEL(pg_twoshot, ReduceArgs) {
  collective<Referee::Apart>(args.team, [&](const Worker& worker) {
    const Team& team = args.team;
    const u64 inbox = lamport_stage(worker);
    const u64 sums = inbox + kLamportStageBytes / 2;
    lamport_reduce(worker, args, Deal{kWarp}, team.workspace, inbox, [&](u32 i, const Pack& pack) {
      store_to_all(team.workspace, team.rank, sums, i, pack);
    });
    lamport_collect(worker, args, of_rank(team.workspace, team.rank) + sums);
  });
}

}  // namespace pgkernel
