#include "cuda/kernel_carrier.h"

#include "cuda/copies.h"

namespace pgcore::cuda {
namespace {

Span span_of(const View& view) { return make_span(view.data, 1, view.bytes(), view.bytes()); }

}  // namespace

KernelCarrier::KernelCarrier(int rank, int size, Launcher& launcher, Module module, MapOutbox map)
    : rank_(rank), size_(size), launcher_(launcher), map_(std::move(map)), peers_(size) {
  const OnDevice on(launcher.hardware().device);
  PG_CUDA(cuModuleGetFunction, &put_, module, "pg_put");
  PG_CUDA(cuModuleGetFunction, &get_, module, "pg_get");
  PG_CUDA(cuModuleGetFunction, &send_, module, "pg_send");
  PG_CUDA(cuModuleGetFunction, &receive_, module, "pg_receive");
  stream_ = new_stream();
}

Pair* KernelCarrier::pair(int owner, int other) const {
  const Peers& workspace = launcher_.hardware().workspace;
  return reinterpret_cast<Pair*>(workspace.base + owner * workspace.stride + kPairsOffset) + other;
}

LaunchInfo KernelCarrier::launch_info(const Message& message) const {
  LaunchInfo info = launcher_.launch_info({digest_of(message), {}, message.gpu_timeout});
  info.peer = message.peer;
  return info;
}

void KernelCarrier::launch(Function kernel, const Message& message, char* place,
                           const Parcel& parcel, Stream stream) {
  ParcelArgs args{launch_info(message), span_of(message.buffer), place, parcel.slot, parcel.number};
  const u32 threads = max_threads(size_);
  const u32 blocks = std::min<u32>(ceil_div(args.data.packs, threads), launcher_.max_blocks());
  launch_kernel(kernel, blocks, threads, &args, stream, launcher_.hardware().dependent_launch);
}

std::optional<DeviceBytes> KernelCarrier::make_outbox(const Message& send, u32 number,
                                                      std::size_t bytes) {
  char* const base = map_(true, send.peer, number, bytes);
  if (number == 0) peers_[send.peer].ring[0] = base;
  return DeviceBytes{base, bytes};
}

void KernelCarrier::read_taken(int peer, u32* taken) {
  copy_and_wait(taken, pair(rank_, peer)->parcel_taken, sizeof(Pair::parcel_taken), stream_.get());
}

bool KernelCarrier::put(const Message& send, char* place, const Parcel& parcel) {
  launch(put_, send, place, parcel, send.stream);
  return true;
}

// The first outbox is mapped with any later one, for the sake of its ring.
char* KernelCarrier::place_of(int source, const Parcel& parcel) {
  Peer& peer = peers_[source];
  std::lock_guard lock(peer.receiving);
  if (!peer.ring[1]) peer.ring[1] = peer.outboxes[0] = map_(false, source, 0, 0);
  char*& outbox = peer.outboxes[parcel.outbox];
  if (!outbox) outbox = map_(false, source, parcel.outbox, 0);
  return outbox + parcel.offset;
}

bool KernelCarrier::has_come(int source, const Parcel& parcel) {
  u32 ready;
  copy_and_wait(&ready, &pair(rank_, source)->parcel_ready[parcel.slot], sizeof ready,
                stream_.get());
  return ready == parcel.number;
}

void KernelCarrier::get(const Message& receive, const Parcel& parcel, Stream stream) {
  launch(get_, receive, place_of(receive.peer, parcel), parcel, stream);
}

void KernelCarrier::download(const Message& receive, const Parcel& parcel, std::byte* to) {
  const Stream stream = stream_.get();
  PG_CUDA(cuMemcpyAsync, to, place_of(receive.peer, parcel), receive.arrived.bytes(), stream);
  u32* const taken = &pair(receive.peer, rank_)->parcel_taken[parcel.slot];
  PG_CUDA(cuMemsetD32Async, taken, parcel.number, 1, stream);
  PG_CUDA(cuStreamSynchronize, stream);
}

void KernelCarrier::capture(const Message& message, bool receives, const Capture&) {
  char* const ring = peers_[message.peer].ring[receives];
  RingArgs args{launch_info(message), span_of(message.buffer), ring, 0, 0};
  args.pieces = ceil_div(std::max(args.data.packs, 1u), kPiecePacks);
  const u32 most_blocks = std::min(launcher_.max_blocks(), kRingBlocks);
  const u32 longest_run = std::min(kLongestRun, kMostInRound / most_blocks);
  args.run = even_chunk(args.pieces, most_blocks, 1, longest_run, 1);
  const u32 blocks = std::min<u32>(ceil_div(args.pieces, args.run), most_blocks);
  const u32 copiers = round_up(args.data.packs, kWarp);  // one more warp tells the peer
  const u32 threads = std::clamp<u32>(copiers + kWarp, kRingBlocks, max_threads(size_));
  launch_kernel(receives ? receive_ : send_, blocks, threads, &args, message.stream,
                launcher_.hardware().dependent_launch);
}

}  // namespace pgcore::cuda
