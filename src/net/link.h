// A group's link to the ranks on other hosts. Their messages and their news travel as frames, which
// any thread that waits takes in; while none does, a thread of the link's own.
//
// Two ranks part with one last frame each way, which tallies what its sender has sent. So the one
// that leaves can tell whether anything is still on its way to it.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "base/buffer.h"
#include "net/transport.h"
#include "sync/waiter.h"

namespace pgcore {

class Link final : public Wire {
 public:
  using Deliver = std::function<void(int source, const std::byte* record, std::size_t bytes)>;

  // A frame is this head, then `numbers` 64-bit numbers, then `bytes` of a record or of text.
  struct Head {
    enum Kind : std::uint16_t {
      kRecord,   // with a number, that many more bytes follow, in frames that have no head
      kPing,     // the survey's number, or 0 for no answer
      kPong,     // the survey's number, and the sender's last call
      kBroken,   // the error's kind and ranks; its text
      kGoodbye,  // the sender's tally of frames and of transfers, its last call; its exit error
      kNoted,    // the answer to a goodbye: the sender's tallies
    };
    std::uint16_t kind, numbers;
    std::uint32_t bytes;
  };

  // A group on one host has no transport, and never opens its link.
  Link(std::shared_ptr<Transport> transport, const Topology& topology);
  ~Link();

  void open(Health& health, Deliver deliver);
  // Stays until the peers have all that this rank sent, since a closed connection may lose it.
  // `timeout` bounds the wait for messages to go out, and is 0 if they no longer matter.
  // `give_up` ends the collectives' requests. It runs only then, as it may close connections too.
  void close(const std::string& exit_error, double timeout, Interrupt interrupt,
             FunctionRef<void()> give_up);
  // After close(): whether nothing is on its way to or from this rank, nor ever will be.
  bool drained() const { return drained_; }

  bool post(int rank, const std::byte* head, std::size_t head_bytes, const std::byte* body,
            std::size_t body_bytes) override;
  bool lend(int rank, const std::byte* head, std::size_t head_bytes, const std::byte* body,
            std::size_t body_bytes) override;
  std::size_t longest_post() const override;
  bool poll() override;
  void probe(int rank) override;
  std::vector<int> survey(std::uint64_t call) override;
  std::vector<int> late(std::uint64_t call) override;
  void report(const Error& error) override;
  // Takes in all that has come, after any thread that is doing so.
  void catch_up();
  // Sends these bytes as a frame, whatever they are. For tests of damaged ones.
  void send_raw(int rank, const std::string& frame);

  Transport& transport() const { return *transport_; }
  bool threaded() const { return transport_ && transport_->traits.threaded; }
  // Zeros that take room once they are touched, and last as long as the transport may use them.
  std::byte* allocate(std::size_t bytes);
  // Says that it may do so for ever.
  void abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }
  bool closed() const { return shut_; }

  // A collective's transfers count towards the tallies. False if that rank has had its last frame.
  bool count_send(int rank, std::size_t bytes);
  void count_receive(int rank) { ++peers_[rank].transfers_from; }
  // The transfers that this rank has sent, and their bytes.
  std::pair<std::uint64_t, std::uint64_t> traffic() const;

 private:
  using Numbers = std::vector<std::int64_t>;
  static constexpr int kPosted = 3;  // receives that wait for one source's frames
  static constexpr std::uint64_t kParted = std::uint64_t{1} << 63;

  struct Frame {
    Buffer memory;  // empty if the frame is lent
    const std::byte* data;
    std::size_t bytes;
    Request request;
  };

  struct Peer {
    bool parted() const { return transfers_to.load() & kParted; }

    std::atomic<bool> present{false};            // it may still send a frame
    std::atomic<std::uint64_t> transfers_to{0};  // with kParted, once it has had its last frame
    std::atomic<std::uint64_t> transfers_from{0};
    std::atomic<std::int64_t> survey{0}, calls{0};  // its last answer
    // Under `sending_`.
    std::list<Frame> unsent;
    std::size_t unsent_bytes = 0, lent_frames = 0;
    std::uint64_t frames_to = 0;
    bool owed = false;  // part of a message is unsent
    // Under `receiving_`.
    std::uint64_t frames_from = 0, tally_of_frames = 0, tally_of_transfers = 0;
    std::size_t headless_bytes = 0;  // that its next frames bring
  };

  struct Listener {
    int source;
    std::byte* memory;
    Request requests[kPosted];
    std::uint64_t posted = 0, taken = 0;
    bool ended = false;
  };

  // These need `sending_`.
  Frame new_frame(Head head);
  void send(int rank, Frame frame);
  void reap(int rank);
  void tell(int rank, Head::Kind kind, const Numbers& numbers, const std::string& text = "");
  void part(int rank, Head::Kind kind, const std::string& exit_error);

  // These need `receiving_`.
  bool advance();
  bool listen(Listener& listener);
  void take(int source, const std::byte* frame);
  void hear(int source, int kind, const Numbers& numbers, const std::string& text);
  void answer_goodbyes();
  void lose(int rank);
  void shut();

  std::int64_t ask();
  bool is_silent(int rank, std::int64_t survey) const;
  std::vector<int> behind(std::int64_t survey, std::uint64_t call) const;
  bool wait_until(FunctionRef<bool()> done, double seconds, Interrupt interrupt);
  void stir();
  void serve();
  void stop_serving();

  const std::shared_ptr<Transport> transport_;
  const Topology& topology_;
  Health* health_ = nullptr;
  Deliver deliver_;
  std::vector<int> remote_;
  std::vector<Peer> peers_;  // by rank
  std::list<SharedMemory> memory_;
  std::atomic<std::uint64_t> bytes_sent_{0};
  std::atomic<std::int64_t> surveys_{0};
  std::atomic<std::uint64_t> moves_{0};  // frames that came or went, but for those of surveys
  std::atomic<bool> broken_{false}, abandoned_{false}, shut_{false}, drained_{false};

  // Whoever holds `receiving_` may take the mailbox's lock, and its holder may take `sending_`.
  std::mutex receiving_;
  std::vector<Listener> listeners_;
  std::vector<int> unanswered_;  // ranks that have said goodbye

  std::mutex sending_;
  std::vector<int> busy_, lost_;         // ranks with unsent frames, and with failed ones
  std::atomic<bool> unfinished_{false};  // whether there are any of either
  std::vector<Buffer> spares_;           // for the longest frames
  bool reported_ = false;

  // The surveys of a long wait: see late().
  struct Watch {
    std::uint64_t call = 0;
    double since = 0, asked_at = 0;
    std::int64_t survey = 0;
    std::vector<int> late;
  };
  std::mutex watching_;
  Watch watch_;
  bool swamped_ = false;  // most ranks were late to answer the last survey

  std::atomic<bool> attended_{false}, stirred_{false}, dozing_{false};  // see serve()
  std::mutex napping_;
  std::condition_variable woken_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace pgcore
