#include "shm/local_route.h"

namespace pgcore {

namespace {

using Direct = Job::Direct;

constexpr std::initializer_list<Passage> kByCells{Passage::Cells}, kBySlots{Passage::Slots};
// A cell's lines cross between cores once, and a slot's twice; but a slot is written only once.
constexpr std::initializer_list<Passage> kBySlotsOrCells{Passage::Slots, Passage::Cells};

}  // namespace

template <class F>
void LocalRoute::run(ActiveCall& active, const Job& job, const F& body) {
  selector_.run(active, job, [&](const Scheme& scheme) {
    tracks_.run(active, scheme.tracks, job.length, [&](Track& track, Strip strip) {
      strip.in_short_pieces = scheme.in_short_pieces;
      body(scheme, track, strip);
    });
  });
}

void LocalRoute::move_trades(ActiveCall& active, const Job& job, Tracks::Body by_slots) {
  std::atomic<bool> refused{false};
  run(active, job, [&](const Scheme& scheme, Track& track, Strip strip) {
    if (scheme.way == Passage::Slots) return by_slots(track, strip);
    if (scheme.way == Passage::Direct) {
      if (track.exchange_direct(active, strip, trades_.data(), scheme.inputs)) return;
      refused = true;
    }
    track.exchange(active, strip, trades_.data());
  });
  if (refused) selector_.give_up_on_kernel();
}

void LocalRoute::allgatherv(ActiveCall& active, const std::byte* in, std::byte* out, Parts parts) {
  const std::size_t longest = parts.longest(size_), total = parts.start(size_) - parts.start(0);
  const auto by_slots = [&](Track& track, Strip strip) {
    track.allgather(active, strip, in, out, parts);
  };
  if (total < Selector::kLeastBytes) return by_slots(tracks_.first(), {0, longest});
  const std::size_t own = parts.bytes(me_);
  for (int rank = 0; rank < size_; ++rank) {
    trades_[rank] = {in, own, out ? out + parts.start(rank) : nullptr, out ? parts.bytes(rank) : 0};
  }
  Job job{Collective::AllGather, total, longest, kBySlotsOrCells, Direct::Anywhere, in, own};
  if (size_ == 2) job.staged = kBySlots;  // which are cells, then
  if (longest == total) {
    job.kind = Collective::Broadcast;
    job.staged = kBySlots;
    if (size_ > 2) job.direct = Direct::Mapped;  // in the kernel, readers of one page take turns
  }
  move_trades(active, job, by_slots);
}

void LocalRoute::alltoallv(ActiveCall& active, const std::byte* in, std::byte* out,
                           Traffic traffic) {
  std::size_t sent = 0, got = 0;
  for (int rank = 0; rank < size_; ++rank) {
    trades_[rank] = {in + sent, traffic.bytes(me_, rank), out + got, traffic.bytes(rank, me_)};
    sent += trades_[rank].sent;
    got += trades_[rank].got;
  }
  const std::size_t longest = traffic.longest;
  if (longest * size_ < Selector::kLeastBytes) {
    return tracks_.first().exchange(active, {0, longest}, trades_.data());
  }
  const Collective what = active.call.what;
  const bool rooted = what == Collective::Gather || what == Collective::Scatter;
  Job job{rooted ? what : Collective::AllToAll,
          longest * size_,
          longest,
          kByCells,
          Direct::Anywhere,
          in,
          sent};
  job.trades = trades_.data();
  job.overwrites_input = in == out && sent == got;
  move_trades(active, job, [](Track&, Strip) {});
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
  const auto is_oneshot = [&](std::size_t length) {
    const Algorithm algorithm = asked == Algorithm::Auto ? choose(reduction.dtype, length) : asked;
    return algorithm == Algorithm::OneShot || length == 0;
  };
  const auto staged = [&](Track& track, Strip strip) {
    if (is_oneshot(strip.bytes())) return track.oneshot(active, strip, reduction, in, out);
    track.twoshot(active, strip, reduction, in, out);
  };
  const Transfer transfer = active.call.transfer;
  // Reading in place saves copying each result to every peer's cell. With one peer that is nothing.
  Direct direct = size_ > 2 ? Direct::Mapped : Direct::Never;
  if (transfer != Transfer::Any) direct = Direct::MappedAlways;
  if (transfer == Transfer::Push || is_oneshot(bytes)) direct = Direct::Never;
  if (bytes < Selector::kLeastBytes && direct != Direct::MappedAlways) {
    return staged(tracks_.first(), {0, bytes});
  }
  const Collective kind =
      active.call.what == Collective::Reduce ? Collective::Reduce : Collective::AllReduce;
  const Job job{kind, bytes, bytes, kByCells, direct, in, bytes, out};
  run(active, job, [&](const Scheme& scheme, Track& track, Strip strip) {
    if (scheme.way != Passage::Direct) return staged(track, strip);
    track.twoshot_direct(active, strip, reduction, scheme.inputs, scheme.outputs, out);
  });
}

void LocalRoute::reduce_scatter(ActiveCall& active, const Reduction& reduction, const std::byte* in,
                                std::byte* out, Parts parts) {
  const std::size_t longest = parts.longest(size_), total = parts.start(size_);
  if (total < Selector::kLeastBytes) {
    return tracks_.first().reduce_scatter(active, {0, longest}, reduction, in, out, parts);
  }
  const Job job{Collective::ReduceScatter, total, longest, kByCells, Direct::Mapped, in, total};
  run(active, job, [&](const Scheme& scheme, Track& track, Strip strip) {
    if (scheme.way != Passage::Direct)
      return track.reduce_scatter(active, strip, reduction, in, out, parts);
    track.reduce_scatter_direct(active, strip, reduction, scheme.inputs, out, parts);
  });
}

}  // namespace pgcore
