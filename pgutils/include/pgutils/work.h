// A call that has started.
#pragma once

#include <pgutils/buffer.h>

#include <chrono>
#include <cstdio>

namespace pgutils {

namespace ep {
class Experts;
class Route;
}  // namespace ep

using Seconds = std::chrono::duration<double>;

// It completes whether or not anyone waits. Its buffers are in use until then, so its destructor
// waits.
class Work {
 public:
  explicit Work(const abi::Api* api) : api_(api) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() {
    if (handle_) api_->release_work(handle_);
  }

  // Returns true, or throws the call's error. On device memory, a collective is then only ordered
  // on its stream.
  bool wait() {
    detail::check(api_, api_->wait(handle_, -1));
    return true;
  }
  // If `timeout` passes first it throws a TimeoutError, and can be called again.
  bool wait(Seconds timeout) {
    if (!(timeout.count() >= 0)) throw ValueError("a wait's timeout must be zero or more");
    detail::check(api_, api_->wait(handle_, timeout.count()));
    return true;
  }
  // Whether the call has ended, in success or failure. It never waits.
  bool isCompleted() const { return api_->is_completed(handle_); }
  // Withdraws a receive that has matched nothing, and says whether it did.
  bool cancel() { return api_->cancel(handle_); }

  // These wait first. The elements of a result for which the call had no output:
  template <class T>
  std::vector<T> values() {
    const abi::Result& done = result();
    if (!done.data) {
      throw ValueError("this work holds no values: only a call with no output keeps its result");
    }
    if (done.dtype != dtype_of<T>()) {
      throw TypeError(
          "the result has another dtype than values<T>() asks for: see buffer().dtype()");
    }
    const T* const first = static_cast<const T*>(done.data);
    return std::vector<T>(first, first + done.count);
  }
  // The same elements with no copy, in host memory that lasts as long as the work.
  ConstBuffer buffer() {
    const abi::Result& done = result();
    return {done.data, done.count, done.dtype};
  }
  // Each rank's length in the result of an allgatherv or an alltoallv.
  std::vector<std::int64_t> sizes() {
    const abi::Result& done = result();
    return {done.sizes, done.sizes + done.size_count};
  }
  // The sender and the tag that a receive matched.
  int sourceRank() { return int(result().source); }
  std::int64_t tag() { return result().tag; }

 private:
  friend class Group;
  friend class WorkPtr;
  friend class ep::Experts;
  friend class ep::Route;

  const abi::Result& result() {
    wait();
    return *api_->result(handle_);
  }

  const abi::Api* api_;
  abi::Work* handle_ = nullptr;
  std::shared_ptr<const void> input_owner_, output_owner_;
};

// A shared pointer to a work. With <pgutils/torch.h> it converts to an intrusive_ptr<c10d::Work>.
class WorkPtr : public std::shared_ptr<Work> {
 public:
  WorkPtr() = default;
  WorkPtr(std::nullptr_t) {}
  WorkPtr(std::shared_ptr<Work> work) : std::shared_ptr<Work>(std::move(work)) {}

  // Calls `callback` once, when the work has ended: here if it has, and otherwise on one thread of
  // pgutils', without the GIL. It keeps the work until then, so dropping this pointer does not
  // wait.
  void addCallback(std::function<void(Work&)> callback) const {
    if (!*this || !callback) throw ValueError("addCallback needs a work and a function");
    struct Due {
      std::shared_ptr<Work> work;
      std::function<void(Work&)> callback;
    };
    const auto run = [](void* argument) {
      const std::unique_ptr<Due> due(static_cast<Due*>(argument));
      try {
        due->callback(*due->work);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "pgutils: the callback of a work threw: %s\n", error.what());
      }
    };
    Due* const due = new Due{*this, std::move(callback)};
    const abi::Error* const error = get()->api_->add_callback(get()->handle_, run, due);
    if (error) delete due;
    detail::check(get()->api_, error);
  }

  template <class T, class = decltype(&detail::Adapter<T>::from_work)>
  operator T() const {
    return detail::Adapter<T>::from_work(*this);
  }
};

}  // namespace pgutils
