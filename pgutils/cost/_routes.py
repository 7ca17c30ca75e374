"""Which algorithm serves which sizes."""

import math

from ._hardware import Hardware
from ._profile import CPU, DIRECT


def routes(
    hardware: Hardware, collective: str, ranks: int, hosts: int, algorithm: str | None
) -> list[tuple[float, str]]:
    """Each algorithm with the largest size that it serves, in rising order."""
    cpu = hardware.device == CPU
    if algorithm == "nccl":
        if cpu:
            raise ValueError("NCCL does not run on CPUs: name a GPU or its profile as hardware")
        return [(math.inf, algorithm)]
    if algorithm is not None:
        if collective != "all_reduce":
            raise ValueError(f"{algorithm!r} is an algorithm of all_reduce, not of {collective}")
        if hosts > 1 and not cpu:
            raise ValueError(f"{algorithm!r} needs all GPUs on one host: use None or 'nccl'")
        return [(math.inf, algorithm)]
    if hosts > 1 and not cpu:
        return [(math.inf, "nccl")]
    if collective != "all_reduce":
        return [(math.inf, DIRECT if cpu else "nccl")]
    if cpu:
        return [(8192, "oneshot"), (math.inf, "twoshot")]
    return [(256 << 10, "oneshot"), (16 << 20, "twoshot"), (math.inf, "nccl")]
