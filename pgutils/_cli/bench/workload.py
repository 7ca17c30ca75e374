"""One rank's buffers for a case: renewing the input, and counting what is wrong in the result."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import pattern
from .case import Case, Unsupported

EPS = 1e-6
_POISON = 0x7B  # no result has this in every byte

# Makes a flat tensor of a count and dtype. All ranks ask for the same, so it may be collective.
Allocate = Callable[[int, torch.dtype], torch.Tensor]


def torch_dtype(case: Case) -> torch.dtype:
    return getattr(torch, case.dtype)


def numpy_holds(case: Case) -> bool:
    return case.device == "cpu" and not case.dtype.startswith(("bfloat", "float8"))


def tensors(case: Case) -> Allocate:
    return lambda count, dtype: torch.empty(count, dtype=dtype, device=case.device)


def arrays(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Memory from numpy's allocator, whose alignment and page size differ from torch's."""
    if count == 0:
        return torch.empty(0, dtype=dtype)
    return torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype)


def _uneven(count: int, ranks: int) -> list[int]:
    """Parts that grow with the rank, the last about three times the first."""
    weights = list(itertools.accumulate((ranks + 2 * rank for rank in range(ranks)), initial=0))
    edges = [count * weight // weights[-1] for weight in weights]
    return [end - start for start, end in itertools.pairwise(edges)]


class Workload:
    """A call reads `x` and writes `y`, which is `x` when in place. One that makes a new result
    leaves it in `kept[0]`."""

    def __init__(
        self, case: Case, rank: int, ranks: int, allocate: Allocate, in_place: bool = False
    ) -> None:
        name, dtype = case.collective, torch_dtype(case)
        if name == "pingpong" and ranks < 2:
            raise Unsupported("a ping-pong needs two ranks")
        self.case, self.rank, self.ranks, self.dtype = case, rank, ranks, dtype
        self.op = case.op if case.kind.reduces else "sum" if name == "fused" else None
        self.count = count = case.count(dtype.itemsize, ranks)
        self.sizes = _uneven(count, ranks) if name == "allgatherv" else [count // ranks] * ranks
        if name == "alltoallv":
            self.sizes = self._sent_by(rank)
        self.in_place = name == "broadcast" or (
            in_place and name in ("allreduce", "reduce", "fused")
        )
        if name in ("allgather", "allgatherv", "gather"):
            self.x = allocate(max(self.sizes), dtype)[: self.sizes[rank]]
        else:
            self.x = allocate(count, dtype)
        if self.in_place:
            self.y = self.x
        else:
            self.y = allocate(
                self.sizes[0] if name in ("reduce_scatter", "scatter") else count, dtype
            )
        self.kept: list[Any] = [None]
        self.object: dict[str, Any] = {}
        self.seed = 0
        if name == "fused":
            self.residual = tensors(case)(count, dtype).view(-1, case.hidden)
            self.weight = tensors(case)(case.hidden, dtype)
            pattern.fill(self.residual.view(-1), self._residual())
            pattern.fill(self.weight, 1 + self._residual() / 4)

    @property
    def nbytes(self) -> int:
        """The memory that these buffers take."""
        residual = self.residual.nbytes if self.case.collective == "fused" else 0
        return self.x.nbytes + (0 if self.in_place else self.y.nbytes) + residual

    def renew(self, poison: bool = False) -> None:
        """Gives the input new values, so that no earlier result is right."""
        self.seed += 1
        self.object.update(self._object(self.rank))
        pattern.fill(self.x, self._input(self.rank))
        if poison and not self.in_place and self.y.numel():
            self.y.view(torch.uint8).fill_(_POISON)

    def wrong(self) -> int:
        """Wrong elements on this rank, after one call on the renewed input."""
        if self.case.collective == "allgather_object":
            expected = map(self._object, range(self.ranks))
            return sum(a != b for a, b in itertools.zip_longest(self.kept[0], expected))
        if self.case.collective == "fused":
            return self._wrong_fused(*self.kept[0])
        count = pattern.count_distant if self.op == "avg" else pattern.count_different
        return sum(count(part, period) for part, period in self._expected())

    def _expected(self) -> list[tuple[torch.Tensor, np.ndarray]]:
        name, root, y = self.case.collective, self.case.root, self.y
        my_start = self.rank * self.sizes[0]
        if name == "barrier" or (name in ("reduce", "gather") and self.rank != root):
            return []
        if name in ("allreduce", "reduce"):
            return [(y, self._reduced())]
        if name == "reduce_scatter":
            return [(y, np.roll(self._reduced(), -my_start))]
        if name == "broadcast":
            return [(y, self._input(root))]
        if name == "scatter":
            return [(y, np.roll(self._input(root), -my_start))]
        if name == "pingpong":
            return [(y, self._input(1 - self.rank))] if self.rank < 2 else []
        if name == "alltoallv":
            starts = [sum(self._sent_by(rank)[: self.rank]) for rank in range(self.ranks)]
            parts = enumerate(y.split(self.sizes))
            return [(part, np.roll(self._input(rank), -starts[rank])) for rank, part in parts]
        start = my_start if name == "alltoall" else 0
        parts = enumerate(y.split(self.sizes))
        return [(part, np.roll(self._input(rank), -start)) for rank, part in parts]

    def _sent_by(self, rank: int) -> list[int]:
        """The sizes of an alltoallv, in which each rank also receives as much from each."""
        sizes = _uneven(self.count, self.ranks)
        return sizes[rank:] + sizes[:rank]

    def _wrong_fused(self, final: torch.Tensor, inter: torch.Tensor) -> int:
        if final.shape != self.residual.shape or inter.shape != self.residual.shape:
            return self.count
        wrong = pattern.count_different(inter.reshape(-1), self._reduced() + self._residual())
        wide = inter.float()
        expected = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * self.weight
        return wrong + pattern.count_not_close(final, expected)

    def _input(self, rank: int) -> np.ndarray:
        return pattern.values(self.dtype, self.op, rank, self.ranks, self.seed)

    def _reduced(self) -> np.ndarray:
        return pattern.reduced(self.dtype, self.op or "sum", self.ranks, self.seed)

    def _residual(self) -> np.ndarray:
        return pattern.values(self.dtype, None, 0, 1, 0)

    def _object(self, rank: int) -> dict[str, Any]:
        return {"rank": rank, "step": self.seed, "lengths": [rank, 17, 4096]}
