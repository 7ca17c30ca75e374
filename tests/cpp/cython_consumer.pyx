# cython: language_level=3
# distutils: language = c++
"""A Cython module that uses the public declarations."""

cimport pgutils
from libc.stdint cimport int64_t
from libcpp.memory cimport make_shared, shared_ptr
from libcpp.vector cimport vector

pgutils.import_api()


def largest(double[::1] values):
    cdef shared_ptr[pgutils.Group] world
    cdef pgutils.AllreduceOptions options
    options.reduceOp = pgutils.ReduceOp.MAX
    with nogil:
        world = pgutils.get_world_pg()
        world.get().allreduce(
            pgutils.wrap_tensor(&values[0], values.shape[0]), options
        ).get().wait()


def gather_ragged(group, vector[int] mine):
    cdef shared_ptr[pgutils.Group] native = pgutils.Group.from_python(group)
    cdef pgutils.WorkPtr work = native.get().allgatherv(
        pgutils.wrap_const(mine.data(), mine.size())
    )
    return work.get().values[int](), work.get().sizes()


def in_pairs():
    """Returns what each call gave."""
    cdef shared_ptr[pgutils.Group] local = pgutils.get_local_pg()
    assert local.get().split(pgutils.no_color).get() == NULL
    cdef shared_ptr[pgutils.Group] part = local.get().split(local.get().getRank() // 2, 0)
    cdef pgutils.Group* g = part.get()
    cdef shared_ptr[pgutils.PgHelper] helper = make_shared[pgutils.PgHelper](part)
    cdef int one = g.getRank() + 1
    cdef vector[int] two = [0, 0]
    cdef vector[int64_t] ones = [1, 1]
    cdef pgutils.Buffer small = pgutils.wrap_tensor(&one, 1)
    cdef pgutils.Buffer large = pgutils.wrap_tensor(two.data(), 2)
    seen = [pgutils.useMPI(), g.to_python().size]
    g.barrier().get().wait()
    helper.get().allgatherv(small, large, ones)
    seen.append(two)
    seen.append(g.alltoall(large).get().values[int]())
    g.reduce_scatter(large, small).get().wait()
    seen.append(one)
    g.broadcast(small, 1).get().wait()
    helper.get().send(small, 1 - g.getRank(), 6).get().wait()
    seen.append(g.recv(small, pgutils.kAnySource, 6).get().sourceRank())
    seen.append(one)
    if g.getRank() == 0:
        seen.append(g.scatter(large, pgutils.no_output, 0).get().values[int]())
    else:
        seen.append(g.scatter(pgutils.no_input, pgutils.no_output, 0).get().values[int]())
    g.close()
    return seen
