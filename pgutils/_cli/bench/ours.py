"""pgutils as a contender."""

from typing import TYPE_CHECKING, Any

from ... import _config
from ..._bootstrap.cores import force_threads
from . import workload
from .case import Case, Unsupported
from .contender import Form, pingpong, plain, with_epilogue
from .workload import Workload

if TYPE_CHECKING:
    from ... import Group


class Ours:
    """`buffers` is "numpy", "torch" or "shared" (from `Group.empty`); None takes numpy where it
    can. With `fuse` off, "fused" is the plain all-reduce followed by torch's operations."""

    def __init__(
        self,
        group: "Group",
        *,
        buffers: str | None = None,
        algorithm: str | None = None,
        in_place: bool = True,
        fuse: bool = True,
        learn_sizes: bool = False,
    ) -> None:
        self.name = "/".join(filter(None, ("pgutils" if fuse else "unfused", buffers, algorithm)))
        self._group, self._buffers, self._algorithm = group, buffers, algorithm
        self._in_place, self._fuse, self._learn_sizes = in_place, fuse, learn_sizes

    def forms(self, case: Case) -> list[Form]:
        group, fused = self._group, case.collective == "fused"
        as_arrays = self._buffers != "torch" and workload.numpy_holds(case) and not fused
        if self._buffers == "numpy" and not as_arrays:
            raise Unsupported("this call takes no numpy array: use --input torch")
        if self._algorithm and plain(case) != "allreduce":
            raise Unsupported("only an all-reduce takes an algorithm")
        allocate = workload.arrays if as_arrays else workload.tensors(case)
        if self._buffers == "shared":
            allocate = lambda count, dtype: group.empty((count,), dtype, case.device)  # noqa: E731
        in_place = self._in_place and not (fused and self._fuse)
        work = Workload(case, group.rank, group.size, allocate, in_place)

        if fused and self._fuse:
            form = self._fused(work)
        else:
            x, y = (work.x.numpy(), work.y.numpy()) if as_arrays else (work.x, work.y)
            names = {"group": group, "x": x, "y": y, "sizes": work.sizes}
            form = with_epilogue(Form(work, self._statement(work), names))
        form.finish = group.synchronize
        form.capturable = not (self._learn_sizes and case.collective in ("allgatherv", "alltoallv"))
        buffers = self._buffers or ("numpy" if as_arrays else "torch")
        form.details = lambda: {"input": buffers, "route": self._route(work)}
        return [form]

    def _route(self, work: Workload) -> str | None:
        if self._algorithm or not work.case.kind.sized or work.case.collective == "pingpong":
            return self._algorithm
        return self._group.explain(plain(work.case), work.x)

    def _statement(self, work: Workload) -> str:
        at_root = work.rank == work.case.root
        op = f", {work.op!r}" if work.op != "sum" else ""
        out = "" if work.in_place else ", out=y"
        root_out = out if at_root else ""
        algorithm = f", algorithm={self._algorithm!r}" if self._algorithm else ""
        sizes = None if self._learn_sizes else "sizes"
        return {
            "allreduce": f"group.allreduce(x{op}{out}{algorithm})",
            "allgather": "group.allgather(x, out=y)",
            "allgatherv": f"group.allgatherv(x, {sizes}, out=y)",
            "reduce_scatter": f"group.reduce_scatter(x{op}, out=y)",
            "alltoall": "group.alltoall(x, out=y)",
            "alltoallv": f"group.alltoallv(x, sizes, {sizes}, out=y)",
            "broadcast": "group.broadcast(x, root)",
            "reduce": f"group.reduce(x, {work.op!r}, root{root_out})",
            "gather": f"group.gather(x, root{root_out})",
            "scatter": f"group.scatter({'x' if at_root else None}, root, out=y)",
            "barrier": "group.barrier()",
            "pingpong": pingpong(work.rank, "group.send(x, {peer})", "group.recv(y, {peer})"),
            "allgather_object": "kept[0] = group.allgather_object(obj)",
        }[plain(work.case)]

    def _fused(self, work: Workload) -> Form:
        from ... import tp

        strategy = self._algorithm or ("ub" if self._buffers == "shared" else "auto")
        names: dict[str, Any] = {
            "allreduce": tp.allreduce,
            "x": work.x.view_as(work.residual),
            "config": tp.ParallelConfig(
                tensor_parallel_size=work.ranks, tensor_parallel_rank=work.rank, group=self._group
            ),
            "strategy": tp.AllReduceStrategy[strategy.upper()],
            "params": tp.AllReduceParams(
                fusion_op=tp.AllReduceFusionOp.RESIDUAL_RMS_NORM,
                residual=work.residual,
                norm_weight=work.weight,
                eps=workload.EPS,
            ),
        }
        statement = "kept[0] = allreduce(x, None, config, strategy, all_reduce_params=params)"
        return Form(work, statement, names)


class OneThread(Ours):
    """Ours, kept to the calling thread, on a rank that has several cores."""

    def __init__(self, group: "Group", *, in_place: bool, learn_sizes: bool) -> None:
        super().__init__(group, in_place=in_place, learn_sizes=learn_sizes)
        self.name = "one-thread"

    def forms(self, case: Case) -> list[Form]:
        [form] = super().forms(case)
        form.start, form.finish = lambda: force_threads(1), self._finish
        return [form]

    def _finish(self) -> None:
        force_threads(_config.threads())
        self._group.synchronize()
