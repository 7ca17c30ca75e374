// Two-hop all-reduce of any size. In one step a worker scatters a chunk, adds its share of the
// chunk before, and collects the one before that, so all three phases share one barrier.
#pragma once

#include "channel.cuh"
#include "output.cuh"

namespace pgkernel {

template <bool Passing>
PG_INLINE Parts pull_parts(const ReduceArgs& args, const Span* inputs, u32 pack) {
  Parts parts;
  parts.own = load<Passing>(args.in, pack);
#pragma unroll
  for (u32 k = 0; k < kOthers; ++k)
    parts.others[k] = load<Passing>(inputs[other_rank(args.info.rank, k)], pack);
  return parts;
}

// A channel's buffer holds this rank's sums, which it writes once for all peers to read, and then
// the parts that peers send it. With `Pull` they send none: owners read the peers' `inputs`, and
// the last barrier comes after the last such read.
template <bool Pull>
PG_INLINE void stream_allreduce(Channel& channel, const ReduceArgs& args, u32 chunk,
                                const Span* inputs) {
  constexpr Deal deal{kWarp};
  constexpr u32 kAddLag = Pull ? 0 : 1;
  const u32 rank = args.info.rank;
  const u32 slots = deal.slots(chunk);
  Output<true> output(args);

  for (;; channel.advance()) {
    // False once the phase has had all its rounds.
    const auto phase = [&](u32 lag, auto work) {
      if (channel.step() < lag) return true;
      const u32 first = channel.start(channel.step() - lag, chunk);
      if (first >= args.in.packs) return false;
      work(first, min(chunk, args.in.packs - first));
      return true;
    };

    const bool adding = phase(kAddLag, [&](u32 first, u32 count) {
      for_each<kPartsDepth>(
          {0, slots},
          [&](u32 slot) {
            const u32 pack = deal.pack(rank, slot);
            if (pack >= count) return Parts{};
            if (Pull) return pull_parts<true>(args, inputs, first + pack);
            const Pack own = load<true>(args.in, first + pack);
            return load_parts<load_passing>(own, at(channel.written(rank), slots), slots, slot);
          },
          [&](u32 slot, const Parts& parts) {
            const u32 pack = deal.pack(rank, slot);
            if (pack >= count) return;
            const Pack total = reduce(parts, rank, args.average);
            store_private(at(channel.to(rank), slot), total);
            if (!PG_FUSED) store<true>(args.out, first + pack, total);
          });
    });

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
              char* inbox = at(channel.to(card.owner), slots);
              store_private(inbox_slot(inbox, slots, card.owner, rank, card.slot), pack);
            });
      });
    }

    phase(kAddLag + 1, [&](u32 first, u32 count) {
      const auto fetch = [&](const Deal::Card& card) {
        // Not as passing data: the other peers have yet to read it.
        return load_private(at(channel.written(card.owner), card.slot));
      };
      if constexpr (PG_FUSED) {
        // The epilogue needs whole rows, so this rank's sums have waited with the others.
        output.write<kDepth>(
            {first, first + count}, [&](u32 i) { return fetch(deal.card(i - first)); },
            [](u32, const Pack& pack) { return pack; });
      } else {
        for_each<kDepth>(
            {0, kOthers * slots}, [&](u32 index) { return fetch(deal.foreign(rank, index)); },
            [&](u32 index, const Pack& total) {
              const u32 pack = deal.foreign(rank, index).pack;
              if (pack < count) store<true>(args.out, first + pack, total);
            });
      }
    });

    if (!adding) break;
  }
}

}  // namespace pgkernel
