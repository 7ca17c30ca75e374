"""`estimate`: which curve prices a call."""

import math
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _config
from . import _formulas, _hardware, _machine, _routes
from ._curve import Curve
from ._hardware import Hardware
from ._profile import ALGORITHMS, COLLECTIVES, CPU, Entry, Key, Profile, collective_named


class Estimate(NamedTuple):
    """The time of a call, the algorithm that was priced, and what the figure rests on.

    `source` is "measured" (on this machine), "fitted" (to this hardware), "family" (to a near
    relative) or "analytic" (a formula that has not been validated).
    """

    microseconds: float
    algorithm: str
    source: str


class _Price(NamedTuple):
    """The time is that of the fastest of `curves`."""

    curves: Sequence[Curve]
    source: str


class _Stretch(NamedTuple):
    """One algorithm's run of sizes. `floor` is the time at which the run before it ended."""

    up_to: float
    floor: float
    curves: Sequence[Curve]
    algorithm: str
    source: str


class _Plan(NamedTuple):
    stretches: list[_Stretch]
    warning: str | None
    watched: str
    stamp: tuple[int, int, int] | None


_plans: dict[tuple, _Plan] = {}
_MOST_PLANS = 4096
_MOST = 1 << 63


def estimate(
    collective: str,
    nbytes: int,
    ranks: int,
    *,
    hardware: str | os.PathLike[str] | None = None,
    algorithm: str | None = None,
    ranks_per_host: int | None = None,
) -> Estimate:
    """Predicts the time of one collective. Needs no GPU and no ranks.

    `collective` is "all_reduce", "all_gather", "reduce_scatter" or "all_to_all", or the name of
    the `Group` method. `nbytes` is the largest buffer on one rank. `hardware` is a device name as
    the driver reports it, "cpu", a profile's name or path, or None for this machine. `algorithm`
    is "nccl", "oneshot", "twoshot", or None for the route that pgutils would take.
    `ranks_per_host` defaults to the GPUs of a usual host, and on the CPU to all ranks.
    """
    nbytes = whole_number("nbytes", nbytes, 0)
    ranks = whole_number("ranks", ranks, 1)
    if ranks_per_host is not None:
        ranks_per_host = whole_number("ranks_per_host", ranks_per_host, 1)
    if not isinstance(collective, str):
        raise TypeError(f"collective must be a name such as 'all_reduce', not {collective!r}")
    if algorithm is not None and algorithm not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {algorithm!r}: use None, {_listed(ALGORITHMS)}")
    if hardware is not None and not isinstance(hardware, str):
        if not isinstance(hardware, os.PathLike):
            raise TypeError(f"hardware must be a name, a path or None, not {hardware!r}")
        hardware = os.path.abspath(hardware)

    key = (collective, ranks, hardware, algorithm, ranks_per_host, _config.profile_settings())
    plan = _plans.get(key)
    if plan is None or _stamp(plan.watched) != plan.stamp:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(collective, ranks, hardware, algorithm, ranks_per_host)
    if plan.warning:
        warnings.warn(plan.warning, stacklevel=2)
    for stretch in plan.stretches:
        if nbytes <= stretch.up_to:
            break
    _, floor, curves, route, source = stretch
    time = curves[0](nbytes) if len(curves) == 1 else min([curve(nbytes) for curve in curves])
    return Estimate(time if time > floor else floor, route, source)


def forget() -> None:
    """Drops what was read from profiles. File times are too coarse to show two quick writes."""
    _plans.clear()


def whole_number(name: str, value: Any, least: int) -> int:
    if type(value) is not int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        elif isinstance(value, bool) or not hasattr(value, "__index__"):
            kind = ValueError if isinstance(value, float) else TypeError
            raise kind(f"{name} must be a whole number, not {value!r}")
        value = operator.index(value)
    if not least <= value < _MOST:
        bound = f"at least {least}" if value < least else "below 2**63"
        raise ValueError(f"{name} must be {bound}, not {value}")
    return value


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(map(repr, names[:-1]))} or {names[-1]!r}"


def _stamp(path: str) -> tuple[int, int, int] | None:
    # access() first: the exception from a stat() of a missing file costs more than the estimate.
    if not os.access(path, os.F_OK):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns, status.st_size


def _plan(
    name: str, ranks: int, named: str | None, algorithm: str | None, ranks_per_host: int | None
) -> _Plan:
    collective = collective_named(name)
    if collective is None:
        raise ValueError(f"cannot estimate the collective {name!r}: use {_listed(COLLECTIVES)}")
    hardware = _hardware.find(named, gpu=algorithm == "nccl")
    watched = str(hardware.path or _config.profile_dir())
    if ranks == 1:
        free = _Stretch(math.inf, 0.0, [Curve.line(0.0, 0.0)], algorithm or "none", "analytic")
        return _Plan([free], None, watched, _stamp(watched))

    hosts = -(-ranks // (ranks_per_host or hardware.ranks_per_host or ranks))
    stretches: list[_Stretch] = []
    floor = 0.0
    for up_to, route in _routes.routes(hardware, collective, ranks, hosts, algorithm):
        if stretches and up_to <= stretches[-1].up_to:
            continue
        curves, source = _price(hardware, Key(collective, route, ranks, hosts))
        stretches.append(_Stretch(up_to, floor, curves, route, source))
        if up_to < math.inf:
            floor = max(floor, min(curve(up_to) for curve in curves))
    return _Plan(stretches, _warning(hardware), watched, _stamp(watched))


def _warning(hardware: Hardware) -> str | None:
    if hardware.own is not None or hardware.device == CPU or hardware.kin.source != "analytic":
        return None
    cause = f"unknown hardware {hardware.device!r}" if hardware.device else "no GPU was found"
    return (
        f"{cause}: the estimate is a guess from the profile {hardware.kin.profile}. Run "
        f"`pgutils tune`, or name the hardware: {', '.join(_hardware.names())} or cpu"
    )


def _price(hardware: Hardware, key: Key) -> _Price:
    cpu = hardware.device == CPU
    network = _formulas.CPU_NETWORK if cpu else _formulas.gpu_network(hardware.kin.network)
    if hardware.own is not None and (entries := _usable(hardware.own, key)):
        elsewhere = hardware.own.machine != _machine.cpu_name()
        for at, (curve, source) in entries.items():
            guide = _generic(hardware, at, network).curves[0]
            entries[at] = Entry(curve.extended(guide), "fitted" if elsewhere else source)
        return _from_entries(entries, key, network)
    return _generic(hardware, key, network)


def _generic(hardware: Hardware, key: Key, network: _formulas.Network) -> _Price:
    """The price without the user's own profile."""
    if hardware.device == CPU:
        host = key._replace(ranks=max(2, key.ranks // key.hosts), hosts=1)
        curves = {host: _formulas.shared_memory(host)}
        return _Price(_formulas.scaled(curves, key, network), "analytic")
    kin = hardware.kin
    nccl = key._replace(algorithm="nccl")
    entries = {
        at: Entry(curve.rescaled(curve.latency, 1 / kin.link), kin.source)
        for at, (curve, _) in _usable(_hardware.built_in(kin.profile), nccl).items()
    }
    price = _from_entries(entries, nccl, network)
    if key == nccl:
        return price
    return _Price([_formulas.kernel(key, price.curves[0])], "analytic")


def _usable(profile: Profile, wanted: Key) -> dict[Key, Entry]:
    """The curves that bear on `wanted`. One that crosses a network says nothing about one host."""
    return {
        key: entry
        for key, entry in profile.curves.items()
        if key[:2] == wanted[:2] and (key.hosts == 1 or wanted.hosts > 1)
    }


def _from_entries(entries: dict[Key, Entry], key: Key, network: _formulas.Network) -> _Price:
    if key in entries:
        return _Price([entries[key].curve], entries[key].source)
    fewer = max((at for at in entries if at.ranks < key.ranks), default=None)
    more = min((at for at in entries if at.ranks > key.ranks), default=None)
    if key.hosts == 1 and fewer and more:
        share = (key.ranks - fewer.ranks) / (more.ranks - fewer.ranks)
        source = entries[more].source.replace("measured", "fitted")
        return _Price([entries[fewer].curve.blended(entries[more].curve, share)], source)
    curves = {at: entry.curve for at, entry in entries.items()}
    return _Price(_formulas.scaled(curves, key, network), "analytic")
