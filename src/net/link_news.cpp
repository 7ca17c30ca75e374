// What a link tells the other hosts, and hears from them: surveys, a broken group, and goodbyes.
#include "base/stopwatch.h"
#include "net/link.h"

namespace pgcore {

namespace {

constexpr double kSurveySeconds = 1, kGoodbyeSeconds = 5;
// For the surveys of a long wait: how long each takes, and the bounds of the pause between two.
constexpr double kWatchSeconds = 0.4, kLongestPause = 10, kPingsPerSecond = 200;

// Ranks that cannot keep up with the pings would never get to their calls. The warning of a long
// wait still gets an answer in time.
double swamped_pause(std::size_t ranks) { return std::min(ranks / 2.0, 0.8 * Waiter::kWarnAfter); }

}  // namespace

void Link::tell(int rank, Head::Kind kind, const Numbers& numbers, const std::string& text) {
  if (peers_[rank].parted() && kind != Head::kGoodbye && kind != Head::kNoted) return;
  // No more of either is ever kept.
  const std::size_t count = std::min(numbers.size(), 1 + sizeof GroupState::ranks / sizeof(int));
  const std::size_t length = std::min(text.size(), sizeof GroupState::text);
  Frame frame = new_frame({kind, std::uint16_t(count), std::uint32_t(length)});
  std::byte* const body = frame.memory.data() + sizeof(Head);
  copy_bytes(body, numbers.data(), count * sizeof numbers[0]);
  copy_bytes(body + count * sizeof numbers[0], text.data(), length);
  send(rank, std::move(frame));
}

// Sends a rank its last frame, unless it has had it.
void Link::part(int rank, Head::Kind kind, const std::string& exit_error) {
  Peer& peer = peers_[rank];
  const std::uint64_t transfers = peer.transfers_to.fetch_or(kParted);
  if (transfers & kParted) return;
  const auto calls = std::int64_t(health_->call_of(topology_.rank));
  tell(rank, kind, {std::int64_t(peer.frames_to + 1), std::int64_t(transfers), calls}, exit_error);
}

void Link::hear(int source, int kind, const Numbers& numbers, const std::string& text) {
  Peer& peer = peers_[source];
  if (kind == Head::kPing && numbers.size() == 1) {
    if (numbers[0] == 0) return;
    const std::lock_guard lock(sending_);
    tell(source, Head::kPong, {numbers[0], std::int64_t(health_->call_of(topology_.rank))});
  } else if (kind == Head::kPong && numbers.size() == 2) {
    peer.calls = numbers[1];
    peer.survey = std::max(peer.survey.load(), numbers[0]);
  } else if (kind == Head::kBroken && !numbers.empty()) {
    health_->fail(Error(ErrorKind(numbers[0]), text, {numbers.begin() + 1, numbers.end()}), false);
    broken_ = true;
  } else if ((kind == Head::kGoodbye || kind == Head::kNoted) && numbers.size() == 3) {
    peer.tally_of_frames = numbers[0];
    peer.tally_of_transfers = numbers[1];
    if (kind == Head::kGoodbye) {
      const Presence presence = text.empty() ? Presence::Closed : Presence::Crashed;
      health_->note_departure(source, presence, numbers[2], text);
      unanswered_.push_back(source);
    }
    peer.present = false;
  } else {
    fail(ErrorKind::Backend, "rank ", source, " sent a damaged frame");
  }
}

// A rank may leave once this one has all that it sent for collectives.
void Link::answer_goodbyes() {
  const auto answer = [&](int rank) {
    const Peer& peer = peers_[rank];
    if (peer.transfers_from < peer.tally_of_transfers && !health_->broken()) return false;
    const std::lock_guard lock(sending_);
    part(rank, Head::kNoted, "");
    return true;
  };
  unanswered_.erase(std::remove_if(unanswered_.begin(), unanswered_.end(), answer),
                    unanswered_.end());
}

void Link::lose(int rank) {
  if (!peers_[rank].present) return;
  health_->note_departure(rank, Presence::Died, 0, "");
  peers_[rank].present = false;
}

// A frame to a rank that has died fails, which is all that a probe is for.
void Link::probe(int rank) {
  const std::lock_guard lock(sending_);
  if (peers_[rank].unsent.size() < 2) tell(rank, Head::kPing, {0});
}

// Starts a survey, and gives its number.
std::int64_t Link::ask() {
  const std::lock_guard lock(sending_);
  const std::int64_t survey = ++surveys_;
  for (int rank : remote_) {
    if (peers_[rank].present) tell(rank, Head::kPing, {survey});
  }
  return survey;
}

bool Link::is_silent(int rank, std::int64_t survey) const {
  return peers_[rank].present && peers_[rank].survey < survey;
}

std::vector<int> Link::behind(std::int64_t survey, std::uint64_t call) const {
  std::vector<int> ranks;
  for (int rank : remote_) {
    const Peer& peer = peers_[rank];
    if (is_silent(rank, survey) || (peer.present && std::uint64_t(peer.calls) < call)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::vector<int> Link::survey(std::uint64_t call) {
  const std::int64_t survey = ask();
  const auto answered = [&] {
    return std::none_of(remote_.begin(), remote_.end(),
                        [&](int rank) { return is_silent(rank, survey); });
  };
  wait_until([&] { return health_->broken() || answered(); }, kSurveySeconds, nullptr);
  return behind(survey, call);
}

// Each waiting rank asks all others, so the surveys of a large group, or of a long wait, are rare.
std::vector<int> Link::late(std::uint64_t call) {
  const std::lock_guard lock(watching_);
  const double time = now();
  if (watch_.call != call) watch_ = {call, time, time, 0, {}};
  const double since_asked = time - watch_.asked_at;
  if (watch_.survey && since_asked >= kWatchSeconds) {
    const auto silent = [&](int rank) { return is_silent(rank, watch_.survey); };
    const std::size_t silent_ranks = std::count_if(remote_.begin(), remote_.end(), silent);
    swamped_ = 2 * silent_ranks > remote_.size();
    watch_.late = behind(std::exchange(watch_.survey, 0), call);
  }
  const double usual = std::max({kWatchSeconds, std::min((time - watch_.since) / 4, kLongestPause),
                                 remote_.size() / kPingsPerSecond});
  const double pause = std::max(usual, swamped_ ? swamped_pause(remote_.size()) : 0);
  if (!watch_.survey && since_asked >= pause) {
    watch_.survey = ask();
    watch_.asked_at = time;
  }
  return watch_.late;
}

void Link::report(const Error& error) {
  broken_ = true;
  const std::lock_guard lock(sending_);
  if (std::exchange(reported_, true)) return;
  try {
    Numbers numbers{std::int64_t(error.kind)};
    numbers.insert(numbers.end(), error.ranks.begin(), error.ranks.end());
    for (int rank : remote_) {
      if (peers_[rank].present) tell(rank, Head::kBroken, numbers, error.what());
    }
  } catch (const std::exception&) {
    // Out of memory: the peers find out at their deadline.
  }
}

bool Link::wait_until(FunctionRef<bool()> done, double seconds, Interrupt interrupt) {
  Stopwatch clock;
  for (double moved_at = 0, next_look = Waiter::kTick; !done();) {
    const double time = clock.seconds();
    if (time >= seconds) return false;
    if (time >= next_look) {
      if (interrupt && interrupt()) fail(ErrorKind::Interrupt, "interrupted");
      next_look = time + Waiter::kTick;
    }
    if (poll()) {
      moved_at = time;
    } else {
      std::this_thread::sleep_for(std::chrono::duration<double>(Waiter::nap(time - moved_at)));
    }
  }
  return true;
}

void Link::close(const std::string& exit_error, double timeout, Interrupt interrupt,
                 FunctionRef<void()> give_up) {
  stop_serving();
  const Finally at_last([&] {
    give_up();
    const std::lock_guard lock(receiving_);
    shut();
  });
  const auto no_peer = [&](auto holds) {
    const std::lock_guard lock(sending_);
    return std::none_of(peers_.begin(), peers_.end(), holds);
  };
  const auto is_owed = [](const Peer& peer) { return peer.present && peer.owed; };
  wait_until([&] { return broken_ || no_peer(is_owed); }, timeout, interrupt);
  {
    const std::lock_guard lock(sending_);
    for (int rank : remote_) part(rank, Head::kGoodbye, exit_error);
  }
  const auto is_awaited = [](const Peer& peer) { return peer.present.load(); };
  // One that has died has no tally, and takes no more frames.
  const auto sent = [&] {
    const std::scoped_lock lock(receiving_, sending_);
    return std::all_of(peers_.begin(), peers_.end(), [](const Peer& peer) {
      return peer.unsent.empty() || !peer.tally_of_frames;
    });
  };
  wait_until([&] { return no_peer(is_awaited) && sent(); },
             timeout > 0 && !broken_ ? kGoodbyeSeconds : kSurveySeconds, interrupt);
}

void Link::shut() {
  shut_ = true;
  const std::lock_guard lock(sending_);
  bool drained = true;
  for (int rank : remote_) {
    Peer& peer = peers_[rank];
    peer.transfers_to |= kParted;
    drained &= peer.tally_of_frames && peer.tally_of_frames == peer.frames_from &&
               peer.tally_of_transfers == peer.transfers_from && peer.unsent.empty();
    for (Frame& frame : peer.unsent) {
      if (!transport_->give_up(frame.request)) frame.memory.release();
    }
    peer.unsent.clear();
  }
  for (Listener& listener : listeners_) {
    for (Request& request : listener.requests) {
      if (!transport_->give_up(request)) abandon();
    }
  }
  spares_.clear();
  transport_->close();
  drained_ = drained && !abandoned_;
  for (SharedMemory& memory : memory_) {
    if (!abandoned_) memory.release();
  }
}

}  // namespace pgcore
