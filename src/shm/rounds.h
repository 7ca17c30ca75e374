// Rounds among the ranks of one host: each writes its slot, and waits until all have.
//
// Slots alternate. A rank can start round n + 2, and so overwrite its slot of round n, only after
// every peer has started round n + 1, and so has finished reading round n.
//
// Data for one peer goes through a cell instead. Each pair of ranks has two, and each rank holds
// one. They swap them after a round for which they filled them, so a rank next writes the cell that
// it has just read. Those lines are already in its cache, so each crosses between cores once for a
// message, where a slot's cross twice. A swap of empty cells would undo that.
#pragma once

#include "sync/active_call.h"

namespace pgcore {

class Rounds {
 public:
  Rounds(const Segment& segment, const Topology& topology, int track = 0)
      : slots_{segment.slots(0, track), segment.slots(1, track)},
        cell_stride_(cell_stride(topology.local_size())),
        segment_(segment),
        wakeups_(segment, topology),
        topology_(topology),
        size_(topology.local_size()),
        index_(topology.index),
        banks_(track == 0 ? kBanks : 1) {
    for (int bank = 0; bank < banks_; ++bank) cells_[bank] = segment.cells(track, bank);
  }
  // Those of another track, which has slots and cells of its own.
  Rounds(const Rounds& first, int track) : Rounds(first.segment_, first.topology_, track) {}

  int size() const { return size_; }
  int index() const { return index_; }
  // The first rank's to ask. Ranks can see different processors, as under an emulator.
  std::size_t settle_prefetcher_memory(std::size_t own) const {
    std::size_t first = 0;
    return segment_.group().prefetcher_memory.compare_exchange_strong(first, own + 1) ? own
                                                                                      : first - 1;
  }

  // Where to write that many bytes for the next round.
  std::byte* outgoing(std::size_t bytes) const {
    return payload(slots_[~round_ & 1][index_], bytes);
  }

  // True if all ranks came with the same digest.
  bool round(const ActiveCall& active, std::size_t bytes) {
    raise_flag(active, bytes);
    return finish(active);
  }
  // Its two halves.
  void raise_flag(const ActiveCall& active, std::size_t bytes) {
    Slot& mine = slots_[++round_ & 1][index_];
    mine.bytes = posted_ = bytes;
    mine.digest = active.digest;
    mine.round.store(round_, std::memory_order_release);
    if (!on_helper_) active.waiter.health.journal().flush();
  }
  bool finish(const ActiveCall& active) const {
    const Slot* const slots = slots_[round_ & 1];
    if (!active.waiter.spin([&] { return complete(); })) wait(active);
    wake_sleepers();
    std::uint64_t difference = 0;
    for (int i = 0; i < size_; ++i) {
      if (i != index_) difference |= slots[i].digest ^ active.digest;
    }
    return difference == 0;
  }

  // What a rank wrote for the last round. It stays until this rank's next round.
  std::size_t incoming_bytes(int index) const {
    if (index == index_) return posted_;
    return std::min<std::size_t>(slots_[round_ & 1][index].bytes, kSlotBytes);
  }
  const std::byte* incoming(int index) const {
    return payload(slots_[round_ & 1][index], incoming_bytes(index));
  }
  // The same, if it is known to be at most Slot::kInline bytes.
  const std::byte* incoming_inline(int index) const { return slots_[round_ & 1][index].small; }

  // Holds what that rank wrote before the last swap, and takes what it gets at the next.
  std::byte* cell(int index, int bank = 0) const {
    const int number = swapped_[bank] ? index * size_ + index_ : index_ * size_ + index;
    return cells_[bank] + number * cell_stride_;
  }
  // All ranks call it, straight after a round on which they agreed.
  void swap_cells(int bank = 0) { swapped_[bank] = !swapped_[bank]; }
  int banks() const { return banks_; }

  // Room for kSlotBytes beside a round that posts at most Slot::kInline, and what a rank put there.
  std::byte* outgoing_bulk() const { return slots_[~round_ & 1][index_].bulk; }
  const std::byte* incoming_bulk(int index) const { return slots_[round_ & 1][index].bulk; }

  // A rank's feed for the next round that has any, on the first track. They alternate as slots do,
  // but only at turn_feeds(), so a sender knows where it will write next.
  Feed& feed(int index) const { return segment_.feeds(feeds_ & 1)[index]; }
  // All ranks call it, when they have read the feeds of a round on which they agreed.
  void turn_feeds() { ++feeds_; }
  std::uint64_t feeds_turned() const { return feeds_; }
  // Waits until that rank has written more than `read`, and says how much.
  std::size_t await_feed(const ActiveCall& active, int index, std::size_t read) const;

  void wake_sleepers() const { wakeups_.wake_round(); }

  // A helper thread leaves the deadline, the peers and signals to the caller's: see Tracks.
  void set_on_helper(bool on_helper) { on_helper_ = on_helper; }
  // For another thread: the last round that this rank has started, and the ranks that have not.
  std::uint32_t started() const { return started(index_); }
  std::vector<int> behind() const;

 private:
  static std::byte* payload(Slot& slot, std::size_t bytes) {
    return bytes <= Slot::kInline ? slot.small : slot.bulk;
  }

  bool arrived(int index) const {
    return slots_[round_ & 1][index].round.load(std::memory_order_acquire) == round_;
  }

  // Reads every peer's flag, with no early exit, so that the cache misses overlap. A rank never
  // reads its own line back: a peer's read may have taken it away.
  bool complete() const {
    const Slot* const slots = slots_[round_ & 1];
    const std::uint32_t round = round_;
    std::uint32_t difference = 0;
    for (int i = 0, n = size_; i < n; ++i) {
      if (i != index_) difference |= slots[i].round.load(std::memory_order_acquire) ^ round;
    }
    return difference == 0;
  }

  void wait(const ActiveCall& active) const;
  void wait_on_helper(const Health& health) const;
  std::uint32_t started(int index) const;
  void inspect(const ActiveCall& active) const;
  std::vector<int> missing() const;

  Slot* const slots_[2];
  const std::size_t cell_stride_;
  const Segment& segment_;
  const Wakeups wakeups_;
  const Topology& topology_;
  const int size_, index_, banks_;
  bool on_helper_ = false;
  std::uint32_t posted_ = 0;
  std::uint32_t round_ = 0;  // compared only for equality, so it may wrap
  std::uint64_t feeds_ = 0;
  bool swapped_[kBanks] = {};
  std::byte* cells_[kBanks];
};

}  // namespace pgcore
