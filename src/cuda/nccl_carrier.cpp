// What the callers' threads do for messages over NCCL, and the watch over their deadlines.
#include "cuda/nccl_carrier.h"

#include "cuda/copies.h"
#include "cuda/waits.h"

namespace pgcore::cuda {
namespace {

std::string words_for(int peer) { return cat("a NCCL call for a message with rank ", peer); }

}  // namespace

NcclCarrier::NcclCarrier(Owner& owner, int device)
    : owner_(owner),
      health_(owner.health()),
      device_(device),
      shown_(health_.journal()),
      watcher_([this] { return watch(); }) {
  load_nccl();
  const OnDevice on(device);
  stream_ = new_stream();
  ferry_ = start_thread([this] { ferry(); });
}

NcclCarrier::End& NcclCarrier::end_for(int peer, bool receives) {
  std::lock_guard lock(mutex_);
  return ends_.try_emplace({peer, receives}, peer, receives, device_).first->second;
}

std::vector<NcclCarrier::End*> NcclCarrier::ends() {
  std::vector<End*> all;
  std::lock_guard lock(mutex_);
  for (auto& [key, end] : ends_) all.push_back(&end);
  return all;
}

std::vector<std::shared_ptr<Line>> NcclCarrier::lines() {
  std::vector<std::shared_ptr<Line>> all;
  for (End* end : ends()) all.push_back(end->line);
  return all;
}

void NcclCarrier::hear(int peer, const std::byte* note, std::size_t bytes) {
  if (bytes != sizeof(Note)) throw damaged_message(peer);
  std::lock_guard lock(mutex_);
  heard_.emplace_back(peer, load_bytes<Note>(note));
  news_ = true;
  woken_.notify_one();
}

void NcclCarrier::ask_ferry_to_tell(int peer, const Note& note) {
  std::lock_guard lock(mutex_);
  to_tell_.emplace_back(peer, note);
  news_ = true;
  woken_.notify_one();
}

// Only the send that asks waits for the answer. If that is late, later ones look for it.
std::optional<DeviceBytes> NcclCarrier::make_outbox(const Message& send, u32 number,
                                                    std::size_t bytes) {
  constexpr double kLongestWait = 5;
  End& end = end_for(send.peer, false);
  const bool asks = !end.growth.valid();
  const auto settled = [&](double) {
    health_.check();
    end.awaited = true;
    if (end.refused || health_.gone(end.peer)) return true;
    if (!has_ended(end.growth)) return false;
    end.growth.get();
    return end.peers_boxes > number;
  };
  try {
    if (asks) {
      Note note{Note::kGrow};
      note.load.bytes = bytes;
      if (number == 0) note.names = {new_nccl_name(), new_nccl_name()};
      end.growth = end.line->grow(bytes, note.names);
      ask_ferry_to_tell(end.peer, note);
    }
    const double seconds = asks ? std::min(send.timeout, kLongestWait) : 0;
    if (!poll_until(settled, seconds, send.interrupt)) return std::nullopt;
  } catch (const Error& error) {
    if (error.kind != ErrorKind::Backend || health_.broken()) throw;
    health_.log().warn(
        cat("CUDA messages to rank ", end.peer, " may go through the host: ", error.what()), true);
    return DeviceBytes{};
  }
  end.growth = {};
  return end.peers_boxes > number ? end.line->box(number) : DeviceBytes{};
}

void NcclCarrier::read_taken(int peer, u32* taken) {
  owner_.take_mail();
  const End& end = end_for(peer, false);
  std::copy(std::begin(end.numbers), std::end(end.numbers), taken);
}

// The notes of a round take about as long as the host does for this much.
std::size_t NcclCarrier::least_bytes() const { return 1 << 20; }

bool NcclCarrier::put(const Message& send, char* place, const Parcel& parcel) {
  // Several of the longest naps at the receiver; and the last parcel may be on a slow network.
  constexpr double kPatience = 0.1, kBytesPerSecond = 1e8;
  End& end = end_for(send.peer, false);
  const Load load = load_of(parcel, send.buffer);
  const auto wait_while = [&](Stage one, Stage other, double seconds) {
    const auto over = [&](double) {
      health_.check();
      const Stage stage = end.stage;
      return stage != one && stage != other;
    };
    poll_until(over, seconds, send.interrupt);
  };
  bool goes = false;
  const Finally free_room([&] {
    if (!goes) end.numbers[load.slot] = load.number;
  });
  copy_and_wait(place, send.buffer.data, load.bytes, send.stream);
  wait_while(Stage::Agreed, Stage::Launched, kPatience + end.last_bytes / kBytesPerSecond);
  if (end.stage == Stage::Idle) {
    end.timeout = send.gpu_timeout;
    end.last_bytes = load.bytes;
    end.stage = Stage::Offered;
    const Finally withdraw([&] {
      Stage offered = Stage::Offered;
      goes = !end.stage.compare_exchange_strong(offered, Stage::Withdrawn);
    });
    ask_ferry_to_tell(end.peer, {Note::kOffer, true, load, float(send.gpu_timeout)});
    wait_while(Stage::Offered, Stage::Offered, kPatience);
    // A receiver that cannot launch now may be waiting for what this caller launches next.
    wait_while(Stage::Agreed, Stage::Agreed, kPatience);
  }
  return goes;
}

// Has the ferry tell the sender, after what `stream` holds now.
void NcclCarrier::mark_taken(End& end, const Load& load, Stream stream) {
  Copy copy{load, stream, mark(stream)};
  std::lock_guard lock(mutex_);
  end.new_copies.push_back(std::move(copy));
  news_ = true;
  woken_.notify_one();
}

bool NcclCarrier::has_come(int source, const Parcel& parcel) {
  End& end = end_for(source, true);
  if (end.numbers[parcel.slot] == parcel.number) return true;
  end.awaited = true;
  owner_.take_mail();
  return false;
}

char* NcclCarrier::place_of(End& end, const Load& load) {
  const DeviceBytes box = end.line->box(load.box);
  if (load.slot >= kParcels || u64(load.offset) + load.bytes > box.bytes) {
    throw damaged_message(end.peer);
  }
  return box.base + load.offset;
}

void NcclCarrier::get(const Message& receive, const Parcel& parcel, Stream stream) {
  End& end = end_for(receive.peer, true);
  const Load load = load_of(parcel, receive.arrived);
  PG_CUDA(cuMemcpyAsync, receive.buffer.data, place_of(end, load), load.bytes, stream);
  mark_taken(end, load, stream);
}

void NcclCarrier::download(const Message& receive, const Parcel& parcel, std::byte* to) {
  End& end = end_for(receive.peer, true);
  const Load load = load_of(parcel, receive.arrived);
  copy_and_wait(to, place_of(end, load), load.bytes, stream_.get());
  mark_taken(end, load, stream_.get());
}

bool NcclCarrier::can_capture(int peer, bool receives) {
  End& end = end_for(peer, receives);
  const auto open = [&] { return end.line->box(0).base && (receives || end.peers_boxes); };
  // The message before the capture may not have waited for that.
  const auto settled = [&](double) {
    health_.check();
    return open() || end.refused || !(end.line->growing() || end.line->box(0).base);
  };
  poll_until(settled, Line::kLongestTest, nullptr);
  return open();
}

void NcclCarrier::capture(const Message& message, bool receives, const Capture& capture) {
  captured_ = true;
  end_for(message.peer, receives).line->replays().capture(message, capture);
}

void NcclCarrier::check() {
  if (!captured_) return;
  for (End* end : ends()) {
    if (!end->line->replays().mismatched()) continue;
    health_.fail(wrong_captured_message(end->peer, health_.topology().rank));
  }
}

// Returns how long the end has waited for its peer, and breaks the group if that is in vain.
double NcclCarrier::inspect(End& end, double time, bool probe) {
  Replays& replays = end.line->replays();
  const u32 turns = end.turns;
  if (std::exchange(end.seen_turns, turns) != turns || turns % 2 == 0) end.round_since = time;
  if (!replays.still_waits()) end.replay_since = time;
  const double in_round = time - end.round_since, in_replay = time - end.replay_since;
  const double waited = std::max(in_round, in_replay);
  if (probe && (end.awaited.exchange(false) || waited > 0)) health_.probe({end.peer});
  if (waited > kNcclGrace && health_.gone(end.peer)) {
    health_.fail(health_.peer_error({end.peer}, words_for(end.peer)));
  } else if (in_round > std::max(end.timeout.load(), kNcclGrace) || in_replay > replays.timeout()) {
    health_.fail(health_.timeout_error({end.peer}, words_for(end.peer), waited));
  }
  return waited;
}

bool NcclCarrier::watch() {
  const double time = clock_.seconds();
  const bool probe = time >= next_probe_;
  if (probe) next_probe_ = time + Health::kProbeEvery;
  check();
  std::pair longest{0.0, 0};
  for (End* end : ends()) {
    if (!health_.broken()) longest = std::max(longest, {inspect(*end, time, probe), end->peer});
  }
  const auto [waited, peer] = longest;
  waited > 0 ? shown_.show(words_for(peer), {peer}, waited) : shown_.hide();
  if (!health_.broken()) return true;
  for (End* end : ends()) end->line->abort();
  return false;
}

void NcclCarrier::stop(bool abort) {
  if (!ferry_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    aborting_ = abort;
    stopping_ = news_ = true;
    woken_.notify_one();
  }
  if (!abort) ferry_.join();
  watcher_.stop();
  shown_.hide();
  for (End* end : ends()) {
    if (abort || health_.broken() || !end->line->box(0).base) end->line->abort();
  }
  if (abort) ferry_.join();
}

}  // namespace pgcore::cuda
