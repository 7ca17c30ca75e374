#include "buffers/fields.h"

#include <algorithm>

namespace pgcore::libtorch {

void Fields::find(const Tensor& sample, const View& view, Deleter torchs, Deleter ours) {
  constexpr std::size_t kMostBytesBefore = 96;
  forget();
  torchs_ = torchs;
  ours_ = ours;
  for (tail_at_ = sizeof sample; tail_at_ <= kMostBytesBefore; tail_at_ += sizeof(void*)) {
    const Tail& tail = tail_of(sample);
    if (tail.ndim != 2 || tail.shape[0] != view.shape[0] || tail.shape[1] != view.shape[1])
      continue;
    learn(sample, view);
    if (View read; describe(sample, read)) return;
  }
  forget();
}

void Fields::learn(const Tensor& tensor, const View& view) {
  if (view.on_device() || !has_plain_memory(tensor)) return;
  const Tail& tail = tail_of(tensor);
  if (tail.ndim > kInlineDims || tail.count == 0) return;
  Kind& kind = kinds_[place_of(tail)];
  const std::uint8_t size = itemsize(view.dtype);
  kind = {tensor.methods, {tail.traits[0], tail.traits[1]}, view.dtype, size};
  View read;
  if (!describe(tensor, read) || read.data != view.data || read.ndim != view.ndim ||
      !std::equal(read.shape, read.shape + read.ndim, view.shape) ||
      !std::equal(read.strides, read.strides + read.ndim, view.strides) ||
      std::size_t(tail.count) != view.count()) {
    kind = {};
  }
}

}  // namespace pgcore::libtorch
