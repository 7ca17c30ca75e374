// Waiting for a group's device work, and ending it.
#include "cuda/copies.h"
#include "cuda/dispatcher.h"
#include "cuda/waits.h"
#include "sync/waiter.h"
#include "sync/whereabouts.h"

namespace pgcore::cuda {

// Our kernels end by themselves, and NCCL's when the group breaks, unless they are torch's.
void Dispatcher::drain(Interrupt interrupt) {
  const int device = launcher_->hardware().device;
  const OnDevice on(device);
  Stopwatch clock;
  bool warned = false;
  const auto pause = [&] {
    const double waited = clock.seconds();
    if (!nap(waited)) return;
    if (interrupt && interrupt()) {
      const Error interruption(ErrorKind::Interrupt, "interrupted");
      health_.fail_midway(interruption);
      throw interruption;
    }
    if (waited > Waiter::kWarnAfter && !std::exchange(warned, true)) {
      health_.log().warn(
          cat("rank ", health_.topology().rank, " has waited ", Waiter::kWarnAfter,
              " s for its CUDA calls", health_.last_calls(), trace_wait(health_.journal(), {})),
          true);
    }
    if (!nccl_) return;
    if (const double timeout = nccl_->graph_timeout(); timeout >= 0 && has_graphs()) {
      nccl_->inspect("a CUDA graph with NCCL calls", waited, timeout);
    }
    health_.check();
  };

  while (!is_idle(launcher_->last_stream())) pause();
  for (Stream stream : post_.take_streams()) {
    while (!Capture(stream) && !is_idle(stream)) pause();
  }
  while (post_.sending() && !health_.broken()) pause();
  // A graph may be replayed on any stream, and only a blocking call waits for them all.
  if (has_graphs()) {
    std::future<void> idle = synchronize_apart(device);
    while (!has_ended(idle)) pause();
    idle.get();
  }
}

void Dispatcher::synchronize(Interrupt interrupt, Stream current) {
  if (!settings_) return;
  if (const OnDevice on(device()); Capture(current) || Capture(launcher_->last_stream())) {
    refuse_capture("synchronize()", "it waits on the host");
  }
  try {
    drain(interrupt);
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
    throw;
  }
  check();
}

void Dispatcher::close(bool finish, Interrupt interrupt) {
  bool finished = false;
  Finally stop([&] {
    post_.stop(!finished);
    if (nccl_) nccl_->stop(!finished);
    if (!monitor_) return;
    monitor_->check_and_warn();
    if (!finished) monitor_->abort();
    monitor_->stop();
  });
  if (!ready_ || !finish || health_.broken()) return;
  // The peers need this rank's kernels to run to their end.
  try {
    drain(interrupt);
    finished = true;
  } catch (const std::exception&) {
    if (current_error().kind == ErrorKind::Interrupt) throw;
  }
}

}  // namespace pgcore::cuda
