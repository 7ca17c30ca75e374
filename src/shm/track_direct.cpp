// The collectives that read the peers' buffers where they lie. Each ends with a round, so that no
// rank returns to its caller while its buffer is still being read.
#include "shm/track.h"

namespace pgcore {

namespace {

// Ranks meet after this much of each part, since a deadline counts from the last progress.
constexpr std::size_t kBetweenRounds = 4 << 20;

// A peer that gave up has its buffer back, and may have changed it under this rank. It broke the
// group first. The fence keeps the reads of the buffer before the check.
void check_that_none_gave_up(const ActiveCall& active) {
  std::atomic_thread_fence(std::memory_order_acquire);
  active.waiter.health.check();
}

}  // namespace

bool Track::exchange_direct(const ActiveCall& active, Strip strip, const Trade* trades,
                            const PeerBuffer* inputs) {
  const bool stream = overflows_cache(strip, trades);
  for (std::size_t at = strip.begin; at < strip.end; at += kBetweenRounds) {
    const Trade& own = trades[me_];
    copy_out(own.to + at, own.from + at, strip.of(own.got, at, kBetweenRounds), stream);
    bool refused = false;
    for_each_peer([&](int rank) {
      const std::size_t bytes = strip.of(trades[rank].got, at, kBetweenRounds);
      const PeerBuffer& input = inputs[rank];
      if (input.mapped()) return copy_out(trades[rank].to + at, input.data + at, bytes, stream);
      refused =
          refused || !read_process(input.process, trades[rank].to + at, input.data + at, bytes);
    });
    meet(active, refused);  // the length is the news
    for (int rank = 0; rank < size_; ++rank) {
      if (rounds_.incoming_bytes(rank)) return false;
    }
  }
  check_that_none_gave_up(active);
  return true;
}

void Track::twoshot_direct(const ActiveCall& active, Strip strip, const Reduction& reduction,
                           const PeerBuffer* inputs, const PeerBuffer* outputs, std::byte* out) {
  const std::byte* sources[kMaxLocalRanks];
  const std::size_t piece = even_piece(strip.bytes(), kSlotBytes);
  for (std::size_t at = strip.begin; at < strip.end; at += piece * size_) {
    if (const std::size_t start = at + me_ * piece; start < strip.end) {
      for (int rank = 0; rank < size_; ++rank) sources[rank] = inputs[rank].data + start;
      std::byte* const posted = outputs ? nullptr : rounds_.outgoing(piece);
      reduce(reduction, sources, size_, window(strip.end, start, piece) / itemsize(reduction.dtype),
             out ? out + start : posted, out ? posted : nullptr);
    }
    meet(active, outputs ? 0 : piece);
    if (!out) continue;
    for_each_peer([&](int rank) {
      const std::size_t start = at + rank * piece;
      copy_from_afar(out + start, outputs ? outputs[rank].data + start : rounds_.incoming(rank),
                     window(strip.end, start, piece));
    });
  }
  if (outputs) meet(active, 0);
  check_that_none_gave_up(active);
}

void Track::reduce_scatter_direct(const ActiveCall& active, Strip strip, const Reduction& reduction,
                                  const PeerBuffer* inputs, std::byte* out, Parts parts) {
  const std::byte* sources[kMaxLocalRanks];
  for (std::size_t at = strip.begin; at < strip.end; at += kBetweenRounds) {
    if (const std::size_t mine = strip.of(parts.bytes(me_), at, kBetweenRounds)) {
      for (int rank = 0; rank < size_; ++rank) {
        sources[rank] = inputs[rank].data + parts.start(me_) + at;
      }
      reduce(reduction, sources, size_, mine / itemsize(reduction.dtype),
             reduced_at(reduction, out, at));
    }
    meet(active, 0);
  }
  check_that_none_gave_up(active);
}

}  // namespace pgcore
