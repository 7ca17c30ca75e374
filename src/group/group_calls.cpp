// A group's collectives: their turn, their number, and what their errors do to the group.
#include "call/rules.h"
#include "cuda/dispatcher.h"
#include "group/agreement.h"
#include "group/host_call.h"
#include "group/queue_lock.h"
#include "sync/whereabouts.h"

namespace pgcore {

namespace {

// A queued call that ran on this thread was interrupted. That belongs to the wait that ran it.
thread_local bool t_interrupted = false;

// Whether a call takes only microseconds once this host's ranks have come. The size of a ragged
// one depends on what they pass.
bool is_brief(const Call& call) {
  constexpr std::size_t kMostBytes = 16 << 10;
  if (call.what == Collective::Barrier) return true;
  return call.in.present() && !call.on_device() && call.in.bytes() <= kMostBytes &&
         !is_ragged(call.what) && call.what != Collective::Refusal;
}

}  // namespace

inline void Group::check_or_refuse(Call& call) {
  try {
    if (call.what != Collective::Refusal) check_call(call, topology_);
  } catch (const Error& rejection) {
    refuse(call, rejection.what());
    run(call);
    throw;
  }
}

void Group::run(Call& call) {
  if (net_ || !is_brief(call)) call.release_lock();
  health_.check();
  check_or_refuse(call);
  QueueLock hold(*this, call);
  execute(call);
}

void Group::run(Call& call, const Sequel& sequel) {
  health_.check();
  check_or_refuse(call);
  QueueLock hold(*this, call);
  execute(call);
  lend_queue([&] { sequel.run(sequel.argument); });
}

void Group::submit(QueuedCall& work) {
  Call& call = work.call;
  bool queued = false;
  const int unwinding = std::uncaught_exceptions();
  Finally settle([&] {
    if (queued) return;
    // Or its owner would deliver a result that was never made.
    if (std::uncaught_exceptions() > unwinding) work.error = Error(ErrorKind::Other, "it raised");
    work.complete();
  });
  health_.check();
  std::optional<Error> rejection;
  try {
    if (call.what != Collective::Refusal) check_call(call, topology_);
  } catch (const Error& error) {
    rejection = error;
    refuse(call, error.what());
  }
  if (call.on_device()) {
    // Device work must enter the caller's stream in the caller's order.
    QueueLock hold(*this, call);
    return execute(call);
  }
  call.inherits_timeout = call.timeout < 0;
  call.timeout = timeout(call);
  queued = queue_.submit(work);
  if (!queued) throw health_.failure();
  if (rejection) throw *rejection;
}

void Group::execute(Call& call) {
  health_.check();
  gpu_->check();
  Journal& journal = health_.journal();
  journal.note(call);
  const Finally written([&] { journal.flush(); });
  if (net_ || call.on_device()) journal.flush();
  if (gpu_->serves(call)) return gpu_->run(call);
  if (call.what != Collective::Refusal) return run_on_host(call);
  // Whatever came of the meeting, this rank's error is the one that it had to begin with.
  try {
    run_on_host(call);
  } catch (const Error& error) {
    if (error.kind == ErrorKind::Interrupt) throw;
  }
}

void Group::execute_queued(QueuedCall& work) {
  try {
    execute(work.call);
    if (work.sequel.run && work.call.what != Collective::Refusal) {
      lend_queue([&] { work.sequel.run(work.sequel.argument); });
    }
  } catch (const std::exception&) {
    work.error = current_error();
    if ((t_interrupted = work.error->kind == ErrorKind::Interrupt)) {
      health_.fail_midway(*work.error);
      work.error = health_.failure();
    }
    work.unreported = unreported_.add(*work.error);
  }
  work.complete();
  health_.wakeups().wake_self();
}

void Group::await(QueuedCall& work, double timeout, Interrupt interrupt) {
  if (!work.done() && health_.forked()) throw health_.failure();
  // Only a wait with no limit of its own can run the calls itself.
  while (timeout < 0 && !work.done() && queue_.help(interrupt)) {
    if (std::exchange(t_interrupted, false)) fail(ErrorKind::Interrupt, "interrupted");
  }
  if (work.done()) return;
  if (queue_.held_here()) refuse_nested_call(health_);
  if (timeout >= 0) queue_.hurry();
  const auto done = [&] { return work.done(); };
  const auto nothing = [] {};
  const auto no_warning = [] { return std::string(); };
  // The call needs a core more than this wait does.
  const Waiter waiting{health_, mailbox_, true, timeout < 0 ? kForever : timeout, interrupt};
  try {
    if (!done() && !waiting.block({done, nothing, no_warning})) {
      std::vector<int> late;
      const std::uint64_t number = calls();
      for (int rank : topology_.local()) {
        if (health_.call_of(rank) < number) late.push_back(rank);
      }
      throw SettledError(Error(
          ErrorKind::Timeout,
          cat("the call is not complete after ", timeout, " s", health_.last_calls(),
              trace_wait(health_.journal(), late), "\nIt goes on, and can be waited for again."),
          late));
    }
  } catch (const SettledError&) {
    throw;
  } catch (const Error& error) {
    health_.fail_midway(error);
    // The call sees the broken group at once; its buffers are in use until then.
    while (!done()) health_.wakeups().sleep(Waiter::kTick, false, done);
    if (error.kind == ErrorKind::Interrupt) throw;
  }
}

void Group::wait(QueuedCall& work, double timeout, Interrupt interrupt) {
  await(work, timeout, interrupt);
  work.throw_error();
}

void Group::synchronize(Interrupt interrupt, void* current_stream) {
  health_.check();
  {
    QueueLock hold(*this, interrupt);
    health_.check();
    gpu_->synchronize(interrupt, current_stream);
  }
  await_sends(interrupt);
  health_.check();
  if (const std::optional<Error> first = unreported_.take()) throw *first;
}

std::uint64_t Group::take_number(bool kernel) {
  const std::uint64_t number = calls() + 1;
  calls_.store(number, std::memory_order_relaxed);
  health_.enter(number, kernel);
  return number;
}

ActiveCall Group::start_call(const Call& call) {
  const std::uint64_t number = take_number(false);
  return {
      call, number, mix(digest(call) + history_, number),
      waiter(timeout(call), call.interrupt, call.timeout == kForever && !call.inherits_timeout)};
}

// Any error but an agreed one leaves the ranks at different steps, and so breaks the group.
template <class F>
void Group::take_steps(ActiveCall& active, const std::optional<Error>& late_refusal, F steps) {
  try {
    try {
      steps();
    } catch (const Disagreement&) {
      const Call& call = active.call;
      const std::string refusal =
          late_refusal ? refusal_text(call.what, late_refusal->what()) : call.refusal;
      const Error mismatch = explain_disagreement(route_, active, refusal, history_);
      throw SettledError(late_refusal.value_or(mismatch));
    }
  } catch (const SettledError&) {
    throw;
  } catch (const std::exception&) {
    const Error error = current_error();
    health_.fail_midway(error);
    if (health_.closed()) health_.fail_closed_call();
    // A lost connection is only the consequence if the group broke for another reason first.
    if (error.kind == ErrorKind::Backend) health_.check();
    throw;
  }
}

void Group::run_on_host(Call& call) {
  ActiveCall active = start_call(call);
  HostCall host_call(call, active, route_, topology_, offsets_.data());
  take_steps(active, host_call.refusal, [&] { host_call.run(); });
}

bool Group::meet_or_run_on_host(Call& call, bool able, View& shape) {
  ActiveCall active = start_call(call);
  HostCall host_call(call, active, route_, topology_, offsets_.data());
  bool met = false;
  take_steps(active, host_call.refusal, [&] { met = host_call.meet_or_run(able, shape); });
  return met;
}

std::uint64_t Group::announce(const Call& call) {
  const std::uint64_t number = take_number(true);
  if (call.aside) health_.wakeups().wake_all();  // see peer_skips_meeting()
  return number;
}

void Group::agree(const Call& call) {
  ActiveCall active = start_call(call);
  take_steps(active, std::nullopt, [&] { route_.meet(active, 0); });
}

void Group::agree_locally(const Call& call) {
  if (!net_) return agree(call);
  ActiveCall active = start_call(call);
  history_ = active.digest;
  take_steps(active, std::nullopt, [&] {
    if (rounds_.round(active, 0)) return;
    health_.raise(Error(ErrorKind::Mismatch,
                        cat("ranks disagree on ", active.describe(), health_.last_calls()),
                        topology_.local()));
  });
}

void Group::lend_queue(FunctionRef<void()> action) {
  lent_ = true;
  Finally take_back([&] { lent_ = false; });
  action();
}

std::string Group::explain(Call& call) {
  health_.check();
  if (call.what == Collective::Barrier || !call.in.on_device()) {
    std::string text = topology_.size == 1 ? "a local copy"
                       : !net_             ? "shared memory"
                       : topology_.widest == 1
                           ? "the backend"
                           : "shared memory within hosts and the backend between them";
    if (topology_.size > 1 && reduces(call.what) && works_in_place(call.what)) {
      text += cat(", ", name(route_.choose(call.in.dtype, call.in.bytes())), " for ",
                  call.in.bytes(), " bytes");
    }
    return text;
  }
  return gpu_->explain(call);
}

}  // namespace pgcore
