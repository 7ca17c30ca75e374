// Waiting on the host for what no futex announces: a GPU, or a call that has no deadline.
#pragma once

#include <future>

#include "base/error.h"
#include "base/process.h"
#include "base/stopwatch.h"
#include "call/call.h"

namespace pgcore::cuda {

// Not at all at first, and for longer as a wait goes on. False if it did not sleep.
inline bool nap(double waited) {
  if (waited < 200e-6) return false;
  std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 16, 2e-3)));
  return true;
}

// `ready` is told how long it has been. False after `seconds`.
template <class Ready>
bool poll_until(Ready ready, double seconds, Interrupt interrupt) {
  for (Stopwatch clock;;) {
    const double waited = clock.seconds();
    if (ready(waited)) return true;
    if (waited >= seconds) return false;
    if (nap(waited) && interrupt && interrupt()) fail(ErrorKind::Interrupt, "interrupted");
  }
}

// On a thread that nobody joins, so it may never end.
template <class F>
std::future<void> run_apart(F function) {
  std::packaged_task<void()> task(std::move(function));
  std::future<void> end = task.get_future();
  start_thread(std::move(task)).detach();
  return end;
}

template <class Future>
bool has_ended(const Future& end) {
  return end.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace pgcore::cuda
