"""Sizes and times of collectives in FX graphs and in Inductor's IR. torch is imported on use."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._model import whole_number
from ._nccl import (
    NCCL_COLL,
    ask_nccl,
    estimate_nccl_collective_runtime_impl,
    get_collective_type_from_kernel_name,
)

if TYPE_CHECKING:
    import torch

_UNKNOWN_NUMEL = 4096 * 4096


def _by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _leaves(tree: Any) -> list[Any]:
    from torch.utils._pytree import tree_leaves

    return tree_leaves(tree)


def _group(arguments: Mapping[str, Any]) -> Any:
    """The op's c10d group, which it has by name or by value. None if this process has no such."""
    from torch.distributed.distributed_c10d import _resolve_process_group

    group = arguments["group_name"]
    if hasattr(group, "meta"):
        group = group.meta["val"]
    elif hasattr(group, "get_real_obj"):
        group = group.get_real_obj()
    if not isinstance(group, str):
        return getattr(group, "real_obj", group)
    try:
        return _resolve_process_group(group)  # type: ignore[arg-type]
    except RuntimeError:
        return None


def _group_size(arguments: Mapping[str, Any]) -> int:
    if isinstance(arguments.get("group_size"), int):
        return arguments["group_size"]
    group = _group(arguments)
    if group is None:
        raise ValueError(
            f"the process group {arguments['group_name']!r} does not exist in this process: "
            'make it first, with the "fake" backend if there are no ranks'
        )
    return group.size()


def get_ir_node_size_numel(size: Iterable[Any], fallback: int = _UNKNOWN_NUMEL) -> int:
    """The elements of an IR size. A symbolic one gives its hint, or without one `fallback`."""
    import sympy
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    numel = sympy.sympify(math.prod(size))
    if numel.is_number:
        return int(numel)
    sizevars = getattr(V.graph, "sizevars", None)
    if sizevars is None or free_unbacked_symbols(sizevars.simplify(numel)):
        return fallback
    hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
    return int(hint(numel, fallback=fallback))


def _is_collective(node: Any) -> bool:
    from torch._inductor import ir

    return isinstance(node, ir._CollectiveKernel) and not isinstance(node, ir._WaitKernel)


def _ir_arguments(node: Any) -> dict[str, Any]:
    if not _is_collective(node):
        raise TypeError(f"expected the IR node of a collective, not {type(node).__name__}")
    return _by_name(node.op_overload, *node.unflatten_args(node.inputs, node.constant_args))


def _ir_inputs(node: Any) -> list[Any]:
    from torch._inductor import ir

    arguments = _ir_arguments(node)
    inputs = _leaves([v for name, v in arguments.items() if name not in ("out", "group_name")])
    return [value for value in inputs if isinstance(value, ir.IRNode)]


def get_collective_type(node: Any) -> NCCL_COLL:
    """The kind of collective of an Inductor IR node. Any other node is a `ValueError`."""
    from torch._inductor import ir

    if not isinstance(node, ir._CollectiveKernel):
        raise ValueError(f"expected the IR node of a collective, not {type(node).__name__}")
    return get_collective_type_from_kernel_name(node.python_kernel_name or "")


def get_collective_input_size_bytes(node: Any) -> int:
    """The bytes of all inputs of an Inductor IR collective. An `out=` buffer is no input."""
    return sum(
        get_ir_node_size_numel(value.get_size()) * value.get_dtype().itemsize
        for value in _ir_inputs(node)
    )


def get_collective_group_size(node: Any) -> int:
    """The number of ranks of an Inductor IR collective. Any other node is a `TypeError`."""
    return _group_size(_ir_arguments(node))


def estimate_nccl_collective_runtime(node: Any) -> float:
    """Milliseconds for an Inductor IR collective, by the model."""
    coll = get_collective_type(node)
    return estimate_nccl_collective_runtime_impl(
        get_collective_input_size_bytes(node), get_collective_group_size(node), coll
    )


def estimate_nccl_collective_runtime_nccl_estimator(snode: Any) -> float | None:
    """Milliseconds for a scheduler node by NCCL's own estimator; None where it gives no answer."""
    node = snode.node
    return ask_nccl(
        get_collective_type(node),
        get_collective_input_size_bytes(node),
        _ir_inputs(node)[0].get_dtype(),
        _group(_ir_arguments(node)),
    )


def get_fx_node_size_numel(size: Iterable[Any], fallback: int = _UNKNOWN_NUMEL) -> int:
    """The elements of a tensor's size. A symbolic one gives its hint, or without one `fallback`."""
    numel = math.prod(size)
    if isinstance(numel, int):
        return numel
    # int() would put a guard on the size, and specialise the graph.
    hint = numel.node.hint
    return fallback if hint is None else int(hint)


def _tensors(values: Any) -> list["torch.Tensor"]:
    """The example tensors behind FX nodes. Dynamo and the later tracers keep them differently."""
    import torch

    nodes = [value for value in _leaves(values) if isinstance(value, torch.fx.Node)]
    examples = _leaves([node.meta.get("val", node.meta.get("example_value")) for node in nodes])
    return [example for example in examples if isinstance(example, torch.Tensor)]


def _bytes(tensors: Iterable["torch.Tensor"]) -> int:
    return sum(get_fx_node_size_numel(tensor.shape) * tensor.element_size() for tensor in tensors)


def _fx_inputs(fx_node: "torch.fx.Node") -> list["torch.Tensor"]:
    return _tensors([fx_node.args, [v for name, v in fx_node.kwargs.items() if name != "out"]])


def _fx_op(fx_node: "torch.fx.Node") -> Any:
    """The overload that a node calls, if it is an op that takes a process group."""
    op = getattr(fx_node.target, "default", fx_node.target)
    schema = getattr(op, "_schema", None)
    return op if schema and any(arg.name == "group_name" for arg in schema.arguments) else None


def fx_collective_type(fx_node: "torch.fx.Node") -> NCCL_COLL:
    op = _fx_op(fx_node)
    # Fused ops of other namespaces, such as all_gather_matmul, do more than communicate.
    if op is None or not op.namespace.startswith(("_c10d_functional", "_dtensor")):
        return NCCL_COLL.UNSUPPORTED
    return get_collective_type_from_kernel_name(op.name())


def estimate_fx_collective_size(fx_node: "torch.fx.Node") -> int:
    """The bytes of an FX collective's inputs and output, an `out=` counted once.

    0 if the graph carries no example values.
    """
    inputs, outputs = _fx_inputs(fx_node), _tensors(fx_node)
    return _bytes(inputs + outputs) if inputs and outputs else 0


def estimate_fx_collective_memory_footprint(fx_node: "torch.fx.Node") -> int:
    """The bytes that an FX collective keeps alive. An all-reduce can work in place."""
    size = estimate_fx_collective_size(fx_node)
    return size // 2 if fx_collective_type(fx_node) == NCCL_COLL.ALL_REDUCE else size


def estimate_nccl_collective_runtime_from_fx_node(
    fx_node: "torch.fx.Node", override_size: int | None = None, use_nccl_estimator: bool = True
) -> float:
    """Milliseconds for an FX collective. `override_size` replaces the bytes of its input.

    NCCL's own estimator answers where a real NCCL group offers it. Otherwise the model does, and
    the reason goes to the `pgutils` logger.
    """
    coll = fx_collective_type(fx_node)
    if coll == NCCL_COLL.UNSUPPORTED:
        raise ValueError(
            f"cannot estimate {fx_node.target}: "
            "expected a functional all-reduce, all-gather, reduce-scatter or all-to-all"
        )
    arguments = _by_name(_fx_op(fx_node), fx_node.args, fx_node.kwargs)
    inputs = _fx_inputs(fx_node)
    if override_size is not None:
        nbytes = whole_number("override_size", override_size, 0)
    elif inputs:
        nbytes = _bytes(inputs)
    else:
        raise ValueError(
            f"the input of {fx_node.name} has no example value: "
            "trace with torch.compile, torch.export or make_fx, or pass override_size"
        )
    ranks = _group_size(arguments)
    if use_nccl_estimator and inputs and ranks > 1:
        answer = ask_nccl(coll, nbytes, inputs[0].dtype, _group(arguments))
        if answer is not None:
            return answer
    return estimate_nccl_collective_runtime_impl(nbytes, ranks, coll)
