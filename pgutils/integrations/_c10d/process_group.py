"""The c10d process group in front of our backend, where that serves every device.

It calls the backend itself, which takes half the time that the dispatcher does, unless torch has
something on the way that must see the call.
"""
# torch's stubs fix parameter names that its own callers pass by position.
# mypy: disable-error-code="override, assignment"

import datetime
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C import _len_torch_dispatch_stack as dispatch_modes
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from . import dispatcher, plans, streams
from .backend import DONE, NAME, Backend
from .options import USUAL, key_of
from .untraced import untraced
from .works import Work

DEVICES = ["cpu", "cuda"]

_AllreduceOptions = c10d.AllreduceOptions
_REAL = Tensor.__torch_dispatch__, AsyncCollectiveTensor.__torch_dispatch__


def _stands_for_a_tensor(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_meta or type(x).__torch_dispatch__ not in _REAL)


def _method(call: str, name: str) -> Callable[..., Work]:
    through_dispatcher = dispatcher.dispatching(name)

    def method(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Work:
        if self._hooked or dispatch_modes() or any(map(_stands_for_a_tensor, plans.flatten(args))):
            if not dispatcher.REACHES_PYTHON:
                dispatcher.add_kernels()
            return through_dispatcher(self, *args, **kwargs)
        return getattr(self._pgutils_backend, call)(*args, **kwargs)

    return untraced(method)


_allreduce = _method("allreduce", "allreduce")


@untraced
class ProcessGroup(dist.ProcessGroup):
    """torch calls these methods from Python and, for DDP and functional collectives, from C++."""

    def __init__(self, store: dist.Store, backend: Backend, name: str) -> None:
        group = backend.group
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._store, self._pgutils_backend, self._name = store, backend, name
        self._group, self._reduce = group, group.allreduce
        self._hooked = dispatcher.REACHES_PYTHON and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        if dispatcher.REACHES_PYTHON:
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in self._device_types:
                self._register_backend(device, self.BackendType.CUSTOM, backend)

    def allreduce(self, tensors: Any, opts: Any = None, /, *args: Any, **kwargs: Any) -> Work:
        """The usual call, of one plain tensor with a plain op, needs no plan."""
        usual = type(opts) is _AllreduceOptions and USUAL.get(key_of(opts))
        if usual and not (self._hooked or dispatch_modes()):
            match tensors:
                case [x] if type(x) is Tensor and not (x.is_sparse or x.is_meta):
                    op, async_op = usual
                    if not async_op:
                        self._reduce(x, op)
                        return DONE
                    if x.is_cuda and x.is_contiguous():
                        work = streams.allreduce_aside(self._group, x, op)
                        return self._pgutils_backend.started(work)
        return _allreduce(self, tensors, *(args if opts is None else (opts, *args)), **kwargs)

    def gather_single(self, *args: Any, **kwargs: Any) -> Work:
        """The dispatcher cannot take this one to a backend in Python."""
        return self._pgutils_backend.gather_single(*args, **kwargs)

    gather_into_tensor = gather_single

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self._pgutils_backend.monitored_barrier(timeout)

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> None:
        super().register_pre_hook(*args, **kwargs)  # type: ignore[misc]
        self._hooked = True

    def register_post_hook(self, *args: Any, **kwargs: Any) -> None:
        super().register_post_hook(*args, **kwargs)  # type: ignore[misc]
        self._hooked = True

    # The base class keeps the rest in C++ backends, of which there is none before torch 2.14.

    def _start_coalescing(self, device: torch.device) -> None:
        self._pgutils_backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._pgutils_backend.end_coalescing()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._pgutils_backend.set_timeout(timeout)

    def abort(self) -> None:
        self._pgutils_backend.abort()

    def shutdown(self) -> None:
        self._pgutils_backend.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in DEVICES]

    def _get_backend(self, device: torch.device) -> Any:
        return self._pgutils_backend

    def _has_hooks(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f'<pgutils process group "{self._name}": rank {self.rank()} of {self.size()}>'


for _call in dispatcher.CALLS.keys() - vars(ProcessGroup).keys():
    for _name in dispatcher.method_names(_call):
        setattr(ProcessGroup, _name, _method(_call, _name))
