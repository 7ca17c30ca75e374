"""Gives Inductor's overlap scheduler the estimates of `pgutils.cost`."""

import torch
from torch._inductor import config as _inductor_config

from ..cost import _graphs

__all__ = ["install"]


def install() -> None:
    """Makes the overlap scheduler price collectives with `pgutils.cost`, from the next compile on.

    It does not turn the scheduler on: `aten_distributed_optimizations.enable_overlap_scheduling`
    does. Every rank must see the same profile, or ranks may order their collectives differently.
    """
    _inductor_config.aten_distributed_optimizations.custom_runtime_estimation = _milliseconds


def _milliseconds(node: torch.fx.Node, override_size: int | None = None) -> float | None:
    """None leaves a node to Inductor."""
    from torch._inductor.fx_passes import overlap_scheduling

    if _graphs.fx_collective_type(node) != _graphs.NCCL_COLL.UNSUPPORTED:
        return _graphs.estimate_nccl_collective_runtime_from_fx_node(node, override_size)
    # With a hook in place, Inductor keeps its own estimates for matrix products and collectives,
    # but takes every other node that the hook declines for free. So hand it its own figure.
    roofline = getattr(overlap_scheduling, "estimate_roofline_runtime_ms", None)
    communicates = getattr(node.target, "namespace", "").startswith("_c10d_functional")
    if roofline is None or communicates or overlap_scheduling.is_compute_node(node):
        return None
    try:
        return roofline(node) or None
    except ImportError:  # It needs Triton, which CPU builds of torch lack.
        return None
