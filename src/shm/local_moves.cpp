// The collectives of LocalRoute that only move data.
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "shm/local_route.h"

namespace pgcore {

namespace {

// A result this large leaves the core's caches anyway. Writing past them then saves reading each
// line before it is overwritten.
constexpr std::size_t kStreamFrom = 8 << 20;

void copy_out(std::byte* to, const std::byte* from, std::size_t bytes,
              [[maybe_unused]] bool stream) {
#if defined(__x86_64__)
  if (stream && to != from && bytes >= kApart) {
    std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    std::memcpy(to, from, at);
    for (const std::size_t end = at + round_down(bytes - at, kLine); at < end; at += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), load_bytes<__m128i>(from + at));
    }
    _mm_sfence();
    return copy_bytes(to + at, from + at, bytes - at);
  }
#endif
  copy_bytes(to, from, bytes);
}

}  // namespace

void LocalRoute::allgatherv(Turn& turn, const std::byte* in, std::byte* out, Parts parts) {
  const std::size_t longest = parts.longest(size_), chunk = shown_bytes();
  const bool stream = parts.start(size_) >= kStreamFrom;
  std::size_t done = 0;
  do {
    show(turn, in + done, window(parts.bytes(me_), done, chunk));
    // Each rank starts with its own part, so that no slot is read by all at once.
    for (int step = 0, rank = me_; out && step < size_;
         ++step, rank = rank + 1 < size_ ? rank + 1 : 0) {
      const std::size_t bytes = window(parts.bytes(rank), done, chunk);
      copy_out(out + parts.start(rank) + done, rank == me_ ? in + done : shown(rank, bytes), bytes,
               stream);
    }
    done += chunk;
  } while (done < longest);
}

void LocalRoute::alltoallv(Turn& turn, const std::byte* in, std::byte* out, Traffic traffic) {
  const std::size_t piece = std::min(traffic.longest, piece_);
  std::size_t received = 0;
  for (int rank = 0; rank < size_; ++rank) received += traffic.bytes(rank, me_);
  const bool stream = received >= kStreamFrom && in != out;
  std::size_t done = 0;
  do {
    const std::byte *from = in, *own = nullptr;
    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t bytes = traffic.bytes(me_, rank);
      if (rank == me_) {
        own = from;
      } else {
        copy_bytes(to_peer(rank, piece), from + done, window(bytes, done, piece));
      }
      from += bytes;
    }
    meet(turn, 0);
    std::byte* to = out;
    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t bytes = traffic.bytes(rank, me_);
      copy_out(to + done, rank == me_ ? own + done : from_peer(rank, piece),
               window(bytes, done, piece), stream);
      to += bytes;
    }
    done += piece;
  } while (done < traffic.longest);
}

}  // namespace pgcore
