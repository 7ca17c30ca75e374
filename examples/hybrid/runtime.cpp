// A toy inference runtime. Python hands each rank some requests, and a C++ thread schedules them
// together with the other ranks' threads. That thread never takes the GIL.
#include <pgutils/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <future>
#include <map>

namespace {

using Requests = std::vector<std::int64_t>;
using Answers = std::map<std::int64_t, std::int64_t>;

constexpr std::int64_t kAnswerTag = 1;

// Stands in for the model: the length of a Collatz sequence.
std::int64_t answer(std::int64_t request) {
  std::int64_t steps = 0;
  for (; request > 1; ++steps) request = request % 2 ? 3 * request + 1 : request / 2;
  return steps;
}

// Returns every rank's answers on rank 0, and none elsewhere.
Answers schedule(const std::shared_ptr<pgutils::Group>& group, Requests waiting,
                 std::size_t batch) {
  const pgutils::PgHelper helper{group};
  const std::size_t rank = group->getRank(), size = group->getSize();
  Answers answers;
  for (;;) {
    // A scalar all-reduce tells all ranks when to stop.
    std::size_t most_waiting = waiting.size();
    PGCHECK_THROW(helper.allreduce(most_waiting, {pgutils::ReduceOp::MAX}));
    if (most_waiting == 0) return answers;

    // Each rank admits what it has, up to a batch, and learns what the others admitted.
    const std::size_t kept = waiting.size() - std::min(batch, waiting.size());
    const Requests admitted(waiting.begin() + kept, waiting.end());
    waiting.resize(kept);
    const Requests step = group->allgatherv(admitted)->values<std::int64_t>();

    // All ranks hold the same list, so they share it out with no further word.
    std::vector<std::int64_t> mine;
    for (std::size_t i = rank; i < step.size(); i += size) mine.push_back(answer(step[i]));
    const pgutils::WorkPtr sent = helper.send(mine, 0, kAnswerTag);
    for (std::size_t from = 0; rank == 0 && from < size; ++from) {
      const auto theirs = group->recv({}, int(from), kAnswerTag)->values<std::int64_t>();
      for (std::size_t i = 0; i < theirs.size(); ++i) answers[step[from + i * size]] = theirs[i];
    }
    PGCHECK_THROW_WITH_INFO(sent, "sending answers");
  }
}

class Scheduler {
 public:
  // Collective. The thread gets a group of its own, so that Python can go on using the world.
  Scheduler(Requests requests, std::size_t batch) {
    const auto world = pgutils::get_world_pg();
    if (!world) throw pgutils::ConfigError("call pgutils.init() before making a Scheduler");
    if (batch == 0) throw pgutils::ValueError("batch must be 1 or more");
    group_ = world->split(0);
    answers_ = std::async(std::launch::async, schedule, group_, std::move(requests), batch);
  }

  ~Scheduler() {
    if (!done()) group_->abort("its scheduler was dropped");
    // Between hosts the thread needs the GIL to end.
    const pybind11::gil_scoped_release released;
    answers_.wait();
  }

  bool done() const {
    return answers_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  // Waits for the thread, and throws its error.
  Answers result() const { return answers_.get(); }

 private:
  std::shared_ptr<pgutils::Group> group_;
  std::shared_future<Answers> answers_;
};

}  // namespace

PYBIND11_MODULE(hybrid_runtime, m) {
  namespace py = pybind11;
  pgutils::import_api(m);
  m.def("use_mpi", &pgutils::useMPI);
  py::class_<Scheduler>(m, "Scheduler")
      .def(py::init<Requests, std::size_t>(), py::arg("requests"), py::arg("batch") = 8)
      .def("done", &Scheduler::done)
      .def("result", &Scheduler::result, py::call_guard<py::gil_scoped_release>());
}
