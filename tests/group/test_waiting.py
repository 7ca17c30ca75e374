"""`timeout=`, `Work.cancel`, callbacks and `await`."""

import asyncio
import datetime
import logging
import math
import queue
import random
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from routes import Route, run_on

import pgutils

ROUTES = [Route("c10d", "aa"), Route("c10d", "ab"), Route("mpi", "ab")]
CALLS = {
    "allreduce": [np.ones(2)],
    "allgather": [1],
    "allgatherv": [[1]],
    "reduce_scatter": [[1, 2]],
    "alltoall": [[1, 2]],
    "alltoallv": [[1, 2], [1, 1]],
    "broadcast": [1],
    "reduce": [1],
    "gather": [1],
    "scatter": [[1, 2]],
    "barrier": [],
    "allgather_object": [1],
    "gather_object": [1],
    "broadcast_object": [1],
    "send": [np.ones(1 << 19), 1],
    "send_object": [bytes(1 << 22), 1],
    "recv": [],
    "recv_object": [],
}


def each_call_has_its_own_deadline(world):
    """Rank 1 keeps out of pgutils meanwhile: any wait would take a large message in."""
    for name, arguments in CALLS.items():
        with world.split(0) as group, tempfile.TemporaryDirectory() as mine:
            done = Path(world.broadcast_object(mine, 1), "done")
            if group.rank == 0:
                while not done.with_name("idle").exists():
                    time.sleep(0.002)
                with pytest.raises(pgutils.TimeoutError, match=r"waited 0\.02 s"):
                    getattr(group, name)(*arguments, timeout=0.02)
                done.touch()
            else:
                done.with_name("idle").touch()
                while not done.exists():
                    time.sleep(0.002)


def test_each_call_has_its_own_deadline(pool):
    run_on(pool, ROUTES[0], each_call_has_its_own_deadline)


def a_long_timeout_outlasts_the_groups(group):
    for call, timeout in [(group.broadcast_object, math.inf), (group.broadcast, 60)]:
        group.timeout = 0.02
        time.sleep(0.15 if group.rank == 0 else 0)
        assert call(7 + group.rank, timeout=timeout) == 7
        group.timeout = 60


def idling(group):
    calls = [
        None,
        lambda: group.broadcast_object(0, timeout=math.inf),
        lambda: group.broadcast_object(0, timeout=math.inf, async_op=True).wait(),
        lambda: group.recv(src=0, timeout=math.inf),
        lambda: group.recv(src=0, timeout=math.inf, async_op=True).wait(),
        lambda: group.recv(src=0, async_op=True).wait(math.inf),
        lambda: group.recv(src=0),
        lambda: group.broadcast_object(0, async_op=True).wait(),
    ]
    group.timeout = math.inf
    with mock.patch.object(logging.getLogger("pgutils"), "handle") as handle:
        if group.rank == 0:
            time.sleep(32)
            for rank in range(3, 7):
                group.send(0, rank)
        else:
            calls[group.rank]()
        if group.rank in (0, 3, 4, 5, 6):
            group.broadcast_object(0, timeout=math.inf)
    return handle.call_count


@pytest.mark.slow
def test_only_a_call_that_asks_for_no_deadline_waits_in_silence(pool):
    assert run_on(pool, Route("c10d", "a" * 8), idling) == [0] * 6 + [1] * 2


def bad_timeouts(group):
    for timeout, kind in [(0, ValueError), (-1.0, ValueError), (math.nan, ValueError),
                          ("1", TypeError), (True, TypeError)]:  # fmt: skip
        with pytest.raises(pgutils.MismatchError if group.rank else kind, match="timeout"):
            group.barrier(timeout=None if group.rank else timeout)
        with pytest.raises(kind, match="timeout"):
            group.send(1, 0, timeout=timeout)
    with pytest.raises(pgutils.TimeoutError, match="still usable"):
        group.recv(timeout=0)
    assert group.allreduce(1, timeout=datetime.timedelta(minutes=1)) == 2


def cancelling(group):
    other, out = 1 - group.rank, torch.zeros(2)
    work = group.recv(out, async_op=True)
    assert work.cancel() and work.is_completed() and not work.cancel()
    with pytest.raises(pgutils.Error, match="withdrawn"):
        work.wait()
    group.barrier()  # or the peer's message could match before the receive is withdrawn
    for work in (group.barrier(async_op=True), group.send(torch.ones(2), other, async_op=True)):
        assert not work.cancel() and work.wait() is None
    work = group.recv(async_op=True)
    assert work.wait().data.tolist() == [1, 1] and not work.cancel() and not out.any()
    group.synchronize()


def callbacks(group):
    other, seen = 1 - group.rank, queue.SimpleQueue()
    works = [group.recv(tag=tag, async_op=True) for tag in range(3)]
    works[0].add_done_callback(lambda _: 1 / 0)
    for work in works:
        work.add_done_callback(seen.put)
    group.barrier()
    group.send(5, other, 1)
    assert seen.get(timeout=30) is works[1]  # with this thread in no call
    works[2].cancel()
    assert seen.get(timeout=30) is works[2]
    group.barrier()
    group.send(5, other, 0)
    assert seen.get(timeout=30) is works[0]
    works[0].add_done_callback(seen.put)
    assert seen.get_nowait() is works[0]

    def chain(work):
        seen.put(group.allreduce(work.wait(), async_op=True).wait())

    group.allreduce(1, async_op=True).add_done_callback(chain)
    assert seen.get(timeout=30) == 4
    with pytest.raises(TypeError, match="callable"):
        works[0].add_done_callback(None)
    group.recv(async_op=True).add_done_callback(seen.put)
    group.barrier()
    group.close()
    with pytest.raises(pgutils.Error, match="closed"):
        seen.get(timeout=30).wait()
    assert seen.empty()


async def awaiting(group):
    other = 1 - group.rank
    assert await group.allreduce(1, async_op=True) == 2
    threads = threading.active_count()
    many = asyncio.gather(*[group.recv(tag=tag, async_op=True) for tag in range(200)])
    await asyncio.sleep(0.01)  # the loop is free
    assert threading.active_count() < threads + 5 and not many.done()  # a link may start some
    await group.barrier(async_op=True)
    for tag in reversed(range(200)):
        await group.send(tag, other, tag, async_op=True)
    assert [message.data.item() for message in await many] == list(range(200))
    with pytest.raises(pgutils.MismatchError):
        await group.allreduce(np.ones(1 + group.rank), async_op=True)
    with pytest.raises(pgutils.TimeoutError, match=r"waited 0\.01 s"):
        await group.recv(timeout=0.01, async_op=True)
    await group.barrier(async_op=True)
    group.send(3, other)
    assert (await group.recv(async_op=True)).data == 3  # the one that ran out has not taken it


async def cancelled_tasks(group):
    out = np.zeros(1, np.int64)
    for matched in (False, True):
        work = group.recv(out, group.rank, async_op=True)
        task = asyncio.ensure_future(work)
        await asyncio.sleep(0)
        if matched:
            group.send(9, group.rank)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        if not matched:
            with pytest.raises(pgutils.Error, match="withdrawn"):
                await work
    assert (await work).data is out and out == 9


def in_a_loop(group):
    asyncio.run(awaiting(group))
    asyncio.run(cancelled_tasks(group))


@pytest.mark.parametrize(
    "check", [a_long_timeout_outlasts_the_groups, bad_timeouts, cancelling, callbacks, in_a_loop]
)
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_on_two_ranks(pool, route, check):
    run_on(pool, route, check)


def pause(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


async def cancel_at_random(group, cancels):
    """Rank 1 counts up until rank 0 has withdrawn that many receives, by call or by task."""
    chance = random.Random(group.rank)
    if group.rank == 1:
        sent, stop = 0, group.recv(tag=1, async_op=True)
        while not stop.is_completed():
            group.send(np.full(20_000 if sent % 50 == 0 else 1, sent), 0)
            sent += 1
            time.sleep(chance.random() * 3e-4)
        group.send(np.array([-1]), 0)
        return list(range(sent))
    got = []
    while cancels:
        work = group.recv(src=1, async_op=True)
        if chance.random() < 0.8:
            pause(chance.random() * 4e-5)
            work.cancel()
        else:
            task = asyncio.ensure_future(work)
            for _ in range(chance.randint(1, 4)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            task.cancelled() or task.exception()
        try:
            got.append((await work).data[-1])
        except pgutils.Error as error:
            assert "withdrawn" in str(error)
            cancels -= 1
    assert got
    group.send(0, 1, 1)
    return [*got, *iter(lambda: group.recv().data[-1], -1)]


@pytest.mark.parametrize(
    "route", [ROUTES[0], *(pytest.param(r, marks=pytest.mark.slow) for r in ROUTES[1:])], ids=str
)
def test_cancelled_receives_lose_and_repeat_nothing(pool, route):
    got, sent = run_on(pool, route, lambda group: asyncio.run(cancel_at_random(group, 10_000)))
    assert got == sent
