// Messages over NCCL. Each end has a thread, the ferry, which moves a parcel from the sender's
// outbox to the same place in an inbox of the receiver, whether or not a receive is posted. So
// matching stays the mailbox's, and a caller's stream only ever copies within its GPU.
//
// Streams share a few hardware queues, and freeing memory or loading a module holds up every launch
// until the device is idle. So a kernel that waits for a peer can keep any later one from starting,
// on any stream. Three rules keep a transfer out of a circle of such waits:
// - A send waits until its transfer is launched, ahead of whatever its caller launches next.
// - Nothing is launched before the data is ready and the receiver's queue is seen to be clear. If
//   that takes long, the message goes through the host.
// - The lower rank proposes, and takes no other turn until it has the answer. So all ranks launch
//   their transfers in one order.
#pragma once

#include <deque>
#include <list>

#include "base/stopwatch.h"
#include "cuda/nccl_line.h"
#include "cuda/owner.h"
#include "cuda/ticker.h"
#include "sync/shown_wait.h"

namespace pgcore::cuda {

class NcclCarrier final : public Carrier {
 public:
  NcclCarrier(Owner& owner, int device);
  ~NcclCarrier() override { stop(true); }

  std::optional<DeviceBytes> make_outbox(const Message&, u32 number, std::size_t bytes) override;
  void read_taken(int peer, u32* taken) override;
  std::size_t least_bytes() const override;
  bool put(const Message& send, char* place, const Parcel& parcel) override;
  bool has_come(int source, const Parcel& parcel) override;
  bool waits_on_device() const override { return false; }
  void get(const Message& receive, const Parcel& parcel, Stream stream) override;
  void download(const Message& receive, const Parcel& parcel, std::byte* to) override;
  bool can_capture(int peer, bool receives) override;
  void capture(const Message& message, bool receives, const Capture& capture) override;
  bool sending() override { return unsent_ > 0; }
  void check() override;
  void stop(bool abort) override;

  // Takes what a peer's ferry has told this one. It never waits.
  void hear(int peer, const std::byte* note, std::size_t bytes);
  // For Line::free, after stop().
  std::vector<std::shared_ptr<Line>> lines();

 private:
  // A parcel, as ferries speak of it.
  struct Load {
    u32 slot, number, box, offset, bytes;
    static_assert(Outboxes::kMost < 1 << 30);
  };

  struct Note {
    enum Kind : u32 {
      kGrow,
      kGrown,
      kRefused,
      kOffer,
      kClear,
      kPropose,
      kAccept,
      kWithdraw,
      kLanded,
      kTaken
    };

    Kind kind;
    u32 from_sender = false;
    Load load = {};  // of kGrow, only the bytes
    float timeout = 0;
    Line::Names names = {};
  };

  // A copy out of an inbox.
  struct Copy {
    Load load;
    Stream stream;
    OwnedEvent done;
  };

  // Of a line's round. Only a sender's caller enters the first two.
  enum class Stage { Offered, Withdrawn, Agreed, Launched, Idle };

  // This rank's end of a line.
  struct End {
    End(int peer, bool receives, int device)
        : peer(peer), receives(receives), line(std::make_shared<Line>(device, receives)) {}

    const int peer;
    const bool receives;
    const std::shared_ptr<Line> line;
    // For each slot, the last parcel that has landed here; at a sender, that has been taken.
    std::atomic<u32> numbers[kParcels] = {};
    std::atomic<u32> peers_boxes{0};
    std::atomic<bool> refused{false}, awaited{false};
    std::atomic<double> timeout{0};
    std::size_t last_bytes = 0;  // a sender's caller's
    std::atomic<Stage> stage{Stage::Idle};
    std::atomic<u32> turns{0};   // odd from a turn until its round is over
    std::list<Copy> new_copies;  // under the carrier's lock

    // The ferry's; but a sender's growth is its caller's.
    std::shared_future<void> growth;
    std::list<Copy> copies;
    std::deque<Note> unsent_notes;
    Load load;
    OwnedEvent probe, landing;

    // The watcher's.
    u32 seen_turns = 0;
    double round_since = 0, replay_since = 0;
  };

  static Load load_of(const Parcel& parcel, const View& data) {
    return {parcel.slot, parcel.number, parcel.outbox, u32(parcel.offset), u32(data.bytes())};
  }

  End& end_for(int peer, bool receives);
  std::vector<End*> ends();
  void ask_ferry_to_tell(int peer, const Note& note);
  void mark_taken(End& end, const Load& load, Stream stream);
  char* place_of(End& end, const Load& load);

  // In nccl_ferry.cpp.
  void ferry();
  bool step();
  void answer(int peer, const Note& note);
  void tell(End& end, Note note);
  void flush(End& end);
  bool report_growth(End& end);
  bool report_round(End& end);
  bool report_copies(End& end);
  void commit_or_withdraw(End& end);
  bool proposes(const End& end) const { return health_.topology().rank < end.peer; }
  void take_turns();
  void launch(End& end);
  void end_round(End& end);
  void forget(End& end);

  bool watch();
  double inspect(End& end, double time, bool probe);

  Owner& owner_;
  Health& health_;
  const int device_;
  std::shared_ptr<void> stream_;  // for copies to the host
  std::atomic<long> unsent_{0};
  std::atomic<bool> captured_{false}, stopping_{false}, aborting_{false};

  std::mutex mutex_;  // never held in a call of CUDA or NCCL
  std::condition_variable woken_;
  bool news_ = false;
  std::map<std::pair<int, bool>, End> ends_;
  std::vector<std::pair<int, Note>> heard_, to_tell_;

  // The ferry's.
  std::deque<End*> turns_;  // where this rank is to propose, or to accept
  End* proposed_ = nullptr;
  std::thread ferry_;

  // The watcher calls no driver, which a stuck kernel can block.
  Stopwatch clock_;
  double next_probe_ = 0;
  ShownWait shown_;
  Ticker watcher_;
};

}  // namespace pgcore::cuda
