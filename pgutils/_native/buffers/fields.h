// A CPU tensor's description, from the fields of its TensorImpl: a fifth of the cost of asking
// libtorch, which counts where a call has many small tensors.
//
// The fields are found by their values in a sample. Those that hold the dtype, the device, the
// flags and the dispatch keys are never interpreted. A tensor is read here only if they are, bit
// for bit, those of one that libtorch has described and that gave the same here.
#pragma once

#include "buffers/libtorch.h"

namespace pgcore::libtorch {

using Deleter = void (*)(void*);

// The beginnings of c10::StorageImpl and c10::TensorImpl.
struct Storage {
  void* methods;
  std::uint64_t references;
  void* data;
  Deleter deleter;
  void* allocation;  // the deleter's argument
};
struct Tensor {
  void* methods;
  std::uint64_t references;
  Storage* storage;
};

inline Tensor* implementation_of(PyObject* tensor) {
  return reinterpret_cast<Tensor*>(*handle_of(tensor));
}

// All its methods need the GIL.
class Fields {
 public:
  // `view` describes `sample`, a strided matrix with an offset. A storage with either deleter has
  // plain memory, and not, for one, memory that is copied on write.
  void find(const Tensor& sample, const View& view, Deleter torchs, Deleter ours);
  void forget() { *this = {}; }
  bool found() const { return tail_at_ != 0; }

  // False for a tensor of a kind that it has not learnt.
  bool describe(const Tensor& tensor, View& view) const {
    if (!has_plain_memory(tensor)) return false;
    const Tail& tail = tail_of(tensor);
    const Kind& kind = kinds_[place_of(tail)];
    if (kind.methods != tensor.methods || kind.traits[0] != tail.traits[0] ||
        kind.traits[1] != tail.traits[1] || tail.ndim > kInlineDims || tail.count == 0) {
      return false;
    }
    const std::int64_t size = kind.size;
    view.dtype = kind.dtype;
    view.device = kHost;
    view.data = static_cast<std::byte*>(tensor.storage->data) + tail.offset * size;
    view.ndim = tail.ndim;
    for (std::size_t d = 0; d < kInlineDims && d < tail.ndim; ++d) {
      view.shape[d] = tail.shape[d];
      view.strides[d] = tail.strides[d] * size;
    }
    return true;
  }

  void prefetch(const Tensor& tensor) const {
    __builtin_prefetch(&tensor.storage);
    __builtin_prefetch(&tail_of(tensor).ndim);
    __builtin_prefetch(&tail_of(tensor).traits);
  }

  // `view` is what libtorch says of a tensor that can be sent.
  void learn(const Tensor& tensor, const View& view);

 private:
  static constexpr std::size_t kInlineDims = 5;
  static constexpr int kKindBits = 7;

  // The end of a TensorImpl.
  struct Tail {
    std::size_t ndim;
    std::int64_t shape[kInlineDims], strides[kInlineDims];
    std::int64_t offset, count;
    std::uint64_t traits[2];
  };
  struct Kind {
    void* methods;
    std::uint64_t traits[2];
    DType dtype;
    std::uint8_t size;
  };

  bool has_plain_memory(const Tensor& tensor) const {
    const Storage* const storage = found() ? tensor.storage : nullptr;
    return storage && storage->data && (storage->deleter == torchs_ || storage->deleter == ours_);
  }
  const Tail& tail_of(const Tensor& tensor) const {
    return *reinterpret_cast<const Tail*>(reinterpret_cast<const std::byte*>(&tensor) + tail_at_);
  }
  static std::size_t place_of(const Tail& tail) {
    return (tail.traits[0] + tail.traits[1]) * 0x9E3779B97F4A7C15 >> (64 - kKindBits);
  }

  std::size_t tail_at_ = 0;  // 0 unless it was found
  Deleter torchs_ = nullptr, ours_ = nullptr;
  Kind kinds_[1 << kKindBits] = {};
};

inline Fields g_fields;

}  // namespace pgcore::libtorch
