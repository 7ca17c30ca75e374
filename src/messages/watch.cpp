// Looking after pending messages: the progress thread, lost peers and stalls.
#include <limits>

#include "messages/mailbox.h"

namespace pgcore {

// At most two for each rank.
template <class F>
void Mailbox::for_each_under_way(F visit) {
  for (auto& [peer, queue] : sends_) {
    if (!queue.empty()) visit(*queue.front());
  }
  for (Message* message : inflow_) {
    if (message && message->started) visit(*message);
  }
}

// There may be very many, so this serves failures only.
template <class F>
void Mailbox::for_each_pending(F visit) {
  for (auto& [peer, queue] : sends_) {
    for (Message* message : queue) visit(*message);
  }
  for (Message* message = receives_.first(); message; message = message->place.later)
    visit(*message);
  for (Message* message : inflow_) {
    if (message && message->started) visit(*message);
  }
}

void Mailbox::fail_all() {
  const Error failure = health_.failure();
  const auto fail_one = [&](Message& message) {
    if (message.lent) message.keeper.keep();
    message.error = failure;
    complete(message);
  };
  // These leave their list first, since a message that is complete may be freed at once.
  while (Message* const posted = receives_.first()) {
    receives_.remove(*posted);
    fail_one(*posted);
  }
  for_each_pending(fail_one);
  for (auto& [peer, queue] : sends_) queue.clear();
  early_.clear();
  std::fill(inflow_.begin(), inflow_.end(), nullptr);
  sending_ = 0;
}

void Mailbox::fail_pending() {
  std::lock_guard lock(mutex_);
  fail_all();
}

std::string Mailbox::words(const Message& message) const {
  const bool receives = message.started ? message.arrived.present() : !message.flat;
  if (message.tag <= kFirstPartTag) {
    return cat(receives ? "recv_object(src=" : "send_object(dst=", message.peer, ")");
  }
  if (message.tag < kAnyTag) return "the set-up of a group";
  return describe_message(receives, message.peer, message.tag);
}

int Mailbox::peer(const Message& message) {
  std::lock_guard lock(mutex_);
  return message.peer;
}

std::string Mailbox::describe(const Message& message) {
  std::lock_guard lock(mutex_);
  return words(message);
}

// Whether a pending message names that rank.
bool Mailbox::waits_for(int rank) {
  const auto sends = sends_.find(rank);
  return (sends != sends_.end() && !sends->second.empty()) || receives_.any_from(rank) ||
         (inflow_[rank] && inflow_[rank]->started);
}

// Those of `gone` that a pending message needs. A receive from any source can do without ranks that
// left in good order, while one remains.
std::vector<int> Mailbox::needed(const std::vector<int>& gone) {
  std::vector<int> ranks;
  const bool all_gone = int(gone.size()) == topology_.size - 1;
  for (int rank : gone) {
    if (waits_for(rank) || (receives_.any_from(kAnySource) &&
                            (all_gone || health_.presence(rank) != Presence::Closed))) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::optional<Error> Mailbox::find_failure(const std::vector<int>& gone, double time) {
  std::optional<Error> cause;
  if (const std::vector<int> lost = needed(gone); !lost.empty()) {
    for_each_pending([&](const Message& message) {
      if (!cause && (message.peer == kAnySource || message.peer == lost.front())) {
        cause = health_.peer_error(lost, words(message));
      }
    });
  }
  for_each_under_way([&](Message& message) {
    if (message.stalled_since == 0) message.stalled_since = time;
    if (!cause && time - message.stalled_since > message.longest_stall) {
      cause = health_.timeout_error({int(message.peer)}, words(message), message.longest_stall);
    }
  });
  return cause;
}

void Mailbox::inspect() {
  std::unique_lock lock(mutex_);
  health_.check();
  const double time = clock_.seconds();
  const bool probe = time >= next_probe_, from_any = receives_.any_from(kAnySource);
  if (probe) next_probe_ = time + Health::kProbeEvery;
  std::vector<int> gone;
  for (int rank = 0; rank < topology_.size; ++rank) {
    if (rank == topology_.rank || !(from_any || waits_for(rank))) continue;
    if (health_.gone(rank)) {
      gone.push_back(rank);
      // What it sent before it left still counts.
      while (topology_.is_local(rank) && drain(topology_.index_of[rank])) {
      }
    } else if (probe && !topology_.is_local(rank)) {
      health_.wire().probe(rank);
    }
  }
  const std::optional<Error> cause = find_failure(gone, time);
  lock.unlock();
  if (cause) health_.raise(*cause);
}

void Mailbox::keep_going(Message& message) {
  if (!message.asynchronous) return;
  if (!thread_.joinable()) thread_ = start_thread([this] { serve(); });
  work_.notify_one();
}

void Mailbox::serve() {
  const Waiter waiter{health_, *this, true, std::numeric_limits<double>::infinity(), nullptr};
  const auto idle = [&] { return asynchronous_ == 0; };
  const auto look = [&] { inspect(); };
  const auto no_warning = [] { return std::string(); };
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      work_.wait(lock, [&] { return !idle() || health_.closed(); });
      if (health_.closed()) return;
    }
    try {
      waiter.block({idle, look, no_warning});
    } catch (const std::exception&) {
      health_.fail_midway(current_error());
      fail_pending();
    }
  }
}

}  // namespace pgcore
