// Point-to-point messages: through a ring on this host, over the wire to other hosts. A message is
// a run of records, the first of which starts with its tag and shape. Any thread may call any
// method, but never with the interpreter's lock held.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "base/stopwatch.h"
#include "messages/matching.h"
#include "messages/ring.h"
#include "sync/waiter.h"

namespace pgcore {

class Mailbox final : public Progress {
 public:
  // `courier` takes over the asynchronous receives that are `undelivered`, and `note_reader` what
  // peers tell(). Both are called under the lock.
  using NoteReader = std::function<void(int source, const std::byte* note, std::size_t bytes)>;
  Mailbox(const Segment& segment, Health& health, Unreported& unreported,
          std::function<void(Message&)> courier, NoteReader note_reader);

  // Both start a checked message, and may complete it.
  void send(Message& message);
  void receive(Message& message);
  // Sends a few hundred bytes that need no receive, and that a rank which has left does not miss.
  // False if there is no room for them now.
  bool tell(int peer, const void* note, std::size_t bytes);
  // Withdraws a receive, unless it has matched.
  bool cancel(Message& message);
  // Ends an asynchronous receive with that error, unless it has matched.
  bool withdraw(Message& message, const Error& error);
  bool unmatched(const Message& message);
  // These read a pending message safely.
  int peer(const Message& message);
  std::string describe(const Message& message);

  // A record from another host.
  void deliver(int source, const std::byte* record, std::size_t bytes);

  bool advance(bool everywhere) override;
  // Breaks the group and throws if a pending message needs a rank that is gone, or has stalled.
  void inspect();
  bool sending() const { return sending_ != 0; }

  // Once the group is broken or closed: fails all that is pending, and touches no buffer
  // afterwards.
  void fail_pending();
  void stop();

 private:
  static constexpr std::size_t kMaxHead = sizeof(std::int64_t) + kMaxShapeBytes;
  // A byte of the head that the shape leaves free. It says that a parcel follows.
  static constexpr std::size_t kParcelMark = 2 * sizeof(std::int64_t) - 1;

  bool has_mail() const;
  bool advance_here(bool sends_too);
  // A failure halfway leaves a ring or a buffer in an unknown state, so it breaks the group. Only
  // an interrupt is passed on: the rest reaches callers through their messages.
  template <class F>
  void guarded(F action) {
    try {
      action();
    } catch (const std::exception&) {
      const Error error = current_error();
      health_.fail_midway(error);
      fail_all();
      if (error.kind == ErrorKind::Interrupt) throw;
    }
  }

  // These need the lock.
  bool push(Message& message);
  bool push_all();
  bool drain(int index);
  bool consume(int source, const std::byte* record, std::size_t bytes);
  Message& match(int source, std::int64_t tag, const View& shape, bool parcel);
  void refuse(Message& receiver, const Error& misfit);
  void hand_over(Message& receiver);
  void complete(Message& message);
  void keep_going(Message& message);
  void fail_all();
  template <class F>
  void for_each_under_way(F visit);
  template <class F>
  void for_each_pending(F visit);
  bool waits_for(int rank);
  std::vector<int> needed(const std::vector<int>& gone);
  std::optional<Error> find_failure(const std::vector<int>& gone, double time);
  std::string words(const Message& message) const;

  void serve();

  Health& health_;
  Unreported& unreported_;
  const Topology& topology_;
  const std::function<void(Message&)> courier_;
  const NoteReader note_reader_;
  std::vector<RingWriter> writers_;  // by index on this host
  std::vector<RingReader> readers_;

  std::mutex mutex_;
  std::map<int, std::deque<Message*>> sends_;  // by receiver; only the first is under way
  PostedReceives receives_;
  EarlyArrivals early_;
  std::vector<Message*> inflow_;  // by sender: where its next record goes
  std::atomic<int> sending_{0}, asynchronous_{0};
  Stopwatch clock_;
  double next_probe_ = 0;

  std::condition_variable work_;
  std::thread thread_;
};

}  // namespace pgcore
