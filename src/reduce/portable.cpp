// The kernels, compiled for any processor: SSE2 on x86-64, NEON on aarch64.
#include "reduce/level.h"

#define PGCORE_VECTOR_BYTES 16
#include "reduce/generic/table.h"

constexpr pgcore::Level pgcore::kPortable = pgcore::make_level("portable");
