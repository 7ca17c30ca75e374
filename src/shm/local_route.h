// Collectives among the ranks of one host, in chunks of one slot. Ranks here are indexes on the
// host.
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
        piece_(round_down(kSlotBytes / size_, kLine)) {}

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
  const std::size_t piece_;  // one rank's share of a slot
};

}  // namespace pgcore
