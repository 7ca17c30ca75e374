// Emptying a place and filling it again in one pass, so that the cache misses of both overlap.
#pragma once

#include "reduce/generic/vector.h"

namespace pgcore {
namespace {

template <bool kPastCaches>
void refill_vectors(std::byte* to, std::byte* via, const std::byte* from, std::size_t bytes,
                    int pages) {
  const auto in_two_passes = [&](std::size_t at, std::size_t count) {
    if (count) __builtin_memcpy(to + at, via + at, count);
    if (count && from) __builtin_memcpy(via + at, from + at, count);
  };
  // Only whole lines go past the caches without being read.
  const std::size_t to_line = -reinterpret_cast<std::uintptr_t>(to) % kLine;
  std::size_t at = to_line < bytes ? to_line : bytes;
  in_two_passes(0, at);
  const std::size_t end = at + (bytes - at) / kLine * kLine, block = pages * kPrefetchPage;
  // A few lines of each page at a time keep a load clear of the stores at its offset in others.
  constexpr std::size_t kStep = 4 * kLine;
  for (; at < end; at += block) {
    const std::size_t stop = at + block < end ? at + block : end;
    for (std::size_t offset = 0; offset < kPrefetchPage; offset += kStep) {
      for (std::size_t first = at + offset; first < stop; first += kPrefetchPage) {
        const std::size_t last = first + kStep < stop ? first + kStep : stop;
        for (std::size_t i = first; i < last; i += sizeof(Words)) {
          if constexpr (kPastCaches) {
            store_past_caches(to + i, load<Words>(via + i));
          } else {
            store(to + i, load<Words>(via + i));
          }
          if (from) store(via + i, load<Words>(from + i));
        }
      }
    }
  }
  if constexpr (kPastCaches) finish_stores_past_caches();
  in_two_passes(end, bytes - end);
}

}  // namespace
}  // namespace pgcore
