"""PgHelper and pgcheck: the calling convention of TensorRT-LLM's process-group helper."""

import inspect
import linecache
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from . import _config
from ._errors import BackendError, Error, TimeoutError
from ._group import Group
from ._native import core
from ._polling import poll

T = TypeVar("T")


def _flat(x: Any, writes: bool) -> Any:
    if writes and (x is None or isinstance(x, int | float | complex | list | tuple | np.generic)):
        raise TypeError(
            f"a {type(x).__name__} cannot be written in place: pass a tensor or an array"
        )
    _, shape, _, address, _, owner = core.inspect(x)
    if len(shape) == 1:
        return owner if hasattr(owner, "shape") else x
    if not hasattr(owner, "reshape"):
        raise ValueError(f"a {type(x).__name__} of shape {shape} is not flat: pass one of one dim")
    flat = owner.reshape(-1)
    if writes and 0 not in shape and core.inspect(flat)[3] != address:
        raise ValueError("the output cannot be viewed as flat: pass a contiguous buffer")
    return flat


def _timeout(options: Any) -> float:
    """Negative for the group's own."""
    seconds = options.timeout.total_seconds() if options is not None else -1
    return seconds if seconds > 0 else -1


class PgHelper:
    """Calls on flat buffers, with outputs from the caller.

    `pg` is a c10d group, an MPI communicator or a `Group`. `options` is a c10d options object,
    whose op and timeout count.
    """

    __module__ = "pgutils"

    def __init__(self, pg: Any) -> None:
        self._group = Group(pg)

    def _gather(self, name: str, input: Any, output: Any, sizes: Any, options: Any) -> Any:
        asynchronous = name == "allgather"
        try:
            source, target, timeout = _flat(input, False), _flat(output, True), _timeout(options)
            if sizes is None and not asynchronous:
                raise TypeError("sizes must be a list of integers, not None")
        except (TypeError, ValueError, AttributeError) as error:
            self._group._refuse(name, error, asynchronous)
            raise
        return self._group._call(
            name, source, target, sizes=sizes, timeout=timeout, async_op=asynchronous
        )

    def allgather(self, input: Any, output: Any, options: Any = None) -> core.Work:
        """Starts to fill `output` with every rank's `input`."""
        return self._gather("allgather", input, output, None, options)

    def allgatherv(
        self, input: Any, output: Any, sizes: Sequence[int], options: Any = None
    ) -> bool:
        """Fills `output` with `sizes[r]` elements from each rank r, and returns True."""
        self._gather("allgatherv", input, output, sizes, options)
        return True

    def allreduce(self, input: Any, options: Any = None) -> core.Work:
        """Starts to reduce `input` in place."""
        try:
            op, timeout = getattr(options, "reduceOp", "sum"), _timeout(options)
        except AttributeError as error:
            self._group._refuse("allreduce", error, True)
            raise
        return self._group._call("allreduce", input, input, op=op, timeout=timeout, async_op=True)

    def send(self, input: Any, dst: int, tag: int) -> core.Work:
        """Starts to send `input`."""
        return self._group.send(input, dst, tag, async_op=True)

    def recv(self, output: Any, src: int, tag: int) -> core.Work:
        """Starts to receive into `output`."""
        if output is None:
            raise TypeError("output must be a buffer, not None: Group.recv can allocate one")
        return self._group.recv(output, src, tag, async_op=True)


def _source_text(frame: FrameType) -> str:
    """The text of the call that `frame` is making."""
    span = inspect.getframeinfo(frame, 0).positions
    if span is None or span.lineno is None or span.end_lineno is None:
        return "pgcheck(...)"
    name = frame.f_code.co_filename
    lines = [linecache.getline(name, n).encode() for n in range(span.lineno, span.end_lineno + 1)]
    lines[-1] = lines[-1][: span.end_col_offset]
    lines[0] = lines[0][span.col_offset :]
    return " ".join(line.decode(errors="replace").strip() for line in lines) or "pgcheck(...)"


def _wait(op: Any) -> str | None:
    """What is wrong, if it does not raise."""
    if op is None or op is False:
        return f"it gave {op}"
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(op, mpi.Request):
        timeout = _config.timeout_or_default()
        if not poll(op.Test, timeout, spin=0.001):
            raise TimeoutError(f"the MPI request is not complete after {timeout:g} s")
    elif op is not True and op.wait() is False and not isinstance(op, core.Work):
        return "the work was aborted"
    return None


def pgcheck(op: T, info: object = None) -> T:
    """Waits for our `Work`, a c10d `Work` or an mpi4py `Request`, and returns it. True passes.

    None, False and a failed wait raise an `Error` with the caller's file and line, and `info` or
    else the text of the call.
    """
    if not (op is None or isinstance(op, bool) or hasattr(op, "wait")):
        raise TypeError(f"pgcheck takes a work, a request or a bool, not {type(op).__name__}")
    cause = None
    try:
        problem = _wait(op)
    except Exception as error:
        cause, problem = error, f"{type(error).__name__}: {error}"
    if problem is None:
        return op
    frame = sys._getframe(1)
    what = _source_text(frame) if info is None else info
    text = f"{frame.f_code.co_filename}:{frame.f_lineno}: {what} failed: {problem}"
    if isinstance(cause, Error):
        raise type(cause)(text, cause.ranks) from cause
    raise (Error if cause is None else BackendError)(text) from cause
