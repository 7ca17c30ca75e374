#include "shm/bells.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace pgcore {

void Bells::sleep(double seconds, bool in_round, FunctionRef<bool()> ready) const {
  RankState& self = segment_.rank(topology_.index);
  const std::uint32_t heard = self.bell.load(std::memory_order_acquire);
  const auto count = [&](int change) {
    self.sleepers += change;
    if (in_round) {
      self.round_sleepers += change;
      group_.round_sleepers += change;
    }
  };
  count(1);
  Finally uncount([&] { count(-1); });
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (ready()) return;
  const timespec limit{time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
  syscall(SYS_futex, &self.bell, FUTEX_WAIT, heard, &limit, nullptr, 0);
}

void Bells::ring(int index) const {
  std::atomic<std::uint32_t>& bell = segment_.rank(index).bell;
  ++bell;
  syscall(SYS_futex, &bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bells::ring_round() const {
  for (int index = 0; index < topology_.local_size(); ++index) {
    if (segment_.rank(index).round_sleepers.load(std::memory_order_relaxed)) ring(index);
  }
}

void Bells::wake_all() const {
  for (int index = 0; index < topology_.local_size(); ++index) wake(index);
}

}  // namespace pgcore
