// How every wait goes: spin, yield, then sleep, with an eye on the deadline, the peers, signals and
// incoming messages.
#pragma once

#include "call/call.h"
#include "sync/health.h"

namespace pgcore {

// Work that any waiting thread does on the side.
class Progress {
 public:
  // `everywhere` extends it to the other groups of this process. True if something moved.
  virtual bool advance(bool everywhere) = 0;

 protected:
  ~Progress() = default;
};

inline constexpr auto kUnknownRanks = [] { return std::vector<int>(); };

// What a wait is for.
struct Awaited {
  FunctionRef<bool()> ready;
  // Throws if the wait can never end. Called at each tick.
  FunctionRef<void()> inspect;
  // As in "call 7, barrier()". If empty, a long wait is neither shown nor warned of.
  FunctionRef<std::string()> describe;
  bool in_round = false;
  // The ranks that it still needs, or none if that is not known. It never blocks.
  FunctionRef<std::vector<int>()> missing = kUnknownRanks;
};

struct Waiter {
  // Peers and signals are looked at this often. It bounds how late a death is seen.
  static constexpr double kTick = 0.05;
  static constexpr double kWarnAfter = 30;

  // The seconds to sleep between two polls of other hosts, after that long with nothing to show. It
  // makes a wait 3% longer at most, and two threads at the longest take under 1% of a core.
  static double nap(double idle) { return std::clamp(idle / 32, 2e-5, 0.02); }

  // Polls for a few microseconds. True if `ready`.
  template <class Ready>
  bool spin(Ready ready) const {
    for (int left = oversubscribed ? 4 : 256; left > 0; --left) {
      if (ready()) return true;
      cpu_relax();
    }
    return false;
  }

  // False at the deadline. Throws if the group breaks, or with ErrorKind::Interrupt.
  bool block(const Awaited& awaited) const;

  Health& health;
  Progress& progress;
  bool oversubscribed;  // ranks outnumber cores, so spinning delays the very peer that is awaited
  double timeout;
  Interrupt interrupt;
  bool idles = false;  // its caller asked for no deadline, and needs no warning of a long wait
};

}  // namespace pgcore
