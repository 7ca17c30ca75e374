// A stream of chunks between one worker and the workers of the same number on the other ranks.
// Flags announce the data, so every bit pattern passes, and nothing needs clearing.
#pragma once

#include "launch.cuh"

namespace pgkernel {

// What peers may rely on after a step: its stores, or only that its loads are over.
enum class Publish { Stores, Nothing };

// Work goes in steps. What a step writes to one of two buffers, any rank may read in the next.
class Channel {
 public:
  // The layout differs from the last launch's, so this waits until all ranks have left that.
  PG_INLINE explicit Channel(const Worker& worker)
      : worker_(worker), buffer_packs_(channel_packs(worker.count)), word_(worker.meet()) {}

  // Peers write the flags again only after this rank's next header.
  PG_INLINE ~Channel() {
    if (threadIdx.x < kRanks) store_shared(flag(worker_.info.rank, threadIdx.x), 0);
  }

  PG_INLINE u64 word() const { return word_; }  // see Worker::meet
  PG_INLINE u32 step() const { return step_; }
  PG_INLINE char* to(u32 rank) const { return buffer(rank, step_); }
  PG_INLINE char* written(u32 rank) const { return buffer(rank, step_ + 1); }

  // The first pack of this worker's chunk in a round. Its rounds end with the data.
  PG_INLINE u32 start(u32 round, u32 chunk) const {
    return (round * worker_.count + blockIdx.x) * chunk;
  }

  // Ends a step on all ranks. The block's barrier and one thread's release publish the whole
  // block's stores.
  template <Publish What = Publish::Stores>
  PG_INLINE void advance() {
    const u32 rank = worker_.info.rank;
    ++step_;
    __syncthreads();
    bool met = true;
    if (threadIdx.x < kRanks && threadIdx.x != rank) {
      if (What == Publish::Stores) store_release(flag(threadIdx.x, rank), step_);
      if (What == Publish::Nothing) store_shared(flag(threadIdx.x, rank), step_);
      met = worker_.wait([&] { return load_acquire(flag(rank, threadIdx.x)) >= step_; });
    }
    if (!__syncthreads_and(met)) leave();
  }

 private:
  PG_INLINE u32* flag(u32 reader, u32 writer) const {
    return &control(worker_.info, reader)->steps[blockIdx.x][writer];
  }
  PG_INLINE char* buffer(u32 rank, u32 step) const {
    return at(of_rank(worker_.info.workspace, rank) + kStreamOffset,
              (2 * blockIdx.x + step % 2) * buffer_packs_);
  }

  const Worker& worker_;
  const u32 buffer_packs_;
  const u64 word_;
  u32 step_ = 0;
};

}  // namespace pgkernel
