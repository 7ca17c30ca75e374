"""The rules for each call's arguments, and its text: all that the ranks must agree on.

C++ ranks meet these calls, so `_native/capi/experts.cpp` has the same texts.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._plan import MOST_ROWS, Options, Plan

SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_type(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(x).__name__}")


def _check_memory(name: str, x: Tensor, device: torch.device) -> None:
    if x.layout != torch.strided or x.is_quantized or not (x.is_cpu or x.is_cuda):
        raise TypeError(
            f"{name} is a {x.layout} tensor of {x.dtype} on {x.device}: "
            "pass a dense CPU or CUDA tensor"
        )
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the route is on {device}: move it there")


def _check_rows(name: str, x: Tensor, plan: Plan, rows: int, of: str) -> None:
    _check_memory(name, x, plan.head.device)
    if x.ndim == 0 or x.shape[0] != rows:
        raise ValueError(f"{name} has shape {tuple(x.shape)}: its first dim must be {of}, {rows}")


@functools.lru_cache(256)
def _rows_text(dtype: torch.dtype, row_shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(['*', *map(str, row_shape)])}]"


def _text(name: str, tensors: Sequence[Tensor], *more: str) -> str:
    parts = [_rows_text(x.dtype, x.shape[1:]) + " on cuda" * x.is_cuda for x in tensors]
    return f"{name}({', '.join([*parts, *more])})"


def route(ids: Tensor, options: Options, size: int) -> tuple[str, Options]:
    """Also gives the options their default capacity."""
    _check_memory("ids", ids, ids.device)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids is {ids.dtype}: pass integers, such as the indices of torch.topk")
    if ids.ndim != 2 or ids.shape[1] == 0:
        raise ValueError(f"ids has shape {tuple(ids.shape)}: pass [tokens, k], with k from 1 up")
    options = options.with_capacity(size, ids.shape[1])
    if max(options.capacity or 0, ids.numel()) > MOST_ROWS:
        raise ValueError(f"a route has at most {MOST_ROWS} rows: split the batch")
    return _route_text(options, ids.shape[1], ids.is_cuda), options


@functools.lru_cache(256)
def _route_text(options: Options, slots: int, on_cuda: bool) -> str:
    given = [f"{name}={value}" for name, value in options._asdict().items() if value is not None]
    return f"route(ids[*, {slots}]{' on cuda' * on_cuda}, {', '.join(given)})"


def dispatch(tensors: Sequence[Tensor], plan: Plan) -> str:
    for x in tensors:
        _check_rows("a tensor to dispatch", x, plan, plan.tokens, "the number of tokens")
    return _text("dispatch", tensors)


def combine(y: Tensor, weights: Tensor | None, plan: Plan) -> str:
    _check_rows("y", y, plan, plan.rows, "the number of rows that dispatch gives")
    if y.dtype not in SUMMED:
        raise TypeError(f"y is {y.dtype}: convert it to float16, bfloat16, float32 or float64")
    if weights is not None:
        _check_memory("weights", weights, y.device)
        if weights.is_complex():
            raise TypeError(f"weights is {weights.dtype}: pass real numbers")
        if weights.shape != (shape := (plan.tokens, plan.places.shape[2])):
            raise ValueError(f"weights has shape {tuple(weights.shape)}: it must be ids', {shape}")
    return _text("combine", [y])
