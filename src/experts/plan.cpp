#include "experts/plan.h"

#include <limits>

namespace pgcore::experts {
namespace {

using pgkernel::kNoExpert;

// What a rank tells the others before its ids. With eight of those, it fits beside a round's flag.
struct Head {
  std::uint32_t tokens;
  std::uint32_t number;  // of this call, in the rank's journal
  std::int64_t bad_id;   // the first, or 0
};

// The ids of all ranks, end to end.
struct AllIds {
  std::vector<Head> heads;
  std::vector<int> ids;
};

AllIds gather_ids(const ExpertCall& call, ActiveCall& active, Route& route, int size) {
  Journal& journal = active.waiter.health.journal();
  journal.flush();
  Head head{call.plan.tokens, std::uint32_t(journal.calls()), 0};
  std::vector<int> own(std::size_t(call.plan.tokens) * call.plan.slots);
  for (std::size_t i = own.size(); i--;) {
    if (call.ids[i] < kNoExpert || call.ids[i] >= call.experts) head.bad_id = call.ids[i];
    own[i] = call.ids[i];
  }
  // The ids ride with the head if they fit.
  const std::size_t room = route.capacity() - sizeof head, bytes = own.size() * sizeof(int);
  const std::size_t posted = sizeof head + (bytes <= room ? bytes : 0);
  std::byte* const box = route.outgoing(posted);
  std::memcpy(box, &head, sizeof head);
  copy_bytes(box + sizeof head, own.data(), posted - sizeof head);
  route.meet(active, posted);

  AllIds all;
  std::vector<std::size_t> offsets{0};
  for (int rank = 0; rank < size; ++rank) {
    all.heads.push_back(load_bytes<Head>(route.incoming(rank)));
    offsets.push_back(offsets.back() + sizeof(int) * all.heads.back().tokens * call.plan.slots);
  }
  all.ids.resize(offsets.back() / sizeof(int));
  const Parts parts{offsets.data()};
  auto* const to = reinterpret_cast<std::byte*>(all.ids.data());
  if (parts.longest(size) > room) {
    route.allgatherv(active, bytes ? reinterpret_cast<std::byte*>(own.data()) : to, to, parts);
    return all;
  }
  for (int rank = 0; rank < size; ++rank) {
    copy_bytes(to + parts.start(rank), route.incoming(rank) + sizeof head, parts.bytes(rank));
  }
  return all;
}

std::optional<ExpertFault> bad_input(const ExpertCall& call, const std::vector<Head>& heads) {
  for (int rank = 0; rank < int(heads.size()); ++rank) {
    const auto [tokens, number, bad_id] = heads[rank];
    if (call.max_tokens != kUnbounded && tokens > call.max_tokens) {
      return ExpertFault{rank, tokens, call.max_tokens, ExpertFault::kTooManyTokens};
    }
    if (bad_id) return ExpertFault{rank, bad_id, call.experts, ExpertFault::kBadId};
  }
  return std::nullopt;
}

std::optional<ExpertFault> overflow(const ExpertCall& call, ExpertSplit split,
                                    const std::vector<std::int64_t>& counts) {
  const std::int64_t capacity =
      call.capacity == kUnbounded ? std::numeric_limits<int>::max() : call.capacity;
  for (unsigned rank = 0; rank < split.ranks; ++rank) {
    std::int64_t rows = 0;
    for (unsigned expert = split.first(rank), end = split.first(rank + 1); expert < end; ++expert) {
      rows += round_up(counts[expert], call.align);
    }
    if (rows > capacity) return ExpertFault{rank, rows, capacity, ExpertFault::kTooManyRows};
  }
  return std::nullopt;
}

// Writes the counts and the offsets. Returns, for each expert, the place of its first row.
std::vector<int> first_places(const ExpertCall& call, ExpertSplit split, int rank,
                              const std::vector<std::int64_t>& counts) {
  std::vector<int> places;
  places.reserve(split.experts);
  for (unsigned owner = 0; owner < split.ranks; ++owner) {
    places.resize(split.first(owner + 1), pgkernel::place_at(owner));
  }
  const ExpertPlan& plan = call.plan;
  const unsigned first = split.first(rank);
  int rows = 0;
  for (unsigned local = 0; local < plan.local; ++local) {
    call.offsets[local] = plan.offsets()[local] = places[first + local] = rows;
    call.counts[local] = plan.counts()[local] = counts[first + local];
    rows += round_up(counts[first + local], call.align);
  }
  call.offsets[plan.local] = plan.offsets()[plan.local] = rows;
  return places;
}

// Makes the call's result: int32[tokens, ranks, slots].
int* allocate_places(Call& call, std::int64_t tokens, int size) {
  View& out = call.out;
  out.kind = Kind::Tensor;
  out.dtype = DType::Int32;
  out.ndim = 3;
  out.shape[0] = tokens, out.shape[1] = size, out.shape[2] = call.experts->plan.slots;
  out.make_contiguous();
  call.result = Buffer(out.bytes());
  out.data = call.result.data();
  return reinterpret_cast<int*>(out.data);
}

}  // namespace

std::optional<ExpertFault> make_plan(Call& call, ActiveCall& active, Route& route,
                                     const Topology& topology) {
  const ExpertCall& asked = *call.experts;
  const int size = topology.size;
  const ExpertSplit split{unsigned(asked.experts), unsigned(size)};
  const AllIds all = gather_ids(asked, active, route, size);
  if (const auto fault = bad_input(asked, all.heads)) return fault;

  std::vector<std::int64_t> counts(split.experts);
  for (int id : all.ids) {
    if (id != kNoExpert) ++counts[id];
  }
  if (const auto fault = overflow(asked, split, counts)) return fault;

  std::int64_t most = 0;
  for (const Head& head : all.heads) most = std::max<std::int64_t>(most, head.tokens);
  // Journals count alike, unless a call once met a peer's set-up. All take rank 0's.
  asked.plan.head[pgkernel::kSerial] = all.heads.front().number;
  asked.plan.head[pgkernel::kMostTokens] = most;
  asked.plan.head[pgkernel::kAlign] = asked.align;
  int* const places = allocate_places(call, std::max(most, asked.max_tokens), size);

  std::vector<int> next = first_places(asked, split, topology.rank, counts);
  const std::size_t slots = asked.plan.slots;
  const int* id = all.ids.data();
  for (int source = 0; source < size; ++source) {
    for (std::int64_t token = 0; token < most; ++token) {
      int* const place = places + (token * size + source) * slots;
      std::fill_n(place, slots, kNoExpert);
      for (std::size_t slot = 0; token < all.heads[source].tokens && slot < slots; ++slot, ++id) {
        if (*id != kNoExpert) place[slot] = next[*id] < 0 ? next[*id] : next[*id]++;
      }
    }
  }
  return std::nullopt;
}

}  // namespace pgcore::experts
