// The timed loops of cpp_allreduce.py. Each gives seconds a call, or -1 for a wrong result.
#include <pgutils/pgutils.h>

#include <future>

namespace {

template <class Sum>
double time_calls(int rank, int size, long calls, Sum sum) {
  sum(0);  // the ranks start together
  bool right = true;
  const auto start = std::chrono::steady_clock::now();
  for (long i = 0; i < calls; ++i) right &= sum(i + rank) == i * size + size * (size - 1) / 2;
  const pgutils::Seconds spent = std::chrono::steady_clock::now() - start;
  return right ? spent.count() / double(calls) : -1;
}

}  // namespace

extern "C" {

void load() { pgutils::import_api(); }

// On a C++ thread. The caller sleeps meanwhile, with the GIL if it came with it.
double time_pgutils(long calls) {
  const auto loop = [calls] {
    const pgutils::PgHelper helper{pgutils::get_world_pg()};
    return time_calls(helper.pg->getRank(), helper.pg->getSize(), calls, [&](std::int64_t x) {
      helper.allreduce(x)->wait();
      return x;
    });
  };
  return std::async(std::launch::async, loop).get();
}

// The function and the handles come from the library that mpi4py has loaded, so no mpi.h is needed.
// A handle is an int in MPICH and a pointer in Open MPI; both travel in one register.
using Handle = std::uintptr_t;
using Allreduce = int (*)(const void*, void*, int, Handle type, Handle op, Handle comm);

double time_mpi(long calls, int rank, int size, Allreduce allreduce, Handle int64, Handle sum,
                Handle comm, const void* in_place_or_null) {
  return time_calls(rank, size, calls, [&](std::int64_t x) {
    std::int64_t result = x;
    allreduce(in_place_or_null ? in_place_or_null : &x, &result, 1, int64, sum, comm);
    return result;
  });
}
}
