// Finishes the asynchronous receives that need a GPU for their last step.
//
// A caller who waits takes that step on its own stream. Queued there any earlier, it could hold up
// work that the sender's stream is waiting for. So if nobody waits, a thread does it on a stream of
// ours, and only once nothing can make that stream wait.
#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "base/stopwatch.h"
#include "cuda/post.h"

namespace pgcore::cuda {

class Courier {
 public:
  Courier(Health& health, Post& post) : health_(health), post_(post) {}
  ~Courier() { stop(); }

  // Takes a receive from the mailbox, and will complete it. It never waits, and calls no driver.
  void take(Message& message);
  // Returns once a receive that take() was given is complete, or queued on its stream; or false
  // after `seconds`. It is still pending then, and after an interrupt.
  bool finish(Message& message, double seconds, Interrupt interrupt);
  // Once the group is closed or broken: fails those that are left.
  void stop();

 private:
  struct Entry {
    Message* message;
    Stopwatch clock;
  };

  std::optional<Entry> claim(const Message& message);
  void give_back(const Entry& entry);
  void serve();
  bool try_to_deliver(Entry& entry);
  void complete(Message& message);

  Health& health_;
  Post& post_;
  std::map<int, std::shared_ptr<void>> streams_;  // the thread's, by device

  std::mutex mutex_;
  std::condition_variable changed_, settled_;
  std::list<Entry> entries_;
  bool stopping_ = false, dozing_ = false;
  std::thread thread_;
};

}  // namespace pgcore::cuda
