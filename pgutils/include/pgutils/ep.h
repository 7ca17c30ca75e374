// Mixtures of experts, on host memory: pgutils.ep for C++ callers.
#pragma once

#include <pgutils/group.h>

namespace pgutils::ep {

struct ExpertsOptions {
  std::int64_t max_tokens = 0;  // the most that any rank routes at once; 0 for no limit
  std::int64_t capacity = 0;    // with max_tokens, the rows of a dispatch; 0 for enough
  std::int64_t align = 1;       // each expert's rows start at a multiple of it
};

// Where the rows of one batch of tokens go, for any number of calls. They are ordered by expert,
// then source rank, then token, then slot.
//
// An input has its tokens or rows as its first dim: see ConstBuffer::shaped. An output may be flat.
class Route {
 public:
  // Local expert `e` has counts()[e] rows from offsets()[e]. The offsets have one more entry.
  const std::vector<std::int64_t>& counts() const { return counts_; }
  const std::vector<std::int64_t>& offsets() const { return offsets_; }
  // The length of what dispatch gives and combine takes: the capacity, or else the last offset.
  std::int64_t rows() const { return rows_; }

  // From [tokens, ...] to [rows, ...].
  WorkPtr dispatch(Input x, Output rows = {}, Options options = {}) const {
    return dispatch_all({std::move(x)}, {std::move(rows)}, options);
  }
  // Several, of any dtypes, in one call. Each needs an output.
  WorkPtr dispatch_all(std::vector<Input> inputs, std::vector<Output> outputs,
                       Options options = {}) const {
    return start(group_->api_->dispatch, std::move(inputs), std::move(outputs), options);
  }
  // From [rows, ...] to [tokens, ...]: the sum of each token's rows, times `weights`, which is
  // [tokens, k] of float (double for rows of double), or `{}` for ones.
  WorkPtr combine(Input y, Input weights = {}, Output output = {}, Options options = {}) const {
    return start(group_->api_->combine, {std::move(y), std::move(weights)}, {std::move(output)},
                 options);
  }

 private:
  friend class Experts;

  Route(std::shared_ptr<Group> group, std::shared_ptr<Work> plan)
      : group_(std::move(group)),
        plan_(std::move(plan)),
        counts_(plan_->sizes()),
        offsets_(plan_->values<std::int64_t>()),
        rows_(plan_->result().rows) {}

  WorkPtr start(decltype(abi::Api::dispatch) function, std::vector<Input> inputs,
                std::vector<Output> outputs, Options options) const {
    const auto in = std::make_shared<const detail::Buffers<Input>>(std::move(inputs));
    const auto out = std::make_shared<const detail::Buffers<Output>>(std::move(outputs));
    const abi::Call plain = Group::call({}, options.timeout);
    auto work = std::make_shared<Work>(group_->api_);
    work->input_owner_ = in;
    work->output_owner_ = out;
    detail::check(group_->api_, function(group_->handle(), &plain, plan_->handle_, in->data(),
                                         in->size(), out->data(), out->size(), &work->handle_));
    return work;
  }

  std::shared_ptr<Group> group_;
  std::shared_ptr<Work> plan_;
  std::vector<std::int64_t> counts_, offsets_;
  std::int64_t rows_;
};

// `num_experts` experts, spread over the ranks of a group. Making it is not collective.
class Experts {
 public:
  Experts(AnyGroup group, std::int64_t num_experts, ExpertsOptions options = {})
      : group_(std::move(group.group)),
        plain_{sizeof plain_, num_experts, options.max_tokens, options.capacity, options.align} {
    if (!group_) throw ValueError("Experts got a null group: call pgutils.init() first");
    detail::check(group_->api_,
                  group_->api_->local_experts(group_->handle(), &plain_, &begin_, &end_));
  }

  // This rank's experts are those from localBegin() up to localEnd().
  std::int64_t localBegin() const { return begin_; }
  std::int64_t localEnd() const { return end_; }

  // Collective, and waits. `ids` is [tokens, k] of int32 or int64; -1 is no expert.
  Route route(Input ids, Options options = {}) const {
    const abi::Buffer in = ids.buffer.memory.describe();
    abi::Call plain = Group::call({}, options.timeout);
    plain.in = ids.given ? &in : nullptr;
    auto plan = std::make_shared<Work>(group_->api_);
    detail::check(group_->api_,
                  group_->api_->route(group_->handle(), &plain, &plain_, &plan->handle_));
    return {group_, std::move(plan)};
  }

 private:
  std::shared_ptr<Group> group_;
  abi::Experts plain_;
  std::int64_t begin_ = 0, end_ = 0;
};

}  // namespace pgutils::ep
