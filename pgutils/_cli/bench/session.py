"""One rank's part in a whole run of `pgutils bench`."""

import dataclasses
import functools
import importlib.metadata
import itertools
import os
import platform
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ... import Group, _config, init
from ..._bootstrap import launcher
from ..._native.core import simd_level
from ...cost._machine import cpu_name
from . import experts, hosts, measure, placement, workload
from .case import Case, Method
from .contender import Contender, Form
from .ours import OneThread, Ours
from .output import Output
from .report import Report


@dataclass(frozen=True)
class Settings:
    cases: Sequence[Case]
    method: Method
    command: list[str]
    buffers: Sequence[str | None] = (None,)
    algorithms: Sequence[str | None] = (None,)
    against: Sequence[str] = ()
    in_place: bool = True
    learn_sizes: bool = False
    pin: bool = True
    cores: int = 1  # of each rank
    pretend: hosts.Pretend | None = None
    timeout: float = 60


def run(settings: Settings, output: Output) -> Report:
    """Only rank 0 uses `output`."""
    start_rss = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if settings.pretend:
        settings.pretend.move_in()
    all_shared = launcher.detect().one_host and _config.shared_memory() and not _config.host_id()
    if "mpi" in settings.against and all_shared:
        # mpi4py's default of THREAD_MULTIPLE makes MPICH's small calls several times slower.
        os.environ.setdefault("MPI4PY_RC_THREAD_LEVEL", "serialized")
    world = init(timeout=settings.timeout)
    if any(case.kind.rooted and case.root >= world.size for case in settings.cases):
        raise ValueError(f"--root must be below the number of ranks, {world.size}")
    if world.rank == 0:
        output.check()
    # A group of its own outlives a contender that breaks the world.
    control = world.split(0)
    assert control is not None
    place = placement.place(control, settings.cases[0].device, pin=False)
    names = [*settings.against, *(["symm/shared"] if "symm" in settings.against else [])]
    peers = [_peer(name, world, control, settings, place.get("ranks_per_gpu", 1)) for name in names]
    if settings.pin:
        place["pinned"] = placement.pin_ranks(control, settings.cores)
    torch.set_num_threads(settings.cores)
    place["cores_per_rank"] = settings.cores
    if settings.pretend:
        place.update(pretend_hosts=settings.pretend.hosts, network=settings.pretend.network)
    report = Report(
        command=settings.command,
        ranks=world.size,
        backend=world.backend,
        hardware={"cpu": cpu_name().removeprefix("cpu "), "simd": simd_level(), **place},
        software={**_versions(), **{p.name: p.version for p in peers if hasattr(p, "version")}},
        method=dataclasses.asdict(settings.method),
        start_rss_bytes=min(control.allgather_object(start_rss)),
    )
    ours = functools.partial(
        Ours, world, in_place=settings.in_place, learn_sizes=settings.learn_sizes
    )
    # A group remembers how it ran its last calls, and would go on with one thread for a while.
    alone = world.split(0) if settings.cores > 1 else None
    for case in _distinct(settings.cases, world.size):
        variants = (
            itertools.product(settings.buffers, settings.algorithms)
            if case.kind.sized
            else [(None, None)]
        )
        contenders: list[Contender] = [ours(buffers=b, algorithm=a) for b, a in variants]
        if case.collective == "fused":
            contenders.append(ours(fuse=False))
        if alone is not None and case.kind.sized:
            contenders.append(
                OneThread(alone, in_place=settings.in_place, learn_sizes=settings.learn_sizes)
            )
        contenders += peers
        if case.collective == "experts":
            contenders = experts.contenders(world, settings.against)
        results = measure.compare(control, case, contenders, settings.method)
        peak = max(control.allgather_object(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        for result in results:
            result.peak_rss_bytes = peak * 1024
        report.results += results
        if world.rank == 0:
            output.add(report, results)
    if world.rank == 0:
        output.finish(report)
    control.barrier()  # a launcher may end rank 0 as soon as another rank exits with a failure
    return report


def _distinct(cases: Sequence[Case], ranks: int) -> list[Case]:
    """Without the cases that round to the same size as an earlier one."""
    distinct: dict[Case, Case] = {}
    for case in cases:
        count = case.count(workload.torch_dtype(case).itemsize, ranks)
        dtype = case.dtype if case.kind.sized else ""
        distinct.setdefault(dataclasses.replace(case, nbytes=count, dtype=dtype), case)
    return list(distinct.values())


def _peer(
    name: str, world: Group, control: Group, settings: Settings, ranks_per_gpu: int
) -> Contender:
    def start() -> Contender:
        if name == "mpi":
            from .peer_mpi import Mpi

            return Mpi(world, settings.pretend)
        if name.startswith("symm"):
            from .peer_symm import SymmetricMemory

            return SymmetricMemory(world, ranks_per_gpu, shared=name != "symm")
        from .peer_c10d import C10d

        return C10d(world, name)

    try:
        return measure.together(control, start)
    except measure.Failed as error:
        return _Unavailable(name, error)


@dataclass
class _Unavailable:
    name: str
    error: measure.Failed

    def forms(self, case: Case) -> list[Form]:
        raise self.error


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "numpy": np.__version__}
    versions.update(torch=str(torch.__version__), linux=platform.release())
    try:
        return {"pgutils": importlib.metadata.version("pgutils"), **versions}
    except importlib.metadata.PackageNotFoundError:  # run from a source tree
        return versions
