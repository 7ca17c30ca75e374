"""A group's life: setting it up, making subgroups, and ending it."""

import collections
import contextlib
import functools
import hashlib
from typing import TYPE_CHECKING, Any, Self

from .. import _config
from .._bootstrap import topology
from .._bootstrap.backend import Backend
from .._bootstrap.bootstrap import Bootstrap, OverBackend, OverGroup
from .._native import core
from .._transport.interface import Connection
from .._tuning import thresholds
from . import names, numbering, registry

if TYPE_CHECKING:
    from .._cuda.state import CudaState


class BaseGroup(core.Group):
    """What this package's other modules know of `pgutils.Group`."""

    ranks: list[int]
    """The members' ranks in the job."""
    local_rank: int
    """This rank's place among the members on its host."""
    local_size: int
    """The number of members on this host."""
    backend: str
    """One of "c10d", "mpi" and "single"."""

    _name: str
    _job: int  # 0 for the launcher's; each connect() starts another
    _graph_name: str
    _backend: Backend
    _topology: topology.Topology
    _reproducible: bool
    _oversubscribed: bool
    _connection: Connection | None  # to the other hosts
    _cuda: "CudaState | None" = None
    _unshared: Self | None = None  # the same ranks with no shared memory, made by pgutils.tp
    _wrapped: Any = None  # the c10d group or the communicator
    _of_job = False  # world() or local()
    _serves_torch = False  # beneath a c10d group, and ends with that
    _closed = False
    _subgroups_made: collections.Counter[tuple[int, ...]]

    @classmethod
    def _create(
        cls,
        backend: Backend,
        name: str,
        timeout: float,
        reproducible: bool,
        *,
        peers: Bootstrap | None = None,
        share: bool = True,
        job: int = 0,
        meet: bool = True,
        members: list[int] | None = None,
    ) -> Self:
        """Collective. Takes over `backend`, whose ranks meet through it unless given `peers`.

        Without `share`, all bytes move over the backend. Without `meet`, it does not use the group.
        Errors name ranks by `members`, their numbers in a parent group.
        """
        rank = backend.rank
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(backend.close, drained=False)
            settled = topology.settle(
                peers or OverBackend(backend, timeout),
                backend.job_rank,
                reproducible,
                share,
                thresholds.host_oneshot_max,
                thresholds.message_cost,
            )
            with numbering.as_in_parent(members):
                connection = None if settled.all_share else backend.connect(timeout)
            if connection is not None and settled.message_cost is not None:
                connection.message_cost = settled.message_cost
            # The ranks of other groups compete for the same cores.
            oversubscribed = settled.oversubscribed or any(
                group._oversubscribed for group in registry.groups()
            )
            self = core.Group.__new__(
                cls,
                name,
                rank,
                settled.leaders,
                settled.mapping,
                connection,
                timeout,
                oversubscribed,
                settled.oneshot_max,
                cls._cuda_state,
            )
            on_failure.pop_all()
        self.ranks, self.backend = settled.job_ranks, backend.name
        self.local_rank, self.local_size = settled.on_host.index(rank), len(settled.on_host)
        self._name, self._backend, self._topology = name, backend, settled
        self._connection = connection
        self._reproducible, self._oversubscribed = settled.reproducible, oversubscribed
        self._subgroups_made = collections.Counter()
        self._graph_name = names.give(name, self)
        self._job = job
        registry.add(self)
        try:
            core.Journal(self).introduce(job, settled.members)
            # No rank leaves, and takes the store along, while another still sets up.
            if meet:
                with numbering.as_in_parent(members):
                    self._peers().meet()
        except BaseException as error:
            self._end(registry.describe_exception(error))
            raise
        _config.log.debug("%r is ready: %s", self, self._explain("barrier", None))
        return self

    def _subgroup(self, members: list[int], name: str, *, share: bool = True) -> Self:
        """A new group of `members`, in that order. Only they take part in making it."""
        self._check()
        self._subgroups_made[tuple(members)] += 1
        identity = f"{members} {self._subgroups_made[tuple(members)]}"
        key = hashlib.blake2b(identity.encode(), digest_size=7).hexdigest()
        backend, peers = self._backend.subset(members, key), self._peers().subset(members, key)
        return self._create(
            backend,
            name,
            self.timeout,
            self._reproducible,
            peers=peers,
            share=share,
            job=self._job,
            members=members,
        )

    def _peers(self, name: str = "set-up") -> OverGroup:
        """The ranks, for set-up code. `name` is what errors call its exchanges."""
        return OverGroup(core.SetUpCalls(self, name))

    def _cuda_state(self) -> "CudaState":
        if self._cuda is None:
            from .._cuda.state import CudaState

            self._cuda = CudaState(
                self._peers(),
                self._topology,
                self._backend,
                core.CudaDispatcher(self),
                functools.partial(registry.ranks_on_this_host, self._job),
            )
        return self._cuda

    def _end(self, exit_error: str) -> None:
        if registry.open_groups.pop(id(self), None) is None:
            return  # closed already, or a parent process's
        self._closed = True
        with contextlib.ExitStack() as stack:
            stack.callback(self._backend.close)
            if (connection := self._connection) is not None:
                stack.callback(lambda: connection.close(core.Link(self).drained))
            if self._cuda is not None:
                stack.callback(self._cuda.close, registry.exiting)
            if self._unshared is not None:
                stack.callback(self._unshared._end, exit_error)
            self._wrapped = None
            self._close(exit_error)
