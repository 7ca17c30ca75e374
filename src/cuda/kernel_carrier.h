// Messages over peer memory: a receiver's kernel reads the sender's outbox. Captured messages pass
// through a ring at the start of a pair's first outbox.
#pragma once

#include <functional>
#include <mutex>

#include "cuda/carrier.h"
#include "cuda/launcher.h"

namespace pgcore::cuda {

class KernelCarrier final : public Carrier {
 public:
  // The address here of an outbox: the one for `peer` that this rank makes, or null if it cannot;
  // or else the one that `peer` has made for this rank.
  using MapOutbox = std::function<char*(bool make, int peer, u32 number, std::size_t bytes)>;

  // `module` is the one that moves bytes.
  KernelCarrier(int rank, int size, Launcher& launcher, Module module, MapOutbox map);

  std::optional<DeviceBytes> make_outbox(const Message&, u32 number, std::size_t bytes) override;
  void read_taken(int peer, u32* taken) override;
  bool put(const Message& send, char* place, const Parcel& parcel) override;
  bool has_come(int source, const Parcel& parcel) override;
  bool waits_on_device() const override { return true; }
  void get(const Message& receive, const Parcel& parcel, Stream stream) override;
  void download(const Message& receive, const Parcel& parcel, std::byte* to) override;
  bool can_capture(int peer, bool receives) override { return peers_[peer].ring[receives]; }
  void capture(const Message& message, bool receives, const Capture& capture) override;

 private:
  struct Peer {
    std::mutex receiving;
    std::map<u32, char*> outboxes;    // its own, for this rank
    std::atomic<char*> ring[2] = {};  // for sending, then for receiving
  };

  Pair* pair(int owner, int other) const;
  LaunchInfo launch_info(const Message& message) const;
  char* place_of(int source, const Parcel& parcel);
  void launch(Function kernel, const Message& message, char* place, const Parcel& parcel,
              Stream stream);

  const int rank_, size_;
  Launcher& launcher_;
  const MapOutbox map_;
  Function put_, get_, send_, receive_;
  std::shared_ptr<void> stream_;
  std::vector<Peer> peers_;
};

}  // namespace pgcore::cuda
