// Version 1.0 of the binary interface, as consumers have it compiled in. Never edit these numbers.
#include <pgutils/abi.h>

#include <cstddef>
#include <initializer_list>

using namespace pgutils;
using namespace pgutils::abi;

constexpr bool are(std::initializer_list<std::size_t> found,
                   std::initializer_list<std::size_t> frozen) {
  const std::size_t* next = frozen.begin();
  for (std::size_t value : found) {
    if (value != *next++) return false;
  }
  return next == frozen.end();
}

template <class T>
constexpr bool count_up(std::initializer_list<T> values, std::size_t from = 0,
                        std::size_t step = 1) {
  for (T value : values) {
    if (std::size_t(value) != from) return false;
    from += step;
  }
  return true;
}

static_assert(kMajor == 1);

#define AT(field) offsetof(STRUCT, field)
#define STRUCT Api
static_assert(are({AT(size), AT(major), AT(minor)}, {0, 4, 8}));
static_assert(count_up({AT(free_error),   AT(raise_error), AT(fetch_error),   AT(from_python),
                        AT(from_c10d),    AT(to_python),   AT(init_pg),       AT(split),
                        AT(close),        AT(standing),    AT(release_group), AT(info),
                        AT(is_closed),    AT(timeout),     AT(set_timeout),   AT(synchronize),
                        AT(abort),        AT(collective),  AT(send),          AT(recv),
                        AT(is_completed), AT(wait),        AT(cancel),        AT(result),
                        AT(release_work)},
                       16, 8));
#undef STRUCT
#define STRUCT Error
static_assert(are({AT(kind), AT(text), AT(ranks), AT(rank_count)}, {4, 8, 16, 24}));
#undef STRUCT
#define STRUCT Buffer
static_assert(are({AT(dtype), AT(writable), AT(tensor), AT(on_device), AT(device), AT(ndim),
                   AT(data), AT(shape), AT(strides), AT(stream), AT(problem)},
                  {4, 5, 6, 7, 8, 12, 16, 24, 32, 40, 48}));
#undef STRUCT
#define STRUCT Call
static_assert(count_up({AT(what), AT(op), AT(algorithm), AT(flat)}, 4));
static_assert(count_up({AT(root), AT(dim), AT(timeout), AT(in), AT(out), AT(sizes), AT(size_count),
                        AT(send_sizes), AT(send_size_count)},
                       8, 8));
#undef STRUCT
#define STRUCT GroupInfo
static_assert(are({AT(rank), AT(rank_count), AT(local_rank), AT(local_count), AT(job_ranks),
                   AT(backend), AT(identity)},
                  {4, 8, 12, 16, 24, 32, 40}));
#undef STRUCT
#define STRUCT Result
static_assert(are({AT(dtype), AT(data), AT(count), AT(sizes), AT(size_count), AT(source), AT(tag)},
                  {4, 8, 16, 24, 32, 40, 48}));

using C = Collective;
static_assert(count_up({C::Barrier, C::AllReduce, C::AllGather, C::AllGatherV, C::ReduceScatter,
                        C::AllToAll, C::AllToAllV, C::Broadcast, C::Reduce, C::Gather,
                        C::Scatter}));
using D = DType;
static_assert(count_up({D::Bool, D::Int8, D::Int16, D::Int32, D::Int64, D::UInt8, D::UInt16,
                        D::UInt32, D::UInt64, D::Float16, D::BFloat16, D::Float32, D::Float64,
                        D::Complex64, D::Complex128, D::Float8E4M3, D::Float8E5M2}));
using R = ReduceOp;
static_assert(count_up({R::SUM, R::AVG, R::PRODUCT, R::MIN, R::MAX, R::BAND, R::BOR, R::BXOR}));
using K = ErrorKind;
static_assert(count_up({K::Other, K::Mismatch, K::Peer, K::Timeout, K::Backend, K::Config, K::Value,
                        K::Type, K::Memory, K::Interrupt}));
static_assert(count_up({Algorithm::Auto, Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Nccl}));
static_assert(count_up({Standing::World, Standing::Local}));
