// What an asynchronous call leaves with its caller, who keeps it and its buffers alive until it is
// done.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/error.h"
#include "call/call.h"
#include "call/completions.h"
#include "call/unreported.h"

namespace pgcore {

struct Operation {
  virtual ~Operation() = default;

  bool done() const { return done_.load(std::memory_order_acquire); }
  // The owner may free the operation as soon as it sees this.
  void complete() { completion.to ? completion.to->end(*this) : mark_done(); }
  // For a wait on one that is done.
  void throw_error() const {
    if (unreported) unreported->mark_reported();
    if (error) throw *error;
  }

  std::optional<Error> error;
  std::unique_ptr<Unreported::Entry> unreported;
  Completions::Entry completion;

 private:
  friend class Completions;
  void mark_done() { done_.store(true, std::memory_order_release); }

  std::atomic<bool> done_{false};
};

// What follows a collective that has succeeded, before the group's next. It may make blocking calls
// on the group, and never throws.
struct Sequel {
  void (*run)(void* argument) = nullptr;
  void* argument = nullptr;
};

struct QueuedCall : Operation {
  Call call;
  Sequel sequel;
  std::uint64_t ticket = 0;
  // Otherwise closing the group fails the call, as it fails another thread's blocking call.
  bool finished_by_close = true;
};

// Callers' tags are not negative. The other negative tags serve set-up, Mailbox::tell, and from
// kFirstPartTag down, the tensors of objects.
inline constexpr std::int64_t kAnyTag = -1;
inline constexpr std::int64_t kFirstPartTag = -(std::int64_t{1} << 62);
inline constexpr std::int64_t kNoteTag = kFirstPartTag + 1;
inline constexpr std::int64_t kAnySource = -1;

// A send or a receive.
struct Message : Operation {
  // A receive ends with the sender and the tag that it matched.
  std::int64_t peer = kAnySource;
  std::int64_t tag = kAnyTag;
  // What is sent, or where to receive. A receive with none ends with one that describes `heap`, as
  // for Call::result.
  View buffer;
  bool object = false;  // a receive of a pickled object
  // Of all the receives that this is one of, if they are read together.
  std::size_t batch_bytes = 0;
  void* stream = nullptr;
  double timeout = -1;  // as in Call
  bool idles = false;   // see Waiter
  Interrupt interrupt = nullptr;
  Keeper keeper;  // of a send

  // For device memory: see cuda/post.h and cuda/courier.h.
  bool parcel = false;        // `heap` says where on the sender's GPU the data waits
  bool keeps_parcel = false;  // a receive with no buffer may end with one
  bool undelivered = false;   // all has come, and the buffer is still to be written
  std::atomic<bool> with_courier{false};
  std::shared_ptr<void> posted_at;  // an event on `stream`
  void* waiting_stream = nullptr;
  double gpu_timeout = 0;

  // Ends a receive that has no buffer.
  void keep_heap() {
    buffer.shape_like(arrived);
    buffer.make_contiguous();
    buffer.data = heap.data();
  }

  // The rest is the mailbox's.
  Buffer heap;
  View arrived;               // what the sender passed
  std::byte* flat = nullptr;  // `heap`, or the buffer itself
  std::size_t bytes = 0, moved = 0;
  bool started = false;  // part of it is sent, or it has matched
  bool asynchronous = false;
  bool lent = false;  // the wire reads `buffer` where it lies
  double stalled_since = 0;
  double longest_stall = 0;  // seconds, once it is under way
  // Among those that have not matched: see messages/matching.h.
  struct Place {
    Message *earlier = nullptr, *later = nullptr;
    std::uint64_t order = 0;
    bool listed() const { return order != 0; }
  } place;
};

}  // namespace pgcore
