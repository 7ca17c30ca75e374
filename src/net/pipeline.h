// How a large collective crosses between hosts, once the ranks have met: in chunks, of which two
// are under way at once. While the processor works on one, the network has the other.
#pragma once

#include "net/transfers.h"

namespace pgcore {

// The transfers and the memory of one chunk.
class Lane {
 public:
  Lane(Link& link, std::size_t bytes, const Topology& topology);

  Transfers first, second;
  // For the call's own use.
  std::vector<const std::byte*> sources;
  std::byte* result = nullptr;

  // Memory that lasts until the chunk is finished.
  std::byte* take(std::size_t bytes);
  // Gives back that memory, and all that was taken after it. The next take finds it in the cache.
  void give_back(const std::byte* data) { used_ = data - memory_; }
  // `data` if the transport may send from there, and otherwise a copy.
  const std::byte* sendable(const std::byte* data, std::size_t bytes);
  // Receives what belongs at `place`, or nowhere if that is null, and says where it lands. It is in
  // place once that stage has ended; if `place` is `in_use`, not before.
  const std::byte* receive(Transfers& stage, int rank, std::byte* place, std::size_t bytes,
                           bool in_use = false);
  // Copies to the call's result: past the caches, if they would not hold it.
  void copy_out(std::byte* to, const std::byte* from, std::size_t bytes) const;

 private:
  friend class Pipeline;

  struct Copy {
    const Transfers* stage;
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
  };

  static bool lies_in(const std::byte* data, const std::byte* start, std::size_t bytes) {
    return std::uintptr_t(data) - std::uintptr_t(start) < bytes;
  }
  bool holds(const std::byte* data) const { return lies_in(data, memory_, bytes_); }
  bool may_send(const std::byte* data, std::size_t bytes) const;
  void begin(const Call& call, bool ends_call);
  void end(Transfers& stage, const ActiveCall& active);

  const bool aborts_;
  const std::size_t uncached_from_;
  std::byte* const memory_;
  const std::size_t bytes_;
  std::size_t used_ = 0;
  const Call* call_ = nullptr;
  bool ends_call_ = false;  // no chunk waits for this one's end
  std::vector<Copy> copies_;
};

class Pipeline {
 public:
  using Step = FunctionRef<void(Lane& lane, std::size_t chunk)>;

  // `message_cost` is that of Costs.
  Pipeline(Link& link, const Topology& topology, std::size_t message_cost);

  // The most bytes for one transfer, if a chunk has that many each way. A multiple of 1 KiB. A lane
  // holds five times as many.
  std::size_t piece(std::size_t transfers) const;
  // Whether that many transfers of that length are too short to be worth a pipeline: they can be
  // one chunk, whatever piece() says.
  bool are_short(std::size_t transfers, std::size_t bytes) const;
  // How many transfers of that length fill a chunk.
  std::size_t transfers(std::size_t piece) const;

  // Each chunk goes through `start`, the end of its first stage, and `finish`. All ranks take these
  // steps in one order, so they may hold rounds.
  void run(const ActiveCall& active, std::size_t chunks, Step start, Step finish);
  // The same, with `middle` and the end of its second stage before `finish`.
  void run(const ActiveCall& active, std::size_t chunks, Step start, Step middle, Step finish);

  // No chunk can follow.
  void give_up();

 private:
  void overlap(const ActiveCall& active, std::size_t chunks, Step open, Step close);
  void fail_midway(const ActiveCall& active);

  Link& link_;
  const std::size_t longest_chunk_, chunk_;  // in bytes each way
  std::vector<Lane> lanes_;
};

}  // namespace pgcore
