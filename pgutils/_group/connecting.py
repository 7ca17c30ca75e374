"""`connect`: a group with no launcher."""

import operator
from typing import Any

from .. import _config
from .._errors import ConfigError
from .._native import core
from . import registry, wrapping
from .group import Group


def connect(
    address: Any,
    rank: int,
    size: int,
    *,
    name: str = "",
    timeout: float | None = None,
    reproducible: bool | None = None,
) -> Group:
    """A group of the `size` processes that call this with one address and name. Collective.

    `address` is "tcp://host:port", where rank 0 listens, "file:///path", or a torch Store. It
    leaves `world()` and torch's default group alone, so a process may be in several.
    """
    seconds = wrapping.check_options(timeout, reproducible) or _config.timeout_or_default()
    rank, size = operator.index(rank), operator.index(size)
    if not 0 <= rank < size <= core.MAX_RANKS:
        raise ValueError(
            f"rank={rank} and size={size} are not valid: ranks count from 0 to size - 1, and a "
            f"group can have {core.MAX_RANKS}"
        )
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    _config.check()
    try:
        from .._bootstrap import claims
    except ModuleNotFoundError as error:
        raise ConfigError(f"connect() needs torch for its store: install it ({error})") from error

    store = claims.open_store(address, rank, size, seconds)
    open_jobs = {group._job for group in registry.groups() if isinstance(group, Group)}
    backend, job = claims.meet(store, name, rank, size, seconds, open_jobs)
    return wrapping.create(Group, backend, name or "connected", seconds, reproducible, job)
