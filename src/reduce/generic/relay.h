// Emptying a place and filling it again in one pass, so that the cache misses of both overlap.
#pragma once

#include "reduce/generic/vector.h"

namespace pgcore {
namespace {

void relay_vectors(std::byte* to, std::byte* via, const std::byte* from, std::size_t bytes) {
  const auto in_two_passes = [&](std::size_t at, std::size_t count) {
    if (count) __builtin_memcpy(to + at, via + at, count);
    if (count && from) __builtin_memcpy(via + at, from + at, count);
  };
  // Only whole lines go past the caches without being read.
  const std::size_t to_line = -reinterpret_cast<std::uintptr_t>(to) % kLine;
  std::size_t at = to_line < bytes ? to_line : bytes;
  in_two_passes(0, at);
  for (; at + kLine <= bytes; at += kLine) {
    for (std::size_t i = 0; i < kLine; i += sizeof(Words)) {
      store_past_caches(to + at + i, load<Words>(via + at + i));
    }
    for (std::size_t i = 0; from && i < kLine; i += sizeof(Words)) {
      store(via + at + i, load<Words>(from + at + i));
    }
  }
  finish_stores_past_caches();
  in_two_passes(at, bytes - at);
}

}  // namespace
}  // namespace pgcore
