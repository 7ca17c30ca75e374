// Messages from GPU to GPU, and the last step of every receive that involves a GPU.
//
// Outside a graph, a sender copies its data to an outbox of its own, and the mailbox carries only
// the envelope, with a Parcel in place of the data. In a graph there is no envelope, and a pair's
// messages match in order. A Carrier moves the data in both cases.
#pragma once

#include <mutex>

#include "cuda/carrier.h"
#include "cuda/streams.h"
#include "sync/health.h"

namespace pgcore::cuda {

// Any thread may call any method.
class Post {
 public:
  explicit Post(Health& health) : health_(health) {}

  // All ranks open before any starts. `graphs` counts the group's.
  void open(int device, GraphCount& graphs, std::unique_ptr<Carrier> carrier);
  void start() { started_ = carrier_ != nullptr; }

  // Replaces the data of a checked send with a parcel, if there is room for it.
  void pack(Message& message);
  // Puts a checked message into the graph that is being captured, or throws why it cannot.
  void capture(Message& message, bool receives, const Capture& capture);

  // These take a receive whose bytes or parcel have come.
  // Whether its data is at hand too. Throws if that never will be.
  bool at_hand(const Message& message, double waited);
  // Whether deliver() would not wait on the host, which may be earlier.
  bool can_deliver(const Message& message, double waited);
  // Writes its buffer in the order of `stream`. A parcel for this group's GPU is only queued. A
  // failure breaks the group.
  void deliver(Message& message, Stream stream, Interrupt interrupt);

  // The streams that messages have been queued on since the last time.
  std::vector<Stream> take_streams();
  // How many sends have stayed on the GPU, outside graphs.
  long parcels() const { return parcels_; }
  // As in Carrier.
  bool sending() { return started_ && carrier_->sending(); }
  void check() {
    if (started_) carrier_->check();
  }
  void stop(bool abort) {
    if (carrier_) carrier_->stop(abort);
  }

 private:
  struct Peer {
    std::mutex sending;
    Outboxes outboxes;
    StreamOrder captured[2];  // sends, then receives
  };

  const char* obstacle(const Message& message) const;
  bool stays_on_device(const Message& message) const;
  Peer& peer_of(const Message& message);
  bool make_room(Outboxes& outboxes, const Message& message, Parcel& parcel);
  void note_stream(Stream stream);

  Health& health_;
  int device_ = kHost;
  GraphCount* graphs_ = nullptr;
  std::unique_ptr<Carrier> carrier_;
  std::atomic<bool> started_{false};
  std::atomic<long> parcels_{0};

  std::mutex mutex_;
  std::map<int, Peer> peers_;
  std::vector<Stream> streams_;
};

}  // namespace pgcore::cuda
