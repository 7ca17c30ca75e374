// Posting receives, and giving each record that arrives its place.
#include "cuda/outbox.h"
#include "cuda/staging.h"
#include "messages/mailbox.h"
#include "reduce/copies.h"

namespace pgcore {

namespace {

// The error of a receive that cannot take that message.
std::optional<Error> check_fit(const Message& receiver, int source, std::int64_t tag,
                               const View& shape, int me) {
  const bool object = shape.kind == Kind::Object;
  const View& out = receiver.buffer;
  std::string why;
  if (object != receiver.object) {
    why = object ? "an object: receive it with recv_object"
                 : cat(describe(shape), ", not an object: receive it with recv");
  } else if (out.present() && (out.dtype != shape.dtype || out.count() != shape.count())) {
    why = cat(describe(shape), ", but out is ", describe(out));
  } else {
    return std::nullopt;
  }
  return Error(ErrorKind::Mismatch,
               cat("the message from rank ", source, " to rank ", me, " with tag ", tag, " is ",
                   why, "\nNothing was written, and it can still be received."),
               both_ends(source, me));
}

}  // namespace

void Mailbox::refuse(Message& receiver, const Error& misfit) {
  receiver.error = misfit;
  if (receiver.asynchronous) receiver.unreported = unreported_.add(misfit);
  complete(receiver);
}

void Mailbox::receive(Message& message) {
  const std::lock_guard lock(mutex_);
  health_.check();
  Message* const found = early_.find(message);
  asynchronous_ += message.asynchronous;
  if (!found) {
    receives_.add(message);
    return guarded([&] { keep_going(message); });
  }
  Message& arrival = *found;
  if (auto misfit =
          check_fit(message, arrival.peer, arrival.tag, arrival.arrived, topology_.rank)) {
    return refuse(message, *misfit);
  }
  message.peer = arrival.peer;
  message.tag = arrival.tag;
  message.arrived = arrival.arrived;
  message.heap = std::move(arrival.heap);
  message.parcel = arrival.parcel;
  message.flat = arrival.flat;
  message.bytes = arrival.bytes;
  message.moved = arrival.moved;
  message.started = true;
  early_.erase(arrival);
  if (message.moved == message.bytes) return hand_over(message);
  inflow_[message.peer] = &message;
  guarded([&] { keep_going(message); });
}

// Finds the place for a message that starts to arrive: a posted receive, or the heap.
Message& Mailbox::match(int source, std::int64_t tag, const View& shape, bool parcel) {
  Message* posted;
  while ((posted = receives_.find(source, tag))) {
    std::optional<Error> misfit = check_fit(*posted, source, tag, shape, topology_.rank);
    if (!misfit) break;
    receives_.remove(*posted);
    refuse(*posted, *misfit);
  }
  Message& message = posted ? *posted : early_.add(source, tag);
  const std::size_t bytes = parcel ? sizeof(cuda::Parcel) : shape.bytes();
  const bool direct = !parcel && message.buffer.present() && is_flat(message.buffer);
  if (!direct) message.heap = Buffer(bytes);
  if (posted) receives_.remove(message);
  message.flat = direct ? message.buffer.data : message.heap.data();
  message.peer = source;
  message.tag = tag;
  message.arrived.shape_like(shape);
  message.parcel = parcel;
  message.bytes = bytes;
  message.started = posted != nullptr;
  return message;
}

// Completes a receive whose bytes have all come. What needs a GPU is not done under our lock.
void Mailbox::hand_over(Message& receiver) {
  const View& buffer = receiver.buffer;
  receiver.undelivered = receiver.parcel || (buffer.on_device() && receiver.bytes);
  if (receiver.undelivered && receiver.asynchronous) {
    try {
      courier_(receiver);
    } catch (const std::exception&) {
      // It is in no list any more, so nothing else would end it.
      health_.fail_midway(current_error());
      receiver.error = health_.failure();
      return complete(receiver);
    }
    --asynchronous_;
    return health_.wakeups().wake_self();
  }
  if (!receiver.undelivered) {
    if (!buffer.present()) {
      receiver.keep_heap();
    } else if (receiver.heap.data()) {
      write_back(receiver.flat, buffer, nullptr);
      receiver.heap = Buffer();
    }
  }
  complete(receiver);
}

// True if the record completed a receive.
bool Mailbox::consume(int source, const std::byte* record, std::size_t bytes) {
  Message*& message = inflow_[source];
  if (!message) {
    constexpr std::size_t kTag = sizeof(std::int64_t);
    View shape;
    const std::size_t head = kTag + decode_shape(record + kTag, window(bytes, kTag, bytes), shape);
    if (load_bytes<std::int64_t>(record) == kNoteTag) {
      note_reader_(source, record + head, bytes - head);
      return false;
    }
    message = &match(source, load_bytes<std::int64_t>(record), shape, bool(record[kParcelMark]));
    record += head;
    bytes -= head;
  }
  if (bytes > message->bytes - message->moved) {
    fail(ErrorKind::Backend, "rank ", source, " sent a message longer than it announced");
  }
  const auto uncached_from = [&] {
    return topology_.is_local(source) ? fast_cache_bytes(topology_.local_size())
                                      : uncached_from_network(topology_.local_size());
  };
  if (message->bytes > kRingBytes &&
      std::max(message->bytes, message->batch_bytes) >= uncached_from()) {
    copy_past_caches(message->flat + message->moved, record, bytes);
  } else {
    copy_bytes(message->flat + message->moved, record, bytes);
  }
  message->moved += bytes;
  message->stalled_since = 0;
  if (message->moved < message->bytes) return false;
  Message& whole = *std::exchange(message, nullptr);
  if (!whole.started) return false;
  hand_over(whole);
  return true;
}

// Stops after a completed receive, so that the caller can post the next before its message is
// copied to the heap; and after one lap, so that a flood cannot hold up the caller.
bool Mailbox::drain(int index) {
  RingReader& reader = readers_[index];
  std::size_t taken = 0;
  for (bool stop = false; !stop && taken < kRingBytes;) {
    const RingReader::Record record = reader.next(writers_[index]);
    if (record.bytes == 0) break;
    stop = consume(topology_.local()[index], record.data, record.bytes);
    reader.consume(record, writers_[index]);
    taken += record.bytes + kLine;
  }
  if (taken) health_.wakeups().wake(index);
  return taken;
}

void Mailbox::deliver(int source, const std::byte* record, std::size_t bytes) {
  std::lock_guard lock(mutex_);
  if (!health_.broken()) guarded([&] { consume(source, record, bytes); });
}

bool Mailbox::cancel(Message& message) {
  std::lock_guard lock(mutex_);
  return receives_.remove(message);
}

bool Mailbox::withdraw(Message& message, const Error& error) {
  std::lock_guard lock(mutex_);
  if (!receives_.remove(message)) return false;
  message.error = error;
  complete(message);
  return true;
}

bool Mailbox::unmatched(const Message& message) {
  std::lock_guard lock(mutex_);
  return message.place.listed();
}

}  // namespace pgcore
