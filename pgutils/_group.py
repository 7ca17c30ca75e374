"""The public Group: making, splitting and closing. Its collectives are in _native/group.pxi."""

import collections
import contextlib
import hashlib
import operator
from typing import TYPE_CHECKING, Any, Self

from . import _arguments, _config, _registry, _setup, _shared, _wrapping
from ._backends import Backend, absent
from ._errors import Error, TimeoutError
from ._link import Link
from ._native import core

if TYPE_CHECKING:
    from ._cuda.routes import Routes


class Group(core.Group):
    """The ranks of a c10d process group or an MPI communicator, with fast, checked calls.

    The first wrap of `pg_or_comm` is collective, and later ones return the same object. `timeout`
    is the seconds that a call may wait. `reproducible` keeps reductions off NCCL and multicast,
    whose order of summing is their own. Leaving a `with` block closes the group, unless it is
    `world()` or `local()`.
    """

    __module__ = "pgutils"

    ranks: list[int]
    """The members' ranks in the job."""
    local_rank: int
    """This rank's place among the members on its host."""
    local_size: int
    """The number of members on this host."""
    backend: str
    """One of "c10d", "mpi" and "single"."""

    _name: str
    _backend: Backend
    _layout: _setup.Layout
    _sharing: list[int]  # the ranks that share memory with this one, itself included
    _reproducible: bool
    _crowded: bool
    _link: Link | None
    _cuda: "Routes | None" = None
    _unshared: "Group | None" = None  # the same ranks with no shared memory, made by pgutils.tp
    _wrapped: Any = None  # the c10d group or the communicator
    _standing = False  # world() or local()
    _serves_torch = False  # beneath a c10d group, and ends with that
    _closed = False
    _subgroups_made: collections.Counter[tuple[int, ...]]

    def __new__(
        cls, pg_or_comm: Any, *, timeout: float | None = None, reproducible: bool | None = None
    ) -> Self:
        return _wrapping.wrap(cls, pg_or_comm, timeout, reproducible)

    def __init__(
        self, pg_or_comm: Any, *, timeout: float | None = None, reproducible: bool | None = None
    ) -> None:
        pass

    @classmethod
    def _create(
        cls,
        backend: Backend,
        name: str,
        timeout: float,
        reproducible: bool,
        *,
        exchange: _setup.Exchange | None = None,
        share: bool = True,
    ) -> Self:
        """Collective. Takes over `backend`. Without `share`, all bytes move over the backend."""
        rank, size = backend.rank, backend.size
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(backend.close, drained=False)
            exchange = exchange or (lambda data: backend.exchange(data, timeout))
            layout = _setup.settle(exchange, rank, size, backend.job_rank, reproducible, share)
            leaders, link = layout.leaders, None
            if remote := [r for r in range(size) if leaders[r] != leaders[rank]]:
                transport = backend.connect(sorted(set(leaders)), timeout)
                link = Link(transport, remote, leaders[rank] == rank)
            # The ranks of other groups compete for the same cores.
            crowded = layout.crowded or any(
                g._crowded for g in list(_registry.open_groups.values())
            )
            self = core.Group.__new__(
                cls, name, rank, leaders, layout.mapping, link, timeout, crowded, layout.oneshot_max
            )
            on_failure.pop_all()
        on_host = [r for r in range(size) if layout.hosts[r] == layout.hosts[rank]]
        self.ranks, self.backend = layout.job_ranks, backend.name
        self.local_rank, self.local_size = on_host.index(rank), len(on_host)
        self._name, self._backend, self._layout, self._link = name, backend, layout, link
        self._sharing = [r for r in range(size) if leaders[r] == leaders[rank]]
        self._reproducible, self._crowded = layout.reproducible, crowded
        self._subgroups_made = collections.Counter()
        _registry.add(self)
        try:
            if link is not None:
                link.attach(self)
            self.barrier()  # no rank leaves, and takes the store along, while another still sets up
        except BaseException as error:
            self._end(_registry.describe_exception(error))
            raise
        _config.log.debug("%r is ready: %s", self, self.explain("barrier", None))
        return self

    def _subgroup(self, members: list[int], name: str, *, share: bool = True) -> Self:
        """A new group of `members`, in that order. Only they take part in making it."""
        self._check()
        self._subgroups_made[tuple(members)] += 1
        identity = f"{members} {self._subgroups_made[tuple(members)]}"
        key = hashlib.blake2b(identity.encode(), digest_size=7).hexdigest()
        channel = int(key, 16)

        def exchange(data: bytes) -> list[bytes]:
            for member in members:
                self._send_set_up(data, member, channel)
            parts: list[bytes] = []
            missing: list[int] = []
            for member in members:
                try:
                    parts.append(self._recv_set_up(member, channel, 0 if missing else self.timeout))
                except TimeoutError:
                    self._check()
                    missing.append(member)
            if missing:
                raise absent(missing, self.timeout)
            return parts

        backend = self._backend.subset(members, key)
        return self._create(
            backend, name, self.timeout, self._reproducible, exchange=exchange, share=share
        )

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Collective. A new, independent group of the ranks with this color, by key and then rank.

        A rank whose color is None gets None.
        """
        try:
            mine = None if color is None else operator.index(color), operator.index(key)
        except TypeError:
            error = TypeError(f"color and key must be integers, not {color!r} and {key!r}")
            self._refuse("split", error)
            raise error from None
        everyone = self._gather_as("split", mine)
        group = None
        if color is not None:
            ordered = sorted((k, rank) for rank, (c, k) in enumerate(everyone) if c == mine[0])
            group = self._subgroup([rank for _, rank in ordered], f"{self._name}/{mine[0]}")
        self.barrier()  # as in _create, for the ranks that are not members
        return group

    def empty(self, shape: Any, dtype: Any, device: Any = "cpu") -> Any:
        """Collective. A tensor, or an array for a numpy dtype, that the peers have mapped.

        Among three or more ranks on one host, a large all-reduce of it needs no staging copy on
        the CPU. It outlives the group.
        """
        return _shared.empty(self, shape, dtype, device)

    def explain(self, collective: str, x: Any) -> str:
        """The route that this call would take, and why. Not collective."""
        route = self._explain(collective, x)
        hosts = len(set(self._layout.hosts))
        where = "one host" if hosts == 1 else f"{hosts} hosts"
        ranks = "there is one rank" if self.size == 1 else f"the {self.size} ranks are on {where}"
        reasons = "; ".join([ranks, *self._layout.notes])
        backend = f"; the backend is {self.backend}" if self._link else ""
        return f"{_arguments.collective_name(collective)}: {route} ({reasons}{backend})"

    def close(self) -> None:
        """Finishes this rank's queued calls and sends, and frees the group. Not collective."""
        self._end("")

    def _end(self, farewell: str) -> None:
        if _registry.open_groups.pop(id(self), None) is None:
            return  # closed already, or a parent process's
        self._closed = True
        with contextlib.ExitStack() as stack:
            stack.callback(self._backend.close)
            if self._link is not None:
                sound = not farewell and self._is_sound()
                stack.callback(self._link.close, farewell, self.timeout if sound else 0)
            if self._cuda is not None:
                stack.callback(self._cuda.close)
            if self._unshared is not None:
                stack.callback(self._unshared._end, farewell)
            self._wrapped = None
            self._close(farewell)

    def _is_sound(self) -> bool:
        try:
            self._check()
        except Error:
            return False
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._standing:
            self._end(_registry.describe_exception(error) if isinstance(error, Exception) else "")

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to its process and cannot be pickled: make one in each")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        state = "closed" if self._closed else self.backend
        return f'<pgutils.Group "{self._name}": rank {self.rank} of {self.size}, {state}>'
