// The staged collectives that reduce.
#include "shm/track.h"

namespace pgcore {

namespace {

// A result is copied to the peers' cells in blocks that are still in the first-level cache.
constexpr std::size_t kBlock = 8 << 10;

}  // namespace

// Each rank posts all its data, and reduces everyone's.
void Track::oneshot(const ActiveCall& active, Strip strip, const Reduction& reduction,
                    const std::byte* in, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  const int shift = __builtin_ctz(itemsize(reduction.dtype));
  choose_bank(std::min(strip.bytes(), shown_bytes()));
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
void Track::twoshot(const ActiveCall& active, Strip strip, const Reduction& reduction,
                    const std::byte* in, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  alignas(kLine) std::byte unwanted[kBlock];  // the result, on a rank with no `out`
  const int shift = __builtin_ctz(itemsize(reduction.dtype));
  const std::size_t piece = even_piece(strip.bytes(), piece_);
  choose_bank(piece);
  std::size_t at = strip.begin;
  // Adding the number of ranks to `rank` gives its piece of the next chunk.
  const auto start = [&](int rank) { return std::min(at + rank * piece, strip.end); };
  const auto length = [&](int rank) { return start(rank + 1) - start(rank); };
  const auto offer = [&](int rank, int piece_of) {
    copy_bytes(cell(rank), in + start(piece_of), length(piece_of));
  };
  const auto wants_result = [&](int rank) { return rounds_.incoming_bytes(rank) == 0; };
  for_each_peer([&](int rank) { offer(rank, rank); });
  for (; at < strip.end; at += piece * size_) {
    meet(active, !out);  // a length of 1 says that this rank wants no result
    swap_cells();
    const std::size_t most = size_ <= 2 && out ? piece : kBlock;
    for (std::size_t done = 0; done < length(me_); done += most) {
      const std::size_t block = window(length(me_), done, most);
      std::byte* const result = out ? out + start(me_) + done : unwanted;
      for_each_peer([&](int rank) { sources[rank] = cell(rank) + done; });
      sources[me_] = in + start(me_) + done;
      if (size_ == 2) {
        std::byte* const answer = wants_result(1 - me_) ? cell(1 - me_) + done : nullptr;
        reduce(reduction, sources, size_, block >> shift, result, answer);
      } else {
        reduce(reduction, sources, size_, block >> shift, result);
        for_each_peer([&](int rank) {
          if (wants_result(rank)) copy_bytes(cell(rank) + done, result, block);
        });
      }
    }
    meet(active, 0);
    swap_cells();
    for_each_peer([&](int rank) {
      if (!out) return offer(rank, rank + size_);
      std::byte *const to = out + start(rank), *const via = cell(rank);
      const std::size_t next = length(rank + size_);
      empty_and_refill(to, via, in + start(rank + size_), next);
      copy_from_afar(to + next, via + next, length(rank) - next);
    });
  }
}

// The same, but each result is shown once, in a slot. That takes one round for a chunk, and fewer
// copies, though the slot's lines have to be taken back from their readers.
void Track::twoshot_by_slots(const ActiveCall& active, Strip strip, const Reduction& reduction,
                             const std::byte* in, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  const std::size_t piece = even_piece(strip.bytes(), piece_);
  choose_bank(piece);
  std::size_t at = strip.begin;
  const auto start = [&](int rank) { return std::min(at + rank * piece, strip.end); };
  const auto length = [&](int rank) { return start(rank + 1) - start(rank); };
  const auto offer = [&](int rank, int piece_of) {
    copy_bytes(cell(rank), in + start(piece_of), length(piece_of));
  };
  for_each_peer([&](int rank) { offer(rank, rank); });
  meet(active, !out);
  swap_cells();
  bool wanted = false;
  for_each_peer([&](int rank) { wanted |= rounds_.incoming_bytes(rank) == 0; });
  for (; at < strip.end; at += piece * size_) {
    for_each_peer([&](int rank) { sources[rank] = cell(rank); });
    sources[me_] = in + start(me_);
    std::byte* const shown = rounds_.outgoing_bulk();
    reduce(reduction, sources, size_, length(me_) / itemsize(reduction.dtype),
           out ? out + start(me_) : shown, out && wanted ? shown : nullptr);
    for_each_peer([&](int rank) { offer(rank, rank + size_); });
    meet(active, 0);
    if (start(size_) < strip.end) swap_cells();
    if (!out) continue;
    for_each_peer([&](int rank) {
      copy_from_afar(out + start(rank), rounds_.incoming_bulk(rank), length(rank));
    });
  }
}

void Track::reduce_scatter(const ActiveCall& active, Strip strip, const Reduction& reduction,
                           const std::byte* in, std::byte* out, Parts parts) {
  const std::byte* sources[kMaxLocalRanks];
  const std::size_t piece = std::min(strip.bytes(), piece_);
  choose_bank(piece);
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
