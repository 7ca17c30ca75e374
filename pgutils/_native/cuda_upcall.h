// How the core's CUDA routes reach Python.
#pragma once

#include "cuda/dispatcher.h"
#include "cuda/traffic.h"
#include "group/group.h"
#include "upcalls.h"

namespace pgcore::python {

inline cuda::Dispatcher* dispatcher_of(Group& group) { return &group.gpu(); }

// `owner` is borrowed: before it goes, attach a null one.
inline void attach_cuda(Group& group, void* owner,
                        int (*serve)(void*, cuda::Request, const Call*)) {
  group.gpu().attach([=](cuda::Request request, const Call& call) {
    if (!owner) fail(ErrorKind::Other, "the group's Python object is gone: keep it alive");
    Gil gil;
    if (serve(owner, request, &call) < 0) throw_python_error();
  });
}

// `owner` must outlast the group's messages.
inline void carry_by_kernels(cuda::Dispatcher& gpu, cuda::Module module, void* owner,
                             int (*map)(void*, int, int, unsigned, std::size_t, std::uintptr_t*)) {
  gpu.carry_by_kernels(module, [=](bool make, int peer, unsigned number, std::size_t bytes) {
    std::uintptr_t address;
    Gil gil;
    if (map(owner, make, peer, number, bytes, &address) < 0) throw_python_error();
    return reinterpret_cast<char*>(address);
  });
}

inline void deliver_parcel(cuda::Dispatcher& gpu, Message& message) {
  gpu.post().deliver(message, message.stream, nullptr);
}

inline const View& arrived_in(const Message& message) { return message.arrived; }
inline void* made_for(const Call& call) { return call.made; }
inline void keep_made_in(Call& call, void* list) { call.made = list; }

inline void use_mnnvl(Call& call, const cuda::MnnvlBuffer* buffer) { call.mnnvl = buffer; }

}  // namespace pgcore::python
