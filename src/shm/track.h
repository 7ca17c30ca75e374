// One thread's share of the collectives on a host, in chunks that fit a slot or a cell. It works
// with the same track of each peer, and with no other track. Ranks here are indexes on the host.
//
// A rank only ever writes its own memory and the segment, so one that is stopped, and resumes after
// its peers gave up, cannot touch their buffers.
#pragma once

#include "reduce/copies.h"
#include "shm/peer_memory.h"
#include "shm/route.h"

namespace pgcore {

// The bytes that a track handles of each rank's part: the same range on all ranks.
struct Strip {
  std::size_t begin, end;

  std::size_t bytes() const { return end - begin; }
  // How much of a part of that length lies in the strip, from `at` on, up to `most`.
  std::size_t of(std::size_t part, std::size_t at, std::size_t most = SIZE_MAX) const {
    return window(std::min(part, end), at, most);
  }
};

// What this rank sends to another, and where it puts what it gets from that one.
struct Trade {
  const std::byte* from;
  std::size_t sent;
  std::byte* to;
  std::size_t got;
};

class Track {
 public:
  explicit Track(Rounds& rounds)
      : rounds_(rounds),
        size_(rounds.size()),
        me_(rounds.index()),
        cache_bytes_(fast_cache_bytes(size_)) {}

  void meet(const ActiveCall& active, std::size_t bytes) {
    if (!rounds_.round(active, bytes)) throw Disagreement();
  }

  // These stage the data in the segment. A rank that wants no result passes a null `out`.
  void allgather(const ActiveCall& active, Strip strip, const std::byte* in, std::byte* out,
                 Parts parts);
  void exchange(const ActiveCall& active, Strip strip, const Trade* trades);
  // The same, where one rank only sends or only receives, and can overlap with the others. It needs
  // the first track. If a rank sends the same to all that get anything, one copy serves them.
  void feed(const ActiveCall& active, std::size_t longest, const Trade* trades, bool same_to_all);
  void oneshot(const ActiveCall& active, Strip strip, const Reduction& reduction,
               const std::byte* in, std::byte* out);
  // The same for 1 to Slot::kInline bytes, where every instruction shows in the time.
  void oneshot_inline(const ActiveCall& active, const Reduction& reduction, const std::byte* in,
                      std::byte* out, std::size_t bytes) {
    const std::byte* sources[kMaxLocalRanks];
    std::memcpy(rounds_.outgoing(0), in, bytes);
    meet(active, bytes);
    if (!out) return;
    for (int rank = 0; rank < size_; ++rank) sources[rank] = rounds_.incoming_inline(rank);
    sources[me_] = in;
    reduce(reduction, sources, size_, bytes >> __builtin_ctz(itemsize(reduction.dtype)), out);
  }
  void twoshot(const ActiveCall& active, Strip strip, const Reduction& reduction,
               const std::byte* in, std::byte* out);
  void twoshot_by_slots(const ActiveCall& active, Strip strip, const Reduction& reduction,
                        const std::byte* in, std::byte* out);
  void reduce_scatter(const ActiveCall& active, Strip strip, const Reduction& reduction,
                      const std::byte* in, std::byte* out, Parts parts);

  // These read the peers' buffers where they lie, in a call that all ranks have agreed on.
  // False on all ranks if the kernel refused any read; the inputs are unchanged then.
  bool exchange_direct(const ActiveCall& active, Strip strip, const Trade* trades,
                       const PeerBuffer* inputs);
  // The buffers must be mapped. Without `outputs`, the results are staged.
  void twoshot_direct(const ActiveCall& active, Strip strip, const Reduction& reduction,
                      const PeerBuffer* inputs, const PeerBuffer* outputs, std::byte* out);
  void reduce_scatter_direct(const ActiveCall& active, Strip strip, const Reduction& reduction,
                             const PeerBuffer* inputs, std::byte* out, Parts parts);

 private:
  // Each rank starts with another peer, so that none is read by all at once.
  template <class F>
  void for_each_peer(F visit) const {
    for (int rank = me_ + 1; rank < size_; ++rank) visit(rank);
    for (int rank = 0; rank < me_; ++rank) visit(rank);
  }

  // In how many places a call should be staged in turn, if it touches that much of each.
  std::size_t places_for(std::size_t bytes) const {
    constexpr std::size_t kLeastToGain = 32 << 10;
    if (bytes < kLeastToGain || bytes >= kSlotBytes) return 1;  // more would crowd the cache
    return std::max<std::size_t>(ceil_div(prefetch_memory_, bytes), 1);
  }
  // Begins a call that puts at most `piece` bytes in a cell.
  void choose_bank(std::size_t piece) {
    const std::size_t places = places_for(2 * (size_ - 1) * piece);
    bank_ =
        agreed_bank_ + 1u < std::min<std::size_t>(places, rounds_.banks()) ? agreed_bank_ + 1 : 0;
  }
  std::byte* cell(int rank) const { return rounds_.cell(rank, bank_); }
  void swap_cells() { rounds_.swap_cells(agreed_bank_ = bank_); }

  // A step in which each rank shows all peers the same bytes. `longest` is at least any rank's,
  // the same on all, and at most shown_bytes().
  std::size_t shown_bytes() const { return size_ == 2 ? piece_ : kSlotBytes; }
  void show(const ActiveCall& active, const std::byte* data, std::size_t bytes,
            std::size_t longest) {
    if (size_ == 1) bytes = 0;
    const bool by_cell = size_ == 2 && bytes > Slot::kInline;
    copy_bytes(by_cell ? cell(1 - me_) : rounds_.outgoing(bytes), data, bytes);
    meet(active, by_cell ? 0 : bytes);
    if (size_ == 2 && longest > Slot::kInline) swap_cells();
  }
  const std::byte* shown(int rank, std::size_t bytes) const {
    return size_ == 2 && bytes > Slot::kInline ? cell(rank) : rounds_.incoming(rank);
  }

  // A step in which each rank gives each peer up to `piece` bytes. Tiny ones ride with the flag.
  bool rides_inline(std::size_t piece) const { return piece * size_ <= Slot::kInline; }
  void trade(const ActiveCall& active, std::size_t piece) {
    meet(active, 0);
    if (!rides_inline(piece)) swap_cells();
  }
  std::byte* to_peer(int rank, std::size_t piece) {
    return rides_inline(piece) ? rounds_.outgoing(0) + rank * piece : cell(rank);
  }
  const std::byte* from_peer(int rank, std::size_t piece) const {
    return rides_inline(piece) ? rounds_.incoming(rank) + me_ * piece : cell(rank);
  }

  // The length of a rank's piece, if `bytes` go in equal chunks of at most `most` for each rank.
  std::size_t even_piece(std::size_t bytes, std::size_t most) const {
    const std::size_t chunks = ceil_div(bytes, most * size_);
    return round_up(ceil_div(bytes, chunks * size_), kLine);
  }

  // Whether the buffers are too large together to stay in the cache.
  bool overflows_cache(Strip strip, const Trade* trades) const;
  // With `stream`, past the caches.
  static void copy_out(std::byte* to, const std::byte* from, std::size_t bytes, bool stream) {
    if (!stream || to == from) return copy_from_afar(to, from, bytes);
    copy_past_caches(to, from, bytes);
  }

  Rounds& rounds_;
  const int size_, me_;
  const std::size_t piece_ = cell_bytes(size_);  // the most that goes to one peer in a round
  const std::size_t cache_bytes_;
  const std::size_t prefetch_memory_ = rounds_.settle_prefetcher_memory(prefetcher_memory());
  int bank_ = 0, agreed_bank_ = 0;
};

// Where the result of a reduce-scatter goes, for the input's byte `at` of a part.
inline std::byte* reduced_at(const Reduction& reduction, std::byte* out, std::size_t at) {
  if (reduction.stage != Stage::ToPartial) return out + at;
  return out + at / itemsize(reduction.dtype) * itemsize(partial_dtype(reduction.dtype));
}

}  // namespace pgcore
