#include "cuda/monitor.h"

#include <map>

#include "call/experts.h"
#include "cuda/carrier.h"

namespace pgcore::cuda {
namespace {

std::vector<int> ranks_in(u32 mask) {
  std::vector<int> ranks;
  for (int rank = 0; rank < kMaxPeers; ++rank) {
    if (mask >> rank & 1) ranks.push_back(rank);
  }
  return ranks;
}

Summary summary_of(const Header& header) { return {header.summary[0], header.summary[1]}; }

}  // namespace

Monitor::Monitor(Health& health, Status& status)
    : health_(health),
      status_(status),
      waits_(std::in_place, health.journal(), status.long_wait),
      watcher_([this] { return watch(); }) {}

void Monitor::stop() {
  if (!watcher_.stop()) return;
  waits_.reset();
  // A graph may be replayed after all ranks have closed the group.
  __atomic_store_n(&status_.gone, 0, __ATOMIC_RELAXED);
}

void Monitor::check_and_warn() {
  if (!failed() || health_.broken()) return;
  pass_on();
  health_.log().warn(health_.failure().what(), false);
}

bool Monitor::watch() {
  check_and_warn();
  if (health_.broken()) {
    abort();
    waits_.reset();
    return false;
  }
  waits_->look();
  // A rank may leave once it has done its part. Only a kernel knows whether it is still needed.
  const Topology& topology = health_.topology();
  u32 gone = 0;
  for (int rank = 0; rank < std::min(topology.size, kMaxPeers); ++rank) {
    if (rank != topology.rank && health_.gone(rank)) gone |= 1u << rank;
  }
  __atomic_store_n(&status_.gone, gone, __ATOMIC_RELAXED);
  return true;
}

// The ranks that had not begun the launch that failed.
std::vector<int> Monitor::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < health_.topology().size; ++rank) {
    if ((status_.headers[rank].signature ^ status_.epoch) & kEpochMask) ranks.push_back(rank);
  }
  return ranks;
}

Error Monitor::mismatch() const {
  const int size = health_.topology().size;
  std::map<u64, std::vector<int>> by_signature;
  for (int rank = 0; rank < size; ++rank) {
    by_signature[status_.headers[rank].signature & ~kHasWord].push_back(rank);
  }
  std::vector<std::vector<int>> parties;
  for (const auto& entry : by_signature) parties.push_back(entry.second);
  std::sort(parties.begin(), parties.end(), [](const auto& a, const auto& b) {
    return a.size() != b.size() ? a.size() > b.size() : a < b;
  });

  std::string text = cat("ranks disagree on a CUDA call of group \"", health_.name(), "\"");
  for (const std::vector<int>& party : parties) {
    text += cat("\n  ", name_ranks(party), ": ", describe(summary_of(status_.headers[party[0]])));
  }
  text +=
      "\nShapes, dims, sizes, algorithms and fusions must match too. The call had already returned "
      "when its kernels found this, so its outputs are undefined.";
  return Error(ErrorKind::Mismatch, text, minority(parties));
}

Error Monitor::failure_with(int peer) const {
  const int rank = health_.topology().rank;
  const std::string during = cat("a CUDA kernel for a message with rank ", peer);
  switch (status_.failure) {
    case kWrongSize:
      return Error(ErrorKind::Mismatch,
                   cat("ranks disagree on the sizes of an alltoallv: send_sizes[", rank,
                       "] of rank ", peer, " is not recv_sizes[", peer, "] of rank ", rank),
                   both_ends(peer, rank));
    case kWrongMessage:
      return wrong_captured_message(peer, rank);
    case kPeerGone:
      return health_.peer_error({peer}, during);
    case kTimeout:
      return health_.timeout_error({peer}, during, status_.timeout_ns * 1e-9);
    default:
      return Error(ErrorKind::Other, cat(during, " was aborted"));
  }
}

void Monitor::pass_on() {
  if (health_.broken()) return;
  if (experts_failed()) return health_.fail(expert_error(status_.expert_fault));
  const std::string during =
      cat("a CUDA kernel for ", describe(summary_of(status_.headers[health_.topology().rank])));
  if (status_.peer != kNoPeer) return health_.fail(failure_with(status_.peer));
  switch (status_.failure) {
    case kMismatch:
      return health_.fail(mismatch());
    case kPeerGone:
      return health_.fail(
          health_.peer_error(ranks_in(__atomic_load_n(&status_.gone, __ATOMIC_RELAXED)), during));
    case kTimeout: {
      const std::vector<int> late = absent();
      const double seconds = status_.timeout_ns * 1e-9;
      if (!late.empty()) return health_.fail(health_.timeout_error(late, during, seconds));
      return health_.fail(Error(
          ErrorKind::Timeout,
          cat(during, " did not finish in ", seconds, " s, although every rank began it. Other ",
              "kernels may have kept some of its blocks from running.", health_.last_calls())));
    }
    case kOverlap:
      return health_.fail(Error(
          ErrorKind::Other,
          cat("two CUDA calls of group \"", health_.name(), "\" ran at the same time on rank ",
              health_.topology().rank, ". Order a graph's replay with the group's other calls: ",
              "use one stream, or Stream.wait_stream."),
          {health_.topology().rank}));
    default:
      return health_.fail(Error(ErrorKind::Other, cat(during, " was aborted")));
  }
}

}  // namespace pgcore::cuda
