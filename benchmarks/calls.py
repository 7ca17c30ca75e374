"""Pending messages, objects and coalescing: `python benchmarks/calls.py [--ranks N] [PART ...]`.

Each case stands beside what it should cost. All results are checked, outside the timed part.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import pgutils.testing

Row = tuple[str, float, float]  # the case, its seconds, and those that it is compared with
FEW = 10_000


def _pending(group: pgutils.Group, case: str, count: int) -> float:
    """Seconds for rank 0 to take `count` messages from each other rank."""
    senders, numbers = range(1, group.size), range(count)
    if case == "source by source":
        wanted = [(src, 0, number) for src in reversed(senders) for number in numbers]
    else:
        wanted = [(src, number, number) for number in reversed(numbers) for src in senders]
    posted, got = case == "receives posted in reverse", []
    group.barrier()
    start = time.perf_counter()
    if group.rank == 0 and posted:
        works = [group.recv(None, src, tag, async_op=True) for src, tag, _ in wanted]
    group.barrier()
    for number in numbers if group.rank else ():
        group.send(np.array(number), 0, 0 if case == "source by source" else number)
    group.barrier()
    if group.rank == 0 and posted:
        got = [work.wait().data for work in works]
    elif group.rank == 0:
        got = [group.recv(None, src, tag).data for src, tag, _ in wanted]
    seconds = time.perf_counter() - start
    assert group.rank or got == [number for *_, number in wanted]
    return seconds


def pending(group: pgutils.Group) -> Iterator[Row]:
    """100,000 messages from each sender, beside 10,000"""
    # As timeit does. A full collection walks all of torch, and the best of few short runs has none.
    gc.disable()
    for case in ("source by source", "tags in reverse", "receives posted in reverse"):
        many, few = (min(_pending(group, case, n) for _ in range(3)) for n in (10 * FEW, FEW))
        yield case, many, few
    gc.enable()


def _side_by_side(group: pgutils.Group, calls: int, *cases: Callable[[], Any]) -> list[float]:
    """Each case's median seconds a call, on the slowest rank. Their batches take turns."""
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(15):
        for case, seconds in zip(cases, times, strict=True):
            case()
            group.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                case()
            seconds.append(group.allreduce((time.perf_counter() - start) / calls, "max"))
    return [statistics.median(seconds) for seconds in times]


def objects(group: pgutils.Group) -> Iterator[Row]:
    """A dict of 16 MiB, beside one such tensor into an `out` that is reused"""
    x = torch.arange(4 << 20, dtype=torch.float32)
    out = x.clone()

    def message(send: Callable[[], Any], receive: Callable[[], Any]) -> Any:
        got = send() if group.rank == 0 else receive().data if group.rank == 1 else None
        group.barrier()
        return got

    for count in (1, 16, 256):
        parts = {f"part {number}": part.clone() for number, part in enumerate(x.chunk(count))}
        for name, ours, plain in [
            (
                "send_object",
                lambda parts=parts: message(lambda: group.send_object(parts, 1), group.recv_object),
                lambda: message(lambda: group.send(x, 1), lambda: group.recv(out)),
            ),
            (
                "broadcast_object",
                lambda parts=parts: group.broadcast_object(parts),
                lambda: group.broadcast(out),
            ),
        ]:
            got = ours()
            assert group.rank != 1 or torch.equal(torch.cat(list(got.values())), x)
            del got
            dicts, tensor = _side_by_side(group, 4, ours, plain)
            yield f"{name}, {count} of {16384 // count:,} KiB", dicts, tensor
    assert torch.equal(out, x)


def coalesced(group: pgutils.Group) -> Iterator[Row]:
    """100 buffers in one call, beside one of them alone"""
    for kind, make in [("tensors", torch.full), ("arrays", lambda *a: np.float32(np.full(*a)))]:
        for count in (2, 16, 256):
            buffers = [make((count,), float(group.rank + number)) for number in range(100)]
            whole = make((100 * count,), 0.0)
            together, alone, joined = _side_by_side(
                group,
                300,
                lambda buffers=buffers: group.allreduce_coalesced(buffers, "max"),
                lambda x=buffers[0]: group.allreduce(x, "max"),
                lambda x=whole: group.allreduce(x, "max"),
            )
            assert all((x == group.size - 1 + number).all() for number, x in enumerate(buffers))
            yield f"{kind} of {4 * count} B", together, alone
            yield f"one of {400 * count:,} B", joined, alone


PARTS = {part.__name__: part for part in (pending, objects, coalesced)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--ranks", type=int, default=3)
    args = parser.parse_args()
    if args.ranks < 2 or not set(args.parts) <= set(PARTS):
        parser.error(f"use two ranks or more, and parts among {', '.join(PARTS)}")
    parts = [PARTS[name] for name in args.parts or PARTS]
    tables = pgutils.testing.run(
        lambda world: [list(part(world)) for part in parts], args.ranks, timeout=600
    )[0]
    for part, rows in zip(parts, tables, strict=True):
        print(f"\n| {part.__doc__} | µs | Beside | Ratio |\n|---|--:|--:|--:|")
        for case, ours, other in rows:
            print(f"| {case} | {ours * 1e6:,.1f} | {other * 1e6:,.1f} | {ours / other:.2f} |")


if __name__ == "__main__":
    main()
