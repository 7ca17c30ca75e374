"""Settling a new group's topology: who shares memory, and what all ranks must decide alike."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import _config
from .._config import log
from .._errors import BackendError, ConfigError, Error
from .._native import core
from .._os import fds, memfd
from . import cores
from .bootstrap import Bootstrap

# Raised with any change to the shared segment, the frames, this exchange, or a rule by which ranks
# choose alike.
_PROTOCOL = 6
# How `pgutils status` knows a segment, and its version, among a process's descriptors.
SEGMENT_NAME = f"pgutils-group-{_PROTOCOL}"


@dataclasses.dataclass(frozen=True)
class Topology:
    rank: int
    job_ranks: list[int]
    members: list[tuple[int, int, int, str]]  # each rank's token, job rank, pid and host's name
    hosts: list[str]  # each rank's host
    leaders: list[int]  # for each rank, the first of those that it shares memory with
    mapping: core.SharedMemory
    oversubscribed: bool  # the ranks outnumber their cores
    reproducible: bool
    kernels: bool
    oneshot_max: int
    message_cost: int | None  # between hosts, if it has been measured
    notes: list[str]  # why ranks of one host do not share memory

    @functools.cached_property
    def sharing(self) -> list[int]:
        """The ranks that share memory with this one, itself included."""
        return [r for r, leader in enumerate(self.leaders) if leader == self.leaders[self.rank]]

    @functools.cached_property
    def on_host(self) -> list[int]:
        """The ranks on this one's host, itself included."""
        return [r for r, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    @property
    def all_share(self) -> bool:
        return len(self.sharing) == len(self.leaders)


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _network_namespace() -> int:
    try:
        return os.stat("/proc/thread-self/ns/net").st_ino
    except OSError:
        return 0


def _hello(job_rank: int, reproducible: bool, share: bool) -> dict[str, Any]:
    machine = _read("/proc/sys/kernel/random/boot_id")
    name = socket.gethostname()
    host = _config.host_id() or f"{name} {machine}"
    return {
        "job_rank": job_rank,
        "member": [core.this_process(), job_rank, os.getpid(), _config.host_id() or name],
        "host": host,
        "machine": machine,
        # An abstract socket reaches no further than this.
        "domain": f"{host} {machine} {_network_namespace()} {os.geteuid()}",
        "cpus": core.allowed_cpus(),
        "reproducible": reproducible,
        "kernels": _config.kernels(),
        "no_sharing": None if share and _config.shared_memory() else "shared memory is turned off",
    }


def _gather(peers: Bootstrap, make: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """Each rank's fields. If one cannot make its own, all raise."""
    failure = None
    try:
        fields = make()
    except (Error, ValueError) as error:
        failure, fields = error, {"error": str(error)}
    everyone = [
        json.loads(raw) for raw in peers.exchange(json.dumps({**fields, "v": _PROTOCOL}).encode())
    ]
    if failure is not None:
        raise failure
    for rank, theirs in enumerate(everyone):
        if theirs.get("v") != _PROTOCOL:
            raise ConfigError(
                f"rank {rank} runs another version of pgutils: install the same", [rank]
            )
        if "error" in theirs:
            raise ConfigError(f"rank {rank} could not join: {theirs['error']}", [rank])
    return everyone


def _map_segment(
    offer: fds.Offer | None, invitation: fds.Invitation, size: int, peers: Bootstrap
) -> core.SharedMemory:
    """The first rank of a host makes the segment, and the others fetch it."""
    fd = memfd.sealed_memory(size, SEGMENT_NAME) if offer else fds.fetch(invitation, peers.timeout)
    mapping = core.SharedMemory(fd, size)
    mapping.claim(peers.rank)
    if offer:
        offer.serve(fd)
    return mapping


def _segment_alone(size: int, rank: int) -> core.SharedMemory:
    """It is a file only so that `pgutils status` can see it, and the group works without."""
    needed = core.segment_bytes(1, size)
    try:
        mapping = core.SharedMemory(memfd.sealed_memory(needed, SEGMENT_NAME), needed)
        mapping.claim(rank)
    except (OSError, Error):
        return core.SharedMemory(-1, needed)
    return mapping


def _notes(hellos: list[dict[str, Any]], reasons: list[str | None]) -> list[str]:
    by_reason = collections.defaultdict(list)
    domains = collections.defaultdict(set)
    members = collections.Counter(hello["host"] for hello in hellos)
    for rank, (hello, reason) in enumerate(zip(hellos, reasons, strict=True)):
        domains[hello["host"]].add(hello["domain"])
        if reason is not None and members[hello["host"]] > 1:
            by_reason[reason].append(rank)
    notes = [f"on ranks {ranks}, {reason}" for reason, ranks in by_reason.items()]
    if any(len(found) > 1 for found in domains.values()):
        notes.append("ranks of one host run as different users or in different network namespaces")
    return notes


def settle(
    peers: Bootstrap,
    job_rank: int,
    reproducible: bool,
    share: bool,
    oneshot_max: Callable[[int], int],
    message_cost: Callable[[int, int], int | None] = lambda ranks, hosts: None,
) -> Topology:
    """Collective. A rank that cannot share memory counts as a host of its own.

    Rank 0 asks `oneshot_max` for the threshold of that many ranks on a host, and
    `message_cost` for that of that many ranks on that many hosts.
    """
    rank, size = peers.rank, peers.size
    if size > core.MAX_RANKS:
        raise ConfigError(f"a group can have {core.MAX_RANKS} ranks, not {size}: make smaller ones")
    offer = mapping = None
    with contextlib.ExitStack() as cleanup:

        def introduce() -> dict[str, Any]:
            nonlocal offer
            hello = _hello(job_rank, reproducible, share)
            try:
                if not hello["no_sharing"]:
                    offer = cleanup.enter_context(contextlib.closing(fds.Offer()))
                    hello["invitation"] = offer.invitation
            except OSError as error:
                hello["no_sharing"] = f"no unix socket could be opened ({error})"
            return hello

        hellos = _gather(peers, introduce)
        domains = collections.defaultdict(list)
        for r, hello in enumerate(hellos):
            domains[r if hello["no_sharing"] else hello["domain"]].append(r)
        widest = max(map(len, domains.values()))
        if widest > core.MAX_LOCAL_RANKS:
            raise ConfigError(
                f"{core.MAX_LOCAL_RANKS} ranks can share a host, not {widest}: "
                "divide them with PGUTILS_HOST_ID"
            )
        neighbours = next(ranks for ranks in domains.values() if rank in ranks)

        def join() -> dict[str, Any]:
            nonlocal mapping
            fields: dict[str, Any] = {"failure": None}
            try:
                if len(neighbours) > 1:
                    invitation = fds.Invitation(*hellos[neighbours[0]]["invitation"])
                    needed = core.segment_bytes(len(neighbours), size)
                    mapping = _map_segment(
                        offer if rank == neighbours[0] else None, invitation, needed, peers
                    )
            except (OSError, MemoryError, Error) as error:
                fields["failure"] = f"shared memory failed ({error})"
                cleanup.close()  # so that no peer waits for an answer
            if rank == 0:
                fields["oneshot_max"] = oneshot_max(widest)
                fields["message_cost"] = message_cost(size, len(domains))
            return fields

        outcomes = _gather(peers, join)
    if failed := [r for r, outcome in enumerate(outcomes) if outcome["failure"]]:
        if peers.must_share:
            raise BackendError(f"on ranks {failed}, {outcomes[failed[0]]['failure']}", failed)
        peers.meet()  # the cause may be a rank that has since died or stopped

    leaders = list(range(size))
    for ranks in domains.values():
        joined = [r for r in ranks if outcomes[r]["failure"] is None]
        for r in joined:
            leaders[r] = joined[0]
    pairs = zip(hellos, outcomes, strict=True)
    notes = _notes(hellos, [hello["no_sharing"] or outcome["failure"] for hello, outcome in pairs])
    chosen = all(note.endswith("turned off") for note in notes)
    for note in notes if rank == 0 else ():
        (log.info if chosen else log.warning)("routing as if on separate hosts: %s", note)
    cpus = [hello["cpus"] for hello in hellos if hello["machine"] == hellos[rank]["machine"]]
    core.allow_single_copy(_config.single_copy())
    cores.limit_threads(hellos[rank]["cpus"], cpus)
    return Topology(
        rank=rank,
        job_ranks=[hello["job_rank"] for hello in hellos],
        members=[tuple(hello["member"]) for hello in hellos],
        hosts=[hello["host"] for hello in hellos],
        leaders=leaders,
        mapping=mapping or _segment_alone(size, rank),
        oversubscribed=cores.oversubscribed(cpus),
        reproducible=any(hello["reproducible"] for hello in hellos),
        kernels=all(hello["kernels"] for hello in hellos),
        oneshot_max=outcomes[0]["oneshot_max"],
        message_cost=outcomes[0]["message_cost"],
        notes=notes,
    )
