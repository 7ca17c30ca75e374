"""The sizes at which the automatic choice of algorithm changes. All ranks use rank 0's."""

from typing import NamedTuple

_NEVER = 2**62


def host_oneshot_max(local_size: int) -> int:
    """The most bytes for which an all-reduce in shared memory is one-shot.

    One-shot saves a round, but each rank reads `local_size - 1` times the data, where two-shot
    reads less than twice. Two ranks read the same either way, until the extra reducing tells.
    """
    return 16384 if local_size <= 2 else 8192 // local_size


class CudaThresholds(NamedTuple):
    """Bytes: the largest all-reduces that take one shot, and the least for which NCCL is chosen."""

    oneshot_max: int
    fused_oneshot_max: int
    nccl_min: int


def cuda(ranks: int, shared_gpu: bool) -> CudaThresholds:
    """Two ranks send the same bytes in one shot or two, so one wins while it fits the L2 cache."""
    if shared_gpu:
        # Measured on an H200. NCCL goes through sockets there.
        if ranks <= 2:
            return CudaThresholds(6 << 20, 6 << 20, _NEVER)
        if ranks <= 4:
            return CudaThresholds(192 << 10, 256 << 10, _NEVER)
        return CudaThresholds(32 << 10, 0, _NEVER)
    # In published times for 8 H100s, one shot stops gaining at 256 KiB, and NCCL draws level
    # between 16 and 64 MiB. Fewer ranks send as many bytes at a larger size.
    oneshot_max = 6 << 20 if ranks <= 2 else (256 << 10) * 7 // (ranks - 1)
    return CudaThresholds(oneshot_max, oneshot_max, 64 << 20)
