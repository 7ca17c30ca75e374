"""The exception classes."""

import builtins
from collections.abc import Iterable


class Error(RuntimeError):
    """Base class of the errors of pgutils. `ranks` lists the ranks at fault, if any are known."""

    __module__ = "pgutils"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = list(ranks)


class MismatchError(Error):
    """Ranks disagree on a call. On the CPU nothing was written, and the group is still usable."""

    __module__ = "pgutils"


class PeerError(Error):
    """A peer died, exited, closed or aborted while it was needed. The group is broken."""

    __module__ = "pgutils"


class TimeoutError(Error, builtins.TimeoutError):
    """The deadline passed. `ranks` are those that never came."""

    __module__ = "pgutils"


class BackendError(Error):
    """MPI, gloo, NCCL or CUDA failed. The group is broken."""

    __module__ = "pgutils"


class ConfigError(Error):
    """The launcher, a variable or a missing package stands in the way."""

    __module__ = "pgutils"
