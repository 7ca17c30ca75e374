"""The case "experts": route, dispatch and combine together, with experts that do nothing."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import ep
from .case import Case, Unsupported
from .contender import Contender, Form
from .workload import Workload, torch_dtype

if TYPE_CHECKING:
    from ... import Group

_PERIOD = 9  # of the values along a row, which are small enough for exact sums in bfloat16


class Tokens(Workload):
    """Each token picks distinct experts at random."""

    def __init__(self, case: Case, rank: int, ranks: int) -> None:
        dtype = torch_dtype(case)
        if not dtype.is_floating_point or dtype.itemsize == 1:
            raise Unsupported(f"combine does not add {case.dtype}")
        self.case, self.rank, self.in_place, self.seed = case, rank, False, 0
        self.kept, self.object = [None], {}
        tokens = case.count(dtype.itemsize, ranks) // case.hidden
        self.x = self.y = torch.empty(tokens, case.hidden, dtype=dtype, device=case.device)
        self.ids = self.x.new_empty((tokens, case.topk), dtype=torch.int64)
        self.weights = self.x.new_empty(self.ids.shape, dtype=torch.float32)

    def renew(self, poison: bool = False) -> None:
        self.seed += 1
        random = torch.Generator().manual_seed(self.seed << 16 | self.rank)
        tokens, hidden = self.x.shape
        scores = torch.rand(tokens, self.case.experts, generator=random)
        self.ids.copy_(scores.topk(self.case.topk).indices)
        self.weights.copy_(torch.randint(-1, 3, self.ids.shape, generator=random))
        rows = (torch.arange(_PERIOD)[:, None] + torch.arange(hidden)) % _PERIOD - _PERIOD // 2
        phases = torch.randint(_PERIOD, (tokens,), generator=random).to(self.x.device)
        torch.index_select(rows.to(self.x), 0, phases, out=self.x)

    def wrong(self) -> int:
        return int((self.kept[0] != self.x * self.weights.sum(1, keepdim=True).to(self.x)).sum())


class Rows(Tokens):
    """For a copy of as many rows as a rank's experts get on average."""

    def __init__(self, case: Case, rank: int, ranks: int) -> None:
        super().__init__(case, rank, ranks)
        self.rows = self.x.repeat(case.topk, 1)
        self.y = torch.empty_like(self.rows)

    def renew(self, poison: bool = False) -> None:
        self.seed += 1
        self.rows.fill_(self.seed % 100 + 1)

    def wrong(self) -> int:
        return int((self.y != self.rows).sum())


def _form(work: Tokens, layer: Callable[[Tensor, Tensor, Tensor], Tensor], **options: Any) -> Form:
    names = {"layer": layer, "x": work.x, "ids": work.ids, "weights": work.weights}
    return Form(work, "kept[0] = layer(x, ids, weights)", names, **options)


class _OnGroup:
    def __init__(self, world: "Group") -> None:
        self._world = world

    def _tokens(self, case: Case) -> Tokens:
        return Tokens(case, self._world.rank, self._world.size)


class Fused(_OnGroup):
    name = "pgutils"

    def forms(self, case: Case) -> list[Form]:
        work = self._tokens(case)
        most = max(len(work.x), 1) if case.device != "cpu" else None
        experts = ep.Experts(self._world, case.experts, max_tokens=most)

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            route = experts.route(ids)
            return route.combine(route.dispatch(x), weights)

        return [_form(work, layer)]


class Plain(_OnGroup):
    """Sort, alltoallv, index_add. It does less than `Fused`: rows stay in the order of their source
    ranks, and sums are rounded at each step."""

    name = "plain"

    def forms(self, case: Case) -> list[Form]:
        work, size = self._tokens(case), self._world.size
        parts = torch.arange(case.experts, device=case.device).tensor_split(size)
        owners = torch.cat([torch.full_like(part, rank) for rank, part in enumerate(parts)])

        def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            experts, order = ids.flatten().sort()
            tokens = order // case.topk
            sent = owners[experts].bincount(minlength=size).tolist()
            rows, received = self._exchange(x.index_select(0, tokens), sent, None)
            rows, _ = self._exchange(rows, received, sent)
            rows *= weights.flatten()[order, None].to(rows.dtype)
            return torch.zeros_like(x).index_add_(0, tokens, rows)

        return [_form(work, layer, capturable=False)]

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int] | None) -> Any:
        return self._world.alltoallv(rows, sent, received)


class PlainOnMpi(Plain):
    name = "plain/mpi"

    def forms(self, case: Case) -> list[Form]:
        if case.device != "cpu" or self._world.backend != "mpi":
            raise Unsupported("MPI is timed on the CPU only, on ranks that MPI has started")
        from mpi4py import MPI

        self._comm = MPI.COMM_WORLD
        self._row = MPI.BYTE.Create_contiguous(case.hidden * torch_dtype(case).itemsize).Commit()
        return super().forms(case)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int] | None) -> Any:
        if received is None:
            counts = torch.tensor([sent, sent]).numpy()
            self._comm.Alltoall(counts[0], counts[1])
            received = counts[1].tolist()
        out = rows.new_empty((sum(received), rows.shape[1]))
        source, target = (x.view(torch.uint8).numpy() for x in (rows, out))
        self._comm.Alltoallv([source, sent, self._row], [target, received, self._row])
        return out, received


class Copy(_OnGroup):
    name = "copy"

    def forms(self, case: Case) -> list[Form]:
        work = Rows(case, self._world.rank, self._world.size)
        return [Form(work, "out.copy_(rows)", {"out": work.y, "rows": work.rows})]


def contenders(world: "Group", against: Sequence[str]) -> list[Contender]:
    on_mpi = [PlainOnMpi(world)] if "mpi" in against else []
    return [Fused(world), Plain(world), *on_mpi, Copy(world)]
