"""The public classes. A call goes straight to the group, unless torch has to see it as an op."""

import numbers
from typing import Any, overload

from torch import Tensor

from .._group.group import Group
from .._native import core
from ..functional._library import check_group, place_of, recording, tracing
from . import _calls, _checks
from ._ops import ops
from ._plan import LIMITS, MOST_ROWS, Options, Plan


def _count(name: str, value: Any, most: int = MOST_ROWS) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name}={value} is out of range: use 1 to {most}")
    return int(value)


def _check_types(group: Group, call: str, name: str, *values: Any) -> None:
    try:
        for value in values:
            _checks.check_type(name, value)
    except TypeError as error:
        if not tracing():
            _calls.refuse(group, call, error)
        raise


class Experts:
    """`num_experts` experts, spread over the ranks of `group`. Making it is not collective.

    With `max_tokens`, the most that any rank routes at once, `dispatch` gives `capacity` rows, and
    no call waits for the GPU. Each expert's rows start at a multiple of `align`.
    """

    local: range
    """This rank's experts."""

    def __init__(
        self,
        group: Group,
        num_experts: int,
        *,
        max_tokens: int | None = None,
        capacity: int | None = None,
        align: int = 1,
    ) -> None:
        check_group(group)
        if max_tokens is None and capacity is not None:
            raise ValueError("capacity needs max_tokens: without it, dispatch gives only used rows")
        self._group = group
        self._options = Options(
            _count("num_experts", num_experts, LIMITS["experts"]),
            None if max_tokens is None else _count("max_tokens", max_tokens),
            None if capacity is None else _count("capacity", capacity),
            _count("align", align),
        )
        self.local = core.expert_range(self._options.num_experts, group.size, group.rank)

    def route(self, ids: Tensor) -> "Route":
        """Collective. `ids` is [tokens, k]: each token's experts, or -1 for none."""
        group = self._group
        _check_types(group, "route", "ids", ids)
        if tracing():
            counts, offsets, head, places, empty = ops.ep_route(
                ids, *self._options, *place_of(group)
            )
            rows = empty.shape[0]
        else:
            (counts, offsets, head, places), rows = _calls.route(group, ids, self._options)
        plan = Plan(head, places, ids.shape[0], rows, self._options.max_tokens is not None)
        return Route(group, plan, counts, offsets)

    def __repr__(self) -> str:
        return f"<pgutils.ep.Experts: {self.local} of {self._options.num_experts}>"


class Route:
    """Where the rows of one batch of tokens go. `Experts.route` makes it, for any number of uses.

    Rows are ordered by expert, then source rank, then token, then slot.
    """

    counts: Tensor
    """The number of rows of each of this rank's experts."""
    offsets: Tensor
    """The first row of each, and then the end of the last."""

    def __init__(self, group: Group, plan: Plan, counts: Tensor, offsets: Tensor) -> None:
        self._group, self._plan, self.counts, self.offsets = group, plan, counts, offsets

    @overload
    def dispatch(self, x: Tensor, /) -> Tensor: ...
    @overload
    def dispatch(self, x: Tensor, second: Tensor, /, *more: Tensor) -> tuple[Tensor, ...]: ...

    def dispatch(self, x: Tensor, *more: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Collective. From [tokens, ...] to this rank's experts' rows; a tuple for several."""
        group, tensors = self._group, [x, *more]
        _check_types(group, "dispatch", "what is dispatched", *tensors)
        if tracing() or recording(*tensors):
            rows = ops.ep_dispatch(tensors, *self._plan, *place_of(group))
        else:
            rows = _calls.dispatch(group, tensors, self._plan)
        return tuple(rows) if more else rows[0]

    def combine(self, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Collective. From rows to [tokens, ...]: the sum of each token's, times `weights`."""
        group = self._group
        _check_types(group, "combine", "y", y)
        if weights is not None:
            _check_types(group, "combine", "weights", weights)
        if tracing() or recording(y, weights):
            return ops.ep_combine(y, weights, *self._plan, *place_of(group))
        return _calls.combine(group, y, weights, self._plan)
