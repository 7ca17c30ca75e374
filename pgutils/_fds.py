"""Passing file descriptors between the ranks of a host.

The sockets have abstract names, so nothing is left on disk. Anyone may connect to one, so a
descriptor goes only to a process of the same user that shows a token sent over the group.
"""

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import struct
import threading
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ._group import Group

_TOKEN_BYTES = 32
_FETCH_SECONDS = 20.0  # the server is known to be running, so this is only a bound
_MOST_WAITING = 600  # connections yet to show a token; above the most ranks on a host

# socket.send_fds and recv_fds drop their flags, so the control message is packed here.
_RIGHTS = socket.SOL_SOCKET, socket.SCM_RIGHTS
_DESCRIPTOR = struct.Struct("i")


class Ticket(NamedTuple):
    name: str
    token: str


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", raw)
    return pid, uid


def is_own_user(connection: socket.socket) -> bool:
    return peer_credentials(connection)[1] == os.geteuid()


class Offer:
    """Hands a descriptor, which it does not own, to whoever shows its ticket."""

    def __init__(self) -> None:
        self.ticket = Ticket(
            f"pgutils-{secrets.token_hex(16)}", secrets.token_hex(_TOKEN_BYTES // 2)
        )
        self._thread: threading.Thread | None = None
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._listener.bind("\0" + self.ticket.name)
            self._listener.listen(_MOST_WAITING)
        except OSError:
            self._listener.close()
            raise

    def serve(self, fd: int) -> None:
        self._stop = os.eventfd(0)
        thread = threading.Thread(target=self._serve, args=[fd], name="pgutils", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            os.close(self._stop)
            raise OSError(str(error)) from error
        self._thread = thread

    def _serve(self, fd: int) -> None:
        """Never waits for any one client, so a stranger cannot hold up the ranks."""
        waiting: dict[socket.socket, None] = {}  # oldest first

        def drop(connection: socket.socket) -> None:
            del waiting[connection]
            selector.unregister(connection)
            connection.close()

        def accept() -> None:
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            waiting[connection] = None
            selector.register(connection, selectors.EVENT_READ)
            if not is_own_user(connection):
                drop(connection)

        def answer(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):
                if hmac.compare_digest(
                    connection.recv(2 * _TOKEN_BYTES), self.ticket.token.encode()
                ):
                    control = [(*_RIGHTS, _DESCRIPTOR.pack(fd))]
                    connection.sendmsg([b"+"], control, socket.MSG_NOSIGNAL)
            drop(connection)

        self._listener.setblocking(False)
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stop, selectors.EVENT_READ)
            while self._stop not in (ready := [key.fileobj for key, _ in selector.select()]):
                for connection in [c for c in waiting if c in ready]:
                    answer(connection)
                try:
                    accept()
                    crowded = len(waiting) > _MOST_WAITING
                except BlockingIOError:
                    crowded = False
                except OSError:  # out of descriptors
                    crowded = True
                if crowded and waiting:
                    drop(next(iter(waiting)))
            for connection in list(waiting):
                drop(connection)

    def close(self) -> None:
        if self._thread is not None:
            os.eventfd_write(self._stop, 1)
            self._thread.join()
            os.close(self._stop)
            self._thread = None
        self._listener.close()


def fetch(ticket: Ticket) -> int:
    """The descriptor on offer. Raises OSError."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        # Unlike settimeout, this lets connect wait for room in a full backlog.
        limit = struct.pack("ll", int(_FETCH_SECONDS), 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        connection.settimeout(None)
        connection.connect("\0" + ticket.name)
        connection.settimeout(_FETCH_SECONDS)
        if not is_own_user(connection):
            raise PermissionError("the peer runs as another user")
        connection.send(ticket.token.encode(), socket.MSG_NOSIGNAL)
        room = socket.CMSG_LEN(_DESCRIPTOR.size)
        _, control, _, _ = connection.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, data in control:
        if (level, kind) == _RIGHTS and len(data) == _DESCRIPTOR.size:
            return _DESCRIPTOR.unpack(data)[0]
    raise ConnectionError("the peer gave no descriptor, or this process has none to spare")


def share_fds(group: "Group", fd: int | None) -> list[int | None]:
    """Collective. The descriptors that the ranks which share memory with this one passed, in order.

    This rank's entry is `fd` itself, and the caller closes the others. If it fails on any rank of
    the group, all raise OSError.
    """
    fetched: dict[int, int] = {}
    ticket = problem = None
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as on_failure:
        try:
            if fd is not None:
                offer = cleanup.enter_context(contextlib.closing(Offer()))
                offer.serve(fd)
                ticket = offer.ticket
        except OSError as error:
            problem = str(error)
        tickets = group._gather_as("set-up", ticket)
        try:
            for rank in group._sharing:
                if rank != group.rank and (offered := tickets[rank]) is not None:
                    fetched[rank] = fetch(offered)
                    on_failure.callback(os.close, fetched[rank])
        except OSError as error:
            problem = str(error)
        for rank, theirs in enumerate(group._gather_as("set-up", problem)):
            if theirs is not None:
                raise OSError(f"rank {rank} could not exchange descriptors: {theirs}")
        on_failure.pop_all()
    return [fd if rank == group.rank else fetched.get(rank) for rank in group._sharing]
