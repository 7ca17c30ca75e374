// All-reduce in two hops, for what fits the Lamport buffer: each rank adds its share, and sends
// the sums to all. A rank sends 2 * (ranks - 1) / ranks * size bytes.
#pragma once

#include "lamport.cuh"

namespace pgkernel {

// The second hop. An epilogue needs whole rows, so with one, a rank's sums wait with the others.
class SecondHop {
 public:
  static constexpr Deal kDeal{kWarp};

  PG_INLINE SecondHop(const Worker& worker, const ReduceArgs& args)
      : worker_(worker), args_(args), sums_(lamport_stage(worker) + kLamportStageBytes / 2) {}

  PG_INLINE void publish(u32 number, const Pack& sum) const {
    const LaunchInfo& info = args_.info;
    post_to_next(PG_FUSED ? kRanks : kOthers, info.workspace, info.rank, sums_, number, sum);
    if (!PG_FUSED) store(args_.out, number, sum);
  }

  PG_INLINE void collect() const {
    constexpr Deal deal = kDeal;
    const u32 rank = args_.info.rank, packs = args_.in.packs;
    char* const sums = of_rank(args_.info.workspace, rank) + sums_;
    if (PG_FUSED) return lamport_collect(worker_, args_, sums);
    for_each<kDepth>(
        worker_.share(kOthers * deal.slots(packs)),
        [&](u32 index) { return load_shared(at(sums, deal.foreign(rank, index).pack)); },
        [&](u32 index, const Pack& pack) {
          const u32 number = deal.foreign(rank, index).pack;
          if (number < packs) store(args_.out, number, take_sum(worker_, at(sums, number), pack));
        });
  }

 private:
  const Worker& worker_;
  const ReduceArgs& args_;
  const u64 sums_;
};

PG_INLINE void twoshot_allreduce(const Worker& worker, const ReduceArgs& args) {
  const SecondHop hop(worker, args);
  lamport_reduce(worker, args, SecondHop::kDeal, args.info.workspace, lamport_stage(worker),
                 [&](u32 number, const Pack& sum) { hop.publish(number, sum); });
  hop.collect();
}

PG_KERNEL(pg_twoshot, ReduceArgs) {
  collective<Checker::Apart>(args.info,
                             [&](const Worker& worker) { twoshot_allreduce(worker, args); });
}

}  // namespace pgkernel
