"""A NCCL communicator of our own, on the library that torch has loaded.

torch's backend would bring a store, and a watchdog that ends the process on any error.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .._errors import BackendError
from . import driver

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = {"uint8": 1, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_OPS = {"sum": 0, "avg": 4}


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


@functools.cache
def library() -> ctypes.CDLL:
    """Raises OSError if there is none."""
    import torch  # noqa: F401  (it loads the one that it was built with)

    nccl = ctypes.CDLL("libnccl.so.2")
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = ctypes.c_char_p
    return nccl


def _call(function: str, *args: object) -> None:
    nccl = library()
    if result := getattr(nccl, function)(*args):
        words = nccl.ncclGetErrorString(result) + b". " + nccl.ncclGetLastError(None)
        raise BackendError(f"{function} failed: {words.decode(errors='replace').strip()}")


def unique_id() -> bytes:
    """What one rank makes, and all join with."""
    made = _UniqueId()
    _call("ncclGetUniqueId", ctypes.byref(made))
    return bytes(made)


def _address(tensor: "Tensor") -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _elements(tensor: "Tensor") -> tuple[ctypes.c_size_t, int]:
    return ctypes.c_size_t(tensor.numel()), _DTYPES[str(tensor.dtype).removeprefix("torch.")]


class OwnCommunicator:
    """Making it waits for all ranks, with no deadline."""

    def __init__(self, name: bytes, rank: int, size: int, device: int) -> None:
        self._rank, self._device, self._handle = rank, device, ctypes.c_void_p()
        with driver.on(device):
            unique = _UniqueId.from_buffer_copy(name)
            _call("ncclCommInitRank", ctypes.byref(self._handle), size, unique, rank)

    @property
    def handle(self) -> int:
        """For the core to abort."""
        return self._handle.value or 0

    def end(self, *, abort: bool) -> None:
        """It can wait for the other ranks of this host, and for graphs to be deleted."""
        with contextlib.suppress(BackendError), driver.on(self._device):
            _call("ncclCommAbort" if abort else "ncclCommDestroy", self._handle)

    def _enqueue(self, function: str, *args: object) -> None:
        import torch

        stream = torch.cuda.current_stream(self._device).cuda_stream
        _call(function, *args, self._handle, ctypes.c_void_p(stream))

    @contextlib.contextmanager
    def _as_one(self) -> Iterator[None]:
        _call("ncclGroupStart")
        try:
            yield
        finally:
            _call("ncclGroupEnd")

    def allreduce(self, source: "Tensor", target: "Tensor", op: str) -> None:
        buffers = _address(source), _address(target)
        self._enqueue("ncclAllReduce", *buffers, *_elements(source), _OPS[op])

    def reduce_scatter(self, source: "Tensor", target: "Tensor", op: str) -> None:
        buffers = _address(source), _address(target)
        self._enqueue("ncclReduceScatter", *buffers, *_elements(target), _OPS[op])

    def reduce(self, tensor: "Tensor", op: str, root: int) -> None:
        place = _address(tensor)
        self._enqueue("ncclReduce", place, place, *_elements(tensor), _OPS[op], root)

    def broadcast(self, tensor: "Tensor", root: int) -> None:
        place = _address(tensor)
        self._enqueue("ncclBroadcast", place, place, *_elements(tensor), root)

    def allgather(self, source: "Tensor", target: "Tensor") -> None:
        self._enqueue("ncclAllGather", _address(source), _address(target), *_elements(source))

    def alltoall(self, sources: Sequence["Tensor"], targets: Sequence["Tensor"]) -> None:
        targets[self._rank].copy_(sources[self._rank])
        with self._as_one():
            for function, tensors in (("ncclSend", sources), ("ncclRecv", targets)):
                for peer, tensor in enumerate(tensors):
                    if tensor.numel() and peer != self._rank:
                        self._enqueue(function, _address(tensor), *_elements(tensor), peer)
