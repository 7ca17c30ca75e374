#include "net/pipeline.h"

#include "reduce/reduce.h"

namespace pgcore {

namespace {

constexpr std::size_t kLanes = 2;
// A chunk should stay in the cache from its arrival to its use, and yet outlast many latencies. It
// grows so that its pieces are worth their messages, up to the longest.
constexpr std::size_t kShortestChunk = 512 << 10, kLatenciesAChunk = 16, kLongestChunk = 4 << 20;
constexpr std::size_t kShortestPiece = 64 << 10, kLongestPiece = 512 << 10, kPieceUnit = 1 << 10;
// From here on, a transfer dwarfs the wait for its receiver's consent.
constexpr std::size_t kLongPiece = 256 << 10;

}  // namespace

Lane::Lane(Link& link, std::size_t bytes, const Topology& topology)
    : first(link, Channel::First),
      second(link, Channel::Second),
      sources(topology.size),
      aborts_(link.transport().traits.aborts),
      uncached_from_(uncached_from_network(topology.local_size())),
      memory_(link.allocate(bytes)),
      bytes_(bytes) {}

std::byte* Lane::take(std::size_t bytes) {
  if (bytes >= bytes_ - used_) fail(ErrorKind::Other, "a chunk does not fit its lane");
  return memory_ + std::exchange(used_, used_ + round_up(bytes, kLine));
}

bool Lane::may_send(const std::byte* data, std::size_t bytes) const {
  if (aborts_ || holds(data)) return true;
  // It could complete the peer's call ahead of the news that this one has failed: see overlap().
  if (ends_call_ && first.goes_unasked(bytes)) return false;
  // As many bytes from the start of a strided input may cover other memory, such as its flat copy.
  const View& in = call_->in;
  return call_->keeper && lies_in(data, in.data, in.bytes()) && in.contiguous();
}

const std::byte* Lane::sendable(const std::byte* data, std::size_t bytes) {
  if (bytes == 0 || may_send(data, bytes)) return data;
  std::byte* const copy = take(bytes);
  copy_bytes(copy, data, bytes);
  return copy;
}

const std::byte* Lane::receive(Transfers& stage, int rank, std::byte* place, std::size_t bytes,
                               bool in_use) {
  std::byte* landing = place;
  if (bytes && (!place || in_use || !(aborts_ || holds(place)))) {
    landing = take(bytes);
    if (place) copies_.push_back({&stage, place, landing, bytes});
  }
  stage.receive(rank, landing, bytes);
  return landing;
}

void Lane::copy_out(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (to == from || bytes == 0 || call_->out.bytes() < uncached_from_) {
    return copy_bytes(to, from, bytes);
  }
  copy_past_caches(to, from, bytes);
}

void Lane::begin(const Call& call, bool ends_call) {
  ends_call_ = ends_call;
  call_ = &call;
  used_ = 0;
  copies_.clear();
}

void Lane::end(Transfers& stage, const ActiveCall& active) {
  stage.wait(active);
  for (const Copy& copy : copies_) {
    if (copy.stage == &stage) copy_out(copy.to, copy.from, copy.bytes);
  }
}

Pipeline::Pipeline(Link& link, const Topology& topology, std::size_t message_cost)
    : link_(link),
      longest_chunk_(std::max(kLongestChunk, 4 * kPieceUnit * topology.size)),
      chunk_(std::clamp(kLatenciesAChunk * message_cost, kShortestChunk, longest_chunk_)) {
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    lanes_.emplace_back(link, 5 * longest_chunk_ + kLine, topology);
  }
}

std::size_t Pipeline::piece(std::size_t transfers) const {
  const std::size_t eager = link_.transport().traits.eager;
  std::size_t piece = std::clamp(chunk_ / transfers, kShortestPiece, kLongestPiece);
  if (eager && piece < kLongPiece) piece = piece < 2 * eager ? eager : kLongPiece;
  return round_down(std::min(piece, longest_chunk_ / (transfers + 1)), kPieceUnit);
}

bool Pipeline::are_short(std::size_t transfers, std::size_t bytes) const {
  return bytes < kLongPiece && transfers * bytes <= longest_chunk_;
}

std::size_t Pipeline::transfers(std::size_t piece) const { return chunk_ / piece; }

void Pipeline::run(const ActiveCall& active, std::size_t chunks, Step start, Step finish) {
  overlap(active, chunks, start, [&](Lane& lane, std::size_t chunk) {
    lane.end(lane.first, active);
    finish(lane, chunk);
  });
}

// One chunk's first stage is under way beside the second of the chunk before.
void Pipeline::run(const ActiveCall& active, std::size_t chunks, Step start, Step middle,
                   Step finish) {
  const auto open = [&](Lane& lane, std::size_t chunk) {
    start(lane, chunk);
    lane.end(lane.first, active);
    middle(lane, chunk);
  };
  overlap(active, chunks, open, [&](Lane& lane, std::size_t chunk) {
    lane.end(lane.second, active);
    finish(lane, chunk);
  });
}

// Each chunk is opened before the last is closed.
void Pipeline::overlap(const ActiveCall& active, std::size_t chunks, Step open, Step close) {
  try {
    for (std::size_t chunk = 0; chunk <= chunks; ++chunk) {
      if (chunk < chunks) {
        Lane& lane = lanes_[chunk % kLanes];
        lane.begin(active.call, chunk + kLanes >= chunks);
        open(lane, chunk);
      }
      if (chunk > 0) close(lanes_[(chunk - 1) % kLanes], chunk - 1);
    }
  } catch (const std::exception&) {
    fail_midway(active);
    throw;
  }
  // A peer that gave up has its input back, and may have changed it under a send that it could not
  // abort. It said so first.
  if (!link_.transport().traits.aborts) link_.catch_up();
  active.waiter.health.check();
}

// The other hosts hear the cause first, since an abort may close their connections.
void Pipeline::fail_midway(const ActiveCall& active) {
  Health& health = active.waiter.health;
  if (!health.broken()) health.fail_midway(current_error());
  if (health.closed()) {
    health.fail_closed_call();
  } else {
    link_.report(health.failure());
  }
  give_up();
  if (link_.abandoned() && active.call.keeper) active.call.keeper.keep();
}

void Pipeline::give_up() {
  for (Lane& lane : lanes_) {
    lane.first.give_up();
    lane.second.give_up();
  }
}

}  // namespace pgcore
