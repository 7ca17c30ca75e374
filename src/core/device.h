// The seam between a group and its routes for CUDA memory.
#pragma once

#include <memory>
#include <string>

#include "core/call.h"
#include "core/util.h"
#include "shm/health.h"

namespace pgcore {

// What the group does for its device routes. Those that take a call need the group's turn, which
// DeviceRoutes::run has, and each gives the call a number: all ranks must use them alike.
class DeviceHost {
 public:
  virtual Health& health() = 0;
  // Seconds that the call may wait; possibly infinite.
  virtual double timeout(const Call& call) const = 0;

  // Publishes a call that kernels will check, without waiting. Returns its number.
  virtual std::uint64_t announce(const Call& call) = 0;
  // Meets all ranks. Throws a Mismatch error, with the group usable, if they disagree.
  virtual void agree(const Call& call) = 0;
  // Meets only this host's ranks. With several hosts a disagreement breaks the group, and the other
  // hosts find one in the next call that they meet in.
  virtual void agree_locally(const Call& call) = 0;
  // Runs the call on copies in host memory, agreement included, but not `call.fusion`.
  virtual void run_on_host(Call& call) = 0;
  // Lets `action` make collective calls of its own on the group, from this thread.
  virtual void lend(FunctionRef<void()> action) = 0;

 protected:
  ~DeviceHost() = default;
};

class DeviceRoutes {
 public:
  virtual ~DeviceRoutes() = default;

  // Runs a checked call on device memory whose result, if it has one, has a known shape and an
  // `out`. An error leaves the group usable unless health().fail() was called.
  virtual void run(Call& call) = 0;
  // Throws the error of earlier device work. Called at the start of every collective.
  virtual void check() = 0;
  // Waits for the device work of this group, then checks.
  virtual void synchronize(Interrupt interrupt, void* current_stream) = 0;
  // With `finish` it waits for the device work, and otherwise ends it. Throws only an interrupt.
  virtual void close(bool finish, Interrupt interrupt) = 0;
  virtual std::string explain(const Call& call) = 0;
};

// Cheap: nothing is loaded before a call brings device memory.
std::unique_ptr<DeviceRoutes> make_device_routes(DeviceHost& host);

namespace cuda {
// Copies in the order of `stream`. Both return once the host memory may be used again.
void download(std::byte* host, const View& from, void* stream);
void upload(const View& to, const std::byte* host, void* stream);
// Throws if `stream` is being captured into a graph, which cannot hold those copies.
void check_not_capturing(const char* what, const View& view, void* stream);
}  // namespace cuda

}  // namespace pgcore
