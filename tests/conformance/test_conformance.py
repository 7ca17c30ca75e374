"""Every call, on every route, against the plain reference, bit for bit."""

import dataclasses
import os

import pytest
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from routes import Route, group_on, run_on

from . import cases, reference
from .cases import Case

SIZES = (1, 2, 3, 4, 8)
ROUTES = [
    *(Route("c10d", "a" * n) for n in range(1, 9)),
    *(Route("c10d", "a" * n, shm=False) for n in SIZES),
    *(Route("c10d", hosts) for hosts in ("aabb", "abaca")),
    *(Route("mpi", "a" * n) for n in (2, 3)),
    *(Route("mpi", "a" * n, shm=False) for n in SIZES),
    *(Route("mpi", hosts) for hosts in ("abab", "aabbbcab")),
]
ROUTES.sort(key=lambda route: (route.backend, route.size > 4))
GPU_VARIABLES = {"PGUTILS_TIMEOUT": "20", "NCCL_SOCKET_IFNAME": "lo"}


def fixed_cases(ranks):
    return [*cases.every_dtype_and_op(), *cases.every_call_and_form(), *cases.every_size(ranks)]


@st.composite
def any_case(draw):
    call = draw(st.sampled_from(cases.CALLS))
    dtype = draw(st.sampled_from(reference.DTYPES))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.sampled_from([1, 2, 7, 64, 301])))
    has_dim = call in ("allgather", "allgatherv", "gather", "scatter", "reduce_scatter")
    ragged = call in ("allgatherv", "alltoallv", "reduce_scatter")
    weights = st.lists(st.integers(0, 3), min_size=1, max_size=5).map(tuple)
    return Case(
        call,
        dtype,
        tuple(shape),
        op=draw(st.sampled_from(reference.ops_of(dtype))),
        dim=draw(st.integers(-len(shape), len(shape) - 1)) if has_dim else 0,
        root=draw(st.integers(0, 7)),
        weights=draw(st.none() | weights) if ragged else None,
        tell_sizes=draw(st.booleans()),
        algorithm=draw(st.sampled_from([None, "oneshot", "twoshot"])),
        numpy=draw(st.booleans()),
        layout=draw(st.sampled_from(cases.LAYOUTS)),
        out=draw(st.none() | st.sampled_from(cases.LAYOUTS)),
        async_op=draw(st.booleans()),
        seed=draw(st.integers(0, 999)),
    )


def sequences(examples):
    """Seeded. A failure names its case, and shrinking would restart the ranks at each try."""
    seeded = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seeded(given(drawn=st.lists(any_case(), min_size=20, max_size=40))(test))


def check_route(group, route, todo):
    text = group.explain("barrier", None)
    assert ("the backend is" in text) == (len(route.layout) > 1), text
    assert group.backend == route.backend
    return cases.run(group, todo, route.layout)


@pytest.mark.parametrize("route", ROUTES, ids=str)
class TestHost:
    def test_fixed_cases(self, pool, route):
        todo = fixed_cases(route.size)
        assert run_on(pool, route, check_route, route, todo) == [len(todo)] * route.size

    @sequences(3)
    def test_drawn_sequences(self, pool, route, drawn):
        assert run_on(pool, route, check_route, route, drawn) == [len(drawn)] * route.size


# Each rung of the ladder: its variables, and how `explain` begins for a sum.
RUNGS = {
    "kernels": ({"PGUTILS_REPRODUCIBLE": "1"}, "CUDA kernel"),
    "nccl": ({"PGUTILS_KERNELS": "0"}, "NCCL ("),
    "hosts": ({"PGUTILS_REPRODUCIBLE": "1"}, "NCCL moves"),
    "staged": ({"PGUTILS_KERNELS": "0", "PGUTILS_REPRODUCIBLE": "1"}, "staged"),
}


def on_gpu(world, ranks, todo, rung):
    import torch

    torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
    if torch.cuda.device_count() < world.size:
        # NCCL refuses ranks that share a GPU, and so leaves all to the host.
        os.environ["NCCL_HOSTID"] = "" if rung == "staged" else str(world.rank)
    route = Route("c10d", ("abac" * 2 if rung == "hosts" else "a" * 8)[:ranks])
    with group_on(world, route) as group:
        if group is None:
            return len(todo)
        count = cases.run(group, todo, route.layout, "cuda", rounding=rung == "nccl")
        group.synchronize()
        text = group.explain("allreduce", torch.ones(64, device="cuda"))
        expected = "a local CUDA kernel" if ranks == 1 else RUNGS[rung][1]
        assert text.startswith(f"allreduce: {expected}"), text
        return count


def for_gpu(todo, ranks, rung, captured):
    """A forced algorithm is an error where our kernels cannot serve. A graph needs the sizes."""
    if captured:
        yield Case("broadcast")  # a captured message needs a collective before it
    for case in todo:
        if rung != "kernels":
            case = dataclasses.replace(case, algorithm=None, shared=False)
        if not captured:
            yield case
            continue
        adds = case.op in ("sum", "avg") and case.dtype in ("bfloat16", "float16", "float32")
        if rung == "nccl" and case.call in cases.REDUCTIONS and (case.call == "reduce" or not adds):
            continue
        if case.call == "ring" and (ranks == 1 or 0 in case.shape):
            continue
        out = case.out or ("contiguous" if case.call in ("ring", "scatter") else None)
        yield dataclasses.replace(case, captured=True, tell_sizes=True, async_op=False, out=out)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rung", "ranks", "captured"),
    [
        (rung, ranks, captured)
        for rung in RUNGS
        for ranks in SIZES[rung != "kernels" :]
        for captured in (False, True)[: 1 if rung == "staged" else 2]
    ],
    ids=str,
)
class TestCuda:
    @staticmethod
    def check(pool, rung, ranks, captured, todo):
        running = pool(max(ranks, 2), env={**GPU_VARIABLES, **RUNGS[rung][0]})
        todo = list(for_gpu(todo, ranks, rung, captured))
        assert set(running.run(on_gpu, ranks, todo, rung, timeout=600)) == {len(todo)}

    def test_fixed_cases(self, pool, rung, ranks, captured):
        self.check(pool, rung, ranks, captured, fixed_cases(ranks))

    @sequences(2)
    def test_drawn_sequences(self, pool, rung, ranks, captured, drawn):
        self.check(pool, rung, ranks, captured, drawn)
