"""c10d's calls, run on a pgutils Group."""

import datetime
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ... import _config
from ..._bootstrap.c10d import C10dBackend
from ..._group import registry, wrapping
from ..._group.group import Group
from ..._native import arguments, core
from . import dispatcher, finishers, plans, sparse, streams, works
from .options import Options, read
from .plans import Plan, Tensors
from .untraced import untraced
from .works import Work

NAME = "pgutils"
DONE = Work([])  # of every blocking call: torch only waits for it
_SHORTEST_WAIT = 0.001  # seconds: c10d counts in milliseconds

_finishers: weakref.WeakSet[finishers.Finisher] = weakref.WeakSet()
os.register_at_fork(after_in_child=_finishers.clear)


def _join_finishers() -> None:
    for finisher in list(_finishers):
        finisher.join()


registry.exit_hooks.append(_join_finishers)

_Base: Any = c10d.Backend if dispatcher.REACHES_PYTHON else object


@untraced
class Backend(_Base):
    """A c10d backend where torch lets Python write one, and otherwise an object that acts so."""

    supports_splitting = supports_coalescing = supports_shrinking = False
    supports_time_estimate = False

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, name: str
    ) -> None:
        if dispatcher.REACHES_PYTHON:
            super().__init__(rank, size)
        _config.check()
        self._rank, self._size, self._timeout = rank, size, timeout
        seconds = _config.timeout() or timeout.total_seconds()
        backend = C10dBackend.on_store(store, rank, size, timeout=seconds)
        self.group = wrapping.create(Group, backend, f"torch.distributed {name}", seconds, None)
        self.group._serves_torch = True
        core.CudaDispatcher(self.group).allow_skipping()
        self._collectives, self._messages = finishers.InOrder(), finishers.AnyOrder()
        _finishers.update((self._collectives, self._messages))
        self._batch: list[Work] | None = None
        self._captured_receives = streams.CapturedReceives()

    def _run(
        self, name: str, options: Options, outputs: Any, plan: Callable[..., list[Plan]], *args: Any
    ) -> Work:
        try:
            steps = plan(*args)
            if options.factor is not None:
                steps = [plans.premultiplied(step, options.factor) for step in steps]
        except Exception as error:
            self.group._refuse(name, error, not options.blocking)
            raise
        *earlier, last = steps
        # If ranks disagree on one of several calls, none may have queued the next.
        for step in earlier:
            self._run_now(step, options)
        if options.blocking:
            self._run_now(last, options)
            return DONE
        tensors = [plans.arrived(x) for x in plans.flatten(outputs)]
        buffer = last.out if last.x is None else last.x
        if buffer is None or not buffer.is_cuda:
            then = last.finish if last.copies or last.unpack else None
            native = self._call(last, options, True)
            return self.started(works.HostWork(tensors, native, self._collectives, then))
        if last.unpack:  # it waits for the GPU, and allocates what the caller will use
            self._run_now(last, options)
            return self.started(Work(tensors))
        used = [x for x in plans.flatten((last.x, last.out, last.copies)) if x is not None]
        # A future orders streams only for the tensors in it, and a gather may have no output.
        call = functools.partial(self._run_now, last, options)
        return self.started(streams.aside(tensors or [buffer], used, call))

    def _call(
        self, plan: Plan, options: Options, async_op: bool, aside: core.Aside | None = None
    ) -> Any:
        if plan.name == "allreduce_coalesced":
            parts = [source for _, source in plan.copies]
            timeout = options.timeout if options.timeout > 0 else None
            reduce: Any = self.group.allreduce_coalesced
            return reduce(parts, options.op, timeout=timeout, async_op=async_op)
        return self.group._call(
            plan.name,
            plan.x,
            plan.out,
            op=options.op,
            root=options.root,
            sizes=plan.sizes,
            send_sizes=plan.send_sizes,
            timeout=options.timeout,
            async_op=async_op,
            aside=aside,
        )

    def _run_now(self, plan: Plan, options: Options, aside: core.Aside | None = None) -> None:
        plan.finish(self._call(plan, options, False, aside))

    def started(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        if c10d._allow_inflight_collective_as_graph_input():
            for x in work._tensors:
                c10d._register_work(x, work)
        return dispatcher.hand_over(work)

    def allreduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "op")
        match plans.flatten(tensors):
            case [Tensor(is_sparse=True) as x]:
                return self._run("allreduce", options, x, sparse.allreduce, x, options)
        return self._run("allreduce", options, tensors, plans.in_place, "allreduce", tensors)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "op")
        return self._run(
            "allreduce_coalesced", options, tensors, plans.allreduce_coalesced, tensors
        )

    def reduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "root", "op")
        return self._run("reduce", options, tensors, plans.in_place, "reduce", tensors)

    def broadcast(self, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "root")
        return self._run("broadcast", options, tensors, plans.in_place, "broadcast", tensors)

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        plan = plans.allgather, outputs, inputs, self._rank, self._size
        return self._run("allgather", read(args, kwargs), outputs, *plan)

    def all_gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Work:
        plan = plans.allgather_single, output, input
        return self._run("allgather", read(args, kwargs), output, *plan)

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        plan = plans.allgather_coalesced, outputs, inputs, self._size
        return self._run("allgather", read(args, kwargs), outputs, *plan)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        plan = plans.allgather_single_coalesced, outputs, inputs, self._size
        return self._run("allgather", read(args, kwargs), outputs, *plan)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "root")
        plan = plans.gather, outputs, inputs, options.root == self._rank, self._size
        return self._run("gather", options, outputs, *plan)

    def gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "root")
        plan = plans.gather_single, output, input, options.root == self._rank
        return self._run("gather", options, output, *plan)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs, "root")
        plan = plans.scatter, outputs, inputs, options.root == self._rank, self._size
        return self._run("scatter", options, outputs, *plan)

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Work:
        plan = plans.reduce_scatter, outputs, inputs, self._rank, self._size
        return self._run("reduce_scatter", read(args, kwargs, "op"), outputs, *plan)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any
    ) -> Work:
        plan = plans.reduce_scatter_single, output, input, self._size
        return self._run("reduce_scatter", read(args, kwargs, "op"), output, *plan)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        plan = plans.reduce_scatter_single_coalesced, outputs, inputs, self._size
        return self._run("reduce_scatter", read(args, kwargs, "op"), outputs, *plan)

    def alltoall(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Work:
        plan = plans.alltoall, outputs, inputs, self._size
        return self._run("alltoall", read(args, kwargs), outputs, *plan)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *args: Any,
        **kwargs: Any,
    ) -> Work:
        rows = output_split_sizes, input_split_sizes
        plan = plans.alltoall_single, output, input, *rows, self._size
        return self._run("alltoall", read(args, kwargs), output, *plan)

    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        options = read(args, kwargs)
        if options.blocking:
            self.group._call("barrier", None, timeout=options.timeout)
            return DONE
        return self._run("barrier", options, [], lambda: [Plan("barrier", None)])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Here alone, a timeout of zero is no time at all. C++ passes it in an options object."""
        timeout = getattr(timeout, "timeout", timeout)
        unset = timeout is None or timeout.days < 0
        limit = -1 if unset else max(timeout.total_seconds(), _SHORTEST_WAIT)
        self.group._call("barrier", None, timeout=limit)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        x = plans.one(tensors)
        return self._message(x, self.group.send(x, dstRank, tag, async_op=True))

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work:
        x = plans.one(tensors)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return self.started(self._captured_receives.add(self.group, x, srcRank, tag))
        return self._message(x, self.group.recv(x, srcRank, tag, async_op=True))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _message(self, x: Tensor, native: Any) -> Work:
        kind = streams.MessageWork if x.is_cuda else works.HostWork
        return self.started(kind([x], native, self._messages))

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch or [], None
        return dispatcher.hand_over(works.Batch(batch))

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend":
        """torch splits every backend of a group in which NCCL is bound to a device."""
        if self._rank not in ranks:
            raise ValueError(
                f"rank {self._rank} is in none of the new groups, which torch cannot be told by a "
                "backend in Python: give it a group of its own, or use new_group"
            )
        rank = ranks.index(self._rank)
        return Backend(store, rank, len(ranks), options._timeout, options.group_name)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.group.timeout = arguments.seconds(timeout)
        self._timeout = timeout

    def abort(self) -> None:
        self.group.abort("the process group was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        try:
            self.group.close()
        finally:
            self._collectives.join()
            self._messages.join()

    def getBackendName(self) -> str:
        return NAME

    name = getBackendName

    @property
    def options(self) -> Any:
        options: Any = c10d.Backend.Options
        return options(NAME, self._timeout)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False
