// PgHelper: the calling convention of TensorRT-LLM's process-group helper.
#pragma once

#include <pgutils/group.h>

namespace pgutils {

// Calls on flat buffers, with outputs from the caller. With <pgutils/torch.h> it takes c10d's
// groups and options too.
class PgHelper {
 public:
  explicit PgHelper(AnyGroup group) : pg(std::move(group.group)) {
    if (!pg) {
      throw ConfigError(
          "PgHelper got a null group: call pgutils.init() or init_pg() before get_world_pg()");
    }
  }

  WorkPtr allgather(Input input, Output output, Options options = {}) const {
    return gather(Group::call(abi::Collective::AllGather, options.timeout), input, output);
  }
  // Fills `output` with `sizes[r]` elements from each rank r, and returns true.
  bool allgatherv(Input input, Output output, Sizes sizes, Options options = {}) const {
    sizes.given = true;
    const abi::Call call = Group::call(abi::Collective::AllGatherV, options.timeout);
    return gather(Group::with(call, sizes), input, output)->wait();
  }
  WorkPtr allreduce(Output data, AllreduceOptions options = {}) const {
    return pg->start_in_place(Group::allreduce_call(options), data);
  }
  WorkPtr send(Input input, int dst, std::int64_t tag) const {
    return pg->send(std::move(input), dst, tag);
  }
  WorkPtr recv(Output output, int src, std::int64_t tag) const {
    return pg->recv(std::move(output), src, tag);
  }

  // These take any other options struct with a `timeout`, such as c10d's.
  template <class Other, class = decltype(Other::timeout)>
  WorkPtr allgather(Input input, Output output, const Other& options) const {
    return allgather(std::move(input), std::move(output), Options{options.timeout});
  }
  template <class Other, class = decltype(Other::timeout)>
  bool allgatherv(Input input, Output output, Sizes sizes, const Other& options) const {
    return allgatherv(std::move(input), std::move(output), std::move(sizes),
                      Options{options.timeout});
  }
  template <class Other, class = decltype(Other::reduceOp)>
  WorkPtr allreduce(Output data, const Other& options) const {
    return allreduce(std::move(data), AllreduceOptions{options.reduceOp, options.timeout});
  }

  std::shared_ptr<Group> pg;

 private:
  WorkPtr gather(abi::Call call, Input& input, Output& output) const {
    call.flat = true;
    return pg->start(call, input, output);
  }
};

}  // namespace pgutils
