#include "reduce/reduce.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "base/threads.h"
#include "reduce/float_mode.h"
#include "reduce/level.h"

namespace pgcore {

std::vector<const Level*> available_levels() {
  std::vector<const Level*> levels;
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      levels.push_back(&kAvx512);
    }
    levels.push_back(&kAvx2);
  }
#endif
  levels.push_back(&kPortable);
  return levels;
}

namespace {

// Chosen when the library is loaded, so that a call pays for no first-use check.
const Level& best = *available_levels().front();

inline void dispatch(const Level& level, const Reduction& reduction,
                     const std::byte* const* sources, int source_count, std::size_t count,
                     std::byte* out, std::byte* copy) {
  const auto [dtype, op, ranks, stage] = reduction;
  const ReduceKernel kernel =
      level.reduce[static_cast<int>(dtype)][static_cast<int>(op)][static_cast<int>(stage)];
  const int divisor = op == ReduceOp::AVG && stage != Stage::ToPartial ? ranks : 1;
  const DefaultFloatMode mode;
  kernel(sources, source_count, count * itemsize(dtype), out, copy, divisor);
}

}  // namespace

void reduce(const Level& level, const Reduction& reduction, const std::byte* const* sources,
            int source_count, std::size_t count, std::byte* out, std::byte* copy) {
  dispatch(level, reduction, sources, source_count, count, out, copy);
}

void reduce(const Reduction& reduction, const std::byte* const* sources, int source_count,
            std::size_t count, std::byte* out, std::byte* copy) {
  dispatch(best, reduction, sources, source_count, count, out, copy);
}

void residual_rms_norm(const Level& level, DType dtype, const Fusion& fusion, const std::byte* sum,
                       std::byte* inter, std::size_t rows) {
  const DefaultFloatMode mode;
  level.norm[static_cast<int>(dtype)](fusion, sum, inter, rows);
}

void residual_rms_norm(DType dtype, const Fusion& fusion, const std::byte* sum, std::byte* inter,
                       std::size_t rows) {
  const std::size_t row = fusion.hidden * itemsize(dtype);
  parallel_for(rows, rows * row, [&](std::size_t begin, std::size_t end) {
    const std::size_t at = begin * row;
    Fusion part = fusion;
    part.residual = static_cast<const std::byte*>(fusion.residual) + at;
    part.normed =
        static_cast<std::byte*>(fusion.normed) + (fusion.scale ? begin * fusion.hidden : at);
    residual_rms_norm(best, dtype, part, sum + at, inter + at, end - begin);
  });
}

void weighted_sum(DType dtype, const std::byte* const* sources, const double* weights,
                  int source_count, std::size_t bytes, std::byte* out) {
  const DefaultFloatMode mode;
  best.weigh[static_cast<int>(dtype)](sources, weights, source_count, bytes, out);
}

const char* simd_level() { return best.name; }

}  // namespace pgcore
