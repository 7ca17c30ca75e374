#include "cuda/post.h"

#include <cmath>

#include "cuda/staging.h"
#include "cuda/waits.h"

namespace pgcore::cuda {
namespace {

Parcel parcel_of(const Message& message) {
  const auto parcel = load_bytes<Parcel>(message.heap.data());
  if (parcel.slot >= kParcels || parcel.offset > parcel.outbox_bytes ||
      message.arrived.bytes() > parcel.outbox_bytes - parcel.offset) {
    throw damaged_message(message.peer);
  }
  return parcel;
}

}  // namespace

void Post::open(int device, GraphCount& graphs, std::unique_ptr<Carrier> carrier) {
  device_ = device;
  graphs_ = &graphs;
  carrier_ = std::move(carrier);
}

// Why a message of device memory would go through the host; null if it would not.
const char* Post::obstacle(const Message& message) const {
  if (!started_) {
    return "messages go from GPU to GPU once the group has made a CUDA collective, and only with "
           "peer memory or NCCL";
  }
  if (message.buffer.device != device_) return "the tensor is not on the group's GPU";
  const bool to_itself = message.peer == health_.topology().rank;
  return to_itself ? "a rank's messages to itself go through the host" : nullptr;
}

Post::Peer& Post::peer_of(const Message& message) {
  std::lock_guard lock(mutex_);
  return peers_[message.peer];
}

void Post::note_stream(Stream stream) {
  std::lock_guard lock(mutex_);
  if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) {
    streams_.push_back(stream);
  }
}

std::vector<Stream> Post::take_streams() {
  std::lock_guard lock(mutex_);
  return std::exchange(streams_, {});
}

// The way through the host would wait for the stream, and then copy. This waits no longer.
bool Post::make_room(Outboxes& outboxes, const Message& message, Parcel& parcel) {
  constexpr double kHostLatency = 50e-6, kHostBytesPerSecond = 2e9;
  const std::size_t bytes = message.buffer.bytes();
  // Even for a short message, since a capture of it may follow.
  if (const std::size_t size = outboxes.wanted(bytes)) {
    if (const auto made = carrier_->make_outbox(message, outboxes.count(), size)) {
      outboxes.add(*made);
    }
  }
  if (bytes < carrier_->least_bytes() || !outboxes.could_hold(bytes)) return false;
  bool found = outboxes.take(bytes, parcel);
  double busy_at = 0;
  const auto settled = [&](double waited) {
    health_.check();
    u32 taken[kParcels];
    carrier_->read_taken(message.peer, taken);
    outboxes.reclaim(taken);
    if ((found = outboxes.take(bytes, parcel))) return true;
    if (!is_idle(message.stream)) busy_at = waited;
    return waited - busy_at > kHostLatency + bytes / kHostBytesPerSecond;
  };
  if (!found) poll_until(settled, INFINITY, message.interrupt);
  return found;
}

void Post::pack(Message& message) {
  if (obstacle(message) || message.buffer.count() == 0) return;
  Peer& peer = peer_of(message);
  // Only another thread's wait for room, or a signal handler's send, finds it taken for long.
  const std::unique_lock lock(peer.sending, std::try_to_lock);
  Parcel parcel;
  if (!lock || !make_room(peer.outboxes, message, parcel)) return;
  if (!carrier_->put(message, peer.outboxes.newest() + parcel.offset, parcel)) return;
  ++parcels_;
  note_stream(message.stream);
  message.heap = Buffer(sizeof parcel);
  std::memcpy(message.heap.data(), &parcel, sizeof parcel);
  message.parcel = true;
}

bool Post::at_hand(const Message& message, double waited) {
  if (!message.parcel) return true;
  const OnDevice on(device_);
  const int source = message.peer;
  const bool gone = health_.gone(source);  // first: what it sent before it left still counts
  if (carrier_->has_come(source, parcel_of(message))) return true;
  health_.check();
  const auto call = [&] { return cat("recv(src=", source, ", tag=", message.tag, ")"); };
  if (gone) health_.raise(health_.peer_error({source}, call()));
  if (waited > message.gpu_timeout) health_.raise(health_.timeout_error({source}, call(), waited));
  return false;
}

bool Post::stays_on_device(const Message& message) const {
  return message.buffer.present() ? message.buffer.device == device_ : message.keeps_parcel;
}

bool Post::can_deliver(const Message& message, double waited) {
  if (message.parcel && stays_on_device(message) && carrier_->waits_on_device()) return true;
  return at_hand(message, waited);
}

void Post::deliver(Message& message, Stream stream, Interrupt interrupt) {
  const View& buffer = message.buffer;
  try {
    health_.check();
    poll_until([&](double waited) { return can_deliver(message, waited); }, INFINITY, interrupt);
    if (message.parcel) {
      const OnDevice on(device_);
      const Parcel parcel = parcel_of(message);
      if (stays_on_device(message)) {
        if (!buffer.present()) return;  // its caller makes one, and comes again
        carrier_->get(message, parcel, stream);
        message.parcel = false;
        return note_stream(stream);
      }
      message.heap = Buffer(message.arrived.bytes());
      carrier_->download(message, parcel, message.heap.data());
      message.parcel = false;
    }
    if (!buffer.present()) return message.keep_heap();
    write_back(message.heap.data(), buffer, stream);
    message.heap = Buffer();
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
    throw;
  }
}

void Post::capture(Message& message, bool receives, const Capture& capture) {
  const char* what = receives ? "recv" : "send";
  if (message.peer == kAnySource || message.tag == kAnyTag) {
    refuse_capture(what, "it needs src and tag, since messages in graphs match in order");
  }
  if (const char* why = obstacle(message)) refuse_capture(what, why);
  if (!carrier_->can_capture(message.peer, receives)) {
    refuse_capture(what, cat(kNotWarm, ", with 1 B to ", Outboxes::kMost >> 20,
                             " MiB. If that logs a warning, these ranks' messages take the host"));
  }
  if (packs_in(message.buffer.bytes()) > kMaxPacks) refuse_capture(what, "it is over 16 GiB");
  message.gpu_timeout = message.timeout;
  StreamOrder& order = peer_of(message).captured[receives];
  std::lock_guard lock(mutex_);
  order.follow(message.stream, capture, *graphs_);
  carrier_->capture(message, receives, capture);
}

}  // namespace pgcore::cuda
