// The kernels, compiled for AVX-512.
#if defined(__x86_64__)

// Every header with functions of external linkage comes before the change of target. The linker
// could otherwise keep this file's copy of one, and run it on a processor that cannot.
#include <immintrin.h>

#include "reduce/level.h"

#if defined(__clang__)
#pragma clang attribute push( \
    __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define PGCORE_VECTOR_BYTES 64
#define PGCORE_AVX512
#include "reduce/generic/table.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

constexpr pgcore::Level pgcore::kAvx512 = pgcore::make_level("avx512");

#endif
