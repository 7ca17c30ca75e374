"""pgutils as a backend of torch.distributed."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .process_group import NAME, ProcessGroup


def _create(options: Any, backend_options: object) -> ProcessGroup:
    return ProcessGroup(
        options.store, options.group_rank, options.group_size, options.timeout, options.group_id
    )


def _serve_all_gather_out(library: torch.library.Library, device: str) -> None:
    """Inductor's bucketing emits this op, whose C++ cannot reach a group written in Python."""
    op = "_c10d_functional::all_gather_into_tensor_out"
    original = torch.library.get_kernel(op, device)

    def kernel(keys: Any, x: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> Any:
        group = name if isinstance(name, dist.ProcessGroup) else c10d._resolve_process_group(name)
        if not isinstance(group, ProcessGroup):
            return original.call_boxed(keys, x, size, name, out=out)
        c10d._register_work(out, group.all_gather_single(out, x))
        return out

    library.impl(op, kernel, device, with_keyset=True)


@functools.cache  # which also keeps the library, and so its kernels, alive
def register() -> torch.library.Library:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        _serve_all_gather_out(library, device)
    return library
