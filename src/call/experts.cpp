#include "call/experts.h"

#include "call/signature.h"

namespace pgcore {

// Kernels compare their routes themselves.
void use_experts(Call& call, ExpertCall& asked) {
  call.experts = &asked;
  if (call.what == Collective::Route || call.on_device()) return;
  if (const unsigned serial = asked.plan.head[pgkernel::kSerial]) {
    asked.text += cat(" along the route of call ", serial);
  }
}

std::uint64_t digest(const ExpertCall& call) {
  std::uint64_t state = 0;
  for (char letter : call.text) state = mix(state, letter);
  return state;
}

Error expert_error(const ExpertFault& fault) {
  const int rank = fault.rank;
  const auto blame = [&](const auto&... words) {
    return Error(ErrorKind::Other, cat("rank ", rank, words...), {rank});
  };
  switch (fault.kind) {
    case ExpertFault::kBadId:
      return blame(" routed a token to expert ", fault.value, ": use 0 to ", fault.limit - 1,
                   ", or -1 for none");
    case ExpertFault::kTooManyTokens:
      return blame(" routed ", fault.value, " tokens, but max_tokens is ", fault.limit,
                   ": raise it, or split the batch");
    case ExpertFault::kTooManyRows:
      return blame("'s experts need ", fault.value, " rows, but the capacity is ", fault.limit,
                   ": raise it, or split the batch");
    default:
      return Error(ErrorKind::Mismatch,
                   cat("ranks ", rank, " and ", fault.value, " moved rows along different routes: ",
                       "all ranks must use their routes in the same order"),
                   both_ends(rank, fault.value));
  }
}

}  // namespace pgcore
