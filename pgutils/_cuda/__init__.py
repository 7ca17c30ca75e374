"""Set-up of the CUDA routes, and the parts of them that go through torch."""

import math
from typing import TYPE_CHECKING, Any

from .._config import log
from .._errors import Error, MismatchError
from .._native import core
from .buffers import in_user_buffer
from .epilogue import Epilogue
from .memory import Unavailable
from .nccl import Call as NcclCall
from .routes import Routes

if TYPE_CHECKING:
    import torch

    from .._group import Group

__all__ = [
    "Epilogue",
    "NcclCall",
    "Unavailable",
    "empty",
    "in_user_buffer",
    "routes_of",
    "routes_on",
]


def routes_of(group: "Group") -> Routes:
    if group._cuda is None:
        group._cuda = Routes(group, core.CudaRoutes(group))
    return group._cuda


def routes_on(group: "Group", device: "torch.device") -> Routes:
    """Collective. The routes, set up, once every rank has named its device for this group."""
    import torch

    if torch.cuda.is_current_stream_capturing():
        raise Error("peer memory cannot be allocated in a CUDA graph: do it before the capture")
    index = torch.cuda.current_device() if device.index is None else device.index
    routes, problem = routes_of(group), None
    if index >= torch.cuda.device_count():
        problem = f"there is no cuda:{index}"
    elif routes.device not in (None, index):
        problem = f"this group works on cuda:{routes.device}, not cuda:{index}: use that device"
    problems = group._gather_as("set-up", problem)
    if problem:
        raise ValueError(problem)
    if wrong := [rank for rank, theirs in enumerate(problems) if theirs]:
        raise MismatchError(f"rank {wrong[0]} named a wrong device: {problems[wrong[0]]}", wrong)
    routes.set_up(index)
    return routes


def empty(group: "Group", shape: tuple[int, ...], dtype: Any, device: Any) -> "torch.Tensor":
    """`Group.empty`, once the ranks have agreed on it."""
    import torch

    routes = routes_on(group, device)
    if group.size > 1 and not routes.no_kernels:
        try:
            return routes.buffers.tensor(shape, dtype, math.prod(shape) * dtype.itemsize)
        except Unavailable as why:
            log.warning("Group.empty gives private memory, since %s", why)
    return torch.empty(shape, dtype=dtype, device=f"cuda:{routes.device}")
