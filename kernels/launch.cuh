// What every launch that involves peers shares: its epoch, agreement, bounded waits and failure.
//
// The first warp of a grid's last block is the checker: it trades headers with the peers'
// checkers, while blocks called workers move data. A launch ends only when all peers have begun it,
// and so have finished the one before. Hence memory that launch n used may be written in launch n +
// 2 without asking, and in launch n + 1 after the headers.
#pragma once

#include "memory.cuh"

#define PG_KERNEL_OF(threads, name, Args) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Args args)
#define PG_KERNEL(name, Args) PG_KERNEL_OF(max_threads(kRanks), name, Args)

namespace pgkernel {

// Programmatic dependent launch: a kernel may start before the previous one has ended.
PG_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

PG_INLINE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Barriers do not wait for a thread that has left.
PG_INLINE void leave() { asm volatile("exit;"); }

PG_INLINE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

PG_INLINE Control* control(const LaunchInfo& info, u32 rank) {
  return reinterpret_cast<Control*>(of_rank(info.workspace, rank));
}

// Stops this rank's kernels for good, and tells the host why.
__device__ __noinline__ void report(const LaunchInfo& info, u32 epoch, Failure failure,
                                    u32 peer = kNoPeer) {
  Control* mine = control(info, info.rank);
  if (atomicExch(&mine->broken, 1) != 0) return;
#pragma unroll 1
  for (u32 rank = 0; rank < kRanks; ++rank) {
    const Header& header = mine->headers[epoch % 2][rank];
    info.status->headers[rank].signature = load_shared(&header.signature);
    for (int w = 0; w < 2; ++w) {
      info.status->headers[rank].summary[w] = load_shared(&header.summary[w]);
    }
  }
  info.status->epoch = epoch;
  info.status->peer = peer;
  info.status->timeout_ns = info.timeout_ns;
  store_release(&info.status->failure, failure);
}

// For `pgutils status`, and for the chain of waits in errors.
PG_INLINE void tell_of_long_wait(const LaunchInfo& info, u32 epoch, u64 waited) {
  LongWait& told = info.status->long_wait;
  if (threadIdx.x >= kWarp || load_shared(&told.ranks)) return;
  u32 ranks = LongWait::kCollective;
#pragma unroll 1
  for (u32 rank = 0; rank < kRanks; ++rank) {
    const u64 theirs = load_shared(&control(info, info.rank)->headers[epoch % 2][rank].signature);
    if ((theirs ^ epoch) & kEpochMask) ranks |= 1u << rank;
  }
  if (info.peer != kNoPeer) ranks = LongWait::kMessage | 1u << info.peer;
  for (int w = 0; w < 2; ++w) store_shared(&told.summary[w], info.summary[w]);
  store_shared(&told.waited_ns, waited);
  store_release(&told.ranks, ranks);
}

// A worker leaves it to the checker to tell the host of a long wait, which saves it registers.
enum class Waiter { Worker, Checker, Message };

// The slow path of a wait that began at `since`, or at this call if that is 0. Returns when the
// wait began, or 0 if it must end.
template <Waiter Who>
__device__ __noinline__ u64 look_around(const LaunchInfo& info, u32 epoch, u64 since) {
  // Reading host memory takes microseconds, so short waits do not.
  constexpr u64 kShortWaitNs = 1'000'000, kLongWaitNs = 50'000'000;
  // A rank that has left may have done its part. If so, all ranks are inside this launch, and no
  // wait lasts this long.
  constexpr u64 kGraceNs = 300'000'000;

  if (load_shared(&control(info, info.rank)->broken)) return 0;
  const u64 now = now_ns();
  if (since == 0 || now < since) return now;
  const u64 waited = now - since;
  if (waited < kShortWaitNs) return since;
  const u32 peer = Who == Waiter::Message ? info.peer : kNoPeer;
  if (Who != Waiter::Worker && waited > kLongWaitNs) tell_of_long_wait(info, epoch, waited);
  Failure failure = kNoFailure;
  if (load_shared(&info.status->abort)) {
    failure = kAborted;
  } else if (waited > kGraceNs && load_shared(&info.status->gone) & needed_ranks(peer)) {
    failure = kPeerGone;
  } else if (waited > info.timeout_ns) {
    failure = kTimeout;
  }
  if (failure == kNoFailure) return since;
  report(info, epoch, failure, peer);
  return 0;
}

// Polls until `done()`. False means that the group is broken.
template <Waiter Who, class Done>
PG_INLINE bool wait_until(const LaunchInfo& info, u32 epoch, Done done) {
  constexpr u32 kPollsPerLook = 512;  // about 0.2 ms
  u64 since = 0;
#pragma unroll 1
  for (u32 polls = 1; !done(); ++polls) {
    if (polls % kPollsPerLook == 0) [[unlikely]] {
      since = look_around<Who>(info, epoch, since);
      if (since == 0) return false;
    }
  }
  return true;
}

PG_INLINE u64 signature(const LaunchInfo& info, u32 epoch) {
  return (info.digest & ~(kEpochMask | kHasWord)) | (epoch & kEpochMask);
}

// Tells the launches that share a header apart, and from a header that has had no word yet.
PG_INLINE u32 word_tag(u32 epoch) { return epoch | 1; }

struct Heard {
  u64 signature;
  u64 word;  // or 0
};

// Waits for that rank's header. False means that the group is broken.
template <Waiter Who, bool WithWord>
PG_INLINE bool hear(const LaunchInfo& info, u32 epoch, u32 rank, Heard& heard) {
  const Header& header = control(info, info.rank)->headers[epoch % 2][rank];
  return wait_until<Who>(info, epoch, [&] {
    const u64 low = WithWord ? load_shared(&header.word[0]) : 0;
    const u64 high = WithWord ? load_shared(&header.word[1]) : 0;
    const u64 signature =
        WithWord ? load_acquire(&header.signature) : load_shared(&header.signature);
    const bool has_word = WithWord && signature & kHasWord;
    heard = {signature & ~kHasWord, has_word ? high << 32 | u32(low) : 0};
    return ((signature ^ epoch) & kEpochMask) == 0 &&
           (!has_word || (low >> 32 == word_tag(epoch) && high >> 32 == word_tag(epoch)));
  });
}

// What a checker tells each rank beside the signature, where 0 is nothing. Its workers read these;
// with kReads, it calls check(epoch, rank, word told, word heard) itself.
struct Words {
  static constexpr bool kReads = false;
  const u64* for_rank = nullptr;

  PG_INLINE u64 to(u32 rank) const { return for_rank ? for_rank[rank] : 0; }
};

// Lane r of the first warp talks to rank r.
template <class Words>
PG_INLINE void checker(const LaunchInfo& info, u32 workers, const Words& words) {
  const u32 lane = threadIdx.x;
  if (lane >= kWarp) return;
  Control* mine = control(info, info.rank);
  const u32 broken = load_private(&mine->broken);
  u32 epoch_of[kMaxWorkers / kWarp];
#pragma unroll
  for (u32 k = 0; k < kMaxWorkers / kWarp; ++k) {
    epoch_of[k] = load_shared(&mine->epoch_of[k * kWarp + lane]);
  }
  const u64 word = lane < kRanks ? words.to(lane) : 0;
  const u32 epoch = __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(&mine->epoch, 1) : 0, 0);
  if (broken) return;

  // A worker that is behind belongs to an earlier launch, still running on another stream.
  bool overlap = false;
#pragma unroll
  for (u32 k = 0; k < kMaxWorkers / kWarp; ++k) overlap |= epoch_of[k] - epoch > 1;
  if (__any_sync(kAllLanes, overlap)) return report(info, epoch, kOverlap);

  const u64 expected = signature(info, epoch);
  if (lane < kRanks) {
    Header& header = control(info, lane)->headers[epoch % 2][info.rank];
    for (int w = 0; w < 2; ++w) store_shared(&header.summary[w], info.summary[w]);
    // Each half shows its own arrival, which spares a fence.
    for (int w = 0; word && w < 2; ++w) {
      store_shared(&header.word[w], u64(word_tag(epoch)) << 32 | u32(word >> 32 * w));
    }
    store_shared(&header.signature, word ? expected | kHasWord : expected);
  }

  for (u32 idle = workers + lane; idle < kMaxWorkers; idle += kWarp) {
    store_private(&mine->epoch_of[idle], epoch + 1);
  }

  Heard heard{expected, word};
  const bool met = lane >= kRanks || hear<Waiter::Checker, Words::kReads>(info, epoch, lane, heard);
  if (!__all_sync(kAllLanes, met)) return;
  // Not earlier: the next kernel could take the place that a peer on this GPU needs for this one.
  allow_next_kernel();
  if (__any_sync(kAllLanes, heard.signature != expected)) return report(info, epoch, kMismatch);
  if constexpr (Words::kReads) words.check(epoch, lane, word, heard.word);
}

class Worker {
 public:
  PG_INLINE Worker(const LaunchInfo& info, u32 count)
      : info(info),
        count(count),
        epoch(load_private(&control(info, info.rank)->epoch_of[blockIdx.x])),
        broken_(load_private(&control(info, info.rank)->broken)) {}

  const LaunchInfo& info;
  const u32 count;  // of workers in the grid
  const u32 epoch;

  PG_INLINE Range share(u32 numbers) const { return {0, numbers, blockIdx.x, count}; }

  // Call before the first store to a peer, which may still be in the launch that failed here. It
  // is not in the constructor so that the input's load can overlap the state's.
  PG_INLINE void leave_if_broken() const {
    if (broken_) leave();
  }

  template <class Done>
  PG_INLINE bool wait(Done done) const {
    return wait_until<Waiter::Worker>(info, epoch, done);
  }

  // The whole block waits until every rank has begun the same call, or leaves. Thread r gets the
  // word of rank r's checker.
  PG_INLINE u64 meet() const {
    const u64 expected = signature(info, epoch);
    Heard heard{expected, 0};
    const bool met = !broken_ && (threadIdx.x >= kRanks ||
                                  hear<Waiter::Worker, true>(info, epoch, threadIdx.x, heard));
    if (!__syncthreads_and(met && heard.signature == expected)) leave();
    return heard.word;
  }

 private:
  const u32 broken_;
};

// A kernel that starts with Worker::meet loses no time if a worker is the checker first.
enum class Checker { Apart, Works };

// Runs `work(worker)` in each worker, and the checker.
template <Checker Role, class Work, class Told = Words>
PG_INLINE void collective(const LaunchInfo& info, Work work, const Told& words = {}) {
  const u32 workers = gridDim.x - (Role == Checker::Apart);
  wait_for_previous_kernel();
  const bool last = blockIdx.x == gridDim.x - 1;
  if (last) checker(info, workers, words);
  if (last && Role == Checker::Apart) return;
  const Worker worker(info, workers);
  // One thread speaks for its whole block, so in the last only the checker may.
  if (!last) allow_next_kernel();
  work(worker);
  __syncthreads();
  if (threadIdx.x == 0) {
    store_private(&control(info, info.rank)->epoch_of[blockIdx.x], worker.epoch + 1);
  }
}

}  // namespace pgkernel
