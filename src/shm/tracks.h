// Running a call on several tracks, each on a thread of its own.
//
// Only the calling thread watches the deadline, the peers and signals. The others wait until their
// round is complete or the group breaks.
#pragma once

#include <memory>

#include "base/threads.h"
#include "shm/track.h"

namespace pgcore {

class Tracks {
 public:
  // Shorter strips would be mostly waiting. It is a multiple of every dtype's size.
  static constexpr std::size_t kUnit = 1 << 10;
  using Body = FunctionRef<void(const ActiveCall& active, Track& track, Strip strip)>;

  explicit Tracks(Rounds& rounds) : rounds_(rounds), first_(rounds) {}

  // Its rounds are the group's own.
  Track& first() { return first_; }

  // Divides `length` among that many tracks. Both are the same on all ranks, which have agreed on
  // the call unless there is one track. `body` is as Body, and as in run_on_threads.
  template <class F>
  void run(const ActiveCall& active, int count, std::size_t length, const F& body) {
    if (count == 1) return body(active, first_, Strip{0, length});
    run_on_threads(count, [work = divide(active, count, length), body](int thread, int threads) {
      work.take_part(thread, threads, body);
    });
  }

 private:
  struct alignas(kApart) Further {
    Further(const Rounds& first, int number) : rounds(first, number), track(rounds) {}

    Rounds rounds;
    Track track;
    alignas(kApart) std::atomic<std::uint64_t> finished{0};  // the last job that it has
  };

  // All that a helper needs, so that it reads nothing else that the caller has just written.
  struct Work {
    ActiveCall active;
    Tracks& tracks;
    const std::unique_ptr<Further>* further;
    std::uint64_t job;
    std::size_t length;
    int count;

    void take_part(int thread, int threads, Body body) const;
  };

  Work divide(const ActiveCall& active, int count, std::size_t length);
  void await_helpers(const ActiveCall& active, int count) const;

  Rounds& rounds_;
  Track first_;
  std::vector<std::unique_ptr<Further>> further_;
  std::uint64_t job_ = 0;
};

}  // namespace pgcore
