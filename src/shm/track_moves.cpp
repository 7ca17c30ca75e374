// The staged collectives that only move data.
#include "shm/track.h"

namespace pgcore {

void Track::allgather(const ActiveCall& active, Strip strip, const std::byte* in, std::byte* out,
                      Parts parts) {
  const std::size_t chunk = shown_bytes();
  choose_bank(std::min(strip.bytes(), chunk));
  std::size_t touched = strip.of(parts.bytes(me_), strip.begin);
  for (int rank = 0; rank < size_; ++rank) touched += strip.of(parts.bytes(rank), strip.begin);
  const bool stream = touched >= cache_bytes_;
  std::size_t at = strip.begin;
  do {
    const std::size_t own = strip.of(parts.bytes(me_), at, chunk);
    show(active, in + at, own, window(strip.end, at, chunk));
    if (out) {
      copy_out(out + parts.start(me_) + at, in + at, own, stream);
      for_each_peer([&](int rank) {
        const std::size_t bytes = strip.of(parts.bytes(rank), at, chunk);
        copy_out(out + parts.start(rank) + at, shown(rank, bytes), bytes, stream);
      });
    }
    at += chunk;
  } while (at < strip.end);
}

bool Track::overflows_cache(Strip strip, const Trade* trades) const {
  if (2 * size_ * strip.bytes() < cache_bytes_) return false;
  std::size_t touched = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Trade& trade = trades[rank];
    if (rank == 0 || trade.from != trades[rank - 1].from || !trades[rank - 1].sent) {
      touched += strip.of(trade.sent, strip.begin);
    }
    // What is overwritten in place has just been read into the cache.
    if (rank != me_ && trade.got && trade.to == trade.from) return false;
    touched += strip.of(trade.got, strip.begin);
  }
  return touched >= cache_bytes_;
}

void Track::exchange(const ActiveCall& active, Strip strip, const Trade* trades) {
  const std::size_t piece = std::min(strip.bytes(), piece_);
  const bool stream = overflows_cache(strip, trades);
  choose_bank(piece);
  std::size_t at = strip.begin;
  for_each_peer([&](int rank) {
    const Trade& trade = trades[rank];
    copy_bytes(to_peer(rank, piece), trade.from + at, strip.of(trade.sent, at, piece));
  });
  do {
    const std::size_t next = at + piece;
    trade(active, piece);
    for_each_peer([&](int rank) {
      // Only a cell is ever refilled: pieces that ride with the flag take one round.
      const auto [from, sent, to, got] = trades[rank];
      std::byte* const via = cell(rank);
      const std::size_t arrived = strip.of(got, at, piece), following = strip.of(sent, next, piece);
      const std::size_t both = stream ? std::min(arrived, following) : 0;
      if (both) empty_and_refill_past_caches(to + at, via, from + next, both);
      copy_out(to + at + both, from_peer(rank, piece) + both, arrived - both, stream);
      copy_bytes(via + both, from + next + both, following - both);
    });
    const Trade& own = trades[me_];
    copy_out(own.to + at, own.from + at, strip.of(own.got, at, piece), stream);
    at = next;
  } while (at < strip.end);
}

}  // namespace pgcore
