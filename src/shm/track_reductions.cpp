// The staged collectives that reduce.
#include "shm/track.h"

namespace pgcore {

namespace {

// A result is copied to the peers' cells in blocks that are still in the first-level cache.
constexpr std::size_t kBlock = 8 << 10;

// Copies `via` to `to`, and then `from` to `via`, in steps so short that their cache misses
// overlap.
void empty_and_refill(std::byte* to, std::byte* via, const std::byte* from, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kShortCopy) {
    std::memcpy(to + at, via + at, window(bytes, at, kShortCopy));
    std::memcpy(via + at, from + at, window(bytes, at, kShortCopy));
  }
}

}  // namespace

// Each rank posts all its data, and reduces everyone's.
void Track::oneshot(ActiveCall& active, Strip strip, const Reduction& reduction,
                    const std::byte* in, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  const int shift = __builtin_ctz(itemsize(reduction.dtype));
  std::size_t at = strip.begin;
  do {
    const std::size_t chunk = std::min(strip.end - at, shown_bytes());
    show(active, in + at, chunk, chunk);
    if (out && chunk) {
      for (int rank = 0; rank < size_; ++rank) sources[rank] = shown(rank, chunk);
      sources[me_] = in + at;
      reduce(reduction, sources, size_, chunk >> shift, out + at);
    }
    at += chunk;
  } while (at < strip.end);
}

// Each rank gets its piece of a chunk from every peer, and answers in the same cells with the
// result.
void Track::twoshot(ActiveCall& active, Strip strip, const Reduction& reduction,
                    const std::byte* in, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  alignas(kLine) std::byte unwanted[kBlock];  // the result, on a rank with no `out`
  const int shift = __builtin_ctz(itemsize(reduction.dtype));
  const std::size_t piece = even_piece(strip.bytes(), strip.piece(piece_));
  std::size_t at = strip.begin;
  // Adding the number of ranks to `rank` gives its piece of the next chunk.
  const auto start = [&](int rank) { return std::min(at + rank * piece, strip.end); };
  const auto length = [&](int rank) { return start(rank + 1) - start(rank); };
  const auto offer = [&](int rank, int piece_of) {
    copy_bytes(rounds_.cell(rank), in + start(piece_of), length(piece_of));
  };
  const auto wants_result = [&](int rank) { return rounds_.incoming_bytes(rank) == 0; };
  for_each_peer([&](int rank) { offer(rank, rank); });
  for (; at < strip.end; at += piece * size_) {
    meet(active, !out);  // a length of 1 says that this rank wants no result
    rounds_.swap_cells();
    const std::size_t most = size_ <= 2 && out ? piece : kBlock;
    for (std::size_t done = 0; done < length(me_); done += most) {
      const std::size_t block = window(length(me_), done, most);
      std::byte* const result = out ? out + start(me_) + done : unwanted;
      for_each_peer([&](int rank) { sources[rank] = rounds_.cell(rank) + done; });
      sources[me_] = in + start(me_) + done;
      if (size_ == 2) {
        std::byte* const answer = wants_result(1 - me_) ? rounds_.cell(1 - me_) + done : nullptr;
        reduce(reduction, sources, size_, block >> shift, result, answer);
      } else {
        reduce(reduction, sources, size_, block >> shift, result);
        for_each_peer([&](int rank) {
          if (wants_result(rank)) copy_bytes(rounds_.cell(rank) + done, result, block);
        });
      }
    }
    meet(active, 0);
    rounds_.swap_cells();
    for_each_peer([&](int rank) {
      if (!out) return offer(rank, rank + size_);
      std::byte *const to = out + start(rank), *const cell = rounds_.cell(rank);
      const std::size_t next = length(rank + size_);
      empty_and_refill(to, cell, in + start(rank + size_), next);
      copy_bytes(to + next, cell + next, length(rank) - next);
    });
  }
}

void Track::reduce_scatter(ActiveCall& active, Strip strip, const Reduction& reduction,
                           const std::byte* in, std::byte* out, Parts parts) {
  const std::byte* sources[kMaxLocalRanks];
  const std::size_t piece = std::min(strip.bytes(), strip.piece(piece_));
  std::size_t at = strip.begin;
  do {
    for_each_peer([&](int rank) {
      copy_bytes(to_peer(rank, piece), in + parts.start(rank) + at,
                 strip.of(parts.bytes(rank), at, piece));
    });
    trade(active, piece);
    if (const std::size_t mine = strip.of(parts.bytes(me_), at, piece)) {
      for (int rank = 0; rank < size_; ++rank) sources[rank] = from_peer(rank, piece);
      sources[me_] = in + parts.start(me_) + at;
      reduce(reduction, sources, size_, mine / itemsize(reduction.dtype),
             reduced_at(reduction, out, at));
    }
    at += piece;
  } while (at < strip.end);
}

}  // namespace pgcore
