"""The steps of torch and of MPI inside init and exit, which have no deadline of their own."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
from doomed import PATIENCE, PROMPT, SEARCH, attempt, is_error, leave
from routes import Route

import pgutils
from pgutils._native.errand import Errand
from pgutils._os.polling import poll
from pgutils._os.processes import is_running

STEPS = "init_process_group", "new_group"


def init_losing_rank_1(notes, step, timeout):
    import torch.distributed as dist

    for rank in range(3):
        notes.get(rank, "pid")
    if notes.rank == 1:
        setattr(dist, step, lambda *args, **options: leave(notes, "is killed"))
    return attempt(pgutils.init, timeout=timeout), dist.is_initialized()


def test_a_rank_killed_inside_a_step_of_torch_is_named_by_the_deadline(start):
    jobs = [
        start(Route("c10d", "aaa"), lambda notes, step=step: init_losing_rank_1(notes, step, 2))
        for step in STEPS
    ]
    for job in jobs:
        for error, left_a_group in job.results([0, 2]):
            assert is_error(error, pgutils.TimeoutError, [1]) and not left_a_group
            assert error.when < job.get(1, "left") + 2 + PROMPT


@pytest.mark.parametrize("step", STEPS)
def test_ctrl_c_ends_a_step_of_torch(start, step):
    job = start(Route("c10d", "aaa"), lambda notes: init_losing_rank_1(notes, step, 600))
    job.get(1, "status")
    for rank in (2, 0):
        job.kill(rank, signal.SIGINT)
        error, left_a_group = job.get(rank, "result", PROMPT)
        assert type(error) is KeyboardInterrupt and not left_a_group


def test_init_works_after_a_step_that_failed_on_one_rank(start):
    def rank(notes):
        import torch.distributed as dist

        errors = []
        for step in STEPS:
            fault = OSError("no route") if notes.rank else getattr(dist, step)
            with mock.patch.object(dist, step, side_effect=fault):
                errors.append(attempt(pgutils.init, timeout=PATIENCE))
        total = pgutils.init(timeout=PATIENCE).allreduce(1)
        dist.barrier(pgutils.get_local_pg())
        return errors, total, pgutils._bootstrap.c10d.timeout_of(dist.group.WORLD)

    for errors, total, torchs_timeout in start(Route("c10d", "aa"), rank).results():
        assert all(is_error(e, pgutils.BackendError, [1]) and "no route" in str(e) for e in errors)
        assert (total, torchs_timeout) == (2, 1800)


def test_a_subgroups_set_up_names_ranks_as_the_caller_knows_them(start):
    def rank(notes, call):
        from pgutils._bootstrap.bootstrap import Bootstrap

        meet = Bootstrap.meet

        def die_in_a_pair(peers):
            leave(notes, "is killed") if (notes.rank, peers.size) == (2, 2) else meet(peers)

        world = pgutils.init() if call == "split" else None
        Bootstrap.meet = die_in_a_pair
        return attempt(world.split, world.rank % 2) if world else attempt(pgutils.init)

    jobs = [start(Route("c10d", "aba"), lambda n, c=c: rank(n, c)) for c in ("init", "split")]
    for job in jobs:
        error = job.get(0, "result")
        assert is_error(error, pgutils.PeerError, [2]) and "are ranks [2]" in error.__notes__[0]


@pytest.mark.slow
def test_a_stopped_store_is_waited_for_until_the_deadline(start):
    def rank(notes, through):
        import torch.distributed as dist

        from pgutils._bootstrap.c10d import C10dBackend
        from pgutils.integrations._c10d.backend import Backend

        pgutils.init()
        store = dist.group.WORLD.get_group_store()
        if through == "init":
            pgutils.shutdown()
        notes.put("ready")
        notes.get(None, "stopped")
        if through == "init":
            return attempt(pgutils.init, timeout=0.5)
        if through == "backend":
            return attempt(C10dBackend.on_store, store, 1, 2, timeout=0.5)
        if through == "torch":
            return attempt(Backend, store, 1, 2, timedelta(seconds=0.5), "stopped")
        pgutils.world().close()
        return attempt(pgutils.Group, dist.group.WORLD, timeout=0.5)

    ways = "init", "wrap", "backend", "torch"
    jobs = [start(Route("c10d", "aa"), lambda notes, way=way: rank(notes, way)) for way in ways]
    for job in jobs:
        job.get(0, "ready"), job.get(1, "ready")
        job.kill(0, signal.SIGSTOP)
        job.put("stopped")
    for job in jobs:
        error = job.get(1, "result", 2 + PROMPT)
        assert is_error(error, pgutils.TimeoutError, []) and "store did not answer" in str(error)


def test_an_abandoned_errand_has_no_further_effect():
    entered, release, effects = threading.Event(), threading.Lock(), []
    release.acquire()
    with Errand(lambda: (entered.set(), release.acquire(), effects.append(1))) as errand:
        assert entered.wait(PATIENCE) and not errand.wait(0.01)
    release.release()
    assert errand.wait(PATIENCE) and not effects


@pytest.mark.slow
def test_an_errand_that_wakes_during_the_exit_does_not_abort(start):
    def rank(notes):
        import builtins
        from datetime import timedelta

        import torch.distributed as dist

        class Slow:
            def __del__(self):
                self.sleep(1)

        Slow.sleep = time.sleep

        notes.exit_in_full()
        with Errand(lambda: dist.HashStore().wait(["key"], timedelta(seconds=0.7))) as errand:
            errand.wait(0.1)
        builtins.slow = Slow()

    assert start(Route("c10d", "a"), rank).statuses() == [0]


def test_an_error_ends_the_mpi_job_whatever_ran_before(start):
    def rank(notes):
        import pytest  # noqa: F401

        sys.ps1 = ">>> "  # as code.interact() leaves it
        if pgutils.init().rank == 1:
            leave(notes, "raises")
        time.sleep(600)

    job = start(Route("mpi", "aa"), rank)
    assert job.statuses() != [0] and "KeyError: 'oops'" in job.output()


def test_an_error_that_a_runner_caught_and_noted_does_not_end_the_job(start):
    def rank(notes):
        import code

        pgutils.init()
        code.InteractiveInterpreter().runsource("1 / 0")
        return type(sys.last_value)

    job = start(Route("mpi", "aa"), rank)
    assert job.statuses() == [0] and job.results() == [ZeroDivisionError] * 2


@pytest.mark.slow
@pytest.mark.parametrize("stuck_in", ["Split", "Finalize"])
def test_the_blocking_calls_of_mpi_have_a_deadline(start, stuck_in):
    def rank(notes):
        if notes.rank and stuck_in == "Split":
            pgutils._group.job._host_handle = lambda world: time.sleep(600)
        world = pgutils.init(timeout=5)
        time.sleep(600) if notes.rank else attempt(world.barrier)

    job = start(Route("mpi", "aa"), rank)
    assert job.statuses() != [0]
    assert ("TimeoutError" if stuck_in == "Split" else "ranks [1] timed out") in job.output()


@pytest.mark.slow
def test_a_rank_of_a_sound_job_may_outlast_its_peers(start):
    def rank(notes):
        pgutils.init(timeout=5).barrier()
        time.sleep(13 * notes.rank)  # past the shortest deadline that MPI's steps are given
        return notes.rank

    job = start(Route("mpi", "aa"), rank)
    assert job.statuses() == [0] and job.results() == [0, 1]


@pytest.mark.parametrize("backend", ["c10d", "mpi"])
def test_ranks_end_with_a_starter_that_is_killed(tmp_path, backend):
    rank = f"import os, time; open('{tmp_path}/%d' % os.getpid(), 'w'); time.sleep(120)"
    wrapped = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-S", "-c", rank]
    code = f"from pgutils._spawn.launch import launch; launch({wrapped}, 2, {backend!r})"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, **SEARCH}) as starter:
        started = poll(lambda: len(os.listdir(tmp_path)) == 2, PATIENCE)
        starter.kill()
    pids = [int(name) for name in os.listdir(tmp_path)]
    assert started and poll(lambda: not any(map(is_running, pids)), 7 + PROMPT)
