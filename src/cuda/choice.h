// Which way a call on device memory goes. A pure function of what all ranks agree on.
#pragma once

#include <string>

#include "core/call.h"

namespace pgcore::cuda {

enum class Way { Refused, Host, Nccl, Copy, Local, OneShot, TwoShot, Stream, Pull, Mnnvl, Parts };

// Whether kernels meet their peers on that way.
constexpr bool meets_on_device(Way way) { return way >= Way::OneShot; }

// What set-up settled, the same on all ranks.
struct Means {
  // Why they cannot be used; empty if they can.
  std::string no_kernels, no_nccl;
  bool local_kernels = false;  // those that need no peer memory
  bool reproducible = false;
  // Bytes: the largest all-reduces that take one shot, and the smallest call that prefers NCCL.
  std::size_t oneshot_max = 0, fused_oneshot_max = 0, nccl_min = 0;
};

struct Choice {
  Way way;
  const char* why;
  const std::string* detail = nullptr;  // points into the Means

  std::string reason() const { return detail ? std::string(why) + ": " + *detail : why; }
};

// False if the call goes the same way whatever set-up finds.
bool needs_set_up(const Call& call);
Choice choose(const Call& call, int size, const Means& means);
std::string explain(const Choice& choice);

}  // namespace pgcore::cuda
