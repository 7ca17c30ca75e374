// Writing messages to rings and to the wire.
#include "cuda/outbox.h"
#include "cuda/staging.h"
#include "messages/mailbox.h"

namespace pgcore {

namespace {
constexpr std::size_t kWireRecord = 1 << 20;
constexpr std::size_t kLentRecord = 4 << 20;
}  // namespace

void Mailbox::send(Message& message) {
  message.flat =
      message.parcel ? message.heap.data() : flatten(message.buffer, message.heap, message.stream);
  message.bytes = message.parcel ? sizeof(cuda::Parcel) : message.buffer.bytes();
  if (health_.declared_presence(message.peer) != Presence::Here) {
    health_.raise(health_.peer_error({int(message.peer)}, words(message)));
  }
  const std::lock_guard lock(mutex_);
  health_.check();
  std::deque<Message*>& queue = sends_[message.peer];
  queue.push_back(&message);
  ++sending_;
  asynchronous_ += message.asynchronous;
  guarded([&] {
    if (queue.size() == 1 && push(message) && message.moved == message.bytes) {
      queue.pop_front();
      --sending_;
      return complete(message);
    }
    keep_going(message);
  });
}

// Writes as much of the message as there is room for. True if that was anything.
bool Mailbox::push(Message& message) {
  const int peer = message.peer;
  bool wrote = false;
  while (!message.started || message.moved < message.bytes) {
    std::byte head[kMaxHead];
    std::size_t head_bytes = 0, body_bytes = message.bytes - message.moved;
    if (!message.started) {
      std::memcpy(head, &message.tag, sizeof message.tag);
      head_bytes = sizeof message.tag + encode_shape(message.buffer, head + sizeof message.tag);
      head[kParcelMark] = std::byte(message.parcel);
    }
    const std::byte* const body = message.flat + message.moved;
    if (peer == topology_.rank) {
      consume(peer, head, head_bytes);
      if (body_bytes) consume(peer, body, body_bytes);
    } else if (topology_.is_local(peer)) {
      RingWriter& writer = writers_[topology_.index_of[peer]];
      const std::size_t room = writer.room(head_bytes + body_bytes);
      if (room <= head_bytes) break;
      body_bytes = std::min(body_bytes, room - head_bytes);
      copy_bytes(writer.record(), head, head_bytes);
      copy_bytes(writer.record() + head_bytes, body, body_bytes);
      writer.publish(head_bytes + body_bytes);
      health_.wakeups().wake(topology_.index_of[peer]);
      if (message.moved + body_bytes == message.bytes) {
        writer.expect(std::min(head_bytes + message.bytes, ring::kLongest - ring::kWord));
      }
    } else if (body_bytes > health_.wire().longest_post() && message.keeper &&
               message.flat == message.buffer.data) {
      body_bytes = std::min(body_bytes - 1, kLentRecord);
      message.lent = true;
      if (!health_.wire().lend(peer, head, head_bytes, body, body_bytes)) break;
    } else {
      body_bytes = std::min(body_bytes, kWireRecord);
      if (!health_.wire().post(peer, head, head_bytes, body, body_bytes)) break;
    }
    wrote = message.started = true;
    message.moved += body_bytes;
    message.stalled_since = 0;
  }
  return wrote;
}

bool Mailbox::push_all() {
  bool wrote = false;
  for (auto& [peer, queue] : sends_) {
    while (!queue.empty() && push(*queue.front())) {
      wrote = true;
      Message& message = *queue.front();
      if (message.moved < message.bytes) break;
      queue.pop_front();
      --sending_;
      complete(message);
    }
  }
  return wrote;
}

}  // namespace pgcore
