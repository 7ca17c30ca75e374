#include "cuda/expert_launch.h"

namespace pgcore::cuda {
namespace {

// A short call gets a worker for this many tasks.
constexpr u32 kTaskGrain = 4;

}  // namespace

void ExpertLaunch::prepare(Call& call, Function function, u32 max_blocks, u32 ranks) {
  const ExpertCall& asked = *call.experts;
  if (call.what == Collective::Route) {
    prepare_route(asked, ranks);
  } else if (call.what == Collective::Combine) {
    prepare_rows(asked, max_blocks, kCombineThreads, asked.plan.slots);
  } else {
    prepare_rows(asked, max_blocks, max_threads(ranks), ranks - 1);
  }
  launch_.function = function;
  launch_.digest = asked.max_tokens;
  call.custom = &launch_;
}

void ExpertLaunch::prepare_route(const ExpertCall& call, u32 ranks) {
  const std::size_t all_entries = ranks * call.max_tokens * call.plan.slots;
  const std::size_t threads =
      std::max<std::size_t>({all_entries, std::size_t(call.experts) + ranks, ranks * kWarp});
  launch_.threads = std::min<std::size_t>(round_up(threads, kWarp), max_threads(ranks));
  launch_.blocks = 2;
  const u32 batches = std::max<u32>(ceil_div(call.plan.tokens * call.plan.slots, kWarp), 1);
  const u32 most_warps = std::min<u32>(launch_.threads / kWarp, kRouteCounters / call.experts);
  const u32 warp_batches = ceil_div(batches, most_warps);
  route_ = {{},
            call.plan,
            call.ids,
            call.counts,
            call.offsets,
            u32(call.experts),
            u32(call.max_tokens),
            u32(call.capacity),
            u32(call.align),
            u32(ceil_div(batches, warp_batches)),
            warp_batches * kWarp,
            Divisor::of(call.plan.slots),
            Divisor::of(call.align)};
  launch_.args = &route_;
}

// A task has `width` cells, which must fit a worker's channel.
void ExpertLaunch::prepare_rows(const ExpertCall& call, u32 max_blocks, u32 threads, u32 width) {
  rows_ = {{}, call.plan, call.weights, 0, {}, {}};
  std::copy(call.tensors.begin(), call.tensors.end(), rows_.tensors);
  for (const RowTensor& tensor : call.tensors) {
    rows_.token_tasks += ceil_div(tensor.row_bytes, kTaskBytes);
  }
  rows_.by_token_tasks = Divisor::of(rows_.token_tasks);
  const std::size_t tasks = std::max<std::size_t>(call.max_tokens * rows_.token_tasks, 1);
  const std::size_t room = channel_packs(1) / kWarp / width;
  const u32 workers = std::min<std::size_t>({max_blocks - 1, ceil_div(tasks, kTaskGrain), room});
  launch_.threads = std::min<std::size_t>(ceil_div(tasks, workers) * kWarp, threads);
  launch_.blocks = workers + 1;
  launch_.args = &rows_;
}

}  // namespace pgcore::cuda
