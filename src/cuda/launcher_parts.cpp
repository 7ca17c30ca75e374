// Launches of the kernels in which each pair of ranks has a part of its own.
#include "cuda/launcher.h"
#include "cuda/traffic.h"

namespace pgcore::cuda {
namespace {

void describe_parts(const Call& call, int rank, int size, PartsArgs& args) {
  const View &in = call.in, &out = call.out;
  if (call.what == Collective::Broadcast) {
    const Span whole = make_span(in.data, 1, in.bytes(), in.bytes());
    if (rank == call.root) std::fill_n(args.send, size, whole);
    if (rank != call.root) args.receive[call.root] = whole;
    return;
  }
  const Traffic traffic(call, rank, size);
  std::size_t all_sent = 0, all_received = 0, sent = 0, received = 0;
  for (int peer = 0; peer < size; ++peer) {
    all_sent += traffic.sent_to(peer);
    all_received += traffic.received_from(peer);
  }
  for (int peer = 0; peer < size; ++peer) {
    const std::size_t to = traffic.sent_to(peer), from = traffic.received_from(peer);
    const Rows& rows = traffic.rows;
    args.send[peer] =
        traffic.cuts_input ? rows.part(in.data, sent, to, all_sent) : rows.part(in.data, 0, to, to);
    args.receive[peer] = reduces(call.what) ? rows.part(out.data, 0, from, from)
                                            : rows.part(out.data, received, from, all_received);
    sent += to;
    received += from;
  }
}

// Enough to have a chunk of every part in flight at once. Each further warp only costs time.
u32 threads_for(const PartsArgs& args, u32 blocks, int size) {
  u32 longest = 1;
  for (int peer = 0; peer < size; ++peer) {
    longest = std::max({longest, args.send[peer].packs, args.receive[peer].packs});
  }
  const u32 chunk = std::min(longest, parts_chunk(longest, blocks, size));
  return std::min<u32>(size * round_up(ceil_div(chunk, kDepth), kWarp), max_threads(size));
}

}  // namespace

void Launcher::parts(const Call& call, const Agreement& agreement) {
  RaggedArgs all{};
  PartsArgs& args = all.parts;
  args.info = launch_info(agreement);
  args.packs = packs(call, size_);
  args.average = call.op == ReduceOp::AVG;
  describe_parts(call, rank_, size_, args);
  const u32 threads = threads_for(args, max_blocks_, size_);
  if (call.what == Collective::AllToAllV) {
    for (int peer = 0; peer < size_; ++peer) {
      all.word_for[peer] = ragged_word(args.packs, call.send_sizes.of[peer]);
      all.expected[peer] = ragged_length(call.sizes.of[peer]);
    }
    return launch(Kernel::ExchangeRagged, call, max_blocks_, threads, &all);
  }
  if (call.what == Collective::Scatter) {
    // Its signature has no buffer, and in a graph the hosts have compared none.
    const Span& part = args.receive[call.root];
    args.info.digest =
        mix(mix(mix(agreement.digest, part.packs), part.row_bytes), u64(call.out.dtype));
  }
  args.chunk = parts_chunk(args.packs, max_blocks_, size_);
  const u32 workers = std::min<u32>(max_blocks_, ceil_div(std::max(args.packs, 1u), args.chunk));
  const Kernel kernel = reduces(call.what) ? Kernel::ReduceScatter : Kernel::Exchange;
  launch(kernel, call, workers, threads, &args);
}

}  // namespace pgcore::cuda
