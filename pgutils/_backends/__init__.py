"""What pgutils needs from torch.distributed or MPI: finding peers, and moving bytes between hosts.

A backend never reduces, and is given only buffers of ours, so results are the same on all.
"""

from typing import Protocol, runtime_checkable

from .._errors import TimeoutError


class Listener(Protocol):
    """Called from a transport's own threads."""

    def expects_frames(self) -> bool: ...

    def on_frame(self, source: int, frame: memoryview) -> None:
        """`frame` is valid only during the call."""

    def on_sent(self, rank: int, size: int) -> None: ...

    def on_lost(self, rank: int) -> None: ...

    def on_error(self, error: Exception) -> None:
        """No more frames will come."""


class Transport(Protocol):
    """Private connections among a group's ranks.

    Only the leaders, one rank for each host, make exchanges, and one at a time. Sizes are bytes,
    and parts lie end to end.
    """

    def allgather(self, send: memoryview, recv: memoryview, sizes: list[int]) -> None:
        """Starts an exchange. This leader's part starts `send`, which is as long as `recv`."""

    def alltoall(
        self, send: memoryview, send_sizes: list[int], recv: memoryview, recv_sizes: list[int]
    ) -> None:
        """Starts an exchange."""

    def finish(self, seconds: float) -> bool:
        """Waits at most that long for the exchange, and tells whether it is complete."""

    def listen(self, listener: Listener) -> None: ...

    def send(self, rank: int, *parts: bytes | memoryview) -> None:
        """Starts to send a copy of the parts, as one frame. Frames to a rank keep their order."""

    def close(self, drained: bool) -> None:
        """Unless it is `drained`, a peer may have sent, or may yet send, what was not received."""


@runtime_checkable
class Swapper(Protocol):
    """A transport whose exchanges are slow enough that sparing one is worth a call of its own."""

    swaps: bool  # the same on all ranks, and true only for two hosts

    def swap(self, send: memoryview, recv: memoryview) -> None:
        """Starts an exchange. Each host's `send`, of any length, starts its half of `recv`."""


class Backend(Protocol):
    name: str
    rank: int
    size: int
    job_rank: int

    def exchange(self, data: bytes, timeout: float) -> list[bytes]:
        """Each rank's data. For set-up only: it is slow."""

    def subset(self, members: list[int], key: str) -> "Backend":
        """A backend for some of these ranks, which pass the same new key. It cannot `exchange`."""

    def connect(self, leaders: list[int], timeout: float) -> Transport:
        """Collective, among ranks that have just met."""

    def close(self, drained: bool = True) -> None:
        """It is not `drained` after a set-up that failed, in which peers may yet send."""


# The longest frame: one record of a message, and the heads before it.
MAX_FRAME = (1 << 20) + 4096


def absent(ranks: list[int], timeout: float) -> TimeoutError:
    """The error for ranks that did not come to a set-up. Empty if it cannot be told which."""
    who = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "other ranks"
    return TimeoutError(
        f"waited {timeout:g} s for {who} to join a new group. Making one is collective: every "
        "member must call init(), or wrap the same group for the first time, together",
        ranks,
    )
