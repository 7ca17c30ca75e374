"""Latency-plus-bandwidth formulas, for what nobody measured. None of them is validated."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ._curve import Curve
from ._profile import Key


class Network(NamedTuple):
    """Microseconds for one step between hosts, and GB/s for each rank and at most for a host."""

    ring_step: float
    tree_step: float
    per_rank: float
    per_host: float = math.inf


# Latencies of NCCL's low-latency protocol, from its tuning model (src/graph/tuning.cc).
_NVLINK_STEP = 0.6


def gpu_network(gigabytes_per_second: float) -> Network:
    return Network(2.7, 5.0, gigabytes_per_second)


# TCP on 10 Gb/s Ethernet.
CPU_NETWORK = Network(100.0, 100.0, 1.25, 1.25)

# NCCL's tuning model gives its trees this share of the bandwidth of its rings.
_TREE_EFFICIENCY = 0.92


def _passes(collective: str) -> int:
    return 2 if collective == "all_reduce" else 1


def _traffic(key: Key) -> float:
    """Bytes that a rank sends in a ring, for each byte of the buffer."""
    return _passes(key.collective) * (key.ranks - 1) / key.ranks


def _shapes(key: Key, step: float, link: float, network: Network) -> list[tuple[float, float]]:
    """Latency and microseconds a byte of the ring and, for an all-reduce on hosts, of the tree.

    `step` is the latency of a step within a host, and `link` the microseconds for a byte there.
    """
    passes, per_host = _passes(key.collective), math.ceil(key.ranks / key.hosts)
    latency = passes * ((key.ranks - key.hosts) * step + (key.hosts - 1) * network.ring_step)
    if key.hosts == 1:
        return [(latency, _traffic(key) * link)]
    # A host's rings leave it through all of its adapters at once.
    wire = 1 / (1000 * min(per_host * network.per_rank, network.per_host))
    if key.collective == "all_to_all":
        leaving = per_host * (key.ranks - per_host) / key.ranks
        return [(latency, max(_traffic(key) * link, leaving * wire))]
    ring = latency, _traffic(key) * max(link, wire)
    if key.collective != "all_reduce":
        return [ring]
    depth = math.ceil(math.log2(key.hosts))
    tree_latency = 2 * ((per_host - 1) * step + depth * network.tree_step)
    return [ring, (tree_latency, 2 * max(link, wire) / _TREE_EFFICIENCY)]


def _step(curves: Mapping[Key, Curve]) -> float:
    """The latency that each further step adds, as the curves for one host show it."""
    keys = sorted(key for key in curves if key.hosts == 1)
    if len(keys) < 2:
        return _NVLINK_STEP
    few, many = keys[0], keys[-1]
    steps = _passes(few.collective) * (many.ranks - few.ranks)
    return max(0.0, curves[many].latency - curves[few].latency) / steps


def scaled(curves: Mapping[Key, Curve], wanted: Key, network: Network) -> list[Curve]:
    """The nearest of `curves`, carried to another layout as a ring and as a tree.

    The formulas give only the change in latency and in bandwidth. The shape is the measured one.
    """
    spread = [key for key in curves if key.hosts > 1] if wanted.hosts > 1 else []
    ranks = wanted.ranks if spread else wanted.ranks / wanted.hosts
    near = min(spread or curves, key=lambda key: abs(math.log(key.ranks / ranks)))
    anchor, step = curves[near], _step(curves)
    link = max(anchor.per_byte, 1e-12) / _traffic(near)
    if spread:
        # The anchor's own bandwidth is already that of the network.
        network = network._replace(per_rank=math.inf, per_host=math.inf)
    latency, per_byte = map(min, zip(*_shapes(near, step, link, network), strict=True))
    return [
        anchor.rescaled(
            max(anchor.latency + new_latency - latency, anchor.latency / near.ranks),
            new_per_byte / per_byte,
        )
        for new_latency, new_per_byte in _shapes(wanted, step, link, network)
    ]


def kernel(key: Key, nccl: Curve) -> Curve:
    """One of our GPU kernels, on links as fast as NCCL shows them to be.

    The latency of a hop is that of published one-shot kernels on eight H100s.
    """
    hop, link = 3.2, nccl.per_byte / _traffic(key)
    if key.collective == "all_reduce" and key.algorithm == "oneshot":
        return Curve.line(hop, (key.ranks - 1) * link)
    return Curve.line(_passes(key.collective) * hop, _traffic(key) * link)


def shared_memory(key: Key) -> Curve:
    """A host whose cores each copy or add 8 GB/s, and pass a flag in a quarter of a microsecond."""
    hop, touch = 0.5 + 0.25 * key.ranks, 1 / 8000
    if key.collective != "all_reduce":
        return Curve.line(hop, (1 + _traffic(key)) * touch)
    if key.algorithm == "oneshot":
        return Curve.line(hop, key.ranks * touch)
    return Curve.line(2 * hop, (1 + _traffic(key)) * touch)
