"""The set-up calls of C++ callers, which _native/capi.cpp leaves to Python."""

from typing import Any

from . import _runtime
from ._group import Group


def wrap(pg_or_comm: Any) -> Group:
    return Group(pg_or_comm)


def wrap_c10d(name: Any) -> Group:
    import torch.distributed as dist

    return Group(dist.distributed_c10d._resolve_process_group(name))


init_pg = _runtime.init_pg
split = Group.split
close = Group.close
