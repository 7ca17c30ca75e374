#include "cuda/libnccl.h"

#include <dlfcn.h>

#include "base/error.h"
#include "cuda/waits.h"

namespace pgcore::cuda {
namespace {

#define PG_NCCL_FUNCTIONS(X)                                    \
  X(const char*, ncclGetErrorString, int)                       \
  X(const char*, ncclGetLastError, void*)                       \
  X(int, ncclGetUniqueId, NcclName*)                            \
  X(int, ncclCommInitRank, void**, int, NcclName, int)          \
  X(int, ncclCommAbort, void*)                                  \
  X(int, ncclCommDestroy, void*)                                \
  X(int, ncclSend, void*, std::size_t, int, int, void*, Stream) \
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

}  // namespace

void load_nccl() { nccl(); }

NcclName new_nccl_name() {
  NcclName name;
  check_nccl(nccl().ncclGetUniqueId(&name), "ncclGetUniqueId");
  return name;
}

void Communicator::join(const NcclName& name, int rank) {
  void* handle;
  check_nccl(nccl().ncclCommInitRank(&handle, 2, name, rank), "ncclCommInitRank");
  handle_ = handle;
}

void Communicator::transfer(bool receives, void* data, std::size_t bytes, Stream stream) {
  constexpr int kUint8 = 1;
  const auto held = hold();
  if (ended_) fail(ErrorKind::Backend, "NCCL was aborted");
  const auto function = receives ? nccl().ncclRecv : nccl().ncclSend;
  check_nccl(function(data, bytes, kUint8, !receives, handle_, stream),
             receives ? "ncclRecv" : "ncclSend");
}

// It waits for a call into NCCL: but not for one that is stuck, which it ends.
void Communicator::abort() {
  if (!owned() || ended_.exchange(true)) return;
  const std::unique_lock calling(in_nccl_,
                                 std::chrono::system_clock::now() + std::chrono::milliseconds(500));
  start_thread([handle = handle_.load()] { nccl().ncclCommAbort(handle); }).detach();
}

std::future<void> Communicator::destroy() {
  void* const handle = ended_.exchange(true) ? nullptr : handle_.load();
  return run_apart([handle] {
    if (handle) nccl().ncclCommDestroy(handle);
  });
}

}  // namespace pgcore::cuda
