"""MPI as a contender: mpi4py on numpy arrays, with explicit datatypes."""

import itertools
from typing import TYPE_CHECKING, Any

import torch

from ..._errors import ConfigError
from . import workload
from .case import Case, Unsupported
from .contender import Form, pingpong, plain, with_epilogue
from .hosts import Pretend
from .workload import Workload

if TYPE_CHECKING:
    from ... import Group

_LOGICAL = {"sum": "lor", "max": "lor", "prod": "land", "min": "land"}


class Mpi:
    name = "mpi"

    def __init__(self, world: "Group", pretend: Pretend | None = None) -> None:
        if world.backend != "mpi":
            raise ConfigError(
                "the ranks are not on MPI: start them with mpiexec or --ranks, "
                "with PGUTILS_BACKEND and TLLM_DISABLE_MPI unset"
            )
        from mpi4py import MPI

        self._mpi = MPI
        self._comm = MPI.COMM_WORLD
        vendor, version = MPI.get_vendor()
        level = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")[MPI.Query_thread()]
        self.version = f"{vendor} {'.'.join(map(str, version))} with THREAD_{level}"
        if pretend and pretend.mixed:
            near = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
            together = near.size
            near.Free()
            if together != world.local_size:
                raise ConfigError(
                    f"{vendor} puts {together} ranks on a host, not {world.local_size}: "
                    "use Open MPI 4 or MPICH, or one rank a host"
                )

    def forms(self, case: Case) -> list[Form]:
        if case.device != "cpu":
            raise Unsupported("MPI is timed on the CPU only")
        if plain(case) in ("allreduce", "reduce"):
            return [self._form(case, True, "in place"), self._form(case, False, "out of place")]
        return [self._form(case, False, "")]

    def _form(self, case: Case, in_place: bool, name: str) -> Form:
        mpi, comm = self._mpi, self._comm
        work = Workload(case, comm.rank, comm.size, workload.arrays, in_place)
        names: dict[str, Any] = {"comm": comm, "IN_PLACE": mpi.IN_PLACE}
        if work.op is None:
            x, y = (t.view(torch.uint8).numpy() for t in (work.x, work.y))
            datatype = mpi.BYTE
        elif work.op == "avg":
            raise Unsupported("MPI has no avg")
        elif not workload.numpy_holds(case) or case.dtype == "float16":
            raise Unsupported(f"standard MPI cannot reduce {case.dtype}")
        else:
            x, y = work.x.numpy(), work.y.numpy()
            datatype = mpi.Datatype.fromcode(x.dtype.char)
            op = work.op
            if case.dtype == "bool":
                op = _LOGICAL.get(op, "l" + op[1:])
            names["op"] = getattr(mpi, op.upper())
        sizes = [size * work.dtype.itemsize for size in work.sizes]
        starts = list(itertools.accumulate(sizes[:-1], initial=0))
        names.update(x=(x, datatype), y=(y, datatype), parts=(y, sizes, starts, datatype))
        names["parts_of_x"] = x, sizes, starts, datatype
        at_root = comm.rank == case.root
        statement = {
            "allreduce": f"comm.Allreduce({'IN_PLACE' if in_place else 'x'}, y, op)",
            "allgather": "comm.Allgather(x, y)",
            "allgatherv": "comm.Allgatherv(x, parts)",
            "reduce_scatter": "comm.Reduce_scatter_block(x, y, op)",
            "alltoall": "comm.Alltoall(x, y)",
            "alltoallv": "comm.Alltoallv(parts_of_x, parts)",
            "broadcast": "comm.Bcast(x, root)",
            "reduce": f"comm.Reduce({'IN_PLACE' if in_place and at_root else 'x'}, "
            f"{'y' if at_root else None}, op, root)",
            "gather": "comm.Gather(x, y, root)",
            "scatter": "comm.Scatter(x, y, root)",
            "barrier": "comm.Barrier()",
            "pingpong": pingpong(work.rank, "comm.Send(x, {peer})", "comm.Recv(y, {peer})"),
            "allgather_object": "kept[0] = comm.allgather(obj)",
        }[plain(case)]
        # MPI moves buffered sends only from inside an MPI call, so a rank stays until all are done.
        return with_epilogue(Form(work, statement, names, name, finish=comm.Barrier))
