#include "shm/local_route.h"

namespace pgcore {

namespace {

using Direct = Job::Direct;
using Passages = std::initializer_list<Passage>;

constexpr Passages kByCells{Passage::Cells}, kBySlots{Passage::Slots};
// A cell's lines cross between cores once, and a slot's twice; but a slot is written only once.
constexpr Passages kBySlotsOrCells{Passage::Slots, Passage::Cells};
constexpr Passages kByCellsOrSlots{Passage::Cells, Passage::Slots};
constexpr Passages kByFeedOrSlots{Passage::Feed, Passage::Slots};
constexpr Passages kByFeedOrCells{Passage::Feed, Passage::Cells};

}  // namespace

template <class F>
void LocalRoute::run(ActiveCall& active, const Job& job, const F& body) {
  selector_.run(active, job, [&](const Scheme& scheme) {
    tracks_.run(active, scheme.tracks, job.length,
                [scheme, body](const ActiveCall& active, Track& track, Strip strip) {
                  body(scheme, active, track, strip);
                });
  });
}

void LocalRoute::move_trades(ActiveCall& active, const Job& job, std::byte* out, Parts parts) {
  std::atomic<bool> refused{false};
  run(active, job,
      [=, &refused, trades = trades_.data(), in = job.in, kind = job.kind](
          const Scheme& scheme, const ActiveCall& active, Track& track, Strip strip) {
        if (scheme.passage == Passage::Slots) return track.allgather(active, strip, in, out, parts);
        if (scheme.passage == Passage::Feed) {
          return track.feed(active, strip.end, trades, kind != Collective::Scatter);
        }
        if (scheme.passage == Passage::Direct) {
          if (track.exchange_direct(active, strip, trades, scheme.inputs)) return;
          refused = true;
        }
        track.exchange(active, strip, trades);
      });
  if (refused) selector_.give_up_on_kernel();
}

void LocalRoute::allgatherv(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts) {
  const std::size_t longest = parts.longest(size_), total = parts.start(size_) - parts.start(0);
  const bool small = total < Selector::kLeastBytes;
  const bool one_way = longest == total && longest > Slot::kInline;
  if (small && !one_way) return tracks_.first().allgather(active, {0, longest}, in, out, parts);
  const std::size_t own = parts.bytes(me_);
  for (int rank = 0; rank < size_; ++rank) {
    trades_[rank] = {in, own, out ? out + parts.start(rank) : nullptr, out ? parts.bytes(rank) : 0};
  }
  if (small) return tracks_.first().feed(active, longest, trades_.data(), true);
  Job job{Collective::AllGather, total, longest, kBySlotsOrCells, Direct::Anywhere, in, own};
  if (size_ == 2) job.staged = kBySlots;  // which are cells, then
  if (one_way) {
    job.kind = Collective::Broadcast;
    job.staged = kByFeedOrSlots;
    if (size_ > 2) job.direct = Direct::Mapped;  // in the kernel, readers of one page take turns
  }
  move_trades(active, job, out, parts);
}

void LocalRoute::alltoallv(ActiveCall& active, const std::byte* in, std::byte* out,
                           Traffic traffic) {
  std::size_t sent = 0, got = 0;
  for (int rank = 0; rank < size_; ++rank) {
    trades_[rank] = {in + sent, traffic.bytes(me_, rank), out + got, traffic.bytes(rank, me_)};
    sent += trades_[rank].sent;
    got += trades_[rank].got;
  }
  const std::size_t longest = traffic.longest, total = longest * size_;
  const Collective what = active.call.what;
  const bool one_way =
      (what == Collective::Gather || what == Collective::Scatter) && total > Slot::kInline;
  if (total < Selector::kLeastBytes) {
    if (!one_way) return tracks_.first().exchange(active, {0, longest}, trades_.data());
    return tracks_.first().feed(active, longest, trades_.data(), what != Collective::Scatter);
  }
  Job job{Collective::AllToAll, total, longest, kByCells, Direct::Anywhere, in, sent};
  if (one_way) job.kind = what, job.staged = kByFeedOrCells;
  job.trades = trades_.data();
  job.overwrites_input = in == out && sent == got;
  move_trades(active, job);
}

void LocalRoute::allreduce(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                           std::byte* out, std::size_t bytes) {
  const Algorithm asked = active.call.algorithm;
  if (asked == Algorithm::Auto && bytes > 0 && bytes <= Slot::kInline && bytes <= oneshot_max_) {
    return tracks_.first().oneshot_inline(active, reduction, in, out, bytes);
  }
  longer_allreduce(active, reduction, in, out, bytes);
}

void LocalRoute::longer_allreduce(ActiveCall& active, const Reduction& reduction,
                                  const std::byte* in, std::byte* out, std::size_t bytes) {
  const Algorithm asked = active.call.algorithm;
  const std::size_t oneshot_max = asked == Algorithm::OneShot             ? SIZE_MAX
                                  : asked == Algorithm::Auto && size_ > 1 ? oneshot_max_
                                                                          : 0;
  const Transfer transfer = active.call.transfer;
  // Reading in place saves copying each result to every peer's cell. With one peer that is nothing.
  Direct direct = size_ > 2 ? Direct::Mapped : Direct::Never;
  if (transfer != Transfer::Any) direct = Direct::MappedAlways;
  if (transfer == Transfer::Push || bytes <= oneshot_max) direct = Direct::Never;
  // Cells that carry no answer would come back to the rank that has not read them.
  const bool rooted = active.call.what == Collective::Reduce, by_slots_first = rooted && size_ > 2;
  if (bytes < Selector::kLeastBytes && direct != Direct::MappedAlways) {
    Track& track = tracks_.first();
    if (bytes <= oneshot_max) return track.oneshot(active, {0, bytes}, reduction, in, out);
    if (by_slots_first) return track.twoshot_by_slots(active, {0, bytes}, reduction, in, out);
    return track.twoshot(active, {0, bytes}, reduction, in, out);
  }
  const Collective kind = rooted ? Collective::Reduce : Collective::AllReduce;
  Job job{kind, bytes, bytes, kByCells, direct, in, bytes, out};
  if (size_ > 2) job.staged = by_slots_first ? kBySlotsOrCells : kByCellsOrSlots;
  run(active, job, [=](const Scheme& scheme, const ActiveCall& active, Track& track, Strip strip) {
    if (scheme.passage == Passage::Direct) {
      track.twoshot_direct(active, strip, reduction, scheme.inputs, scheme.outputs, out);
    } else if (strip.bytes() <= oneshot_max) {
      track.oneshot(active, strip, reduction, in, out);
    } else if (scheme.passage == Passage::Slots) {
      track.twoshot_by_slots(active, strip, reduction, in, out);
    } else {
      track.twoshot(active, strip, reduction, in, out);
    }
  });
}

void LocalRoute::reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                                std::byte* out, Parts parts) {
  const std::size_t longest = parts.longest(size_), total = parts.start(size_);
  if (total < Selector::kLeastBytes) {
    return tracks_.first().reduce_scatter(active, {0, longest}, reduction, in, out, parts);
  }
  const Job job{Collective::ReduceScatter, total, longest, kByCells, Direct::Mapped, in, total};
  run(active, job, [=](const Scheme& scheme, const ActiveCall& active, Track& track, Strip strip) {
    if (scheme.passage != Passage::Direct) {
      return track.reduce_scatter(active, strip, reduction, in, out, parts);
    }
    track.reduce_scatter_direct(active, strip, reduction, scheme.inputs, out, parts);
  });
}

}  // namespace pgcore
