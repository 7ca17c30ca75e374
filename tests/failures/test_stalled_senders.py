"""A broadcast whose root stops after its flag, halfway through the data, still ends."""

import ctypes
import mmap
import signal
import time

import numpy as np
import pytest
from doomed import PROMPT, attempt, is_error
from routes import Route

import pgutils


def stall_at_second_half(x):
    """Reading there raises a signal whose handler never returns."""
    libc, half = ctypes.CDLL(None), ctypes.c_size_t(x.nbytes // 2)
    libc.signal(signal.SIGSEGV, libc.pause)
    assert libc.mprotect(ctypes.c_void_p(x.ctypes.data + half.value), half, 0) == 0


@pytest.mark.parametrize("end", ["deadline", pytest.param("death", marks=pytest.mark.slow)])
def test_a_root_stalls_in_its_feed(start, end):
    def rank(notes):
        world = pgutils.init()
        x = np.frombuffer(mmap.mmap(-1, 256 << 10), np.uint8)
        x[:] = world.rank
        if world.rank == 1:
            stall_at_second_half(x)
        world.barrier()
        notes.put("starting")
        error = attempt(lambda: world.broadcast(x, 1, timeout=1 if end == "deadline" else 100))
        return error, int(x.sum())

    job = start(Route("c10d", "aa"), rank)
    job.get(1, "starting")
    if end == "death":
        time.sleep(1)
        job.kill(1)
    error, received = job.get(0, "result", PROMPT)
    assert is_error(error, pgutils.PeerError if end == "death" else pgutils.TimeoutError, [1])
    assert received == 128 << 10
