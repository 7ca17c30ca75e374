// The thread that moves parcels over NCCL: see nccl_carrier.h.
//
// In a round on a line, the sender offers a parcel, and the receiver says when its queue is clear.
// Unless the sender then withdraws, the lower rank proposes, the higher accepts, both launch, and
// the receiver says that the parcel has landed. A receiver that is the lower rank only proposes. It
// later says that the parcel is taken, and its room is then free at both ends.
#include <set>

#include "cuda/nccl_carrier.h"
#include "cuda/waits.h"
#include "sync/waiter.h"

namespace pgcore::cuda {

void NcclCarrier::ferry() {
  // Nothing announces the end of a GPU's work, so while one is awaited this bounds how late it is
  // seen.
  constexpr double kAwake = 200e-6, kLongestBusyNap = 100e-6;
  try {
    const OnDevice on(device_);
    ignore_captures_of_other_threads();
    for (double moved_at = now(); !aborting_ && !health_.broken();) {
      if (step()) moved_at = now();
      bool bound = proposed_, busy = false;
      for (const End* end : ends()) {
        bound |= end->stage == Stage::Launched;
        busy |= end->probe || (end->stage != Stage::Idle && end->stage != Stage::Withdrawn);
      }
      if (stopping_ && !bound) break;
      const double idle = now() - moved_at;
      if (busy && idle < kAwake) {
        std::this_thread::yield();
        continue;
      }
      const double nap = std::min(Waiter::nap(idle), busy ? kLongestBusyNap : 1.0);
      std::unique_lock lock(mutex_);
      woken_.wait_for(lock, std::chrono::duration<double>(nap), [&] { return news_; });
    }
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
  }
}

// True if anything happened.
bool NcclCarrier::step() {
  // The link to other hosts has a thread of its own, and so is only worth polling in a round.
  bool polls = health_.topology().local_size() > 1;
  for (const End* end : ends()) polls |= end->stage != Stage::Idle;
  if (polls) owner_.take_mail();
  std::vector<std::pair<int, Note>> heard, to_tell;
  bool moved;
  {
    std::lock_guard lock(mutex_);
    moved = std::exchange(news_, false);
    heard.swap(heard_);
    to_tell.swap(to_tell_);
    for (auto& [key, end] : ends_) end.copies.splice(end.copies.end(), end.new_copies);
  }
  for (const auto& [peer, note] : to_tell) {
    End& end = end_for(peer, false);
    if (note.kind == Note::kOffer) end.load = note.load;
    tell(end, note);
  }
  for (const auto& [peer, note] : heard) answer(peer, note);
  for (End* end : ends()) {
    moved |= report_round(*end);
    if (health_.declared_presence(end->peer) == Presence::Closed) forget(*end);
    moved |= report_growth(*end);
    moved |= report_copies(*end);
    flush(*end);
  }
  take_turns();
  return moved;
}

void NcclCarrier::tell(End& end, Note note) {
  note.from_sender = !end.receives;
  end.unsent_notes.push_back(note);
  flush(end);
}

void NcclCarrier::flush(End& end) {
  std::deque<Note>& notes = end.unsent_notes;
  while (!notes.empty() && owner_.tell(end.peer, &notes.front(), sizeof(Note))) notes.pop_front();
}

void NcclCarrier::answer(int peer, const Note& note) {
  End& end = end_for(peer, note.from_sender);
  switch (note.kind) {
    case Note::kGrow:
      if (!stopping_) end.growth = end.line->grow(note.load.bytes, note.names);
      return;
    case Note::kGrown:
      ++end.peers_boxes;
      return;
    case Note::kRefused:
      end.refused = true;
      return;
    case Note::kOffer:
      end.timeout = note.timeout;
      end.load = note.load;
      PG_CUDA(cuMemsetD32Async, place_of(end, end.load), 0, 1, end.line->stream());
      end.probe = mark(end.line->stream());
      return;
    case Note::kClear:
    case Note::kPropose:
      return end.receives ? turns_.push_back(&end) : commit_or_withdraw(end);
    case Note::kAccept:
      if (proposed_ != &end) return;  // it was forgotten
      proposed_ = nullptr;
      return launch(end);
    case Note::kWithdraw:
    case Note::kLanded:
      return end_round(end);
    case Note::kTaken:
      end.numbers[note.load.slot % kParcels] = note.load.number;
  }
}

void NcclCarrier::commit_or_withdraw(End& end) {
  if (Stage offered = Stage::Offered; end.stage.compare_exchange_strong(offered, Stage::Agreed)) {
    ++unsent_;
    return turns_.push_back(&end);
  }
  tell(end, {Note::kWithdraw});
  end_round(end);
}

bool NcclCarrier::report_growth(End& end) {
  if (!end.receives || !end.growth.valid() || !has_ended(end.growth)) return false;
  try {
    std::exchange(end.growth, {}).get();
    tell(end, {Note::kGrown});
  } catch (const Error& error) {
    health_.log().warn(
        cat("CUDA messages from rank ", end.peer, " may go through the host: ", error.what()),
        false);
    tell(end, {Note::kRefused});
  }
  return true;
}

bool NcclCarrier::report_round(End& end) {
  if (end.probe && has_happened(end.probe)) {
    end.probe = nullptr;
    end.stage = Stage::Agreed;
    proposes(end) ? turns_.push_back(&end) : tell(end, {Note::kClear});
    return true;
  }
  if (!end.landing || !has_happened(end.landing)) return false;
  end.landing = nullptr;
  end.numbers[end.load.slot] = end.load.number;
  end_round(end);
  tell(end, {Note::kLanded});
  return true;
}

bool NcclCarrier::report_copies(End& end) {
  const std::size_t before = end.copies.size();
  std::set<Stream> busy;
  end.copies.remove_if([&](const Copy& copy) {
    if (busy.count(copy.stream) || !has_happened(copy.done)) {
      busy.insert(copy.stream);
      return false;
    }
    tell(end, {Note::kTaken, false, copy.load});
    return true;
  });
  return end.copies.size() < before;
}

void NcclCarrier::take_turns() {
  while (!turns_.empty() && !proposed_ && !stopping_) {
    End& end = *turns_.front();
    turns_.pop_front();
    ++end.turns;
    tell(end, {proposes(end) ? Note::kPropose : Note::kAccept});
    proposes(end) ? void(proposed_ = &end) : launch(end);
  }
}

void NcclCarrier::launch(End& end) {
  end.line->transfer(place_of(end, end.load), end.load.bytes);
  if (end.receives) end.landing = mark(end.line->stream());
  end.stage = Stage::Launched;
}

void NcclCarrier::end_round(End& end) {
  if (proposed_ == &end) proposed_ = nullptr;
  end.turns += end.turns % 2;
  const Stage last = end.stage.exchange(Stage::Idle);
  unsent_ -= !end.receives && (last == Stage::Agreed || last == Stage::Launched);
}

// A rank that closes finishes the rounds that it is bound to, and has no use for the rest.
void NcclCarrier::forget(End& end) {
  if (!end.landing) end_round(end);
  end.probe = nullptr;
  end.copies.clear();
  end.unsent_notes.clear();
  turns_.erase(std::remove(turns_.begin(), turns_.end(), &end), turns_.end());
}

}  // namespace pgcore::cuda
