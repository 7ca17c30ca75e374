// A mailbox's life, its lock, and the progress that waiting threads make for it.
#include "messages/mailbox.h"

#include <pthread.h>

namespace pgcore {

namespace {

// Every open mailbox of this process. A rank that waits in one group must still take in the
// messages of the others, or their senders could never reach the call that it waits in.
struct Registry {
  Registry() {
    static std::once_flag once;
    std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { new (&get()) Registry; }); });
  }
  static Registry& get() {
    static Registry* const registry = new Registry;
    return *registry;
  }
  std::mutex mutex;
  std::vector<Mailbox*> mailboxes;
};

}  // namespace

Mailbox::Mailbox(const Segment& segment, Health& health, Unreported& unreported,
                 std::function<void(Message&)> courier, NoteReader note_reader)
    : health_(health),
      unreported_(unreported),
      topology_(health.topology()),
      courier_(std::move(courier)),
      note_reader_(std::move(note_reader)),
      writers_(topology_.local_size()),
      readers_(topology_.local_size()),
      receives_(topology_.size),
      inflow_(topology_.size) {
  for (int index = 0; index < topology_.local_size(); ++index) {
    writers_[index].attach(segment.ring(topology_.index, index));
    readers_[index].attach(segment.ring(index, topology_.index));
  }
  Registry& registry = Registry::get();
  std::lock_guard lock(registry.mutex);
  registry.mailboxes.push_back(this);
}

void Mailbox::stop() {
  {
    Registry& registry = Registry::get();
    std::lock_guard lock(registry.mutex);
    std::vector<Mailbox*>& all = registry.mailboxes;
    all.erase(std::remove(all.begin(), all.end(), this), all.end());
  }
  fail_pending();
  work_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Mailbox::complete(Message& message) {
  if (message.asynchronous) --asynchronous_;
  message.complete();
  health_.wakeups().wake_self();
}

bool Mailbox::tell(int peer, const void* note, std::size_t bytes) {
  Message message;
  message.peer = peer;
  message.tag = kNoteTag;
  message.buffer = flat_view(const_cast<void*>(note), bytes, DType::UInt8);
  message.flat = message.buffer.data;
  message.bytes = bytes;
  const std::lock_guard lock(mutex_);
  health_.check();
  // It is one record, and must not come between those of a message.
  const std::deque<Message*>& queue = sends_[peer];
  if (!queue.empty() && queue.front()->started) return false;
  const std::size_t record = sizeof message.tag + shape_bytes(message.buffer) + bytes;
  if (topology_.is_local(peer) && writers_[topology_.index_of[peer]].room(record) < record) {
    return false;
  }
  return push(message);
}

bool Mailbox::has_mail() const {
  for (int index = 0; index < topology_.local_size(); ++index) {
    if (index != topology_.index && readers_[index].has_record()) return true;
  }
  return false;
}

bool Mailbox::advance_here(bool sends_too) {
  if (!(sends_too && sending()) && !has_mail()) return false;
  const std::lock_guard lock(mutex_);
  bool moved = false;
  if (health_.broken()) return false;
  guarded([&] {
    for (int index = 0; index < topology_.local_size(); ++index) {
      if (index != topology_.index) moved |= drain(index);
    }
    if (sends_too && sending()) moved |= push_all();
  });
  return moved;
}

bool Mailbox::advance(bool everywhere) {
  bool moved = topology_.host_count() > 1 && health_.wire().poll();
  moved |= advance_here(true);
  if (!everywhere) return moved;
  Registry& registry = Registry::get();
  if (std::unique_lock lock(registry.mutex, std::try_to_lock); lock) {
    for (Mailbox* other : registry.mailboxes) {
      if (other != this) moved |= other->advance_here(false);
    }
  }
  return moved;
}

}  // namespace pgcore
