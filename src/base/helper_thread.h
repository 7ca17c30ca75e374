// What a thread does that helps with another's job.
#pragma once

#include <sched.h>

#include "base/util.h"

namespace pgcore {

// Polls, and lets any other thread have the core. False if `ready` has not come about by the time
// that waking from sleep, some 50 us, would be a small part of the wait.
template <class Ready>
bool stay_awake_until(Ready ready) {
  constexpr double kSeconds = 1e-3;
  for (double end = 0;; sched_yield()) {
    for (int left = 128; left > 0; --left, cpu_relax()) {
      if (ready()) return true;
    }
    if (end == 0) end = now() + kSeconds;
    if (now() > end) return false;
  }
}

}  // namespace pgcore
