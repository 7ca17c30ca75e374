// A process group, as C++ sees it.
#pragma once

#include <pgutils/import.h>
#include <pgutils/work.h>

#include <optional>

namespace pgutils {

inline constexpr int kAnySource = -1;
inline constexpr std::int64_t kAnyTag = -1;
// As the timeout of a call, anything that is not positive means the group's.
inline constexpr Seconds kGroupTimeout{-1};

// A ReduceOp; with <pgutils/torch.h>, c10d's too.
struct Op {
  constexpr Op(ReduceOp op = ReduceOp::SUM) : value(op) {}
  template <class T, class = decltype(&detail::Adapter<T>::to_op)>
  Op(const T& op) : value(detail::Adapter<T>::to_op(op)) {}
  constexpr operator ReduceOp() const { return value; }

  ReduceOp value;
};

struct Options {
  Seconds timeout = kGroupTimeout;
};
struct AllgatherOptions {
  Seconds timeout = kGroupTimeout;
  std::int64_t dim = 0;
};
using GatherOptions = AllgatherOptions;
using ScatterOptions = AllgatherOptions;
struct AllreduceOptions {
  Op reduceOp = ReduceOp::SUM;
  Seconds timeout = kGroupTimeout;
  Algorithm algorithm = Algorithm::Auto;
};
struct ReduceOptions {
  Op reduceOp = ReduceOp::SUM;
  Seconds timeout = kGroupTimeout;
};
struct ReduceScatterOptions {
  Op reduceOp = ReduceOp::SUM;
  Seconds timeout = kGroupTimeout;
  std::int64_t dim = 0;
};

// The same group as a Python `pgutils.Group`, with the same rules. Its methods work with or without
// the GIL. Those marked as set-up take it if the caller lacks it.
//
// A call with no output keeps its result in its work. A collective with a bad argument meets its
// peers, so that they throw too, and then throws.
class Group {
 public:
  // Takes over `handle`.
  Group(const abi::Api* api, abi::Group* handle)
      : api_(api), handle_(handle), info_(api->info(handle)) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // The group stays open until close() or pgutils.shutdown().
  ~Group() { api_->release_group(handle_); }

  // Set-up. Takes a pgutils.Group, a c10d group or an mpi4py communicator; the first wrap of the
  // last two is collective.
  PGUTILS_LOCAL static std::shared_ptr<Group> from_python(PyObject* group) {
    const abi::Api* const api = detail::api();
    abi::Group* handle = nullptr;
    detail::check(api, api->from_python(group, &handle));
    return std::make_shared<Group>(api, handle);
  }
  // Set-up. A new reference to the pgutils.Group, which must be open.
  PyObject* to_python() const {
    PyObject* group = nullptr;
    detail::check(api_, api_->to_python(handle_, &group));
    return group;
  }

  int getRank() const { return info_->rank; }
  int getSize() const { return info_->rank_count; }
  // Among the members on this host.
  int getLocalRank() const { return info_->local_rank; }
  int getLocalSize() const { return info_->local_count; }
  // The members' ranks in the job.
  std::vector<int> getRanks() const { return {info_->job_ranks, info_->job_ranks + getSize()}; }
  // "c10d", "mpi" or "single".
  std::string getBackendName() const { return info_->backend; }
  Seconds getTimeout() const { return Seconds(api_->timeout(handle_)); }
  void setTimeout(Seconds timeout) {
    detail::check(api_, api_->set_timeout(handle_, timeout.count()));
  }
  bool isClosed() const { return api_->is_closed(handle_); }
  bool operator==(const Group& other) const { return info_->identity == other.info_->identity; }
  bool operator!=(const Group& other) const { return !(*this == other); }

  WorkPtr barrier(Options options = {}) {
    Input input;
    Output output;
    return start(call(What::Barrier, options.timeout), input, output);
  }

  WorkPtr allreduce(Output data, AllreduceOptions options = {}) {
    return start_in_place(allreduce_call(options), data);
  }
  WorkPtr allreduce_into(Input input, Output output, AllreduceOptions options = {}) {
    return start(allreduce_call(options), input, output);
  }
  // Reduces each buffer in place, as one call. Their shapes and dtypes may differ.
  WorkPtr allreduce_coalesced(std::vector<Output> buffers, ReduceOptions options = {}) {
    const auto kept = std::make_shared<const detail::Buffers<Output>>(std::move(buffers));
    const abi::Call whole = call(What::AllReduce, options.timeout, 0, 0, options.reduceOp);
    auto work = std::make_shared<Work>(api_);
    work->output_owner_ = kept;
    detail::check(api_, api_->allreduce_coalesced(handle_, &whole, kept->data(), kept->size(),
                                                  &work->handle_));
    return work;
  }
  // Only the root's `data` or `output` is written.
  WorkPtr reduce(Output data, int root = 0, ReduceOptions options = {}) {
    return start_in_place(call(What::Reduce, options.timeout, root, 0, options.reduceOp), data);
  }
  WorkPtr reduce_into(Input input, Output output, int root = 0, ReduceOptions options = {}) {
    return start(call(What::Reduce, options.timeout, root, 0, options.reduceOp), input, output);
  }
  WorkPtr reduce_scatter(Input input, Output output = {}, ReduceScatterOptions options = {}) {
    return reduce_scatterv(std::move(input), std::move(output), {}, options);
  }
  // Rank r gets the next `sizes[r]` rows.
  WorkPtr reduce_scatterv(Input input, Output output, const Sizes& sizes,
                          ReduceScatterOptions options = {}) {
    const auto plain = call(What::ReduceScatter, options.timeout, 0, options.dim, options.reduceOp);
    return start(with(plain, sizes), input, output);
  }

  WorkPtr allgather(Input input, Output output = {}, AllgatherOptions options = {}) {
    return start(call(What::AllGather, options.timeout, 0, options.dim), input, output);
  }
  // Without `sizes` the ranks find them out, and the work has them.
  WorkPtr allgatherv(Input input, Output output = {}, const Sizes& sizes = {},
                     AllgatherOptions options = {}) {
    const auto plain = call(What::AllGatherV, options.timeout, 0, options.dim);
    return start(with(plain, sizes), input, output);
  }
  WorkPtr alltoall(Input input, Output output = {}, Options options = {}) {
    return start(call(What::AllToAll, options.timeout), input, output);
  }
  WorkPtr alltoallv(Input input, Output output, const Sizes& send_sizes,
                    const Sizes& recv_sizes = {}, Options options = {}) {
    abi::Call whole = with(call(What::AllToAllV, options.timeout), recv_sizes);
    whole.send_sizes = send_sizes.of.data();
    whole.send_size_count = send_sizes.of.size();
    return start(whole, input, output);
  }
  WorkPtr broadcast(Output data, int root = 0, Options options = {}) {
    return start_in_place(call(What::Broadcast, options.timeout, root), data);
  }
  WorkPtr gather(Input input, Output output = {}, int root = 0, GatherOptions options = {}) {
    return start(call(What::Gather, options.timeout, root, options.dim), input, output);
  }
  // The other ranks than the root pass `{}` as their input.
  WorkPtr scatter(Input input, Output output = {}, int root = 0, ScatterOptions options = {}) {
    return start(call(What::Scatter, options.timeout, root, options.dim), input, output);
  }

  WorkPtr send(Input input, int dst, std::int64_t tag = 0, Options options = {}) {
    return post(api_->send_within, input.buffer, input.given, dst, tag, options);
  }
  WorkPtr recv(Output output = {}, int src = kAnySource, std::int64_t tag = 0,
               Options options = {}) {
    return post(api_->recv_within, output.buffer, output.given, src, tag, options);
  }

  // Set-up, and collective. The ranks of this color, by key and then rank; null for no color.
  std::shared_ptr<Group> split(std::optional<std::int64_t> color, std::int64_t key = 0) {
    abi::Group* handle = nullptr;
    detail::check(api_, api_->split(handle_, color ? &*color : nullptr, key, &handle));
    return handle ? std::make_shared<Group>(api_, handle) : nullptr;
  }
  // Waits for queued calls, sends and GPU work, and throws an error that no wait has.
  void synchronize() { detail::check(api_, api_->synchronize(handle_)); }
  // Breaks the group on all ranks.
  void abort(const std::string& reason) {
    detail::check(api_, api_->abort(handle_, reason.c_str()));
  }
  // Set-up. Frees the group. Collectives and receives from C++ that are still pending fail.
  void close() { detail::check(api_, api_->close(handle_)); }

  abi::Group* handle() const { return handle_; }

 private:
  friend class PgHelper;
  friend class ep::Experts;
  friend class ep::Route;
  using What = abi::Collective;

  static abi::Call call(What what, Seconds timeout, int root = 0, std::int64_t dim = 0,
                        ReduceOp op = ReduceOp::SUM) {
    abi::Call plain{};
    plain.size = sizeof plain;
    plain.what = what;
    plain.op = op;
    plain.root = root;
    plain.dim = dim;
    plain.timeout = timeout.count();
    return plain;
  }

  static abi::Call allreduce_call(const AllreduceOptions& options) {
    abi::Call plain = call(What::AllReduce, options.timeout, 0, 0, options.reduceOp);
    plain.algorithm = options.algorithm;
    return plain;
  }

  static abi::Call with(abi::Call plain, const Sizes& sizes) {
    static constexpr std::int64_t kNone = 0;  // an empty list is still a list
    if (sizes.given) plain.sizes = sizes.of.empty() ? &kNone : sizes.of.data();
    plain.size_count = sizes.of.size();
    return plain;
  }

  WorkPtr start(abi::Call plain, Input& input, Output& output) {
    const abi::Buffer in = input.buffer.memory.describe(), out = output.buffer.memory.describe();
    plain.in = input.given ? &in : nullptr;
    plain.out = output.given ? &out : nullptr;
    auto work = std::make_shared<Work>(api_);
    work->input_owner_ = std::move(input.buffer.memory.owner);
    work->output_owner_ = std::move(output.buffer.memory.owner);
    detail::check(api_, api_->collective(handle_, &plain, &work->handle_));
    return work;
  }

  WorkPtr start_in_place(abi::Call plain, Output& data) {
    const abi::Buffer both = data.buffer.memory.describe();
    plain.in = plain.out = data.given ? &both : nullptr;
    auto work = std::make_shared<Work>(api_);
    work->output_owner_ = std::move(data.buffer.memory.owner);
    detail::check(api_, api_->collective(handle_, &plain, &work->handle_));
    return work;
  }

  WorkPtr post(decltype(abi::Api::send_within) function, ConstBuffer& buffer, bool given, int peer,
               std::int64_t tag, Options options) {
    const abi::Buffer plain = buffer.memory.describe();
    auto work = std::make_shared<Work>(api_);
    work->input_owner_ = std::move(buffer.memory.owner);
    detail::check(api_, function(handle_, given ? &plain : nullptr, peer, tag,
                                 options.timeout.count(), &work->handle_));
    return work;
  }

  const abi::Api* api_;
  abi::Group* handle_;
  const abi::GroupInfo* info_;
};

// A parameter that takes a group, or whatever Group::from_python does; with <pgutils/torch.h>, a
// c10d::ProcessGroup too.
struct AnyGroup {
  AnyGroup(std::nullptr_t = nullptr) {}
  AnyGroup(std::shared_ptr<Group> ours) : group(std::move(ours)) {}
  PGUTILS_LOCAL AnyGroup(PyObject* object)
      : group(object && object != Py_None ? Group::from_python(object) : nullptr) {}
  template <class T, class = decltype(&detail::Adapter<T>::to_group)>
  PGUTILS_LOCAL AnyGroup(const T& other) : group(detail::Adapter<T>::to_group(other)) {}

  std::shared_ptr<Group> group;
};

}  // namespace pgutils
