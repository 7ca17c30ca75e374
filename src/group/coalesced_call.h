// allreduce_coalesced on host memory: one all-reduce for the small buffers of each dtype, and one
// for each large buffer.
#pragma once

#include "call/coalesced.h"
#include "shm/route.h"

namespace pgcore {

// Before the first of `count` buffers is added.
void begin_coalesced(Coalesced& buffers, std::size_t count, const Topology& topology,
                     std::size_t alone_on_device);
// Makes `call` the call of `buffers`. Those on a device are left to the caller, who makes
// all-reduces of them that have the same `coalesced`, so that ranks agree on each buffer there too.
void end_coalesced(Coalesced& buffers, Call& call);

void run_coalesced(ActiveCall& active, Route& route, int ranks);

}  // namespace pgcore
