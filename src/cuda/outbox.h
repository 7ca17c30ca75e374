// A sender's record of the room in its outboxes for one peer. It touches no device.
#pragma once

#include <map>
#include <numeric>
#include <vector>

#include "cuda/spans.h"

namespace pgcore::cuda {

struct DeviceBytes {
  char* base = nullptr;
  std::size_t bytes = 0;
};

// Where a message's data waits.
struct Parcel {
  u32 outbox;  // its number
  u32 slot, number;
  u64 outbox_bytes, offset;
};

// New parcels go to the newest outbox. The first starts with the ring.
class Outboxes {
 public:
  static constexpr std::size_t kLeast = 32 << 20, kMost = 512 << 20;

  Outboxes() : free_slots_(kParcels) { std::iota(free_slots_.rbegin(), free_slots_.rend(), 0); }

  u32 count() const { return count_; }
  char* newest() const { return base_; }
  bool could_hold(std::size_t bytes) const { return count_ && bytes <= end_ - start(); }

  // The size of the next outbox if one is due, or 0. It should hold a few messages of that size.
  std::size_t wanted(std::size_t bytes) const {
    std::size_t room = kLeast;
    while (room < 4 * bytes && room < kMost) room *= 2;
    if (refused_ || bytes > kMost || (count_ && room <= end_ - start())) return 0;
    return room + (count_ ? 0 : kGraphRingBytes);
  }
  // Null means that there was no memory for it, and then none is asked for again.
  void add(const DeviceBytes& outbox) {
    if ((refused_ = !outbox.base)) return;
    ++count_;
    base_ = outbox.base;
    limit_ = end_ = outbox.bytes;
    next_ = start();
  }

  // False if the stretch that is being filled, or the slots, have run out.
  bool take(std::size_t bytes, Parcel& parcel) {
    bytes = round_up(bytes, kAlignment);
    if (free_slots_.empty() || bytes > limit_ - next_) return false;
    parcel = {count_ - 1, free_slots_.back(), ++sent_, end_, next_};
    free_slots_.pop_back();
    waiting_.push_back({parcel, bytes});
    next_ += bytes;
    return true;
  }

  // Forgets the parcels that Carrier::read_taken shows, and goes on in the longest free stretch.
  void reclaim(const u32* taken) {
    std::map<std::size_t, std::size_t> used{{end_, end_}};
    std::vector<Waiting> left;
    for (const Waiting& entry : waiting_) {
      const Parcel& parcel = entry.parcel;
      if (taken[parcel.slot] == parcel.number) {
        free_slots_.push_back(parcel.slot);
        continue;
      }
      left.push_back(entry);
      if (parcel.outbox == count_ - 1) used[parcel.offset] = parcel.offset + entry.bytes;
    }
    waiting_ = std::move(left);
    std::size_t from = next_ = limit_ = start();
    for (const auto& [first, last] : used) {
      if (first - from > limit_ - next_) next_ = from, limit_ = first;
      from = last;
    }
  }

 private:
  static constexpr std::size_t kAlignment = 512;
  struct Waiting {
    Parcel parcel;
    std::size_t bytes;
  };

  std::size_t start() const { return count_ == 1 ? kGraphRingBytes : 0; }

  u32 count_ = 0, sent_ = 0;
  bool refused_ = false;
  char* base_ = nullptr;
  std::size_t end_ = 0, next_ = 0, limit_ = 0;
  std::vector<u32> free_slots_;
  std::vector<Waiting> waiting_;
};

}  // namespace pgcore::cuda
