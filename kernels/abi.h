// What the kernels and the host code that launches them both know: memory layouts and arguments.
// NVRTC reads this file too, so it includes nothing.
#pragma once

namespace pgkernel {

using u32 = unsigned;
using u64 = unsigned long long;

constexpr int kMaxPeers = 16;
constexpr u32 kWarp = 32;
constexpr u32 kMaxRowThreads = 512;
constexpr u32 kMaxWorkers = 256;
// Data moves in packs: the widest access that a thread can make.
constexpr u32 kPackBytes = 16;
// Four packs in flight a thread fill the memory system.
constexpr int kDepth = 4;
// A block of this many threads fills a multiprocessor. A pack from each of more than 8 ranks does
// not fit the 64 registers that 1,024 threads have each.
constexpr u32 max_threads(int ranks) { return ranks <= 8 ? 1024 : 512; }

// Rows of bytes, seen as packs. A row starts a new pack, and its last one is padded, so
// a pack's number does not depend on alignment, which may differ between ranks.
struct Span {
  char* data;
  u64 row_bytes;
  u64 stride;
  u32 row_packs;
  u32 packs;
  u32 direct;  // this many leading packs are whole, aligned, and at data + 16 * number
};

// Span::direct, if the data is aligned.
constexpr u32 direct_packs(const Span& span) {
  const bool dense = span.stride == span.row_bytes && span.row_bytes % kPackBytes == 0;
  return dense || span.packs == 0 ? span.packs : u32(span.row_bytes / kPackBytes);
}

// What a launch tells each peer first.
struct alignas(32) Header {
  u64 signature;   // the call's digest, with the low bits of the launch's epoch in kEpochMask
  u64 summary[2];  // a pgcore::Summary, only for error messages
  u64 word[2];     // what else the kernel tells that peer: in halves, each beside the epoch
};
constexpr u64 kEpochMask = 0x7FFF;
// Set in a signature that comes with a word. Ranks may differ in it.
constexpr u64 kHasWord = 0x8000;

// The start of each rank's workspace. An epoch numbers launches, and wraps.
struct Control {
  u32 epoch_of[kMaxWorkers];  // a copy for each worker, so that none waits for another to read it
  u32 epoch;                  // the checker's copy
  alignas(128) u32 broken;
  // Written by peers from here on.
  alignas(128) Header headers[2][kMaxPeers];
  u32 steps[kMaxWorkers][32];  // a cache line for each worker
};

// Messages from one rank to another. Outside graphs, this many parcels can be under way.
constexpr u32 kParcels = 1024;
// Graphs have a ring of pieces.
constexpr u32 kPieces = 1024, kPiecePacks = 1024;
constexpr u64 kGraphRingBytes = u64(kPieces) * kPiecePacks * kPackBytes;
constexpr u32 kRingBlocks = 64, kLongestRun = 8;
// The pieces that a grid takes at a time. Each end holds one such round back until it has the next,
// so two would fill the ring for good, and the third keeps it flowing.
constexpr u32 kMostInRound = kPieces / 3;
static_assert(kRingBlocks <= kMostInRound);

// A rank's side of its messages with one peer. Pairs of arrays are for sending, then receiving.
struct Pair {
  u64 next_piece[2][kRingBlocks];  // a copy for each block
  u32 blocks_done[2][kParcels];
  // Written by the peer from here on.
  u32 parcel_ready[kParcels], parcel_taken[kParcels];  // the number of the last in each slot
  u64 piece_ready[kPieces];
  u32 piece_taken[kPieces];  // how many times
};

// The rest of the workspace, which stays under 64 MiB.
constexpr u64 kLamportOffset = 64 << 10;
constexpr u64 kLamportStageBytes = 8 << 20;  // there are two
constexpr u64 kStreamOffset = kLamportOffset + 2 * kLamportStageBytes;
constexpr u64 kStreamBytes = 28 << 20;
constexpr u64 kStagingOffset = kStreamOffset + kStreamBytes;
constexpr u64 kStagingBytes = 16 << 20;
constexpr u64 kPairsOffset = kStagingOffset + kStagingBytes;
constexpr u64 kWorkspaceBytes = kPairsOffset + kMaxPeers * sizeof(Pair);
static_assert(sizeof(Control) <= kLamportOffset);

// A word of a Lamport buffer that has not arrived. It is a NaN in every floating type.
constexpr u32 kSentinel = 0xFFFFFFFF;
// See post(). The staging area is free while a Lamport kernel runs, and takes the rare packs.
constexpr u32 kScramble = 0x5A3C96E1;
constexpr u64 kEscapeDistance = kStagingOffset - kLamportOffset;
static_assert(2 * kLamportStageBytes <= kStagingBytes);

// The packs in each of the two buffers that a worker has in the stream area.
constexpr u32 channel_packs(u32 workers) {
  return u32(kStreamBytes / kPackBytes / 2) / workers / kWarp * kWarp;
}

// A streaming worker pays one fence for each chunk, and all chunks in flight should stay in the L2
// cache. These are the best powers of two on an H200, in packs.
constexpr u32 kLeastChunk = 1024, kMostChunk = 8192;

// Even chunks, in whole units, that give every worker the same number of rounds.
constexpr u32 even_chunk(u32 packs, u32 workers, u32 least, u32 most, u32 unit) {
  most = most < unit ? unit : most / unit * unit;
  const u32 rounds = packs ? (packs - 1) / (workers * most) + 1 : 1;
  const u32 even = (packs + workers * rounds - 1) / (workers * rounds);
  const u32 chunk = ((even < least ? least : even) + unit - 1) / unit * unit;
  return chunk < most ? chunk : most;
}

// For a worker that moves a chunk for each other rank in a round.
constexpr u32 parts_chunk(u32 packs, u32 workers, u32 ranks) {
  const u32 room = channel_packs(workers), others = ranks > 1 ? ranks - 1 : 1;
  const u32 most = room < kMostChunk ? room : kMostChunk;
  return even_chunk(packs, workers, kLeastChunk / others, most / others, kWarp);
}

enum Failure : u32 {
  kNoFailure,
  kMismatch,
  kTimeout,
  kPeerGone,
  kAborted,
  kOverlap,
  kWrongSize,
  kWrongMessage
};

constexpr u32 kNoPeer = ~0u;
// A bit for each rank that a kernel waits for.
constexpr u32 needed_ranks(u32 peer) { return peer == kNoPeer ? ~0u : 1u << peer; }

// What is wrong with a route of pgutils.ep: see call/experts.cpp.
struct ExpertFault {
  enum Kind : long long { kNone, kBadId, kTooManyTokens, kTooManyRows, kOtherRoute };
  long long rank, value, limit;
  long long kind;  // written last
};

// Written by a kernel that has waited for long, whenever the host has cleared `ranks`.
struct LongWait {
  static constexpr u32 kCollective = 1u << 30, kMessage = 1u << 31;
  u32 ranks;  // one of those, and a bit for each rank that has not come; written last
  u64 summary[2];
  u64 waited_ns;
};

// In host memory that the device has mapped.
struct Status {
  u32 abort;    // set by the host
  u32 gone;     // set by the host: a bit for each rank that has left
  u32 failure;  // set by the first thread to fail, after the fields below
  u32 epoch;
  u32 peer;  // of a message, or with whom a size is wrong
  u64 timeout_ns;
  Header headers[kMaxPeers];
  ExpertFault expert_fault;
  LongWait long_wait;
};

// One allocation of each rank, mapped side by side.
struct Peers {
  char* base;
  u64 stride;
};

struct LaunchInfo {
  Peers workspace;
  Status* status;
  u64 digest;
  u64 summary[2];
  u64 timeout_ns;
  u32 rank;
  u32 peer = kNoPeer;  // of a message
};

// See pgcore::Fusion. Absent parts have a null `data`.
struct Epilogue {
  Span bias, residual, weight, normed;
  const float* scale;
  float eps;
  u32 hidden;
  u32 row_threads;  // a function of the row's length alone: it fixes the order of the squares' sum
};

struct ReduceArgs {
  LaunchInfo info;
  Span in, out;
  u32 average;
  u32 chunk;  // streaming kernels: the packs that a worker takes in one round
  Epilogue epilogue;
};

struct MappedArgs {
  ReduceArgs reduce;
  u32 pull_chunk;             // the chunk, if all inputs are mapped
  u64 address_at[kMaxPeers];  // where each peer has mapped this rank's input; or all 0
};
// Set in those addresses if the call overwrites the input.
constexpr u64 kInPlace = u64(1) << 63;

constexpr u32 kMnnvlStages = 3;

struct MnnvlArgs {
  ReduceArgs reduce;
  Peers buffer;
  char* multicast;  // or null
  u32* state;       // kMaxWorkers equal words: the stage, plus 4 * the packs left in the last one
  u64 half_bytes;
  u32 token_packs;
  u32 collect;  // 0 leaves the sums in the buffer
};

// For kernels in which each pair of ranks has a part of its own.
struct PartsArgs {
  LaunchInfo info;
  u32 chunk;  // the packs of each part that a worker takes in one round
  u32 packs;  // of the longest part among all ranks
  u32 average;
  Span send[kMaxPeers];
  Span receive[kMaxPeers];
};

struct RaggedArgs {
  PartsArgs parts;          // without `chunk` and `packs`
  u64 word_for[kMaxPeers];  // see ragged_word()
  u64 expected[kMaxPeers];  // the length of the part from each rank
};

// A ragged word holds the packs of a rank's longest part, rounded up to whole warps, and in its low
// bits the length of its part for one peer. It is never 0.
constexpr int kLengthBits = 38;
constexpr u64 ragged_length(u64 word) { return word % (u64(1) << kLengthBits); }
constexpr u32 ragged_longest(u64 word) { return word ? u32((word >> kLengthBits) - 1) * kWarp : 0; }
constexpr u64 ragged_word(u32 longest, u64 length) {
  return u64((longest + kWarp - 1) / kWarp + 1) << kLengthBits | ragged_length(length);
}

struct ParcelArgs {
  LaunchInfo info;
  Span data;
  char* place;  // in the sender's outbox
  u32 slot, number;
};

struct RingArgs {
  LaunchInfo info;
  Span data;
  char* ring;
  u32 pieces;  // of this message; at least one
  u32 run;
};

}  // namespace pgkernel
