// The staged collectives that reduce.
#include "shm/track.h"

namespace pgcore {

namespace {

// A result is copied to the peers' cells in blocks that are still in the first-level cache.
constexpr std::size_t kBlock = 8 << 10;

// The chunk of a strip that a two-shot has come to, with one piece for each rank.
struct Chunk {
  Strip strip;
  std::size_t piece;
  int ranks;

  bool exists() const { return strip.begin < strip.end; }
  std::size_t start(int rank) const { return std::min(strip.begin + rank * piece, strip.end); }
  std::size_t length(int rank) const { return start(rank + 1) - start(rank); }
  Chunk next() const { return {{start(ranks), strip.end}, piece, ranks}; }
  void offer(std::byte* cell, const std::byte* in, int rank) const {
    copy_bytes(cell, in + start(rank), length(rank));
  }
};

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
  Chunk chunk{strip, even_piece(strip.bytes(), piece_), size_};
  choose_bank(chunk.piece);
  const auto wants_result = [&](int rank) { return rounds_.incoming_bytes(rank) == 0; };
  for_each_peer([&](int rank) { chunk.offer(cell(rank), in, rank); });
  for (; chunk.exists(); chunk = chunk.next()) {
    meet(active, !out);  // a length of 1 says that this rank wants no result
    swap_cells();
    const std::size_t most = size_ <= 2 && out ? chunk.piece : kBlock;
    for (std::size_t done = 0; done < chunk.length(me_); done += most) {
      const std::size_t block = window(chunk.length(me_), done, most);
      std::byte* const result = out ? out + chunk.start(me_) + done : unwanted;
      for_each_peer([&](int rank) { sources[rank] = cell(rank) + done; });
      sources[me_] = in + chunk.start(me_) + done;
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
      if (!out) return chunk.next().offer(cell(rank), in, rank);
      std::byte *const to = out + chunk.start(rank), *const via = cell(rank);
      const std::size_t next = chunk.next().length(rank);
      empty_and_refill(to, via, in + chunk.next().start(rank), next, strip.bytes() < cache_bytes_);
      copy_from_afar(to + next, via + next, chunk.length(rank) - next);
    });
  }
}

// The same, but each result is shown once, in a slot. That takes one round for a chunk, and fewer
// copies, though the slot's lines have to be taken back from their readers.
void Track::twoshot_by_slots(const ActiveCall& active, Strip strip, const Reduction& reduction,
                             const std::byte* in, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  Chunk chunk{strip, even_piece(strip.bytes(), piece_), size_};
  choose_bank(chunk.piece);
  for_each_peer([&](int rank) { chunk.offer(cell(rank), in, rank); });
  meet(active, !out);
  swap_cells();
  bool wanted = false;
  for_each_peer([&](int rank) { wanted |= rounds_.incoming_bytes(rank) == 0; });
  for (; chunk.exists(); chunk = chunk.next()) {
    for_each_peer([&](int rank) { sources[rank] = cell(rank); });
    sources[me_] = in + chunk.start(me_);
    std::byte* const shown = rounds_.outgoing_bulk();
    reduce(reduction, sources, size_, chunk.length(me_) / itemsize(reduction.dtype),
           out ? out + chunk.start(me_) : shown, out && wanted ? shown : nullptr);
    for_each_peer([&](int rank) { chunk.next().offer(cell(rank), in, rank); });
    meet(active, 0);
    if (chunk.next().exists()) swap_cells();
    if (!out) continue;
    for_each_peer([&](int rank) {
      copy_from_afar(out + chunk.start(rank), rounds_.incoming_bulk(rank), chunk.length(rank));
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
