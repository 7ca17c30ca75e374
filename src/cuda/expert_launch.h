// The arguments and the grid of a kernel of pgutils.ep. The grid follows from the call's text.
#pragma once

#include "call/experts.h"
#include "cuda/launcher.h"

namespace pgcore::cuda {

class ExpertLaunch {
 public:
  // Makes `call` a launch of `function`.
  void prepare(Call& call, Function function, u32 max_blocks, u32 ranks);

 private:
  void prepare_route(const ExpertCall& call, u32 ranks);
  void prepare_rows(const ExpertCall& call, u32 max_blocks, u32 threads, u32 width);

  CustomLaunch launch_;
  RouteArgs route_;
  RowArgs rows_;
};

}  // namespace pgcore::cuda
