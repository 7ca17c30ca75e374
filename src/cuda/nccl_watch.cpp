#include "cuda/nccl_watch.h"

namespace pgcore::cuda {

NcclWatch::NcclWatch(Health& health, int device, std::shared_ptr<Communicator> communicator)
    : health_(health),
      device_(device),
      communicator_(std::move(communicator)),
      shown_(health.journal()),
      watcher_([this] { return watch(); }),
      poller_([this] { return forget_ended(); }) {}

// NCCL connects to peers inside its first calls, so the deadline starts before the call.
void NcclWatch::run(const Call& call, double timeout, bool captured, FunctionRef<void()> enqueue) {
  health_.check();
  if (captured) {
    graph_timeout_ = timeout;
    return enqueue();
  }
  const OwnedEvent end = new_event();
  {
    std::lock_guard lock(mutex_);
    pending_.push_back({nullptr, summarize(call), timeout, ++calls_});
  }
  Finally queued([&] {
    driver().cuEventRecord(end.get(), call.stream);
    std::lock_guard lock(mutex_);
    pending_.back().end = end;
  });
  try {
    enqueue();
  } catch (const Error&) {
    if (communicator_ && communicator_->ended()) health_.check();  // which names the cause
    throw;
  }
}

void NcclWatch::inspect(const std::string& call, double waited, double timeout) {
  if (waited < std::min(kNcclGrace, timeout) || health_.broken()) return;
  std::vector<int> lost;
  for (int rank = 0; rank < health_.topology().size; ++rank) {
    if (health_.presence(rank) > Presence::Closed) lost.push_back(rank);
  }
  if (!lost.empty()) return health_.fail(health_.peer_error(lost, call));
  if (waited > timeout) health_.fail(health_.timeout_error({}, call, timeout));
}

bool NcclWatch::forget_ended() {
  const auto oldest_end = [&] {
    std::lock_guard lock(mutex_);
    return pending_.empty() ? nullptr : pending_.front().end;
  };
  try {
    const OnDevice on(device_);
    ignore_captures_of_other_threads();
    for (OwnedEvent end; (end = oldest_end()) && has_happened(end);) {
      std::lock_guard lock(mutex_);
      pending_.pop_front();
    }
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
  }
  return !health_.broken();
}

bool NcclWatch::watch() {
  if (health_.broken()) {
    shown_.hide();
    abort_communicator();
    return false;
  }
  std::unique_lock lock(mutex_);
  if (pending_.empty() ||
      std::exchange(oldest_, pending_.front().number) != pending_.front().number) {
    lock.unlock();
    since_ = clock_.seconds();
    shown_.hide();
    return true;
  }
  const std::string call = cat("a NCCL call for ", describe(pending_.front().summary));
  const double timeout = pending_.front().timeout, waited = clock_.seconds() - since_;
  lock.unlock();
  shown_.show(call, {}, waited);
  inspect(call, waited, timeout);
  return true;
}

void NcclWatch::abort_communicator() {
  if (communicator_) communicator_->abort();
}

void NcclWatch::stop(bool abort) {
  if (!watcher_.stop()) return;
  shown_.hide();
  if (abort) abort_communicator();
  poller_.stop();
}

}  // namespace pgcore::cuda
