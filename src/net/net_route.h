// Collectives across hosts. A rank without shared memory is a host of its own.
//
// Each begins with a Meeting. A small call's data rides with that; a large call's then goes through
// the Pipeline, where every rank of a host carries a share. Costs says which is which.
#pragma once

#include "net/costs.h"
#include "net/pipeline.h"
#include "shm/local_route.h"

namespace pgcore {

class NetRoute final : public Route {
 public:
  // `message_cost` is for Costs, and the same on all ranks.
  NetRoute(Link& link, const Topology& topology, Rounds& rounds, LocalRoute& local,
           std::size_t message_cost);

  std::size_t capacity() const override { return meeting_.capacity(); }
  std::byte* outgoing(std::size_t) override { return shown_.data(); }
  void meet(ActiveCall& active, std::size_t bytes) override;
  const std::byte* incoming(int rank) const override { return incoming_[rank]; }

  void allgatherv(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts) override;
  void alltoallv(ActiveCall& active, const std::byte* in, std::byte* out, Traffic traffic) override;
  void allreduce(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                 std::byte* out, std::size_t bytes) override;
  void reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                      std::byte* out, Parts parts) override;

  Algorithm choose(DType dtype, std::size_t bytes) const override;

  // While no other thread is in a call. None can follow.
  void close() {
    meeting_.give_up();
    pipeline_.give_up();
  }

 private:
  struct Span {
    const std::byte* data;
    std::size_t bytes;
  };
  // One all-reduce, or with a root one reduce.
  struct Sum {
    const Reduction& reduction;
    const std::byte* in;
    std::byte* out;
    std::size_t count;
    int root;  // or Packet::kEveryone

    bool rooted() const { return root != Packet::kEveryone; }
  };

  // The rank of that host that deals with `rank`: it gets its part of a gather for the whole host,
  // and sends it the host's partial result. On its own host, that is `rank` itself.
  int porter(int host, int rank) const;
  int next_host(std::size_t step) const { return (topology_.host + step) % hosts_; }
  // About the most ranks on other hosts that have one porter. It is the same on all ranks.
  std::size_t porter_load() const { return ceil_div(topology_.size, narrowest_) - 1; }
  bool fits(std::size_t for_a_host, std::size_t for_a_rank) const;
  // Checks that packets came from `count` ranks, and that each is as long as it should be.
  void check_packets(std::size_t count, FunctionRef<std::size_t(const Packet&)> bytes) const;
  // Each rank of this host gives each other at most `longest` bytes, in steps. After each, `take`
  // finds in `sources_` what they gave from that offset on, at most `most` bytes.
  void trade_locally(ActiveCall& active, std::size_t longest, FunctionRef<Span(int index)> give,
                     FunctionRef<void(std::size_t offset, std::size_t most)> take);

  void broadcast(ActiveCall& active, const std::byte* in, std::byte* out, std::size_t bytes,
                 int root);
  void pipe_broadcast(ActiveCall& active, const std::byte* in, std::byte* out, std::size_t bytes,
                      int root);
  void pipe_allgather(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts);
  void pipe_allgather_alone(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts);
  // Whether parts of that length are gathered by doubling, which sends fewer and longer messages.
  bool doubles(std::size_t longest) const;
  // Gathers each rank's part into `out`, unless that is null, in log2(hosts) steps.
  void gather_by_doubling(const ActiveCall& active, Lane& lane, const std::byte* ours,
                          std::byte* out, Parts parts);
  // Each rank gives each at most `longest` bytes, and takes theirs into those parts of `out`.
  void pipe_pairs(ActiveCall& active, FunctionRef<Span(int rank)> give, std::byte* out, Parts taken,
                  std::size_t longest, bool in_place);

  // Hosts exchange partial results of this many bytes an element, and finish them by this step.
  std::size_t partial_size(DType dtype) const;
  Reduction last_step(Reduction reduction) const;
  // The first crossing of an all-reduce that rides, and the second of one in two shots.
  Ride first_shot(Algorithm algorithm, const Sum& sum) const;
  Ride second_shot(const Sum& sum) const;
  // What a host reads and copies to finish an all-reduce.
  double finishing_cost(Algorithm algorithm, const Sum& sum) const;
  // The cost of an all-reduce with the meeting, or infinity if it does not fit; and after it.
  double riding_cost(Algorithm algorithm, const Sum& sum) const;
  double piped_cost(Algorithm algorithm, const Sum& sum) const;
  Algorithm choose(const Sum& sum) const;
  // The first part of a meeting, which leaves the host's partial result with its leader.
  bool collect_partial(ActiveCall& active, const Reduction& reduction, const std::byte*& data,
                       std::size_t count);
  // Finishes a reduction from one packet of each host.
  void reduce_packets(const Reduction& reduction, std::size_t count, std::byte* out);
  void ride_oneshot(ActiveCall& active, const Sum& sum);
  void ride_twoshot(ActiveCall& active, const Sum& sum);
  void pipe_allreduce(ActiveCall& active, const Sum& sum, Algorithm algorithm);
  void pipe_reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                           std::byte* out, Parts parts);

  const Topology& topology_;
  Rounds& rounds_;
  LocalRoute& local_;
  const std::size_t hosts_;
  const Costs costs_;
  Meeting meeting_;
  Pipeline pipeline_;
  int narrowest_;  // the fewest ranks on one host
  // For each rank of this host, those whose porter it is: itself, and then by the nearest host.
  std::vector<std::vector<int>> carried_;
  std::size_t most_carried_ = 0;
  const Buffer shown_;
  std::byte *const partial_, *const share_;  // of a reduction that rides
  std::vector<const std::byte*> incoming_, sources_;
  std::vector<std::size_t> sent_, received_;  // offsets, by rank
};

}  // namespace pgcore
