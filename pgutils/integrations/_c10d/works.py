"""c10d's Work and futures, for calls that have ended or run on the host."""

import contextlib
import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from ... import _errors
from ..._native import core
from .finishers import AnyOrder, Finisher
from .untraced import untraced

Timeout = datetime.timedelta | None


def _tensors_future(tensors: Sequence[torch.Tensor]) -> Future:
    """Its waiters' streams follow the stream on which it is completed."""
    return Future(devices=list({x.device for x in tensors if x.is_cuda}))


@untraced
class Work(dist.Work):
    """A call that has succeeded. c10d reads a wait of zero as one with no limit of its own."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: Timeout = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Future:
        future = _tensors_future(self._tensors)
        future.set_result(self._tensors)
        return future


@untraced
class HostWork(Work):
    """A queued call or a message. The first thread to see it end calls `then(result)`."""

    def __init__(
        self,
        tensors: list[torch.Tensor],
        native: core.Work,
        finisher: Finisher,
        then: Callable[[Any], None] | None = None,
    ) -> None:
        super().__init__(tensors)
        self._native, self._finisher, self._then = native, finisher, then
        self._lock = threading.Lock()  # never held while a future's callbacks run
        self._ended = False
        self._error: Exception | None = None
        self._outcome: Any = None
        self._promise: Future | None = None
        self._future: Future | None = None
        if then is not None:
            finisher.add(self, native)

    def finish(self, timeout: Timeout = None) -> None:
        """Raises only if the call goes on."""
        error = None
        try:
            self._outcome = self._native.wait(timeout or None)
        except _errors.TimeoutError as late:
            if timeout and not self._native.is_completed():
                raise
            # A receive that stayed posted would take a later message from its rightful owner.
            error = late if not timeout and self._native.cancel() else self._last_word()
        except Exception as failure:
            error = failure
        except BaseException:
            self._native.cancel()
            raise
        self._end(error)

    def _last_word(self) -> Exception | None:
        """A wait ran out, but the call has ended or matched since."""
        try:
            self._outcome = self._native.wait()
        except Exception as error:
            return error
        return None

    def _end(self, error: Exception | None) -> None:
        with self._lock:
            if self._ended:
                return
            if error is None and self._then is not None:
                try:
                    self._then(self._outcome)
                except Exception as failure:
                    error = failure
            self._ended, self._error, self._then = True, error, None
            promise, self._promise = self._promise, None
        if promise is not None:
            self._keep_promise(promise)

    def _keep_promise(self, promise: Future) -> None:
        if self._error is None:
            promise.set_result(self._tensors)
        else:
            promise.set_exception(self._error)

    def wait(self, timeout: Timeout = None) -> bool:
        self.finish(timeout)
        if self._future is not None:  # another thread may be about to complete it
            with contextlib.suppress(RuntimeError):
                self._future.wait()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._ended and self._native.is_completed():
            self.finish()
        return self._ended

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def _source_rank(self) -> int:
        self.wait()
        if self._outcome is None or not isinstance(self._finisher, AnyOrder):
            raise ValueError("only a receive has a source rank")
        return self._outcome.source

    source_rank = _source_rank

    def get_future(self) -> Future:
        with self._lock:
            if self._future is not None:
                return self._future
            promise = _tensors_future(self._tensors)
            # set_exception stores the error as a value, which C++ waiters such as DDP would take
            # for the result. One that a callback raises is an error to them too.
            future = self._future = promise.then(lambda kept: kept.value())
            if self._ended:
                self._keep_promise(promise)  # the caller has added no callback yet
                return future
            self._promise = promise
        self._finisher.add(self, self._native)
        return future


@untraced
class Batch(Work):
    """The calls of one coalescing block."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__([x for work in works for x in work._tensors])
        self._works = works

    def wait(self, timeout: Timeout = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> Exception | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> Future:
        self.wait()
        return super().get_future()
