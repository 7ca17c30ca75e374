#include "cuda/choice.h"

#include "core/rules.h"
#include "cuda/launcher.h"

namespace pgcore::cuda {
namespace {

// Up to here sentinels beat flags, on an H200. With an epilogue, clearing them weighs less.
constexpr std::size_t kLamportMax = 2 << 20, kFusedLamportMax = 4 << 20;
// One shot at 16 ranks has room for a row of this length.
constexpr std::size_t kLongestFusedRow = 512 << 10;

bool moves(const Call& call) {
  return call.what == Collective::AllGather || call.what == Collective::AllGatherV ||
         call.what == Collective::AllToAll || call.what == Collective::Broadcast;
}

bool sums(const Call& call) {
  return (call.what == Collective::AllReduce || call.what == Collective::ReduceScatter) &&
         (call.op == ReduceOp::SUM || call.op == ReduceOp::AVG);
}

bool kernels_add(const Call& call) {
  const DType dtype = call.in.dtype;
  return sums(call) &&
         (dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16);
}

bool nccl_adds(const Call& call) {
  return kernels_add(call) || (sums(call) && call.in.dtype == DType::Float64);
}

Choice choose_kernel(const Call& call, const Means& means) {
  if (call.what != Collective::AllReduce) return {Way::Parts, "peers can reach this GPU's memory"};
  if (call.transfer == Transfer::Mnnvl) return {Way::Mnnvl, "it was asked for"};
  if (call.transfer == Transfer::UserBuffer || call.transfer == Transfer::CopyEngine) {
    return {Way::Pull, "it was asked for"};
  }
  if (call.algorithm == Algorithm::OneShot) return {Way::OneShot, "it was asked for"};
  const bool fused = call.fusion.active(), forced = call.algorithm == Algorithm::TwoShot;
  const std::size_t bytes = call.in.bytes();
  if (!forced && bytes <= (fused ? means.fused_oneshot_max : means.oneshot_max)) {
    return {Way::OneShot, "latency counts most at this size"};
  }
  return {bytes <= (fused ? kFusedLamportMax : kLamportMax) ? Way::TwoShot : Way::Stream,
          forced ? "it was asked for" : "bandwidth counts most at this size"};
}

}  // namespace

bool needs_set_up(const Call& call) { return moves(call) || nccl_adds(call); }

Choice choose(const Call& call, int size, const Means& means) {
  const bool moving = moves(call);
  if (size == 1) {
    if (moving) return {Way::Copy, "the group has one rank"};
    if (!kernels_add(call)) return {Way::Host, "no kernel serves this call, op and dtype"};
    if (!means.no_kernels.empty()) return {Way::Host, "kernels are off", &means.no_kernels};
    return {Way::Local, "the group has one rank"};
  }

  const bool for_nccl = moving || nccl_adds(call);
  if (call.algorithm == Algorithm::Nccl) {
    if (call.transfer != Transfer::Any) {
      return {Way::Refused, "NCCL cannot be told how to move data: pass no config with it"};
    }
    if (!for_nccl) return {Way::Refused, "NCCL serves only sums and averages of float16 and wider"};
    if (means.reproducible) return {Way::Refused, "a reproducible group does not add with NCCL"};
    if (!means.no_nccl.empty()) return {Way::Refused, "NCCL cannot serve", &means.no_nccl};
    return {Way::Nccl, "it was asked for"};
  }

  const bool nccl = for_nccl && means.no_nccl.empty() && (moving || !means.reproducible);
  const bool forced = call.algorithm != Algorithm::Auto || call.transfer != Transfer::Any;
  if (!moving && !kernels_add(call)) {
    if (call.transfer != Transfer::Any) {
      return {Way::Refused, "this strategy serves only float32, float16 and bfloat16"};
    }
    return {nccl && !forced ? Way::Nccl : Way::Host, "no kernel serves this call, op and dtype"};
  }

  const Way next = forced ? Way::Refused : nccl ? Way::Nccl : Way::Host;
  if (!means.no_kernels.empty()) return {next, "kernels cannot serve", &means.no_kernels};
  const std::size_t packs = Launcher::packs(call, size);
  if (packs > kMaxPacks) return {next, "kernels take at most 16 GiB a call"};
  if (call.fusion.hidden * itemsize(call.in.dtype) > kLongestFusedRow) {
    return {next, "fused kernels take rows of at most 512 KiB"};
  }
  const bool whole = call.what == Collective::AllReduce || call.what == Collective::Broadcast;
  const std::size_t bytes = packs * kPackBytes * (whole ? 1 : size);
  if (next == Way::Nccl && bytes >= means.nccl_min) return {next, "it is faster at this size"};
  return choose_kernel(call, means);
}

std::string explain(const Choice& choice) {
  // In the order of Way.
  constexpr const char* kWays[] = {"refused",
                                   "staged through the host",
                                   "NCCL",
                                   "a local copy",
                                   "a local CUDA kernel",
                                   "CUDA kernel, oneshot",
                                   "CUDA kernel, twoshot",
                                   "CUDA kernel, twoshot in chunks",
                                   "CUDA kernel, twoshot from user buffers",
                                   "CUDA kernel, twoshot by tokens",
                                   "CUDA kernel, a part for each peer"};
  return std::string(kWays[int(choice.way)]) + " (" + choice.reason() + ")";
}

}  // namespace pgcore::cuda
