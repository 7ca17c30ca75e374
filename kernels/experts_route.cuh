// Makes a plan, in one block. An entry is one slot of one token.
//
// Each rank numbers its own entries within each expert, and tells all ranks those numbers and its
// counts. A row's place is then its expert's offset, plus the counts of earlier ranks, plus its
// number.
#pragma once

#include "experts_common.cuh"

namespace pgkernel {

// What the ranks tell one rank, in its Lamport buffer.
struct RouteInbox {
  u32 tokens[kMaxPeers];
  u32 bad_ids[kMaxPeers];  // the first of each rank, or kNoExpert, as id_word()
  u32 counts[kRanks][kMaxKernelExperts];
  u32 entries[kMaxKernelIds];  // in the order of the places: the expert, and below it the number
};
static_assert(sizeof(RouteInbox) <= kLamportStageBytes);

constexpr u32 kNumberBits = 19;
constexpr u32 kEmptyEntry = kMaxKernelExperts << kNumberBits;
static_assert(kMaxKernelIds <= 1 << kNumberBits && kEmptyEntry >> kNumberBits == kMaxKernelExperts);

// No id's word is the sentinel.
constexpr long long kGreatestId = 0x7FFFFFFF;
PG_INLINE u32 id_word(long long id) {
  return max(min(id, kGreatestId), -kGreatestId) + kGreatestId;
}
PG_INLINE int word_id(u32 word) { return word - kGreatestId; }

PG_INLINE RouteInbox& inbox_of(const Worker& worker, u32 rank) {
  return *reinterpret_cast<RouteInbox*>(lamport_stage(worker, rank));
}

// The first half. Each warp takes a run of this rank's entries.
class EntrySender {
 public:
  struct Shared {
    u32 first_bad;
    u32 counters[kRouteCounters];  // [warp][expert]: its count, then its entries so far

    // It may run before the previous kernel has ended.
    PG_INLINE void reset(const RouteArgs& args) {
#pragma unroll 1
      for (u32 i = threadIdx.x; i < args.warps * args.experts; i += blockDim.x) counters[i] = 0;
      if (threadIdx.x == 0) first_bad = ~0u;
      __syncthreads();
    }
  };

  PG_INLINE EntrySender(const Worker& worker, const RouteArgs& args, Shared& shared)
      : worker_(worker),
        args_(args),
        shared_(shared),
        counters_(shared.counters + threadIdx.x / kWarp * args.experts),
        begin_(threadIdx.x / kWarp * args.warp_entries),
        end_(min(begin_ + args.warp_entries, args.plan.tokens * args.plan.slots)) {}

  PG_INLINE void run() const {
    count();
    worker_.leave_if_broken();
    __syncthreads();
    send_counts();
    __syncthreads();
    send_entries();
    __syncthreads();
  }

 private:
  PG_INLINE long long id(u32 entry) const {
    return load_private(reinterpret_cast<const u64*>(args_.ids) + entry);
  }

  template <class Place>
  PG_INLINE void send(Place place, u32 word) const {
#pragma unroll
    for (u32 rank = 0; rank < kRanks; ++rank) store_shared(place(inbox_of(worker_, rank)), word);
  }

  PG_INLINE void count() const {
#pragma unroll 1
    for (u32 entry = begin_ + lane(); entry < end_; entry += kWarp) {
      const long long expert = id(entry);
      if (u64(expert) < args_.experts) {
        atomicAdd(&counters_[expert], 1);
      } else if (expert != kNoExpert) [[unlikely]] {
        atomicMin(&shared_.first_bad, entry);
      }
    }
  }

  PG_INLINE void send_counts() const {
    const u32 rank = args_.info.rank;
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < args_.experts; expert += blockDim.x) {
      u32 earlier = 0;
#pragma unroll 1
      for (u32 i = expert; i < args_.warps * args_.experts; i += args_.experts) {
        const u32 count = shared_.counters[i];
        shared_.counters[i] = earlier;
        earlier += count;
      }
      send([&](RouteInbox& to) { return &to.counts[rank][expert]; }, earlier);
    }
    if (const u32 peer = blockDim.x - 1 - threadIdx.x; peer < kRanks) {
      const u32 bad = shared_.first_bad;
      store_shared(&inbox_of(worker_, peer).tokens[rank], args_.plan.tokens);
      store_shared(&inbox_of(worker_, peer).bad_ids[rank], id_word(~bad ? id(bad) : kNoExpert));
    }
  }

  PG_INLINE void send_entries() const {
#pragma unroll 1
    for (u32 batch = begin_; batch < end_; batch += kWarp) {
      const u32 entry = batch + lane();
      const long long given = entry < end_ ? id(entry) : kNoExpert;
      const bool counted = u64(given) < args_.experts;
      const u32 expert = counted ? given : kMaxKernelExperts;
      const u32 same = __match_any_sync(kAllLanes, expert);
      const u32 in_batch = __popc(same & ((1u << lane()) - 1));
      const u32 number = counted ? counters_[expert] + in_batch : 0;
      __syncwarp();
      if (counted && in_batch == 0) counters_[expert] = number + __popc(same);
      __syncwarp();
      const u32 token = entry / args_.by_slots;
      const u32 place = entry + (token * (kRanks - 1) + args_.info.rank) * args_.plan.slots;
      if (entry >= end_) continue;
      send([&](RouteInbox& to) { return &to.entries[place]; }, expert << kNumberBits | number);
    }
  }

  const Worker& worker_;
  const RouteArgs& args_;
  Shared& shared_;
  u32* const counters_;    // this warp's
  const u32 begin_, end_;  // its entries
};

// The second half. If a peer is in another call its words are noise, so none is trusted with an
// address.
class Planner {
 public:
  struct Shared {
    u64 rows[kRanks];  // that each rank needs
    u32 tokens[kRanks];
    int bad_ids[kRanks];
    int places[kMaxKernelExperts];  // each expert's count, then the place of its first row
    // [local expert][source rank]: the rows from the ranks up to that one.
    u32 through[ExpertSplit{kMaxKernelExperts, kRanks}.count(0)][kRanks];
  };

  PG_INLINE Planner(const Worker& worker, const RouteArgs& args, Shared& shared)
      : worker_(worker),
        args_(args),
        shared_(shared),
        inbox_(inbox_of(worker, args.info.rank)),
        split_{args.experts, kRanks},
        first_(split_.first(args.info.rank)) {}

  PG_INLINE void run() const {
    if (!__syncthreads_and(receive_counts() && receive_lengths())) leave();
    if (__syncthreads_or(add_up_ranks())) [[unlikely]] {
      worker_.meet();
      if (threadIdx.x == 0) report(args_.info, worker_.epoch, first_fault());
      leave();
    }
    u32 most = 0;
#pragma unroll
    for (u32 rank = 0; rank < kRanks; ++rank) most = max(most, shared_.tokens[rank]);
    write_places(most);
    write_head(most);
  }

 private:
  // Waits for the words at place(0), place(1) and so on, and frees those. False means that the
  // group is broken.
  template <int Count, class Place>
  PG_INLINE bool receive(u32 (&words)[Count], Place place) const {
    const bool came = worker_.wait([&] {
      u32 greatest = 0;
#pragma unroll
      for (int k = 0; k < Count; ++k) greatest = max(greatest, words[k] = load_shared(place(k)));
      return greatest != kSentinel;
    });
#pragma unroll
    for (int k = 0; k < Count; ++k) store_private(place(k), kSentinel);
    return came;
  }

  PG_INLINE bool receive_counts() const {
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < args_.experts; expert += blockDim.x) {
      u32 counts[kRanks], total = 0;
      if (!receive(counts, [&](int rank) { return &inbox_.counts[rank][expert]; })) return false;
#pragma unroll
      for (u32 rank = 0; rank < kRanks; ++rank) {
        total = min(total + counts[rank], kMaxKernelIds);
        if (expert - first_ < args_.plan.local) shared_.through[expert - first_][rank] = total;
      }
      shared_.places[expert] = total;
    }
    return true;
  }

  // The last threads, which are the least likely to have an expert too.
  PG_INLINE bool receive_lengths() const {
    const u32 rank = blockDim.x - 1 - threadIdx.x;
    if (rank >= kRanks) return true;
    u32 words[2];
    const bool came =
        receive(words, [&](int k) { return (k ? inbox_.bad_ids : inbox_.tokens) + rank; });
    shared_.tokens[rank] = min(words[0], args_.max_tokens);
    shared_.bad_ids[rank] = word_id(words[1]);
    return came;
  }

  PG_INLINE u32 aligned_count(u32 expert) const {
    const u32 count = shared_.places[expert];
    return count ? ((count - 1) / args_.by_align + 1) * args_.align : 0;
  }

  // A warp for each rank, and a lane for a run of its experts. True if it finds a fault.
  PG_INLINE bool add_up_ranks() const {
    const u32 rank = threadIdx.x / kWarp;
    if (rank >= kRanks) return false;
    const u32 first = split_.first(rank), end = split_.first(rank + 1);
    const u32 each = (end - first + kWarp - 1) / kWarp;
    const u32 from = first + lane() * each, to = min(from + each, end);
    u64 own = 0;
#pragma unroll 1
    for (u32 expert = from; expert < to; ++expert) own += aligned_count(expert);
    u64 through = own;
#pragma unroll
    for (u32 distance = 1; distance < kWarp; distance *= 2) {
      const u64 earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane() >= distance) through += earlier;
    }
    if (lane() == kWarp - 1) shared_.rows[rank] = through;
    u32 offset = through - own;
#pragma unroll 1
    for (u32 expert = from; expert < to; ++expert) {
      const u32 rows = aligned_count(expert);
      shared_.places[expert] = rank == args_.info.rank ? offset : place_at(rank);
      offset += rows;
    }
    return through > args_.capacity || shared_.bad_ids[rank] != kNoExpert;
  }

  PG_INLINE ExpertFault first_fault() const {
#pragma unroll 1
    for (u32 rank = 0; rank < kRanks; ++rank) {
      const int id = shared_.bad_ids[rank];
      if (id != kNoExpert) return {rank, id, args_.experts, ExpertFault::kBadId};
    }
    u32 rank = 0;
    while (shared_.rows[rank] <= args_.capacity) ++rank;
    return {rank, (long long)shared_.rows[rank], args_.capacity, ExpertFault::kTooManyRows};
  }

  PG_INLINE int place_of(u32 entry, u32 source) const {
    const u32 expert = entry >> kNumberBits, local = expert - first_;
    if (expert >= args_.experts) return kNoExpert;
    if (local >= args_.plan.local) return shared_.places[expert];
    const u32 earlier = source ? shared_.through[local][source - 1] : 0;
    return shared_.places[expert] + earlier + entry % (1 << kNumberBits);
  }

  PG_INLINE void write_places(u32 most) const {
    for_each<kDepth>(
        {0, most * kRanks * args_.plan.slots},
        [&](u32 i) { return load_shared(inbox_.entries + i); },
        [&](u32 i, u32 entry) {
          u32* const from = inbox_.entries + i;
          const u32 list = i / args_.by_slots, token = list / kRanks, source = list % kRanks;
          if (token >= shared_.tokens[source]) {
            entry = kEmptyEntry;
          } else if (entry == kSentinel) [[unlikely]] {
            if (!worker_.wait([&] { return (entry = load_shared(from)) != kSentinel; })) leave();
          }
          store_private(from, kSentinel);
          args_.plan.places[i] = place_of(entry, source);
        });
  }

  PG_INLINE void write_head(u32 most) const {
    const ExpertPlan& plan = args_.plan;
#pragma unroll 1
    for (u32 e = blockDim.x - 1 - threadIdx.x; e <= plan.local; e += blockDim.x) {
      const u32 offset =
          e < plan.local ? shared_.places[first_ + e] : shared_.rows[args_.info.rank];
      args_.offsets[e] = plan.offsets()[e] = offset;
      if (e < plan.local) args_.counts[e] = plan.counts()[e] = shared_.through[e][kRanks - 1];
    }
    if (threadIdx.x == blockDim.x - 1) {
      plan.head[kSerial] = ~worker_.epoch;
      plan.head[kMostTokens] = most;
      plan.head[kAlign] = args_.align;
    }
  }

  const Worker& worker_;
  const RouteArgs& args_;
  Shared& shared_;
  RouteInbox& inbox_;
  const ExpertSplit split_;
  const u32 first_;  // of this rank's experts
};

// Whatever goes wrong, the caller's kernels find offsets that are safe to follow.
PG_INLINE void write_empty_offsets(const RouteArgs& args) {
#pragma unroll 1
  for (u32 e = blockDim.x - 1 - threadIdx.x; e <= args.plan.local; e += blockDim.x) {
    args.offsets[e] = 0;
    if (e < args.plan.local) args.counts[e] = 0;
  }
}

PG_KERNEL(pg_route, RouteArgs) {
  __shared__ union {
    EntrySender::Shared sender;
    Planner::Shared planner;
  } shared;
  if (blockIdx.x == 0) shared.sender.reset(args);
  collective<Checker::Apart>(args.info, [&](const Worker& worker) {
    write_empty_offsets(args);
    EntrySender(worker, args, shared.sender).run();
    Planner(worker, args, shared.planner).run();
  });
}

}  // namespace pgkernel
