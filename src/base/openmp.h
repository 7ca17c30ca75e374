// The OpenMP runtime that the process has loaded. GNU's, LLVM's and Intel's all have these entries.
#pragma once

#include <vector>

#include "base/util.h"

namespace pgcore {

class OpenMp {
 public:
  // Null if there is none. It takes microseconds to find that out.
  static const OpenMp* find();

  // Follows OMP_NUM_THREADS and torch.set_num_threads. It is 1 inside a parallel region.
  int team_size() const { return in_parallel_() ? 1 : max_threads_(); }
  // The CPUs of OMP_PLACES. With those, the runtime binds the main thread to only one of them.
  std::vector<int> places() const;

  // False in a forked child: GNU's runtime would wait there for its parent's threads.
  static bool can_run();
  // Calls `member(argument)` on each thread of the team. It must not throw.
  void run(void (*member)(void*), void* argument) const { parallel_(member, argument, 0, 0); }
  // For a member.
  int thread_index() const { return thread_index_(); }
  int thread_count() const { return thread_count_(); }

 private:
  bool load();

  void (*parallel_)(void (*)(void*), void*, unsigned, unsigned);
  int (*in_parallel_)(), (*max_threads_)(), (*thread_count_)(), (*thread_index_)();
  int (*place_count_)(), (*place_size_)(int);
  void (*place_cpus_)(int, int*);
};

}  // namespace pgcore
