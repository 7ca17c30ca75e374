// The layout of the memory that the ranks of one host share. It starts as zeros, and only the
// pages that are touched take room.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/threads.h"
#include "base/topology.h"
#include "base/util.h"
#include "sync/journal_layout.h"
#include "sync/ledger.h"
#include "sync/shared_memory.h"

namespace pgcore {

// A rank's two slots, and what it reads of its peers', stay in a 1 MiB second-level cache.
inline constexpr std::size_t kSlotBytes = 256 << 10;
inline constexpr std::size_t kRingBytes = 256 << 10;
// A message's first record may run this far past the end of its ring.
inline constexpr std::size_t kRingSlack = 4096;

struct GroupState {
  enum Phase : std::uint32_t { kSound, kBreaking, kBroken };
  alignas(kApart) std::atomic<std::uint32_t> phase;
  std::atomic<std::uint32_t> round_sleepers;
  std::atomic<std::size_t> prefetcher_memory;  // plus 1: see Rounds

  // Why the group broke. Written once, by the rank that set kBreaking.
  alignas(kApart) std::uint32_t kind;
  std::uint32_t rank_count;
  double time;  // Unix time
  std::int32_t ranks[1024];
  char text[8192];
};

struct RankState {
  // Written at each call, and on one host read only by peers that have waited for a while.
  alignas(kApart) std::atomic<std::uint64_t> call;  // its number * 2, + 1 for a kernel call
  std::atomic<std::uint32_t> least_wait;            // across hosts: see LastComer

  alignas(kApart) std::atomic<std::uint32_t> futex;  // what this rank's threads sleep on
  std::atomic<std::uint32_t> sleepers, round_sleepers;
  std::atomic<std::uint32_t> presence;
  std::atomic<std::uint64_t> process;
  char exit_error[232];  // written before `presence`
};

// One rank's part of a round. Flag, digest and a small payload share a cache line.
struct Slot {
  static constexpr std::size_t kInline = kLine - 16;

  alignas(kApart) std::atomic<std::uint32_t> round;
  std::uint32_t bytes;
  std::uint64_t digest;
  std::byte small[kInline];
  std::atomic<std::uint32_t>
      waited_in;  // the last round in which the rank was not the last to come
  alignas(kApart) std::byte bulk[kSlotBytes];
};

// A rank's cells hold one slot's worth among them.
constexpr std::size_t cell_bytes(std::size_t local_size) {
  return round_down(kSlotBytes / local_size, kApart);
}
// The padding also keeps the cells that are read together in different cache sets.
constexpr std::size_t cell_stride(std::size_t local_size) {
  return cell_bytes(local_size) + kApart;
}

// The first track has that many tables of cells, which medium calls take in turn.
inline constexpr int kBanks = 8;

// What a rank writes after it has raised its flag for a round, while its peers already read.
struct Feed {
  alignas(kApart) std::atomic<std::size_t> written;
  alignas(kApart) std::byte data[kSlotBytes];
};

inline constexpr int kTrays = 4;
inline constexpr std::size_t kTrayBytes = 32 << 10;

struct Ring {
  alignas(kApart) std::atomic<std::uint64_t> consumed;
  alignas(kApart) std::byte records[kRingBytes + kRingSlack - kApart];
  alignas(kApart) std::byte trays[kTrays][kTrayBytes];  // see messages/ring.h
};

class Segment {
 public:
  // Grows with both arguments, so a segment also serves fewer ranks than it was made for.
  static std::size_t bytes(int local_size, int size) { return Layout(local_size, size).end; }

  Segment(std::shared_ptr<SharedMemory> mapping, const Topology& topology)
      : Segment(mapping->data(), topology.local_size(), topology.size) {
    mapping_ = std::move(mapping);
  }
  // For a reader that has mapped it in its own way.
  Segment(std::byte* base, int local_size, int size)
      : base_(base), local_size_(local_size), layout_(local_size, size) {}

  SharedMemory& mapping() const { return *mapping_; }

  SegmentHeader& header() const { return *at<SegmentHeader>(0); }
  GroupState& group() const { return *at<GroupState>(sizeof(SegmentHeader)); }
  MemberEntry& member(int rank) const { return at<MemberEntry>(layout_.members)[rank]; }
  Ledger ledger() const { return {base_ + layout_.ledger, layout_.slots - layout_.ledger}; }

  // Ranks are given by their index on the host.
  RankState& rank(int index) const { return at<RankState>(Layout::kRanks)[index]; }
  JournalPages& journal(int index) const { return at<JournalPages>(layout_.journals)[index]; }
  // Each track has slots and cells of its own: see Tracks.
  Slot* slots(int parity, int track) const {
    return at<Slot>(layout_.slots + track * layout_.track) + parity * local_size_;
  }
  // A table of local_size^2 cells, each of cell_bytes(): see Rounds.
  std::byte* cells(int track, int bank) const {
    if (bank > 0) return base_ + layout_.banks + (bank - 1) * layout_.table;
    return base_ + layout_.cells + track * layout_.track;
  }
  Feed* feeds(int parity) const { return at<Feed>(layout_.feeds) + parity * local_size_; }
  Ring& ring(int from, int to) const { return at<Ring>(layout_.rings)[to * local_size_ + from]; }

 private:
  struct Layout {
    static constexpr std::size_t kRanks = sizeof(SegmentHeader) + sizeof(GroupState);

    Layout(std::size_t local_size, std::size_t size) {
      const std::size_t page = 4096;
      journals = kRanks + local_size * sizeof(RankState);
      members = journals + local_size * sizeof(JournalPages);
      ledger = round_up(members + size * sizeof(MemberEntry), page);
      slots = ledger + local_size * Ledger::kBytesPerRank;
      cells = round_up(slots + 2 * local_size * sizeof(Slot), page);
      table = round_up(local_size * (kSlotBytes + local_size * kApart), page);
      track = cells + table - slots;
      banks = slots + kMaxThreads * track;
      feeds = banks + (kBanks - 1) * table;
      rings = round_up(feeds + 2 * local_size * sizeof(Feed), page);
      end = rings + local_size * local_size * sizeof(Ring);
    }
    std::size_t journals, members, ledger;
    std::size_t slots, cells, banks, feeds, rings, end;
    std::size_t table;  // of cells
    std::size_t track;  // from one track's slots to the next's
  };

  template <class T>
  T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  std::shared_ptr<SharedMemory> mapping_;
  std::byte* base_;
  int local_size_;
  Layout layout_;
};

}  // namespace pgcore
