"""The Python half of a group's CUDA routes: what the core asks for once, and NCCL."""

import collections
import ctypes
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _config, _launcher, _registry, _thresholds, _tuned
from .._errors import BackendError, ConfigError
from .._native import core
from . import compiler, driver, nccl
from .buffers import Buffers, retire
from .memory import PeerMemory, Unavailable, together

if TYPE_CHECKING:
    from .._group import Group

LIMITS = core.CUDA_LIMITS
_PORTABLE_AND_MAPPED = 3


def _ranks_on_this_host() -> int:
    """Of the whole job, as far as is known."""
    launcher = _launcher.detect()
    launched = launcher.size if launcher.one_host else None
    return max([launched or 1, *(g.local_size for g in list(_registry.open_groups.values()))])


class Gpu(NamedTuple):
    uuid: bytes
    name: str
    arch: int
    multiprocessors: int
    fabric: bool
    multicast: bool
    job_ranks_per_member: float  # on its host

    @classmethod
    def of(cls, device: int, group: "Group") -> "Gpu":
        return cls(
            bytes(driver.call("cuDeviceGetUuid", driver.handle(device)).bytes),
            driver.name(device),
            driver.arch(device),
            driver.attribute(device, "MULTIPROCESSOR_COUNT"),
            bool(driver.attribute(device, "HANDLE_TYPE_FABRIC_SUPPORTED")),
            bool(driver.attribute(device, "MULTICAST_SUPPORTED")),
            max(_ranks_on_this_host() / group.local_size, 1),
        )


def _share_of_multiprocessors(gpus: list[Gpu]) -> int:
    """The most blocks in a launch. Each may keep a whole multiprocessor from a late rank's kernels.

    A rank with a GPU of its own takes half, which fills the links and leaves room for a second
    group. Where this group shares GPUs, the job's other groups are taken to do so too.
    """
    sharers = max(collections.Counter(gpu.uuid for gpu in gpus).values())
    parts = 2 if sharers == 1 else sharers * max(gpu.job_ranks_per_member for gpu in gpus)
    return max(int(min(gpu.multiprocessors for gpu in gpus) / parts), 1)


def _thresholds_of_rank_0(group: "Group", gpus: list[Gpu]) -> _thresholds.CudaThresholds:
    """Collective. If rank 0 cannot read its profile, all ranks raise."""
    found: _thresholds.CudaThresholds | str | None = None
    if group.rank == 0:
        shared_gpu = len({gpu.uuid for gpu in gpus}) < len(gpus)
        try:
            found = _tuned.cuda(group.size, shared_gpu, gpus[0].name)
        except ConfigError as error:
            found = str(error)
    agreed: Any = group._gather_as("set-up", found)[0]
    if isinstance(agreed, str):
        raise ConfigError(f"on rank 0, {agreed}", [0])
    return agreed


class Routes:
    """Its methods are collective, unless they say otherwise."""

    def __init__(self, group: "Group", native: core.CudaRoutes) -> None:
        self.group, self.native = group, native
        self.device: int | None = None
        self.buffers = Buffers(self)
        self.no_kernels = ""
        self._gpus: list[Gpu] = []
        self._local_kernels = False
        self._no_nccl = ""
        self._thresholds = _thresholds.CudaThresholds(0, 0, 0)
        self._workspace: PeerMemory | None = None
        self._status = 0
        self._nccl: nccl.Nccl | None = None

    def set_up(self, device: int) -> None:
        """Settles the routes, on the first call."""
        if self.device is not None:
            return
        group = self.group
        try:
            self._find_kernels(device)
        except Unavailable as why:
            self.no_kernels = str(why)
            # Between hosts, kernels are the exception.
            expected = group._layout.kernels and len(group._sharing) == group.size
            if group.rank == 0:
                report = _config.log.warning if expected else _config.log.info
                report("CUDA kernels are off for this group: %s", why)
        self._configure(device)
        obstacle = nccl.obstacle()
        seat = None if obstacle else nccl.seat(device)
        obstacles, seats = zip(*group._gather_as("set-up", (obstacle, seat)), strict=True)
        self._no_nccl = next(filter(None, obstacles), "") or nccl.crowding(seats)
        self.device = device
        self._settle()

    def _find_kernels(self, device: int) -> None:
        group = self.group

        def look() -> Gpu:
            if not group._layout.kernels:
                raise BackendError("PGUTILS_KERNELS turns them off")
            gpu = Gpu.of(device, group)
            if gpu.arch < compiler.OLDEST_ARCH:
                raise BackendError(
                    f"the GPU is sm_{gpu.arch}, older than sm_{compiler.OLDEST_ARCH}"
                )
            compiler.check_available()
            return gpu

        self._gpus = together(group, look)
        self._thresholds = _thresholds_of_rank_0(group, self._gpus)
        self._local_kernels = True
        if group.size == 1:
            return
        if group.size > LIMITS["peers"]:
            raise Unavailable(f"they serve at most {LIMITS['peers']} ranks")

        def allocate_status() -> None:
            with driver.on(device):
                self._status = int(
                    driver.call("cuMemHostAlloc", LIMITS["status_bytes"], _PORTABLE_AND_MAPPED)
                )

        together(group, allocate_status)
        self._workspace = self.peer_memory(
            device, LIMITS["workspace_bytes"], prefer_fabric=_config.force_mnnvl()
        )

    def peer_memory(
        self, device: int, nbytes: int, *, prefer_fabric: bool = False, multicast: bool = False
    ) -> PeerMemory:
        """Raises `Unavailable` on all ranks, or on none."""
        group, gpus = self.group, self._gpus
        wishes = group._gather_as("set-up", prefer_fabric)
        one_host = len(group._sharing) == group.size
        multicast = (
            multicast
            and not group._reproducible
            and all(gpu.multicast for gpu in gpus)
            and len({gpu.uuid for gpu in gpus}) == len(gpus) > 1
        )
        why = "the GPUs have no fabric handles"
        if (wishes[0] or not one_host) and all(gpu.fabric for gpu in gpus):
            try:
                return PeerMemory(group, device, nbytes, fabric=True, multicast=multicast)
            except Unavailable as error:
                why = f"fabric handles do not work: {error}"
        if not one_host:
            raise Unavailable(f"the ranks share no host memory, and {why}")
        return PeerMemory(group, device, nbytes, fabric=False, multicast=multicast)

    def _configure(self, device: int) -> None:
        workspace = self._workspace
        dependent_launch = bool(self._gpus) and self._gpus[self.group.rank].arch >= 90
        if workspace is None:
            self.native.configure(device, 1, dependent_launch, 0, 0, 0)
            return
        share = _share_of_multiprocessors(self._gpus)
        self.native.configure(
            device, share, dependent_launch, workspace.base, workspace.stride, self._status
        )
        self.buffers.register(workspace, LIMITS["staging_offset"], LIMITS["staging_bytes"])

    def _settle(self) -> None:
        self.native.settle(
            self.no_kernels,
            self._no_nccl,
            self._local_kernels,
            self.group._reproducible,
            *self._thresholds,
        )

    def load(self, dtype: str | None, fused: bool) -> None:
        """Loads a module on all ranks, or turns the kernels off on all."""
        assert self.device is not None
        device = self.device
        variant = compiler.Variant(1 if self.no_kernels else self.group.size, dtype, fused)
        try:
            together(
                self.group,
                lambda: self.native.load(dtype, fused, int(driver.module(device, variant))),
            )
        except Unavailable as why:
            self.no_kernels, self._local_kernels = str(why), False
            _config.log.warning("CUDA kernels are off for this group from now on: %s", why)
            self._settle()

    def make_own_mnnvl(self) -> None:
        self.buffers.make_own_mnnvl(prefer_fabric=_config.force_mnnvl())

    def run_nccl(self, call: nccl.Call) -> None:
        assert self.device is not None
        if self._nccl is None:
            self._nccl = nccl.Nccl(self.group, self.device)
        self._nccl.run(call)

    def close(self) -> None:
        """Not collective. What a graph or a tensor still uses is freed later."""
        if self.device is None:
            return
        device, status, graphs = self.device, self._status, self.native.graph_counter()

        def in_a_graph() -> bool:
            return graphs != 0 and ctypes.c_int.from_address(graphs).value > 0

        # Freeing waits for the device, so nothing is freed while a kernel of NCCL may never end.
        if self._nccl is not None and not self._nccl.close(self.native.finished(), in_a_graph):
            return
        if self._workspace is not None:
            retire(device, self._workspace.free, in_a_graph)
        if status:
            retire(device, lambda: driver.call("cuMemFreeHost", status), in_a_graph)
        self.buffers.close(in_a_graph)
        self._workspace, self._status = None, 0
