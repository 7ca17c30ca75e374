"""How long a collective takes. Estimating needs no GPU, no ranks and, but for graphs, no torch."""

from ._gpus import NVIDIA_GPU_TYPE
from ._graphs import (
    estimate_fx_collective_memory_footprint,
    estimate_fx_collective_size,
    estimate_nccl_collective_runtime,
    estimate_nccl_collective_runtime_from_fx_node,
    estimate_nccl_collective_runtime_nccl_estimator,
    get_collective_group_size,
    get_collective_input_size_bytes,
    get_collective_type,
    get_fx_node_size_numel,
    get_ir_node_size_numel,
)
from ._model import Estimate, estimate
from ._nccl import (
    NCCL_COLL,
    estimate_nccl_collective_runtime_impl,
    get_collective_type_from_kernel_name,
    get_gpu_type,
)

__all__ = [
    "NCCL_COLL",
    "NVIDIA_GPU_TYPE",
    "Estimate",
    "estimate",
    "estimate_fx_collective_memory_footprint",
    "estimate_fx_collective_size",
    "estimate_nccl_collective_runtime",
    "estimate_nccl_collective_runtime_from_fx_node",
    "estimate_nccl_collective_runtime_impl",
    "estimate_nccl_collective_runtime_nccl_estimator",
    "get_collective_group_size",
    "get_collective_input_size_bytes",
    "get_collective_type",
    "get_collective_type_from_kernel_name",
    "get_fx_node_size_numel",
    "get_gpu_type",
    "get_ir_node_size_numel",
]
