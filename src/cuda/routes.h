// A group's routes for CUDA memory. Python sets them up and drives NCCL, through a helper.
#pragma once

#include <functional>
#include <optional>

#include "core/device.h"
#include "cuda/choice.h"
#include "cuda/launcher.h"
#include "cuda/monitor.h"

namespace pgcore::cuda {

// The first three are collective, and answered through the methods of Routes that they name.
enum class Request {
  SetUp,     // configure(), then settle()
  Load,      // launcher().load() or settle(), for variant(call)
  Mnnvl,     // set_mnnvl()
  Nccl,      // run the call, but for its fusion
  Epilogue,  // apply the call's fusion to its output, with no kernel of ours
};

class Routes final : public DeviceRoutes {
 public:
  using Helper = std::function<void(Request, const Call&)>;

  explicit Routes(DeviceHost& host) : host_(host), health_(host.health()) {}
  ~Routes() override;

  void run(Call& call) override;
  void check() override;
  void synchronize(Interrupt interrupt, Stream current) override;
  void close(bool finish, Interrupt interrupt) override;
  std::string explain(const Call& call) override;

  void attach(Helper helper) { helper_ = std::move(helper); }
  void configure(const Hardware& hardware);
  // Every rank must have returned from configure().
  void settle(const Means& means);
  void set_mnnvl(const MnnvlBuffer& buffer) { mnnvl_ = buffer; }
  // Whether close() saw all device work end well.
  bool finished() const { return finished_; }
  // The group's GPU, or kHost before set-up. Any thread may ask.
  int device() const { return ready_ ? launcher_->hardware().device : kHost; }
  Launcher& launcher() { return *launcher_; }
  const std::atomic<int>* graphs() const { return launcher_ ? launcher_->graphs() : nullptr; }

 private:
  Choice prepare(Call& call, const Capture& capture);
  void ask_together(Request request, const Call& call, const Capture& capture);
  void ask(Request request, const Call& call);
  [[noreturn]] void refuse(Call& call, const Capture& capture, const std::string& why);
  void launch(Way way, const Call& call, const Capture& capture);
  void finish_fusion(const Call& call);
  void drain(Interrupt interrupt);

  DeviceHost& host_;
  Health& health_;
  Helper helper_;
  std::optional<Means> means_;
  std::unique_ptr<Launcher> launcher_;
  std::unique_ptr<Monitor> monitor_;
  std::optional<MnnvlBuffer> mnnvl_;
  std::atomic<bool> ready_{false};  // for callers that do not have the group's turn
  bool finished_ = false;
  double nccl_timeout_ = -1;  // of the last call, if NCCL may still be running it
};

}  // namespace pgcore::cuda
