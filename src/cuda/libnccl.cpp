#include "cuda/libnccl.h"

#include <dlfcn.h>

#include "base/error.h"
#include "cuda/waits.h"

namespace pgcore::cuda {
namespace {

#define PG_NCCL_FUNCTIONS(X)                                                    \
  X(const char*, ncclGetErrorString, int)                                       \
  X(const char*, ncclGetLastError, void*)                                       \
  X(int, ncclGetUniqueId, NcclName*)                                            \
  X(int, ncclCommInitRank, void**, int, NcclName, int)                          \
  X(int, ncclCommAbort, void*)                                                  \
  X(int, ncclCommDestroy, void*)                                                \
  X(int, ncclGroupStart, void)                                                  \
  X(int, ncclGroupEnd, void)                                                    \
  X(int, ncclAllReduce, void*, void*, std::size_t, int, int, void*, Stream)     \
  X(int, ncclReduceScatter, void*, void*, std::size_t, int, int, void*, Stream) \
  X(int, ncclReduce, void*, void*, std::size_t, int, int, int, void*, Stream)   \
  X(int, ncclBroadcast, void*, void*, std::size_t, int, int, void*, Stream)     \
  X(int, ncclAllGather, void*, void*, std::size_t, int, void*, Stream)          \
  X(int, ncclSend, void*, std::size_t, int, int, void*, Stream)                 \
  X(int, ncclRecv, void*, std::size_t, int, int, void*, Stream)

struct Nccl {
  Nccl() {
    void* const library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library) fail(ErrorKind::Backend, "NCCL cannot be loaded: ", dlerror());
#define PG_LOAD_NCCL(result, name, ...)                           \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (!name) fail(ErrorKind::Backend, "this NCCL lacks " #name);
    PG_NCCL_FUNCTIONS(PG_LOAD_NCCL)
  }

#define PG_DECLARE_NCCL(result, name, ...) result (*name)(__VA_ARGS__);
  PG_NCCL_FUNCTIONS(PG_DECLARE_NCCL)
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

void check_nccl(int result, const char* function) {
  if (!result) return;
  fail(ErrorKind::Backend, function, " failed: ", nccl().ncclGetErrorString(result), ". ",
       nccl().ncclGetLastError(nullptr));
}

#define PG_NCCL(function, ...) check_nccl(nccl().function(__VA_ARGS__), #function)

constexpr int kUint8 = 1, kSum = 0, kAvg = 4;

int type_to_add(DType dtype) {
  switch (dtype) {
    case DType::Float16:
      return 6;
    case DType::Float32:
      return 7;
    case DType::Float64:
      return 8;
    case DType::BFloat16:
      return 9;
    default:
      fail(ErrorKind::Backend, "NCCL is not used to add ", name(dtype));
  }
}

}  // namespace

void load_nccl() { nccl(); }

NcclName new_nccl_name() {
  NcclName name;
  PG_NCCL(ncclGetUniqueId, &name);
  return name;
}

void Communicator::join(const NcclName& name, int rank, int size) {
  void* handle;
  PG_NCCL(ncclCommInitRank, &handle, size, name, rank);
  rank_ = rank;
  handle_ = handle;
}

std::unique_lock<std::timed_mutex> Communicator::hold() {
  std::unique_lock held(in_nccl_);
  if (ended_) fail(ErrorKind::Backend, "NCCL was aborted");
  return held;
}

void Communicator::transfer(bool receives, void* data, std::size_t bytes, Stream stream) {
  const auto held = hold();
  if (receives) return PG_NCCL(ncclRecv, data, bytes, kUint8, 0, handle_, stream);
  PG_NCCL(ncclSend, data, bytes, kUint8, 1, handle_, stream);
}

void Communicator::run(const Call& call) {
  const auto held = hold();
  void *const in = call.in.data, *const out = call.out.data, *const stream = call.stream;
  if (call.what == Collective::Broadcast) {
    return PG_NCCL(ncclBroadcast, in, out, call.in.bytes(), kUint8, call.root, handle_, stream);
  }
  if (call.what == Collective::AllGather) {
    return PG_NCCL(ncclAllGather, in, out, call.in.bytes(), kUint8, handle_, stream);
  }
  const std::size_t count = call.out.count();
  const int type = type_to_add(call.in.dtype), op = call.op == ReduceOp::AVG ? kAvg : kSum;
  if (call.what == Collective::Reduce) {
    return PG_NCCL(ncclReduce, in, out, count, type, op, call.root, handle_, stream);
  }
  if (call.what == Collective::ReduceScatter) {
    return PG_NCCL(ncclReduceScatter, in, out, count, type, op, handle_, stream);
  }
  PG_NCCL(ncclAllReduce, in, out, count, type, op, handle_, stream);
}

void Communicator::exchange(const std::vector<View>& sources, const std::vector<View>& targets,
                            Stream stream) {
  const auto held = hold();
  int refused = 0;  // the group must end all the same
  const auto queue = [&](auto function, const std::vector<View>& parts) {
    for (int peer = 0; peer < int(parts.size()); ++peer) {
      const View& part = parts[peer];
      if (part.count() && peer != rank_ && !refused) {
        refused = function(part.data, part.bytes(), kUint8, peer, handle_, stream);
      }
    }
  };
  PG_NCCL(ncclGroupStart, );
  queue(nccl().ncclSend, sources);
  queue(nccl().ncclRecv, targets);
  PG_NCCL(ncclGroupEnd, );
  check_nccl(refused, "ncclSend or ncclRecv");
}

// It waits for a call into NCCL: but not for one that is stuck, which it ends.
void Communicator::abort() {
  if (!handle_ || ended_.exchange(true)) return;
  const std::unique_lock calling(in_nccl_,
                                 std::chrono::system_clock::now() + std::chrono::milliseconds(500));
  start_thread([handle = handle_.load()] { nccl().ncclCommAbort(handle); }).detach();
}

void Communicator::destroy(const std::vector<Communicator*>& communicators) {
  std::vector<std::future<void>> ends;
  for (Communicator* communicator : communicators) {
    void* const handle =
        communicator->ended_.exchange(true) ? nullptr : communicator->handle_.load();
    if (handle) ends.push_back(run_apart([handle] { nccl().ncclCommDestroy(handle); }));
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (const std::future<void>& end : ends) end.wait_until(deadline);
}

}  // namespace pgcore::cuda
