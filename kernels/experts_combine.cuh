// Each row returns on its own, and its token's rank adds them in the order of the slots.
#pragma once

#include "arithmetic.cuh"
#include "experts_steps.cuh"

namespace pgkernel {

using Weight = decltype(+Floats{}.of[0]);

// A task has a cell for each slot, which only the owner of that slot's expert writes.
struct Combine {
  static constexpr Arrival kSentinels =
      Element::kSentinelIsNan ? Arrival::Sentinel : Arrival::ExactSentinel;
  const RowArgs& args;

  PG_INLINE u32 width() const { return args.plan.slots; }

  // The lanes look up a slot of another rank each. The whole warp then moves each row they found.
  template <class Inboxes, class Task>
  PG_INLINE void send(const Inboxes& inboxes, const Task& task) const {
    const u32 slots = args.plan.slots;
#pragma unroll 1
    for (u32 batch = 0; batch < kOthers * slots; batch += kWarp) {
      const u32 entry = batch + lane(), slot = entry / kOthers;
      const u32 source = other_rank(args.info.rank, entry % kOthers);
      const int place = slot < slots ? load_int(task.places + source * slots + slot) : kNoExpert;
      const u64 cell = u64(inboxes.cell(source, task.first_cell + slot)) - lane() * kPackBytes;
#pragma unroll 1
      for (u32 found = __ballot_sync(kAllLanes, place >= 0); found;) {
        const int count = __popc(found);
        u32 finders[Task::kInFlight];
        Pack packs[Task::kInFlight];
#pragma unroll
        for (int d = 0; d < Task::kInFlight; ++d) {
          finders[d] = pop_lane(found);
          const int row = __shfl_sync(kAllLanes, place, finders[d]);
          if (d < count) packs[d] = task.load(row);
        }
#pragma unroll
        for (int d = 0; d < Task::kInFlight; ++d) {
          char* const to = reinterpret_cast<char*>(__shfl_sync(kAllLanes, cell, finders[d]));
          if (d < count) inboxes.put(at(to, lane()), packs[d]);
        }
      }
    }
  }

  template <class Inboxes, class Task>
  PG_INLINE void receive(const Inboxes& inboxes, const Task& task) const {
    if (task.token >= args.plan.tokens) return;
    const u32 slots = args.plan.slots;
    const int* const places = task.places + args.info.rank * slots;
    const auto* const weights = static_cast<const volatile Weight*>(args.weights);
    Floats total = {};
#pragma unroll 1
    for (u32 batch = 0; batch < slots; batch += kWarp) {
      const u32 slot = batch + lane();
      const int place = slot < slots ? load_int(places + slot) : kNoExpert;
      const Weight weight = slot < slots && weights ? weights[u64(task.token) * slots + slot] : 1;
      const u32 remote = __ballot_sync(kAllLanes, place < kNoExpert);
      const u32 used = __ballot_sync(kAllLanes, place != kNoExpert);
#pragma unroll 1
      for (u32 first = 0; first < min(slots - batch, kWarp); first += Task::kInFlight) {
        char* const cells = inboxes.cell(args.info.rank, task.first_cell + batch + first);
        Pack packs[Task::kInFlight];
#pragma unroll
        for (int d = 0; d < Task::kInFlight; ++d) {
          // One load either way, so that none waits for another. A slot with no expert ignores it.
          const int row = __shfl_sync(kAllLanes, place, first + d);
          char* const from = row >= 0 ? task.in(row) : cells + d * kTaskBytes;
          packs[d] = Task::kDirect || row < 0 ? inboxes.look(from) : task.load(row);
        }
        inboxes.complete(cells, remote >> first, packs);
#pragma unroll
        for (int d = 0; d < Task::kInFlight; ++d) {
          const Weight factor = __shfl_sync(kAllLanes, weight, first + d);
          if (used >> (first + d) & 1) add_term(total, packs[d], factor);
        }
      }
    }
    task.store(task.token, narrow(total));
  }

  static PG_INLINE void add_term(Floats& total, const Pack& pack, Weight factor) {
    const Floats term = widen(pack);
#pragma unroll
    for (int e = 0; e < kPerPack; ++e) total.of[e] += term.of[e] * factor;
  }
};

PG_KERNEL_OF(kCombineThreads, pg_combine, RowArgs) {
  collective<Checker::Apart>(
      args.info, [&](const Worker& worker) { Steps<Combine>(worker, args).run(); },
      SameRoute{args});
}

}  // namespace pgkernel
