// Events, the order of launches across streams, and the graphs that hold them.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "cuda/driver.h"

namespace pgcore::cuda {

// All of these need the device's context to be current.
using OwnedEvent = std::shared_ptr<CUevent_st>;
OwnedEvent new_event();
// An event that follows what the stream holds now.
OwnedEvent mark(Stream stream);
bool has_happened(const OwnedEvent& event);
bool is_idle(Stream stream);
// The end of all that the device has been given so far, which may never come.
std::future<void> synchronize_apart(int device);
// Whether that comes in time.
bool becomes_idle(int device, double seconds);
// A stream that waits for no other, not even the default one.
std::shared_ptr<void> new_stream();
// Lets a thread of ours use the device while another captures a graph.
void ignore_captures_of_other_threads();

// For a stream that is being captured: the nodes that its next one follows. A node that it no
// longer follows is a branch, which only the end of the graph waits for.
std::vector<GraphNode> last_captured(Stream stream);
void capture_only_after(Stream stream, const std::vector<GraphNode>& nodes);
void capture_also_after(Stream stream, const std::vector<GraphNode>& nodes);

// Counts the graphs that hold a group's kernels. The counter is never freed, since they may outlast
// the group.
class GraphCount {
 public:
  // A graph may be added more than once.
  void add(const Capture& capture);
  // Null until the first capture.
  const std::atomic<int>* counter() const { return counter_; }

 private:
  std::atomic<std::atomic<int>*> counter_{nullptr};
};

// Keeps a sequence of launches in order, whatever streams they go to.
class StreamOrder {
 public:
  // Puts `stream` behind the sequence so far. Call it before each launch.
  void follow(Stream stream, const Capture& capture, GraphCount& graphs);
  // Of the last launch outside a graph.
  Stream last_stream() const { return eager_stream_; }
  void order(Stream earlier, Stream later);

 private:
  OwnedEvent event_;
  bool used_ = false;
  Stream eager_stream_ = nullptr, captured_stream_ = nullptr;
  std::uint64_t capture_id_ = 0;
};

// With `early`, the kernel may start before the previous one has ended.
void launch_kernel(Function function, unsigned blocks, unsigned threads, void* args, Stream stream,
                   bool early);

}  // namespace pgcore::cuda
