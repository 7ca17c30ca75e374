"""A route as tensors, which a graph can hold. `kernels/experts_abi.h` gives their layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._native import core

LIMITS = core.EXPERT_LIMITS
NO_EXPERT = -1
MOST_ROWS = LIMITS["rows"]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Options(NamedTuple):
    num_experts: int
    max_tokens: int | None
    capacity: int | None
    align: int

    def with_capacity(self, size: int, slots: int) -> "Options":
        """The default holds every token of every rank at as many experts as a rank has."""
        if self.max_tokens is None or self.capacity is not None:
            return self
        local = -(-self.num_experts // size)
        rows = size * self.max_tokens * torch.sym_min(slots, local) + local * (self.align - 1)
        return self._replace(capacity=rows // self.align * self.align)


class Plan(NamedTuple):
    head: Tensor
    places: Tensor  # [token, source rank, slot]
    tokens: int  # this rank's
    rows: int  # in what dispatch returns
    bounded: bool  # by max_tokens, so that nothing may wait for the GPU

    def by_source(self) -> Tensor:
        """The places as [source rank, token, slot], with no expert for tokens that do not exist."""
        most = self.head[LIMITS["most_tokens"]]
        exists = torch.arange(len(self.places), device=most.device) < most
        return self.places.transpose(0, 1).long().where(exists[:, None], NO_EXPERT).contiguous()

    def of_rows(self, places: Tensor, values: Tensor, unfilled: int) -> Tensor:
        """For each row, the value that belongs to its place among those of `by_source`."""
        rows = places.where(places >= 0, self.rows).flatten()
        result = places.new_full((self.rows + 1,), unfilled)
        return result.scatter_(0, rows, values.expand_as(places).flatten())[:-1]


class Routed(NamedTuple):
    """What a route fills in."""

    counts: Tensor
    offsets: Tensor
    head: Tensor
    places: Tensor


def new_tables(ids: Tensor, local: int) -> tuple[Tensor, Tensor, Tensor]:
    """Empty counts, offsets and head, for that many experts."""
    head = ids.new_empty(LIMITS["plan_words"] + 2 * local + 1, dtype=torch.int32)
    return (
        ids.new_empty(local, dtype=torch.int64),
        ids.new_empty(local + 1, dtype=torch.int64),
        head,
    )


def as_bits(x: Tensor) -> Tensor:
    """The same memory in a dtype that every operation takes."""
    return x.view(_INTEGERS.get(x.itemsize, x.dtype))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """A vector, shaped to broadcast over the rows of `like`."""
    return values[(slice(None), *[None] * (like.ndim - 1))]
