// Bias, residual and RMSNorm. A row is summed and then scaled while it is still in the cache.
#pragma once

#include "core/fusion.h"
#include "reduce/generic/formats.h"

namespace pgcore {
namespace {

// Element i of a row adds its square to running sum i % kBlock, at every vector width: that is
// what makes the bits the same.
constexpr std::size_t kBlock = 32;
constexpr std::size_t kBlockVectors = kBlock / kFloatLanes;

// The end of a row, followed by zeros, which change no sum.
struct Padded {
  std::byte bytes[kBlock * sizeof(float)] = {};

  PGCORE_INLINE const std::byte* fill(const std::byte* row, std::size_t offset, std::size_t size) {
    if (!row) return nullptr;
    __builtin_memcpy(bytes, row + offset, size);
    return bytes;
  }
};

template <class Format>
PGCORE_INLINE Floats read(const std::byte* row, std::size_t at) {
  return Format::decode(load<typename Format::Raw>(row + at * Format::kItem));
}

template <class Format>
PGCORE_INLINE void add_block(const std::byte* sum, const std::byte* bias, const std::byte* residual,
                             std::byte* inter, std::size_t start, Floats* squares) {
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kBlockVectors; ++i) {
    const std::size_t at = start + i * kFloatLanes;
    Floats x = read<Format>(sum, at);
    if (bias) x = Format::decode(Format::encode(x + read<Format>(bias, at)));
    const auto rounded = Format::encode(x + read<Format>(residual, at));
    store(inter + at * Format::kItem, rounded);
    x = Format::decode(rounded);
    squares[i] += x * x;
  }
}

// Writes one row of `inter`, and returns the sum of its squares.
template <class Format>
float add_row(const std::byte* sum, const std::byte* bias, const std::byte* residual,
              std::byte* inter, std::size_t hidden) {
  Floats squares[kBlockVectors] = {};
  std::size_t at = 0;
  for (; at + kBlock <= hidden; at += kBlock) {
    add_block<Format>(sum, bias, residual, inter, at, squares);
  }
  if (at < hidden) {
    const std::size_t offset = at * Format::kItem, size = (hidden - at) * Format::kItem;
    Padded end, bias_end, residual_end;
    add_block<Format>(end.fill(sum, offset, size), bias_end.fill(bias, offset, size),
                      residual_end.fill(residual, offset, size), end.bytes, 0, squares);
    __builtin_memcpy(inter + offset, end.bytes, size);
  }
  // Sum i takes sum i + half, first across vectors and then within one.
  for (std::size_t half = kBlockVectors / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) squares[i] += squares[i + half];
  }
  float sums[kFloatLanes];
  __builtin_memcpy(sums, squares, sizeof sums);
  for (std::size_t half = kFloatLanes / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

template <class Format, class Out>
PGCORE_INLINE void scale_vector(const std::byte* inter, const std::byte* weight, std::byte* normed,
                                std::size_t at, float factor, float scale) {
  Floats x = read<Format>(inter, at) * factor;
  if (weight) x *= read<Format>(weight, at);
  if constexpr (Out::kItem == E4M3::kItem) x /= scale;
  store(normed + at * Out::kItem, Out::encode(x));
}

template <class Format, class Out>
void scale_row(const std::byte* inter, const std::byte* weight, std::byte* normed,
               std::size_t hidden, float factor, float scale) {
  std::size_t at = 0;
  for (; at + kFloatLanes <= hidden; at += kFloatLanes) {
    scale_vector<Format, Out>(inter, weight, normed, at, factor, scale);
  }
  if (at < hidden) {
    const std::size_t offset = at * Format::kItem, size = (hidden - at) * Format::kItem;
    Padded end, weight_end;
    scale_vector<Format, Out>(end.fill(inter, offset, size), weight_end.fill(weight, offset, size),
                              end.bytes, 0, factor, scale);
    __builtin_memcpy(normed + at * Out::kItem, end.bytes, (hidden - at) * Out::kItem);
  }
}

template <class Format>
void norm(const Fusion& fusion, const std::byte* sum, std::byte* inter, std::size_t rows) {
  const auto hidden = static_cast<std::size_t>(fusion.hidden);
  const auto* bias = static_cast<const std::byte*>(fusion.bias);
  const auto* residual = static_cast<const std::byte*>(fusion.residual);
  const auto* weight = static_cast<const std::byte*>(fusion.weight);
  auto* normed = static_cast<std::byte*>(fusion.normed);
  for (std::size_t row = 0; row < rows; ++row) {
    const std::size_t at = row * hidden * Format::kItem;
    const float squares = add_row<Format>(sum + at, bias, residual + at, inter + at, hidden);
    const float factor = 1 / __builtin_sqrtf(squares / static_cast<float>(hidden) + fusion.eps);
    if (fusion.scale) {
      const float scale = load<float>(reinterpret_cast<const std::byte*>(fusion.scale));
      scale_row<Format, E4M3>(inter + at, weight, normed + row * hidden, hidden, factor, scale);
    } else {
      scale_row<Format, Format>(inter + at, weight, normed + at, hidden, factor, 1);
    }
  }
}

}  // namespace
}  // namespace pgcore
