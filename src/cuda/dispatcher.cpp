#include "cuda/dispatcher.h"

#include "call/rules.h"
#include "cuda/copies.h"

namespace pgcore::cuda {
namespace {

int device_of(const Call& call) { return call.in.on_device() ? call.in.device : call.out.device; }

}  // namespace

void Dispatcher::configure(const Hardware& hardware) {
  const Topology& topology = health_.topology();
  launcher_ = std::make_unique<Launcher>(topology.rank, topology.size, hardware);
}

void Dispatcher::carry_by_kernels(Module module, KernelCarrier::MapOutbox map) {
  const Topology& topology = health_.topology();
  post_.open(
      launcher_->hardware().device, launcher_->graph_count(),
      std::make_unique<KernelCarrier>(topology.rank, topology.size, *launcher_, module, map));
}

void Dispatcher::carry_by_nccl() {
  const int device = launcher_->hardware().device;
  auto carrier = std::make_unique<NcclCarrier>(owner_, device);
  nccl_carrier_ = carrier.get();
  post_.open(device, launcher_->graph_count(), std::move(carrier));
}

std::vector<std::shared_ptr<Line>> Dispatcher::lines() {
  if (NcclCarrier* carrier = nccl_carrier_) return carrier->lines();
  return {};
}

void Dispatcher::settle(const Settings& settings) {
  settings_ = settings;
  Status* status = launcher_->hardware().status;
  if (status && !monitor_) monitor_ = std::make_unique<Monitor>(health_, *status);
  ready_ = true;
  post_.start();
}

void Dispatcher::watch_nccl(std::shared_ptr<Communicator> communicator) {
  nccl_ = std::make_unique<NcclWatch>(health_, device(), std::move(communicator));
}

void Dispatcher::check() {
  if (!ready_) return;
  if (monitor_) monitor_->check();
  post_.check();
  health_.check();
}

void Dispatcher::ask(Request request, const Call& call) {
  try {
    owner_.lend_queue([&] { helper_(request, call); });
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
    throw;
  }
}

// Loading and allocating can wait for the whole device, so all ranks do them at the same call.
void Dispatcher::ask_together(Request request, const Call& call, const Capture& capture) {
  if (capture) refuse_capture(describe(call), kNotWarm);
  owner_.agree(call);
  ask(request, call);
}

void Dispatcher::refuse(Call& call, const Capture& capture, const std::string& why) {
  const std::string text = cat(describe(call), ": ", why);
  if (!capture) {
    pgcore::refuse(call, why);
    try {
      owner_.run_on_host(call);
    } catch (const Error& error) {
      if (error.kind == ErrorKind::Interrupt) throw;
    }
  }
  fail(ErrorKind::Value, text);
}

// Makes ready all that the call needs.
Choice Dispatcher::prepare(Call& call, const Capture& capture) {
  if (call.custom) return {Method::Custom, ""};
  const int size = health_.topology().size;
  if (!settings_) ask_together(Request::SetUp, call, capture);
  if (const int device = this->device(); call.on_device() && device_of(call) != device) {
    refuse(call, capture,
           cat("the tensor is on cuda:", device_of(call), ", but this group works on cuda:", device,
               ": move it there, or use a group for each device"));
  }
  Choice choice = choose(call, size, *settings_);
  if (uses_nccl(choice.method) && !nccl_) {
    ask_together(Request::StartNccl, call, capture);
    choice = choose(call, size, *settings_);
  }
  const bool epilogue = call.fusion.active() && settings_->local_kernels;
  const bool kernels =
      launches_kernels(choice.method) || (epilogue && choice.method != Method::Refused);
  if (kernels && !launcher_->loaded(variant(call))) {
    ask_together(Request::Load, call, capture);
    return prepare(call, capture);  // the kernels may have been turned off
  }
  if (choice.method == Method::Mnnvl) {
    if (!call.mnnvl && !mnnvl_) ask_together(Request::Mnnvl, call, capture);
    if (!launcher_->mnnvl_fits(call, call.mnnvl ? *call.mnnvl : *mnnvl_)) {
      return {Method::Refused, "the MNNVL buffer must hold one token for each rank: enlarge it"};
    }
  }
  if (choice.method == Method::OneShot && call.fusion.active() && call.in.data == call.out.data &&
      call.in.count()) {
    return {Method::Refused, "a fused call cannot be in place: pass separate memory"};
  }
  return choice;
}

// Whether this rank could keep a call that meets on the host on its GPU.
bool Dispatcher::is_able(const Call& call) const {
  const Topology& topology = health_.topology();
  if (settings_ && call.on_device() && device_of(call) != device()) return false;
  if (!learns_shape(call)) return true;
  if (!call.out.present() && !call.made) return false;
  // Each part is some rank's to send, and that rank speaks for it.
  return !call.in.present() || Launcher::packs(call, topology.size) <= kMaxPacks;
}

// A graph holds no meeting on the host, so the arguments have to tell the result's shape.
void Dispatcher::shape_from_arguments(Call& call, View& shape) {
  const Topology& topology = health_.topology();
  if (call.what == Collective::Scatter && !call.in.present()) {
    shape.shape_like(call.out);
    if (shape.ndim == 0) shape.ndim = shape.shape[0] = 1;
    return;
  }
  if ((is_ragged(call.what) && !call.sizes.given) || !is_able(call)) {
    refuse_capture(describe(call), "its sizes would be learnt on the host: pass them, and out");
  }
  result_shape(call, topology, shape);
  if (call.out.present()) check_output(call, topology, shape);
}

// A call that is `aside` goes straight to its kernel if it can, as it would in a graph. Ranks may
// differ in that, so the others first see whether any has, and then follow it.
bool Dispatcher::skips_meeting(Call& call, Method method, View& shape) {
  if (!skipping_allowed_ || health_.topology().host_count() > 1 || !meets_on_device(method) ||
      !launcher_->loaded(variant(call)) || !call.on_device() || !is_able(call)) {
    return false;
  }
  View known;
  try {
    if (learns_shape(call)) shape_from_arguments(call, known);
  } catch (const Error&) {
    return false;  // the meeting learns the shape, or tells all ranks what is wrong with it
  }
  if (!call.aside && !owner_.peer_skips_meeting(call)) return false;
  if (known.present()) shape.shape_like(known);
  return true;
}

// Gives a call whose shape was learnt an `out` of that shape.
void Dispatcher::place_result(Call& call, const View& shape) {
  View& out = call.out;
  const int place = call.on_device() ? device_of(call) : device();
  const bool given = out.present();
  out.shape_like(shape);
  out.make_contiguous();
  out.device = place;
  call.dim = check_dim(call.dim, out);
  if (!given) ask(Request::Allocate, call);
}

void Dispatcher::run(Call& call) {
  const OnDevice on(call.on_device() ? device_of(call) : device());
  const Capture capture(call.stream);
  const int size = health_.topology().size;
  View shape;
  bool met = false;
  if (!capture && !call.custom) {
    std::optional<Method> method;
    if (settings_) method = choose(call, size, *settings_).method;
    if (meets_on_host(call, method) && method != Method::Refused && !call.fusion.active() &&
        !(method && skips_meeting(call, *method, shape))) {
      met = owner_.meet_or_run_on_host(call, method != Method::Host && is_able(call), shape);
      if (!met) return check();
    }
  } else if (learns_shape(call)) {
    shape_from_arguments(call, shape);
  }
  const Choice choice = prepare(call, capture);
  if (choice.method == Method::Refused) refuse(call, capture, choice.reason());
  if (choice.method == Method::Host) {
    if (capture) refuse_capture(describe(call), cat(kStaged, ", as ", choice.reason()));
    owner_.run_on_host(call);
    // Staging has waited for the stream, so an earlier kernel's failure shows by now.
    check();
    if (!call.fusion.active()) return;
  }
  if (uses_nccl(choice.method) && !capture && !met) {
    choice.method == Method::Nccl ? owner_.agree_locally(call) : owner_.agree(call);
  }
  if (shape.present()) place_result(call, shape);
  try {
    launcher_->follow(call.stream, capture);
    launch(choice.method, call, capture, met);
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
    throw;
  }
}

void Dispatcher::launch(Method method, const Call& call, const Capture& capture, bool met) {
  Agreement agreement{};
  if (meets_on_device(method)) {
    agreement = {digest(call), summarize(call), owner_.timeout(call)};
    if (!capture && !met) owner_.announce(call);
  }
  switch (method) {
    case Method::OneShot:
      return launcher_->oneshot(call, agreement);
    case Method::TwoShot:
      return launcher_->twoshot(call, agreement);
    case Method::Stream:
      return launcher_->stream(call, agreement);
    case Method::Pull:
      return launcher_->pull(call, agreement);
    case Method::Parts:
      return launcher_->parts(call, agreement);
    case Method::Mnnvl: {
      const MnnvlBuffer& buffer = call.mnnvl ? *call.mnnvl : *mnnvl_;
      agreement.digest = mix(agreement.digest, buffer.number);
      return launcher_->mnnvl(call, agreement, buffer);
    }
    case Method::Custom:
      agreement.digest = mix(agreement.digest, call.custom->digest);
      return launcher_->custom(call, agreement);
    case Method::Local:
      return launcher_->local(call, call.in.data);
    case Method::Copy:
      if (call.out.data == call.in.data || call.in.count() == 0) return;
      PG_CUDA(cuMemcpyAsync, call.out.data, call.in.data, call.in.bytes(), call.stream);
      return;
    case Method::Nccl:
    case Method::NcclFold:
      nccl_->run(call, owner_.timeout(call), bool(capture), [&] {
        owner_.lend_queue(
            [&] { helper_(method == Method::Nccl ? Request::Nccl : Request::Fold, call); });
      });
      return finish_fusion(call);
    default:
      return finish_fusion(call);
  }
}

void Dispatcher::finish_fusion(const Call& call) {
  if (!call.fusion.active()) return;
  if (settings_->local_kernels) return launcher_->local(call, call.out.data);
  ask(Request::Epilogue, call);
}

bool Dispatcher::begin_on_device(Message& message, bool receives) {
  check();
  const OnDevice on(message.buffer.device);
  message.waiting_stream = message.stream;
  if (const Capture capture(message.stream); capture) {
    post_.capture(message, receives, capture);
    return true;
  }
  if (!receives) post_.pack(message);
  // Earlier work on its stream may still use the buffer.
  if (receives && message.asynchronous) message.posted_at = mark(message.stream);
  return false;
}

std::string Dispatcher::explain(const Call& call) {
  const int size = health_.topology().size;
  if (settings_) {
    const Choice choice = choose(call, size, *settings_);
    return cuda::explain(choice) + (meets_on_device(choice.method) ? "; " + settings_->reach : "");
  }
  return "not settled before the group's first CUDA collective: CUDA kernels if peer memory works, "
         "or else NCCL, or else the host";
}

}  // namespace pgcore::cuda
