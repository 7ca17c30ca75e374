// Large copies between cores, and what this processor's caches mean for them. In none may one range
// overlap another.
#pragma once

#include "base/util.h"

namespace pgcore {

// For a source in another core's cache, or in none. The two may also be equal, as in copy_bytes.
void copy_long_from_afar(std::byte* to, const std::byte* from, std::size_t bytes);
inline void copy_from_afar(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes <= kShortCopy || to == from) return copy_bytes(to, from, bytes);
  copy_long_from_afar(to, from, bytes);
}

// Copies `via` to `to`, and then `from` to `via`, in steps so short that their cache misses
// overlap. `cached` says that `to` and `from` are likely to be in this core's cache.
void empty_and_refill(std::byte* to, std::byte* via, const std::byte* from, std::size_t bytes,
                      bool cached);

// These write `to` past the caches, which saves reading its lines, and suits a result too large for
// them.
void copy_past_caches(std::byte* to, const std::byte* from, std::size_t bytes);
void empty_and_refill_past_caches(std::byte* to, std::byte* via, const std::byte* from,
                                  std::size_t bytes);

// About how much cache each of that many busy cores has that is much faster than memory.
std::size_t fast_cache_bytes(int cores);
// From this length on, what a network brings is better copied to its place past the caches. It
// shares them with an input, the network's buffers and ours.
inline std::size_t uncached_from_network(int cores) { return fast_cache_bytes(cores) / 4; }
// A core's prefetcher does not run through a page again until it has been through this much else.
std::size_t prefetcher_memory();

}  // namespace pgcore
