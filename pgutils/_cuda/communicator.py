"""Starting a group's NCCL communicator: the wrapped group's, or one of our own."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .._bootstrap.bootstrap import Bootstrap
from .._errors import BackendError
from .._native.core import NcclCommunicator
from .._native.errand import Errand
from .steps import Unavailable, together

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_START = 120.0


def why_unavailable() -> str:
    """Why this process cannot use NCCL; empty if it can."""
    try:
        import torch  # noqa: F401  (it loads the one that it was built with)

        NcclCommunicator.load()
    except ImportError:
        return "torch is missing"
    except BackendError:
        return "this torch has no NCCL library"
    return ""


def identity(device: int) -> tuple[str, str]:
    """What NCCL tells ranks apart by."""
    import torch

    return os.environ.get("NCCL_HOSTID", ""), str(torch.cuda.get_device_properties(device).uuid)


def why_indistinct(identities: Iterable[tuple[str, str]]) -> str:
    identities = list(identities)
    if len(set(identities)) == len(identities):
        return ""
    return "ranks share a GPU, which NCCL accepts only with a different NCCL_HOSTID on each"


class WrappedCommunicator:
    """torch's backend, with the calls of `NcclCommunicator`. Each wait only orders the stream."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def end(self, *, abort: bool) -> None:
        """It is torch's to end."""

    def _options(self, name: str, op: str | None, root: int | None = None) -> Any:
        import torch.distributed as dist

        options = getattr(dist, f"{name}Options")()
        if op is not None:
            options.reduceOp = getattr(dist.ReduceOp, op.upper())
        if root is not None:
            options.rootRank = root
        return options

    def allreduce(self, source: "Tensor", target: "Tensor", op: str) -> None:
        if source.data_ptr() != target.data_ptr():
            target.copy_(source)
        self._backend.allreduce([target], self._options("Allreduce", op)).wait()

    def reduce_scatter(self, source: "Tensor", target: "Tensor", op: str) -> None:
        options = self._options("ReduceScatter", op)
        self._backend._reduce_scatter_base(target, source, options).wait()

    def reduce(self, tensor: "Tensor", op: str, root: int) -> None:
        self._backend.reduce([tensor], self._options("Reduce", op, root)).wait()

    def broadcast(self, tensor: "Tensor", root: int) -> None:
        self._backend.broadcast([tensor], self._options("Broadcast", None, root)).wait()

    def allgather(self, source: "Tensor", target: "Tensor") -> None:
        self._backend._allgather_base(target, source).wait()

    def alltoall(self, sources: Sequence["Tensor"], targets: Sequence["Tensor"]) -> None:
        self._backend.alltoall(list(targets), list(sources), self._options("AllToAll", None)).wait()


Communicator = NcclCommunicator | WrappedCommunicator


def _wrapped(pg: Any, device: int) -> WrappedCommunicator | None:
    import torch
    import torch.distributed as dist

    if not (isinstance(pg, dist.ProcessGroup) and dist.is_nccl_available()):
        return None
    try:
        backend = pg._get_backend(torch.device("cuda", device))
    except RuntimeError:
        return None
    return WrappedCommunicator(backend) if isinstance(backend, dist.ProcessGroupNCCL) else None


def _self_test(communicator: Communicator, size: int, device: int) -> None:
    import torch

    with torch.cuda.stream(torch.cuda.Stream(device)):
        ones = torch.ones(size, device=f"cuda:{device}")
        communicator.allreduce(ones, ones, "sum")
        if ones.tolist() != [size] * size:
            raise BackendError("its self-test gave a wrong sum")


def _on_all_ranks(peers: Bootstrap, step: Callable[[], None]) -> None:
    """Runs a step that may hang if it fails elsewhere. Raises `Unavailable` on all, or on none."""
    seconds = min(peers.timeout, _LONGEST_START)
    with Errand(step) as errand:

        def has_ended() -> bool:
            if not errand.wait(0.05):
                return False
            try:
                errand.result()
            except RuntimeError as error:  # torch's
                raise BackendError(str(error).partition("\n")[0]) from error
            return True

        # Counted in turns, which all ranks count alike.
        for _ in range(int(seconds / 0.05) + 1):
            if all(together(peers, has_ended)):
                return
    raise Unavailable(f"it did not start in {seconds:g} s")


def start(peers: Bootstrap, pg: Any, device: int) -> Communicator:
    """Collective. Raises `Unavailable` on all ranks, or on none."""
    made: list[Communicator] = []
    if wrapped := _wrapped(pg, device):
        made.append(wrapped)
    else:
        name = together(peers, NcclCommunicator.unique_name if peers.rank == 0 else bytes)[0]
    try:
        if not made:
            _on_all_ranks(
                peers, lambda: made.append(NcclCommunicator(name, peers.rank, peers.size, device))
            )
        _on_all_ranks(peers, lambda: _self_test(made[0], peers.size, device))
    except BaseException:
        for communicator in made:
            communicator.end(abort=True)
        raise
    return made[0]
