"""MPI as a backend. Every call that waits for a peer is nonblocking and polled, since a blocking
one spins and ignores signals. Importing this module starts MPI.
"""

import array
import collections
import itertools
import threading
import time
import zlib
from typing import Any

from mpi4py import MPI

from .._errors import BackendError, ConfigError
from .._native import core
from .._polling import nap, poll
from . import MAX_FRAME, Listener, Transport, absent

# MPI moves data only while it is polled, so a transfer keeps its core for this long.
_SPIN = 0.005
# And for this long a byte. A poll moves some 30 kB, so naps would slow a transfer to a few MB/s.
# Only a call's first exchange waits for a late rank, and that one is small.
_SPIN_PER_BYTE = 2e-7
_MAX_TAG = 32767  # the least that MPI promises

# What an unfinished request uses. MPI cannot cancel a collective or a send, so it is never freed.
_abandoned: list[object] = []


class _Private:
    """Our duplicate of a caller's communicator, shared by the groups that come from it."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.comm, request = comm.Idup()
        if not poll(request.Test, timeout, _SPIN):
            _abandoned.append((self.comm, request))
            raise absent([], timeout)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.users = 0

    def among(self, members: list[int], key: str, timeout: float) -> Any:
        """MPI has no nonblocking form of this, so a member that never comes ends the process."""
        seconds, tag = max(timeout, 10), zlib.crc32(key.encode()) % _MAX_TAG
        last_words = f"pgutils.TimeoutError: {absent([], seconds)}"
        everyone = self.comm.Get_group()
        chosen = everyone.Incl(members)
        try:
            return core.call_or_exit(
                lambda: self.comm.Create_group(chosen, tag), seconds, last_words
            )
        finally:
            chosen.Free()
            everyone.Free()


_last_tag = 0


def _fresh_tag(comm: Any, timeout: float) -> int:
    """Collective. A tag that none of these ranks has used for frames.

    MPI gives a new communicator the identity of a freed one, and with it any frame that came too
    late for that one's group.
    """
    global _last_tag
    highest = array.array("q", [_last_tag + 1])
    request = comm.Iallreduce(MPI.IN_PLACE, highest, MPI.MAX)
    if not poll(request.Test, timeout, _SPIN):
        _abandoned.append((request, highest))
        raise absent([], timeout)
    _last_tag = max(_last_tag, highest[0])
    return highest[0] % _MAX_TAG


class MpiBackend:
    name = "mpi"

    def __init__(self, private: _Private, members: list[int], key: str) -> None:
        self._private, self._members, self._key = private, members, key
        self.rank, self.size = members.index(private.comm.rank), len(members)
        self.job_rank = MPI.COMM_WORLD.rank
        self._exchanges = itertools.count()
        private.users += 1

    @classmethod
    def wrap(cls, comm: Any, timeout: float) -> "MpiBackend":
        return cls(_Private(comm, timeout), list(range(comm.size)), "")

    def exchange(self, data: bytes, timeout: float) -> list[bytes]:
        """By messages, so that a rank which does not come can be named."""
        comm, tag = self._private.comm, next(self._exchanges)
        sends = [comm.Isend(data, rank, tag) for rank in range(self.size) if rank != self.rank]
        parts: dict[int, bytes | bytearray] = {self.rank: data}
        receives, status = [], MPI.Status()

        def complete() -> bool:
            while message := comm.Improbe(MPI.ANY_SOURCE, tag, status):
                parts[status.source] = bytearray(status.Get_count())
                receives.append(message.Irecv(parts[status.source]))
            return len(parts) == self.size and MPI.Request.Testall(sends + receives)

        if not poll(complete, timeout):
            _abandoned.append((sends, receives))
            raise absent([rank for rank in range(self.size) if rank not in parts], timeout)
        return [bytes(parts[rank]) for rank in range(self.size)]

    def subset(self, members: list[int], key: str) -> "MpiBackend":
        return MpiBackend(self._private, [self._members[r] for r in members], f"{self._key}/{key}")

    def connect(self, leaders: list[int], timeout: float) -> Transport:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise ConfigError(
                "ranks without shared memory need MPI started with THREAD_MULTIPLE: "
                "leave mpi4py.rc.thread_level at 'multiple', or set PGUTILS_BACKEND=c10d"
            )
        try:
            frames = self._private.among(self._members, self._key, timeout)
            tag = _fresh_tag(frames, timeout)
            if self.rank not in leaders:
                return MpiTransport(frames, tag, None)
            firsts = [self._members[rank] for rank in leaders]
            return MpiTransport(
                frames, tag, self._private.among(firsts, self._key + "/leaders", timeout)
            )
        except MPI.Exception as error:
            raise BackendError(f"MPI could not make a communicator: {error}") from error

    def close(self) -> None:
        self._private.users -= 1
        if self._private.users == 0 and not MPI.Is_finalized():
            self._private.comm.Free()


def _layout(sizes: list[int]) -> tuple[list[int], list[int]]:
    return sizes, [0, *itertools.accumulate(sizes[:-1])]


class MpiTransport:
    def __init__(self, frames: Any, tag: int, leaders: Any) -> None:
        self._frames, self._tag, self._leaders = frames, tag, leaders
        self._request: Any = None
        self._started = self._spin = 0.0
        self._sends: collections.deque[tuple[Any, int, int]] = collections.deque()
        self._active = time.monotonic()
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="pgutils", daemon=True)

    def _begin(self, request: Any, size: int) -> None:
        self._request, self._started = request, time.monotonic()
        self._spin = _SPIN + size * _SPIN_PER_BYTE

    def allgather(self, send: memoryview, recv: memoryview, sizes: list[int]) -> None:
        part = send[: sizes[self._leaders.rank]]
        self._begin(
            self._leaders.Iallgatherv([part, MPI.BYTE], [recv, _layout(sizes), MPI.BYTE]), len(recv)
        )

    def alltoall(
        self, send: memoryview, send_sizes: list[int], recv: memoryview, recv_sizes: list[int]
    ) -> None:
        source, target = (
            [send, _layout(send_sizes), MPI.BYTE],
            [recv, _layout(recv_sizes), MPI.BYTE],
        )
        self._begin(self._leaders.Ialltoallv(source, target), max(len(send), len(recv)))

    def finish(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not self._request.Test():
            now = time.monotonic()
            if now >= end:
                return False
            nap(now - self._started, self._spin)
        self._request = None
        return True

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        self._thread.start()

    def send(self, rank: int, *parts: bytes | memoryview) -> None:
        frame = b"".join(parts)
        request = self._frames.Isend(frame, rank, self._tag)
        self._active = time.monotonic()
        if request.Test():
            self._listener.on_sent(rank, len(frame))
        else:
            self._sends.append((request, rank, len(frame)))

    def _reap(self) -> None:
        for _ in range(len(self._sends)):
            request, rank, size = send = self._sends.popleft()
            if request.Test():
                self._active = time.monotonic()
                self._listener.on_sent(rank, size)
            else:
                self._sends.append(send)

    def _serve(self) -> None:
        frame, status, receive = memoryview(bytearray(MAX_FRAME)), MPI.Status(), None
        try:
            while not self._closing:
                self._reap()
                receive = receive or self._frames.Irecv(frame, MPI.ANY_SOURCE, self._tag)
                if receive.Test(status):
                    self._listener.on_frame(status.source, frame[: status.Get_count()])
                    self._active = time.monotonic()
                else:
                    nap(time.monotonic() - self._active)
            if receive:
                receive.Cancel()
                if not poll(receive.Test, 1):
                    _abandoned.append(receive)
        except Exception as error:
            self._listener.on_error(error)

    def close(self) -> None:
        self._closing = True
        if self._thread.is_alive():
            self._thread.join(2)  # it may wait for a send under which a signal handler closes
        if self._sends or self._request is not None or self._thread.is_alive():
            _abandoned.append(self)
        elif not MPI.Is_finalized():
            self._frames.Free()
            if self._leaders is not None:
                self._leaders.Free()


# Communicators are unhashable, and many Python objects can stand for one, so its group is an
# attribute of the communicator itself.
_GROUP_KEY = MPI.Comm.Create_keyval()


def group_of(comm: Any) -> Any:
    return comm.Get_attr(_GROUP_KEY)


def remember(comm: Any, group: Any) -> None:
    comm.Set_attr(_GROUP_KEY, group)


def before_finalize(action: Any) -> None:
    """MPI deletes the attributes of COMM_SELF first when it ends, while it still works."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: action()), True)
