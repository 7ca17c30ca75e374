// The thread that moves parcels over NCCL: see nccl_carrier.h.
//
// In a round on a line, the sender offers the parcels that are ready, the lower rank proposes, the
// higher accepts, both launch, and the receiver says that they have landed. It later says which
// have been taken, and their room is then free at both ends.
#include <set>

#include "cuda/nccl_carrier.h"
#include "cuda/waits.h"
#include "sync/waiter.h"

namespace pgcore::cuda {

void NcclCarrier::ferry() {
  // Nothing announces the end of a copy, so while one is awaited this bounds how late it is seen.
  constexpr double kAwake = 200e-6, kLongestBusyNap = 100e-6;
  try {
    const OnDevice on(device_);
    ignore_captures_of_other_threads();
    for (double moved_at = now(); !aborting_ && !health_.broken();) {
      if (step()) moved_at = now();
      const std::vector<End*> all = ends();
      const bool bound = proposed_ || std::any_of(all.begin(), all.end(),
                                                  [](const End* end) { return end->launched; });
      if (stopping_ && !bound) break;
      const bool busy = bound || unsent_;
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
  for (End* end : ends()) g_nccl_calls -= end->launched;
}

// True if anything happened.
bool NcclCarrier::step() {
  const Topology& topology = health_.topology();
  // The link to other hosts has a thread of its own, and so is only worth polling in a round.
  if (topology.local_size() > 1 || unsent_ || proposed_) owner_.take_mail();
  std::vector<std::pair<int, Note>> heard, to_tell;
  bool moved;
  {
    std::lock_guard lock(mutex_);
    moved = std::exchange(news_, false);
    heard.swap(heard_);
    to_tell.swap(to_tell_);
    for (auto& [key, end] : ends_) end.copies.splice(end.copies.end(), end.new_copies);
  }
  for (const auto& [peer, note] : to_tell) tell(end_for(peer, false), note);
  for (const auto& [peer, note] : heard) answer(peer, note);
  for (End* end : ends()) {
    if (end->landing && has_happened(end->landing)) {
      for (u32 i = 0; i < end->offer.count; ++i) {
        end->numbers[end->offer.loads[i].slot] = end->offer.loads[i].number;
      }
      end_round(*end);
      tell(*end, Note::kLanded);
      moved = true;
    }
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
  if (note.kind != Note::kGrow && note.count > Note::kMostLoads) throw damaged_message(peer);
  switch (note.kind) {
    case Note::kGrow:
      if (!stopping_) end.growth = end.line->grow(note.count, note.names);
      return;
    case Note::kGrown:
      ++end.peers_boxes;
      return;
    case Note::kRefused:
      end.refused = true;
      return;
    case Note::kOffer:
      end.timeout = note.timeout;
      return begin_round(end, note);
    case Note::kPropose:
      return turns_.push_back(&end);
    case Note::kAccept:
      if (proposed_ != &end) return;  // it was forgotten
      proposed_ = nullptr;
      return launch(end);
    case Note::kLanded:
      if (end.launched) end_round(end);
      return;
    case Note::kTaken:
      for (u32 i = 0; i < note.count; ++i) {
        end.numbers[note.loads[i].slot % kParcels] = note.loads[i].number;
      }
  }
}

bool NcclCarrier::report_growth(End& end) {
  if (!end.receives || !end.growth.valid() || !has_ended(end.growth)) return false;
  try {
    std::exchange(end.growth, {}).get();
    tell(end, Note::kGrown);
  } catch (const Error& error) {
    health_.log().warn(
        cat("CUDA messages from rank ", end.peer, " may go through the host: ", error.what()),
        false);
    tell(end, Note::kRefused);
  }
  return true;
}

// Tells of the copies that have ended: a sender's in an offer, and a receiver's as taken.
bool NcclCarrier::report_copies(End& end) {
  if (end.copies.empty() || (!end.receives && end.rounds % 2)) return false;
  Note note{end.receives ? Note::kTaken : Note::kOffer, 0, 0, float(end.timeout), {}};
  std::set<Stream> busy;
  for (auto copy = end.copies.begin(); copy != end.copies.end() && note.count < Note::kMostLoads;) {
    if (busy.count(copy->stream) || !has_happened(copy->done)) {
      busy.insert(copy++->stream);
      continue;
    }
    note.loads[note.count++] = copy->load;
    copy = end.copies.erase(copy);
  }
  if (note.count == 0) return false;
  tell(end, note);
  if (!end.receives) begin_round(end, note);
  return true;
}

void NcclCarrier::begin_round(End& end, const Note& offer) {
  end.offer = offer;
  ++end.rounds;
  if (health_.topology().rank < end.peer) turns_.push_back(&end);
}

void NcclCarrier::take_turns() {
  while (!turns_.empty() && !proposed_ && !stopping_) {
    End& end = *turns_.front();
    turns_.pop_front();
    const bool proposes = health_.topology().rank < end.peer;
    tell(end, proposes ? Note::kPropose : Note::kAccept);
    proposes ? void(proposed_ = &end) : launch(end);
  }
}

void NcclCarrier::launch(End& end) {
  end.launched = true;
  ++g_nccl_calls;
  for (u32 i = 0; i < end.offer.count; ++i) {
    end.line->transfer(place_of(end, end.offer.loads[i]), end.offer.loads[i].bytes);
  }
  if (end.receives) end.landing = mark(end.line->stream());
}

void NcclCarrier::end_round(End& end) {
  g_nccl_calls -= std::exchange(end.launched, false);
  if (!end.receives) unsent_ -= end.offer.count;
  end.landing = nullptr;
  ++end.rounds;
}

// A rank that closes finishes the rounds that it is bound to, and has no use for the rest.
void NcclCarrier::forget(End& end) {
  if (end.rounds % 2 && !end.landing) end_round(end);
  if (!end.receives) unsent_ -= end.copies.size();
  end.copies.clear();
  end.unsent_notes.clear();
  turns_.erase(std::remove(turns_.begin(), turns_.end(), &end), turns_.end());
  if (proposed_ == &end) proposed_ = nullptr;
}

}  // namespace pgcore::cuda
