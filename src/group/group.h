// A process group: the one implementation behind Python and C++ callers. No method may be called
// with the interpreter's lock held, since each can wait for a thread that needs it; except run(),
// if the call has a way to release it.
#pragma once

#include <limits>
#include <memory>

#include "cuda/owner.h"
#include "group/queue.h"
#include "messages/mailbox.h"
#include "net/net_route.h"

namespace pgcore {

namespace cuda {
class Dispatcher;
}

inline constexpr double kForever = std::numeric_limits<double>::infinity();

struct GroupOptions {
  std::string name;
  int rank = 0;
  std::vector<int>
      hosts;  // for each rank, a label that the ranks which share `mapping` have in common
  std::shared_ptr<SharedMemory> mapping;  // of Segment::bytes() or more, claimed by this rank
  std::shared_ptr<Transport> transport;   // to the other hosts, if there are any
  std::shared_ptr<Log> log;
  double timeout = kForever;
  bool oversubscribed = false;   // see Waiter
  std::size_t oneshot_max = 0;   // bytes; the same on all ranks
  std::size_t message_cost = 0;  // likewise; see Costs
};

class Group final : private cuda::Owner {
 public:
  explicit Group(GroupOptions options);
  ~Group();

  const Topology& topology() const { return topology_; }
  Health& health() override { return health_; }
  Link& link() { return link_; }
  cuda::Dispatcher& gpu() { return *gpu_; }
  // The number of the last collective that this rank started.
  std::uint64_t calls() const { return calls_.load(std::memory_order_relaxed); }
  double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }

  // Collectives. A call with bad arguments meets its peers as a refusal, and then throws.
  void run(Call& call);
  void run(Call& call, const Sequel& sequel);
  // Queues a call on host memory, and runs one on device memory. Bad arguments throw at once, and
  // leave `work` in the queue as their refusal.
  void submit(QueuedCall& work);

  // Messages. Unless they are `asynchronous`, they are complete on return. One that throws is not
  // pending.
  void send(Message& message);
  void receive(Message& message);
  // Ends a receive that has matched nothing, with a Timeout error if it has `expired`.
  bool withdraw(Message& message, bool expired = false);

  // Throw the operation's error, or a Timeout error that leaves it pending. With a negative
  // `timeout` the operation's own deadline applies.
  void wait(QueuedCall& work, double timeout, Interrupt interrupt);
  void wait(Message& message, double timeout, Interrupt interrupt);
  // The same, but the call's own error is left for synchronize().
  void await(QueuedCall& work, double timeout, Interrupt interrupt);
  // For a caller that waits for queued calls by other means.
  void hurry() { queue_.hurry(); }

  // Waits for queued calls, sends and device work, and throws the first error that no wait has.
  // It refuses to while `current_stream`, the caller's on the group's GPU, is being captured.
  void synchronize(Interrupt interrupt, void* current_stream = nullptr);
  void abort(const std::string& reason);
  // Finishes queued calls and sends, and fails the rest. `exit_error` is empty, or the error that
  // this process is exiting on; nothing is finished then.
  void close(const std::string& exit_error, Interrupt interrupt);

  // The route that a call would take.
  std::string explain(Call& call);
  // Collective: all local ranks add the same mapping, which has one equal part for each.
  void add_shared(const std::shared_ptr<SharedMemory>& mapping);

 private:
  class QueueLock;

  double timeout(const Call& call) const override { return or_default(call.timeout); }
  std::uint64_t announce(const Call& call) override;
  void agree(const Call& call) override;
  void agree_locally(const Call& call) override;
  void run_on_host(Call& call) override;
  bool meet_or_run_on_host(Call& call, bool able, View& shape) override;
  bool peer_skips_meeting(const Call& call) override;
  bool tell(int peer, const void* note, std::size_t bytes) override {
    return mailbox_.tell(peer, note, bytes);
  }
  void take_mail() override { mailbox_.advance(false); }
  void lend_queue(FunctionRef<void()> action) override;

  double or_default(double seconds) const { return seconds < 0 ? timeout() : seconds; }
  Waiter waiter(double timeout, Interrupt interrupt, bool idles = false) {
    return {health_, mailbox_, oversubscribed_, timeout, interrupt, idles};
  }
  std::uint64_t take_number(bool kernel);
  ActiveCall start_call(const Call& call);
  template <class F>
  void take_steps(ActiveCall& active, const std::optional<Error>& late_refusal, F steps);
  void check_or_refuse(Call& call);
  void execute(Call& call);
  void execute_queued(QueuedCall& work);
  bool await(Message& message, double timeout, Interrupt interrupt, bool idles = false);
  void await_blocking(Message& message);
  void await_sends(Interrupt interrupt);

  const Topology topology_;
  Link link_;
  const std::shared_ptr<Log> log_;
  const Segment segment_;
  const bool oversubscribed_;
  std::atomic<double> timeout_;
  Health health_;
  Rounds rounds_;
  SharedBuffers shared_;
  LocalRoute local_;
  std::unique_ptr<NetRoute> net_;
  Route& route_;
  std::unique_ptr<cuda::Dispatcher> gpu_;
  Unreported unreported_;
  Queue queue_;
  Mailbox mailbox_;
  std::atomic<bool> closing_{false};

  // These belong to whoever holds the queue.
  std::atomic<std::uint64_t> calls_{0};
  std::uint64_t history_ = 0;  // a digest of the calls that only this host has checked
  std::vector<std::size_t> offsets_;
  bool lent_ = false;
};

// A forked child never frees its parent's group: the threads and locks in it are not the child's.
inline std::shared_ptr<Group> make_group(GroupOptions options) {
  return {new Group(std::move(options)), [](Group* group) {
            if (!group->health().forked()) delete group;
          }};
}

}  // namespace pgcore
