#include "shm/selector.h"

#include "base/threads.h"

namespace pgcore {

namespace {

// Reading in place costs a round or two more, which shorter parts cannot win back.
constexpr std::size_t kDirectFromLength = 32 << 10;
// From about here the opening round is next to free, and threads always gain.
constexpr std::size_t kMediumBytes = 1 << 20;
// A scheme that needs no opening round is followed this often, before the ranks look again.
constexpr int kStandingCalls = 32;

// What a rank posts in the opening round.
struct Offer {
  SharedBuffers::Place in, out;
  const std::byte* address;
  std::uint8_t threads;  // for this call
  bool has_threads, overwrites_input;
};
static_assert(sizeof(Offer) <= Slot::kInline);

}  // namespace

template <class T>
void Selector::post(ActiveCall& active, const T& value) {
  std::memcpy(rounds_.outgoing(sizeof value), &value, sizeof value);
  track_.meet(active, sizeof value);
}

void Selector::run(ActiveCall& active, const Job& job, FunctionRef<void(const Scheme&)> execute) {
  if (job.direct == Job::Direct::MappedAlways) {
    Opening opening = open(active, job);
    if (opening.reach == Reach::Mapped) opening.scheme.passage = Passage::Direct;
    return execute(opening.scheme);
  }
  Record& record = records_[{job.kind, 63 - __builtin_clzll(job.bytes)}];
  if (record.standing_calls > 0 && !record.last->running()) {
    execute(record.standing);
    --record.standing_calls;
    record.last->count(0);
    return;
  }

  const Opening opening = open(active, job);
  Scheme schemes[Trial::kMostWays];
  const int count = list_schemes(job, opening, schemes);
  const auto key = std::tuple(opening.scheme.tracks > 1, opening.reach, count);
  Trial& trial = record.trials.try_emplace(key, count, job.bytes < kMediumBytes).first->second;
  const bool trying = trial.running();
  const Scheme& scheme = schemes[trial.way()];
  const double start = trying ? now() : 0;
  execute(scheme);
  if (trial.count(trying ? (now() - start) / job.bytes : 0)) conclude(active, trial);

  const bool threads_paused = opening.all_have_threads && opening.scheme.tracks == 1;
  const bool may_stand = !trying && !threads_paused && scheme.tracks == 1 &&
                         scheme.passage != Passage::Direct && job.bytes < kMediumBytes;
  record.last = &trial;
  record.standing = scheme;
  record.standing_calls = may_stand ? kStandingCalls : 0;
}

int Selector::list_schemes(const Job& job, const Opening& opening, Scheme* schemes) {
  int count = 0;
  const auto add = [&](Passage passage) -> Scheme& {
    schemes[count] = opening.scheme;
    schemes[count].passage = passage;
    return schemes[count++];
  };
  const bool threads = opening.scheme.tracks > 1;
  for (Passage passage : job.staged) {
    if (passage != Passage::Feed || !threads) add(passage);
  }
  if (opening.reach != Reach::None) add(Passage::Direct);
  if (threads && job.bytes < kMediumBytes / 2) add(*job.staged.begin()).tracks = 1;
  return count;
}

Selector::Opening Selector::open(ActiveCall& active, const Job& job) {
  const int size = rounds_.size(), me = rounds_.index();
  const bool direct = size > 1 && job.direct != Job::Direct::Never &&
                      (job.length >= kDirectFromLength || job.direct == Job::Direct::MappedAlways);
  SharedBuffers::Found in, out;
  if (direct) {
    in = shared_.find(job.in, job.in_bytes);
    if (job.out) out = job.out == job.in ? in : shared_.find(job.out, job.in_bytes);
    for (int rank = 0; job.trades && rank < size; ++rank) {
      const std::size_t skipped = job.trades[rank].from - job.in;
      std::memcpy(rounds_.outgoing_bulk() + rank * sizeof skipped, &skipped, sizeof skipped);
    }
  }
  const int threads = threads_for(job.bytes);
  const Offer own{in.place,
                  out.place,
                  job.in,
                  std::uint8_t(threads),
                  threads > 1 || thread_count() > 1,
                  job.overwrites_input};
  post(active, own);

  Opening opening;
  Scheme& scheme = opening.scheme;
  scheme.tracks = std::clamp<std::size_t>(job.length / Tracks::kUnit, 1, threads);
  opening.all_have_threads = true;
  bool intact = true;
  bool inputs_mapped = in.place.id != 0, outputs_mapped = out.place.id != 0;
  for (int rank = 0; rank < size; ++rank) {
    const Offer offer = rank == me ? own : posted<Offer>(rank);
    scheme.tracks = std::min<int>(scheme.tracks, offer.threads);
    opening.all_have_threads &= offer.has_threads;
    intact &= !offer.overwrites_input;
    inputs_mapped &= offer.in.id == in.place.id;
    outputs_mapped &= offer.out.id == out.place.id;
  }
  if (!direct || !intact) return opening;

  for (int rank = 0; rank < size; ++rank) {
    const Offer offer = rank == me ? own : posted<Offer>(rank);
    const std::byte* const noted = rounds_.incoming_bulk(rank) + me * sizeof(std::size_t);
    const std::size_t skipped = job.trades ? load_bytes<std::size_t>(noted) : 0;
    inputs_[rank] = {(inputs_mapped ? in.at(rank, offer.in) : offer.address) + skipped, 0};
    if (outputs_mapped) outputs_[rank] = {out.at(rank, offer.out), 0};
  }
  scheme.inputs = inputs_.data();
  scheme.outputs = outputs_mapped ? outputs_.data() : nullptr;
  if (inputs_mapped) {
    opening.reach = Reach::Mapped;
  } else if (job.direct == Job::Direct::Anywhere && kernel_reads(active)) {
    opening.reach = Reach::Kernel;
    for (int rank = 0; rank < size; ++rank) inputs_[rank].process = processes_[rank];
  }
  return opening;
}

// Whether every rank can read every other. The first call finds out.
bool Selector::kernel_reads(ActiveCall& active) {
  if (kernel_reads_) return *kernel_reads_;
  post(active, ProcessCard::own());
  bool readable = true;
  for (int rank = 0; rank < rounds_.size(); ++rank) {
    const auto card = posted<ProcessCard>(rank);
    processes_.push_back(card.process);
    readable = readable && (rank == rounds_.index() || card.readable());
  }
  post(active, readable);
  for (int rank = 0; rank < rounds_.size(); ++rank) readable &= posted<bool>(rank);
  return *(kernel_reads_ = readable);
}

void Selector::conclude(ActiveCall& active, Trial& trial) {
  Trial::Costs slowest = trial.costs();
  post(active, slowest);
  for (int rank = 0; rank < rounds_.size(); ++rank) {
    const auto costs = posted<Trial::Costs>(rank);
    for (int way = 0; way < Trial::kMostWays; ++way)
      slowest[way] = std::max(slowest[way], costs[way]);
  }
  trial.conclude(slowest);
}

}  // namespace pgcore
