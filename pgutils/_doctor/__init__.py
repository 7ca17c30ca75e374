"""The checks of `pgutils doctor`: `machine` needs no other rank, and `job` needs them all."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A warning means that something is slower than it could be, or is not available."""

    topic: str
    detail: str
    status: Literal["ok", "warning", "broken"] = "ok"
    fix: str | None = None
