#include "cuda/courier.h"

#include "cuda/copies.h"
#include "cuda/waits.h"

namespace pgcore::cuda {

void Courier::take(Message& message) {
  std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = start_thread([this] { serve(); });
  entries_.push_back({&message, {}});
  message.with_courier = true;
  if (!dozing_) changed_.notify_all();
}

void Courier::complete(Message& message) {
  message.complete();
  health_.wakeups().wake_self();
}

// Whoever has a receive out of the list completes it, or gives it back. Nothing if it is complete.
std::optional<Courier::Entry> Courier::claim(const Message& message) {
  std::unique_lock lock(mutex_);
  const auto is_it = [&](const Entry& entry) { return entry.message == &message; };
  auto found = entries_.end();
  settled_.wait(lock, [&] {
    found = std::find_if(entries_.begin(), entries_.end(), is_it);
    return found != entries_.end() || message.done();
  });
  if (found == entries_.end()) return std::nullopt;
  const Entry entry = *found;
  entries_.erase(found);
  return entry;
}

void Courier::give_back(const Entry& entry) {
  std::lock_guard lock(mutex_);
  if (stopping_) {  // the thread may be gone
    entry.message->error = health_.failure();
    complete(*entry.message);
  } else {
    entries_.push_back(entry);
  }
  if (!dozing_) changed_.notify_all();
  settled_.notify_all();
}

bool Courier::finish(Message& message, double seconds, Interrupt interrupt) {
  const bool on_device = message.buffer.on_device();
  if (on_device) {
    const OnDevice on(message.buffer.device);
    if (Capture(message.stream) || Capture(message.waiting_stream)) {
      refuse_capture("wait()", "its receive was posted outside the graph");
    }
  }
  // It is claimed only for each look, so that every thread that waits keeps its own deadline.
  const auto delivered = [&](double) {
    std::optional<Entry> entry = claim(message);
    if (!entry) return true;
    try {
      if (!post_.can_deliver(message, entry->clock.seconds())) {
        give_back(*entry);
        return false;
      }
      post_.deliver(message, message.stream, nullptr);
      if (on_device) {
        const OnDevice on(message.buffer.device);
        StreamOrder().order(message.stream, message.waiting_stream);
      }
    } catch (const std::exception&) {
      message.error = current_error();
    }
    complete(message);
    std::lock_guard lock(mutex_);
    settled_.notify_all();
    return true;
  };
  return poll_until(delivered, seconds, interrupt);
}

bool Courier::try_to_deliver(Entry& entry) {
  Message& message = *entry.message;
  try {
    health_.check();
    ignore_captures_of_other_threads();
    if (!post_.at_hand(message, entry.clock.seconds())) return false;
    if (!message.buffer.on_device()) {
      post_.deliver(message, nullptr, nullptr);
      return true;
    }
    const OnDevice on(message.buffer.device);
    if (!has_happened(std::static_pointer_cast<CUevent_st>(message.posted_at))) return false;
    std::shared_ptr<void>& stream = streams_[message.buffer.device];
    if (!stream) stream = new_stream();
    post_.deliver(message, stream.get(), nullptr);
    PG_CUDA(cuStreamSynchronize, stream.get());
  } catch (const std::exception&) {
    message.error = current_error();
    health_.fail_midway(*message.error);
  }
  return true;
}

// It dozes while receives keep coming, so that take() need not wake it.
void Courier::serve() {
  constexpr std::chrono::microseconds kDoze(300);
  std::unique_lock lock(mutex_);
  while (!stopping_ || !entries_.empty()) {
    dozing_ = false;
    changed_.wait(lock, [&] { return stopping_ || !entries_.empty(); });
    dozing_ = true;
    changed_.wait_for(lock, kDoze, [&] { return stopping_; });
    for (std::size_t left = entries_.size(); left && !entries_.empty(); --left) {
      Entry entry = entries_.front();
      entries_.pop_front();
      lock.unlock();
      const bool delivered = try_to_deliver(entry);
      if (delivered) complete(*entry.message);
      lock.lock();
      if (!delivered) entries_.push_back(entry);
      settled_.notify_all();
    }
  }
}

void Courier::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

}  // namespace pgcore::cuda
