"""`allreduce_coalesced`, tensors inside objects, and dtypes that are only moved."""

import asyncio
import collections
import dataclasses
import random
import resource
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from routes import Route, run_on

import pgutils
import pgutils.testing
from pgutils._native import core

ROUTES = [Route("c10d", "aaa"), Route("c10d", "aba"), Route("mpi", "abc")]
LARGE = 300_000  # floats: past every size from which a buffer goes alone, or as a part


def raw(x):
    return x.view({1: torch.uint8, 2: torch.int16}.get(x.element_size(), torch.int32))


def coalesced_has_the_bits_of_single_calls(group, device="cpu"):
    chance, values = random.Random(19), torch.Generator().manual_seed(group.rank)
    for op in ("sum", "max", "avg"):
        buffers = []
        for count in [0, LARGE, LARGE, *chance.choices([1, 7, 5000], k=20)]:
            dtype = chance.choice([torch.float32, torch.bfloat16, torch.float64, torch.float16])
            x = torch.randn(count, 2, generator=values).to(device, dtype)
            buffers.append(chance.choice([x, x.T, x[:, 0]]))
        buffers += [torch.tensor(1.5, device=device), np.full((2, 2), 0.1 * group.rank)]
        copies = [x.copy() if isinstance(x, np.ndarray) else x.clone() for x in buffers]
        if op == "max":
            assert group.allreduce_coalesced(buffers, op, async_op=True).wait() is buffers
        else:
            assert group.allreduce_coalesced(buffers, op) is buffers
        for x, copy in zip(buffers, copies, strict=True):
            assert (x == group.allreduce(copy, op)).all()
    assert group.allreduce_coalesced([]) == []
    (got,) = group.allreduce_coalesced(x for x in [bytearray(b"\1")])
    assert got == bytes([group.size])


def every_short_length_is_packed_whole(group):
    whole = np.arange(50 * 64, dtype=np.uint8).reshape(50, 64)
    expected = whole.copy()
    for length, row in enumerate(expected):
        row[1 : 1 + length] *= group.size
    group.allreduce_coalesced([row[1 : 1 + length] for length, row in enumerate(whole)])
    assert (whole == expected).all()


def shared_elements_are_reduced_once(group, device="cpu"):
    x = torch.ones(6 * LARGE, device=device)
    group.allreduce_coalesced([x[:4], x[:4], x[: 5 * LARGE], x[LARGE:], x[::2], x[2:9]])
    assert x.unique().tolist() == [group.size]


def ranks_agree_on_each_buffer(group):
    def make(*shapes, dtype=torch.float32):
        return [torch.ones(shape, dtype=dtype) for shape in shapes]

    many = make(*range(1, 100))
    for usual, odd, text in [
        (make(2, 3), make(3, 2), r"\[float32\[3\], float32\[2\]\]"),
        (make((2, 3)), make((3, 2)), r"float32\[3, 2\]"),
        (make(1, 1), make(1, 1, 0), r"2 x float32\[1\], float32\[0\]"),
        (make(2), make(2, dtype=torch.int32), "int32"),
        (make(LARGE), [], r"allreduce_coalesced\(sum, \[\]\)"),
        (many + make(1, 2), many + make(2, 1), "more; hash"),
    ]:
        mine = odd if group.rank == 1 else usual
        with pytest.raises(pgutils.MismatchError, match=text) as caught:
            group.allreduce_coalesced(mine)
        assert caught.value.ranks == [1] and all(x.eq(1).all() for x in mine)
    x = torch.ones(2)
    for bad, kind, text in [
        (x, TypeError, "a list"),
        ({x}, TypeError, "a list"),
        ([x, None], TypeError, r"buffers\[1\].*None"),
        ([x, x, x, x.expand(2, 2)], ValueError, r"buffers\[3\].*share memory"),
        ([x, 1], TypeError, "a number"),
        ([x, b"a"], ValueError, "read-only"),
        ([x.expand(2, 2)], ValueError, "share memory"),
        ([torch.empty(1, dtype=torch.int4)], TypeError, "not reduced"),
    ]:
        with pytest.raises(kind if group.rank == 1 else pgutils.MismatchError, match=text):
            group.allreduce_coalesced(bad if group.rank == 1 else [x])
    assert group.allreduce_coalesced([x])[0].tolist() == [3, 3]


def dtypes_that_only_move(group):
    right, left = (group.rank + 1) % 3, (group.rank - 1) % 3
    names = sorted(set(core.ALL_DTYPES) - set(core.DTYPES))
    assert {"uint4", "int4", "float4_e2m1fn_x2", "float8_e8m0fnu"} <= set(names)
    for number, dtype in enumerate(getattr(torch, name) for name in names):
        core.load_torch(*[(False, False), (True, False), (True, True)][number % 3])
        x = raw(torch.empty(3, 2, dtype=dtype)).fill_(group.rank + 1).view(dtype)
        group.send(x[:, 0], right)
        for got, expected in [
            (group.allgather(x[:1]), [[1, 1], [2, 2], [3, 3]]),
            (group.alltoall(x), [[1, 1], [2, 2], [3, 3]]),
            (group.recv().data, [left + 1] * 3),
            (group.broadcast_object(x.T, 1), [[2] * 3] * 2),
        ]:
            assert (got.dtype, raw(got).tolist()) == (dtype, expected)
        for call in (group.allreduce, group.reduce, group.reduce_scatter):
            with pytest.raises(TypeError, match="moved, but not reduced"):
                call(x)
    core.load_torch()
    for pair in [(torch.uint4, torch.uint8), (torch.int4, torch.int8), (torch.int4, torch.int3)]:
        with pytest.raises(pgutils.MismatchError, match="int4"):
            group.broadcast(torch.empty(2, dtype=pair[group.rank % 2]))
    assert group.empty(4, torch.uint4).dtype == torch.uint4


class Marked(torch.Tensor):
    pass


@dataclasses.dataclass
class Holder:
    value: object


def an_object(seed, count):
    x = torch.arange(count * 6.0).view(count, 2, 3) + seed
    noted, marked = x.clone(), x[1:].as_subclass(Marked)
    noted.note = marked.note = x[0]
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    return collections.OrderedDict(
        plain=x,
        again=Holder([x]),
        channels_last=x.view(count, 1, 2, 3).clone(memory_format=torch.channels_last),
        permuted=x.permute(2, 0, 1),
        sliced=x[::2, 1],
        expanded=x[:, :1].expand(count, 5, 3),
        grad=x.clone().requires_grad_(),
        parameter=torch.nn.Parameter(x.bfloat16()),
        noted=noted,
        marked=marked,
        conjugate=torch.complex(x, x).conj(),
        sparse=x[:2].to_sparse(),
        scalar=x[0, 0, 1],
        empty=x[:0],
        array=frozen,
        fortran=np.asfortranarray(frozen),
        strided=frozen[:, 1],
        dates=np.arange(count * 2).astype("datetime64[s]"),
        objects=np.array([None] * 20),
    )


def check_object(got, seed, count):
    expected = an_object(seed, count)
    assert type(got) is type(expected) and list(got) == list(expected)
    assert got.pop("again").value[0] is got["plain"]
    for name, x in got.items():
        want = expected[name]
        assert (type(x), x.dtype, x.shape) == (type(want), want.dtype, want.shape), name
        if isinstance(x, np.ndarray):
            assert np.array_equal(x, want) and x.flags.fnc == want.flags.fnc, name
            assert x.flags.writeable == (name != "array"), name
        else:
            assert torch.equal(x.to_dense(), want.to_dense()), name
            assert x.requires_grad == want.requires_grad and x.is_leaf, name
    for name in ("plain", "permuted", "channels_last"):
        assert got[name].stride() == expected[name].stride()
    assert got["expanded"].untyped_storage().nbytes() == count * 3 * 4
    assert got["sliced"].untyped_storage().nbytes() == got["sliced"].nbytes
    assert (
        torch.equal(got["noted"].note, got["plain"][0]) and got["marked"].note is got["noted"].note
    )
    got["plain"].resize_(count * 7)


def objects_survive(group):
    right, left = (group.rank + 1) % 3, (group.rank - 1) % 3
    for count in (4, 17_000):
        mine = an_object(group.rank, count)
        for async_op in (False, True):
            # Ranks need not agree on whether they wait.
            def call(method, *arguments, async_op=async_op and group.rank != 2):
                result = method(*arguments, async_op=async_op)
                return result.wait() if async_op else result

            call(group.send_object, mine, right)
            check_object(call(group.recv_object).data, left, count)
            got = call(group.broadcast_object, mine, 1)
            assert got is mine if group.rank == 1 else check_object(got, 1, count) is None
            gathered = call(group.gather_object, mine, 1)
            assert (gathered is None) == (group.rank != 1)
            for everyone in (gathered or [], call(group.allgather_object, mine)):
                for rank, got in enumerate(everyone):
                    assert got["plain"].data_ptr() != mine["plain"].data_ptr()
                    check_object(got, rank, count)


def only_a_views_elements_travel(group):
    whole, before = torch.zeros(4 << 20), group.stats().bytes
    slices = [whole[:4], torch.nn.Parameter(whole[8:12]), whole[:: 1 << 20].as_subclass(Marked)]
    assert [x.shape for x in group.allgather_object(slices)[0]] == [(4,)] * 3
    assert group.stats().bytes - before < 1000


def asynchronous_calls_take_a_snapshot_and_keep_their_turn(group):
    x, array = torch.ones(LARGE), np.ones(LARGE)
    calls = group.stats().calls
    if group.rank == 2:
        group.recv()
    works = [
        group.broadcast_object([x, array], async_op=True),
        group.allreduce(1, async_op=True),
        group.allgather_object([x, array], async_op=True),
    ]
    sent = group.send_object([x, array], 2, 1, async_op=True)
    x.zero_(), array.fill(0)
    if group.rank == 0:
        group.send(0, 2)
    assert group.allreduce(2) == 6 and all(work.is_completed() for work in works)
    assert works[1].wait() == 3 and sent.wait() is None
    got = [*works[2].wait(), *([works[0].wait()] if group.rank else [])]
    got += [group.recv_object(tag=1).data for _ in range(3 * (group.rank == 2))]
    assert all(part.min() == 1 for pair in got for part in pair)
    collectives = [entry.call.partition("(")[0] for entry in group.history()]
    assert "broadcast" not in collectives and group.stats().calls >= calls + 4


def receiving_asynchronously(group):
    right, left = (group.rank + 1) % 3, (group.rank - 1) % 3
    withdrawn, work = (group.recv_object(async_op=True) for _ in range(2))
    assert withdrawn.cancel()
    ended = threading.Event()
    work.add_done_callback(lambda _: ended.set())
    group.barrier()
    group.send_object({"x": torch.full((LARGE,), group.rank)}, right)
    assert ended.wait(30) and not work.cancel()  # with this thread in no call
    assert work.wait(0).data["x"].unique().tolist() == [left]

    async def awaited():
        receives = [group.recv_object(async_op=True) for _ in range(3)]
        for number in range(3):
            await group.send_object(np.full(LARGE, number), right, async_op=True)
        return [set(np.unique(message.data)) for message in await asyncio.gather(*receives)]

    assert asyncio.run(awaited()) == [{0}, {1}, {2}]


def a_signal_handler_cannot_come_between_an_objects_parts(group):
    errors = []

    def handler(*_):
        for call in (group.barrier, group.synchronize, lambda: group.allgather_object(0)):
            with pytest.raises(pgutils.Error, match="signal handler") as caught:
                call()
            errors.append(caught.value)

    def interrupt(*args):
        signal.raise_signal(signal.SIGUSR1)
        return real(*args)

    real, before = np.empty, signal.signal(signal.SIGUSR1, handler)
    try:
        with mock.patch.object(np, "empty", interrupt):  # which makes room for each part
            got = group.broadcast_object(np.ones(LARGE))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(errors) == 3 * (group.rank != 0) and got.sum() == LARGE and group.allreduce(1) == 3


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def bad_objects_leave_the_group_usable(group):
    x = torch.ones(LARGE)
    for async_op in (False, True):
        with pytest.raises(
            TypeError if group.rank == 1 else pgutils.MismatchError, match="pickled"
        ):
            work = group.allgather_object([x, time if group.rank == 1 else 0], async_op=async_op)
            work.wait()
    with pytest.raises(ValueError, match="not a number"):
        group.allgather_object([Unreadable(), x])
    for obj in ([Unreadable(), x], [x * 2]):
        group.send_object(obj, (group.rank + 1) % 3)
    with pytest.raises(ValueError, match="not a number"):
        group.recv_object()
    assert group.recv_object(tag=None).data[0].min() == 2 and group.allreduce(1) == 3


CHECKS = [
    coalesced_has_the_bits_of_single_calls,
    every_short_length_is_packed_whole,
    shared_elements_are_reduced_once,
    ranks_agree_on_each_buffer,
    dtypes_that_only_move,
    objects_survive,
    only_a_views_elements_travel,
    asynchronous_calls_take_a_snapshot_and_keep_their_turn,
    receiving_asynchronously,
    a_signal_handler_cannot_come_between_an_objects_parts,
    bad_objects_leave_the_group_usable,
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "route", [*ROUTES[:2], pytest.param(ROUTES[2], marks=pytest.mark.slow)], ids=str
)
def test_on_three_ranks(pool, route, check):
    run_on(pool, route, check)


def page_faults_of_receiving(group):
    parts = [torch.ones(1 << 18) for _ in range(16)]
    faults = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        group.broadcast_object(parts)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return faults


@pytest.mark.slow
def test_many_parts_reuse_their_pages_in_a_fresh_process():
    faults = pgutils.testing.run(page_faults_of_receiving, 2)[1]
    assert sum(faults[4:]) < 2000  # one object has 4,096 pages
