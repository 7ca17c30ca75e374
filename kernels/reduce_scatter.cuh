// Reduce-scatter: each rank sends every peer that peer's part, and adds the parts that it gets.
#pragma once

#include "arithmetic.cuh"
#include "parts.cuh"

namespace pgkernel {

PG_KERNEL(pg_reduce_scatter, PartsArgs) {
  collective<Checker::Works>(args.info, [&](const Worker& worker) {
    const u32 rank = args.info.rank;
    const Span& out = args.receive[rank];
    Channel channel(worker);
    stream_parts(channel, args, args.packs, args.chunk, [&](char* received, u32 first) {
      for_each<kPartsDepth>(
          {first, min(first + args.chunk, out.packs)},
          [&](u32 i) {
            return load_parts<load_passing>(load_shifted(args.send[rank], i), received, args.chunk,
                                            i - first);
          },
          [&](u32 i, const Parts& parts) { store(out, i, reduce(parts, rank, args.average)); });
    });
  });
}

}  // namespace pgkernel
