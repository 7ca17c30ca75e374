// The two ends of the ring that carries records from one rank to another.
//
// A record starts on a cache line, with a word that holds its length, so that a short message and
// its arrival are one line. The writer zeroes the next record's word before it publishes this one,
// and the reader polls that word.
//
// The writer of a ring has to take each line back from the reader's cache, which takes as long as
// reading it does. So a longer record goes on a tray, if the writer holds one, and the ring carries
// only its word. The reader keeps the tray, and writes its own next record on lines that it has.
#pragma once

#include "base/error.h"
#include "sync/segment.h"

namespace pgcore {

namespace ring {

inline constexpr std::size_t kWord = sizeof(std::uint64_t);
// Short enough that the reader copies one record while the writer copies the next.
inline constexpr std::size_t kLongest = kTrayBytes;
inline constexpr std::size_t kOverrun = kRingSlack / 2;
// A tray costs the reader one more wait for a line, which shorter records cannot win back.
inline constexpr std::size_t kShortestOnTray = 1 << 10;
// Above a record's length, its word has 0, or the number of its tray + 1. Those of the ring itself
// come first, and then those of the ring that goes the other way.
inline constexpr int kTrayShift = 32;

inline std::byte* record(Ring& ring, std::uint64_t position) {
  return ring.records + position % kRingBytes;
}

inline std::atomic<std::uint64_t>& word(Ring& ring, std::uint64_t position) {
  return *reinterpret_cast<std::atomic<std::uint64_t>*>(record(ring, position));
}

inline std::size_t to_end(std::uint64_t position) { return kRingBytes - position % kRingBytes; }

// After a record that runs past the end, the next starts at the beginning.
inline std::uint64_t after(std::uint64_t position, std::size_t bytes) {
  return position + std::min(round_up(kWord + bytes, kLine), to_end(position));
}

}  // namespace ring

class RingWriter {
 public:
  void attach(Ring& ring) {
    ring_ = &ring;
    for (int number = 0; number < kTrays; ++number) keep_tray(ring.trays[number], number);
  }

  // The longest record that fits now. Looks at the reader's progress only if `wanted` does not fit.
  std::size_t room(std::size_t wanted) {
    const bool tray = wanted >= ring::kShortestOnTray && held_ > 0;
    if (known_room() < (tray ? 1 : std::min(wanted, ring::kLongest))) {
      consumed_ = ring_->consumed.load(std::memory_order_acquire);
    }
    on_tray_ = tray && known_room() > 0;
    return on_tray_ ? kTrayBytes : known_room();
  }

  // These two follow room().
  std::byte* record() const {
    return on_tray_ ? trays_[oldest_].data : ring::record(*ring_, position_) + ring::kWord;
  }
  void publish(std::size_t bytes) {
    const std::uint64_t next = ring::after(position_, on_tray_ ? 0 : bytes);
    std::uint64_t word = bytes;
    if (on_tray_) {
      word |= std::uint64_t(trays_[oldest_].number + 1) << ring::kTrayShift;
      oldest_ = (oldest_ + 1) % kMostTrays;
      --held_;
    }
    if (next != zeroed_) ring::word(*ring_, next).store(0, std::memory_order_relaxed);
    ring::word(*ring_, position_).store(word, std::memory_order_release);
    position_ = next;
    zeroed_ = 0;
  }

  // Does now what a next record like the last, of that length, would have to wait for: takes its
  // lines from the reader's cache, and zeroes the word after it.
  void expect(std::size_t bytes) {
    if (on_tray_) bytes = 1;
    if (known_room() < bytes) consumed_ = ring_->consumed.load(std::memory_order_acquire);
    if (known_room() < bytes) return;
    const std::uint64_t next = ring::after(position_, bytes);
    for (std::uint64_t at = position_ + kLine; at < next; at += kLine) {
      prefetch_to_write(ring::record(*ring_, at));
    }
    ring::word(*ring_, zeroed_ = next).store(0, std::memory_order_relaxed);
  }

 private:
  friend class RingReader;
  static constexpr int kMostTrays = 2 * kTrays;

  // They are used in turn, which suits the prefetcher: see reduce/copies.h.
  void keep_tray(std::byte* data, int number) {
    trays_[(oldest_ + held_++) % kMostTrays] = {data, number};
  }

  std::size_t known_room() const {
    const std::uint64_t used = position_ - consumed_ + kLine;  // the next word needs a line too
    if (used >= kRingBytes) return 0;
    const std::size_t free = kRingBytes - used, to_end = ring::to_end(position_);
    return std::min(free < to_end ? free : to_end + ring::kOverrun, ring::kLongest) - ring::kWord;
  }

  Ring* ring_ = nullptr;
  std::uint64_t position_ = 0, consumed_ = 0;
  std::uint64_t zeroed_ = 0;  // a later position whose word is zero, or 0
  bool on_tray_ = false;
  int oldest_ = 0, held_ = 0;
  struct {
    std::byte* data;
    int number;
  } trays_[kMostTrays];
};

class RingReader {
 public:
  struct Record {
    std::byte* data;
    std::size_t bytes;  // 0 if there is none
    int tray;           // or -1
  };

  void attach(Ring& ring) { ring_ = &ring; }

  // Any thread may ask; the answer is only a hint without the reader's lock. The position may be
  // stale then, and its word be under a later record, which is a race that does no harm.
  __attribute__((no_sanitize("thread"))) bool has_record() const {
    return ring::word(*ring_, position_).load(std::memory_order_acquire) != 0;
  }

  // In these two, `back` writes to the rank that writes this ring.
  Record next(const RingWriter& back) const {
    const std::uint64_t word = ring::word(*ring_, position_).load(std::memory_order_acquire);
    if (word <= ring::to_end(position_) + ring::kOverrun) {
      return {ring::record(*ring_, position_) + ring::kWord, word, -1};
    }
    const std::uint32_t bytes = word, tray = (word >> ring::kTrayShift) - 1;
    if (bytes == 0 || bytes > kTrayBytes || tray >= back.kMostTrays ||
        back.held_ == back.kMostTrays) {
      fail(ErrorKind::Backend, "a peer wrote a damaged message");
    }
    return {(tray < kTrays ? ring_ : back.ring_)->trays[tray % kTrays], bytes, int(tray)};
  }
  void consume(const Record& record, RingWriter& back) {
    if (record.tray >= 0) back.keep_tray(record.data, (record.tray + kTrays) % back.kMostTrays);
    const std::uint64_t next = ring::after(position_, record.tray >= 0 ? 0 : record.bytes);
    position_.store(next, std::memory_order_relaxed);
    ring_->consumed.store(next, std::memory_order_release);
  }

 private:
  Ring* ring_ = nullptr;
  std::atomic<std::uint64_t> position_{0};
};

}  // namespace pgcore
