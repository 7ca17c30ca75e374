// The parts of a ragged call start at any byte. Aligned accesses still move them, but for their
// ends: the bytes are shifted from two packs into one. Looking for such parts slows other calls by
// a tenth or more, so without `Shifted` these are plain loads and stores.
#pragma once

#include "memory.cuh"

namespace pgkernel {

// The pack that starts `skip` bytes into `low`, and goes on in `high`.
PG_INLINE Pack join(const Pack& low, const Pack& high, u32 skip) {
  u32 words[8];
#pragma unroll
  for (int w = 0; w < 4; ++w) words[w] = low.word[w], words[4 + w] = high.word[w];
#pragma unroll
  for (int w = 0; w < 6; ++w) words[w] = skip & 8 ? words[w + 2] : words[w];
#pragma unroll
  for (int w = 0; w < 5; ++w) words[w] = skip & 4 ? words[w + 1] : words[w];
  Pack pack;
#pragma unroll
  for (int w = 0; w < 4; ++w) pack.word[w] = __funnelshift_r(words[w], words[w + 1], skip % 4 * 8);
  return pack;
}

// Whether a pack that is not the span's last lies in a single row, and is not aligned.
PG_INLINE bool is_shifted(const Span& span, u32 number) {
  return number >= span.direct && span.packs == span.row_packs;
}

template <bool Shifted>
PG_INLINE Pack load_part(const Span& span, u32 number) {
  if (Shifted && is_shifted(span, number) && number > 0 && number + 2 < span.packs) [[unlikely]] {
    const u32 shift = u64(span.data) % kPackBytes;
    char* const low = at(span.data, number) - shift;
    return join(load_private(low), load_private(low + kPackBytes), shift);
  }
  return load(span, number);
}

// The block stores all packs from `first` to `end`. previous() is the one before this.
template <bool Shifted, class Previous>
PG_INLINE void store_part(const Span& span, u32 first, u32 end, u32 number, const Pack& pack,
                          Previous previous) {
  if (Shifted && is_shifted(span, number) && number > first && number + 1 < end) [[unlikely]] {
    const u32 shift = u64(span.data) % kPackBytes;
    store_private(at(span.data, number) - shift, join(previous(), pack, kPackBytes - shift));
    if (number + 2 < end) return;  // the next one stores the rest
  }
  store(span, number, pack);
}

}  // namespace pgkernel
