"""The NCCL route: every collective, in terms of the few that NCCL has."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import driver
from .borrowed import Bytes, stream_of
from .communicator import Communicator
from .compiler import PACK_BYTES

if TYPE_CHECKING:
    from torch import Tensor

_FOLD_THREADS, _MOST_FOLD_BLOCKS = 256, 2048


class Call(NamedTuple):
    """A checked call on contiguous device memory. A buffer that a rank lacks has 0 bytes."""

    what: str
    op: str
    dtype: str
    root: int
    rows: int  # the indices before the call's dim
    sent: list[int]  # the bytes of each row that go to each rank, unless the call works in place
    received: list[int]
    source: int
    source_bytes: int
    target: int
    target_bytes: int
    stream: int


def _parts(whole: "Tensor", rows: int, widths: list[int]) -> Sequence["Tensor"]:
    """Each rank's part of flat bytes, as a matrix."""
    return whole.view(rows, sum(widths)).split(widths, dim=1)


class Nccl:
    def __init__(
        self, communicator: Communicator, rank: int, hosts: Sequence[int], device: int
    ) -> None:
        """`hosts` has a label for each rank, which is less for a host that starts earlier."""
        import torch

        self.communicator, self._rank, self._device = communicator, rank, device
        self._size = len(hosts)
        last_of = {host: rank for rank, host in enumerate(hosts)}
        by_host = sorted(range(self._size), key=hosts.__getitem__)
        order = [~rank if last_of[hosts[rank]] == rank else rank for rank in by_host]
        self.fold_order = torch.tensor(order, dtype=torch.int32, device=f"cuda:{device}")

    def run(self, call: Call, fold: int | None) -> None:
        """With `fold`, the address of pg_fold, NCCL only moves bytes and that kernel reduces."""
        import torch

        def wrap(address: int, nbytes: int) -> "Tensor":
            return Bytes(address, nbytes).tensor(self._device, torch.uint8, (nbytes,))

        with stream_of(self._device, call.stream):
            source = wrap(call.source, call.source_bytes)
            target = wrap(call.target, call.target_bytes)
            if call.what in ("alltoall", "alltoallv", "gather", "scatter", "allgatherv"):
                self._exchange(source, target, call)
            elif call.source_bytes == 0:
                return
            elif call.what == "broadcast":
                self.communicator.broadcast(source, call.root)
            elif call.what == "allgather":
                self._allgather(source, target, call.rows)
            elif fold is not None:
                self._move_and_fold(source, target, call, fold)
            elif call.what == "allreduce":
                dtype = getattr(torch, call.dtype)
                self.communicator.allreduce(source.view(dtype), target.view(dtype), call.op)
            else:
                self._reduce_scatter(source, target, call)

    def _exchange(self, source: "Tensor", target: "Tensor", call: Call) -> None:
        if call.what in ("gather", "allgatherv"):
            sources = [source if width else source[:0] for width in call.sent]
        else:
            in_place = call.what == "alltoall" and call.source == call.target
            parts = _parts(source.clone() if in_place else source, call.rows, call.sent)
            sources = [part.contiguous().view(-1) for part in parts]
        places = _parts(target, call.rows, call.received)
        flats = [part if part.is_contiguous() else part.new_empty(part.shape) for part in places]
        self.communicator.alltoall(sources, [flat.view(-1) for flat in flats])
        for place, flat in zip(places, flats, strict=True):
            if flat is not place:
                place.copy_(flat)

    def _allgather(self, source: "Tensor", target: "Tensor", rows: int) -> None:
        if rows == 1:
            return self.communicator.allgather(source, target)
        stacked = target.new_empty(target.shape)
        self.communicator.allgather(source, stacked)
        target.view(rows, self._size, -1).copy_(stacked.view(self._size, rows, -1).transpose(0, 1))
        return None

    def _reduce_scatter(self, source: "Tensor", target: "Tensor", call: Call) -> None:
        import torch

        dtype, parts = getattr(torch, call.dtype), _parts(source, call.rows, call.sent)
        if len(set(call.sent)) == 1:
            stacked = source if call.rows == 1 else torch.stack(list(parts)).view(-1)
            self.communicator.reduce_scatter(stacked.view(dtype), target.view(dtype), call.op)
            return
        for root, part in enumerate(parts):
            if part.numel():
                flat = part.clone(memory_format=torch.contiguous_format).view(-1)
                self.communicator.reduce(flat.view(dtype), call.op, root)
                if root == self._rank:
                    target.copy_(flat)

    def _move_and_fold(self, source: "Tensor", target: "Tensor", call: Call, fold: int) -> None:
        """Each rank reduces a share. Unless that is its result, the shares are then gathered."""
        if call.what == "reduce_scatter":
            parts = _parts(source, call.rows, call.sent)
            target.copy_(self._fold([part.contiguous().view(-1) for part in parts], call, fold))
            return
        share = -(-len(source) // (self._size * PACK_BYTES)) * PACK_BYTES
        spans = [slice(rank * share, (rank + 1) * share) for rank in range(self._size)]
        reduced = self._fold([source[span] for span in spans], call, fold)
        takers = [call.what == "allreduce" or rank == call.root for rank in range(self._size)]
        self.communicator.alltoall(
            [reduced if takes else reduced[:0] for takes in takers],
            [target[span] for span in spans],
        )

    def _fold(self, parts: list["Tensor"], call: Call, kernel: int) -> "Tensor":
        """The reduction of the parts that all ranks have for this one."""
        own = parts[self._rank]
        packs = -(-len(own) // PACK_BYTES)
        stacked = own.new_empty((self._size + 1, packs * PACK_BYTES))
        *inputs, result = stacked[:, : len(own)]
        self.communicator.alltoall(parts, inputs)
        if packs:
            pointers = stacked.data_ptr(), packs, self.fold_order.data_ptr()
            values = (*pointers, self._size, int(call.op == "avg"), result.data_ptr())
            types = (ctypes.c_size_t,) * 3 + (ctypes.c_uint,) * 2 + (ctypes.c_size_t,)
            grid = min(-(-packs // _FOLD_THREADS), _MOST_FOLD_BLOCKS), 1, 1, _FOLD_THREADS, 1, 1
            driver.call("cuLaunchKernel", kernel, *grid, 0, call.stream, (values, types), 0)
        return result
