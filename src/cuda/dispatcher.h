// Sends each call on CUDA memory down its route. Python sets the routes up and drives NCCL, through
// a helper.
#pragma once

#include <functional>
#include <optional>

#include "cuda/choice.h"
#include "cuda/courier.h"
#include "cuda/kernel_carrier.h"
#include "cuda/monitor.h"
#include "cuda/nccl_carrier.h"
#include "cuda/nccl_watch.h"
#include "cuda/owner.h"

namespace pgcore::cuda {

// The first four are collective, and answered through the methods of Dispatcher that they name.
enum class Request {
  SetUp,      // configure(), then settle()
  Load,       // launcher().load() or settle(), for variant(call)
  Mnnvl,      // set_mnnvl()
  StartNccl,  // watch_nccl() or settle()
  Nccl,       // run the call, but for its fusion
  Fold,       // the same, with NCCL only moving bytes
  Allocate,   // make the `out` that the call describes, and set its data and the stream
  Epilogue,   // apply the call's fusion to its output, with no kernel of ours
};

class Dispatcher {
 public:
  using Helper = std::function<void(Request, const Call&)>;

  // Cheap: nothing is loaded before a call brings device memory.
  explicit Dispatcher(Owner& owner)
      : owner_(owner), health_(owner.health()), post_(health_), courier_(health_, post_) {}

  // Only the root of a scatter has to name a device.
  bool serves(const Call& call) const { return call.on_device() || (call.made && ready_); }
  // Runs a checked call that it serves. A result whose shape is known has an `out`. An error leaves
  // the group usable unless Health::fail() was called.
  void run(Call& call);
  // Any thread's first step of a checked message. True if it was captured, and so needs no other.
  bool begin(Message& message, bool receives) {
    return message.buffer.on_device() && begin_on_device(message, receives);
  }
  // What a peer's ferry has told this rank's.
  void hear(int peer, const std::byte* note, std::size_t bytes) {
    if (NcclCarrier* carrier = nccl_carrier_) carrier->hear(peer, note, bytes);
  }
  Post& post() { return post_; }
  Courier& courier() { return courier_; }
  // Throws the error of earlier device work. Called at the start of every collective.
  void check();
  // Waits for the device work of this group, then checks.
  void synchronize(Interrupt interrupt, Stream current);
  // With `finish` it waits for the device work, and otherwise ends it. Throws only an interrupt.
  void close(bool finish, Interrupt interrupt);
  std::string explain(const Call& call);

  void attach(Helper helper) { helper_ = std::move(helper); }
  void configure(const Hardware& hardware);
  // Messages go from GPU to GPU in one of these ways, from settle() on.
  void carry_by_kernels(Module module, KernelCarrier::MapOutbox map);
  void carry_by_nccl();
  // What the second leaves after close(), for Line::free.
  std::vector<std::shared_ptr<Line>> lines();
  // Lets calls that are `aside` skip their meeting on the host. All ranks say so before any call.
  void allow_skipping() { skipping_allowed_ = true; }
  // Every rank must have returned from configure().
  void settle(const Settings& settings);
  // The status that failures are read from. Without peer memory, that is `spare` from now on.
  Status& watch(Status& spare) {
    if (Status* own = launcher_->hardware().status) return *own;
    monitor_ = std::make_unique<Monitor>(health_, spare);
    return spare;
  }
  void set_mnnvl(const MnnvlBuffer& buffer) { mnnvl_ = buffer; }
  // Null stands for torch's own, which is never aborted.
  void watch_nccl(std::shared_ptr<Communicator> communicator);
  // The group's GPU, or kHost before set-up. Any thread may ask.
  int device() const { return ready_ ? launcher_->hardware().device : kHost; }
  Launcher& launcher() { return *launcher_; }
  const std::atomic<int>* graphs() const { return launcher_ ? launcher_->graphs() : nullptr; }

 private:
  bool begin_on_device(Message& message, bool receives);
  bool is_able(const Call& call) const;
  bool skips_meeting(Call& call, Method method, View& shape);
  void shape_from_arguments(Call& call, View& shape);
  void place_result(Call& call, const View& shape);
  Choice prepare(Call& call, const Capture& capture);
  void ask_together(Request request, const Call& call, const Capture& capture);
  void ask(Request request, const Call& call);
  [[noreturn]] void refuse(Call& call, const Capture& capture, const std::string& why);
  void launch(Method method, const Call& call, const Capture& capture, bool met);
  void finish_fusion(const Call& call);
  bool has_graphs() const { return graphs() && *graphs() > 0; }
  void drain(Interrupt interrupt);

  Owner& owner_;
  Health& health_;
  Helper helper_;
  std::optional<Settings> settings_;
  std::unique_ptr<Launcher> launcher_;
  std::unique_ptr<Monitor> monitor_;
  std::unique_ptr<NcclWatch> nccl_;
  Post post_;
  std::atomic<NcclCarrier*> nccl_carrier_{nullptr};  // the post owns it
  Courier courier_;
  std::optional<MnnvlBuffer> mnnvl_;
  std::atomic<bool> ready_{false};  // for callers that do not have the group's turn
  bool skipping_allowed_ = false;
};

}  // namespace pgcore::cuda
