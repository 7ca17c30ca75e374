// A pybind11 module that uses libtorch's tensors and process groups.
#include <pgutils/pybind11.h>
#include <pgutils/torch.h>
#include <torch/csrc/utils/pybind.h>

#include <future>

#include "expect.h"

using namespace std::chrono_literals;
using pgutils::PgHelper;
using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;
using C10dWork = c10::intrusive_ptr<c10d::Work>;

void helper_calls(const ProcessGroup& pg) {
  const PgHelper helper{pg};
  const int rank = pg->getRank(), size = pg->getSize();
  int x = rank;
  PGCHECK_THROW(helper.allreduce(&x, {c10d::ReduceOp::MAX}));
  EXPECT(x == size - 1);

  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::MIN;
  options.timeout = 60s;
  at::Tensor tensor = at::full({2, 3}, rank + 1, at::kBFloat16);
  const C10dWork work = helper.allreduce(tensor, options);
  PGCHECK_THROW(work);
  EXPECT(work->isCompleted() && work->isSuccess() && work->getFuture()->completed());
  EXPECT(tensor.eq(1).all().item<bool>());

  // Sizes count elements, and the input is not contiguous.
  const at::Tensor columns = at::arange(6).view({2, 3}).t(), all = at::zeros({size, 6}, at::kLong);
  const std::vector<int> sizes(size, 6);
  PGCHECK_THROW(helper.allgatherv(columns, all, std::cref(sizes), c10d::AllgatherOptions()));
  EXPECT(all.equal(columns.reshape({1, 6}).expand({size, 6})));
  std::vector<c10::Half> halves(size);
  PGCHECK_THROW(helper.allgather(at::full({}, rank, at::kHalf), halves, c10d::AllgatherOptions()));
  EXPECT(float(halves.back()) == float(size - 1));

  const C10dWork receive = helper.recv(x, (rank + size - 1) % size, 2);
  thrown<pgutils::TimeoutError>([&] { receive->wait(1ms); });
  helper.pg->barrier();
  PGCHECK_THROW(helper.send(at::full({1}, rank, at::kInt), (rank + 1) % size, 2));
  EXPECT(receive->sourceRank() == x && x == (rank + size - 1) % size);

  // Strided inputs. Each of the two tokens goes to the first expert and the last.
  const at::Tensor ids = at::tensor({0, 0, size - 1, size - 1}).view({2, 2}).t();
  const at::Tensor tokens = at::arange(6., at::kFloat).view({3, 2}).t(), sums = at::empty({2, 3});
  const auto route = pgutils::ep::Experts(pg, size).route(ids);
  const at::Tensor rows = at::empty({route.rows(), 3});
  PGCHECK_THROW(route.dispatch(tokens, rows));
  PGCHECK_THROW(route.combine(rows, at::full({}, 2.f).expand({2, 2}), sums));
  EXPECT(sums.equal(4 * tokens));

  const C10dWork failed = helper.allreduce(at::zeros({rank + 1}));
  thrown<pgutils::MismatchError>([&] { PGCHECK_THROW(failed); });
  EXPECT(!failed->isSuccess() && failed->getFuture()->hasError());
  EXPECT(has(thrown<pgutils::Error>([] { PGCHECK_THROW(C10dWork()); }), "empty work"));
  options.reduceOp.op_ = c10d::ReduceOp::PREMUL_SUM;
  thrown<pgutils::ValueError>([&] { helper.allreduce(tensor, options); });
}

PYBIND11_MODULE(torch_consumer, m) {
  pgutils::import_api(m);
  m.def("init_pg", [](ProcessGroup world, ProcessGroup local) { pgutils::init_pg(world, local); });
  m.def("world", &pgutils::get_world_pg);
  // The caller keeps the GIL.
  m.def("helper_calls_on_thread",
        [](ProcessGroup pg) { std::async(std::launch::async, helper_calls, std::cref(pg)).get(); });
  m.def(
      "barrier_of_c10d", [](ProcessGroup pg) { PGCHECK_THROW(pg->barrier()); },
      pybind11::call_guard<pybind11::gil_scoped_release>());
  m.def("allreduce", [](std::shared_ptr<pgutils::Group> group, const at::Tensor& tensor) {
    PGCHECK_THROW(group->allreduce(tensor));
  });
  m.def("send", [](ProcessGroup pg, const at::Tensor& tensor, int dst) {
    PGCHECK_THROW(PgHelper{pg}.send(tensor, dst, 0));
  });
}
