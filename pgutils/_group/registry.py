"""The open groups of this process, and their end."""

import atexit
import contextlib
import functools
import inspect
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from .._bootstrap import launcher
from .._config import log
from .._errors import Error, TimeoutError


class Member(Protocol):
    """What the registry needs of a group."""

    backend: str
    local_size: int
    _name: str
    _oversubscribed: bool
    _serves_torch: bool
    _of_job: bool

    @property
    def timeout(self) -> float: ...

    def _check(self) -> None: ...

    def _end(self, exit_error: str) -> None: ...


# In the order made, which is the same on ranks that have groups in common.
open_groups: dict[int, Member] = {}
# Run at exit after the groups are closed.
exit_hooks: list[Callable[[], None]] = []
exiting = False

os.register_at_fork(after_in_child=open_groups.clear)


def watch_exit() -> None:
    """From now on, this process closes its groups at exit, and ends its MPI job on an error."""
    _watch_exit(os.getpid())


def groups() -> list[Member]:
    """A copy, since other threads may make and close groups meanwhile."""
    return list(open_groups.values())


def ranks_on_this_host(job: int) -> int:
    """Of all this process's groups, as far as is known. Only job 0 has a launcher to ask."""
    launched = None
    if job == 0 and (started := launcher.detect()).one_host:
        launched = started.size
    return max([launched or 1, *(group.local_size for group in groups())])


def add(group: Member) -> None:
    watch_exit()
    open_groups[id(group)] = group


def close_all(exit_error: str = "", *, spare_torchs: bool = False) -> None:
    """Closes every group, newest first, even if one raises."""
    with contextlib.ExitStack() as stack:
        for group in groups():
            if not (spare_torchs and group._serves_torch):
                stack.callback(group._end, exit_error)


def close_mpi_groups() -> None:
    for group in reversed(groups()):
        if group.backend == "mpi":
            group._end("")


def describe_exception(error: BaseException) -> str:
    """What peers are told of a rank that ends on this error."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def _uncaught() -> str:
    """The error that is ending the program, if any."""
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error is None or traceback is None:
        return ""
    # pytest, IPython and others set these too, for errors that they caught below the first frame.
    frame = traceback.tb_frame
    resumable = inspect.CO_GENERATOR | inspect.CO_COROUTINE  # such frames forget their callers
    caught = frame.f_back is not None or frame.f_code.co_flags & resumable
    at_pythons_prompt = hasattr(sys, "ps1") and (sys.flags.inspect or sys.argv[:1] in ([""], ["-"]))
    return "" if caught or at_pythons_prompt else describe_exception(error)


def running_mpi_job() -> Any:
    """mpi4py's MPI module, if it is running with more than one rank. It never starts MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return mpi
    return None


def _abort_mpi() -> None:
    """Ends an MPI job, whose other ranks would otherwise keep this one in MPI_Finalize."""
    if mpi := running_mpi_job():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        mpi.COMM_WORLD.Abort(1)


def _limit_finalize() -> None:
    """MPI_Finalize waits for all ranks, rightly so unless the job has given up on some already.

    mpi4py calls it after the interpreter has gone, where only a signal can end it.
    """
    for group in groups() if running_mpi_job() else ():
        try:
            group._check()
        except Error as error:
            if isinstance(error, TimeoutError) and group._of_job and group.timeout < math.inf:
                seconds = math.ceil(min(max(group.timeout, 10), 1e9))
                log.warning(
                    "ranks %s timed out, so SIGALRM ends the job unless all ranks exit within %d s."
                    " To wait for them however long, call pgutils.shutdown() first",
                    error.ranks,
                    seconds,
                )
                signal.alarm(seconds)
                return


def _at_exit(pid: int, only_on_error: bool = False) -> None:
    exit_error = _uncaught()
    if pid != os.getpid() or (only_on_error and not exit_error):
        return
    global exiting
    exiting = True
    try:
        if not exit_error:
            _limit_finalize()
        close_all(exit_error)
    finally:
        if exit_error:
            _abort_mpi()
        for hook in exit_hooks:
            hook()


@functools.cache
def _watch_exit(pid: int) -> None:
    atexit.register(_at_exit, pid)
    # atexit runs only after the program's threads have ended, and one may be waiting for a peer.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(_at_exit, pid, True)  # type: ignore[attr-defined]
    # A forked multiprocessing child skips atexit.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process() is not None:
        util.Finalize(None, _at_exit, [pid], exitpriority=0)
