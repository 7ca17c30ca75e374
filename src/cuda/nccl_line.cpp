#include "cuda/nccl_line.h"

#include "cuda/waits.h"

namespace pgcore::cuda {

std::shared_future<void> Line::grow(std::size_t bytes, const Names& names) {
  std::lock_guard lock(mutex_);
  // The future keeps what the function holds, and so that must not own this line.
  return growth_ = run_apart([kept = shared_from_this(), this, bytes, names]() mutable {
           const std::shared_ptr<Line> alive = std::move(kept);
           const OnDevice on(device_);
           ignore_captures_of_other_threads();
           const bool first = !box(0).base;
           if (first) connect(names);
           DeviceBytes made{nullptr, bytes};
           PG_CUDA(cuMemAlloc, &made.base, bytes);
           if (first) replays_.open(page_, made.base);
           std::lock_guard lock(mutex_);
           boxes_.push_back(made);
         });
}

void Line::connect(const Names& names) {
  constexpr unsigned kPortableAndMapped = 3;
  try {
    stream_ = new_stream();
    PG_CUDA(cuMemHostAlloc, &page_, Replays::kPageBytes, kPortableAndMapped);
    eager_.join(names[0], receives_, 2);
    captured_.join(names[1], receives_, 2);
    test(eager_);
    test(captured_);
  } catch (const std::exception&) {
    abort();
    throw;
  }
}

// NCCL connects two ranks inside their first transfer, so no later one waits on the host.
void Line::test(Communicator& communicator) {
  constexpr u32 kWord = 0x70677574;
  if (aborted_) fail(ErrorKind::Backend, "the group has ended");
  u32& word = *static_cast<u32*>(page_);
  word = receives_ ? 0 : kWord;
  communicator.transfer(receives_, &word, sizeof word, stream());
  if (!poll_until([&](double) { return is_idle(stream()); }, kLongestTest, nullptr) ||
      word != kWord) {
    fail(ErrorKind::Backend, "NCCL failed its self-test");
  }
}

bool Line::growing() {
  std::lock_guard lock(mutex_);
  return growth_.valid() && !has_ended(growth_);
}

DeviceBytes Line::box(u32 number) {
  std::lock_guard lock(mutex_);
  return number < boxes_.size() ? boxes_[number] : DeviceBytes{};
}

void Line::abort() {
  aborted_ = true;
  eager_.abort();
  captured_.abort();
}

void Line::free(const std::vector<std::shared_ptr<Line>>& lines) {
  std::vector<Line*> settled;
  std::vector<Communicator*> communicators;
  for (const std::shared_ptr<Line>& line : lines) {
    if (line->growing()) continue;
    settled.push_back(line.get());
    communicators.insert(communicators.end(), {&line->eager_, &line->captured_});
  }
  Communicator::destroy(communicators);
  for (Line* line : settled) {
    const OnDevice on(line->device_);
    for (const DeviceBytes& box : std::exchange(line->boxes_, {})) PG_CUDA(cuMemFree, box.base);
    if (line->page_) PG_CUDA(cuMemFreeHost, std::exchange(line->page_, nullptr));
  }
}

}  // namespace pgcore::cuda
