// A CUDA driver and a NCCL for a program that is linked with -rdynamic. Device memory is the heap,
// and a stream is a thread. NCCL is at its worst: a transfer buffers nothing, and each device runs
// those of all its communicators one after the other.
#pragma once

#include <dlfcn.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "base/util.h"
#include "cuda/libnccl.h"

namespace stand_in {

// One lock guards it all. None of it is ever freed, since threads outlive their groups.
inline std::mutex& g_mutex = *new std::mutex;
inline std::condition_variable& g_changed = *new std::condition_variable;
inline thread_local std::vector<std::intptr_t> t_contexts;

template <class F>
auto change(F action) {
  const std::lock_guard lock(g_mutex);
  g_changed.notify_all();
  return action();
}

template <class F>
void wait(F ready) {
  std::unique_lock lock(g_mutex);
  g_changed.wait(lock, ready);
}

// Its steps are tried in order, under the lock, until each returns true.
struct Stream {
  Stream() {
    std::thread([this] {
      for (;;) {
        wait([&] { return !steps.empty() && steps.front()(); });
        change([&] { steps.pop_front(); });
      }
    }).detach();
  }
  std::deque<std::function<bool()>> steps;
};

inline int queue(void* stream, std::function<bool()> step) {
  if (stream) change([&] { static_cast<Stream*>(stream)->steps.push_back(std::move(step)); });
  if (!stream) wait(step);
  return 0;
}

struct Device {
  int launched = 0, ended = 0;  // transfers
  bool blocked = false, full = false, nccl_fails = false, nccl_stalls = false;
};
inline Device g_devices[8];
inline Device& device() { return g_devices[t_contexts.back() - 1]; }

struct Pair {
  int joined = 0;
  std::pair<void*, std::size_t> offered{};
  bool taken = false;
};
inline std::deque<Pair>& g_pairs = *new std::deque<Pair>;

struct Communicator {
  Pair& pair;
  bool aborted = false;
};

inline int transfer(bool receives, void* data, std::size_t bytes, void* handle, void* stream) {
  Device& on = device();
  const int turn = change([&] { return on.launched++; });
  const auto& communicator = *static_cast<Communicator*>(handle);
  const auto move = [=, &pair = communicator.pair] {
    if (receives) {
      if (!pair.offered.first || pair.taken) return false;
      if (pair.offered.second != bytes) std::abort();
      std::memcpy(data, pair.offered.first, bytes);
      return pair.taken = true;
    }
    if (!std::exchange(pair.offered, {data, bytes}).first) g_changed.notify_all();
    if (!std::exchange(pair.taken, false)) return false;
    pair.offered = {};
    return true;
  };
  return queue(stream, [=, &on, &communicator] {
    if (on.ended != turn || !(communicator.aborted || (!on.nccl_stalls && move()))) return false;
    return bool(++on.ended);
  });
}

using Event = std::shared_ptr<bool>;

}  // namespace stand_in

extern "C" {

void* dlopen(const char*, int flags) noexcept { return dlmopen(LM_ID_BASE, nullptr, flags); }

int cuInit(unsigned) { return 0; }
int cuGetErrorName(int, const char** name) { return !(*name = "CUDA_ERROR_OUT_OF_MEMORY"); }
int cuGetErrorString(int, const char** text) { return !(*text = "out of memory"); }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device) {
  return *context = device + 1, 0;
}
int cuCtxGetCurrent(std::intptr_t* context) {
  return *context = stand_in::t_contexts.empty() ? 0 : stand_in::t_contexts.back(), 0;
}
int cuCtxPushCurrent_v2(std::intptr_t context) {
  return stand_in::t_contexts.push_back(context), 0;
}
int cuCtxPopCurrent_v2(void*) { return stand_in::t_contexts.pop_back(), 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return !(*memory = malloc(bytes));
}
int cuMemAlloc_v2(void** memory, std::size_t bytes) {
  return stand_in::change([] { return stand_in::device().full; }) || !(*memory = malloc(bytes));
}
int cuMemFreeHost(void* memory) { return free(memory), 0; }
int cuMemFree_v2(void* memory) { return free(memory), 0; }
int cuMemcpyAsync(void* to, const void* from, std::size_t bytes, void* stream) {
  return stand_in::queue(stream, [=] { return std::memcpy(to, from, bytes), true; });
}
int cuMemsetD32Async(std::uint32_t* to, unsigned word, std::size_t count, void* stream) {
  return stand_in::queue(stream, [=, &on = stand_in::device()] {
    return !on.blocked && std::fill_n(to, count, word);
  });
}
int cuStreamCreate(void** stream, unsigned) { return *stream = new stand_in::Stream, 0; }
int cuStreamDestroy_v2(void*) { return 0; }
int cuStreamQuery(stand_in::Stream* stream) {
  const std::lock_guard lock(stand_in::g_mutex);
  return !stream || stream->steps.empty() ? 0 : pgcore::cuda::kNotReady;
}
int cuStreamSynchronize(stand_in::Stream* stream) {
  return stand_in::wait([&] { return !stream || stream->steps.empty(); }), 0;
}
int cuStreamGetCaptureInfo_v2(void*, int* status, ...) { return *status = 0; }
int cuEventCreate(stand_in::Event** event, unsigned) { return *event = new stand_in::Event, 0; }
int cuEventDestroy_v2(stand_in::Event* event) { return delete event, 0; }
int cuEventRecord(stand_in::Event* event, void* stream) {
  return stand_in::queue(stream, [has = *event = std::make_shared<bool>()] { return *has = true; });
}
int cuEventQuery(stand_in::Event* event) {
  const std::lock_guard lock(stand_in::g_mutex);
  return **event ? 0 : pgcore::cuda::kNotReady;
}
int cuStreamWaitEvent(void* stream, stand_in::Event* event, unsigned) {
  return stand_in::queue(stream, [has = *event] { return *has; });
}

// It has neither kernels nor graphs.
#define UNUSED(name) \
  int name() { std::abort(); }
UNUSED(cuCtxSynchronize)
UNUSED(cuModuleGetFunction)
UNUSED(cuLaunchKernelEx)
UNUSED(cuLaunchHostFunc)
UNUSED(cuStreamUpdateCaptureDependencies)
UNUSED(cuUserObjectCreate)
UNUSED(cuGraphRetainUserObject)

const char* ncclGetErrorString(int) { return "made to fail"; }
const char* ncclGetLastError(void*) { return ""; }
int ncclGetUniqueId(stand_in::Pair** name) {
  return *name = stand_in::change([] { return &stand_in::g_pairs.emplace_back(); }), 0;
}
int ncclCommInitRank(void** handle, int size, pgcore::cuda::NcclName name, int) {
  stand_in::Pair& pair = *pgcore::load_bytes<stand_in::Pair*>(name.data());
  if (stand_in::change([&] { return stand_in::device().nccl_fails || !++pair.joined; })) return 1;
  stand_in::wait([&] { return pair.joined == size; });
  return *handle = new stand_in::Communicator{pair}, 0;
}
int ncclCommAbort(stand_in::Communicator* handle) {
  return !stand_in::change([&] { return handle->aborted = true; });
}
int ncclCommDestroy(void*) { return 0; }
// Messages need none of these.
int ncclGroupStart() { return 1; }
int ncclGroupEnd() { return 1; }
int ncclAllReduce() { return 1; }
int ncclReduceScatter() { return 1; }
int ncclReduce() { return 1; }
int ncclBroadcast() { return 1; }
int ncclAllGather() { return 1; }
int ncclSend(void* data, std::size_t bytes, int, int, void* handle, void* stream) {
  return stand_in::transfer(false, data, bytes, handle, stream);
}
int ncclRecv(void* data, std::size_t bytes, int, int, void* handle, void* stream) {
  return stand_in::transfer(true, data, bytes, handle, stream);
}

const char* __asan_default_options() { return "detect_leaks=0"; }
}
