#include "cuda/routes.h"

#include <future>

#include "core/group.h"

namespace pgcore {

std::unique_ptr<DeviceRoutes> make_device_routes(DeviceHost& host) {
  return std::make_unique<cuda::Routes>(host);
}

namespace cuda {
namespace {

constexpr const char* kStaged = "it is staged through the host";

[[noreturn]] void refuse_capture(const std::string& what, const std::string& why) {
  fail(ErrorKind::Other, what, " cannot be captured in a CUDA graph: ", why);
}

void copy_and_wait(void* to, const void* from, const View& view, Stream stream) {
  const OnDevice on(view.device);
  PG_CUDA(cuMemcpyAsync, to, from, view.bytes(), stream);
  PG_CUDA(cuStreamSynchronize, stream);
}

}  // namespace

void download(std::byte* host, const View& from, void* stream) {
  copy_and_wait(host, from.data, from, stream);
}

void upload(const View& to, const std::byte* host, void* stream) {
  copy_and_wait(to.data, host, to, stream);
}

void check_not_capturing(const char* what, const View& view, void* stream) {
  const OnDevice on(view.device);
  if (Capture(stream)) refuse_capture(what, kStaged);
}

Routes::~Routes() {
  // A forked child has neither the thread nor the driver's state.
  if (health_.forked()) {
    static_cast<void>(monitor_.release());
    static_cast<void>(launcher_.release());
  }
}

void Routes::configure(const Hardware& hardware) {
  const Topology& topology = health_.topology();
  launcher_ = std::make_unique<Launcher>(topology.rank, topology.size, hardware);
}

void Routes::settle(const Means& means) {
  means_ = means;
  Status* status = launcher_->hardware().status;
  if (status && !monitor_) monitor_ = std::make_unique<Monitor>(health_, *status);
  ready_ = true;
}

void Routes::check() {
  if (!monitor_) return;
  monitor_->check();
  health_.check();
}

void Routes::ask(Request request, const Call& call) {
  try {
    host_.lend([&] { helper_(request, call); });
  } catch (const std::exception&) {
    health_.abandon(current_error());
    throw;
  }
}

// Loading and allocating can wait for the whole device, so all ranks do them at the same call.
void Routes::ask_together(Request request, const Call& call, const Capture& capture) {
  if (capture) refuse_capture(describe(call), "run the same call once outside the graph first");
  host_.agree(call);
  ask(request, call);
}

void Routes::refuse(Call& call, const Capture& capture, const std::string& why) {
  const std::string text = cat(describe(call), ": ", why);
  if (!capture) {
    Group::refuse(call, why);
    try {
      host_.run_on_host(call);
    } catch (const Error& error) {
      if (error.kind == ErrorKind::Interrupt) throw;
    }
  }
  fail(ErrorKind::Value, text);
}

// Makes ready all that the call needs.
Choice Routes::prepare(Call& call, const Capture& capture) {
  const int size = health_.topology().size;
  if (!needs_set_up(call)) return choose(call, size, Means());
  if (!means_) ask_together(Request::SetUp, call, capture);
  if (const int device = launcher_->hardware().device; call.in.device != device) {
    refuse(call, capture,
           cat("the tensor is on cuda:", call.in.device, ", but this group works on cuda:", device,
               ": move it there, or use a group for each device"));
  }
  Choice choice = choose(call, size, *means_);
  const bool epilogue = call.fusion.active() && means_->local_kernels;
  const bool kernels = choice.way >= Way::Local || (epilogue && choice.way != Way::Refused);
  if (kernels && !launcher_->loaded(variant(call))) {
    ask_together(Request::Load, call, capture);
    choice = choose(call, size, *means_);
  }
  if (choice.way == Way::Mnnvl) {
    if (!call.mnnvl && !mnnvl_) ask_together(Request::Mnnvl, call, capture);
    if (!launcher_->mnnvl_fits(call, call.mnnvl ? *call.mnnvl : *mnnvl_)) {
      return {Way::Refused, "the MNNVL buffer must hold one token for each rank: enlarge it"};
    }
  }
  if (choice.way == Way::OneShot && call.fusion.active() && call.in.data == call.out.data &&
      call.in.count()) {
    return {Way::Refused, "a fused call cannot be in place: pass separate memory"};
  }
  return choice;
}

void Routes::run(Call& call) {
  const OnDevice on(call.in.on_device() ? call.in.device : call.out.device);
  const Capture capture(call.stream);
  const Choice choice = prepare(call, capture);
  if (choice.way == Way::Refused) refuse(call, capture, choice.reason());
  if (choice.way == Way::Host) {
    if (capture) refuse_capture(describe(call), cat(kStaged, ", as ", choice.reason()));
    host_.run_on_host(call);
    // Staging has waited for the stream, so an earlier kernel's failure shows by now.
    check();
    if (!call.fusion.active()) return;
  }
  if (choice.way == Way::Nccl && !capture) host_.agree_locally(call);
  try {
    launcher_->follow(call.stream, capture);
    launch(choice.way, call, capture);
  } catch (const std::exception&) {
    health_.abandon(current_error());
    throw;
  }
}

void Routes::launch(Way way, const Call& call, const Capture& capture) {
  Ticket ticket{};
  if (meets_on_device(way)) {
    ticket = {digest(call), summarize(call), host_.timeout(call)};
    if (!capture) host_.announce(call);
  }
  switch (way) {
    case Way::OneShot:
      return launcher_->oneshot(call, ticket);
    case Way::TwoShot:
      return launcher_->twoshot(call, ticket);
    case Way::Stream:
      return launcher_->stream(call, ticket);
    case Way::Pull:
      return launcher_->pull(call, ticket);
    case Way::Parts:
      return launcher_->parts(call, ticket);
    case Way::Mnnvl: {
      const MnnvlBuffer& buffer = call.mnnvl ? *call.mnnvl : *mnnvl_;
      ticket.digest = mix(ticket.digest, buffer.number);
      return launcher_->mnnvl(call, ticket, buffer);
    }
    case Way::Local:
      return launcher_->local(call, call.in.data);
    case Way::Copy:
      if (call.out.data == call.in.data || call.in.count() == 0) return;
      PG_CUDA(cuMemcpyAsync, call.out.data, call.in.data, call.in.bytes(), call.stream);
      return;
    case Way::Nccl:
      nccl_timeout_ = host_.timeout(call);
      ask(Request::Nccl, call);
      return finish_fusion(call);
    default:
      return finish_fusion(call);
  }
}

void Routes::finish_fusion(const Call& call) {
  if (!call.fusion.active()) return;
  if (means_->local_kernels) return launcher_->local(call, call.out.data);
  ask(Request::Epilogue, call);
}

// Our kernels end by themselves. NCCL's do not, so their peers and deadline are watched here.
void Routes::drain(Interrupt interrupt) {
  constexpr double kSpin = 200e-6, kLongestNap = 2e-3, kGrace = 0.5;
  const int device = launcher_->hardware().device;
  const OnDevice on(device);
  const double start = now();
  bool warned = false;
  const auto pause = [&] {
    const double waited = now() - start;
    if (waited < kSpin) return;
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 16, kLongestNap)));
    if (interrupt && interrupt()) {
      const Error interruption(ErrorKind::Interrupt, "interrupted");
      health_.abandon(interruption);
      throw interruption;
    }
    if (waited > Waiter::kWarnAfter && !std::exchange(warned, true)) {
      health_.wire().warn(cat("rank ", health_.topology().rank, " has waited ", Waiter::kWarnAfter,
                              " s for its CUDA calls", health_.last_calls()),
                          true);
    }
    if (nccl_timeout_ < 0 || waited < std::min(kGrace, nccl_timeout_)) return;
    health_.check();
    std::vector<int> lost;
    for (int rank = 0; rank < health_.topology().size; ++rank) {
      if (health_.fate(rank) > Fate::Closed) lost.push_back(rank);
    }
    if (!lost.empty()) health_.raise(health_.peer_error(lost, "a NCCL call"));
    if (waited > nccl_timeout_) health_.raise(health_.timeout_error({}, "a NCCL call", waited));
  };

  for (Result result; (result = driver().cuStreamQuery(launcher_->last_stream())); pause()) {
    if (result != kNotReady) fail_call(result, "cuStreamQuery");
  }
  // A graph may be replayed on any stream, and only a blocking call waits for them all.
  if (launcher_->graphs()) {
    std::packaged_task<void()> task([device] {
      const OnDevice there(device);
      PG_CUDA(cuCtxSynchronize, );
    });
    std::future<void> idle = task.get_future();
    start_thread(std::move(task)).detach();
    while (idle.wait_for(std::chrono::seconds(0)) != std::future_status::ready) pause();
    idle.get();
  }
  nccl_timeout_ = -1;
}

void Routes::synchronize(Interrupt interrupt, Stream current) {
  if (!means_) return;
  if (const OnDevice on(device()); Capture(current) || Capture(launcher_->last_stream())) {
    refuse_capture("synchronize()", "it waits on the host");
  }
  try {
    drain(interrupt);
  } catch (const std::exception&) {
    health_.abandon(current_error());
    throw;
  }
  check();
}

void Routes::close(bool finish, Interrupt interrupt) {
  if (!ready_) return;
  Finally stop([&] {
    if (!monitor_) return;
    monitor_->check_and_warn();
    if (!finished_) monitor_->abort();
    monitor_->stop();
  });
  if (!finish || health_.broken()) return;
  // The peers need this rank's kernels to run to their end.
  try {
    drain(interrupt);
    finished_ = true;
  } catch (const std::exception&) {
    if (current_error().kind == ErrorKind::Interrupt) throw;
  }
}

std::string Routes::explain(const Call& call) {
  const int size = health_.topology().size;
  if (!needs_set_up(call)) return cuda::explain(choose(call, size, Means()));
  if (means_) return cuda::explain(choose(call, size, *means_));
  return "not settled before the group's first CUDA collective: CUDA kernels if peer memory works, "
         "or else NCCL, or else staged through the host";
}

}  // namespace cuda
}  // namespace pgcore
