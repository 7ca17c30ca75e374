// Turns calls into launches of the kernels. It decides nothing that ranks could disagree on: the
// number of blocks follows from the call's signature and from numbers that are equal on all ranks.
#pragma once

#include <atomic>
#include <vector>

#include "call/call.h"
#include "call/signature.h"
#include "cuda/modules.h"
#include "cuda/spans.h"
#include "cuda/streams.h"

namespace pgcore::cuda {

// What set-up found. Python owns the memory, and keeps it while any kernel can use it.
struct Hardware {
  int device = kHost;
  int multiprocessors = 0;  // this rank's share of them
  bool dependent_launch = false;
  Peers workspace = {};  // null without peer memory
  Status* status = nullptr;
};

// A Group.empty buffer.
struct UserBuffer {
  const std::byte* data;
  std::size_t bytes;
  std::vector<std::uint64_t> address_at;  // where each rank has mapped this rank's
};

struct MnnvlBuffer {
  Peers peers = {};
  char* multicast = nullptr;
  u32* state = nullptr;
  std::size_t half_bytes = 0;
  bool collect = true;
  bool dependent_launch = true;
  std::uint64_t number = 0;  // tells a group's buffers apart, alike on all ranks
};

// A launch that a layer above has prepared, of a kernel written inside collective().
struct CustomLaunch {
  Function function;
  u32 blocks, threads;
  void* args;            // they start with a LaunchInfo, which is filled in here
  std::uint64_t digest;  // of what the ranks must agree on
};

// What the kernels of one call compare, and how long they wait.
struct Agreement {
  std::uint64_t digest;
  Summary summary;
  double timeout;
};

class Launcher {
 public:
  // Prepares the workspace. No peer may use it before every rank has returned from this.
  Launcher(int rank, int size, const Hardware& hardware);
  Launcher(const Launcher&) = delete;

  const Hardware& hardware() const { return hardware_; }
  // The most blocks of a launch that waits for peers. It is the same on all ranks.
  u32 max_blocks() const { return max_blocks_; }

  bool loaded(Variant variant) const { return modules_.loaded(variant); }
  void load(Variant variant, Module module);

  // The first must be the staging area of the workspace.
  void add_user_buffer(const UserBuffer& buffer) { user_buffers_.push_back(buffer); }
  void remove_user_buffer(const std::byte* data);

  // Puts `stream` behind the group's earlier work. Call it before each call's launches.
  void follow(Stream stream, const Capture& capture) { order_.follow(stream, capture, graphs_); }
  // The stream of the last call outside a graph, and how many graphs with our kernels exist. The
  // counter is never freed, and is null until the first capture.
  Stream last_stream() const { return order_.last_stream(); }
  const std::atomic<int>* graphs() const { return graphs_.counter(); }
  GraphCount& graph_count() { return graphs_; }
  LaunchInfo launch_info(const Agreement& agreement) const;

  // The most bytes that one launch takes.
  std::size_t oneshot_capacity() const;
  std::size_t twoshot_capacity() const;

  // These take any size, in several launches where it needs them.
  void oneshot(const Call& call, const Agreement& agreement);
  void twoshot(const Call& call, const Agreement& agreement);
  void pull(const Call& call, const Agreement& agreement);
  void mnnvl(const Call& call, const Agreement& agreement, const MnnvlBuffer& buffer);
  // These are one launch.
  void stream(const Call& call, const Agreement& agreement);
  void parts(const Call& call, const Agreement& agreement);
  void custom(const Call& call, const Agreement& agreement);
  // Writes the call's outputs from a finished sum. It involves no peer.
  void local(const Call& call, const std::byte* sum);

  // The packs in the longest part, or in all for an all-reduce. It must not pass kMaxPacks.
  static std::size_t packs(const Call& call, int size);
  // Whether a buffer has room for one token of each rank.
  bool mnnvl_fits(const Call& call, const MnnvlBuffer& buffer) const;

 private:
  struct Grid {
    u32 workers, threads;
  };

  ReduceArgs reduce_args(const Call& call, const Agreement& agreement, std::size_t start,
                         std::size_t bytes) const;
  template <class Launch>
  void in_pieces(const Call& call, const Agreement& agreement, std::size_t most_packs,
                 Launch launch);
  Grid lamport_grid(const ReduceArgs& args, u32 grain) const;
  Grid stream_grid(ReduceArgs& args) const;
  u32 chunk_unit(const ReduceArgs& args) const;
  void launch(Kernel kernel, const Call& call, u32 blocks, u32 threads, void* args);
  void launch(Function function, const Call& call, u32 blocks, u32 threads, void* args);
  const UserBuffer* home_of(const View& in) const;
  void launch_lamport(Kernel kernel, const Call& call, ReduceArgs& args, u32 grain);
  void launch_stream(const Call& call, ReduceArgs args, const UserBuffer* home);
  MappedArgs mapped_args(const ReduceArgs& reduce, const UserBuffer* home, u32 workers) const;

  const int rank_, size_;
  const Hardware hardware_;
  const u32 max_blocks_, max_threads_;
  Modules modules_;
  std::vector<UserBuffer> user_buffers_;
  StreamOrder order_;
  GraphCount graphs_;
};

}  // namespace pgcore::cuda
