"""Where the processes of `connect` find each other, and how each gets its rank to itself."""

import errno
import hashlib
import itertools
import json
import os
import socket
import time
import urllib.parse
from typing import Any

import torch.distributed as dist

from .._errors import BackendError, ConfigError, Error
from .._native import core
from .._os.polling import poll
from .backend import absent
from .c10d import C10dBackend, serve_store
from .rendezvous import reach
from .roll_call import LINGER, ask
from .store_arbiter import StoreArbiter

_NO_ANSWER = "rank 0 should listen there"
_PROBE_SECONDS = 3.0  # for whatever has rank 0's port to answer as a store

# They last as long as the process: other groups may meet there, and `shrink` decides there.
_servers: dict[tuple[int, str, int], Any] = {}  # by process, host and port


def _tcp_store(host: str, port: int, rank: int, size: int, timeout: float) -> Any:
    place = core.this_process(), host, port
    if rank == 0 and place not in _servers:
        try:
            _servers[place] = serve_store(host, port, size)
        except (OSError, dist.DistError) as error:
            # It may be the store of another group, or of a process that also claims rank 0.
            try:
                if getattr(error, "errno", None) == errno.EADDRINUSE or "EADDRINUSE" in str(error):
                    return reach(host, port, size, min(timeout, _PROBE_SECONDS), _NO_ANSWER)
            except Error:
                pass
            raise ConfigError(
                f"rank 0 cannot listen at {host}:{port}: name its host and a free port ({error})"
            ) from error
    return reach(host, port, size, timeout, _NO_ANSWER)


def open_store(address: Any, rank: int, size: int, timeout: float) -> Any:
    if isinstance(address, dist.Store):
        return address
    if not isinstance(address, str):
        raise TypeError(f"address must be a str or a torch Store, not {type(address).__name__}")
    if address.startswith("file:///"):
        path = address.removeprefix("file://")
        try:
            # Left to itself, the store waits minutes for a folder that does not exist.
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            return ask(dist.FileStore, path, timeout=timeout)
        except OSError as error:
            raise ConfigError(f"cannot meet at {address}: {error.strerror}") from error
    try:
        url = urllib.parse.urlsplit(address)
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not (host and port and address.lower().rstrip("/") == f"tcp://{url.netloc}".lower()):
        raise ValueError(
            f'address={address!r} is not valid: use "tcp://host:port" or "file:///path"'
        )
    return _tcp_store(host, port, rank, size, timeout)


def _claim(arbiter: StoreArbiter, me: list[Any], rank: int, size: int, timeout: float) -> Any:
    """What this process makes of an attempt: everyone's claims, or why there is no group."""
    first, its_size = json.loads(arbiter.put("size", json.dumps([me[1], size]).encode()))
    if its_size != size:
        return {"conflict": f"{first} says that size is {its_size}, and {me[1]} that it is {size}"}
    holder = json.loads(arbiter.put(str(rank), json.dumps(me).encode()))
    if holder != me:
        return {"conflict": f"both {holder[1]} and {me[1]} claim rank {rank}", "ranks": [rank]}
    claims: list[Any] = []

    def complete() -> bool:
        while len(claims) < size and (claim := arbiter.get(str(len(claims)))):
            claims.append(json.loads(claim))
        return len(claims) == size or bool(arbiter.get("verdict"))

    poll(complete, timeout)
    if len(claims) == size:
        return {"claims": claims}
    return {"ranks": [r for r in range(size) if not arbiter.get(str(r))], "timeout": timeout}


def meet(
    store: Any, name: str, rank: int, size: int, timeout: float, open_jobs: set[int]
) -> tuple[C10dBackend, int]:
    """The backend of the processes that have met under that name, and a number for their job.

    A name's attempts are numbered. Each ends in one verdict, and a process goes to the first that
    has none. So one that failed can be tried again, and so can one whose groups are closed.
    """
    me = [core.this_process(), f"pid {os.getpid()} on {socket.gethostname()}"]
    group = f'group "{name}"' if name else "the group with no name"
    for number in itertools.count():
        prefix = f"pgutils/connect/{name!r}/{number}"
        arbiter = StoreArbiter(store, prefix, timeout, "It is the store that connect() was given.")
        if (past := arbiter.get("verdict")) is None:
            break
        claims = json.loads(past).get("claims")
        if claims and (me not in claims or _job_of(prefix, claims) in open_jobs):
            raise ConfigError(
                f"{group} has been made here already, by {claims[0][1]} and {len(claims) - 1} "
                "more: give each group a name of its own, and each process a rank of its own. "
                "A file that an earlier run has left can be removed",
                [rank],
            )
    mine = _claim(arbiter, me, rank, size, timeout)
    try:
        verdict = json.loads(arbiter.put("verdict", json.dumps(mine).encode()))
    except BackendError:
        if "conflict" not in mine:
            raise
        verdict = mine
    if "conflict" in mine:  # the others may have met without this process
        verdict = mine
    if "claims" in verdict:
        backend = C10dBackend(dist.PrefixStore(f"{prefix}/group", store), rank, size, rank)
        return backend, _job_of(prefix, verdict["claims"])
    time.sleep(LINGER)
    if "conflict" in verdict:
        raise ConfigError(f"in {group}, {verdict['conflict']}", verdict.get("ranks", ()))
    raise absent(verdict["ranks"], verdict["timeout"])


def _job_of(prefix: str, claims: list[Any]) -> int:
    return int.from_bytes(hashlib.blake2b(repr((prefix, claims)).encode(), digest_size=8).digest())
