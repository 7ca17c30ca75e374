from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, Self, TypeAlias, TypeVar, final, overload

from typing_extensions import disjoint_base

from .._results import Gathered, Message

_T = TypeVar("_T")
_Timeout: TypeAlias = float | timedelta | None

ALL_DTYPES: tuple[str, ...]
DTYPES: tuple[str, ...]
OPS: tuple[str, ...]
ALGORITHMS: tuple[str, ...]
FUSED_DTYPES: tuple[str, ...]
COLLECTIVES: tuple[str, ...]
TRANSFERS: dict[str, int]
CUDA_LIMITS: dict[str, int]
EXPERT_LIMITS: dict[str, int]
MAX_RANKS: int
MAX_LOCAL_RANKS: int

def encode_error(error: BaseException) -> tuple[int, str, list[int]]: ...
def decode_error(kind: int, text: str, ranks: list[int]) -> BaseException: ...
def minority(opinions: list[list[int]]) -> list[int]: ...
def sleep_if_woken_at_exit() -> None: ...
def call_or_exit(function: Callable[[], _T], seconds: float, last_words: str) -> _T: ...
def read_allreduce_options(options: object) -> int: ...
def load_torch(exchange: bool = True, libtorch: bool = True) -> bool: ...
def inspect(x: Any) -> tuple[str, tuple[int, ...], tuple[int, ...], int, bool, Any]: ...
def expert_route(
    group: Group,
    text: str,
    ids: Any,
    head: Any,
    places: Any,
    counts: Any,
    offsets: Any,
    options: tuple[int, int | None, int | None, int],
    kernel: int = 0,
) -> Any: ...
def expert_move(
    group: Group,
    text: str,
    combines: bool,
    head: Any,
    places: Any,
    tokens: int,
    pairs: list[tuple[Any, Any]],
    weights: Any,
    kernel: int = 0,
) -> None: ...
def reads_tensor_fields() -> bool: ...
def expert_range(experts: int, size: int, rank: int) -> range: ...
def expert_fault_address(group: Group, spare_status: int) -> int: ...
def fail_with_too_many_tokens(group: Group, tokens: int, max_tokens: int) -> None: ...
def segment_bytes(local_size: int, size: int) -> int: ...
def serve_cpp(server: object) -> None: ...
def set_standing(world: Group | None, local: Group | None) -> None: ...
def allowed_cpus() -> list[int]: ...
def set_thread_limits(cores: int, fallback: int, forced: int) -> None: ...
def threads_for(nbytes: int) -> int: ...
def allow_single_copy(allowed: bool) -> None: ...
def single_copy_bytes() -> int: ...
def simd_level() -> str: ...

@final
class SharedMemory:
    def __new__(cls, fd: int, size: int) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def claim(self, rank: int) -> None: ...
    def close_file(self) -> None: ...

@final
class Work:
    def is_completed(self) -> bool: ...
    def wait(self, timeout: _Timeout = None) -> Any: ...
    def cancel(self) -> bool: ...
    def add_done_callback(self, fn: Callable[[Work], object]) -> None: ...
    def __await__(self) -> Generator[Any, None, Any]: ...
    def _pending(self) -> Work | None: ...
    def _watch(self, watcher: Callable[[], object]) -> bool: ...
    def _unwatch(self, watcher: Callable[[], object]) -> None: ...
    def _patience(self) -> float | None: ...
    def _expire(self) -> bool: ...

@final
class SetUpCalls:
    def __new__(cls, group: Group, name: str) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> float: ...
    def exchange(self, data: bytes) -> list[bytes]: ...
    def send(self, data: bytes, dst: int, channel: int) -> None: ...
    def receive(self, src: int, channel: int, timeout: float) -> bytes: ...
    def check(self) -> None: ...

@final
class Link:
    def __new__(cls, group: Group) -> Self: ...
    @property
    def drained(self) -> bool: ...
    @property
    def traffic(self) -> tuple[int, int]: ...
    def send_raw(self, rank: int, frame: bytes) -> None: ...

@disjoint_base
class Transport: ...

@final
class Relay(Transport):
    def __new__(cls, any_peer: bool, eager: int) -> Self: ...
    def take(self, seconds: float) -> list[tuple[int, int, int, bool, Any]]: ...
    def wake(self) -> None: ...
    def finish(self, number: int, peer: int, data: Any, failure: str = "") -> None: ...

def mpi_transport(abi: dict[str, Any], comm: int) -> Transport | None: ...
def gloo_transport(backend: Any, rank: int, interfaces: int) -> Transport | None: ...
def gloo_tag(channel: int, rank: int, peer: int, interfaces: int) -> int: ...
def nap_seconds(idle: float) -> float: ...

@final
class CudaDispatcher:
    def __new__(cls, group: Group) -> Self: ...
    def configure(
        self,
        device: int,
        multiprocessors: int,
        dependent_launch: bool,
        base: int,
        stride: int,
        status: int,
    ) -> None: ...
    def settle(
        self,
        no_kernels: str,
        no_nccl: str,
        reach: str,
        local_kernels: bool,
        reproducible: bool,
        oneshot_max: int,
        fused_oneshot_max: int,
        nccl_min: int,
    ) -> None: ...
    def load(self, dtype: str | None, op: str, fused: bool, module: int) -> None: ...
    def carry_by_kernels(self, module: int, outboxes: object) -> None: ...
    def carry_by_nccl(self) -> None: ...
    def lines(self) -> NcclLines | None: ...
    def parcels(self) -> int: ...
    def allow_skipping(self) -> None: ...
    def watch_nccl(self, own: NcclCommunicator | None) -> None: ...
    def add_user_buffer(self, address: int, nbytes: int, address_at: list[int]) -> None: ...
    def remove_user_buffer(self, address: int) -> None: ...
    def set_mnnvl(self, buffer: tuple[int, ...]) -> None: ...
    def graph_counter(self) -> int: ...
    def mnnvl_allreduce(
        self,
        x: Any,
        out: Any,
        buffer: tuple[int, ...],
        dependent_launch: bool,
        fusion: tuple[Any, ...] | None = None,
    ) -> None: ...

def gpu_becomes_idle(device: int, seconds: float) -> bool: ...

@final
class NcclCommunicator:
    def __new__(cls, unique_name: bytes, rank: int, size: int, device: int) -> Self: ...
    @staticmethod
    def load() -> None: ...
    @staticmethod
    def unique_name() -> bytes: ...
    def end(self, *, abort: bool) -> None: ...
    def allreduce(self, source: Any, target: Any, op: str) -> None: ...
    def reduce_scatter(self, source: Any, target: Any, op: str) -> None: ...
    def reduce(self, tensor: Any, op: str, root: int) -> None: ...
    def broadcast(self, tensor: Any, root: int) -> None: ...
    def allgather(self, source: Any, target: Any) -> None: ...
    def alltoall(self, sources: Sequence[Any], targets: Sequence[Any]) -> None: ...

@final
class NcclLines:
    def free(self) -> None: ...

@final
class Aside:
    def __new__(cls, device: int, stream: int) -> Self: ...
    def end(self) -> None: ...
    def allreduce(self, group: Group, x: Any, op: Any) -> None: ...
    def join(self) -> None: ...
    def is_completed(self) -> bool: ...

def this_process() -> int: ...
def observe(fd: int) -> dict[str, Any]: ...
def follow_waits(waits: dict[int, set[int]], start: set[int]) -> tuple[list[int], bool, str]: ...

@final
class Journal:
    def __new__(cls, group: Group) -> Self: ...
    def introduce(self, job: int, members: list[tuple[int, int, int, str]]) -> None: ...
    def history(self) -> list[tuple[int, str, float]]: ...
    def stats(self) -> tuple[int, int, list[float]]: ...

@final
class Survivors:
    def __new__(cls, group: Group) -> Self: ...
    def put(self, key: str, value: bytes) -> bytes: ...
    def get(self, key: str) -> bytes | None: ...
    def gone(self, ranks: list[int]) -> list[int]: ...
    def died(self, rank: int) -> bool: ...
    def show_wait(self, ranks: list[int], seconds: float) -> None: ...
    def hide_wait(self) -> None: ...

@disjoint_base
class Group:
    def __new__(
        cls,
        name: str,
        rank: int,
        hosts: list[int],
        mapping: SharedMemory,
        connection: object,
        timeout: float,
        oversubscribed: bool,
        oneshot_max: int,
        make_cuda_state: Callable[[Any], object],
    ) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> float: ...
    @timeout.setter
    def timeout(self, seconds: float | timedelta) -> None: ...
    def allreduce(
        self,
        x: Any,
        op: Any = "sum",
        *,
        out: Any = None,
        algorithm: str | None = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    def allreduce_coalesced(
        self,
        buffers: Iterable[Any],
        op: Any = "sum",
        *,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    def allgather(
        self,
        x: Any,
        *,
        dim: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    @overload
    def allgatherv(
        self,
        x: Any,
        sizes: Sequence[int] | None = None,
        *,
        dim: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: Literal[False] = False,
    ) -> Gathered: ...
    @overload
    def allgatherv(
        self,
        x: Any,
        sizes: Sequence[int] | None = None,
        *,
        dim: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def allgatherv(
        self,
        x: Any,
        sizes: Sequence[int] | None = None,
        *,
        dim: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool,
    ) -> Any: ...
    def reduce_scatter(
        self,
        x: Any,
        op: Any = "sum",
        *,
        dim: int = 0,
        sizes: Sequence[int] | None = None,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    def alltoall(
        self, x: Any, *, out: Any = None, timeout: _Timeout = None, async_op: bool = False
    ) -> Any: ...
    @overload
    def alltoallv(
        self,
        x: Any,
        send_sizes: Sequence[int],
        recv_sizes: Sequence[int] | None = None,
        *,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: Literal[False] = False,
    ) -> Gathered: ...
    @overload
    def alltoallv(
        self,
        x: Any,
        send_sizes: Sequence[int],
        recv_sizes: Sequence[int] | None = None,
        *,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def alltoallv(
        self,
        x: Any,
        send_sizes: Sequence[int],
        recv_sizes: Sequence[int] | None = None,
        *,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool,
    ) -> Any: ...
    def broadcast(
        self, x: Any, root: int = 0, *, timeout: _Timeout = None, async_op: bool = False
    ) -> Any: ...
    def reduce(
        self,
        x: Any,
        op: Any = "sum",
        root: int = 0,
        *,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        dim: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        dim: int = 0,
        out: Any = None,
        timeout: _Timeout = None,
        async_op: bool = False,
    ) -> Any: ...
    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: Literal[True]) -> Work: ...
    @overload
    def barrier(self, *, timeout: _Timeout = None, async_op: bool) -> Any: ...
    @overload
    def send(
        self,
        x: Any,
        dst: int,
        tag: int = 0,
        *,
        timeout: _Timeout = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def send(
        self, x: Any, dst: int, tag: int = 0, *, timeout: _Timeout = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def send(
        self, x: Any, dst: int, tag: int = 0, *, timeout: _Timeout = None, async_op: bool
    ) -> Any: ...
    @overload
    def recv(
        self,
        out: Any = None,
        src: int | None = None,
        tag: int | None = 0,
        *,
        timeout: _Timeout = None,
        async_op: Literal[False] = False,
    ) -> Message: ...
    @overload
    def recv(
        self,
        out: Any = None,
        src: int | None = None,
        tag: int | None = 0,
        *,
        timeout: _Timeout = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def recv(
        self,
        out: Any = None,
        src: int | None = None,
        tag: int | None = 0,
        *,
        timeout: _Timeout = None,
        async_op: bool,
    ) -> Any: ...
    @overload
    def allgather_object(
        self, obj: _T, *, timeout: _Timeout = None, async_op: Literal[False] = False
    ) -> list[_T]: ...
    @overload
    def allgather_object(
        self, obj: _T, *, timeout: _Timeout = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def allgather_object(self, obj: _T, *, timeout: _Timeout = None, async_op: bool) -> Any: ...
    @overload
    def gather_object(
        self, obj: _T, root: int = 0, *, timeout: _Timeout = None, async_op: Literal[False] = False
    ) -> list[_T] | None: ...
    @overload
    def gather_object(
        self, obj: _T, root: int = 0, *, timeout: _Timeout = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def gather_object(
        self, obj: _T, root: int = 0, *, timeout: _Timeout = None, async_op: bool
    ) -> Any: ...
    def broadcast_object(
        self, obj: Any, root: int = 0, *, timeout: _Timeout = None, async_op: bool = False
    ) -> Any: ...
    @overload
    def send_object(
        self,
        obj: Any,
        dst: int,
        tag: int = 0,
        *,
        timeout: _Timeout = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def send_object(
        self, obj: Any, dst: int, tag: int = 0, *, timeout: _Timeout = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def send_object(
        self, obj: Any, dst: int, tag: int = 0, *, timeout: _Timeout = None, async_op: bool
    ) -> Any: ...
    @overload
    def recv_object(
        self,
        src: int | None = None,
        tag: int | None = 0,
        *,
        timeout: _Timeout = None,
        async_op: Literal[False] = False,
    ) -> Message: ...
    @overload
    def recv_object(
        self,
        src: int | None = None,
        tag: int | None = 0,
        *,
        timeout: _Timeout = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def recv_object(
        self,
        src: int | None = None,
        tag: int | None = 0,
        *,
        timeout: _Timeout = None,
        async_op: bool,
    ) -> Any: ...
    def synchronize(self) -> None: ...
    def abort(self, reason: object) -> None: ...
    def _call(
        self,
        name: str,
        x: Any,
        out: Any = None,
        *,
        op: Any = "sum",
        root: int = 0,
        sizes: Sequence[int] | None = None,
        send_sizes: Sequence[int] | None = None,
        timeout: float = -1.0,
        async_op: bool = False,
        aside: Aside | None = None,
    ) -> Any: ...
    def _allreduce_tp(
        self,
        x: Any,
        algorithm: str | None = None,
        transfer: int = 0,
        fusion: tuple[Any, ...] | None = None,
    ) -> Any: ...
    def _refuse(self, name: str, error: object, async_op: bool = False) -> None: ...
    def _explain(self, collective: str, x: Any) -> str: ...
    def _add_shared(self, mapping: SharedMemory) -> None: ...
    def _check(self) -> None: ...
    def _close(self, exit_error: str) -> None: ...
