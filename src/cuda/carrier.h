// How the data of messages gets from GPU to GPU: see post.h.
#pragma once

#include <optional>

#include "call/operation.h"
#include "call/signature.h"
#include "cuda/driver.h"
#include "cuda/outbox.h"

namespace pgcore::cuda {

// What both ends of a captured message must agree on.
inline u64 digest_of(const Message& message) {
  return mix(mix(mix(0, message.tag), u64(message.buffer.dtype)), message.buffer.count());
}

inline Error wrong_captured_message(int sender, int receiver) {
  return Error(ErrorKind::Mismatch,
               cat("in a CUDA graph, the next message from rank ", sender, " to rank ", receiver,
                   " differs from the receive in tag, dtype or size. Captured messages match "
                   "in order: receive them as they are sent."),
               both_ends(sender, receiver));
}

inline Error damaged_message(int sender) {
  return Error(ErrorKind::Backend, cat("rank ", sender, " sent a damaged message"));
}

// Any thread may call any method, with the group's device current; but for each peer, those
// of a sender only one at a time.
class Carrier {
 public:
  virtual ~Carrier() = default;

  // A further outbox for the receiver of that send: null if there can be none, and nothing if there
  // is none yet. The size may then be one that was asked for before.
  virtual std::optional<DeviceBytes> make_outbox(const Message& send, u32 number,
                                                 std::size_t bytes) = 0;
  // For each of kParcels slots, the number of the last parcel that the peer has taken from it.
  virtual void read_taken(int peer, u32* taken) = 0;
  // Shorter messages go through the host.
  virtual std::size_t least_bytes() const { return 1; }
  // Queues the copy into the outbox, which waits for no peer. False if the message has to go
  // through the host after all; the parcel then counts as taken.
  virtual bool put(const Message& send, char* place, const Parcel& parcel) = 0;

  virtual bool has_come(int source, const Parcel& parcel) = 0;
  // Whether get() may be called before that.
  virtual bool waits_on_device() const = 0;
  // Queues the copy into the receive's buffer.
  virtual void get(const Message& receive, const Parcel& parcel, Stream stream) = 0;
  // Copies a parcel that has come to the host.
  virtual void download(const Message& receive, const Parcel& parcel, std::byte* to) = 0;

  // Whether a message has gone that way, and so has made what capture() needs.
  virtual bool can_capture(int peer, bool receives) = 0;
  virtual void capture(const Message& message, bool receives, const Capture& capture) = 0;

  // Whether sends still need this rank, although their streams may be idle.
  virtual bool sending() { return false; }
  // Breaks the group if a replay has failed.
  virtual void check() {}
  // With `abort` it ends what is under way, and otherwise finishes it.
  virtual void stop(bool /*abort*/) {}
};

}  // namespace pgcore::cuda
