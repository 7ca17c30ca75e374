"""Comparing what the ranks ask for, where a call's signature does not say it all."""

import collections
from collections.abc import Sequence

from .._errors import MismatchError
from .._native import core


def check_agreement(subject: str, requests: Sequence[str]) -> None:
    """Takes each rank's request in words, and raises on all ranks alike if they differ."""
    opinions = collections.defaultdict(list)
    for rank, request in enumerate(requests):
        opinions[request].append(rank)
    if len(opinions) > 1:
        lines = "".join(
            f"\n  rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {request}"
            for request, ranks in opinions.items()
        )
        raise MismatchError(
            f"ranks disagree on {subject}{lines}\n"
            "Nothing was written, and the group is still usable.",
            core.minority(list(opinions.values())),
        )
