// Sending and receiving a link's frames.
#include "net/link.h"

#include <sched.h>

#include "reduce/reduce.h"

namespace pgcore {

namespace {

// A longer record goes as several frames, so that its copies at both ends overlap the network.
constexpr std::size_t kFrameBytes = 256 << 10;
// Lending takes two more frames, and makes the send wait for its receiver's host. Up to some frames
// of the eager limit cost less than the round trips that they spare.
constexpr std::size_t kLongestCopy = 128 << 10, kMostEagerFrames = 5;
// Past this many bytes on their way to one rank, a send waits. A frame counts for its upkeep too.
constexpr std::size_t kWindow = 8 << 20, kUpkeep = 256;

// Seconds. Frames come in bursts, so the link's thread stays awake this long after it moved one.
constexpr double kBurst = 2e-4;
// While callers poll, it looks in no more often than this.
constexpr double kStandBy = 1e-3;

}  // namespace

Link::Link(std::shared_ptr<Transport> transport, const Topology& topology)
    : transport_(std::move(transport)),
      topology_(topology),
      peers_(topology.host_count() > 1 ? topology.size : 0) {
  for (int rank = 0; rank < topology.size; ++rank) {
    if (topology.is_local(rank)) continue;
    if (!transport_) fail(ErrorKind::Other, "a group on several hosts needs a transport");
    remote_.push_back(rank);
    peers_[rank].present = true;
  }
}

Link::~Link() {
  stop_serving();
  for (SharedMemory& memory : memory_) {
    if (!shut_ || abandoned_) memory.leak();
  }
}

void Link::open(Health& health, Deliver deliver) {
  health_ = &health;
  deliver_ = std::move(deliver);
  const auto sources = transport_->traits.any_peer ? std::vector{Request::kAnyPeer} : remote_;
  std::byte* memory = allocate(sources.size() * kPosted * kFrameBytes);
  for (int source : sources) {
    listeners_.push_back({source, memory, {}});
    memory += kPosted * kFrameBytes;
  }
  thread_ = start_thread([this] { serve(); });
}

// Large arrays start just after a page does, and copy_bytes is slow between nearly the same places
// in two pages.
std::byte* Link::allocate(std::size_t bytes) {
  constexpr std::size_t kHalfPage = 2048;
  return memory_.emplace_back(-1, kHalfPage + bytes).data() + kHalfPage;
}

bool Link::count_send(int rank, std::size_t bytes) {
  bytes_sent_.store(bytes_sent_.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
  return !(peers_[rank].transfers_to.fetch_add(1) & kParted);
}

std::pair<std::uint64_t, std::uint64_t> Link::traffic() const {
  std::uint64_t transfers = 0;
  for (const Peer& peer : peers_) transfers += peer.transfers_to & ~kParted;
  return {transfers, bytes_sent_};
}

Link::Frame Link::new_frame(Head head) {
  Frame frame{{}, nullptr, sizeof head + head.numbers * sizeof(std::int64_t) + head.bytes, {}};
  if (frame.bytes == kFrameBytes && !spares_.empty()) {
    frame.memory = std::move(spares_.back());
    spares_.pop_back();
  } else {
    frame.memory = Buffer(frame.bytes);
  }
  frame.data = frame.memory.data();
  std::memcpy(frame.memory.data(), &head, sizeof head);
  return frame;
}

void Link::send(int rank, Frame frame) {
  Peer& peer = peers_[rank];
  const bool was_busy = !peer.unsent.empty();
  Frame& queued = peer.unsent.emplace_back(std::move(frame));
  ++peer.frames_to;
  peer.unsent_bytes += queued.bytes + kUpkeep;
  queued.request = transport_->send(rank, Channel::Frames, queued.data, queued.bytes);
  reap(rank);
  if (peer.unsent.empty() && lost_.empty()) return;
  if (!was_busy && std::find(busy_.begin(), busy_.end(), rank) == busy_.end()) {
    busy_.push_back(rank);
  }
  unfinished_ = true;
  if (peer.owed) stir();
}

// Lets go of the frames to that rank that have ended.
void Link::reap(int rank) {
  Peer& peer = peers_[rank];
  const std::size_t before = peer.unsent_bytes;
  const bool was_owed = peer.owed;
  for (; !peer.unsent.empty() && transport_->ended(peer.unsent.front().request);
       peer.unsent.pop_front()) {
    Frame& frame = peer.unsent.front();
    if (frame.request.state == Request::kFailed) lost_.push_back(rank);
    peer.unsent_bytes -= frame.bytes + kUpkeep;
    if (!frame.memory.data()) {
      if (--peer.lent_frames == 0) health_->wakeups().wake_self();
    } else if (frame.bytes == kFrameBytes && spares_.size() < kWindow / kFrameBytes) {
      spares_.push_back(std::move(frame.memory));
    }
  }
  peer.owed &= !peer.unsent.empty();
  if (before >= kWindow && peer.unsent_bytes < kWindow) health_->wakeups().wake_self();
  if (was_owed && peer.unsent_bytes != before) ++moves_;
}

bool Link::post(int rank, const std::byte* head, std::size_t head_bytes, const std::byte* body,
                std::size_t body_bytes) {
  std::lock_guard lock(sending_);
  Peer& peer = peers_[rank];
  if (peer.lent_frames) reap(rank);
  if (peer.parted() || peer.unsent_bytes >= kWindow || peer.lent_frames) return false;
  const std::size_t eager = transport_->traits.eager;
  const std::size_t longest = body_bytes <= kMostEagerFrames * eager && eager ? eager : kFrameBytes;
  do {
    const std::size_t part = std::min(body_bytes, longest - sizeof(Head) - head_bytes);
    Frame frame = new_frame({Head::kRecord, 0, std::uint32_t(head_bytes + part)});
    copy_bytes(frame.memory.data() + sizeof(Head), head, head_bytes);
    copy_bytes(frame.memory.data() + sizeof(Head) + head_bytes, body, part);
    peer.owed = true;
    send(rank, std::move(frame));
    head_bytes = 0;
    body += part;
    body_bytes -= part;
  } while (body_bytes);
  return true;
}

std::size_t Link::longest_post() const {
  return std::max(kLongestCopy, kMostEagerFrames * transport_->traits.eager);
}

bool Link::lend(int rank, const std::byte* head, std::size_t head_bytes, const std::byte* body,
                std::size_t body_bytes) {
  std::lock_guard lock(sending_);
  Peer& peer = peers_[rank];
  if (peer.parted() || peer.unsent_bytes >= kWindow) return false;
  peer.owed = true;
  tell(rank, Head::kRecord, {std::int64_t(body_bytes)},
       {reinterpret_cast<const char*>(head), head_bytes});
  for (std::size_t at = 0; at < body_bytes; at += kFrameBytes) {
    ++peer.lent_frames;
    peer.owed = true;
    send(rank, {{}, body + at, window(body_bytes, at, kFrameBytes), {}});
  }
  return true;
}

void Link::send_raw(int rank, const std::string& bytes) {
  Frame frame{Buffer(bytes.size()), nullptr, bytes.size(), {}};
  frame.data = frame.memory.data();
  copy_bytes(frame.memory.data(), bytes.data(), bytes.size());
  std::lock_guard lock(sending_);
  send(rank, std::move(frame));
}

bool Link::poll() {
  attended_.store(true, std::memory_order_relaxed);
  const std::unique_lock lock(receiving_, std::try_to_lock);
  if (!lock || !advance()) return false;
  stirred_.store(true, std::memory_order_relaxed);
  return true;
}

void Link::catch_up() {
  // A flood of messages must not hold up the caller.
  const std::lock_guard lock(receiving_);
  try {
    for (Listener& listener : listeners_) {
      for (int frames = 0; !shut_ && frames < 4 * kPosted && listen(listener); ++frames) {
      }
    }
  } catch (const std::exception&) {
    health_->fail_midway(current_error());
  }
}

// Takes one record from each listener at most, so that a caller can post its next receive before
// the next comes in. An error, such as a damaged frame, breaks the group.
bool Link::advance() {
  if (shut_) return false;
  const std::uint64_t before = moves_;
  try {
    for (Listener& listener : listeners_) {
      while (listen(listener) && moves_ == before) {
      }
    }
    if (!unanswered_.empty()) answer_goodbyes();
    if (!unfinished_) return moves_ != before;
    std::unique_lock lock(sending_, std::try_to_lock);
    if (!lock) return moves_ != before;
    const auto is_idle = [&](int rank) {
      reap(rank);
      return peers_[rank].unsent.empty();
    };
    busy_.erase(std::remove_if(busy_.begin(), busy_.end(), is_idle), busy_.end());
    unfinished_ = !busy_.empty();
    const std::vector<int> lost = std::exchange(lost_, {});
    lock.unlock();
    for (int rank : lost) {
      // What it sent before it left still counts.
      for (Listener& listener : listeners_) {
        while (listener.source == rank && listen(listener)) {
        }
      }
      lose(rank);
    }
  } catch (const std::exception&) {
    health_->fail_midway(current_error());
  }
  return moves_ != before;
}

// True if it took a frame. The transport gets the next receive only at the next call, which keeps
// that off this frame's path.
bool Link::listen(Listener& listener) {
  if (listener.ended) return false;
  const auto memory = [&](std::uint64_t turn) {
    return listener.memory + turn % kPosted * kFrameBytes;
  };
  const bool any_peer = listener.source == Request::kAnyPeer;
  for (; listener.posted - listener.taken < kPosted; ++listener.posted) {
    listener.requests[listener.posted % kPosted] =
        transport_->receive(listener.source, Channel::Frames, memory(listener.posted), kFrameBytes);
  }
  Request& request = listener.requests[listener.taken % kPosted];
  if (!transport_->ended(request)) return false;
  if (request.state == Request::kFailed) {
    listener.ended = true;
    if (any_peer) fail(ErrorKind::Backend, "receiving from other hosts failed: ", request.failure);
    lose(listener.source);
    return false;
  }
  take(request.peer, memory(listener.taken++));
  listener.ended = !any_peer && !peers_[listener.source].present;
  return true;
}

void Link::take(int source, const std::byte* frame) {
  if (source < 0 || source >= topology_.size || topology_.is_local(source)) {
    fail(ErrorKind::Backend, "a frame came from rank ", source, ", which is on no other host");
  }
  Peer& peer = peers_[source];
  ++peer.frames_from;
  if (const std::size_t bytes = std::min(peer.headless_bytes, kFrameBytes)) {
    peer.headless_bytes -= bytes;
    ++moves_;
    return deliver_(source, frame, bytes);
  }
  const auto head = load_bytes<Head>(frame);
  const std::size_t start = sizeof head + head.numbers * sizeof(std::int64_t);
  if (start + head.bytes > kFrameBytes) {
    fail(ErrorKind::Backend, "rank ", source, " sent a damaged frame");
  }
  if (head.kind != Head::kPing && head.kind != Head::kPong) ++moves_;
  if (head.kind == Head::kRecord) {
    if (head.numbers) peer.headless_bytes = load_bytes<std::uint64_t>(frame + sizeof head);
    return deliver_(source, frame + start, head.bytes);
  }
  Numbers numbers(head.numbers);
  copy_bytes(numbers.data(), frame + sizeof head, start - sizeof head);
  hear(source, head.kind, numbers, {reinterpret_cast<const char*>(frame + start), head.bytes});
}

// Says that there is work, which ends a long nap of the link's thread.
void Link::stir() {
  stirred_ = true;
  if (!dozing_) return;
  const std::lock_guard lock(napping_);
  dozing_ = false;
  woken_.notify_one();
}

void Link::serve() {
  double stirred_at = now(), awake_until = 0;
  for (std::unique_lock lock(napping_); !stopped_;) {
    lock.unlock();
    const bool attended = attended_.exchange(false);
    bool moved = false;
    if (!attended) {
      const std::unique_lock receiving(receiving_, std::try_to_lock);
      moved = receiving && advance();
    }
    const double time = now();
    if (stirred_.exchange(false) || moved) stirred_at = time;
    if (moved) awake_until = time + kBurst;
    const bool awake = !attended && time < awake_until;
    if (awake && !moved) sched_yield();
    lock.lock();
    if (awake || stopped_) continue;
    const double seconds = std::max(Waiter::nap(time - stirred_at), attended ? kStandBy : 0);
    dozing_ = seconds > kStandBy;
    if (!dozing_ || !stirred_) woken_.wait_for(lock, std::chrono::duration<double>(seconds));
    dozing_ = false;
  }
}

void Link::stop_serving() {
  {
    const std::lock_guard lock(napping_);
    stopped_ = true;
  }
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
}

}  // namespace pgcore
