"""A send that failed cannot be cancelled, so its input's memory must stay."""

import ctypes
import signal

import pytest
from doomed import attempt
from routes import Route

import pgutils


@pytest.mark.slow
@pytest.mark.parametrize("async_op", [False, True])
def test_resizing_does_not_free_what_a_failed_send_still_reads(start, async_op):
    def rank(notes):
        import torch

        world = pgutils.init()
        if world.rank == 1:
            notes.put("joined")
            return notes.get(0, "read")
        notes.get(None, "stopped")
        x = torch.full([40 << 20], 7, dtype=torch.uint8)  # so large that freeing unmaps it
        error = attempt(
            lambda: (w := world.send(x, 1, timeout=0.3, async_op=async_op)) and w.wait()
        )
        address = x.data_ptr()
        x.untyped_storage().resize_(0)
        first = ctypes.string_at(address, 1)
        notes.put("read")
        return str(error), first

    job = start(Route("c10d", "ab"), rank)
    job.get(1, "joined")
    job.kill(1, signal.SIGSTOP)
    job.put("stopped")
    job.get(0, "read")
    job.kill(1, signal.SIGCONT)
    error, first = job.results()[0]
    assert "waited 0.3 s for rank 1" in error and first == b"\7"
