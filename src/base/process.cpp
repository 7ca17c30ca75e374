#include "base/process.h"

#include <pthread.h>
#include <signal.h>

#include <random>

namespace pgcore {

namespace {

std::uint64_t draw_identity() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random();
}

std::uint64_t first_identity() {
  pthread_atfork(nullptr, nullptr, [] { g_process = draw_identity(); });
  return draw_identity();
}

}  // namespace

std::atomic<std::uint64_t> g_process{first_identity()};

void with_signals_blocked(FunctionRef<void()> action) {
  sigset_t all, before;
  sigfillset(&all);
  // A fault while its signal is blocked ends the process with no handler run, and so no traceback.
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  Finally restore([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  action();
}

}  // namespace pgcore
