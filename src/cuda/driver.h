// The CUDA driver, loaded on first need. The declarations follow cuda.h, which is not needed to
// build.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pgcore::cuda {

using Result = int;
using Context = struct CUctx_st*;
using Module = struct CUmod_st*;
using Function = struct CUfunc_st*;
using Event = struct CUevent_st*;
using Graph = struct CUgraph_st*;
using GraphNode = struct CUgraphNode_st*;
using UserObject = struct CUuserObject_st*;
using Stream = void*;

inline constexpr Result kNotReady = 600;

struct LaunchAttribute {
  static constexpr int kProgrammaticSerialization = 6;
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3];
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// The name in cuda.h, the exported symbol's suffix, and the parameters.
#define PG_DRIVER_FUNCTIONS(X)                                                              \
  X(cuInit, "", unsigned)                                                                   \
  X(cuGetErrorName, "", Result, const char**)                                               \
  X(cuGetErrorString, "", Result, const char**)                                             \
  X(cuDeviceGet, "", int*, int)                                                             \
  X(cuDevicePrimaryCtxRetain, "", Context*, int)                                            \
  X(cuCtxGetCurrent, "", Context*)                                                          \
  X(cuCtxPushCurrent, "_v2", Context)                                                       \
  X(cuCtxPopCurrent, "_v2", Context*)                                                       \
  X(cuCtxSynchronize, "", void)                                                             \
  X(cuModuleGetFunction, "", Function*, Module, const char*)                                \
  X(cuLaunchKernelEx, "", const LaunchConfig*, Function, void**, void**)                    \
  X(cuMemAlloc, "_v2", char**, std::size_t)                                                 \
  X(cuMemFree, "_v2", char*)                                                                \
  X(cuMemHostAlloc, "", void**, std::size_t, unsigned)                                      \
  X(cuMemFreeHost, "", void*)                                                               \
  X(cuLaunchHostFunc, "", Stream, void (*)(void*), void*)                                   \
  X(cuMemcpyAsync, "", void*, const void*, std::size_t, Stream)                             \
  X(cuMemsetD32Async, "", void*, unsigned, std::size_t, Stream)                             \
  X(cuThreadExchangeStreamCaptureMode, "", int*)                                            \
  X(cuStreamCreate, "", Stream*, unsigned)                                                  \
  X(cuStreamDestroy, "_v2", Stream)                                                         \
  X(cuEventQuery, "", Event)                                                                \
  X(cuStreamQuery, "", Stream)                                                              \
  X(cuStreamSynchronize, "", Stream)                                                        \
  X(cuStreamWaitEvent, "", Stream, Event, unsigned)                                         \
  X(cuStreamGetCaptureInfo, "_v2", Stream, int*, std::uint64_t*, Graph*, const GraphNode**, \
    std::size_t*)                                                                           \
  X(cuStreamUpdateCaptureDependencies, "", Stream, const GraphNode*, std::size_t, unsigned) \
  X(cuEventCreate, "", Event*, unsigned)                                                    \
  X(cuEventRecord, "", Event, Stream)                                                       \
  X(cuEventDestroy, "_v2", Event)                                                           \
  X(cuUserObjectCreate, "", UserObject*, void*, void (*)(void*), unsigned, unsigned)        \
  X(cuGraphRetainUserObject, "", Graph, UserObject, unsigned, unsigned)

struct Driver {
#define PG_DECLARE(name, suffix, ...) Result (*name)(__VA_ARGS__);
  PG_DRIVER_FUNCTIONS(PG_DECLARE)
#undef PG_DECLARE
};

// Throws ErrorKind::Config where there is none.
const Driver& driver();

// Throws ErrorKind::Backend.
[[noreturn]] void fail_call(Result result, const char* function);

#define PG_CUDA(function, ...)                                               \
  do {                                                                       \
    if (const auto result_ = ::pgcore::cuda::driver().function(__VA_ARGS__)) \
      ::pgcore::cuda::fail_call(result_, #function);                         \
  } while (false)

// Makes a device's primary context, the one that torch uses, current on this thread for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  bool pushed_ = false;
};

// The graph that a stream is being captured into.
struct Capture {
  explicit Capture(Stream stream);
  explicit operator bool() const { return id != 0; }

  std::uint64_t id = 0;
  Graph graph = nullptr;
};

}  // namespace pgcore::cuda
