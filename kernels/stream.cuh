// Two-hop all-reduce of any size. In one step a worker scatters a chunk, adds its share of the
// chunk before, and collects the one before that, so all three phases share one barrier.
#pragma once

#include "channel.cuh"
#include "output.cuh"

namespace pgkernel {

// With `inputs`, the peers' own buffers, there is nothing to scatter: owners read them directly.
template <bool Pull>
PG_INLINE void stream_allreduce(const Worker& worker, const ReduceArgs& args, Span* inputs) {
  constexpr Deal deal{kWarp};
  constexpr u32 kAddLag = Pull ? 0 : 1;
  const u32 rank = args.team.rank;
  const u32 slots = deal.slots(args.chunk);
  const u32 sums = kOthers * slots;  // where they start in a buffer, after the parts
  const u32 rounds = Channel::rounds(args.in.packs, args.chunk);
  Channel channel(worker, sums + kRanks * slots);
  Output<true> output(args);

  if constexpr (Pull) {
    if (threadIdx.x < kRanks) {
      Span input = args.in;
      input.data = reinterpret_cast<char*>(load_shared(&worker.greeting(threadIdx.x).address));
      input.direct = aligned(input.data, kPackBytes) ? direct_packs(input) : 0;
      inputs[threadIdx.x] = input;
    }
    __syncthreads();
  }

  for (;; channel.advance()) {
    // Before its first round a phase's number wraps, and so is past the last.
    const auto phase = [&](u32 lag, auto work) {
      const u32 round = channel.step() - lag;
      if (round >= rounds) return;
      const u32 first = Channel::start(round, args.chunk);
      work(first, min(args.chunk, args.in.packs - first));
    };

    if constexpr (!Pull) {
      phase(0, [&](u32 first, u32 count) {
        for_each<kDepth>(
            {0, kOthers * slots},
            [&](u32 index) {
              const u32 pack = deal.foreign(rank, index).pack;
              return pack < count ? load<true>(args.in, first + pack) : Pack{};
            },
            [&](u32 index, const Pack& pack) {
              const Deal::Card card = deal.foreign(rank, index);
              if (card.pack >= count) return;
              char* inbox = channel.to(card.owner);
              store_private(inbox_slot(inbox, slots, card.owner, rank, card.slot), pack);
            });
      });
    }

    phase(kAddLag, [&](u32 first, u32 count) {
      for_each<kPartsDepth>(
          {0, slots},
          [&](u32 slot) {
            const u32 pack = deal.pack(rank, slot);
            if (pack >= count) return Parts{};
            Parts parts;
            parts.own = load<true>(args.in, first + pack);
#pragma unroll
            for (u32 k = 0; k < kOthers; ++k) {
              parts.others[k] = Pull ? load<true>(inputs[other_rank(rank, k)], first + pack)
                                     : load_passing(at(channel.received(), k * slots + slot));
            }
            return parts;
          },
          [&](u32 slot, const Parts& parts) {
            const u32 pack = deal.pack(rank, slot);
            if (pack >= count) return;
            const Pack total = sum(parts, rank, args.average);
        // The epilogue needs whole rows, so there this rank's sums wait with the others.
#pragma unroll
            for (u32 turn = 1; turn < kRanks + PG_FUSED; ++turn) {
              store_private(at(channel.to((rank + turn) % kRanks), sums + pack), total);
            }
            if (!PG_FUSED) store<true>(args.out, first + pack, total);
          });
    });

    phase(kAddLag + 1, [&](u32 first, u32 count) {
      char* received = at(channel.received(), sums);
      if constexpr (PG_FUSED) {
        output.write<kDepth>(
            {first, first + count}, [&](u32 i) { return load_passing(at(received, i - first)); },
            [](u32, const Pack& pack) { return pack; });
      } else {
        for_each<kDepth>(
            {0, kOthers * slots},
            [&](u32 index) { return load_passing(at(received, deal.foreign(rank, index).pack)); },
            [&](u32 index, const Pack& total) {
              const u32 pack = deal.foreign(rank, index).pack;
              if (pack < count) store<true>(args.out, first + pack, total);
            });
      }
    });

    if (channel.step() == rounds + kAddLag) break;
  }
}

PG_KERNEL(pg_stream, ReduceArgs) {
  collective(args.team,
             [&](const Worker& worker) { stream_allreduce<false>(worker, args, nullptr); });
}

// The last barrier comes after the last read of a peer's input, so it may be rewritten afterwards.
PG_KERNEL(pg_pull, PullArgs) {
  __shared__ Span inputs[kRanks];
  collective(
      args.reduce.team,
      [&](const Worker& worker) { stream_allreduce<true>(worker, args.reduce, inputs); },
      args.address_at);
}

}  // namespace pgkernel
