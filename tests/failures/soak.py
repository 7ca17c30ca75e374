"""A long run of mixed calls, each checked. All ranks draw the same plan from one seed."""

import collections
import ctypes
import gc
import os
import random
import time
from pathlib import Path

import numpy as np

from pgutils._os.polling import poll

LONGEST = 150_000  # elements: several slots, and several rings
DTYPES = np.int64, np.float32, np.uint8


def descriptors():
    return len(os.listdir("/proc/self/fd"))


class MallocInfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def allocated():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo2().words
    return mapped + in_arenas


def usage(earlier):
    """Resident and allocated bytes, descriptors, threads and mappings of this process."""
    gc.collect()
    if earlier:  # a closed group's helper thread may hold its connections for a moment
        poll(lambda: descriptors() <= earlier[0]["descriptors"], 10)
    return {
        "bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"),
        "allocated": allocated(),
        "descriptors": descriptors(),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }


class Data:
    """A row for each member, of whole numbers so small that every order of summing agrees."""

    def __init__(self, group, dtype):
        rows = [np.random.default_rng(r).integers(0, 250, 2 * LONGEST) for r in group.ranks]
        self.rows = np.array(rows).astype(dtype)
        self.sum, self.max = self.rows.sum(0, dtype), self.rows.max(0)


# Each takes a stretch of the rows, and gives the call, its arguments and the result expected.
def allreduce(g, data, part, plan):
    op = plan.choice(("sum", "max"))
    return g.allreduce, (data.rows[g.rank, part].copy(), op), getattr(data, op)[part]


def allgather(g, data, part, plan):
    return g.allgather, (data.rows[g.rank, part],), data.rows[:, part].ravel()


def allgatherv(g, data, part, plan):
    parts = [row[part][: plan.randrange(part.stop - part.start + 1)] for row in data.rows]
    return g.allgatherv, (parts[g.rank],), np.concatenate(parts)


def _divisible(g, part):
    each = (part.stop - part.start) // g.size
    mine = part.start + g.rank * each
    return slice(part.start, part.start + each * g.size), slice(mine, mine + each)


def reduce_scatter(g, data, part, plan):
    whole, mine = _divisible(g, part)
    return g.reduce_scatter, (data.rows[g.rank, whole],), data.sum[mine]


def alltoall(g, data, part, plan):
    whole, mine = _divisible(g, part)
    return g.alltoall, (data.rows[g.rank, whole],), data.rows[:, mine].ravel()


def scatter(g, data, part, plan):
    (whole, mine), root = _divisible(g, part), plan.randrange(g.size)
    x = data.rows[root, whole] if g.rank == root else None
    return g.scatter, (x, root), data.rows[root, mine]


def gather(g, data, part, plan):
    root = plan.randrange(g.size)
    expected = data.rows[:, part].ravel() if g.rank == root else None
    return g.gather, (data.rows[g.rank, part], root), expected


def broadcast(g, data, part, plan):
    root = plan.randrange(g.size)
    return g.broadcast, (data.rows[g.rank, part].copy(), root), data.rows[root, part]


def barrier(g, data, part, plan):
    return g.barrier, (), None


def message(g, data, part, plan):
    shift, tag = plan.randrange(g.size), plan.randrange(4)
    g.send(data.rows[g.rank, part], (g.rank + shift) % g.size, tag, async_op=plan.random() < 0.5)
    source = (g.rank - shift) % g.size
    return g.recv, (None, source, tag), data.rows[source, part]


MIXED = (allreduce, allreduce, allgather, allgatherv, reduce_scatter, alltoall, scatter, gather)
MIXED += (broadcast, barrier, message, message)


def check(step, result, expected):
    if isinstance(result, tuple):
        result = result.data
    if expected is None:
        assert result is None, f"call {step} has a result"
    else:
        assert result.dtype == expected.dtype, f"call {step} has the wrong dtype"
        assert result.tobytes() == expected.tobytes(), f"call {step} has the wrong bits"


def length(plan):
    return int((LONGEST if plan.random() < 0.02 else 2000) ** plan.random()) - 1


def alternate(group, calls):
    """All-gather and all-reduce in turn, of a new size each time. Returns the calls checked."""
    plan, data, checked = random.Random(0), Data(group, np.float32), 0
    for step in range(calls):
        start = plan.randrange(LONGEST)
        make = allgather if step % 2 else allreduce
        call, arguments, expected = make(group, data, slice(start, start + length(plan)), plan)
        if plan.randrange(100 * group.size) == group.rank:
            time.sleep(0.002 * random.random())
        check(step, call(*arguments), expected)
        checked += 1
    return checked


def mix(group, calls):
    """Returns this process's usage after a fifth of the calls, and after all."""
    seeds, pending, marks = random.Random(1), collections.deque(), []
    groups = [group, group.split(group.rank % 2), group.split(0, -group.rank)]
    data = [[Data(g, dtype) for dtype in DTYPES] for g in groups]
    plans = [random.Random(index) for index in range(3)]  # the halves differ in size

    def finish(keep=0):
        while len(pending) > keep:
            step, work, expected = pending.popleft()
            check(step, work.wait(), expected)

    for step in range(1, calls + 1):
        index = seeds.choice((0, 0, 1, 2))
        plan = plans[index]
        start = plan.randrange(LONGEST)
        call, arguments, expected = plan.choice(MIXED)(
            groups[index], plan.choice(data[index]), slice(start, start + length(plan)), plan
        )
        if seeds.randrange(500 * group.size) == group.rank:
            time.sleep(0.003 * random.random())
        # Ranks need not agree on which calls are asynchronous.
        if random.random() < 0.2:
            pending.append((step, call(*arguments, async_op=True), expected))
            finish(keep=random.randrange(4))
        else:
            check(step, call(*arguments), expected)
        if step % (calls // 10) == 0:
            finish()
            if group.rank == 0:
                print(f"{step} calls", flush=True)
            groups[1].close()
            groups[1] = group.split(group.rank % 2)
        if step in (calls // 5, calls):
            marks.append(usage(marks))
    for g in groups[1:]:
        g.close()
    return marks


def churn(group, count):
    """Makes, uses and closes groups. Returns the usage after a fifth of them, and after all."""
    marks = []
    for step in range(1, count + 1):
        with group.split(0, (group.rank + step) % group.size) as new:
            x = new.empty(1000, np.int64) if step % 10 == 0 else np.empty(1000, np.int64)
            x[:] = step
            new.send(x, (new.rank + 1) % new.size, async_op=True)
            assert new.recv(async_op=True).wait().data[-1] == step
            new.synchronize()
            assert new.allreduce(x, async_op=True).wait()[-1] == step * group.size
        if step in (count // 5, count):
            marks.append(usage(marks))
    return marks
