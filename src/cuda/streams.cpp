#include "cuda/streams.h"

#include "cuda/waits.h"

namespace pgcore::cuda {
namespace {

bool is_ready(Result result, const char* function) {
  if (result && result != kNotReady) fail_call(result, function);
  return !result;
}

}  // namespace

OwnedEvent new_event() {
  constexpr unsigned kNoTiming = 2;
  Event event;
  PG_CUDA(cuEventCreate, &event, kNoTiming);
  return {event, driver().cuEventDestroy};
}

OwnedEvent mark(Stream stream) {
  OwnedEvent event = new_event();
  PG_CUDA(cuEventRecord, event.get(), stream);
  return event;
}

bool has_happened(const OwnedEvent& event) {
  return is_ready(driver().cuEventQuery(event.get()), "cuEventQuery");
}

bool is_idle(Stream stream) { return is_ready(driver().cuStreamQuery(stream), "cuStreamQuery"); }

std::future<void> synchronize_apart(int device) {
  return run_apart([device] {
    const OnDevice on(device);
    PG_CUDA(cuCtxSynchronize, );
  });
}

bool becomes_idle(int device, double seconds) {
  std::future<void> idle = synchronize_apart(device);
  if (idle.wait_for(std::chrono::duration<double>(seconds)) != std::future_status::ready)
    return false;
  idle.get();
  return true;
}

std::shared_ptr<void> new_stream() {
  constexpr unsigned kNonBlocking = 1;
  Stream stream;
  PG_CUDA(cuStreamCreate, &stream, kNonBlocking);
  return {stream, driver().cuStreamDestroy};
}

void ignore_captures_of_other_threads() {
  int relaxed = 2;
  PG_CUDA(cuThreadExchangeStreamCaptureMode, &relaxed);
}

std::vector<GraphNode> last_captured(Stream stream) {
  int status;
  const GraphNode* nodes;
  std::size_t count;
  PG_CUDA(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &count);
  return {nodes, nodes + count};
}

void capture_only_after(Stream stream, const std::vector<GraphNode>& nodes) {
  constexpr unsigned kReplace = 1;
  PG_CUDA(cuStreamUpdateCaptureDependencies, stream, nodes.data(), nodes.size(), kReplace);
}

void capture_also_after(Stream stream, const std::vector<GraphNode>& nodes) {
  constexpr unsigned kAdd = 0;
  if (nodes.empty()) return;
  PG_CUDA(cuStreamUpdateCaptureDependencies, stream, nodes.data(), nodes.size(), kAdd);
}

void GraphCount::add(const Capture& capture) {
  constexpr unsigned kNoDestructorSync = 1, kMove = 1;
  if (!counter_) {
    std::atomic<int>*none = nullptr, *fresh = new std::atomic<int>(0);
    if (!counter_.compare_exchange_strong(none, fresh)) delete fresh;
  }
  const auto forget = [](void* counter) { --*static_cast<std::atomic<int>*>(counter); };
  UserObject token;
  PG_CUDA(cuUserObjectCreate, &token, counter_.load(), forget, 1, kNoDestructorSync);
  ++*counter_;
  PG_CUDA(cuGraphRetainUserObject, capture.graph, token, 1, kMove);
}

void StreamOrder::order(Stream earlier, Stream later) {
  if (earlier == later) return;
  if (!event_) event_ = new_event();
  PG_CUDA(cuEventRecord, event_.get(), earlier);
  PG_CUDA(cuStreamWaitEvent, later, event_.get(), 0);
}

void StreamOrder::follow(Stream stream, const Capture& capture, GraphCount& graphs) {
  if (!capture) {
    // An event on a stream that has since begun a capture would join that graph.
    if (used_ && stream != eager_stream_ && !Capture(eager_stream_)) order(eager_stream_, stream);
    used_ = true;
    eager_stream_ = stream;
    return;
  }
  if (capture.id == capture_id_) {
    order(captured_stream_, stream);
  } else {
    graphs.add(capture);
    capture_id_ = capture.id;
  }
  captured_stream_ = stream;
}

void launch_kernel(Function function, unsigned blocks, unsigned threads, void* args, Stream stream,
                   bool early) {
  LaunchAttribute dependent{LaunchAttribute::kProgrammaticSerialization, {1}};
  const LaunchConfig config{{blocks, 1, 1}, {threads, 1, 1}, 0, stream, &dependent, early};
  PG_CUDA(cuLaunchKernelEx, &config, function, &args, nullptr);
}

}  // namespace pgcore::cuda
