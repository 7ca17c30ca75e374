#include "cuda/nccl_watch.h"

namespace pgcore::cuda {
namespace {

// A call this young has a peer that may only have left after doing its part.
constexpr double kGrace = 0.5;

}  // namespace

NcclWatch::NcclWatch(Health& health, int device, void* communicator)
    : health_(health),
      device_(device),
      communicator_(communicator),
      shown_(health.journal()),
      watcher_([this] { return watch(); }) {}

// NCCL connects to peers inside its first calls, so the deadline starts before the call.
void NcclWatch::run(const Call& call, double timeout, bool captured, FunctionRef<void()> enqueue) {
  const auto held = communicator_.hold();
  health_.check();
  if (captured) {
    graph_timeout_ = timeout;
    return enqueue();
  }
  const OwnedEvent end = new_event();
  {
    std::lock_guard lock(mutex_);
    pending_.push_back({nullptr, summarize(call), timeout});
    ++g_nccl_calls;
  }
  Finally queued([&] {
    driver().cuEventRecord(end.get(), call.stream);
    std::lock_guard lock(mutex_);
    pending_.back().end = end;
  });
  try {
    enqueue();
  } catch (const Error&) {
    if (aborted()) health_.check();  // which names the cause
    throw;
  }
}

void NcclWatch::inspect(const std::string& call, double waited, double timeout) {
  if (waited < std::min(kGrace, timeout) || health_.broken()) return;
  std::vector<int> lost;
  for (int rank = 0; rank < health_.topology().size; ++rank) {
    if (health_.presence(rank) > Presence::Closed) lost.push_back(rank);
  }
  if (!lost.empty()) return health_.fail(health_.peer_error(lost, call));
  if (waited > timeout) health_.fail(health_.timeout_error({}, call, timeout));
}

void NcclWatch::look() {
  const OnDevice on(device_);
  ignore_captures_of_other_threads();
  const double time = clock_.seconds();
  std::unique_lock lock(mutex_);
  while (!pending_.empty() && pending_.front().end && has_happened(pending_.front().end)) {
    pending_.pop_front();
    --g_nccl_calls;
    since_ = time;
  }
  if (pending_.empty()) since_ = time;
  if (since_ == time) return shown_.hide();
  const Pending oldest = pending_.front();
  lock.unlock();
  const std::string call = cat("a NCCL call for ", describe(oldest.summary));
  shown_.show(call, {}, time - since_);
  inspect(call, time - since_, oldest.timeout);
}

bool NcclWatch::watch() {
  try {
    if (!health_.broken()) look();
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
  }
  if (!health_.broken()) return true;
  shown_.hide();
  communicator_.abort();
  return false;
}

void NcclWatch::stop(bool abort) {
  if (!watcher_.stop()) return;
  shown_.hide();
  if (abort) communicator_.abort();
  // A kernel of torch's communicator may be stuck for good.
  if (communicator_.owned() || !abort) g_nccl_calls -= pending_.size();
}

}  // namespace pgcore::cuda
