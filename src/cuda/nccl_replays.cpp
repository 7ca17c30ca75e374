#include "cuda/nccl_replays.h"

namespace pgcore::cuda {

struct Replays::Words {
  static constexpr u32 kSeen = 2;  // digests are odd

  // A message starts by writing its digest to the first two, and ends by clearing the first.
  std::atomic<u32> waiting{0};
  u32 own = 0, theirs = 0;
  std::atomic<bool> mismatched{false};
};

void Replays::open(void* page, char* ring) {
  static_assert(sizeof(Words) <= kPageBytes);
  ring_ = ring;
  words_ = new (page) Words;
}

bool Replays::mismatched() const {
  const Words* const words = words_;
  return words && words->mismatched;
}

bool Replays::still_waits() {
  Words* const words = words_;
  u32 state = words ? words->waiting.load() : 0;
  if (state % 2) words->waiting.compare_exchange_strong(state, Words::kSeen);
  return state == Words::kSeen;
}

// The digests are compared before the data is asked for, since a size that differs can hang.
void Replays::transfer(const Message& message, void* data) {
  const auto compare = [](void* page) {
    Words& words = *static_cast<Words*>(page);
    if (words.own != words.theirs) words.mismatched = true;
  };
  Words& words = *words_;
  const Stream stream = message.stream;
  PG_CUDA(cuMemsetD32Async, &words.waiting, u32(digest_of(message)) | 1, 2, stream);
  communicator_.transfer(receives_, receives_ ? &words.theirs : &words.own, sizeof(u32), stream);
  if (receives_) PG_CUDA(cuLaunchHostFunc, stream, compare, &words);
  if (message.buffer.count())
    communicator_.transfer(receives_, data, message.buffer.bytes(), stream);
  PG_CUDA(cuMemsetD32Async, &words.waiting, 0, 1, stream);
}

// The stream goes on after a copy. Only the end of the graph waits for the branch, so the ring is
// empty whenever a graph starts.
void Replays::send_on_branch(const Message& message) {
  const Stream stream = message.stream;
  const std::size_t bytes = message.buffer.bytes();
  if (ring_used_ + bytes > pgkernel::kGraphRingBytes) {
    capture_also_after(stream, last_send_);
    ring_used_ = 0;
  }
  if (bytes > pgkernel::kGraphRingBytes) return transfer(message, message.buffer.data);
  char* const place = ring_ + ring_used_;
  ring_used_ += round_up(bytes, kPiecePacks * kPackBytes);
  if (bytes) PG_CUDA(cuMemcpyAsync, place, message.buffer.data, bytes, stream);
  const std::vector<GraphNode> copied = last_captured(stream);
  capture_also_after(stream, last_send_);
  transfer(message, place);
  last_send_ = last_captured(stream);
  capture_only_after(stream, copied);
}

void Replays::capture(const Message& message, const Capture& capture) {
  timeout_ = message.gpu_timeout;
  if (receives_) return transfer(message, message.buffer.data);
  if (std::exchange(capture_id_, capture.id) != capture.id) {
    ring_used_ = 0;
    last_send_.clear();
  }
  send_on_branch(message);
}

}  // namespace pgcore::cuda
