"""Peer memory that callers hold, and when it is freed."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .._bootstrap.bootstrap import Bootstrap
from .._errors import BackendError
from .._native import core
from . import driver
from .borrowed import Bytes
from .memory import PeerMemory
from .steps import Unavailable

if TYPE_CHECKING:
    import torch

LIMITS = core.CUDA_LIMITS
# A stage's half then holds 1 MiB for each of 4 ranks, or the longest fused row for each of 8.
_OWN_MNNVL_BYTES = 2 * LIMITS["mnnvl_stages"] * (4 << 20)
_LONGEST_SWEEP = 1.0


class _Retired(NamedTuple):
    device: int
    free: Callable[[], object]
    in_use: Callable[[], bool]


# Freeing waits for the device, which a finaliser must not do: it can run during a graph's capture.
_retired: list[_Retired] = []
_lock = threading.Lock()
_tensor_memory: "weakref.WeakKeyDictionary[Bytes, range]" = weakref.WeakKeyDictionary()


def retire(device: int, free: Callable[[], object], in_use: Callable[[], bool]) -> None:
    with _lock:
        _retired.append(_Retired(device, free, in_use))


def sweep() -> None:
    """Frees the retired memory that nothing uses any more, unless its device stays busy.

    Freeing waits for every kernel, of whatever group, and one may be waiting for a peer.
    """
    with _lock, contextlib.suppress(BackendError):
        unused = [entry for entry in _retired if not entry.in_use()]
        for device in {entry.device for entry in unused}:
            if not core.gpu_becomes_idle(device, _LONGEST_SWEEP):
                continue
            for entry in [entry for entry in unused if entry.device == device]:
                _retired.remove(entry)
                with contextlib.suppress(BackendError), driver.on(device):
                    entry.free()


def in_user_buffer(tensor: "torch.Tensor") -> bool:
    """Whether a CUDA tensor lies in the memory of `Group.empty`."""
    address = tensor.untyped_storage().data_ptr()
    return any(address in addresses for addresses in list(_tensor_memory.values()))


class MnnvlMemory:
    """Three stages of two halves, full of sentinels, and the state that rotates them."""

    def __init__(self, memory: PeerMemory, number: int) -> None:
        import torch

        self.memory, self.number = memory, number
        self.half_bytes = memory.stride // (2 * LIMITS["mnnvl_stages"]) // 128 * 128
        state = torch.zeros(LIMITS["workers"], dtype=torch.int32, device=f"cuda:{memory.device}")
        self.state = state.view(torch.uint32)
        self.clear()

    def clear(self) -> None:
        with driver.on(self.memory.device):
            driver.call("cuCtxSynchronize")
            words = self.memory.stride // 4
            driver.call("cuMemsetD32", self.memory.local, LIMITS["sentinel"], words)
            driver.call("cuCtxSynchronize")

    def describe(self, state: "torch.Tensor") -> tuple[int, ...]:
        """For the core."""
        memory = self.memory
        return (
            memory.base,
            memory.stride,
            memory.multicast,
            state.data_ptr(),
            self.half_bytes,
            self.number,
        )


class Buffers:
    """One group's. Its methods are collective, but for `close`.

    A rank keeps its peers' memory mapped for as long as any rank holds the buffer.
    """

    def __init__(
        self, peers: Bootstrap, native: core.CudaDispatcher, allocate: Callable[..., PeerMemory]
    ) -> None:
        """`allocate` takes a size in bytes, and the options of `CudaState.peer_memory`."""
        self._peers, self._native, self._peer_memory = peers, native, allocate
        self._numbers = itertools.count(1)
        self._held: dict[int, tuple[PeerMemory, weakref.ref[object]]] = {}
        self._own_mnnvl: MnnvlMemory | None = None

    def register(self, memory: PeerMemory, offset: int, nbytes: int) -> None:
        """Lets peers read inputs where they lie, in that part of `memory`."""
        bases = self._peers.gather(memory.base)
        address_at = [base + memory.rank * memory.stride + offset for base in bases]
        self._native.add_user_buffer(memory.local + offset, nbytes, address_at)

    def _allocate(self, nbytes: int, **options: bool) -> PeerMemory:
        dropped = {number for number, (_, holder) in self._held.items() if holder() is None}
        for number in set.intersection(*self._peers.gather(dropped)):
            memory, _ = self._held.pop(number)
            self._native.remove_user_buffer(memory.local)
            retire(memory.device, memory.free, lambda: False)
        sweep()
        return self._peer_memory(nbytes, **options)

    def tensor(self, shape: tuple[int, ...], dtype: "torch.dtype", nbytes: int) -> "torch.Tensor":
        """Raises `Unavailable` on all ranks, or on none."""
        memory = self._allocate(nbytes)
        holder = Bytes(memory.local, nbytes)
        self._held[next(self._numbers)] = memory, weakref.ref(holder)
        _tensor_memory[holder] = range(memory.local, memory.local + nbytes)
        self.register(memory, 0, nbytes)
        return holder.tensor(memory.device, dtype, shape)

    def mnnvl(self, nbytes: int, prefer_fabric: bool) -> MnnvlMemory:
        """Raises `Unavailable` on all ranks, or on none."""
        # Halves start on cache lines.
        nbytes += 2 * LIMITS["mnnvl_stages"] * 128
        memory = self._allocate(nbytes, prefer_fabric=prefer_fabric, multicast=True)
        holder = MnnvlMemory(memory, next(self._numbers))
        self._held[holder.number] = memory, weakref.ref(holder)
        self._peers.gather(None)  # no peer writes before all have cleared
        return holder

    def make_own_mnnvl(self, prefer_fabric: bool) -> None:
        """The buffer of strategy MNNVL."""
        try:
            self._own_mnnvl = own = self.mnnvl(_OWN_MNNVL_BYTES, prefer_fabric)
        except Unavailable as why:
            raise BackendError(f"the MNNVL buffer cannot be made: {why}") from None
        self._native.set_mnnvl(own.describe(own.state))

    def close(self, in_a_graph: Callable[[], bool]) -> None:
        own = self._own_mnnvl  # its state lives as long as its memory

        def retire_held(memory: PeerMemory, holder: "weakref.ref[object]") -> None:
            retire(memory.device, memory.free, lambda: holder() not in (None, own) or in_a_graph())

        for memory, holder in self._held.values():
            retire_held(memory, holder)
        self._held, self._own_mnnvl = {}, None
