// The parts of an all-reduce through Lamport buffers.
#pragma once

#include "output.cuh"
#include "sentinel.cuh"

namespace pgkernel {

constexpr bool kExact = !Element::kSentinelIsNan;

// Waits for the parts that `load_parts` came too early for, and frees their slot.
PG_INLINE void complete_parts(const Worker& worker, Parts& parts, char* inbox, u32 slots,
                              u32 slot) {
  const auto place = [&](u32 k) { return at(inbox, k * slots + slot); };
  if (!take_all<kExact>(worker, parts.others, ~0u, place)) leave();
}

// Sends each pack to its owner's inbox, at `offset` in `peers`. The owner adds, and hands the sum
// to share(pack's number, sum).
template <class Share>
PG_INLINE void lamport_reduce(const Worker& worker, const ReduceArgs& args, const Deal deal,
                              const Peers& peers, u64 offset, Share share) {
  const u32 rank = args.info.rank;
  const u32 packs = args.in.packs;
  const u32 slots = deal.slots(packs);
  for_each<kDepth>(
      worker.share(slots * kOthers),
      [&](u32 index) {
        const u32 pack = deal.foreign(rank, index).pack;
        return pack < packs ? load(args.in, pack) : Pack{};
      },
      [&](u32 index, const Pack& pack) {
        worker.leave_if_broken();
        const Deal::Card card = deal.foreign(rank, index);
        char* inbox = of_rank(peers, card.owner) + offset;
        if (card.pack >= packs) return;
        post<kExact>(inbox_slot(inbox, slots, card.owner, rank, card.slot), pack);
      });

  worker.leave_if_broken();
  char* inbox = of_rank(peers, rank) + offset;
  for_each<1>(
      worker.share(slots), [&](u32 slot) { return deal.pack(rank, slot); },
      [&](u32 slot, u32 pack) {
        if (pack >= packs) return;
        Parts parts = load_parts<load_shared>(load(args.in, pack), inbox, slots, slot);
        complete_parts(worker, parts, inbox, slots, slot);
        share(pack, reduce(parts, rank, args.average));
      });
}

// Publishes a sum at `offset` of the next `count` ranks, of which this rank would be the last.
PG_INLINE void post_to_next(u32 count, const Peers& peers, u32 rank, u64 offset, u32 number,
                            const Pack& pack) {
#pragma unroll
  for (u32 turn = 1; turn <= count; ++turn) {
    post<kExact>(at(of_rank(peers, (rank + turn) % kRanks) + offset, number), pack);
  }
}

// `pack` is a first look at `place`. With `multicast` the sum is stored through another address.
PG_INLINE Pack take_sum(const Worker& worker, char* place, Pack pack, bool multicast = false) {
  const bool complete = worker.wait([&] {
    if (arrived(pack)) return true;
    if (multicast) fence_aliases();
    pack = load_shared(place);
    return false;
  });
  if (!complete) leave();
  return take<kExact>(place, pack);
}

// Waits for the sums that the owners publish at `sums`, and writes the output.
PG_INLINE void lamport_collect(const Worker& worker, const ReduceArgs& args, char* sums,
                               bool multicast = false) {
  Output(args).write<kDepth>(
      worker.share(args.in.packs), [&](u32 i) { return load_shared(at(sums, i)); },
      [&](u32 i, const Pack& pack) { return take_sum(worker, at(sums, i), pack, multicast); });
}

}  // namespace pgkernel
