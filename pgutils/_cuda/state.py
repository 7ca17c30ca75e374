"""The Python half of a group's CUDA routes: what the core asks for once, and NCCL."""

import ctypes
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _config, _thresholds
from .._bootstrap.backend import Backend
from .._bootstrap.bootstrap import Bootstrap
from .._bootstrap.topology import Topology
from .._errors import BackendError, Error, MismatchError
from .._native import core
from . import communicator, compiler, driver, gpus, nccl
from .buffers import Buffers, retire, sweep
from .epilogue import Epilogue
from .gpus import Gpu
from .links import Link
from .memory import PeerMemory
from .outboxes import Outboxes
from .steps import Unavailable, together

if TYPE_CHECKING:
    import torch

LIMITS = core.CUDA_LIMITS
_PORTABLE_AND_MAPPED = 3


class CudaState:
    """Its methods are collective, unless they say otherwise."""

    def __init__(
        self,
        peers: Bootstrap,
        topology: Topology,
        backend: Backend,
        native: core.CudaDispatcher,
        ranks_on_host: Callable[[], int],
    ) -> None:
        """`ranks_on_host` counts those of the whole job."""
        self._peers, self._topology, self._backend, self.native = peers, topology, backend, native
        self._ranks_on_host = ranks_on_host
        self.device: int | None = None
        self.buffers = Buffers(peers, native, self._buffer_memory)
        self.no_kernels = ""
        self._gpus: list[Gpu] = []
        self._local_kernels = False
        self._no_nccl = ""
        self._thresholds = _thresholds.CudaThresholds(0, 0, 0)
        self._workspace: PeerMemory | None = None
        self._status = 0
        self.experts: Any = None  # see experts.py
        self._link = Link.SAME_GPU
        self._outboxes: Outboxes | None = None
        self._folds: dict[tuple[str, str], int] = {}
        self._nccl: nccl.Nccl | None = None

    def set_up(self, device: int) -> None:
        """Settles the routes, on the first call."""
        if self.device is not None:
            return
        peers = self._peers
        try:
            self._find_kernels(device)
        except Unavailable as why:
            self.no_kernels = str(why)
            # Between hosts, kernels are the exception.
            expected = self._topology.kernels and self._topology.all_share
            if peers.rank == 0:
                report = _config.log.warning if expected else _config.log.info
                report("CUDA kernels are off for this group: %s", why)
        self._configure(device)
        problem = communicator.why_unavailable()
        identity = None if problem else communicator.identity(device)
        problems, identities = zip(*peers.gather((problem, identity)), strict=True)
        self._no_nccl = next(filter(None, problems), "") or communicator.why_indistinct(identities)
        self._open_post(device)
        self.device = device
        self._settle()

    def set_up_on(self, device: "torch.device") -> None:
        """`set_up`, once every rank has named its device for this group."""
        import torch

        if torch.cuda.is_current_stream_capturing():
            raise Error("peer memory cannot be allocated in a CUDA graph: do it before the capture")
        index = torch.cuda.current_device() if device.index is None else device.index
        problem = None
        if index >= torch.cuda.device_count():
            problem = f"there is no cuda:{index}"
        elif self.device not in (None, index):
            problem = f"this group works on cuda:{self.device}, not cuda:{index}: use that device"
        problems = self._peers.gather(problem)
        if problem:
            raise ValueError(problem)
        if wrong := [rank for rank, theirs in enumerate(problems) if theirs]:
            text = f"rank {wrong[0]} named a wrong device: {problems[wrong[0]]}"
            raise MismatchError(text, wrong)
        self.set_up(index)

    def empty(self, shape: tuple[int, ...], dtype: Any, device: Any) -> "torch.Tensor":
        """`Group.empty`, once the ranks have agreed on it."""
        import torch

        self.set_up_on(device)
        if self._peers.size > 1 and not self.no_kernels:
            try:
                return self.buffers.tensor(shape, dtype, math.prod(shape) * dtype.itemsize)
            except Unavailable as why:
                _config.log.warning("Group.empty gives private memory, since %s", why)
        return torch.empty(shape, dtype=dtype, device=f"cuda:{self.device}")

    def _find_kernels(self, device: int) -> None:
        peers = self._peers

        def look() -> Gpu:
            if not self._topology.kernels:
                raise BackendError("PGUTILS_KERNELS turns them off")
            gpu = Gpu.of(device, max(self._ranks_on_host() / len(self._topology.on_host), 1))
            if gpu.arch < compiler.OLDEST_ARCH:
                raise BackendError(
                    f"the GPU is sm_{gpu.arch}, older than sm_{compiler.OLDEST_ARCH}"
                )
            compiler.check_available()
            return gpu

        self._gpus = together(peers, look)
        self._thresholds = gpus.thresholds_of_rank_0(peers, self._gpus)
        self._local_kernels = True
        if peers.size == 1:
            return
        if peers.size > LIMITS["peers"]:
            raise Unavailable(f"they serve at most {LIMITS['peers']} ranks")
        self._link = gpus.worst_link(peers, self._gpus)
        self._thresholds = gpus.for_link(self._thresholds, self._link, peers.size)

        def allocate_status() -> None:
            with driver.on(device):
                self._status = int(
                    driver.call("cuMemHostAlloc", LIMITS["status_bytes"], _PORTABLE_AND_MAPPED)
                )

        together(peers, allocate_status)
        self._workspace = self.peer_memory(
            device, LIMITS["workspace_bytes"], prefer_fabric=_config.force_mnnvl()
        )

    def peer_memory(
        self, device: int, nbytes: int, *, prefer_fabric: bool = False, multicast: bool = False
    ) -> PeerMemory:
        """Raises `Unavailable` on all ranks, or on none."""
        peers, found = self._peers, self._gpus
        wishes = peers.gather(prefer_fabric)
        one_host = self._topology.all_share
        multicast = (
            multicast
            and not self._topology.reproducible
            and all(gpu.multicast for gpu in found)
            and len({gpu.uuid for gpu in found}) == len(found) > 1
        )
        why = "the GPUs have no fabric handles"
        if (wishes[0] or not one_host) and all(gpu.fabric for gpu in found):
            try:
                return PeerMemory(peers, device, nbytes, fabric=True, multicast=multicast)
            except Unavailable as error:
                why = f"fabric handles do not work: {error}"
        if not one_host:
            raise Unavailable(f"the ranks share no host memory, and {why}")
        return PeerMemory(peers, device, nbytes, fabric=False, multicast=multicast)

    def _buffer_memory(self, nbytes: int, **options: bool) -> PeerMemory:
        assert self.device is not None
        return self.peer_memory(self.device, nbytes, **options)

    def _configure(self, device: int) -> None:
        workspace = self._workspace
        dependent_launch = bool(self._gpus) and self._gpus[self._peers.rank].arch >= 90
        if workspace is None:
            self.native.configure(device, 1, dependent_launch, 0, 0, 0)
            return
        share = gpus.share_of_multiprocessors(self._gpus)
        self.native.configure(
            device, share, dependent_launch, workspace.base, workspace.stride, self._status
        )
        self.buffers.register(workspace, LIMITS["staging_offset"], LIMITS["staging_bytes"])

    def _open_post(self, device: int) -> None:
        """It ends with an exchange, after which a peer may send."""
        peers = self._peers
        if self._workspace is not None and self._topology.all_share:
            try:
                self._outboxes = Outboxes(peers, device)
            except Unavailable as why:
                _config.log.warning("CUDA messages cannot use peer memory, since %s", why)
        if self._outboxes is not None:
            module = driver.module(device, compiler.Variant(peers.size))
            self.native.carry_by_kernels(int(module), self._outboxes)
        elif peers.size > 1 and not self._no_nccl:
            self.native.carry_by_nccl()
        peers.gather(None)

    def _settle(self) -> None:
        self.native.settle(
            self.no_kernels,
            self._no_nccl,
            f"the slowest link is {self._link}" if self._link else "the ranks share a GPU",
            self._local_kernels,
            self._topology.reproducible,
            *self._thresholds,
        )

    def load(self, dtype: str | None, op: str, fused: bool) -> None:
        """Loads a module on all ranks, or turns the kernels off on all."""
        assert self.device is not None
        device = self.device
        variant = compiler.Variant(1 if self.no_kernels else self._peers.size, dtype, fused, op)

        def load_here() -> None:
            self.native.load(dtype, op, fused, int(driver.module(device, variant)))
            if self.no_kernels and dtype:
                plain = variant._replace(fused=False)
                self._folds[dtype, op] = driver.kernel(device, plain, "pg_fold")

        try:
            together(self._peers, load_here)
        except Unavailable as why:
            self.no_kernels, self._local_kernels = str(why), False
            _config.log.warning("CUDA kernels are off for this group from now on: %s", why)
            self._settle()

    def kernel(self, file: str, name: str, dtype: str | None = None) -> int:
        """Loads a kernel of a layer above. Raises `Unavailable` on all ranks, or on none."""
        assert self.device is not None
        if self.no_kernels:
            raise Unavailable(self.no_kernels)
        device, variant = self.device, compiler.Variant(self._peers.size, dtype, file=file)
        found = together(self._peers, lambda: driver.kernel(device, variant, name))
        return found[self._peers.rank]

    def make_own_mnnvl(self) -> None:
        self.buffers.make_own_mnnvl(prefer_fabric=_config.force_mnnvl())

    def start_nccl(self) -> None:
        """Starts NCCL on all ranks, or turns it off on all."""
        assert self.device is not None
        try:
            started = communicator.start(self._peers, self._backend.pg, self.device)
        except Unavailable as why:
            self._no_nccl = f"it failed to start: {why}"
            _config.log.warning("NCCL is off for this group, since %s", self._no_nccl)
            self._settle()
            return
        self._nccl = nccl.Nccl(started, self._peers.rank, self._topology.leaders, self.device)
        self.native.watch_nccl(started if isinstance(started, core.NcclCommunicator) else None)

    def run_nccl(self, call: tuple[Any, ...], fold: tuple[str, str] | None) -> None:
        """Takes the fields of `nccl.Call`; and if a kernel is to reduce, its dtype and op."""
        assert self._nccl is not None
        self._nccl.run(nccl.Call(*call), self._folds[fold] if fold else None)

    def run_epilogue(self, *epilogue: Any) -> None:
        """Takes the fields of `Epilogue`. Not collective."""
        Epilogue(*epilogue).apply()

    def close(self, exiting: bool) -> None:
        """Not collective. What a graph or a tensor still uses is freed later; at exit, nothing."""
        self.experts = None
        if self.device is None:
            return
        device, status, graphs = self.device, self._status, self.native.graph_counter()

        def in_a_graph() -> bool:
            return graphs != 0 and ctypes.c_int.from_address(graphs).value > 0

        if (route := self._nccl) is not None:
            if in_a_graph():
                retire(device, lambda: route.communicator.end(abort=True), in_a_graph)
            else:
                route.communicator.end(abort=False)
        if self._outboxes is not None:
            self._outboxes.close()
            retire(device, self._outboxes.free, in_a_graph)
        if (lines := self.native.lines()) is not None:
            retire(device, lines.free, in_a_graph)
        if self._workspace is not None:
            retire(device, self._workspace.free, in_a_graph)
        if status:
            retire(device, lambda: driver.call("cuMemFreeHost", status), in_a_graph)
        self.buffers.close(in_a_graph)
        self._workspace, self._status = None, 0
        if not exiting:
            sweep()
