"""Faults of the link between hosts, and of making one."""

import contextlib
import logging
import os
import resource
import signal
import socket
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from doomed import PATIENCE, PROMPT, attempt, is_error, leave
from routes import Route, group_on, run_on

import pgutils
from pgutils._native import core

BACKENDS = ["c10d", "mpi"]


class Alarm(Exception):
    pass


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", [RuntimeError, Alarm])
def test_what_a_signal_handler_raises_arrives_as_it_is(pool, backend, kind):
    def rank(world):
        def ring(*_):
            raise raised

        def calls(trial):
            if group.rank == 0:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + trial * 0.0003)
            while True:
                group.allreduce(np.ones(4 ** (trial + 5)))

        errors, before = [], signal.signal(signal.SIGALRM, ring)
        for trial in range(4):
            raised = kind("time is up")
            with group_on(world, Route(backend, "ab")) as group:
                if group is not None:
                    error = attempt(calls, trial)
                    errors.append(error is raised or error)
        signal.signal(signal.SIGALRM, before)
        return errors

    mine, peers = pool(4, backend).run(rank, timeout=PATIENCE)[:2]
    assert mine == [True] * 4
    assert all(is_error(error, pgutils.PeerError, [0]) for error in peers)


@pytest.mark.parametrize("native", [True, False])
def test_no_mode_of_the_callers_reaches_the_transport(pool, native):
    def rank(world):
        import torch
        from torch._subclasses.fake_tensor import FakeTensorMode

        relayed = mock.patch.object(core, "gloo_transport", return_value=None)
        with (
            contextlib.nullcontext() if native else relayed,
            FakeTensorMode(),
            torch.device("meta"),
            group_on(world, Route("c10d", "abab")) as group,
        ):
            group.barrier()
            group.send_object(group.rank, group.rank ^ 1)
            return group.recv_object().data, group.allreduce(np.ones(1 << 17)).sum()

    assert pool(4).run(rank, timeout=PATIENCE) == [(r ^ 1, 4 << 17) for r in range(4)]


def test_a_rank_killed_during_split_is_named_by_the_deadline(start):
    def rank(notes):
        world = pgutils.init()
        world.barrier()
        world.timeout = 1.5
        if world.rank == 1:
            mock.patch(
                "pgutils._transport.gloo._devices", lambda: leave(notes, "is killed")
            ).start()
        return attempt(world.split, 0)

    job = start(Route("c10d", "aaa", shm=False), rank)
    for error in job.results([0, 2]):
        assert isinstance(error, pgutils.Error) and error.ranks == [1], repr(error)
        assert error.when - job.get(1, "left") < PROMPT


@pytest.mark.parametrize("spare", [0, 4])
def test_running_out_of_descriptors_is_named_as_the_cause(start, spare):
    def rank(notes):
        from pgutils._transport import gloo

        world, devices = pgutils.init(timeout=PROMPT / 4), gloo._devices

        def crowded():
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            for _ in range(spare):
                os.close(taken.pop())
            hoard.extend(taken)
            return devices()

        hoard = []
        if world.rank == 1:
            gloo._devices = crowded
        error = attempt(world.split, 0)
        for fd in hoard:
            os.close(fd)
        return error

    for error in start(Route("c10d", "aa", shm=False), rank).results():
        assert is_error(error, pgutils.BackendError, [1])
        assert "out of file descriptors" in str(error) and "IFNAME" not in str(error)


def test_a_forked_child_keeps_a_socket_that_was_opened_while_gloo_connected(pool):
    def rank(world):
        from pgutils._transport import gloo, unshared

        def devices(real=gloo._devices):
            with socket.create_server(("127.0.0.1", 0)) as server:
                ends.extend([socket.create_connection(server.getsockname()), server.accept()[0]])
            return real()

        ends, before = [], set(unshared._connections.items())
        with mock.patch.object(gloo, "_devices", devices), group_on(world, Route("c10d", "abcd")):
            ours = len(set(unshared._connections.items()) - before)
            if (child := os.fork()) == 0:
                try:
                    os.write(ends[0].fileno(), b"kept")
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        ends[0].close()
        with ends[1]:
            return ends[1].recv(4), ours

    assert pool(4).run(rank, timeout=PATIENCE) == [(b"kept", 2 * 3)] * 4


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_ranks_warning_names_the_late_rank(pool, backend):
    def rank(group):
        warnings = []
        if group.rank == 3:
            time.sleep(32)
        with mock.patch.object(logging.getLogger("pgutils"), "handle", warnings.append):
            group.barrier()
        return [record.getMessage() for record in warnings]

    for r, (warning,) in enumerate(run_on(pool, Route(backend, "aabb"), rank)[:3]):
        assert warning.startswith(f"rank {r} has waited 30 s for rank 3 in call")


def test_a_clean_close_frees_the_communicator_amid_probes(pool):
    def rank(world):
        freed = []
        for _ in range(10):
            with group_on(world, Route("mpi", "abcd")) as group:
                for other in range(group.size):
                    group.send(np.ones(1000), other, async_op=True)
                group.recv(tag=1, async_op=True)  # which probes the peers while it waits
                group.barrier()
            freed.append(not group._connection._comm)
        return freed

    assert pool(4, "mpi").run(rank, timeout=PATIENCE) == [[True] * 10] * 4


def test_an_input_that_mpi_may_still_read_is_kept(pool):
    """Rank 1 stops taking in after the meeting, so rank 0's first send never ends."""

    def rank(world):
        relayed = mock.patch("pgutils._transport.mpi._native", return_value=None)
        with (
            relayed if world.rank == 1 else contextlib.nullcontext(),
            group_on(world, Route("mpi", "ab")) as group,
        ):
            if group is None:
                return None
            if group.rank == 1:
                relay, start = group._connection._relay, group._connection._relay.start
                relay.start = lambda *order: order[2] < 3 and start(*order)
                return attempt(group.allreduce, np.ones(1 << 20))
            x = np.ones(1 << 20)
            threading.Timer(0.5, group.abort, ["enough"]).start()
            error, held = str(attempt(group.allreduce, x)), weakref.ref(x)
            del x
        return error, held() is not None

    (error, kept), peers, *_ = pool(4, "mpi").run(rank, timeout=PATIENCE)
    assert "enough" in error and kept and is_error(peers, pgutils.PeerError, [0])
