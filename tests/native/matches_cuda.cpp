// Compiles only if cuda/driver.h agrees with the toolkit's cuda.h.
#include "cuda/driver.h"
#include "same_layout.h"

using namespace pgcore::cuda;

// Before cuda.h, whose macros rename functions to their newest versions.
#define PG_SYMBOL(name, suffix, ...)           \
  using Ours_##name = Result (*)(__VA_ARGS__); \
  constexpr const char* kSuffix_##name = suffix;
PG_DRIVER_FUNCTIONS(PG_SYMBOL)

#include <cudaTypedefs.h>

#include <string_view>

template <class... Ours, class... Theirs>
constexpr bool called_alike(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}

// The symbol with that suffix has the parameters of the function as of that CUDA version.
#define SAME_FUNCTION(name, suffix, version)                  \
  static_assert(std::string_view(kSuffix_##name) == suffix && \
                called_alike(Ours_##name{}, PFN_##name##_v##version{}))

SAME_FUNCTION(cuInit, "", 2000);
SAME_FUNCTION(cuGetErrorName, "", 6000);
SAME_FUNCTION(cuGetErrorString, "", 6000);
SAME_FUNCTION(cuDeviceGet, "", 2000);
SAME_FUNCTION(cuDevicePrimaryCtxRetain, "", 7000);
SAME_FUNCTION(cuCtxGetCurrent, "", 4000);
SAME_FUNCTION(cuCtxPushCurrent, "_v2", 4000);
SAME_FUNCTION(cuCtxPopCurrent, "_v2", 4000);
SAME_FUNCTION(cuCtxSynchronize, "", 2000);
SAME_FUNCTION(cuModuleGetFunction, "", 2000);
SAME_FUNCTION(cuLaunchKernelEx, "", 11060);
SAME_FUNCTION(cuMemAlloc, "_v2", 3020);
SAME_FUNCTION(cuMemFree, "_v2", 3020);
SAME_FUNCTION(cuMemHostAlloc, "", 2020);
SAME_FUNCTION(cuMemFreeHost, "", 2000);
SAME_FUNCTION(cuLaunchHostFunc, "", 10000);
SAME_FUNCTION(cuMemcpyAsync, "", 4000);
SAME_FUNCTION(cuMemsetD32Async, "", 3020);
SAME_FUNCTION(cuStreamQuery, "", 2000);
SAME_FUNCTION(cuStreamSynchronize, "", 2000);
SAME_FUNCTION(cuStreamWaitEvent, "", 3020);
SAME_FUNCTION(cuStreamGetCaptureInfo, "_v2", 11030);
SAME_FUNCTION(cuStreamUpdateCaptureDependencies, "", 11030);
SAME_FUNCTION(cuThreadExchangeStreamCaptureMode, "", 10010);
SAME_FUNCTION(cuStreamCreate, "", 2000);
SAME_FUNCTION(cuStreamDestroy, "_v2", 4000);
SAME_FUNCTION(cuEventQuery, "", 2000);
SAME_FUNCTION(cuEventCreate, "", 2000);
SAME_FUNCTION(cuEventRecord, "", 2000);
SAME_FUNCTION(cuEventDestroy, "_v2", 4000);
SAME_FUNCTION(cuUserObjectCreate, "", 11030);
SAME_FUNCTION(cuGraphRetainUserObject, "", 11030);

static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
SAME_FIELD(LaunchConfig, grid[0], CUlaunchConfig, gridDimX);
SAME_FIELD(LaunchConfig, block[0], CUlaunchConfig, blockDimX);
SAME_FIELD(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream);
SAME_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs);
SAME_FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
SAME_FIELD(LaunchAttribute, id, CUlaunchAttribute, id);
SAME_FIELD(LaunchAttribute, value[0], CUlaunchAttribute,
           value.programmaticStreamSerializationAllowed);
static_assert(LaunchAttribute::kProgrammaticSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
