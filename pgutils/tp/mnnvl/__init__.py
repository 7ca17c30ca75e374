"""All-reduce across a multi-node NVLink domain, under the names that FlashInfer uses.

Token `t` goes to rank `t % nranks`, which adds in fp32 and sends the sum to all: by multicast where
the hardware has it, and by a store to each peer where not. Multicast and fabric handles have not
been run on such hardware.
"""

from ._buffer import McastGPUBuffer, get_allreduce_mnnvl_workspace
from ._calls import mpi_barrier, trtllm_mnnvl_all_reduce, trtllm_mnnvl_fused_allreduce_rmsnorm

__all__ = [
    "McastGPUBuffer",
    "get_allreduce_mnnvl_workspace",
    "mpi_barrier",
    "trtllm_mnnvl_all_reduce",
    "trtllm_mnnvl_fused_allreduce_rmsnorm",
]
