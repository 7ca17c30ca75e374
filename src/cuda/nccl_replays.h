// The captured messages of one Line. NCCL compares nothing and has no deadline, so each message
// follows a digest, and shows in host memory that it waits.
#pragma once

#include <vector>

#include "cuda/carrier.h"
#include "cuda/libnccl.h"
#include "cuda/streams.h"

namespace pgcore::cuda {

class Replays {
 public:
  static constexpr std::size_t kPageBytes = kLine;

  Replays(Communicator& communicator, bool receives)
      : communicator_(communicator), receives_(receives) {}

  // Takes host memory that the device reaches, and kGraphRingBytes of the device's.
  void open(void* page, char* ring);
  // One thread at a time.
  void capture(const Message& message, const Capture& capture);

  // Whether a message has differed from its receive.
  bool mismatched() const;
  // For one thread: whether the message that waited at the last look still does.
  bool still_waits();
  // Of the last that was captured.
  double timeout() const { return timeout_; }

 private:
  struct Words;

  void transfer(const Message& message, void* data);
  void send_on_branch(const Message& message);

  Communicator& communicator_;
  const bool receives_;
  std::atomic<Words*> words_{nullptr};
  char* ring_ = nullptr;
  std::atomic<double> timeout_{0};

  // Of the latest capture:
  std::uint64_t capture_id_ = 0;
  std::size_t ring_used_ = 0;
  std::vector<GraphNode> last_send_;
};

}  // namespace pgcore::cuda
