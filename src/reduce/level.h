// The kernels of one instruction set, and the choice among them.
#pragma once

#include <cstddef>
#include <vector>

#include "base/util.h"
#include "reduce/reduce.h"

namespace pgcore {

// `bytes` is the size of the whole result in the call's dtype, whatever the stage.
using ReduceKernel = void (*)(const std::byte* const* sources, int source_count, std::size_t bytes,
                              std::byte* out, std::byte* copy, int divisor);
using NormKernel = void (*)(const Fusion& fusion, const std::byte* sum, std::byte* inter,
                            std::size_t rows);
using WeighKernel = void (*)(const std::byte* const* sources, const double* weights,
                             int source_count, std::size_t bytes, std::byte* out);
// As empty_and_refill of copies.h, through that many pages side by side. With no `from` it only
// copies.
using RefillKernel = void (*)(std::byte* to, std::byte* via, const std::byte* from,
                              std::size_t bytes, int pages);

// Prefetchers stop at these bounds, whatever the size of the system's pages.
inline constexpr std::size_t kPrefetchPage = 4096;

inline constexpr int kStageCount = static_cast<int>(Stage::FromPartial) + 1;

// Kernels expect the default floating-point mode. Those of unsupported combinations are null.
struct Level {
  const char* name;
  ReduceKernel reduce[kDTypeCount][kOpCount][kStageCount];
  NormKernel norm[kDTypeCount];
  RefillKernel refill[2];  // by whether it writes past the caches
  WeighKernel weigh[kDTypeCount];
};

extern const Level kPortable;
#if defined(__x86_64__)
extern const Level kAvx2;
extern const Level kAvx512;
#endif

// The levels that this processor runs, best first.
std::vector<const Level*> available_levels();

// The functions of reduce.h, at a given level.
void reduce(const Level& level, const Reduction& reduction, const std::byte* const* sources,
            int source_count, std::size_t count, std::byte* out, std::byte* copy);
void residual_rms_norm(const Level& level, DType dtype, const Fusion& fusion, const std::byte* sum,
                       std::byte* inter, std::size_t rows);

}  // namespace pgcore
