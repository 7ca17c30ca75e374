// Reductions and the fused epilogue, on host memory. Results are the same bits at
// every SIMD level, length and alignment, whatever the thread's floating-point mode.
#pragma once

#include <cstddef>

#include "call/dtype.h"
#include "call/fusion.h"
#include "reduce/copies.h"

namespace pgcore {

// Which step of a reduction this is. Partial results are of partial_dtype(dtype), neither divided
// nor rounded.
enum class Stage : std::uint8_t { Whole, ToPartial, FromPartial };

struct Reduction {
  DType dtype;
  ReduceOp op;  // one that supports() allows
  int ranks;    // what avg divides by
  Stage stage = Stage::Whole;
};

// out[i] = sources[0][i] op sources[1][i] op ..., from left to right, for one or more sources.
// `out` may be one of the sources, if of the same type. `copy`, if given, gets the result too. Any
// alignment will do.
void reduce(const Reduction& reduction, const std::byte* const* sources, int source_count,
            std::size_t count, std::byte* out, std::byte* copy = nullptr);

// Applies `fusion` to `rows` rows of `sum`. `inter` may be `sum`. The dtype is float32, float16 or
// bfloat16. Many rows are divided among this rank's threads.
void residual_rms_norm(DType dtype, const Fusion& fusion, const std::byte* sum, std::byte* inter,
                       std::size_t rows);

// out = 0 + sources[0] * weights[0] + ..., in partial_dtype(dtype), from left to right. The dtype
// is float16, bfloat16, float32 or float64.
void weighted_sum(DType dtype, const std::byte* const* sources, const double* weights,
                  int source_count, std::size_t bytes, std::byte* out);

// "avx512", "avx2" or "portable": the best that this processor runs.
const char* simd_level();

}  // namespace pgcore
