#include "reduce/copies.h"

#include "reduce/level.h"

namespace pgcore {

namespace {

#if defined(__x86_64__)
const bool kAmd = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
const bool kIntel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
#else
constexpr bool kAmd = false, kIntel = false;
#endif

const Level& best = *available_levels().front();

// Intel's prefetcher starts slowly in each page, but works on many at once. AMD's gains nothing.
const int kPagesAtOnce = kIntel ? 4 : 1;

}  // namespace

void copy_long_from_afar(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (kPagesAtOnce == 1 || bytes < 2 * kPrefetchPage) return copy_bytes(to, from, bytes);
  best.refill[false](to, const_cast<std::byte*>(from), nullptr, bytes, kPagesAtOnce);
}

void empty_and_refill(std::byte* to, std::byte* via, const std::byte* from, std::size_t bytes,
                      bool cached) {
  if (kPagesAtOnce > 1 && !cached) return best.refill[false](to, via, from, bytes, kPagesAtOnce);
  for (std::size_t at = 0; at < bytes; at += kShortCopy) {
    std::memcpy(to + at, via + at, window(bytes, at, kShortCopy));
    std::memcpy(via + at, from + at, window(bytes, at, kShortCopy));
  }
}

void copy_past_caches(std::byte* to, const std::byte* from, std::size_t bytes) {
  empty_and_refill_past_caches(to, const_cast<std::byte*>(from), nullptr, bytes);
}

void empty_and_refill_past_caches(std::byte* to, std::byte* via, const std::byte* from,
                                  std::size_t bytes) {
  best.refill[true](to, via, from, bytes, kPagesAtOnce);
}

// A Xeon's third level is hardly faster than memory for one core, so only its second counts. AMD's
// is fast, and serves a cluster of cores.
std::size_t fast_cache_bytes(int cores) {
  constexpr std::size_t kSecondLevel = 2 << 20, kClusterLevel = 32 << 20, kClusterCores = 8;
  return kAmd ? kClusterLevel / std::min<std::size_t>(cores, kClusterCores) : kSecondLevel;
}

// On a Sapphire Rapids, 64 KiB cross between cores in 10.5 us through one place, and in 8 through
// four in turn.
std::size_t prefetcher_memory() { return kIntel ? 384 << 10 : 0; }

}  // namespace pgcore
