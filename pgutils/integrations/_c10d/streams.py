"""Asynchronous calls on CUDA tensors.

`torch.accelerator`'s streams and events are C++ objects, and cost a fraction of `torch.cuda`'s.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, accelerator
from torch.futures import Future

from ..._group.group import Group
from ..._native import core
from .untraced import untraced
from .works import HostWork, Timeout, Work


@functools.cache
def _side_stream(device: int) -> tuple[torch.Stream, int]:
    """One for all groups: kernels that wait for peers must not crowd each other off the GPU."""
    stream = torch.cuda.Stream(device, priority=-1)
    return stream, stream.cuda_stream


def _on(stream: torch.Stream, function: Callable[..., Any], *args: Any) -> Any:
    """`with stream` keeps its state in the stream, which threads share."""
    device = accelerator.current_device_index()
    before = accelerator.current_stream(stream.device_index)
    accelerator.set_stream(stream)  # which makes its device the current one, too
    try:
        return function(*args)
    finally:
        accelerator.set_stream(before)
        if device != stream.device_index:
            accelerator.set_device_index(device)


def aside(outputs: list[Tensor], used: list[Tensor], call: Callable[[core.Aside], Any]) -> Work:
    """Makes a call after what the caller's stream holds now, and beside what it gets next."""
    device = used[0].get_device()
    stream, address = _side_stream(device)
    native = core.Aside(device, address)
    _on(stream, call, native)
    native.end()
    for x in used:
        if x.is_cuda:
            x.record_stream(stream)  # or the allocator could hand it out while it is in use
    return StreamWork(outputs, stream, native)


def allreduce_aside(group: Group, x: Tensor, op: str | None) -> Work:
    """The same for a contiguous tensor, with which torch has nothing to do on that stream."""
    device = x.get_device()
    stream, address = _side_stream(device)
    native = core.Aside(device, address)
    native.allreduce(group, x, op)
    x.record_stream(stream)
    return StreamWork([x], stream, native)


@untraced
class StreamWork(Work):
    """A call on the side stream."""

    def __init__(self, tensors: list[Tensor], stream: torch.Stream, native: core.Aside) -> None:
        super().__init__(tensors)
        self._stream, self._native = stream, native

    def wait(self, timeout: Timeout = None) -> bool:
        self._native.join()
        return True

    def is_completed(self) -> bool:
        return self._native.is_completed()

    def get_future(self) -> Future:
        return _on(self._stream, super().get_future)


@untraced
class MessageWork(HostWork):
    """Once it has ended on the host, its copy is in the stream on which it was posted."""

    def __init__(self, tensors: list[Tensor], *args: Any) -> None:
        self._stream = accelerator.current_stream(tensors[0].get_device())
        super().__init__(tensors, *args)

    def wait(self, timeout: Timeout = None) -> bool:
        super().wait(timeout)
        if (waiter := accelerator.current_stream(self._stream.device_index)) != self._stream:
            waiter.wait_stream(self._stream)
        return True

    def _keep_promise(self, promise: Future) -> None:
        _on(self._stream, super()._keep_promise, promise)


class CapturedReceives:
    """In a graph, a receive holds up its stream until the message comes.

    Ranks that all post receives before their sends, as `batch_isend_irecv` allows, would wait for
    each other. So receives enter the graph, in their order, when one of them is waited for.
    """

    def __init__(self) -> None:
        self._waiting: collections.deque[_CapturedReceive] = collections.deque()

    def add(self, group: Group, x: Tensor, source: int | None, tag: int) -> Work:
        self._waiting.append(_CapturedReceive(x, lambda: group.recv(x, source, tag), self._waiting))
        return self._waiting[-1]


@untraced
class _CapturedReceive(Work):
    def __init__(self, x: Tensor, post: Callable[[], Any], waiting: Any) -> None:
        super().__init__([x])
        self._post, self._waiting = post, waiting

    def wait(self, timeout: Timeout = None) -> bool:
        while self in self._waiting:
            self._waiting.popleft()._post()
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def get_future(self) -> Future:
        self.wait()
        return super().get_future()
