// Whether a group still works, where each rank is, and the words for when it does not.
// Any thread may call any method.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "sync/journal.h"
#include "sync/wakeups.h"
#include "sync/wire.h"

namespace pgcore {

enum class Presence : std::uint32_t {
  Here,
  Closed,   // closed the group, or exited in good order
  Crashed,  // exited on an error
  Died,     // ended with no word
};

// Why a group broke, once it is GroupState::kBroken. Safe for any bits.
Error recorded_failure(const GroupState& state);

class Health {
 public:
  Health(std::string name, const Topology& topology, const Segment& segment, Wire& wire, Log& log);

  const std::string& name() const { return name_; }
  const Topology& topology() const { return topology_; }
  const Wakeups& wakeups() const { return wakeups_; }
  Wire& wire() const { return wire_; }
  Log& log() const { return log_; }
  Journal& journal() { return journal_; }
  const Journal& journal() const { return journal_; }

  bool forked() const { return process_ != this_process(); }
  bool closed() const { return closed_.load(std::memory_order_acquire); }
  bool broken() const { return closed() || state_.phase.load(std::memory_order_acquire); }

  // Throws if the group is broken or closed, or belongs to the parent of this process.
  void check() const {
    if (forked() || broken()) throw failure();
  }
  Error failure() const;

  // Breaks the group on all ranks. The first cause stands.
  void fail(const Error& cause, bool tell_other_hosts = true);
  // Breaks the group, and throws what broke it.
  [[noreturn]] void raise(const Error& cause);
  // Breaks the group because this rank left a call halfway, with that error.
  void fail_midway(const Error& cause);
  // The same for a call that close() has cut short, when nothing else can break the group any more.
  // The peers must know: the caller has its buffers back, and they may still be reading them.
  void fail_closed_call();

  // Publishes the call that this rank starts. These numbers count every meeting of the ranks,
  // set-up's too; those that users see are the journal's.
  void enter(std::uint64_t number, bool kernel) {
    self_.call.store(number * 2 + kernel, std::memory_order_release);
  }
  // The number of the last call that a rank on this host started.
  std::uint64_t call_of(int rank) const {
    return state(rank).call.load(std::memory_order_acquire) / 2;
  }
  // Whether a rank on this host has left that call behind, or given it to a kernel.
  bool passed(int rank, std::uint64_t number) const {
    return state(rank).call.load(std::memory_order_acquire) > number * 2;
  }

  // What a rank has said of itself: one load, and never Presence::Died on this host.
  Presence declared_presence(int rank) const;
  Presence presence(int rank) const;
  bool gone(int rank) const { return presence(rank) != Presence::Here; }
  // Those of `ranks` that are gone. It also asks after those on other hosts, for a later answer.
  std::vector<int> probe(const std::vector<int>& ranks) const;
  static constexpr double kProbeEvery = 0.5;  // seconds, while a message waits for them
  // The ranks on other hosts that left before they had made that call.
  std::vector<int> left_before(std::uint64_t number) const;
  void note_departure(int remote_rank, Presence presence, std::uint64_t calls,
                      const std::string& exit_error);

  // Fails this rank's calls from now on. `exit_error` is empty, or the error that it exits on.
  void close(const std::string& exit_error);
  // Tells this host that this rank has left.
  void depart();

  // `during` names the wait, as in "call 7, barrier()".
  Error peer_error(const std::vector<int>& ranks, const std::string& during) const;
  Error timeout_error(const std::vector<int>& ranks, const std::string& during,
                      double seconds) const;
  // Each local rank's last call, one line for each distinct one.
  std::string last_calls() const;

 private:
  struct Departure {
    Presence presence;
    std::uint64_t calls;
    std::string exit_error;
  };

  RankState& state(int rank) const { return segment_.rank(topology_.index_of[rank]); }
  std::string exit_error(int rank) const;
  void record(const Error& cause, bool tell_other_hosts);

  const std::string name_;
  const Topology& topology_;
  const Segment& segment_;
  Wire& wire_;
  Log& log_;
  GroupState& state_;
  RankState& self_;
  const Wakeups wakeups_;
  Journal journal_;
  const std::uint64_t process_ = this_process();
  std::atomic<bool> closed_{false};
  std::atomic<int> recording_{0};  // threads in record()
  std::string exit_error_;         // written before `closed_`

  mutable std::mutex mutex_;
  std::map<int, Departure> departures_;  // of ranks on other hosts
};

}  // namespace pgcore
