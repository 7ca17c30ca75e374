"""Pretend hosts on one machine, for pgutils and for the MPI beneath and beside it."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..._bootstrap import launcher
from .._flags import integer

NETWORKS = ("tcp", "shm")

# Open MPI 4 and 5; MPICH; Intel MPI. Each ignores the others' variables.
_TCP = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
_TCP_ONLY = {"OMPI_MCA_btl": "tcp,self", "MPIR_CVAR_NOLOCAL": "1", "I_MPI_FABRICS": "ofi"}

# In place of ssh. The daemons have one host name, so each needs a folder of its own for its files.
_AGENT = """#!/bin/sh
own=$(mktemp -d "$PRETEND_HOSTS_FOLDER/XXXX") && shift
export TMPDIR="$own"
export OMPI_MCA_btl_vader_backing_directory="$own" OMPI_MCA_btl_sm_backing_directory="$own"
exec sh -c "$*"
"""


@dataclass(frozen=True)
class Pretend:
    """Consecutive ranks share a host. With the network "shm", MPI goes on using shared memory
    between hosts, which stands in for a fast network."""

    ranks: int
    hosts: int
    network: str = "tcp"

    @property
    def mixed(self) -> bool:
        """Whether MPI uses shared memory within hosts, and TCP between them."""
        return self.network == "tcp" and 1 < self.hosts < self.ranks

    def move_in(self) -> None:
        """Puts this rank on its host. Call it before joining the job."""
        host = launcher.detect().rank * self.hosts // self.ranks
        os.environ["PGUTILS_HOST_ID"] = f"pretend-{host}"

    @contextlib.contextmanager
    def variables(self) -> Iterator[dict[str, str]]:
        """For mpiexec and the ranks, while the job lasts."""
        if self.mixed:
            memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            with (
                tempfile.TemporaryDirectory(prefix="pgutils-") as folder,
                tempfile.TemporaryDirectory(prefix="pgutils-", dir=memory) as segments,
            ):
                yield {**_TCP, **self._mpich(), **self._open_mpi(Path(folder), segments)}
        else:
            yield {**_TCP, **_TCP_ONLY} if self.network == "tcp" and self.hosts > 1 else {}

    def _mpich(self) -> dict[str, str]:
        return {"MPIR_CVAR_NUM_CLIQUES": str(self.hosts), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}

    def _open_mpi(self, folder: Path, segments: str) -> dict[str, str]:
        """Version 4 starts a daemon for each loopback address but 127.0.0.1, as on another host."""
        agent, hostfile = folder / "agent", folder / "hosts"
        agent.write_text(_AGENT)
        agent.chmod(0o700)
        slots = self.ranks // self.hosts
        hostfile.write_text("".join(f"127.0.0.{2 + i} slots={slots}\n" for i in range(self.hosts)))
        return {
            "PRETEND_HOSTS_FOLDER": segments,
            "OMPI_MCA_btl": "tcp,vader,self",
            "OMPI_MCA_plm": "rsh",  # images with no ssh often choose one that starts no daemon
            "OMPI_MCA_plm_rsh_agent": str(agent),
            "OMPI_MCA_orte_default_hostfile": str(hostfile),
            "OMPI_MCA_orte_leave_session_attached": "1",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_rmaps_base_mapping_policy": "slot",
        }


def add_flags(add: Callable[..., object]) -> None:
    add("--hosts", type=integer(1), metavar="N", help="with --ranks: on N pretend hosts")
    add("--network", choices=NETWORKS, help="MPI's, between pretend hosts (default: tcp)")


def from_flags(args: argparse.Namespace) -> Pretend | None:
    if args.network and not args.hosts:
        raise ValueError("--network needs --hosts")
    if not args.hosts:
        return None
    if not args.ranks:
        raise ValueError("--hosts needs --ranks; for real hosts, start the ranks with a launcher")
    if args.ranks % args.hosts:
        raise ValueError(f"--ranks must be a multiple of --hosts, {args.hosts}")
    return Pretend(args.ranks, args.hosts, args.network or "tcp")
