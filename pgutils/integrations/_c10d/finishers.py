"""Threads that end a group's works, so that their outputs and futures need no caller."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from ..._native import core

_TICK = 0.1  # seconds between two looks at the deadlines of receives


class Unfinished(Protocol):
    def finish(self) -> None:
        """Waits for the call, and then runs whatever callbacks its future has."""


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="pgutils-futures", daemon=True)
    thread.start()
    return thread


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()


class InOrder:
    """For collectives, which end in the order of their calls."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Unfinished | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, work: Unfinished, native: core.Work) -> None:
        if threading.current_thread() is self._thread:
            return work.finish()  # the callback that we are in may wait for this future
        with self._lock:
            if self._thread is None:
                self._thread = _start(self._serve)
            self._queue.put(work)

    def _serve(self) -> None:
        while (work := self._queue.get()) is not None:
            work.finish()
            del work  # or its tensors would live until the next call

    def join(self) -> None:
        """Once the group is closed. A thread still in torch's C++ at exit aborts the process."""
        if (thread := self._thread) is not None:
            self._queue.put(None)
            _join([thread])
            self._thread = None


class AnyOrder:
    """For messages. No thread waits for one: they take those that have ended.

    A callback may wait for another message's future, so a thread that takes a work leaves one idle.
    """

    def __init__(self) -> None:
        self._ended: queue.SimpleQueue[Unfinished | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._pending: dict[Unfinished, tuple[core.Work, float]] = {}  # with its deadline
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._next_look = 0.0

    def add(self, work: Unfinished, native: core.Work) -> None:
        patience = native._patience()
        deadline = math.inf if patience is None else time.monotonic() + patience
        with self._lock:
            self._pending[work] = native, deadline
            self._keep_one_idle()
        native.add_done_callback(lambda _: self._ended.put(work))

    def _keep_one_idle(self) -> None:
        if not self._idle and self._pending:
            self._idle = 1
            self._threads = [*filter(threading.Thread.is_alive, self._threads), _start(self._serve)]

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if not self._finish(self._ended.get(timeout=_TICK)):
                    return
            self._expire()

    def _finish(self, work: Unfinished | None) -> bool:
        """False if this thread is no longer needed."""
        with self._lock:
            self._idle -= 1
            if work is None:
                return False
            self._pending.pop(work, None)
            self._keep_one_idle()
        work.finish()
        with self._lock:
            if self._idle >= 2:
                return False
            self._idle += 1
        return True

    def _expire(self) -> None:
        with self._lock:
            if (now := time.monotonic()) < self._next_look:
                return
            self._next_look = now + _TICK
            late = [native for native, deadline in self._pending.values() if deadline < now]
        for native in late:
            native._expire()

    def join(self) -> None:
        """As `InOrder.join`."""
        with self._lock:
            pending, self._pending = self._pending, {}
            threads, self._threads = self._threads, []
        for work in pending:
            work.finish()
        for _ in threads:
            self._ended.put(None)
        _join(threads)


Finisher = InOrder | AnyOrder
