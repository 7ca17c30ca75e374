#include "cuda/launcher.h"

#include <cstddef>
#include <cstring>

#include "call/rules.h"
#include "cuda/traffic.h"

namespace pgcore::cuda {
namespace {

// Close to the wrap-around, so that every job, and every test, crosses it early.
constexpr u32 kFirstEpoch = -200;

// In packs, and the best powers of two on an H200. A Lamport kernel gets a worker for each grain.
constexpr u32 kOneShotGrain = 256, kTwoShotGrain = 512;
// From here on, reading mapped inputs saves more than waiting for their addresses costs.
constexpr std::size_t least_mapped_bytes(int ranks) { return ranks == 2 ? 2 << 20 : 1 << 20; }

// The bytes that an all-reduce may not be cut within.
std::size_t unit_bytes(const Call& call) {
  return call.fusion.active() ? call.fusion.hidden * itemsize(call.in.dtype) : kPackBytes;
}

// A token is a row. Those of a plain call may be cut, so the long ones are.
u32 token_packs(const Call& call) {
  if (call.fusion.active()) return packs_in(unit_bytes(call));
  constexpr std::size_t kLongest = 1024;
  const std::size_t row = call.in.ndim ? call.in.shape[call.in.ndim - 1] : 1;
  return std::clamp<std::size_t>(packs_in(row * itemsize(call.in.dtype)), 1, kLongest);
}

void fill(void* words, u32 value, std::size_t bytes) {
  PG_CUDA(cuMemsetD32Async, words, value, bytes / sizeof value, nullptr);
}

}  // namespace

Launcher::Launcher(int rank, int size, const Hardware& hardware)
    : rank_(rank),
      size_(size),
      hardware_(hardware),
      max_blocks_(std::clamp<int>(hardware.multiprocessors, 2, kMaxWorkers)),
      max_threads_(max_threads(size)) {
  const OnDevice on(hardware.device);
  if (hardware.workspace.base) {
    char* mine = hardware.workspace.base + rank * hardware.workspace.stride;
    fill(mine, 0, kLamportOffset);
    fill(mine, kFirstEpoch, offsetof(Control, epoch) + sizeof(u32));
    fill(mine + kLamportOffset, kSentinel, 2 * kLamportStageBytes);
    fill(mine + kPairsOffset, 0, kWorkspaceBytes - kPairsOffset);
    PG_CUDA(cuStreamSynchronize, nullptr);
    *hardware.status = {};
  }
}

void Launcher::load(Variant variant, Module module) {
  const OnDevice on(hardware_.device);
  modules_.load(variant, module);
}

void Launcher::remove_user_buffer(const std::byte* data) {
  const auto is_it = [&](const UserBuffer& buffer) { return buffer.data == data; };
  user_buffers_.erase(std::remove_if(user_buffers_.begin(), user_buffers_.end(), is_it),
                      user_buffers_.end());
}

void Launcher::launch(Kernel kernel, const Call& call, u32 blocks, u32 threads, void* args) {
  launch(modules_.get(variant(call), kernel), call, blocks, threads, args);
}

void Launcher::launch(Function function, const Call& call, u32 blocks, u32 threads, void* args) {
  const bool early = hardware_.dependent_launch && (!call.mnnvl || call.mnnvl->dependent_launch);
  launch_kernel(function, blocks, threads, args, call.stream, early);
}

LaunchInfo Launcher::launch_info(const Agreement& agreement) const {
  constexpr double kForeverNs = 1e19;
  return {hardware_.workspace,
          hardware_.status,
          agreement.digest,
          {agreement.summary.what, agreement.summary.count},
          u64(std::min(agreement.timeout * 1e9, kForeverNs)),
          u32(rank_)};
}

std::size_t Launcher::packs(const Call& call, int size) {
  if (works_in_place(call.what) || (call.in.present() && call.in.ndim == 0)) {
    const std::size_t unit = unit_bytes(call);
    return ceil_div(call.in.bytes(), unit) * packs_in(unit);
  }
  return Traffic(call, 0, size).longest_packs();
}

// For `bytes` of the call's input, from `start`.
ReduceArgs Launcher::reduce_args(const Call& call, const Agreement& agreement, std::size_t start,
                                 std::size_t bytes) const {
  const Fusion& fusion = call.fusion;
  const std::size_t row_bytes = fusion.active() ? unit_bytes(call) : bytes;
  const std::size_t rows = fusion.active() ? bytes / row_bytes : 1;
  const auto like_input = [&](const void* data, std::size_t offset) {
    return make_span(static_cast<const char*>(data) + offset, rows, row_bytes, row_bytes);
  };
  ReduceArgs args{launch_info(agreement),
                  like_input(call.in.data, start),
                  call.out.present() ? like_input(call.out.data, start) : Span{},
                  call.op == ReduceOp::AVG,
                  0,
                  {}};
  if (!fusion.active()) return args;
  args.epilogue = {
      make_span(fusion.bias, 1, row_bytes, row_bytes),
      like_input(fusion.residual, start),
      make_span(fusion.weight, 1, row_bytes, row_bytes),
      like_input(fusion.normed, fusion.scale ? start / itemsize(call.in.dtype) : start),
      fusion.scale,
      fusion.eps,
      u32(fusion.hidden),
      std::min<u32>(round_up(args.in.row_packs, kWarp), kMaxRowThreads)};
  return args;
}

// An empty call still has a launch, in which the ranks agree.
template <class Launch>
void Launcher::in_pieces(const Call& call, const Agreement& agreement, std::size_t most_packs,
                         Launch launch) {
  const std::size_t unit = unit_bytes(call), bytes = call.in.bytes();
  const std::size_t piece = most_packs / packs_in(unit) * unit;
  std::size_t start = 0;
  do {
    ReduceArgs args = reduce_args(call, agreement, start, window(bytes, start, piece));
    launch(args, window(bytes, start, piece));
  } while ((start += piece) < bytes);
}

// A thread for each pack if there are enough, on as many multiprocessors as is useful. One goes to
// the checker.
Launcher::Grid Launcher::lamport_grid(const ReduceArgs& args, u32 grain) const {
  const u32 packs = std::max(args.in.packs, 1u);
  u32 workers = std::min<u32>(ceil_div(packs, grain), max_blocks_ - 1);
  const u32 row_threads = args.epilogue.row_threads;
  if (!row_threads) {
    return {workers, std::min<u32>(round_up(ceil_div(packs, workers), kWarp), max_threads_)};
  }
  const u32 rows = ceil_div(packs, args.in.row_packs);
  const u32 row_groups = std::min<u32>(ceil_div(rows, workers), max_threads_ / row_threads);
  return {workers, row_groups * row_threads};
}

u32 Launcher::chunk_unit(const ReduceArgs& args) const {
  return args.epilogue.row_threads ? std::max(args.in.row_packs, 1u) : size_ * kWarp;
}

Launcher::Grid Launcher::stream_grid(ReduceArgs& args) const {
  const u32 row_threads = args.epilogue.row_threads;
  const u32 most = std::min<u32>(kMostChunk, round_down(channel_packs(max_blocks_), size_ * kWarp));
  args.chunk = even_chunk(args.in.packs, max_blocks_, kLeastChunk, most, chunk_unit(args));
  // Only a chunk that is one long row can take more than its share of the room.
  const std::size_t worker_bytes = 2 * round_up(args.chunk, size_ * kWarp) * kPackBytes;
  const u32 workers =
      std::min<std::size_t>({max_blocks_, ceil_div(std::max(args.in.packs, 1u), args.chunk),
                             kStreamBytes / worker_bytes});
  return {workers, row_threads ? u32(round_down(max_threads_, row_threads)) : max_threads_};
}

std::size_t Launcher::oneshot_capacity() const {
  return round_down(kLamportStageBytes / (size_ - 1), kWarp * kPackBytes);
}

std::size_t Launcher::twoshot_capacity() const {
  return round_down(kLamportStageBytes / 2, size_ * kWarp * kPackBytes);
}

// Ranks may differ in whether their input is mapped, and so in the kernel, but not in the grid.
void Launcher::launch_lamport(Kernel kernel, const Call& call, ReduceArgs& args, u32 grain) {
  const Grid grid = lamport_grid(args, grain);
  const bool may_map = kernel == (size_ == 2 ? Kernel::OneShot : Kernel::TwoShot) &&
                       call.in.bytes() >= least_mapped_bytes(size_) &&
                       call.algorithm == Algorithm::Auto && call.transfer == Transfer::Any &&
                       !call.fusion.active();
  const UserBuffer* home = may_map ? home_of(call.in) : nullptr;
  if (!home) return launch(kernel, call, grid.workers + 1, grid.threads, &args);
  MappedArgs mapped = mapped_args(args, home, grid.workers);
  launch(Kernel::MappedOrLamport, call, grid.workers + 1, grid.threads, &mapped);
}

void Launcher::oneshot(const Call& call, const Agreement& agreement) {
  in_pieces(call, agreement, oneshot_capacity() / kPackBytes, [&](ReduceArgs& args, std::size_t) {
    launch_lamport(Kernel::OneShot, call, args, kOneShotGrain);
  });
}

void Launcher::twoshot(const Call& call, const Agreement& agreement) {
  in_pieces(call, agreement, twoshot_capacity() / kPackBytes, [&](ReduceArgs& args, std::size_t) {
    launch_lamport(Kernel::TwoShot, call, args, kTwoShotGrain);
  });
}

// The user buffer that holds the input, or null.
const UserBuffer* Launcher::home_of(const View& in) const {
  for (const UserBuffer& buffer : user_buffers_) {
    if (in.data >= buffer.data && in.data + in.bytes() <= buffer.data + buffer.bytes)
      return &buffer;
  }
  return nullptr;
}

MappedArgs Launcher::mapped_args(const ReduceArgs& reduce, const UserBuffer* home,
                                 u32 workers) const {
  MappedArgs args{reduce, 0, {}};
  if (!home) return args;
  const u32 most = channel_packs(workers) * size_;  // the fewer fences, the better
  args.pull_chunk = even_chunk(reduce.in.packs, workers, 1, most, chunk_unit(reduce));
  char* const in = reduce.in.data;
  const u64 in_place = in == reduce.out.data || in == reduce.epilogue.normed.data ? kInPlace : 0;
  const std::size_t offset = reinterpret_cast<std::byte*>(in) - home->data;
  for (int rank = 0; rank < size_; ++rank) {
    args.address_at[rank] = (home->address_at[rank] + offset) | in_place;
  }
  return args;
}

void Launcher::launch_stream(const Call& call, ReduceArgs reduce, const UserBuffer* home) {
  const Grid grid = stream_grid(reduce);
  MappedArgs args = mapped_args(reduce, home, grid.workers);
  launch(Kernel::Stream, call, grid.workers, grid.threads, &args);
}

void Launcher::stream(const Call& call, const Agreement& agreement) {
  launch_stream(call, reduce_args(call, agreement, 0, call.in.bytes()), home_of(call.in));
}

// Whether an input lies in a user buffer can differ between ranks, so the pieces are the same
// either way.
void Launcher::pull(const Call& call, const Agreement& agreement) {
  const UserBuffer* home = call.transfer == Transfer::CopyEngine ? nullptr : home_of(call.in);
  const UserBuffer& staging = user_buffers_.front();
  in_pieces(call, agreement, kStagingBytes / kPackBytes, [&](ReduceArgs& args, std::size_t bytes) {
    if (!home) {
      const Span& in = args.in;
      void* to = const_cast<std::byte*>(staging.data);
      if (bytes) PG_CUDA(cuMemcpyAsync, to, in.data, bytes, call.stream);
      args.in = make_span(to, bytes ? bytes / in.row_bytes : 0, in.row_bytes, in.stride);
    }
    launch_stream(call, args, home ? home : &staging);
  });
}

bool Launcher::mnnvl_fits(const Call& call, const MnnvlBuffer& buffer) const {
  return buffer.half_bytes / kPackBytes >= std::size_t(token_packs(call)) * size_;
}

void Launcher::mnnvl(const Call& call, const Agreement& agreement, const MnnvlBuffer& buffer) {
  const u32 token = token_packs(call);
  const std::size_t most = round_down(std::min(buffer.half_bytes / kPackBytes, kMaxPacks / 2),
                                      std::size_t(token) * size_);
  in_pieces(call, agreement, most, [&](ReduceArgs& args, std::size_t) {
    const Grid grid = lamport_grid(args, kTwoShotGrain);
    MnnvlArgs mnnvl{args,  buffer.peers,  buffer.multicast, buffer.state, buffer.half_bytes,
                    token, buffer.collect};
    launch(Kernel::Mnnvl, call, grid.workers + 1, grid.threads, &mnnvl);
  });
}

void Launcher::custom(const Call& call, const Agreement& agreement) {
  const CustomLaunch& custom = *call.custom;
  const LaunchInfo info = launch_info(agreement);
  std::memcpy(custom.args, &info, sizeof info);
  launch(custom.function, call, custom.blocks, custom.threads, custom.args);
}

void Launcher::local(const Call& call, const std::byte* sum) {
  if (call.in.count() == 0) return;
  in_pieces(call, {}, kMaxPacks, [&](ReduceArgs& args, std::size_t bytes) {
    const Span& in = args.in;
    const std::size_t start = reinterpret_cast<std::byte*>(in.data) - call.in.data;
    args.in = make_span(sum + start, bytes / in.row_bytes, in.row_bytes, in.stride);
    // Nothing waits here, so the blocks need not all be resident.
    constexpr std::size_t kEnoughBlocks = 2048;
    const u32 row_threads = args.epilogue.row_threads;
    const u32 threads = row_threads ? row_threads : kMaxRowThreads;
    const u32 blocks = ceil_div(args.in.packs, row_threads ? args.in.row_packs : threads);
    launch(Kernel::Local, call, std::min<std::size_t>(blocks, kEnoughBlocks), threads, &args);
  });
}

}  // namespace pgcore::cuda
