"""Reads measured times from a CSV file or from the output of nccl-tests."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from . import _csv, _hardware, _nccl_tests
from ._curve import Point, fit
from ._profile import CPU, Entry, Key, Profile, slug
from ._samples import Given, Reading, Sample

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read(path: Path, given: Given) -> Reading:
    text = _COLOURS.sub("", _decoded(path.read_bytes()))
    text = re.sub(r"\r+\n?", "\n", text).replace("\ufeff", "")
    try:
        if _nccl_tests.recognises(text):
            reading = _nccl_tests.read(text, path.name, given)
        else:
            reading = _csv.read(text, given)
        if not reading.samples:
            raise ValueError("; ".join(["it holds no usable measurement", *reading.notes[:3]]))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return reading


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if data[:200].count(0) >= max(1, len(data[:200]) // 3):
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def profiles(
    samples: Iterable[Sample], default_name: str, ranks_per_host: int | None = None
) -> list[Profile]:
    """One fitted profile for each system. It is named after the system, or else the device."""
    systems = defaultdict(list)
    for sample in samples:
        own = _hardware.own_name(sample.device)
        systems[slug(sample.system) or own or slug(default_name) or "profile"].append(sample)
    return [_profile(name, rows, ranks_per_host) for name, rows in sorted(systems.items())]


def _profile(name: str, samples: list[Sample], ranks_per_host: int | None) -> Profile:
    devices = {slug(sample.device): sample.device for sample in reversed(samples) if sample.device}
    if len(devices) > 1:
        raise ValueError(
            f"the system {name} has several devices ({', '.join(sorted(devices.values()))}): "
            "give each a system name of its own"
        )
    device = CPU if CPU in devices else next(iter(devices.values()), name)
    if ranks_per_host is None:
        ranks_per_host = _ranks_per_host(device, samples)
    points: dict[Key, list[Point]] = defaultdict(list)
    for sample in samples:
        hosts = sample.hosts or -(-sample.ranks // ranks_per_host)
        key = Key(sample.collective, sample.algorithm, sample.ranks, hosts)
        points[key].append((sample.nbytes, sample.microseconds))
    curves = {key: Entry(fit(curve), "fitted") for key, curve in points.items()}
    return Profile(name, device, ranks_per_host, curves)


def _ranks_per_host(device: str, samples: list[Sample]) -> int:
    seen = max((-(-s.ranks // s.hosts) for s in samples if s.hosts), default=0)
    if any(sample.hosts and sample.hosts > 1 for sample in samples):
        return seen
    usual = _hardware.Hardware(device).ranks_per_host
    return max(seen, usual or max(sample.ranks for sample in samples))
