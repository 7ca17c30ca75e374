// Collectives among the ranks of one host, in chunks that fit a slot or a cell. Ranks here are
// indexes on the host.
#pragma once

#include "core/route.h"
#include "shm/shared_buffers.h"

namespace pgcore {

class LocalRoute final : public Route {
 public:
  LocalRoute(Team& team, const SharedBuffers& shared, std::size_t oneshot_max)
      : team_(team),
        shared_(shared),
        oneshot_max_(oneshot_max),
        size_(team.size()),
        me_(team.index()),
        piece_(cell_bytes(size_)),
        cache_bytes_(fast_cache_bytes(size_)) {}

  std::size_t capacity() const override { return kSlotBytes; }
  std::byte* outbox(std::size_t bytes) override { return team_.outbox(bytes); }
  void meet(Turn& turn, std::size_t bytes) override {
    if (!team_.round(turn, bytes)) throw Disagreement();
    turn.met = true;
  }
  const std::byte* inbox(int rank) const override { return team_.inbox(rank); }

  void allgatherv(Turn& turn, const std::byte* in, std::byte* out, Parts parts) override;
  void alltoallv(Turn& turn, const std::byte* in, std::byte* out, Traffic traffic) override;
  void allreduce(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
                 std::size_t bytes) override;
  void reduce_scatter(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
                      Parts parts) override;

  Algorithm choose(DType, std::size_t bytes) const override {
    return bytes <= oneshot_max_ && size_ > 1 ? Algorithm::OneShot : Algorithm::TwoShot;
  }

 private:
  // A step in which each rank shows all peers the same bytes, at most shown_bytes().
  std::size_t shown_bytes() const { return size_ == 2 ? piece_ : kSlotBytes; }
  void show(Turn& turn, const std::byte* data, std::size_t bytes) {
    if (size_ == 1) bytes = 0;
    const bool by_cell = size_ == 2 && bytes > Slot::kInline;
    copy_bytes(by_cell ? team_.cell(1 - me_) : outbox(bytes), data, bytes);
    meet(turn, by_cell ? 0 : bytes);
  }
  const std::byte* shown(int rank, std::size_t bytes) const {
    return size_ == 2 && bytes > Slot::kInline ? team_.cell(rank) : inbox(rank);
  }

  // A step in which each rank gives each peer up to `piece` bytes. Tiny ones ride with the flag.
  bool rides_inline(std::size_t piece) const { return piece * size_ <= Slot::kInline; }
  std::byte* to_peer(int rank, std::size_t piece) {
    return rides_inline(piece) ? outbox(0) + rank * piece : team_.cell(rank);
  }
  const std::byte* from_peer(int rank, std::size_t piece) const {
    return rides_inline(piece) ? inbox(rank) + me_ * piece : team_.cell(rank);
  }

  void oneshot(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
               std::size_t bytes);
  // False if a peer offered a shared buffer in the first round; nothing is written then.
  bool twoshot(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
               std::size_t bytes);
  // False unless all ranks offer the same places; nothing is written then.
  bool twoshot_shared(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
                      std::size_t bytes, const SharedBuffers::Found& source);

  Team& team_;
  const SharedBuffers& shared_;
  const std::size_t oneshot_max_;
  const int size_, me_;
  const std::size_t piece_;  // the most that goes to one peer in a round
  const std::size_t cache_bytes_;
};

}  // namespace pgcore
