"""Sends each call on CUDA tensors to its kernel, or else to the group's collectives.

Every choice here follows from what the ranks agree on.
"""

import math

import torch
from torch import Tensor

from .._cuda.experts import ExpertState
from .._errors import Error
from .._group.group import Group
from .._native import core
from . import _by_collectives
from ._plan import LIMITS, Options, Plan, Routed, new_tables

# Within these, a worker's inbox holds a task, and 31 bits count tasks and a token's bytes.
_MOST_KERNEL_SLOTS = 1024
_MOST_KERNEL_BYTES = 1 << 37
_MOST_KERNEL_ROW_BYTES = 1 << 29
_NO_ROUTE = torch.zeros(LIMITS["plan_words"], dtype=torch.int32, device="cpu")


def state_of(group: Group, device: torch.device) -> ExpertState:
    """The first call is collective."""
    cuda = group._cuda_state()
    if cuda.experts is None:
        group._check()
        cuda.experts = ExpertState(group, cuda, device)
    return cuda.experts


def _kernel(group: Group, device: torch.device, name: str, dtype: str | None = None) -> int | None:
    return state_of(group, device).kernel(group._cuda_state(), name, dtype)


def check_route(group: Group, ids: Tensor, options: Options) -> None:
    device = group._cuda_state().device
    if device not in (None, ids.device.index):
        raise ValueError(
            f"ids is on {ids.device}, but this group works on cuda:{device}: move it there, or use "
            "a group for each device"
        )
    if options.max_tokens is None and torch.cuda.is_current_stream_capturing():
        raise Error("route waits for the GPU, so it cannot be captured: give Experts max_tokens")


def _agree(group: Group, text: str, head: Tensor = _NO_ROUTE) -> None:
    """On the host, since the collectives that follow compare only their shapes."""
    if not torch.cuda.is_current_stream_capturing():
        core.expert_move(group, text, False, head, None, 0, [], None)


def _agree_on_move(group: Group, text: str, plan: Plan) -> None:
    if not plan.bounded:
        return _agree(group, text, plan.head.cpu())
    _agree(group, f"{text} with {plan.rows} rows for {tuple(plan.places.shape)} slots")
    if group.size > 1:
        state_of(group, plan.head.device).report(_by_collectives.compare_routes(group, plan))


def route(group: Group, text: str, ids: Tensor, options: Options) -> Routed:
    """For bounded options."""
    assert options.max_tokens is not None
    tokens, slots = ids.shape
    fits = (
        options.num_experts <= LIMITS["kernel_experts"]
        and options.max_tokens * slots <= LIMITS["kernel_ids"] // group.size
    )
    state = state_of(group, ids.device)
    kernel = _kernel(group, ids.device, "route") if fits else None
    if tokens > options.max_tokens:
        core.fail_with_too_many_tokens(group, tokens, options.max_tokens)
    if kernel is None:
        _agree(group, text)
        routed, fault = _by_collectives.route(group, ids, options, next(state.serials))
        state.report(fault)
        return routed
    local = core.expert_range(options.num_experts, group.size, group.rank)
    counts, offsets, head = new_tables(ids, len(local))
    places = head.new_empty((options.max_tokens, group.size, slots))
    core.expert_route(group, text, ids, head, places, counts, offsets, (*options,), kernel)
    return Routed(counts, offsets, head, places)


def _kernels_take(plan: Plan, x: Tensor) -> bool:
    tokens, _, slots = plan.places.shape
    row_bytes = math.prod(x.shape[1:]) * x.itemsize
    return (
        slots <= _MOST_KERNEL_SLOTS
        and row_bytes <= _MOST_KERNEL_ROW_BYTES
        and tokens * max(row_bytes, 1024) <= _MOST_KERNEL_BYTES
    )


def dispatch(group: Group, text: str, plan: Plan, pairs: list[tuple[Tensor, Tensor]]) -> None:
    fits = all(_kernels_take(plan, x) for x, _ in pairs)
    kernel = _kernel(group, plan.head.device, "dispatch") if fits else None
    if kernel is None:
        _agree_on_move(group, text, plan)
        return _by_collectives.dispatch(group, plan, pairs)
    for first in range(0, len(pairs), LIMITS["launch_tensors"]):
        some = pairs[first : first + LIMITS["launch_tensors"]]
        core.expert_move(
            group, text, False, plan.head, plan.places, plan.tokens, some, None, kernel
        )


def combine(
    group: Group, text: str, plan: Plan, y: Tensor, weights: Tensor | None, out: Tensor
) -> None:
    dtype = str(y.dtype).removeprefix("torch.")
    kernel = _kernel(group, y.device, "combine", dtype) if _kernels_take(plan, y) else None
    if kernel is None:
        _agree_on_move(group, text, plan)
        return _by_collectives.combine(group, plan, y, weights, out)
    pairs = [(y, out)]
    core.expert_move(group, text, True, plan.head, plan.places, plan.tokens, pairs, weights, kernel)
