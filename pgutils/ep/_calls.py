"""Runs each call on real tensors: in the core for the CPU, and otherwise as `_gpu` decides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._group.group import Group
from .._native import core
from . import _checks, _gpu
from ._plan import Options, Plan, Routed, as_bits, new_tables, sum_dtype

_KNOWN_TO_CORE = {getattr(torch, name) for name in core.DTYPES}


def refuse(group: Group, name: str, error: Exception) -> None:
    """Lets the peers raise too. While a graph is captured, they would never come to hear it."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        group._refuse(name, error)


def _dense(x: Tensor) -> Tensor:
    return x.resolve_conj().resolve_neg().contiguous()


def _known(x: Tensor) -> Tensor:
    return x if x.dtype in _KNOWN_TO_CORE else as_bits(x)


def _signed(ids: Tensor) -> Tensor:
    """As int64. An id that is too large for that stays out of range, and never becomes -1."""
    wide = ids.long()
    return wide.where(wide >= 0, torch.iinfo(wide.dtype).max) if ids.dtype == torch.uint64 else wide


def _route_on_host(group: Group, text: str, ids: Tensor, options: Options) -> Routed:
    local = core.expert_range(options.num_experts, group.size, group.rank)
    counts, offsets, head = new_tables(ids, len(local))
    places = core.expert_route(group, text, ids, head, None, counts, offsets, (*options,))
    return Routed(counts, offsets, head, places)


def route(group: Group, ids: Tensor, options: Options) -> tuple[Routed, int]:
    """Also returns the number of rows."""
    try:
        text, options = _checks.route(ids, options, group.size)
        if ids.is_cuda:
            _gpu.check_route(group, ids, options)
        ids = _dense(_signed(ids))
    except Exception as error:
        refuse(group, "route", error)
        raise
    if options.capacity is not None:
        run = _gpu.route if ids.is_cuda else _route_on_host
        return run(group, text, ids, options), options.capacity
    # The host has to learn the number of rows, so it may as well find the faults at once.
    routed = _route_on_host(group, text, ids.cpu(), options)
    rows = int(routed.offsets[-1])
    if ids.is_cuda:
        _gpu.state_of(group, ids.device)
        routed = Routed(*[x.to(ids.device) for x in routed])
    return routed, rows


def dispatch(group: Group, tensors: Sequence[Tensor], plan: Plan) -> list[Tensor]:
    try:
        text = _checks.dispatch(tensors, plan)
        results = [x.new_empty((plan.rows, *x.shape[1:])) for x in tensors]
        pairs = [(_dense(_known(x)), _known(out)) for x, out in zip(tensors, results, strict=True)]
    except Exception as error:
        refuse(group, "dispatch", error)
        raise
    if plan.head.is_cuda:
        _gpu.dispatch(group, text, plan, pairs)
    else:
        core.expert_move(group, text, False, plan.head, plan.places, plan.tokens, pairs, None)
    return results


def combine(group: Group, y: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
    try:
        text = _checks.combine(y, weights, plan)
        y, out = _dense(y), y.new_empty((plan.tokens, *y.shape[1:]))
        if weights is not None:
            weights = _dense(weights.to(sum_dtype(y.dtype)))
    except Exception as error:
        refuse(group, "combine", error)
        raise
    if y.is_cuda:
        _gpu.combine(group, text, plan, y, weights, out)
    else:
        core.expert_move(
            group, text, True, plan.head, plan.places, plan.tokens, [(y, out)], weights
        )
    return out
