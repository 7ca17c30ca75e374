"""Group.empty: buffers that the peers have mapped."""

import math
import mmap
import operator
import os
import weakref
from typing import Any

import numpy as np

from .._config import log
from .._errors import Error
from .._native import core
from .._os import memfd
from .agreement import check_agreement
from .base import BaseGroup

# The host buffers in use: the addresses of this rank's part, and the group.
_live: "dict[int, tuple[range, weakref.ref[BaseGroup]]]" = {}


def owners(address: int) -> list[BaseGroup | None]:
    """The group whose host buffer holds this address, if any. None stands for one that is gone."""
    return [group() for addresses, group in [*_live.values()] if address in addresses]


def _parse(shape: Any, dtype: Any, device: Any) -> tuple[tuple[int, ...], Any, Any]:
    """The dtype comes back as torch's or as numpy's, and the device as None for the CPU."""
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them, not {shape!r}") from None
    is_torch = type(dtype).__module__ == "torch"
    if not is_torch:
        dtype = np.dtype(dtype)
    if str(dtype).removeprefix("torch.") not in core.ALL_DTYPES:
        raise TypeError(f"dtype {dtype} is not supported: use one of {', '.join(core.DTYPES)}")
    if min(lengths, default=0) < 0 or math.prod(lengths) * dtype.itemsize >= 2**46:
        raise ValueError(f"shape {lengths} is not valid: pass lengths from 0 up that fit in memory")
    if str(device).partition(":")[0] == "cpu":
        return lengths, dtype, None
    import torch

    try:
        place = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not valid: {error}") from None
    if place.type != "cuda" or not is_torch or not torch.cuda.is_available():
        raise ValueError(
            f"cannot make {dtype} on {place}: "
            "use the CPU, or a torch dtype on an available CUDA device"
        )
    return lengths, dtype, place


def agree(group: BaseGroup, request: str) -> None:
    check_agreement("a shared buffer", group._peers("empty").gather(f"empty({request})"))


def _map(group: BaseGroup, size: int) -> core.SharedMemory | None:
    """One mapping for the ranks that share memory, or None on all ranks if any cannot have it."""
    fd = mapping = problem = None
    try:
        if group.rank == group._topology.sharing[0]:
            fd = memfd.sealed_memory(size)
    except OSError as error:
        problem = str(error)
    try:
        fd = group._peers().share_fds(fd, group._topology.sharing)[0]
        if fd is not None:
            owned, fd = fd, None
            mapping = core.SharedMemory(owned, size)
            mapping.close_file()
    except (OSError, MemoryError, Error) as error:
        group._check()
        problem = str(error)
    finally:
        if fd is not None:
            os.close(fd)
    for rank, theirs in enumerate(group._peers().gather(problem)):
        if theirs is not None:
            log.warning("Group.empty gives private memory, since on rank %d: %s", rank, theirs)
            return None
    return mapping


def empty(group: BaseGroup, shape: Any, dtype: Any, device: Any) -> Any:
    try:
        shape, dtype, device = _parse(shape, dtype, device)
    except (TypeError, ValueError) as error:
        group._refuse("empty", error)
        raise
    name = str(dtype).removeprefix("torch.")
    agree(group, f"{name}{list(shape)} on {'cpu' if device is None else 'cuda'}")
    if device is not None:
        return group._cuda_state().empty(shape, dtype, device)

    size = math.prod(shape) * dtype.itemsize
    part = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    mapping = _map(group, part * len(group._topology.sharing))
    if mapping is None:
        memory = np.empty(part, np.uint8)
    else:
        group._add_shared(mapping)
        memory = np.frombuffer(
            memoryview(mapping), np.uint8, part, part * group._topology.sharing.index(group.rank)
        )
        start = memory.ctypes.data
        _live[start] = range(start, start + part), weakref.ref(group)
        weakref.finalize(memory, _live.pop, start, None)
    if isinstance(dtype, np.dtype):
        return memory[:size].view(dtype).reshape(shape)
    import torch

    return torch.from_numpy(memory).view(dtype)[: math.prod(shape)].view(shape)
