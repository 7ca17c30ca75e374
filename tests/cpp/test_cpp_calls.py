"""The consumer without torch, on real ranks."""

import ctypes
import os
import re
import signal
import threading
import time

import consumers
import numpy as np
import pytest
from routes import Route, run_on

import pgutils

ONE_HOST = Route("c10d", "aaa")
PAIR = Route("c10d", "aa")
SCENARIOS = [
    "collectives",
    "messages",
    "progress",
    "forms",
    "bad_arguments",
    "macros",
    "shorter_structs",
    "coalesced",
    "callbacks",
    "experts",
    "experts_errors",
]


def _run(group, path, scenarios, how):
    for scenario in scenarios:
        consumers.load(path).run(scenario, group, how=how)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_cpp_thread_never_needs_the_gil(pool, consumer, scenario):
    run_on(pool, ONE_HOST, _run, consumer, [scenario], "thread")


@pytest.mark.parametrize(
    ("route", "how"),
    [
        (Route("mpi", "aa"), "released"),
        (Route("mpi", "aab"), "free_thread"),
        (Route("c10d", "ab"), "gil"),
    ],
    ids=str,
)
def test_other_routes_and_callers(pool, consumer, route, how):
    run_on(pool, route, _run, consumer, [*SCENARIOS, "splitting"], how)


def _types(group, path):
    if group.rank == 0:
        return consumers.load(path).run("types", group)
    names = "bool i1 i1 u1 i2 u2 i4 u4 i8 u8 i8 u8 u8 u8 u2 u4 f4 f8"
    for dtype in map(np.dtype, names.split()):
        limits = np.finfo if dtype.kind == "f" else np.iinfo
        largest = True if dtype.kind == "b" else limits(dtype).max
        assert group.allreduce(np.ones(1, dtype), "max")[0] == largest
    for dtype in (np.complex64, np.complex128):
        assert group.allreduce(np.ones(1, dtype))[0] == 2 + 2j


def test_arithmetic_types_have_numpys_dtypes(pool, consumer):
    run_on(pool, PAIR, _types, consumer)


def _meet(group, path):
    import torch

    if group.rank == 0:
        return consumers.load(path).run("meet_python", group, how="free_thread")
    assert group.allreduce(2) == 3
    assert group.allreduce(np.full((2, 3), 2, np.float32)).tolist() == [[3] * 3] * 2
    assert group.allreduce(torch.ones(1, dtype=torch.bfloat16)).item() == 2
    data, sizes = group.allgatherv(np.array([8, 9]))
    assert (data.tolist(), sizes) == ([7, 8, 9], [1, 2])
    assert group.recv(src=0, tag=4).data.tobytes() == b"hello"
    group.send(np.array([0.5]), 0, 5)
    with group.split(0, 0) as part:
        part.barrier()


def test_cpp_meets_python(pool, consumer):
    run_on(pool, PAIR, _meet, consumer)


def _layer(group, path):
    """Each rank in turn runs the layer in C++, among Python ranks, and gets what it got before."""
    import torch

    from pgutils import ep
    from pgutils._native import core

    tokens, slots, hidden, count = [5, 0, 300][group.rank], 3, 700, 7
    random = torch.Generator().manual_seed(group.rank)
    for name, limits in [
        ("bfloat16", (None, None, 1)),
        ("float16", (300, None, 16)),
        ("float64", (301, 777, 3)),
    ]:
        ids = torch.randint(-1, count, (tokens, slots), generator=random)
        x = torch.randn(tokens, hidden, generator=random).to(getattr(torch, name))
        weights = torch.randn(tokens, slots, generator=random)
        weights = weights.to(torch.promote_types(x.dtype, weights.dtype))
        experts = ep.Experts(
            group, count, max_tokens=limits[0], capacity=limits[1], align=limits[2]
        )
        for in_cpp in (None, *range(group.size)):
            if group.rank != in_cpp:
                route = experts.route(ids)
                rows = route.dispatch(x)
                out = route.combine(rows, weights)
                continue
            got_rows, got = torch.empty_like(rows), torch.empty_like(out)
            sizes = core.ALL_DTYPES.index(name), tokens, slots, hidden, count
            addresses = [t.data_ptr() for t in (ids, got_rows, x, weights, got)]
            numbers = *sizes, *[limit or 0 for limit in limits], len(rows), *addresses
            consumers.load(path).run("layer", group, *numbers)
            used = route.offsets[-1]
            assert torch.equal(got_rows[:used], rows[:used]) and torch.equal(got, out)


def test_the_experts_of_cpp_meet_pythons(pool, consumer):
    run_on(pool, ONE_HOST, _layer, consumer)


def _abort_under_a_lent_send(group, path):
    """The receiver is stopped, so the send can neither end nor find it gone."""
    if group.rank == 1:
        with pytest.raises(pgutils.PeerError, match="aborted"):
            group.send_object(os.getpid(), 0)
            group.barrier()
        return
    pid = group.recv_object(1).data
    os.kill(pid, signal.SIGSTOP)
    try:
        work = group.send(np.zeros(64 << 20, np.uint8), 1, async_op=True)
        consumers.load(path).run("abort_under_gil", group)
    finally:
        os.kill(pid, signal.SIGCONT)
    with pytest.raises(pgutils.PeerError, match="aborted"):
        work.wait()


def test_failing_a_python_send_needs_no_gil(pool, consumer):
    run_on(pool, Route("mpi", "ab"), _abort_under_a_lent_send, consumer, timeout=60)


def _standing(world, path):
    local = pgutils.local()
    consumers.load(path).run("standing", world, pgutils.use_mpi(), local.rank, local.size)


@pytest.mark.parametrize("backend", ["c10d", "mpi"])
def test_world_and_local_are_pythons(pool, consumer, backend):
    pool(4, backend).run(_standing, consumer)


def _mismatch(group, path):
    with pytest.raises(pgutils.MismatchError) as caught:
        if group.rank == 0:
            group.allreduce(np.zeros(4, np.float32))
        else:
            consumers.load(path).run("checked_sum", group, 4 * group.rank)
    return caught.value, caught.value.__cause__


def test_a_mismatch_reads_the_same_in_both_languages(pool, consumer):
    (python, _), *others = run_on(pool, ONE_HOST, _mismatch, consumer)
    assert python.ranks == [2]
    for error, cause in others:
        assert (type(cause), cause.ranks, str(cause)) == (type(python), [2], str(python))
        assert error.ranks == [2]
        place = r".*failures\.h:\d+: g->allreduce\(data\) failed: "
        assert re.fullmatch(place + re.escape(str(python)), str(error))


@pytest.mark.parametrize(
    "error",
    [
        pgutils.Error("plain", [4]),
        pgutils.MismatchError("two\nlines", [0, 2]),
        pgutils.PeerError("größe", [1]),
        pgutils.TimeoutError("late", [3]),
        pgutils.BackendError("lost"),
        pgutils.ConfigError("unset"),
        ValueError("value"),
        TypeError("type"),
        MemoryError("memory"),
        KeyboardInterrupt("stop"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_survive_a_round_trip(consumer, error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        consumers.load(consumer).call("round_trip", fail)
    assert (type(caught.value), str(caught.value)) == (type(error), str(error))
    assert getattr(caught.value, "ranks", None) == getattr(error, "ranks", None)


def test_set_up_errors_come_from_python(consumer):
    with pytest.raises(TypeError, match=r"a Group wraps .* not tuple"):
        consumers.load(consumer).call("init_pg", (1, 2), None)


def _breaking(world, path, scenario):
    with world.split(0) as group:
        caught = None
        try:
            if world.rank == 0:
                if scenario == "stuck_in_wait":
                    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                consumers.load(path).run(scenario, group, how="gil")
        except (pgutils.Error, KeyboardInterrupt) as error:
            caught = error
        world.barrier()
        with pytest.raises(pgutils.Error) as later:
            group.barrier()
        world.barrier()
        return caught, later.value


@pytest.mark.parametrize(
    ("scenario", "own", "peers", "ranks", "words"),
    [
        ("impatient", pgutils.TimeoutError, pgutils.TimeoutError, [1], "waited 0.05 s"),
        ("impatient_route", pgutils.TimeoutError, pgutils.TimeoutError, [1], "waited 0.05 s"),
        ("aborting", type(None), pgutils.PeerError, [0], "no more requests"),
        ("stuck_in_wait", KeyboardInterrupt, pgutils.PeerError, [0], "interrupted"),
    ],
)
def test_what_breaks_a_group(pool, consumer, scenario, own, peers, ranks, words):
    (first, _), (_, second) = run_on(pool, PAIR, _breaking, consumer, scenario)
    assert (type(first), type(second), second.ranks) == (own, peers, ranks)
    assert words in str(second)


def _dropped(group, path, folder):
    saved, log = os.dup(2), folder / str(group.rank)
    try:
        with log.open("w") as file:
            os.dup2(file.fileno(), 2)
            consumers.load(path).run("dropped_failure", group)
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    return log.read_text()


def test_a_dropped_failure_is_not_silent(pool, consumer, tmp_path):
    for text in run_on(pool, PAIR, _dropped, consumer, tmp_path):
        assert "nothing waited for its work: ranks disagree" in text


def _close_under_call(outer, path, scenario):
    with outer.split(0) as group:
        if group.rank == 0:
            consumer = consumers.load(path)
            consumer.start(scenario, group)
            time.sleep(0.1)
            group.close()
            with pytest.raises(pgutils.Error, match="is closed"):
                consumer.call("join")
        outer.barrier()


@pytest.mark.parametrize("route", [PAIR, Route("mpi", "aa", shm=False)], ids=str)
@pytest.mark.parametrize("stuck", ["wait", "poll", "recv", "split"])
def test_closing_fails_a_call_under_way(pool, consumer, route, stuck):
    run_on(pool, route, _close_under_call, consumer, f"stuck_in_{stuck}")


@pytest.mark.parametrize(
    ("header", "loads"),
    [((4096, 1, 7), True), ((4096, 2, 0), False), ((4096, 0, 9), False), ((24, 1, 0), False)],
)
def test_only_a_table_that_grew_loads(consumer, monkeypatch, header, loads):
    from pgutils._native import core

    name = b"pgutils._native.core._C_API"
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    table = (ctypes.c_uint32 * 1024)(*header)
    loaded = consumers.load(consumer)
    with monkeypatch.context() as patch:
        patch.setattr(core, "_C_API", make(("PyCapsule_New", ctypes.pythonapi))(table, name, None))
        if loads:
            loaded.call("load")
        else:
            with pytest.raises(pgutils.ConfigError, match=r"built for version 1\.\d+ .* rebuild"):
                loaded.call("load")
    loaded.call("load")
