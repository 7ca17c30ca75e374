"""For C++ callers: where the headers are, and the set-up that _native/capi.cpp leaves to Python."""

from pathlib import Path
from typing import Any

from . import _runtime
from ._group import Group


def get_include() -> str:
    """The folder to add to the include path for `<pgutils/pgutils.h>`."""
    return str(Path(__file__).resolve().parent / "include")


def get_cmake_dir() -> str:
    """The folder to pass to CMake as `pgutils_DIR`, for `find_package(pgutils)`."""
    return str(Path(__file__).resolve().parent / "cmake")


def wrap(pg_or_comm: Any) -> Group:
    return Group(pg_or_comm)


def wrap_c10d(name: Any) -> Group:
    import torch.distributed as dist

    return Group(dist.distributed_c10d._resolve_process_group(name))


init_pg = _runtime.init_pg
split = Group.split
close = Group.close
