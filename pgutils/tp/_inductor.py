"""Keeps Inductor's scheduler from reordering the ops.

Effect tokens order them as far as the scheduler. But torch 2.13 files the dependency between two
such ops under a buffer's name and looks it up under an operation's, so its pass that lowers peak
memory moves them freely. Inductor's EffectfulKernel carries that dependency itself.
"""

import functools
import sys
from typing import Any

_waiting: list[Any] = []


def keep_in_order(op: Any) -> None:
    _waiting.append(op)


def _lower(op: Any, *args: Any, **kwargs: Any) -> Any:
    from torch._inductor import ir

    result = ir.EffectfulKernel.create(op, *args, **kwargs)
    if isinstance(result, (tuple, list)):
        return tuple(map(ir.TensorBox.create, result))
    return ir.TensorBox.create(result)


def register_lowerings() -> None:
    """Does nothing until Inductor is loaded, which takes seconds that eager callers must not pay.

    The fake implementations call this, since Inductor runs them before it lowers a graph.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    while lowering is not None and _waiting:
        op = _waiting.pop()
        lowering.lowerings[op] = functools.partial(_lower, op)
