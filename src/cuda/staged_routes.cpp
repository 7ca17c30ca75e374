// Device routes for a build whose CUDA engine is not linked in.
#include "core/device.h"

namespace pgcore {

namespace {

class NoRoutes final : public DeviceRoutes {
  void run(Call&) override { fail(ErrorKind::Config, "this build has no CUDA routes"); }
  void check() override {}
  void synchronize(Interrupt) override {}
  void close() override {}
  std::string explain(const Call&) override { return "none: this build has no CUDA routes"; }
};

}  // namespace

std::unique_ptr<DeviceRoutes> make_device_routes(DeviceHost&) {
  return std::make_unique<NoRoutes>();
}

void cuda::download(std::byte*, const View&, void*) {
  fail(ErrorKind::Config, "this build has no CUDA routes");
}
void cuda::upload(const View&, const std::byte*, void*) {
  fail(ErrorKind::Config, "this build has no CUDA routes");
}

}  // namespace pgcore
