// What all kernels of pgutils.ep share.
#pragma once

#include "experts_abi.h"
#include "sentinel.cuh"

namespace pgkernel {

PG_INLINE int load_int(const int* from) { return load_private(reinterpret_cast<const u32*>(from)); }

PG_INLINE u32 operator/(u32 number, const Divisor& by) {
  const u32 twice = 2 * number;
  return (u64(twice) * u32(by.reciprocal >> 32) + __umulhi(twice, u32(by.reciprocal))) >> 32;
}

// Stops this rank's kernels for good. If several threads call it, any of their faults will do.
PG_INLINE void report(const LaunchInfo& info, u32 epoch, const ExpertFault& fault) {
  ExpertFault* const shown = &info.status->expert_fault;
  shown->rank = fault.rank, shown->value = fault.value, shown->limit = fault.limit;
  store_release(reinterpret_cast<u64*>(&shown->kind), fault.kind);
  report(info, epoch, kAborted);
}

}  // namespace pgkernel
