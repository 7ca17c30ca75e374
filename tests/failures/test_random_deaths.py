"""A rank is killed or stopped at a random moment of init, split or close. No survivor hangs.

mpiexec ends a job that loses a rank, so under MPI it is the stopped ranks that leave survivors.
"""

import ctypes
import os
import random
import signal
import struct
import time
from typing import NamedTuple

import pytest
from doomed import PATIENCE, PROMPT, attempt
from routes import Route

import pgutils
from pgutils._os.polling import poll

ROUTES = [Route(backend, hosts) for backend in ("c10d", "mpi") for hosts in ("aaa", "aba")]
PHASES = "init", "split", "close"
TIMEOUT = 3
MPI_LEAST = 10  # the deadline of MPI's steps that cannot be interrupted


class Trial(NamedTuple):
    route: Route
    victim: int
    signal: signal.Signals
    phase: str
    share: float  # of the phase's usual time, after which the signal comes


def draw(seed):
    rng = random.Random(seed)
    route = ROUTES[seed % len(ROUTES)]
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
    return Trial(route, rng.randrange(3), number, rng.choice(["init", *PHASES]), rng.random())


def life(notes, timeout, before, after):
    def signalled(name, call):
        before(name)
        result = call()
        after(name)
        return result

    for rank in range(3):
        notes.get(rank, "pid")
    world = signalled("init", lambda: pgutils.init(timeout=timeout))
    group = signalled("split", lambda: world.split(0, -world.rank))
    signalled("close", group.close)
    world.barrier()


def rehearsal(notes):
    began, took = {}, {}
    life(
        notes,
        PATIENCE,
        lambda name: began.update({name: time.monotonic()}),
        lambda name: took.update({name: time.monotonic() - began[name]}),
    )
    return took


def signal_after(number, seconds):
    """The kernel sends it, so it can come inside a call that holds the GIL."""
    rt, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Pii48x", 0, number, 0)
    assert rt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    when = struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    assert rt.timer_settime(timer, 0, when, None) == 0


def rank_of(trial, delay):
    def rank(notes):
        def before(name):
            if (notes.rank, name) == (trial.victim, trial.phase):
                notes.put("struck", time.monotonic() + delay)
                signal_after(trial.signal, delay)

        def after(name):
            if (notes.rank, name) == (trial.victim, trial.phase):
                os.kill(os.getpid(), trial.signal)

        error = attempt(life, notes, TIMEOUT, before, after)
        notes.put("outcome", (error, attempt(pgutils.shutdown), time.monotonic()))
        notes.get(None, "over")

    return rank


def check(trial, job):
    survivors = [rank for rank in range(3) if rank != trial.victim]
    struck = job.get(trial.victim, "struck")

    def answered():
        return all(job.has(rank, "outcome") for rank in survivors)

    if trial.route.backend == "mpi":
        assert poll(lambda: answered() or job._mpiexec.status(), PATIENCE), (trial, job.output())
        if not answered():
            assert trial.signal == signal.SIGKILL or "pgutils.TimeoutError" in job.output(), trial
            assert time.monotonic() < struck + MPI_LEAST + PROMPT, trial
            return
    for rank in survivors:
        error, in_shutdown, ended = job.get(rank, "outcome")
        story = f"{trial}: rank {rank}: {error!r}"
        assert isinstance(error, pgutils.Error) and in_shutdown is None, story
        assert error.when < struck + TIMEOUT + PROMPT and ended < error.when + PROMPT, story
        # None is named where the store has gone, or where MPI cannot tell.
        cannot_tell = trial.victim == 0 or trial.route.backend == "mpi"
        # A stopped rank can hold one survivor in close(), which the other then misses too.
        held_up = (trial.signal, trial.phase) == (signal.SIGSTOP, "close")
        named = [r for r in error.ranks if not held_up or r == rank or r not in survivors]
        assert named == [trial.victim] or (cannot_tell and not error.ranks), story


@pytest.fixture(scope="module")
def usual_times():
    return {}


def run_side_by_side(start, usual_times, trials):
    for route in {trial.route for trial in trials} - usual_times.keys():
        usual_times[route] = start(route, rehearsal).results()
    delays = [t.share * usual_times[t.route][t.victim][t.phase] for t in trials]
    jobs = [start(t.route, rank_of(t, delay)) for t, delay in zip(trials, delays, strict=True)]
    for trial, job in zip(trials, jobs, strict=True):
        check(trial, job)


def test_a_few_random_deaths(start, usual_times):
    trials = [draw(seed) for seed in range(8)]
    # The MPI of several hosts, and the waits for a stopped rank there, are left to the long test.
    quick = [t for t in trials if t.route.backend == "c10d"]
    quick.append(trials[2]._replace(signal=signal.SIGKILL))
    run_side_by_side(start, usual_times, quick)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 4))
def test_200_random_deaths(start, usual_times, first):
    run_side_by_side(start, usual_times, [draw(seed) for seed in range(first, first + 4)])
