"""gloo goes on sending from the input of a send that has failed, which is kept for that."""

import ctypes
import signal
import weakref

import numpy as np
import pytest
from doomed import attempt, is_error
from routes import Route

import pgutils


def changed_array(send):
    x = np.zeros(1 << 20)
    error = send(x)
    x[:], held = 1, weakref.ref(x)
    return error, lambda: held() is not None


def resized_tensor(send):
    import torch

    x = torch.full([40 << 20], 7, dtype=torch.uint8)  # so large that freeing unmaps it
    error, address = send(x), x.data_ptr()
    x.untyped_storage().resize_(0)
    return error, lambda: ctypes.string_at(address, 1) == b"\7"


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    "case", [changed_array, pytest.param(resized_tensor, marks=pytest.mark.slow)]
)
def test_a_message_that_is_changed_after_its_send_failed_never_arrives(start, case, async_op):
    def rank(notes):
        world = pgutils.init()
        if world.rank == 1:
            notes.put("joined")
            notes.get(0, "changed")
            return attempt(world.recv, src=0)

        def send(x):
            return str(attempt(lambda: (w := world.send(x, 1, async_op=async_op)) and w.wait()))

        notes.get(None, "stopped")
        world.timeout = 0.3
        error, is_kept = case(send)
        notes.put("changed")
        notes.get(1, "result")
        return error, is_kept()

    job = start(Route("c10d", "ab"), rank)
    job.get(1, "joined")
    job.kill(1, signal.SIGSTOP)
    job.put("stopped")
    job.get(0, "changed")
    job.kill(1, signal.SIGCONT)
    (error, kept), peers = job.results()
    assert "waited 0.3 s for rank 1" in error and kept
    assert is_error(peers, pgutils.TimeoutError, [1])
