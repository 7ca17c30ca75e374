// The module of the kernels that reduce, for one PG_TYPE, PG_OP, PG_RANKS and PG_FUSED.
#include "launch.cuh"
#include "output.cuh"

#if PG_RANKS > 1
#include "mapped.cuh"
#include "oneshot.cuh"
#include "twoshot.cuh"
#if PG_MNNVL
#include "mnnvl.cuh"
#endif
#if !PG_FUSED
#include "reduce_scatter.cuh"
#endif
#endif

namespace pgkernel {

#if PG_RANKS > 1 && !PG_FUSED
// What a rank whose input lies in a user buffer launches in place of one of the two Lamport
// kernels, with the same grid. Its peers may have launched that one.
PG_KERNEL(pg_mapped_or_lamport, MappedArgs) {
  const auto work = [&](const Worker& worker) {
    if (Channel channel(worker); mapped_allreduce<true>(worker, channel, args)) return;
    if constexpr (kRanks == 2) {
      oneshot_allreduce(worker, args.reduce);
    } else {
      twoshot_allreduce(worker, args.reduce);
    }
  };
  collective<Checker::Apart>(args.reduce.info, work, Words{args.address_at});
}
#endif

#if PG_RANKS == 1 && !PG_FUSED
// Reduces the parts that NCCL has brought, `packs` of each rank, in the order of the host's routes:
// within each host, then across them. `order` lists the ranks so, with ~rank for a host's last.
extern "C" __global__ void pg_fold(char* parts, u64 packs, const int* order, u32 ranks, u32 average,
                                   char* out) {
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < packs; i += gridDim.x * blockDim.x) {
    u32 next = 0;
    const auto of_next_host = [&] {
      int entry;
      const auto of_next_rank = [&] {
        entry = order[next++];
        return widen(load_passing(parts + ((entry < 0 ? ~entry : entry) * packs + i) * kPackBytes));
      };
      Values partial = of_next_rank();
      while (entry >= 0) accumulate(partial, of_next_rank());
      return partial;
    };
    Values total = of_next_host();
    while (next < ranks) accumulate(total, of_next_host());
    if (kAverages && average) divide(total, ranks);
    store_private(out + i * kPackBytes, narrow(total));
  }
}
#endif

// The output of a sum that is already complete: in a group of one, or after another route.
PG_KERNEL(pg_local, ReduceArgs) {
  wait_for_previous_kernel();
  Output(args).write<kDepth>(
      {0, args.in.packs, blockIdx.x, gridDim.x}, [&](u32 i) { return load(args.in, i); },
      [](u32, const Pack& pack) { return PG_FUSED ? pack : narrow(widen(pack)); });
}

}  // namespace pgkernel
