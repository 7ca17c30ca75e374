// The parts of a ragged call start at any byte. Aligned accesses still move them, but for their
// ends: the bytes are shifted from two packs into one.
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

PG_INLINE bool is_one_row(const Span& span) { return span.packs == span.row_packs; }

// As load(), and faster on a single row that is not aligned.
PG_INLINE Pack load_shifted(const Span& span, u32 number) {
  if (number >= span.direct && is_one_row(span) && number > 0 && number + 2 < span.packs)
      [[unlikely]] {
    const u32 shift = u64(span.data) % kPackBytes;
    char* const low = at(span.data, number) - shift;
    return join(load_private(low), load_private(low + kPackBytes), shift);
  }
  return load(span, number);
}

// Whole warps that work together, among which this thread has the number `member`.
struct Team {
  u32 member, threads;
};

// Touches nothing outside the two ranges, which are the same or lie apart.
template <bool Passing>
PG_INLINE void copy_bytes(const Team team, char* to, char* from, u32 bytes) {
  u32 head = -u64(to) % kPackBytes;
  const u32 shift = u64(from + head) % kPackBytes;
  if (shift > head) head += kPackBytes;
  // How far past its start the loads for one pack go.
  const u32 reach = shift ? 2 * kPackBytes - shift : kPackBytes;
  const u32 packs = bytes >= head + reach ? (bytes - head - reach) / kPackBytes + 1 : 0;

  // Either end is shorter than a warp, and goes by the byte, while the packs are under way.
  const u32 in_head = team.member, in_tail = head + packs * kPackBytes + team.member;
  const bool has_head = in_head < min(head, bytes), has_tail = in_tail < bytes;
  const char of_head = has_head ? from[in_head] : 0, of_tail = has_tail ? from[in_tail] : 0;

  const auto get = [source = from + head - shift](u32 i) {
    return Passing ? load_passing(at(source, i)) : load_private(at(source, i));
  };
  const auto put = [target = to + head](u32 i, const Pack& pack) {
    Passing ? store_passing(at(target, i), pack) : store_private(at(target, i), pack);
  };
  if (shift == 0) {
    for_every<kDepth>(team.member, packs, team.threads, get, put);
  } else {
    struct Two {
      Pack low, high;
    };
    for_every<kDepth / 2>(
        team.member, packs, team.threads, [&](u32 i) { return Two{get(i), get(i + 1)}; },
        [&](u32 i, const Two& two) { put(i, join(two.low, two.high, shift)); });
  }
  if (has_head) to[in_head] = of_head;
  if (has_tail) to[in_tail] = of_tail;
}

}  // namespace pgkernel
