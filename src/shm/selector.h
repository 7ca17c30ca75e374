// How the ranks of a host agree on the threads of a large call, and on the way that its data takes.
#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "shm/shared_buffers.h"
#include "shm/tracks.h"
#include "shm/trial.h"

namespace pgcore {

// Through a slot that all peers read, through a cell for each, through a feed, or from where it
// lies.
enum class Passage : std::uint8_t { Slots, Cells, Feed, Direct };

struct Job {
  // When a rank may read its peers' buffers: in Group.empty, or through the kernel too.
  enum class Direct : std::uint8_t { Never, Mapped, MappedAlways, Anywhere };

  // These are the same on all ranks.
  Collective kind;
  std::size_t bytes;   // about what the busiest rank reads
  std::size_t length;  // what the tracks divide
  std::initializer_list<Passage> staged;
  Direct direct;

  const std::byte* in;
  std::size_t in_bytes;
  const std::byte* out = nullptr;  // if peers may read it too; as long as `in`
  const Trade* trades = nullptr;   // if each peer reads another part of `in`
  bool overwrites_input = false;
};

struct Scheme {
  int tracks = 1;
  Passage passage = Passage::Cells;
  // For Passage::Direct: where each rank's input for this one lies, and its output if all are
  // mapped.
  const PeerBuffer *inputs = nullptr, *outputs = nullptr;
};

class Selector {
 public:
  // Smaller calls need no scheme: they are staged, by one thread.
  static constexpr std::size_t kLeastBytes = 32 << 10;

  Selector(Rounds& rounds, Track& track, const SharedBuffers& shared)
      : rounds_(rounds),
        track_(track),
        shared_(shared),
        inputs_(rounds.size()),
        outputs_(inputs_) {}

  // Collective. Makes a scheme, and has `execute` carry it out.
  void run(ActiveCall& active, const Job& job, FunctionRef<void(const Scheme&)> execute);
  // After a read that the kernel refused. All ranks call it.
  void give_up_on_kernel() { kernel_reads_ = false; }

 private:
  enum class Reach : std::uint8_t { None, Mapped, Kernel };

  template <class T>
  void post(ActiveCall& active, const T& value);
  template <class T>
  T posted(int rank) const {
    return load_bytes<T>(rounds_.incoming(rank));
  }

  // What the opening round has shown to be possible.
  struct Opening {
    Scheme scheme;  // with all the tracks that the ranks have threads for
    Reach reach = Reach::None;
    bool all_have_threads = false;  // if not for this call, then for later ones
  };
  // Of one kind and size of call.
  struct Record {
    std::map<std::tuple<bool, Reach, int>, Trial> trials;  // by threads, reach and count of schemes
    Trial* last = nullptr;
    Scheme standing;
    int standing_calls = 0;  // that may follow the standing scheme, with no opening round
  };

  Opening open(ActiveCall& active, const Job& job);
  bool kernel_reads(ActiveCall& active);
  // The schemes that are worth a trial, the likeliest first. Returns their number.
  static int list_schemes(const Job& job, const Opening& opening, Scheme* schemes);
  void conclude(ActiveCall& active, Trial& trial);

  Rounds& rounds_;
  Track& track_;
  const SharedBuffers& shared_;
  std::vector<PeerBuffer> inputs_, outputs_;
  std::vector<pid_t> processes_;

  // These are the same on all ranks, so they change only after a round that all agreed on.
  std::map<std::pair<Collective, int>, Record> records_;  // by kind and the size's highest bit
  std::optional<bool> kernel_reads_;
};

}  // namespace pgcore
