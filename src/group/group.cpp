// A group's life: its parts, and the order in which they stop.
#include "group/group.h"

#include "cuda/dispatcher.h"
#include "group/queue_lock.h"

namespace pgcore {

namespace {

Topology checked_topology(const GroupOptions& options) {
  Topology topology(options.rank, options.hosts);
  if (topology.size > kMaxRanks || topology.widest > kMaxLocalRanks) {
    fail(ErrorKind::Config, "a group can have ", kMaxRanks, " ranks, and ", kMaxLocalRanks,
         " on one host: split the job into smaller groups");
  }
  if (options.mapping->bytes() < Segment::bytes(topology.local_size(), topology.size)) {
    fail(ErrorKind::Other, "the shared segment is too small for this group");
  }
  return topology;
}

}  // namespace

Group::Group(GroupOptions options)
    : topology_(checked_topology(options)),
      link_(options.transport, topology_),
      log_(options.log),
      segment_(options.mapping, topology_),
      oversubscribed_(options.oversubscribed || link_.threaded()),
      timeout_(options.timeout),
      health_(options.name, topology_, segment_, link_, *log_),
      rounds_(segment_, topology_),
      local_(rounds_, shared_, options.oneshot_max),
      net_(topology_.host_count() > 1
               ? new NetRoute(link_, topology_, rounds_, local_, options.message_cost)
               : nullptr),
      route_(net_ ? static_cast<Route&>(*net_) : local_),
      gpu_(new cuda::Dispatcher(*this)),
      queue_([this](QueuedCall& work) { execute_queued(work); }),
      mailbox_(
          segment_, health_, unreported_,
          [this](Message& message) { gpu_->courier().take(message); },
          [this](auto... note) { gpu_->hear(note...); }),
      offsets_(topology_.size + 1) {
  if (net_) link_.open(health_, [this](auto... record) { mailbox_.deliver(record...); });
}

Group::~Group() {
  close("", nullptr);
  // A close from inside a call could not join these threads.
  mailbox_.stop();
  gpu_->courier().stop();
  queue_.stop();
}

void Group::close(const std::string& exit_error, Interrupt interrupt) {
  if (health_.forked() || closing_.exchange(true)) return;
  // A signal handler may close the group under a call of its own thread.
  const bool inside_call = queue_.held_here();
  std::optional<Error> interruption;
  try {
    if (exit_error.empty() && !inside_call && !health_.broken()) {
      if (queue_.has_queued_calls()) QueueLock after_queued_calls(*this, interrupt);
      await_sends(interrupt);
      if (const std::optional<Error> first = unreported_.take()) {
        log_->warn(cat("a call failed, and nothing waited for it: ", first->what()), interrupt);
      }
    }
  } catch (const Error& error) {
    if (error.kind == ErrorKind::Interrupt) interruption = error;
  }
  try {
    gpu_->close(exit_error.empty() && !inside_call && !interruption, interrupt);
  } catch (const Error& error) {
    interruption = error;
  }
  // Other hosts hear why the group broke before this rank's goodbye, whoever broke it.
  if (net_ && health_.broken()) link_.report(health_.failure());
  const double patience = exit_error.empty() && !interruption ? timeout() : 0;
  health_.close(exit_error);
  if (inside_call) {
    health_.fail_closed_call();
  } else {
    mailbox_.stop();
    gpu_->courier().stop();
    {
      QueueLock after_running_calls(*this, nullptr);
    }
    queue_.stop();
  }
  health_.depart();
  try {
    if (net_) link_.close(exit_error, patience, interrupt, [&] { net_->close(); });
  } catch (const Error& error) {
    interruption = error;
  }
  if (!inside_call) segment_.mapping().release();
  if (interruption) throw *interruption;
}

void Group::abort(const std::string& reason) {
  if (health_.forked()) throw health_.failure();
  const int rank = topology_.rank;
  health_.fail(Error(ErrorKind::Peer,
                     cat("rank ", rank, " aborted: ", reason, health_.last_calls()), {rank}));
}

void Group::add_shared(const std::shared_ptr<SharedMemory>& mapping) {
  shared_.add(mapping, topology_.index, topology_.local_size());
}

}  // namespace pgcore
