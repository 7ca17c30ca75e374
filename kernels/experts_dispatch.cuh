// A token crosses once to each rank that wants it, which copies it to all of its rows.
#pragma once

#include "experts_steps.cuh"

namespace pgkernel {

// A task has a cell for each other rank.
struct Dispatch {
  static constexpr Arrival kSentinels = Arrival::ExactSentinel;
  const RowArgs& args;

  PG_INLINE u32 width() const { return kOthers; }

  template <class Inboxes, class Task>
  PG_INLINE void send(const Inboxes& inboxes, const Task& task) const {
    if (task.token >= args.plan.tokens) return;
    const u32 rank = args.info.rank;
    const Pack pack = task.load(task.token);
    u32 sent = 0;
#pragma unroll 1
    for (u32 batch = 0; batch < args.plan.slots; batch += kWarp) {
      const int place = place_of_lane(task.places, rank, batch);
      const u32 owners = __reduce_or_sync(kAllLanes, place < kNoExpert ? 1u << owner_at(place) : 0);
#pragma unroll
      for (u32 other = 0; other < kOthers; ++other) {
        const u32 peer = other_rank(rank, other);
        char* const cell = inboxes.cell(peer, task.first_cell + other_index(peer, rank));
        if ((owners & ~sent) >> peer & 1) inboxes.put(cell, pack);
      }
      sent |= owners;
      copy_to_rows(task, place, pack);
    }
  }

  template <class Inboxes, class Task>
  PG_INLINE void receive(const Inboxes& inboxes, const Task& task) const {
    char* const cells = inboxes.cell(args.info.rank, task.first_cell);
    Pack packs[kOthers];
    u32 received = 0;
#pragma unroll 1
    for (u32 batch = 0; batch < args.plan.slots; batch += kWarp) {
      int places[kOthers];
      u32 senders = 0;
#pragma unroll
      for (u32 other = 0; other < kOthers; ++other) {
        places[other] = place_of_lane(task.places, other_rank(args.info.rank, other), batch);
        senders |= u32(places[other] >= 0) << other;
      }
      senders = __reduce_or_sync(kAllLanes, senders) & ~received;
#pragma unroll
      for (u32 other = 0; other < kOthers; ++other) {
        if (senders >> other & 1) packs[other] = inboxes.look(cells + other * kTaskBytes);
      }
      inboxes.complete(cells, senders, packs);
      received |= senders;
#pragma unroll
      for (u32 other = 0; other < kOthers; ++other) copy_to_rows(task, places[other], packs[other]);
    }
  }

  PG_INLINE int place_of_lane(const int* places, u32 source, u32 batch) const {
    const u32 slots = args.plan.slots, slot = batch + lane();
    return slot < slots ? load_int(places + source * slots + slot) : kNoExpert;
  }

  // The whole warp writes each row that one of its lanes has the place of.
  template <class Task>
  static PG_INLINE void copy_to_rows(const Task& task, int place, const Pack& pack) {
#pragma unroll 1
    for (u32 found = __ballot_sync(kAllLanes, place >= 0); found;) {
      task.store(__shfl_sync(kAllLanes, place, pop_lane(found)), pack);
    }
  }
};

// The grid's warps share out the experts, several to each if there are enough.
PG_INLINE void zero_gaps(const Worker& worker, const RowArgs& args) {
  const ExpertPlan& plan = args.plan;
  const u32 block_warps = blockDim.x / kWarp, warps = worker.count * block_warps;
  const u32 sharers = max(warps / max(plan.local, 1u), 1u);
  for (u32 share = threadIdx.x / kWarp * worker.count + blockIdx.x; share < plan.local * sharers;
       share += warps) {
    const u32 expert = share % plan.local, thread = share / plan.local * kWarp + lane();
    const u32 first = load_int(plan.offsets() + expert) + load_int(plan.counts() + expert);
    const u32 end = load_int(plan.offsets() + expert + 1);
#pragma unroll 1
    for (const RowTensor& tensor : args.tensors) {
      const u32 unit = whole_packs(tensor) ? kPackBytes : 1;
      for (u64 byte = first * tensor.row_bytes + thread * unit; byte < end * tensor.row_bytes;
           byte += sharers * kWarp * unit) {
        unit == 1 ? void(tensor.out[byte] = 0) : store_private(tensor.out + byte, Pack{});
      }
    }
  }
}

PG_KERNEL(pg_dispatch, RowArgs) {
  collective<Checker::Apart>(
      args.info,
      [&](const Worker& worker) {
        const bool has_gaps = load_int(args.plan.head + kAlign) > 1;
        Steps<Dispatch>(worker, args).run();
        if (has_gaps) zero_gaps(worker, args);
      },
      SameRoute{args});
}

}  // namespace pgkernel
