"""All-reduce across a multi-node NVLink domain, under the names that FlashInfer uses.

Token `t` goes to rank `t % nranks`, which adds in fp32 and sends the sum to all: by multicast where
the hardware has it, and by a store to each peer where not. Multicast and fabric handles have not
been run on such hardware.
"""

import operator
import weakref
from typing import TYPE_CHECKING, Any

import torch

from .. import _config, _runtime, _shared
from .._errors import ConfigError
from .._native import core
from ._collectives import tracing
from ._groups import refusing, select_group
from ._ops import call_in_order, define
from ._parallel import Mapping

if TYPE_CHECKING:
    from .._group import Group

__all__ = [
    "McastGPUBuffer",
    "get_allreduce_mnnvl_workspace",
    "mpi_barrier",
    "trtllm_mnnvl_all_reduce",
    "trtllm_mnnvl_fused_allreduce_rmsnorm",
]

Tensor = torch.Tensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HALVES = 2 * core.CUDA_LIMITS["mnnvl_stages"]
# The least common multiple of the hidden sizes 2048, 4096, 5120, 7168 and 8192.
_ELEMENT_STEP = 286_720

# By the address of their table of pointers.
_buffers: "weakref.WeakValueDictionary[int, McastGPUBuffer]" = weakref.WeakValueDictionary()
# Callers pass bare pointers, so a workspace stays alive for as long as its group.
_workspaces: "dict[tuple[Group, torch.dtype, int], McastGPUBuffer]" = {}


def _check_dtype(dtype: Any) -> None:
    if dtype not in _DTYPES:
        raise TypeError(f"MNNVL adds float32, float16 and bfloat16, not {dtype}")


def _positive(name: str, value: Any) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name}={value} is not valid: pass a positive number of bytes")
    return operator.index(value)


class McastGPUBuffer:
    """`buf_size` bytes on each rank of a tensor-parallel group, which all of them have mapped.

    Making one is collective. With `mn_nvlink` it is shared by fabric handles where they work, and
    otherwise, on one host, by file descriptors. It is ready for use at once.
    """

    flags: Tensor
    """The state to pass as `buffer_flags_mnnvl`."""

    def __init__(
        self, buf_size: int, group_size: int, group_rank: int, device: Any, mn_nvlink: bool = True
    ) -> None:
        from .. import _cuda

        self._group = group = select_group(group_size, group_rank, "empty")
        with refusing(group, "empty"):
            self._nbytes = _positive("buf_size", buf_size)
            place = (
                torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
            )
            if place.type != "cuda":
                raise ValueError(f"device={device!r} is not valid: pass a CUDA device")
            if not torch.cuda.is_available():
                raise ConfigError("an MNNVL buffer needs a CUDA device, and torch sees none")
        _shared.agree(group, f"an MNNVL buffer of {self._nbytes} bytes")
        routes = _cuda.routes_on(group, place)
        try:
            if routes.no_kernels:
                raise _cuda.Unavailable(routes.no_kernels)
            self._memory = routes.buffers.mnnvl(self._nbytes, bool(mn_nvlink))
        except _cuda.Unavailable as why:
            raise ConfigError(f"an MNNVL buffer cannot be made: {why}") from None
        self._native, self.flags = routes.native, self._memory.state
        addresses = [self.get_unicast_ptr(rank) for rank in range(group.size)]
        self._table = torch.tensor(addresses, dtype=torch.int64, device=self.flags.device)
        # As a number, which a compiled caller can read.
        self._table_address = self._table.data_ptr()
        _buffers[self._table_address] = self

    def lamport_initialize(self, rank: int, dtype: torch.dtype) -> None:
        """Marks this rank's memory as empty again. Follow it with a barrier."""
        _check_dtype(dtype)
        if rank != self._group.rank:
            raise ValueError(f"rank={rank} is not this process: pass {self._group.rank}")
        self._memory.clear()

    def get_multicast_ptr(self) -> int:
        """The address whose stores reach every rank, or 0 without multicast."""
        return self._memory.memory.multicast

    def get_buffer_ptrs_dev(self) -> int:
        """The device address of a table of each rank's `get_unicast_ptr`."""
        return self._table_address

    def get_unicast_ptr(self, rank: int) -> int:
        """Where this process has mapped that rank's memory."""
        if not 0 <= rank < self._group.size:
            raise ValueError(f"rank={rank} is not in the group: use 0 to {self._group.size - 1}")
        return self._memory.memory.address(rank)


def get_allreduce_mnnvl_workspace(
    mapping: Mapping, dtype: torch.dtype, buffer_size_in_bytes: int = 12_000_000
) -> tuple[McastGPUBuffer, Tensor, int]:
    """`(buffer, flags, max_num_elements)` for the mapping's group. The first call is collective.

    The buffer lies on the group's GPU, or on the current one if the group has none yet.
    """
    group = select_group(mapping.tp_size, mapping.tp_rank, "empty")
    with refusing(group, "empty"):
        _check_dtype(dtype)
        wanted = _positive("buffer_size_in_bytes", buffer_size_in_bytes)
    element_bytes = _HALVES * dtype.itemsize
    elements = -(-wanted // (element_bytes * _ELEMENT_STEP)) * _ELEMENT_STEP
    for stale in [key for key in _workspaces if key[0]._closed]:
        del _workspaces[stale]
    key = group, dtype, elements
    if key not in _workspaces:
        device = group._cuda.device if group._cuda else None
        _workspaces[key] = McastGPUBuffer(
            elements * element_bytes,
            mapping.tp_size,
            mapping.tp_rank,
            "cuda" if device is None else device,
            mapping.is_multi_node() or _config.force_mnnvl(),
        )
    return _workspaces[key], _workspaces[key].flags, elements


def mpi_barrier() -> None:
    """A barrier of the world, on either backend."""
    _runtime.init().barrier()


def _find(table: int, nranks: int) -> McastGPUBuffer:
    buffer = _buffers.get(table)
    if buffer is not None and not buffer._group._closed:
        return buffer
    # The peers' pointers may be right, and they would wait.
    groups = [other._group for other in list(_buffers.values()) if not other._group._closed]
    with refusing(next((group for group in groups if group.size == nranks), None), "allreduce"):
        raise ValueError(
            f"buffer_ptrs_dev={table!r} belongs to no live buffer: pass get_buffer_ptrs_dev() of a "
            "McastGPUBuffer, and keep that object"
        )


def _check_call(
    buffer: McastGPUBuffer, x: Any, multicast: int, rows: int, flags: Any, nranks: int, rank: int
) -> None:
    group, own = buffer._group, buffer.flags
    if multicast != buffer.get_multicast_ptr():
        raise ValueError("multicast_buffer_ptr belongs to no live buffer: pass get_multicast_ptr()")
    if (nranks, rank) != (group.size, group.rank):
        raise ValueError(
            f"nranks={nranks} and rank={rank} do not fit the buffer: pass {group.size} and "
            f"{group.rank}"
        )
    if not (isinstance(flags, Tensor) and _like(flags, own)):
        raise ValueError("buffer_flags_mnnvl is not this buffer's state: pass its `flags`")
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a torch tensor, not {type(x).__name__}")
    _check_dtype(x.dtype)
    if x.device != own.device or x.ndim == 0:
        raise ValueError(f"the input must be a tensor of tokens on {own.device}")
    tokens, hidden = x.shape[:-1].numel(), x.shape[-1]
    if tokens > rows:
        raise ValueError(f"{tokens} tokens are more than buffer_M={rows}: use a larger workspace")
    if rows * hidden * x.itemsize * _HALVES > buffer._nbytes:
        raise ValueError(
            f"buffer_M={rows} does not fit the buffer: pass max_num_elements // hidden"
        )


def _like(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and a.is_contiguous()


def _check_outputs(x: Tensor, **outputs: Any) -> None:
    for name, output in outputs.items():
        if not (isinstance(output, Tensor) and _like(output, x)):
            raise ValueError(
                f"{name} must be a contiguous {x.dtype} tensor of shape {tuple(x.shape)} on "
                f"{x.device}"
            )


def _overlap(a: Tensor, b: Tensor) -> bool:
    return abs(a.data_ptr() - b.data_ptr()) < a.nbytes


def _all_reduce(*args: Any) -> None:
    x, multicast, table, rows, flags, nranks, rank, wait, pdl, *rest = args
    out = rest[0] if rest else None  # the dispatcher drops an argument that has its default
    buffer = _find(table, nranks)
    with refusing(buffer._group, "allreduce"):
        _check_call(buffer, x, multicast, rows, flags, nranks, rank)
        if wait:
            _check_outputs(x, out=out)
    if wait or nranks > 1:
        buffer._native.mnnvl_allreduce(
            x, out if wait else None, buffer._memory.describe(flags), pdl
        )


def _fused(*args: Any) -> None:
    inter, normed, x, multicast, table, own, rows, flags, nranks, rank, *rest = args
    gamma, eps, residual, pdl = rest[:4]
    buffer = _find(table, nranks)
    with refusing(buffer._group, "allreduce"):
        _check_call(buffer, x, multicast, rows, flags, nranks, rank)
        if own != buffer.get_unicast_ptr(rank):
            raise ValueError("unicast_ptr belongs to no live buffer: pass get_unicast_ptr(rank)")
        _check_outputs(x, prenorm_output=inter, normed_output=normed)
        if _overlap(inter, normed):
            raise ValueError("prenorm_output and normed_output overlap: pass separate memory")
    described = buffer._memory.describe(flags)
    buffer._native.mnnvl_allreduce(x, inter, described, pdl, (residual, gamma, eps, normed))


def trtllm_mnnvl_all_reduce(
    inp: Tensor,
    multicast_buffer_ptr: int,
    buffer_ptrs_dev: int,
    buffer_M: int,
    buffer_flags_mnnvl: Tensor,
    nranks: int,
    rank: int,
    wait_for_results: bool,
    launch_with_pdl: bool,
    out: Tensor | None = None,
) -> None:
    """Sums `inp` over the ranks into `out`. `buffer_M` is `max_num_elements // hidden`.

    Without `wait_for_results` the kernel ends once this rank has sent its sums, and `out` is not
    written. `launch_with_pdl` lets it start before the previous kernel has ended.
    """
    args = (
        inp, multicast_buffer_ptr, buffer_ptrs_dev, buffer_M, buffer_flags_mnnvl, nranks, rank,
        wait_for_results, launch_with_pdl, out,
    )  # fmt: skip
    if tracing():
        call_in_order(torch.ops.pgutils.trtllm_mnnvl_all_reduce, buffer_flags_mnnvl, *args)
    else:
        _all_reduce(*args)


def trtllm_mnnvl_fused_allreduce_rmsnorm(
    prenorm_output: Tensor,
    normed_output: Tensor,
    shard_input: Tensor,
    multicast_buffer_ptr: int,
    buffer_ptrs_dev: int,
    unicast_ptr: int,
    buffer_M: int,
    buffer_flags_mnnvl: Tensor,
    nranks: int,
    rank: int,
    gamma: Tensor,
    epsilon: float,
    residual: Tensor,
    launch_with_pdl: bool,
) -> None:
    """Writes the sum plus `residual` to `prenorm_output`, and its RMSNorm to `normed_output`.

    It is one kernel, which normalises the sums as they arrive in the buffer.
    """
    args = (
        prenorm_output, normed_output, shard_input, multicast_buffer_ptr, buffer_ptrs_dev,
        unicast_ptr, buffer_M, buffer_flags_mnnvl, nranks, rank, gamma, epsilon, residual,
        launch_with_pdl,
    )  # fmt: skip
    if tracing():
        op = torch.ops.pgutils.trtllm_mnnvl_fused_allreduce_rmsnorm
        call_in_order(op, buffer_flags_mnnvl, *args)
    else:
        _fused(*args)


# `after` is never read: see call_in_order.
define(
    "trtllm_mnnvl_all_reduce(Tensor inp, int multicast_buffer_ptr, int buffer_ptrs_dev, "
    "int buffer_M, Tensor(a!) buffer_flags_mnnvl, int nranks, int rank, bool wait_for_results, "
    "bool launch_with_pdl, Tensor(b!)? out=None, Tensor? after=None) -> ()",
    _all_reduce,
    lambda *_: None,
    ordered=False,
)
define(
    "trtllm_mnnvl_fused_allreduce_rmsnorm(Tensor(a!) prenorm_output, Tensor(b!) normed_output, "
    "Tensor shard_input, int multicast_buffer_ptr, int buffer_ptrs_dev, int unicast_ptr, "
    "int buffer_M, Tensor(c!) buffer_flags_mnnvl, int nranks, int rank, Tensor gamma, "
    "float epsilon, Tensor residual, bool launch_with_pdl, Tensor? after=None) -> ()",
    _fused,
    lambda *_: None,
    ordered=False,
)
