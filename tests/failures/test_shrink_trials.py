"""Seeded trials: one or two ranks are killed or stopped at any instruction, in `shrink` too."""

import contextlib
import ctypes
import dataclasses
import itertools
import random
import signal
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from doomed import PATIENCE, Job, start_server
from routes import Route

import pgutils
from pgutils._os.polling import poll
from pgutils._os.processes import is_stopped

# Or each rank would import this module, and pytest with it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@dataclasses.dataclass
class Fault:
    signal: int
    delay: float
    in_shrink: bool  # the delay counts from the rank's first shrink, not from its first call
    stopped_for: float | None  # None: until the others have finished


def plan(seed, hosts):
    dice = random.Random(seed)
    size = dice.randint(4, 8)
    faults = {
        rank: Fault(
            dice.choice([signal.SIGKILL, signal.SIGSTOP]),
            10 ** dice.uniform(-4, -1.3 if hosts == 1 else -0.3),
            n == 1 and dice.random() < 0.8,
            dice.choice([None, dice.uniform(0, 2)]),
        )
        for n, rank in enumerate(dice.sample(range(size), dice.choice([1, 2, 2])))
    }
    return Route("c10d", "".join("abc"[rank % hosts] for rank in range(size))), faults


def signal_after(number, seconds):
    """By the kernel's timer, so that it needs no thread of this process to run."""
    librt, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Pii", 0, number, 0).ljust(64, b"\0")
    assert librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    setting = struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9), 10**9))
    assert librt.timer_settime(timer, 0, setting, None) == 0
    return lambda: librt.timer_delete(timer)


class OverNotes:
    """A backend that only starts a group on one host. `shrink` must do without it."""

    name, store, pg = "notes", None, None

    def __init__(self, notes, rank, size):
        self.notes, self.rank, self.size, self.job_rank = notes, rank, size, notes.rank
        self.steps = itertools.count()

    def exchange(self, data, timeout):
        self.notes.put(key := f"step{next(self.steps)}", data)
        return [self.notes.get(rank, key) for rank in range(self.size)]

    def subset(self, members, key):
        subset = OverNotes(self.notes, members.index(self.rank), len(members))
        subset.exchange = None
        return subset

    def close(self, drained=True):
        pass


def join(notes, route):
    if len(route.layout) > 1:
        address = f"file://{notes.folder}/store"
        return pgutils.connect(address, notes.rank, route.size, timeout=PATIENCE)
    return pgutils.Group._create(OverNotes(notes, notes.rank, route.size), "all", PATIENCE, False)


def live(notes, route, fault, timeout):
    """Sums and shrinks until told to end. Returns whether this rank was in the last group."""
    group = join(notes, route)
    group.barrier()
    group.timeout, groups = timeout, []
    if fault:  # the shrink may never come, if the first victim is stopped only briefly
        cancel = signal_after(fault.signal, 1.5 if fault.in_shrink else fault.delay)
        armed = time.monotonic()
    while True:
        try:
            agreed = 0
            for step in itertools.count(1):
                x = np.full(80_000 if step % 4 == 0 else 2, step << notes.rank)
                x[0] = notes.has(None, "enough")
                group.allreduce(x)
                assert (x[1:] == sum(step << rank for rank in group.ranks)).all(), "a wrong sum"
                # Twice, since a victim may have done its part in the first.
                if (agreed := agreed + bool(x[0])) == 2:
                    return True
                time.sleep(0.05 * (step > 12))
        except (pgutils.PeerError, pgutils.TimeoutError, pgutils.BackendError):
            if fault and fault.in_shrink and not groups and time.monotonic() < armed + 1.4:
                cancel()
                signal_after(fault.signal, fault.delay)
        try:
            group = group.shrink()
        except pgutils.PeerError as error:
            assert error.ranks == [group.rank], error
            return False
        groups.append(group.ranks)
        notes.put("groups", groups)


def trial(start, seed, hosts=1):
    """Returns how many ranks were left out although they had no fault: they were too slow."""
    route, faults = plan(seed, hosts)
    size, killed = route.size, {r for r, f in faults.items() if f.signal == signal.SIGKILL}
    timeout = 20 if killed == set(faults) else 0.5 * hosts
    job = start(route, lambda notes: live(notes, route, faults.get(notes.rank), timeout))

    def ended(rank):
        return job.has(rank, "status")

    def resume(rank):
        with contextlib.suppress(ProcessLookupError):
            return ended(rank) or job.kill(rank, signal.SIGCONT)

    def see_through(rank):
        pid = job.get(rank, "pid")
        assert poll(lambda: ended(rank) or is_stopped(pid), PATIENCE), job.output()
        if rank not in killed and faults[rank].stopped_for is not None:
            time.sleep(faults[rank].stopped_for)
            resume(rank)

    with ThreadPoolExecutor() as threads:
        list(threads.map(see_through, faults))
    job.put("enough")
    sound = [rank for rank in range(size) if rank not in faults]
    if hosts > 1:  # a rank may have been stopped with the lock of the store's file
        poll(lambda: all(map(ended, sound)), 1.5)
    else:
        job.results(sound)
    everyone = lambda: [*map(resume, faults)] and all(map(ended, range(size)))  # noqa: E731
    assert poll(everyone, PATIENCE), f"seed {seed} hangs: {job.output()}"
    finished = [r for r in range(size) if r not in killed and job.get(r, "result", 0)]
    chains = [job.get(r, "groups") if job.has(r, "groups") else [] for r in range(size)]
    longest = max(chains, key=len)
    assert all(chain == longest[: len(chain)] for chain in chains), f"seed {seed}: two groups"
    assert finished, f"seed {seed}: no group"
    if killed == set(faults):
        assert finished == sound == longest[-1], f"seed {seed}"
    return len(set(sound) - set(finished))


def run(folder, seeds, hosts, at_once):
    lock = threading.Lock()

    def one(seed):
        def start(route, fn):
            (folder / str(seed)).mkdir()
            with lock:
                job = Job(folder / str(seed), lambda: server, route, fn)
            stack.callback(job.end)
            return job

        with contextlib.ExitStack() as stack:
            return trial(start, seed, hosts)

    preload = "pgutils" if hosts == 1 else "pgutils._bootstrap.claims"
    with start_server(preload) as server, ThreadPoolExecutor(at_once) as threads:
        slow = sum(threads.map(one, seeds))
    print(f"{len(seeds)} trials; {slow} sound ranks were too slow for a short timeout")


def test_a_few(tmp_path):
    run(tmp_path, range(4), hosts=1, at_once=4)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 500, 100))
def test_on_one_host(tmp_path, first):
    run(tmp_path, range(first, first + 100), hosts=1, at_once=3)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [2, 3])
def test_across_hosts(tmp_path, hosts):
    run(tmp_path, range(100 * hosts, 100 * hosts + 15), hosts, at_once=2)
