// Hosts that are threads of one process: a network in memory that delays, reorders between peers,
// loses peers, and counts.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <vector>

#include "base/util.h"
#include "net/transport.h"

namespace pgcore {

inline constexpr Transport::Traits kLikeMpi{true, false, false, 63 << 10},
    kLikeGloo{false, true, true, 0};

class Network {
 public:
  // What a rank has sent for collectives. `depth` is the longest chain of transfers that led to it.
  struct Count {
    std::uint64_t transfers = 0, bytes = 0, depth = 0;
    std::set<const std::byte*> sources = {};
  };

  // Each transfer takes up to `delay` seconds.
  Network(int size, Transport::Traits traits, double delay)
      : traits_(traits), delay_(delay), ports_(size) {}

  std::shared_ptr<Transport> transport(int rank) { return std::make_shared<End>(*this, rank); }

  // Transfers with that rank fail from now on, or if it is `silent`, never end.
  void lose(int rank, bool silent) { ports_[rank].fate = silent ? kSilent : kDead; }

  // Starts the count anew.
  Count take_count(int rank) {
    const std::lock_guard lock(ports_[rank].mutex);
    return std::exchange(ports_[rank].count, {});
  }

  // The sends that have been neither received nor aborted.
  std::size_t strays() const {
    std::size_t count = 0;
    for (const Port& port : ports_) {
      for (const auto& [key, queue] : port.queues) count += queue.sends.size();
    }
    return count;
  }

  // The frames that ranks sent after they had aborted a collective's transfer. With gloo, that
  // closes the connections of all such transfers.
  int frames_after_abort() const { return frames_after_abort_; }

 private:
  enum Fate { kSound, kSilent, kDead };

  // A send reads its memory only when it is received, and a short one at once, as MPI's do.
  struct Transfer {
    int from;
    Channel channel;
    std::byte* data;
    std::size_t bytes;
    double due = 0;
    std::uint64_t depth = 0;
    std::vector<std::byte> copy = {};
    bool done = false;
  };
  using Handle = std::shared_ptr<Transfer>;

  // Transfers that can match each other.
  struct Queue {
    std::list<Handle> sends, receives;
  };

  // The transfers towards one rank, under its lock.
  struct Port {
    std::mutex mutex;
    std::map<std::pair<Channel, int>, Queue> queues;
    std::set<Queue*> changed;  // a poll looks at no other, so it costs no more in a large group
    std::minstd_rand random;
    Count count;
    std::atomic<Fate> fate{kSound};
  };

  Queue& change_queue(Port& port, const Transfer& transfer) const {
    const bool from_any = traits_.any_peer && transfer.channel == Channel::Frames;
    Queue& queue = port.queues[{transfer.channel, from_any ? Request::kAnyPeer : transfer.from}];
    port.changed.insert(&queue);
    return queue;
  }

  // True if nothing more can match until a transfer starts.
  bool match(Queue& queue) {
    const double time = now();
    std::vector<int> held_up;  // senders behind a send that has to wait
    queue.sends.remove_if([&](const Handle& send) {
      if (queue.receives.empty() || std::count(held_up.begin(), held_up.end(), send->from)) {
        return false;
      }
      if (send->due > time || ports_[send->from].fate != kSound) {
        held_up.push_back(send->from);
        return false;
      }
      Transfer& receive = *queue.receives.front();
      if (send->bytes > receive.bytes) std::abort();
      std::memcpy(receive.data, send->data, send->bytes);
      receive.from = send->from;
      receive.depth = send->depth;
      receive.done = send->done = true;
      queue.receives.pop_front();
      return true;
    });
    return queue.sends.empty() || queue.receives.empty();
  }

  void match(Port& port) {
    for (auto at = port.changed.begin(); port.fate == kSound && at != port.changed.end();) {
      at = match(**at) ? port.changed.erase(at) : std::next(at);
    }
  }

  class End final : public Transport {
   public:
    End(Network& network, int rank) : Transport(network.traits_), network_(network), rank_(rank) {}

    void isend(Request& request, Channel channel, const std::byte* data,
               std::size_t bytes) override {
      Transfer& send = *start(request, {rank_, channel, const_cast<std::byte*>(data), bytes});
      if (channel == Channel::Frames && aborted_) ++network_.frames_after_abort_;
      if (Port& own = network_.ports_[rank_]; channel != Channel::Frames) {
        const std::lock_guard lock(own.mutex);
        ++own.count.transfers;
        own.count.bytes += bytes;
        own.count.sources.insert(data);
        send.depth = own.count.depth + 1;
      }
      if ((send.done = traits.any_peer && bytes <= 1024)) {
        send.copy.assign(data, data + bytes);
        send.data = send.copy.data();
      }
      Port& port = port_of(request);
      const std::lock_guard lock(port.mutex);
      send.due = now() + network_.delay_ * (port.random() % 100) / 100;
      network_.change_queue(port, send).sends.push_back(handle_of(request));
    }

    void irecv(Request& request, Channel channel, std::byte* data, std::size_t bytes) override {
      const Handle& receive = start(request, {request.peer, channel, data, bytes});
      const std::lock_guard lock(port_of(request).mutex);
      network_.change_queue(port_of(request), *receive).receives.push_back(receive);
    }

    // Without a thread of the transport's, only a receiver's polls bring it anything.
    void poll(Request& request) override {
      Port& moving = traits.threaded ? port_of(request) : network_.ports_[rank_];
      {
        const std::lock_guard lock(moving.mutex);
        network_.match(moving);
      }
      Port& port = port_of(request);
      std::unique_lock lock(port.mutex);
      if (const Transfer& transfer = *handle_of(request); transfer.done) {
        request.state = Request::kDone;
        if (request.receives) {
          request.peer = transfer.from;
          port.count.depth = std::max(port.count.depth, transfer.depth);
        }
        delete &handle_of(request);
      } else if (request.peer >= 0 && network_.ports_[request.peer].fate == kDead) {
        lock.unlock();
        abort(request);
        request.fail("the connection was lost");
      }
    }

    bool abort(Request& request) override {
      if (handle_of(request)->channel != Channel::Frames) aborted_ = true;
      Port& port = port_of(request);
      const std::lock_guard lock(port.mutex);
      Queue& queue = network_.change_queue(port, *handle_of(request));
      (request.receives ? queue.receives : queue.sends).remove(handle_of(request));
      delete &handle_of(request);
      return true;
    }

   private:
    static Handle& handle_of(const Request& request) {
      return *reinterpret_cast<Handle*>(request.handle);
    }
    static const Handle& start(Request& request, Transfer transfer) {
      request.handle = reinterpret_cast<std::uintptr_t>(new Handle(new Transfer(transfer)));
      return handle_of(request);
    }
    Port& port_of(const Request& request) {
      return network_.ports_[request.receives ? rank_ : request.peer];
    }

    Network& network_;
    const int rank_;
    std::atomic<bool> aborted_{false};
  };

  const Transport::Traits traits_;
  const double delay_;
  std::vector<Port> ports_;
  std::atomic<int> frames_after_abort_{0};
};

}  // namespace pgcore
