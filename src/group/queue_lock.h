// A blocking call's turn in its group.
#pragma once

#include "group/group.h"

namespace pgcore {

[[noreturn]] inline void refuse_nested_call(const Health& health) {
  fail(ErrorKind::Other, "this thread is already inside a collective on group \"", health.name(),
       "\": do not call the group from a signal handler");
}

// Holds the group's queue, for a scope.
class Group::QueueLock {
 public:
  // A queue that is lent is only for the steps of the call that holds it, and for their set-up.
  QueueLock(Group& group, const Call& call)
      : QueueLock(group, call.interrupt, call.lock,
                  call.follows || call.what == Collective::SetUp) {}
  QueueLock(Group& group, Interrupt interrupt, CallersLock* lock = nullptr, bool is_step = false)
      : group_(group), nested_(group.queue_.held_here()) {
    if (nested_) {
      if (is_step && std::exchange(group.lent_, false)) return;
      refuse_nested_call(group.health_);
    }
    bool interrupted = false;
    group.queue_.acquire(
        [&] {
          if (interrupted || !interrupt || !(interrupted = interrupt())) return;
          group.health_.fail_midway(Error(ErrorKind::Interrupt, ""));
        },
        lock);
    if (interrupted) {
      group.queue_.release();
      fail(ErrorKind::Interrupt, "interrupted");
    }
  }
  QueueLock(const QueueLock&) = delete;
  ~QueueLock() {
    if (nested_) {
      group_.lent_ = true;
    } else {
      group_.queue_.release();
    }
  }

 private:
  Group& group_;
  const bool nested_;
};

}  // namespace pgcore
