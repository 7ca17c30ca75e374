// Collectives across hosts. In each step the ranks of a host fill its outbox, the first of them
// exchanges it with the other hosts, and all read the inbox. A rank without shared memory is a host
// of its own.
#pragma once

#include "core/buffer.h"
#include "shm/local_route.h"

namespace pgcore {

class HostsRoute final : public Route {
 public:
  HostsRoute(const Segment& segment, const Topology& topology, Team& team, LocalRoute& local,
             const Wire& wire);

  std::size_t capacity() const override;
  std::byte* outbox(std::size_t bytes) override;
  void meet(Turn& turn, std::size_t bytes) override;
  const std::byte* inbox(int rank) const override;

  void allgatherv(Turn& turn, const std::byte* in, std::byte* out, Parts parts) override;
  void alltoallv(Turn& turn, const std::byte* in, std::byte* out, Traffic traffic) override;
  void allreduce(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
                 std::size_t bytes) override;
  void reduce_scatter(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
                      Parts parts) override;

  Algorithm choose(DType dtype, std::size_t bytes) const override;

  // Whether the backend may still write to the inbox.
  bool exchange_pending() const { return pending_; }

 private:
  const std::byte* record(int rank) const;
  std::size_t records_bytes() const { return topology_.widest * record_; }
  // meet(), with work for this host's ranks while it travels. That work may use the second half of
  // the outbox, and is left out if they already disagree.
  void meet_while(Turn& turn, FunctionRef<void()> local_work);
  // meet(), with `bytes` more from each host, at most `rider_room_`. `fill` writes them after the
  // records in the outbox, and they lie after each host's records in the inbox.
  void meet_with_rider(Turn& turn, std::size_t bytes, FunctionRef<void()> fill);
  // The parts of these two.
  bool meet_on_host(Turn& turn);
  void start_meeting(Turn& turn, std::size_t rider_bytes);
  void finish_meeting(Turn& turn);
  void meet_once(Turn& turn) {
    if (!turn.met) meet(turn, 0);
  }
  // Sends the outbox as send_sizes_ says, and fills the inbox as recv_sizes_ says.
  void exchange(Turn& turn, Wire::Pattern pattern);
  // Its halves, without the rounds, at that offset in both boxes. Only the first rank acts.
  void start_exchange(Turn& turn, Wire::Pattern pattern, std::size_t offset);
  void finish_exchange(Turn& turn);
  template <class F>
  void use_wire(Turn& turn, F action);

  void oneshot(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
               std::size_t total);
  void twoshot(Turn& turn, const Reduction& reduction, const std::byte* in, std::byte* out,
               std::size_t total);

  // Reduces `count` elements at `offset` of every rank's inbox, host by host.
  void reduce_inboxes(const Reduction& reduction, std::size_t offset, std::size_t count,
                      std::byte* out);
  // Leaves this host's partial result in the outbox, complete by the next exchange.
  void reduce_locally(Turn& turn, Reduction reduction, const std::byte* in, std::size_t count,
                      std::size_t offset = 0);
  // Finishes a reduction from one partial result for each host, `stride` bytes apart.
  void reduce_partials(Reduction reduction, const std::byte* first, std::size_t stride,
                       std::size_t count, std::byte* out);

  const Topology& topology_;
  Team& team_;
  LocalRoute& local_;
  std::byte* const outbox_;
  std::byte* const inbox_;
  const std::size_t hosts_;
  const std::size_t record_;  // one rank's bytes in meet()
  const std::size_t rider_room_;
  const std::size_t budget_;  // the most that one exchange puts in a box; two fit
  std::vector<std::size_t> send_sizes_, recv_sizes_;
  std::vector<const std::byte*> sources_;
  bool pending_ = false;
};

}  // namespace pgcore
