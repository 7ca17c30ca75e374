// Describes a call's buffers to the kernels.
#pragma once

#include <cstdint>

#include "../../kernels/abi.h"
#include "base/util.h"
#include "call/view.h"

namespace pgcore::cuda {

using namespace pgkernel;

// Kernels count packs in 32 bits, with room for rounding up.
inline constexpr std::size_t kMaxPacks = std::size_t(1) << 30;
static_assert(ragged_longest(ragged_word(kMaxPacks, kMaxPacks* kPackBytes)) == kMaxPacks);

constexpr std::size_t packs_in(std::size_t bytes) { return ceil_div(bytes, kPackBytes); }

inline Span make_span(const void* data, std::size_t rows, std::size_t row_bytes,
                      std::size_t stride) {
  Span span{static_cast<char*>(const_cast<void*>(data)), row_bytes, stride, 0, 0, 0};
  span.row_packs = packs_in(row_bytes);
  span.packs = rows * span.row_packs;
  if (reinterpret_cast<std::uintptr_t>(data) % kPackBytes == 0) span.direct = direct_packs(span);
  return span;
}

// A contiguous tensor as rows, cut at a dim: a row has `step` bytes for each index along it.
struct Rows {
  Rows(const View& view, int dim) : step(itemsize(view.dtype)) {
    for (int d = 0; d < view.ndim; ++d) {
      if (d < dim) count *= view.shape[d];
      if (d > dim) step *= view.shape[d];
    }
  }

  // Indices `start` to `start + length` of a tensor that has `total` of them.
  Span part(const std::byte* data, std::size_t start, std::size_t length, std::size_t total) const {
    return make_span(data + start * step, count, length * step, total * step);
  }
  std::size_t packs(std::size_t length) const { return count * packs_in(length * step); }

  std::size_t count = 1, step;
};

}  // namespace pgcore::cuda
