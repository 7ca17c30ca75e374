"""What the readers of measurement files take and give."""

from typing import NamedTuple


class Sample(NamedTuple):
    collective: str
    ranks: int
    nbytes: int
    microseconds: float
    hosts: int | None = None
    device: str = ""
    system: str = ""
    algorithm: str = "nccl"


class Given(NamedTuple):
    """What the user says of a file. It fills gaps; what the file itself states wins."""

    collective: str | None = None
    ranks: int | None = None
    hardware: str = ""


class Reading(NamedTuple):
    """`notes` tell what was left out, and why."""

    samples: list[Sample]
    notes: list[str]
