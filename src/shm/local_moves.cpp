// The collectives of LocalRoute that only move data.
#include "shm/local_route.h"

namespace pgcore {

void LocalRoute::allgatherv(Turn& turn, const std::byte* in, std::byte* out, Parts parts) {
  const std::size_t longest = parts.longest(size_);
  std::size_t done = 0;
  do {
    const std::size_t mine = size_ > 1 ? window(parts.bytes(me_), done, kSlotBytes) : 0;
    copy_bytes(outbox(mine), in + done, mine);
    meet(turn, mine);
    // Each rank starts with its own part, so that no slot is read by all at once.
    for (int step = 0, rank = me_; out && step < size_;
         ++step, rank = rank + 1 < size_ ? rank + 1 : 0) {
      copy_bytes(out + parts.start(rank) + done, rank == me_ ? in + done : inbox(rank),
                 window(parts.bytes(rank), done, kSlotBytes));
    }
    done += kSlotBytes;
  } while (done < longest);
}

void LocalRoute::alltoallv(Turn& turn, const std::byte* in, std::byte* out, Traffic traffic) {
  const std::size_t piece = std::min(traffic.longest, piece_);
  std::size_t done = 0;
  do {
    std::byte* const slot = outbox(piece * size_);
    const std::byte *from = in, *own = nullptr;
    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t bytes = traffic.bytes(me_, rank);
      if (rank == me_) {
        own = from;
      } else {
        copy_bytes(slot + rank * piece, from + done, window(bytes, done, piece));
      }
      from += bytes;
    }
    meet(turn, piece * size_);
    std::byte* to = out;
    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t bytes = traffic.bytes(rank, me_);
      copy_bytes(to + done, rank == me_ ? own + done : inbox(rank) + me_ * piece,
                 window(bytes, done, piece));
      to += bytes;
    }
    done += piece;
  } while (done < traffic.longest);
}

}  // namespace pgcore
