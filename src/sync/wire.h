// What messages and waits ask of the link to other hosts, which lies in a layer above them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/error.h"

namespace pgcore {

// Any thread may call any method. A group on one host never calls it.
class Wire {
 public:
  // Copies and sends one record of a message, which may arrive as several. False if too much is on
  // its way to that rank.
  virtual bool post(int rank, const std::byte* head, std::size_t head_bytes, const std::byte* body,
                    std::size_t body_bytes) = 0;
  // The same with no copy: the body is read until post() to that rank succeeds again, and for ever
  // if the group breaks first. A message's last byte is posted, so none that was changed after a
  // failure ever completes.
  virtual bool lend(int rank, const std::byte* head, std::size_t head_bytes, const std::byte* body,
                    std::size_t body_bytes) = 0;
  // A longer body is better lent.
  virtual std::size_t longest_post() const = 0;
  // Takes in what has come, which may deliver a record on this thread. True if anything moved.
  virtual bool poll() = 0;
  // Finds out in the background whether a rank is still there.
  virtual void probe(int rank) = 0;
  // The ranks on other hosts that have not reached that call, or do not answer.
  virtual std::vector<int> survey(std::uint64_t call) = 0;
  // The same for a call that is waiting, which asks at each tick. It never waits, but surveys now
  // and then in the background. Empty until it knows.
  virtual std::vector<int> late(std::uint64_t call) = 0;
  // Tells the other hosts that the group is broken, unless this rank has. Never throws.
  virtual void report(const Error& error) = 0;

 protected:
  ~Wire() = default;
};

}  // namespace pgcore
