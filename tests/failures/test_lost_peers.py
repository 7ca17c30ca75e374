"""A rank raises, exits or is killed."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from doomed import PROMPT, attempt, every_route, is_error, leave
from routes import Route

import pgutils

ROUTES = every_route("aaa", "aba")
C10D = [route for route in ROUTES if route.backend == "c10d"]
MPI = [Route("mpi", "aaa"), *(route for route in ROUTES if route.backend == "mpi")]
WAITS = {
    "allreduce": lambda world, victim: world.allreduce(np.ones(4)),
    "large": lambda world, victim: world.allreduce(np.ones(1 << 20), async_op=True).wait(),
    "recv": lambda world, victim: world.recv(src=victim),
    "any": lambda world, victim: world.recv(),
    "send": lambda world, victim: [world.send(np.ones(1 << 21), victim) for _ in range(4)],
}
WORDS = {"raises": "exited on KeyError: 'oops'", "exits": "closed the group", "is killed": "died"}


def lose_a_peer(start, route, how, victim, wait):
    """The seconds until the last survivor knew."""
    call = WAITS[wait]

    def rank(notes):
        world = pgutils.init()
        world.barrier()
        if world.rank == victim:
            for survivor in {0, 1, 2} - {victim}:
                notes.get(survivor, "waiting")
            time.sleep(0.05)
            leave(notes, how)
        notes.put("waiting")
        if wait == "send":  # a peer that lives would take the messages
            notes.get(victim, "status")
        return attempt(call, world, victim), attempt(world.barrier)

    job = start(route, rank)
    results = job.results(sorted({0, 1, 2} - {victim}))
    for error, later in results:
        assert is_error(error, pgutils.PeerError, [victim])
        assert f"rank {victim} {WORDS[how]}" in str(error)
        assert "Last calls on group" in str(error)
        assert str(later) == str(error)
    expected = [0, 0, 0]
    expected[victim] = {"raises": 1, "exits": 0, "is killed": -signal.SIGKILL}[how]
    assert job.statuses() == (expected if route.backend == "c10d" else [0]), job.output()
    return max(error.when for error, _ in results) - job.get(victim, "left")


@pytest.mark.parametrize("route", C10D, ids=str)
@pytest.mark.parametrize(
    ("how", "victim", "wait"),
    [
        ("raises", 1, "allreduce"),
        ("raises", 0, "any"),
        ("exits", 0, "large"),
        ("exits", 2, "recv"),
        ("is killed", 0, "allreduce"),
        ("is killed", 1, "large"),
        ("is killed", 2, "any"),
        ("is killed", 1, "send"),
    ],
)
def test_survivors_name_the_lost_rank(start, route, how, victim, wait):
    assert lose_a_peer(start, route, how, victim, wait) < PROMPT


@pytest.mark.parametrize("route", MPI, ids=str)
def test_survivors_name_the_rank_that_exits_under_mpi(start, route):
    assert lose_a_peer(start, route, "exits", 1, "allreduce") < PROMPT


@pytest.mark.slow
@pytest.mark.parametrize("route", C10D, ids=str)
@pytest.mark.parametrize("how", WORDS)
@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("wait", ["allreduce", "recv"])
def test_a_lost_rank_is_named_within_a_second(start, route, how, victim, wait):
    assert lose_a_peer(start, route, how, victim, wait) < 1


@pytest.mark.parametrize("route", C10D, ids=str)
def test_a_rank_killed_amid_calls_leaves_no_wrong_result(start, route):
    def rank(notes):
        world = pgutils.init()

        def calls():
            for step in range(10**9):
                x = np.full(300_000, step + world.rank)
                assert (world.allreduce(x) == 3 * step + 3).all()
                notes.put("running")

        return attempt(calls)

    job = start(route, rank)
    job.get(1, "running")
    job.kill(1)
    assert all(is_error(error, pgutils.PeerError, [1]) for error in job.results([0, 2]))


@pytest.mark.parametrize("route", MPI[:2], ids=str)
@pytest.mark.parametrize("how", ["raises", "is killed"])
def test_mpiexec_ends_the_job(start, route, how):
    """The peers are not in a call, so nothing but the launcher can end them."""

    def rank(notes):
        if pgutils.init().rank == 1:
            leave(notes, how)
        time.sleep(600)

    job = start(route, rank)
    assert job.statuses() != [0]
    assert time.monotonic() - job.get(1, "left") < PROMPT
    assert how != "raises" or ("Traceback" in job.output() and "KeyError: 'oops'" in job.output())


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_rank_that_has_done_its_part_may_exit(start, route):
    def rank(notes):
        world = pgutils.init()
        work = world.allreduce(np.full(100_000, world.rank), async_op=True)
        if world.rank == 0:
            world.send(np.arange(10_000), 1, async_op=True)
            return None
        total = work.wait()[-1]
        notes.get(0, "status" if route.backend == "c10d" else "result")
        if world.rank == 2:
            return world.send_object(total, 1, tag=1)
        return world.recv(src=0).data[-1], world.recv_object(tag=1).data

    job = start(route, rank)
    assert job.results() == [None, (9_999, 3), None]
    assert set(job.statuses()) == {0}, job.output()


@pytest.mark.slow
def test_a_sender_stays_for_a_receiver_that_is_held_up(start):
    def rank(notes):
        world = pgutils.init()
        if world.rank == 1:
            notes.put("joined")
            return [world.recv(src=0).data[0] for _ in range(3)]
        notes.get(None, "stopped")
        return [world.send(np.full(1000, step), 1) for step in range(3)]

    job = start(Route("c10d", "ab"), rank)
    job.get(1, "joined")
    job.kill(1, signal.SIGSTOP)
    job.put("stopped")
    job.get(0, "result")
    time.sleep(8)
    job.kill(1, signal.SIGCONT)
    assert job.results([1]) == [[0, 1, 2]]


@pytest.mark.parametrize("route", ROUTES[:3], ids=str)
def test_a_process_exits_cleanly_while_its_daemon_threads_wait(start, route):
    def rank(notes):
        world = pgutils.init()
        if world.rank:
            return attempt(world.recv, src=0)
        notes.exit_in_full()
        for call in (world.barrier, world.recv):
            threading.Thread(target=attempt, args=[call], daemon=True).start()
        world.recv(tag=1, async_op=True)
        time.sleep(0.1)

    job = start(route, rank)
    assert all(is_error(error, pgutils.PeerError, [0]) for error in job.results([1, 2]))
    assert set(job.statuses()) == {0}, job.output()


@pytest.mark.parametrize("route", C10D, ids=str)
def test_a_forked_child_cannot_use_or_end_the_group(start, route):
    def rank(notes):
        world = pgutils.init()
        world.barrier(async_op=True).wait()
        pending = world.recv(src=world.rank, async_op=True)
        child = os.fork() if world.rank == 1 else None
        if child == 0:
            calls = (world.barrier, world.recv, pending.wait, lambda: world.abort("child"))
            notes.put("child", [str(attempt(call)) for call in calls])
            notes.exit_in_full()
            world.close()
            pgutils.shutdown()
            sys.exit(0)
        status = os.waitpid(child, 0)[1] if child else 0
        world.send(7, world.rank)
        return status, world.allreduce(1), int(pending.wait().data)

    job = start(route, rank)
    assert job.results() == [(0, 3, 7)] * 3
    assert all("forked process" in text for text in job.get(1, "child"))


@pytest.mark.parametrize("route", C10D, ids=str)
@pytest.mark.parametrize("wait", ["allreduce", "recv"])
def test_a_forked_child_does_not_hide_the_death_of_its_parent(start, route, wait):
    call = WAITS[wait]

    def rank(notes):
        world = pgutils.init(timeout=2 * PROMPT)
        if world.rank != 1:
            notes.put("waiting")
            return attempt(call, world, 1)
        if os.fork() == 0:
            attempt(notes.get, None, "over")
            os._exit(0)
        notes.get(0, "waiting"), notes.get(2, "waiting")
        leave(notes, "is killed")

    job = start(route, rank)
    try:
        errors = job.results([0, 2])
    finally:
        job.put("over")
    assert all(is_error(error, pgutils.PeerError, [1]) for error in errors)
    assert max(error.when for error in errors) - job.get(1, "left") < PROMPT
