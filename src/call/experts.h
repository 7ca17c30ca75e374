// The arguments of route, dispatch and combine, which their caller has checked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../../kernels/experts_abi.h"
#include "base/error.h"
#include "call/call.h"

namespace pgcore {

using pgkernel::ExpertFault;
using pgkernel::ExpertPlan;
using pgkernel::ExpertSplit;
using pgkernel::RowTensor;

inline constexpr std::int64_t kUnbounded = -1;
inline constexpr std::int64_t kMostExperts = 1 << 24, kMostRows = INT32_MAX;

struct ExpertCall {
  std::string text;      // the call as errors show it, with all that the ranks must agree on
  ExpertPlan plan = {};  // a route fills it; on the host, it puts the places in Call::result
  std::int64_t max_tokens = kUnbounded;  // that the places have room for

  // For a route.
  const long long* ids = nullptr;
  long long *counts = nullptr, *offsets = nullptr;
  std::int64_t experts = 0, capacity = kUnbounded, align = 1;

  // For a dispatch, and with one tensor for a combine.
  std::vector<RowTensor> tensors;
  DType dtype = DType::Float32;   // of a combine's rows
  const void* weights = nullptr;  // of partial_dtype(dtype); null means ones
};

// Makes `call` that call, once its buffers are described.
void use_experts(Call& call, ExpertCall& asked);
std::uint64_t digest(const ExpertCall& call);

// The same words wherever the fault was found.
Error expert_error(const ExpertFault& fault);

}  // namespace pgcore
