// All-reduce of inputs that lie in user buffers, which peers read where they lie. Only the kernels
// can know whether all do, from the addresses in their headers.
#pragma once

#include "stream.cuh"
#include "twoshot.cuh"

namespace pgkernel {

// Reads the packs that this rank is dealt from all ranks, and calls use(pack's number, sum).
template <class Use>
PG_INLINE void pull_sums(const Worker& worker, const ReduceArgs& args, const Span* inputs,
                         Use use) {
  constexpr Deal deal = SecondHop::kDeal;
  const u32 rank = args.info.rank;
  for_each<kPartsDepth>(
      worker.share(deal.slots(args.in.packs)),
      [&](u32 slot) {
        const u32 pack = deal.pack(rank, slot);
        return pack < args.in.packs ? pull_parts<false>(args, inputs, pack) : Parts{};
      },
      [&](u32 slot, const Parts& parts) {
        const u32 pack = deal.pack(rank, slot);
        if (pack < args.in.packs) use(pack, reduce(parts, rank, args.average));
      });
}

// In place, nothing is staged: an owner writes its sums back to all.
PG_INLINE void allreduce_in_place(const Worker& worker, const ReduceArgs& args,
                                  const Span* buffers) {
  pull_sums(worker, args, buffers, [&](u32 number, const Pack& sum) {
#pragma unroll
    for (u32 turn = 1; turn <= kRanks; ++turn) {
      store(buffers[(args.info.rank + turn) % kRanks], number, sum);
    }
  });
}

// This needs no fence: a sum that has arrived shows that its owner has read those inputs.
PG_INLINE void allreduce_by_sentinels(const Worker& worker, const ReduceArgs& args,
                                      const Span* inputs) {
  const SecondHop hop(worker, args);
  pull_sums(worker, args, inputs, [&](u32 number, const Pack& sum) { hop.publish(number, sum); });
  hop.collect();
}

// Between two ranks, one hop moves no more bytes than two.
PG_INLINE void allreduce_in_one_hop(const Worker& worker, const ReduceArgs& args,
                                    const Span* inputs) {
  Output<true>(args).write<kPartsDepth>(
      worker.share(args.in.packs), [&](u32 i) { return pull_parts<false>(args, inputs, i); },
      [&](u32, const Parts& parts) { return reduce(parts, args.info.rank, args.average); });
}

// False, with nothing done, unless every rank gave its input's address. The whole block calls.
// `Small` says that the sums fit the Lamport buffer.
template <bool Small>
PG_INLINE bool mapped_allreduce(const Worker& worker, Channel& channel, const MappedArgs& mapped) {
  __shared__ Span inputs[kRanks];
  const ReduceArgs& args = mapped.reduce;
  const u64 address = channel.word();
  if (threadIdx.x < kRanks) {
    Span input = args.in;
    input.data = reinterpret_cast<char*>(address & ~kInPlace);
    input.direct = aligned(input.data, kPackBytes) ? direct_packs(input) : 0;
    inputs[threadIdx.x] = input;
  }
  if (__syncthreads_count(address != 0) != kRanks) return false;
  if (Small && kRanks > 2) {
    allreduce_by_sentinels(worker, args, inputs);
    return true;
  }
  const u32 in_place = __syncthreads_count(address >= kInPlace);
  if (!PG_FUSED && in_place == kRanks) {
    allreduce_in_place(worker, args, inputs);
    channel.advance();
  } else if (kRanks == 2 && in_place == 0) {
    allreduce_in_one_hop(worker, args, inputs);
    channel.advance<Publish::Nothing>();
  } else {
    stream_allreduce<true>(channel, args, mapped.pull_chunk, inputs);
  }
  return true;
}

PG_KERNEL(pg_stream, MappedArgs) {
  const auto work = [&](const Worker& worker) {
    Channel channel(worker);
    if (args.address_at[0] && mapped_allreduce<false>(worker, channel, args)) return;
    stream_allreduce<false>(channel, args.reduce, args.reduce.chunk, nullptr);
  };
  collective<Checker::Works>(args.reduce.info, work, Words{args.address_at});
}

}  // namespace pgkernel
