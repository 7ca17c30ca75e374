// How flat host memory moves among the ranks of a group.
//
// The first step of every method is the same, and compares the ranks' digests. Nothing is written
// to `out` before that, and ranks that make different calls all throw Disagreement there.
#pragma once

#include "base/util.h"
#include "reduce/reduce.h"
#include "shm/rounds.h"

namespace pgcore {

struct Disagreement {};

// Rank r's part is bytes offsets[r] to offsets[r + 1].
struct Parts {
  const std::size_t* offsets;

  std::size_t start(int rank) const { return offsets[rank]; }
  std::size_t bytes(int rank) const { return offsets[rank + 1] - offsets[rank]; }
  std::size_t longest(int size) const {
    std::size_t most = 0;
    for (int rank = 0; rank < size; ++rank) most = std::max(most, bytes(rank));
    return most;
  }
};

// Who sends how many bytes to whom. A route asks only about what its own rank sends or receives.
struct Traffic {
  FunctionRef<std::size_t(int from, int to)> bytes;
  std::size_t longest;  // between any two ranks, and so the same on all
};

class Route {
 public:
  virtual ~Route() = default;

  // One step in which each rank shows the others up to capacity() bytes, written at outgoing(). The
  // capacity is the same on all ranks, and holds a shape. What comes in lasts until the next step.
  virtual std::size_t capacity() const = 0;
  virtual std::byte* outgoing(std::size_t bytes) = 0;
  virtual void meet(ActiveCall& active, std::size_t bytes) = 0;
  virtual const std::byte* incoming(int rank) const = 0;

  // If all ranks share memory: their rounds, whose cells can be filled before a meet(), and
  // swapped after it.
  virtual Rounds* cells() { return nullptr; }

  // In these two, a rank that wants no result passes a null `out`.
  virtual void allgatherv(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts) = 0;
  virtual void allreduce(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                         std::byte* out, std::size_t bytes) = 0;

  virtual void reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                              std::byte* out, Parts parts) = 0;
  // The parts of `in` and `out` lie end to end, by rank.
  virtual void alltoallv(ActiveCall& active, const std::byte* in, std::byte* out,
                         Traffic traffic) = 0;

  // The algorithm that an all-reduce of that size takes when none is forced.
  virtual Algorithm choose(DType dtype, std::size_t bytes) const = 0;
};

}  // namespace pgcore
