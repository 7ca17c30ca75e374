// One end of the way over NCCL from one rank to another: two communicators of just these two, so
// that no other traffic holds it up, and an inbox for each outbox.
#pragma once

#include <vector>

#include "cuda/carrier.h"
#include "cuda/libnccl.h"
#include "cuda/nccl_replays.h"

namespace pgcore::cuda {

// Any thread may call any method.
class Line : public std::enable_shared_from_this<Line> {
 public:
  using Names = std::array<NcclName, 2>;
  static constexpr double kLongestTest = 30;  // seconds

  Line(int device, bool receives)
      : device_(device), receives_(receives), replays_(captured_, receives) {}

  // Adds a box on a thread, and connects the line before the first. That needs the other end to do
  // the same, and may never end otherwise.
  std::shared_future<void> grow(std::size_t bytes, const Names& names);
  bool growing();
  // Null if there is none of that number.
  DeviceBytes box(u32 number);

  // Queues a send or a receive on the line's own stream.
  void transfer(char* data, std::size_t bytes) {
    eager_.transfer(receives_, data, bytes, stream());
  }
  Stream stream() const { return stream_.get(); }
  // Usable once there is a box.
  Replays& replays() { return replays_; }

  void abort();
  // Once nothing on the device uses them. It waits for NCCL for a second at most.
  static void free(const std::vector<std::shared_ptr<Line>>& lines);

 private:
  void connect(const Names& names);
  void test(Communicator& communicator);

  const int device_;
  const bool receives_;
  Communicator eager_, captured_;  // apart, since threads and replays keep no order between them
  Replays replays_;
  std::shared_ptr<void> stream_;
  void* page_ = nullptr;  // of host memory that the device reaches

  std::mutex mutex_;
  std::vector<DeviceBytes> boxes_;
  std::shared_future<void> growth_;
  std::atomic<bool> aborted_{false};
};

}  // namespace pgcore::cuda
