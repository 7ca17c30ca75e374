#include "experts/stream.h"

namespace pgcore::experts {
namespace {

// Rows are cut at whole cache lines, and a pair's room must hold one for each slot.
std::size_t least_room(const ExpertPlan& plan) { return kLine * plan.slots; }

Rounds* usable_cells(Route& route, int size, const ExpertPlan& plan) {
  return cell_bytes(size) >= least_room(plan) ? route.cells() : nullptr;
}

std::size_t buffered_room(int size, const ExpertPlan& plan) {
  constexpr std::size_t kStepBytes = 8 << 20;  // enough to hide the latency between hosts
  return std::max({kStepBytes / size, kSlotBytes, least_room(plan)});
}

}  // namespace

Stream::Stream(ActiveCall& active, Route& route, const Topology& topology, const ExpertPlan& plan,
               Direction direction, std::size_t row_bytes)
    : active_(active),
      route_(route),
      plan_(plan),
      rank_(topology.rank),
      size_(topology.size),
      direction_(direction),
      row_bytes_(row_bytes),
      tokens_(row_bytes ? plan.head[pgkernel::kMostTokens] : 0),
      cells_(usable_cells(route, size_, plan)),
      room_(cells_ ? cell_bytes(size_) : buffered_room(size_, plan)),
      loads_(std::size_t(size_) * size_),
      crossing_rows_(loads_.size()),
      to_(size_),
      from_(size_) {}

void Stream::list_crossings() {
  for (std::size_t pair : crossings_) crossing_rows_[pair] = 0;
  crossings_.clear();
  const bool outward = direction_ == Direction::ToExperts;
  for (std::size_t source = 0; source < std::size_t(size_); ++source) {
    const int* const place = places(token_, source);
    for (unsigned slot = 0; slot < plan_.slots; ++slot) {
      if (place[slot] == pgkernel::kNoExpert) continue;
      const std::size_t owner = place[slot] >= 0 ? rank_ : pgkernel::owner_at(place[slot]);
      if (owner == source) continue;
      const std::size_t pair = outward ? source * size_ + owner : owner * size_ + source;
      if (!crossing_rows_[pair]) crossings_.push_back(pair);
      crossing_rows_[pair] = outward ? 1 : crossing_rows_[pair] + 1;
    }
  }
}

// Puts the parts of all ranks end to end.
template <class Bytes>
void Stream::lay_out(Area& area, std::vector<std::byte*>& parts, Bytes bytes) {
  std::size_t total = 0;
  for (int rank = 0; rank < size_; ++rank) total += bytes(rank);
  if (total > area.bytes || !area.memory.data()) {
    area.bytes = token_ < tokens_ ? std::max(total, room_ * (size_ - 1)) : total;
    area.memory = Buffer(area.bytes);
  }
  std::byte* part = area.memory.data();
  for (int rank = 0; rank < size_; part += bytes(rank++)) parts[rank] = part;
}

bool Stream::begin_step() {
  if (std::exchange(begun_, true) && token_ == tokens_) return false;
  pieces_.clear();
  std::fill(loads_.begin(), loads_.end(), 0);
  while (token_ < tokens_) {
    if (done_ == 0) list_crossings();
    std::size_t bytes = row_bytes_ - done_;
    for (std::size_t pair : crossings_) {
      const std::size_t left = room_ - loads_[pair], rows = crossing_rows_[pair];
      if (bytes * rows > left) bytes = round_down(left / rows, kLine);
    }
    for (std::size_t pair : crossings_) loads_[pair] += bytes * crossing_rows_[pair];
    if (bytes) pieces_.push_back({token_, done_, done_ + bytes});
    if ((done_ += bytes) < row_bytes_) break;
    ++token_, done_ = 0;
  }
  if (cells_) {
    for (int peer = 0; peer < size_; ++peer) to_[peer] = cells_->cell(peer);
  } else {
    lay_out(outgoing_, to_, [&](int peer) { return load(rank_, peer); });
  }
  return true;
}

void Stream::exchange() {
  if (cells_) {
    route_.meet(active_, 0);
    cells_->swap_cells();
    for (int peer = 0; peer < size_; ++peer) from_[peer] = cells_->cell(peer);
    return;
  }
  lay_out(incoming_, from_, [&](int peer) { return load(peer, rank_); });
  const auto traffic = [&](int from, int to) { return load(from, to); };
  route_.alltoallv(active_, outgoing_.memory.data(), incoming_.memory.data(),
                   {traffic, *std::max_element(loads_.begin(), loads_.end())});
}

}  // namespace pgcore::experts
