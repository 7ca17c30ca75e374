// How dispatch and combine go through the tokens.
//
// A task is a piece of one token's row, which one warp handles for the tokens of all ranks. So a
// warp deals only with its counterparts: it writes to the task's cells in their inboxes, and later
// reads its own. A small call does so once, behind sentinels; a large one in steps of a channel.
#pragma once

#include "channel.cuh"
#include "experts_common.cuh"

namespace pgkernel {

// Up to this size of all cells, clearing sentinels costs less than a fence.
constexpr u32 kMostLamportCells = (4 << 20) / kTaskBytes;
static_assert(kMostLamportCells * kTaskBytes <= kLamportStageBytes);
// A worker pays one fence for each step, and the cells in use should stay in the L2 cache.
constexpr u32 kStepCells = (128 << 10) / kTaskBytes;

PG_INLINE bool whole_packs(const RowTensor& tensor) {
  return (u64(tensor.in) | u64(tensor.out) | tensor.row_bytes) % kPackBytes == 0;
}

// Keeps the compiler from working the address out again at each use.
PG_INLINE char* settled(char* address) {
  asm("" : "+l"(address));
  return address;
}

// Takes a lane out of a set. If that is empty, any will do.
PG_INLINE u32 pop_lane(u32& lanes) {
  const u32 last = (kWarp - 1 - __clz(lanes)) % kWarp;
  lanes &= ~(1u << last);
  return last;
}

// Up to kTaskBytes of one token's row of one tensor.
struct Piece {
  PG_INLINE Piece(const RowArgs& args, u32 number)
      : token(number / args.by_token_tasks),
        offset((number - token * args.token_tasks) * kTaskBytes),
        tensor(args.tensors) {
    for (; offset >= tensor->row_bytes; ++tensor) {
      offset -= (tensor->row_bytes + kTaskBytes - 1) / kTaskBytes * kTaskBytes;
    }
  }

  u32 token, offset;
  const RowTensor* tensor;
};

// Each lane has a pack of the piece. Lanes past the row's end repeat its last, which spares every
// access a test. `Direct` is for whole_packs(), in which ranks may differ.
template <bool Direct>
class Task {
 public:
  static constexpr bool kDirect = Direct;
  static constexpr int kInFlight = Direct ? 8 : 1;  // the packs that a lane loads at once

  PG_INLINE Task(const RowArgs& args, const Piece& piece, u32 first_cell)
      : token(piece.token),
        first_cell(first_cell),
        places(args.plan.places + u64(token) * (kRanks * args.plan.slots)),
        row_bytes_(piece.tensor->row_bytes) {
    const u32 offset =
        min(piece.offset + lane() * kPackBytes, (row_bytes_ - 1) & ~(kPackBytes - 1));
    in_ = settled(piece.tensor->in + offset), out_ = settled(piece.tensor->out + offset);
    bytes_ = min(row_bytes_ - offset, kPackBytes);
  }

  const u32 token, first_cell;
  const int* const places;  // the token's, [source rank][slot]

  PG_INLINE char* in(u32 row) const { return in_ + u64(row) * row_bytes_; }

  PG_INLINE Pack load(u32 row) const {
    if (Direct) return load_passing(in(row));
    return load_edge(in(row), bytes_, 0, 1, 0);
  }
  PG_INLINE void store(u32 row, const Pack& pack) const {
    char* const to = out_ + u64(row) * row_bytes_;
    if (Direct) return store_passing(to, pack);
    store_edge(to, bytes_, 0, 1, 0, pack);
  }

 private:
  const u32 row_bytes_;
  char *in_, *out_;
  u32 bytes_;
};

// How a cell's arrival is seen. See post() for the two kinds of sentinel.
enum class Arrival { Flag, Sentinel, ExactSentinel };

// The cells of all ranks. Each lane has a pack of each.
template <Arrival How>
class Inboxes {
 public:
  PG_INLINE Inboxes(const Worker& worker, char* of_rank_0)
      : worker_(worker), cells_{at(of_rank_0, lane()), worker.info.workspace.stride} {}

  PG_INLINE char* cell(u32 rank, u32 number) const {
    return of_rank(cells_, rank) + number * kTaskBytes;
  }

  PG_INLINE void put(char* cell, const Pack& pack) const {
    How == Arrival::Flag ? store_private(cell, pack) : post<kExact>(cell, pack);
  }

  // It serves any aligned pack.
  PG_INLINE Pack look(const char* cell) const {
    return How == Arrival::Flag ? load_passing(cell) : load_shared(cell);
  }

  // packs[k] is a look at the k-th cell from `first`. For each bit k of `wanted`, it becomes what
  // was put there. The whole warp calls this.
  template <int Count>
  PG_INLINE void complete(char* first, u32 wanted, Pack (&packs)[Count]) const {
    if (How == Arrival::Flag) return;
    const auto place = [&](int k) { return first + k * kTaskBytes; };
    // Lanes trade rows' numbers, so none may go on alone.
    if (!__all_sync(kAllLanes, take_all<kExact>(worker_, packs, wanted, place))) leave();
  }

 private:
  static constexpr bool kExact = How == Arrival::ExactSentinel;

  const Worker& worker_;
  const Peers cells_;
};

// `Move` has send(inboxes, task) and receive(inboxes, task), kSentinels, and width(): the cells of
// a task.
template <class Move>
class Steps {
 public:
  PG_INLINE Steps(const Worker& worker, const RowArgs& args)
      : worker_(worker),
        args_(args),
        move_{args},
        tasks_(load_int(args.plan.head + kMostTokens) * args.token_tasks) {}

  PG_INLINE void run() const {
    worker_.leave_if_broken();
    u64(tasks_) * move_.width() <= kMostLamportCells ? at_once() : in_steps();
  }

 private:
  // A warp's tasks.
  struct Share {
    u32 first, end, step;
    u32 first_in_inbox;
  };

  // Warps take turns across workers, so that a short call still spreads over all of them.
  PG_INLINE void at_once() const {
    const Inboxes<Move::kSentinels> inboxes(worker_, lamport_stage(worker_, 0));
    const Share share{threadIdx.x / kWarp * worker_.count + blockIdx.x, tasks_,
                      blockDim.x / kWarp * worker_.count, 0};
    for_each_task(share, [&](const auto& task) { move_.send(inboxes, task); });
    for_each_task(share, [&](const auto& task) { move_.receive(inboxes, task); });
  }

  PG_INLINE void in_steps() const {
    const u32 room = channel_packs(worker_.count) / kWarp / move_.width();
    const u32 warps = blockDim.x / kWarp;
    const u32 most = min(max(kStepCells / move_.width() / warps, 1u) * warps, room);
    const u32 chunk = even_chunk(tasks_, worker_.count, 1, most, 1);
    Channel channel(worker_);
    for (u32 first; (first = channel.start(channel.step(), chunk)) < tasks_;) {
      const Share share{first + threadIdx.x / kWarp, min(first + chunk, tasks_), warps, first};
      const Inboxes<Arrival::Flag> inboxes(worker_, channel.to(0));
      for_each_task(share, [&](const auto& task) { move_.send(inboxes, task); });
      channel.advance();
      for_each_task(share, [&](const auto& task) { move_.receive(inboxes, task); });
    }
  }

  template <class Work>
  PG_INLINE void for_each_task(const Share& share, Work work) const {
#pragma unroll 1
    for (u32 number = share.first; number < share.end; number += share.step) {
      const Piece piece(args_, number);
      const u32 cell = (number - share.first_in_inbox) * move_.width();
      whole_packs(*piece.tensor) ? work(Task<true>(args_, piece, cell))
                                 : work(Task<false>(args_, piece, cell));
    }
  }

  const Worker& worker_;
  const RowArgs& args_;
  const Move move_;
  const u32 tasks_;
};

// The checkers compare the routes' serials. That also ends the waits for cells that never come.
struct SameRoute {
  static constexpr bool kReads = true;
  const RowArgs& args;

  PG_INLINE u64 to(u32) const { return u64(1) << 32 | u32(load_int(args.plan.head + kSerial)); }
  PG_INLINE void check(u32 epoch, u32 rank, u64 told, u64 heard) const {
    if (heard != told)
      report(args.info, epoch, {args.info.rank, rank, 0, ExpertFault::kOtherRoute});
  }
};

}  // namespace pgkernel
