// What the host and the kernels both know of pgutils.ep. NVRTC reads this file too.
#pragma once

#include "abi.h"

namespace pgkernel {

// The experts of each rank are consecutive, and the first ranks take one more.
struct ExpertSplit {
  u32 experts, ranks;

  constexpr u32 first(u32 rank) const {
    const u32 extra = experts % ranks;
    return rank * (experts / ranks) + (rank < extra ? rank : extra);
  }
  constexpr u32 count(u32 rank) const { return first(rank + 1) - first(rank); }
  constexpr u32 owner(u32 expert) const {
    const u32 each = experts / ranks, extra = experts % ranks;
    return expert < extra * (each + 1) ? expert / (each + 1) : (expert - extra) / each;
  }
};

// A place says where the row of one slot of a token lies. From 0 up it is a row of this rank's.
constexpr int kNoExpert = -1;
constexpr int place_at(u32 owner) { return -2 - int(owner); }
constexpr u32 owner_at(int place) { return u32(-2 - place); }

// The words of a plan's head. The offsets of this rank's experts follow, and then their counts.
enum PlanWord : u32 {
  kSerial,      // tells routes apart, alike on all ranks
  kMostTokens,  // on any rank
  kAlign,
  kPlanWords,
};

// A route, as one rank keeps it. The two arrays are the same on the host and on a GPU.
struct ExpertPlan {
  int* head;
  int* places;  // [token][source rank][slot], for the first kMostTokens tokens
  u32 local;    // experts
  u32 slots;
  u32 tokens;  // this rank's

  constexpr int* offsets() const { return head + kPlanWords; }
  constexpr int* counts() const { return offsets() + local + 1; }
};

// The route kernel counts in shared memory, and has this much room for the ids of all ranks.
constexpr u32 kMaxKernelExperts = 4096;
constexpr u32 kMaxKernelIds = 512 << 10;
constexpr u32 kRouteCounters = 12 * 1024 - 16;  // nearly 48 KiB

// Divides numbers below 2^31 in two instructions, where a GPU takes twenty.
struct Divisor {
  u64 reciprocal;

  static constexpr Divisor of(u32 divisor) {
    return {(u64(1) << 63) / (divisor ? divisor : 1) + 1};
  }
};

struct RouteArgs {
  LaunchInfo info;
  ExpertPlan plan;
  const long long* ids;
  long long *counts, *offsets;  // the caller's copies
  u32 experts, max_tokens, capacity, align;
  u32 warps, warp_entries;  // that take this rank's ids
  Divisor by_slots, by_align;
};

// A task is the part of one token's row that a warp moves at once.
constexpr u32 kTaskBytes = kWarp * kPackBytes;
// Each has eight packs in flight, which needs more than the registers of 1,024 threads.
constexpr u32 kCombineThreads = 512;
constexpr u32 kMaxLaunchTensors = 4;

// A contiguous tensor of rows, and the new one that they go to.
struct RowTensor {
  char *in, *out;
  u64 row_bytes;
};

struct RowArgs {
  LaunchInfo info;
  ExpertPlan plan;
  const void* weights;  // [token][slot], or null for ones
  u32 token_tasks;
  Divisor by_token_tasks;
  RowTensor tensors[kMaxLaunchTensors];  // those that are not used have no bytes
};

}  // namespace pgkernel
