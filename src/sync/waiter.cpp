#include "sync/waiter.h"

#include <sched.h>

#include "base/stopwatch.h"
#include "sync/shown_wait.h"
#include "sync/whereabouts.h"

namespace pgcore {

namespace {

// Waking from a futex takes some 50 us, so a wait stays awake until that is a small part of it.
constexpr double kAwake = 1e-3;
constexpr double kAwakeWhenOversubscribed = 2e-4;

// A yield to a busy process costs its whole time slice. So after one that took this long, waits do
// without for a multiple of the time lost: they spin briefly if each rank has a core, and then
// sleep.
constexpr double kSlowYield = 1e-3;
constexpr double kNoYieldFactor = 30, kLongestNoYield = 1;
constexpr double kAwakeWithoutYield = 2e-4;
std::atomic<double> g_no_yield_until{0};

void yield_from(double time) {
  sched_yield();
  if (const double lost = now() - time; lost > kSlowYield) {
    g_no_yield_until.store(time + lost + std::min(kNoYieldFactor * lost, kLongestNoYield),
                           std::memory_order_relaxed);
  }
}

// The checks that a long wait makes at each tick.
class Watch {
 public:
  Watch(const Waiter& waiter, const Awaited& awaited)
      : waiter_(waiter), awaited_(awaited), shown_(waiter.health.journal()) {}

  double start() const { return start_; }
  double seconds_left(double most = Waiter::kTick) {
    return std::clamp(waiter_.timeout - clock_.seconds(), 0.0, most);
  }

  // False at the deadline.
  bool look() {
    if (waiter_.interrupt && waiter_.interrupt()) fail(ErrorKind::Interrupt, "interrupted");
    awaited_.inspect();
    const double waited = clock_.seconds();
    if (waited >= waiter_.timeout) return false;
    if (waited >= Waiter::kTick) tell(waited);
    return true;
  }

 private:
  void tell(double waited) {
    const std::string call = awaited_.describe();
    if (call.empty()) return;
    const std::vector<int> ranks = awaited_.missing();
    shown_.show(call, ranks, waited);
    if (waiter_.idles || waited < Waiter::kWarnAfter || std::exchange(warned_, true)) return;
    const Health& health = waiter_.health;
    health.log().warn(cat("rank ", health.topology().rank, " has waited ", Waiter::kWarnAfter,
                          " s for ", ranks.empty() ? "" : name_ranks(ranks) + " in ", call,
                          health.last_calls(), trace_wait(health.journal(), ranks)),
                      waiter_.interrupt != nullptr);
  }

  const Waiter& waiter_;
  const Awaited& awaited_;
  const double start_ = now();
  Stopwatch clock_;
  ShownWait shown_;
  bool warned_ = false;
};

}  // namespace

bool Waiter::block(const Awaited& awaited) const {
  Watch watch(*this, awaited);
  const double start = watch.start();
  const bool yields = start >= g_no_yield_until.load(std::memory_order_relaxed);
  // Nothing wakes a wait for other hosts, so it naps between polls, and looks only at the ticks.
  const bool polls = health.topology().host_count() > 1;
  const double awake = std::min(oversubscribed && !polls ? kAwakeWhenOversubscribed
                                : yields                 ? kAwake
                                                         : kAwakeWithoutYield,
                                timeout);
  double awake_until = start + awake, next_look = polls ? start + kTick : awake_until;
  bool everywhere = false;  // from the first tick on
  for (;;) {
    bool moved = progress.advance(everywhere);
    if (awaited.ready()) return true;
    if (health.broken()) {
      if (awaited.ready()) return true;
      throw health.failure();
    }
    const double time = now();
    everywhere |= time >= awake_until;
    if (time >= next_look || (time >= awake_until && (!polls || watch.seconds_left() == 0))) {
      if (!watch.look()) return awaited.ready();
      next_look = time + kTick;
      moved |= progress.advance(everywhere = true);
    }
    if (moved) {
      awake_until = time + awake;
    } else if (time >= awake_until || (oversubscribed && !yields)) {
      double seconds = time < awake_until ? awake_until - time : watch.seconds_left();
      if (polls) seconds = std::min(seconds, nap(time + awake - awake_until));
      health.wakeups().sleep(seconds, awaited.in_round, [&] {
        moved = progress.advance(false);
        return moved || awaited.ready() || health.broken();
      });
      if (moved) awake_until = now() + awake;
    } else {
      if (yields) yield_from(time);
      if (!oversubscribed)
        spin([&] { return awaited.ready() || (moved = progress.advance(false)); });
      if (moved) awake_until = time + awake;
    }
  }
}

}  // namespace pgcore
