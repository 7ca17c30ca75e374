"""NCCL's times under the names that Inductor uses, in milliseconds."""

import enum
from typing import TYPE_CHECKING, Any

from .._config import log
from . import _hardware
from ._gpus import NVIDIA_GPU_TYPE
from ._model import estimate, whole_number

if TYPE_CHECKING:
    import torch


class NCCL_COLL(enum.IntEnum):
    """Kinds of collective, numbered as in Inductor."""

    ALL_REDUCE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    ALL_TO_ALL = 3
    UNSUPPORTED = 4


def get_gpu_type() -> NVIDIA_GPU_TYPE:
    """The generation of this machine's GPU, or of `PGUTILS_PROFILE`. `AMPERE` if unknown."""
    return _hardware.find(None, gpu=True).kin.generation


def get_collective_type_from_kernel_name(kernel_name: str) -> NCCL_COLL:
    """The kind of collective that a name such as "_c10d_functional::all_reduce_" stands for."""
    if not isinstance(kernel_name, str):
        raise TypeError(f"kernel_name must be a string, not {kernel_name!r}")
    letters = kernel_name.replace("_", "").upper()
    found = (kind for kind in NCCL_COLL if kind.name.replace("_", "") in letters)
    return next(found, NCCL_COLL.UNSUPPORTED)


def estimate_nccl_collective_runtime_impl(
    tensor_storage_size_bytes: int, group_size: int, coll: NCCL_COLL
) -> float:
    """Milliseconds that NCCL takes on this machine, for an input of that many bytes on each rank.

    An unsupported collective is a `ValueError`.
    """
    if coll not in range(NCCL_COLL.UNSUPPORTED):
        raise ValueError(
            f"cannot estimate the collective {coll!r}: "
            "use ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER or ALL_TO_ALL"
        )
    nbytes = whole_number("tensor_storage_size_bytes", tensor_storage_size_bytes, 0)
    ranks = whole_number("group_size", group_size, 1)
    if coll == NCCL_COLL.ALL_GATHER:
        nbytes *= ranks
    return estimate(NCCL_COLL(coll).name, nbytes, ranks, algorithm="nccl").microseconds / 1000


def ask_nccl(coll: NCCL_COLL, nbytes: int, dtype: "torch.dtype", group: Any) -> float | None:
    """NCCL's own estimate for an input of `nbytes` on a c10d group. Logs why, if there is none."""
    import torch

    try:
        backend = group._get_backend(torch.device("cuda"))
    except (AttributeError, RuntimeError):
        backend = None
    if not getattr(backend, "supports_time_estimate", False):
        reason = "the group has no NCCL backend that gives estimates"
    elif not backend._is_initialized():
        reason = "the group has no communicator yet, and making one would be collective"
    elif coll not in (NCCL_COLL.ALL_REDUCE, NCCL_COLL.ALL_GATHER, NCCL_COLL.REDUCE_SCATTER):
        reason = "NCCL estimates only all-reduce, all-gather and reduce-scatter"
    else:
        try:
            microseconds = _simulate(coll, nbytes, dtype, group, backend)
        except RuntimeError as error:
            reason = f"its estimator failed: {error}"
        else:
            if microseconds > 0:
                return microseconds / 1000
            reason = f"its estimator answered {microseconds}"
    log.info("no estimate from NCCL for %s: %s", coll.name.lower(), reason)
    return None


def _simulate(
    coll: NCCL_COLL, nbytes: int, dtype: "torch.dtype", group: Any, backend: Any
) -> float:
    import torch
    import torch.distributed as dist
    from torch.utils._python_dispatch import _disable_current_modes

    ranks = group.size()
    count = max(1, nbytes // dtype.itemsize // (1 if coll == NCCL_COLL.ALL_GATHER else ranks))
    # The compiler calls us under a fake mode, and NCCL wants real addresses.
    with _disable_current_modes():
        whole = torch.empty(count * ranks, dtype=dtype, device="cuda")
        part = whole[group.rank() * count :][:count]
        # Not torch's context manager, which leaves NCCL simulating if the call raises.
        backend._start_time_estimate()
        try:
            if coll == NCCL_COLL.ALL_REDUCE:
                dist.all_reduce(whole, group=group)
            elif coll == NCCL_COLL.ALL_GATHER:
                dist.all_gather_into_tensor(whole, part, group=group)
            else:
                dist.reduce_scatter_tensor(part, whole, group=group)
        finally:
            microseconds = backend._end_time_estimate()
    return microseconds
