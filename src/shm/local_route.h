// Collectives among the ranks of one host. A small one runs on the first track at once; a large one
// gets a scheme. Ranks here are indexes on the host.
#pragma once

#include "shm/selector.h"

namespace pgcore {

class LocalRoute final : public Route {
 public:
  LocalRoute(Rounds& rounds, const SharedBuffers& shared, std::size_t oneshot_max)
      : rounds_(rounds),
        oneshot_max_(oneshot_max),
        size_(rounds.size()),
        me_(rounds.index()),
        tracks_(rounds),
        selector_(rounds, tracks_.first(), shared),
        trades_(size_) {}

  std::size_t capacity() const override { return kSlotBytes; }
  std::byte* outgoing(std::size_t bytes) override { return rounds_.outgoing(bytes); }
  void meet(ActiveCall& active, std::size_t bytes) override { tracks_.first().meet(active, bytes); }
  const std::byte* incoming(int rank) const override { return rounds_.incoming(rank); }
  Rounds* cells() override { return &rounds_; }

  void allgatherv(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts) override;
  void alltoallv(ActiveCall& active, const std::byte* in, std::byte* out, Traffic traffic) override;
  void allreduce(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                 std::byte* out, std::size_t bytes) override;
  void reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                      std::byte* out, Parts parts) override;

  Algorithm choose(DType, std::size_t bytes) const override {
    return bytes <= oneshot_max_ && size_ > 1 ? Algorithm::OneShot : Algorithm::TwoShot;
  }

 private:
  [[gnu::noinline]] void longer_allreduce(ActiveCall& active, const Reduction& reduction,
                                          const std::byte* in, std::byte* out, std::size_t bytes);
  // Chooses a scheme for a job, and runs `body(scheme, active, track, strip)` on each of its
  // tracks.
  template <class F>
  void run(ActiveCall& active, const Job& job, const F& body);
  // Runs a job of `trades_`. `parts` serve Passage::Slots.
  void move_trades(ActiveCall& active, const Job& job, std::byte* out = nullptr, Parts parts = {});

  Rounds& rounds_;
  const std::size_t oneshot_max_;
  const int size_, me_;
  Tracks tracks_;
  Selector selector_;
  std::vector<Trade> trades_;
};

}  // namespace pgcore
