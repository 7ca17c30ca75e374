// A group's sends and receives.
#include "call/rules.h"
#include "cuda/dispatcher.h"
#include "group/group.h"

namespace pgcore {

namespace {

std::vector<int> possible_peers(const Topology& topology, int peer) {
  if (peer != kAnySource) return {peer};
  std::vector<int> others;
  for (int rank = 0; rank < topology.size; ++rank) {
    if (rank != topology.rank) others.push_back(rank);
  }
  return others;
}

// A short timeout on a receive is a way to poll. It must not break the group because the sender of
// a message that has matched lost its core for a moment.
constexpr double kShortestStall = 1;
}  // namespace

void Group::send(Message& message) {
  health_.check();
  check_rank("dst", message.peer, topology_.size);
  if (!message.buffer.present()) fail(ErrorKind::Type, "send needs a buffer, not None");
  message.idles = message.timeout == kForever;
  message.longest_stall = message.timeout = or_default(message.timeout);
  health_.journal().note(message, false);
  message.gpu_timeout = std::max(message.timeout, timeout());
  if (gpu_->begin(message, false)) return message.complete();
  mailbox_.send(message);
  if (!message.asynchronous) await_blocking(message);
}

void Group::receive(Message& message) {
  health_.check();
  if (message.peer != kAnySource) check_rank("src", message.peer, topology_.size);
  if (message.buffer.present()) check_writable(message.buffer);
  message.idles = message.timeout == kForever;
  message.timeout = or_default(message.timeout);
  health_.journal().note(message, true);
  message.longest_stall = std::max(message.timeout, std::min(timeout(), kShortestStall));
  message.gpu_timeout = std::max(message.timeout, timeout());  // the sender's GPU may be busy
  if (gpu_->begin(message, true)) return message.complete();
  mailbox_.receive(message);
  if (message.asynchronous) return;
  await_blocking(message);
  if (message.undelivered) gpu_->post().deliver(message, message.stream, message.interrupt);
}

// False at the deadline. It throws only an interrupt; a receive that has matched nothing is still
// pending then.
bool Group::await(Message& message, double timeout, Interrupt interrupt, bool idles) {
  const Waiter waiting = waiter(timeout, interrupt, idles);
  const auto done = [&] { return message.done() || message.with_courier; };
  const auto look = [&] { mailbox_.inspect(); };
  const auto words = [&] { return mailbox_.describe(message); };
  const auto ranks = [&] { return possible_peers(topology_, mailbox_.peer(message)); };
  try {
    if (waiting.spin([&] { return done() || (mailbox_.advance(false) && done()); })) return true;
    const double start = now();
    if (!waiting.block({done, look, words, false, ranks})) return false;
    if (message.peer != kAnySource && message.tag >= 0) {
      health_.journal().add_wait(message.peer, now() - start);
    }
    return true;
  } catch (const std::exception&) {
    const Error error = current_error();
    const bool interrupted = error.kind == ErrorKind::Interrupt;
    if (interrupted && !health_.broken() &&
        (message.asynchronous ? mailbox_.unmatched(message) : mailbox_.cancel(message))) {
      throw;
    }
    health_.fail_midway(error);
    mailbox_.fail_pending();
    if (interrupted) throw;
    return true;
  }
}

namespace {

Error nothing_matched(Health& health, int peer, const std::string& call, double seconds) {
  const std::vector<int> late = possible_peers(health.topology(), peer);
  const Error error = health.timeout_error(late, call, seconds);
  return Error(error.kind, cat(error.what(), "\nThe group is still usable."), late);
}

}  // namespace

// A message that is under way has no deadline here: the mailbox fails it if it stalls.
void Group::await_blocking(Message& message) {
  if (!message.done() && !await(message, message.timeout, message.interrupt, message.idles)) {
    if (mailbox_.cancel(message)) {
      if (message.tag <= kFirstPartTag) {  // the rest of an object cannot be taken later
        health_.raise(health_.timeout_error({int(message.peer)}, "the tensors of an object",
                                            message.timeout));
      }
      throw nothing_matched(health_, message.peer, mailbox_.describe(message), message.timeout);
    }
    await(message, kForever, message.interrupt);
  }
  message.throw_error();
}

void Group::wait(Message& message, double timeout, Interrupt interrupt) {
  if (!message.done() && health_.forked()) throw health_.failure();
  const double seconds = timeout < 0 ? message.timeout : timeout;
  const double start = timeout < 0 ? 0 : now();
  const bool idles = timeout < 0 ? message.idles : timeout == kForever;
  if (!message.done() && !await(message, seconds, interrupt, idles)) {
    if (timeout >= 0 || mailbox_.unmatched(message)) {
      throw nothing_matched(health_, mailbox_.peer(message), mailbox_.describe(message), seconds);
    }
    await(message, kForever, interrupt);
  }
  if (!message.done() &&
      !gpu_->courier().finish(message, timeout < 0 ? kForever : start + timeout - now(),
                              interrupt)) {
    throw nothing_matched(health_, message.peer, mailbox_.describe(message), seconds);
  }
  message.throw_error();
}

bool Group::withdraw(Message& message, bool expired) {
  if (health_.forked() || message.done()) return false;
  const std::string call = mailbox_.describe(message);
  return mailbox_.withdraw(
      message, expired ? nothing_matched(health_, mailbox_.peer(message), call, message.timeout)
                       : Error(ErrorKind::Other, call + " was withdrawn before it matched"));
}

void Group::await_sends(Interrupt interrupt) {
  const auto sent = [&] { return !mailbox_.sending(); };
  const auto look = [&] { mailbox_.inspect(); };
  const auto words = [] { return std::string("its sends to finish"); };
  try {
    if (!sent()) waiter(kForever, interrupt).block({sent, look, words});
  } catch (const std::exception&) {
    health_.fail_midway(current_error());
    mailbox_.fail_pending();
    throw;
  }
}

}  // namespace pgcore
