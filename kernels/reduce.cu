// The module of the kernels that add, for one PG_TYPE, PG_RANKS and PG_FUSED.
#include "launch.cuh"
#include "output.cuh"

#if PG_RANKS > 1
#include "mnnvl.cuh"
#include "oneshot.cuh"
#include "stream.cuh"
#include "twoshot.cuh"
#if !PG_FUSED
#include "reduce_scatter.cuh"
#endif
#endif

namespace pgkernel {

// The output of a sum that is already complete: in a group of one, or after another route.
PG_KERNEL(pg_local, ReduceArgs) {
  wait_for_previous_kernel();
  Output(args).write<kDepth>(
      {0, args.in.packs, blockIdx.x, gridDim.x}, [&](u32 i) { return load(args.in, i); },
      [](u32, const Pack& pack) { return PG_FUSED ? pack : narrow(widen(pack)); });
}

}  // namespace pgkernel
