"""The sizes at which the automatic choice of algorithm changes. All ranks use rank 0's.

They come from a profile where it has curves for the rank count, and otherwise from
the defaults here.
"""

import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .cost._curve import Curve
    from .cost._profile import Profile

NEVER = 2**62
_STEPS_PER_DOUBLING = 8


class CudaThresholds(NamedTuple):
    """Bytes: the largest all-reduces that take one shot, and the least call that prefers NCCL."""

    oneshot_max: int
    fused_oneshot_max: int
    nccl_min: int


def for_host(ranks: int, profile: "Profile | None") -> int:
    # One-shot saves a round, but each rank reads `ranks - 1` times the data, where two-shot reads
    # less than twice. Two ranks read the same either way, until the extra reducing tells.
    default = 16384 if ranks <= 2 else 8192 // ranks
    return _last_win(
        _curves(profile, ranks, "oneshot"), _curves(profile, ranks, "twoshot"), default
    )


def for_gpus(ranks: int, shared_gpu: bool, profile: "Profile | None") -> CudaThresholds:
    plain, fused, nccl_min = default = _gpu_defaults(ranks, shared_gpu)
    oneshot, twoshot = _curves(profile, ranks, "oneshot"), _curves(profile, ranks, "twoshot")
    plain = _last_win(oneshot, twoshot, plain)
    if fused == default.oneshot_max:  # Fused calls are not timed, so they can only follow.
        fused = plain
    if not shared_gpu:
        nccl_min = 1 + _last_win(oneshot + twoshot, _curves(profile, ranks, "nccl"), nccl_min - 1)
    return CudaThresholds(plain, fused, nccl_min)


def _gpu_defaults(ranks: int, shared_gpu: bool) -> CudaThresholds:
    if shared_gpu:
        # Measured on an H200. NCCL goes through sockets there.
        if ranks <= 2:
            return CudaThresholds(6 << 20, 6 << 20, NEVER)
        if ranks <= 4:
            return CudaThresholds(192 << 10, 256 << 10, NEVER)
        return CudaThresholds(32 << 10, 0, NEVER)
    # In published times for 8 H100s, one shot stops gaining at 256 KiB, and NCCL draws level from
    # 16 to 64 MiB. Fewer ranks send as many bytes at a larger size. Two send the same in one shot
    # or two, so one wins while it fits the L2 cache.
    oneshot_max = 6 << 20 if ranks <= 2 else (256 << 10) * 7 // (ranks - 1)
    return CudaThresholds(oneshot_max, oneshot_max, 64 << 20)


def _curves(profile: "Profile | None", ranks: int, algorithm: str) -> list["Curve"]:
    """The all-reduce's curve on one host, if the profile has it."""
    if profile is None:
        return []
    curve = profile.all_reduce(algorithm, ranks)
    return [] if curve is None else [curve]


def _last_win(small: list["Curve"], large: list["Curve"], default: int) -> int:
    """The size up to which to use the best of `small`, and past which the best of `large`.

    Measured curves can cross several times, so this is the cut that loses least over all sizes.
    Outside the sizes that all curves cover, `default` stands.
    """
    if not small or not large:
        return default
    low = max(curve.sizes[0] for curve in small + large)
    high = min(curve.sizes[-1] for curve in small + large)
    if low >= high:
        return default
    steps = math.ceil(math.log2(high / low) * _STEPS_PER_DOUBLING)
    sizes = [round(low * (high / low) ** (step / steps)) for step in range(steps + 1)]
    losses = (math.log(min(c(n) for c in small) / min(c(n) for c in large)) for n in sizes)
    totals = list(itertools.accumulate(losses, initial=0.0))
    wins = totals.index(min(totals))
    if wins == 0:
        return min(default, low - 1)
    return max(default, high) if wins == len(sizes) else sizes[wins - 1]
