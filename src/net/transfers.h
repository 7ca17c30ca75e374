// Sends and receives of a collective that are waited for together.
#pragma once

#include "net/link.h"
#include "sync/active_call.h"

namespace pgcore {

class Transfers {
 public:
  Transfers(Link& link, Channel channel) : link_(link), channel_(channel) {}

  // Both ends leave out a transfer of no bytes, and split one that is a little longer than the
  // transport's eager limit. This is the length of its first part.
  std::size_t first_part(std::size_t bytes) const;
  // Whether a send of that length may leave without waiting for its receiver's consent.
  bool goes_unasked(std::size_t bytes) const;
  void send(int rank, const std::byte* data, std::size_t bytes);
  void receive(int rank, std::byte* data, std::size_t bytes);
  // Receives one part, of at most that length.
  void receive_whole(int rank, std::byte* data, std::size_t bytes);

  // Whether none is pending. Only wait() tells how they ended.
  bool ended();
  // Breaks the group and throws if one fails, or at the deadline, which starts anew for each.
  void wait(const ActiveCall& active);
  // Fails those that are pending. The link is abandoned if the transport may still use their
  // memory.
  void give_up();

 private:
  void refuse(int rank, const char* why);
  void wait(const ActiveCall& active, Request& request);

  Link& link_;
  const Channel channel_;
  std::vector<Request> requests_;
};

}  // namespace pgcore
