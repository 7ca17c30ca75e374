"""The output of nccl-tests: any number of runs, among other log lines."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ._profile import collective_named
from ._samples import Given, Reading, Sample

_HEADER = re.compile(r"\bsize\s+count\s+type\b.*time\s+algbw\s+busbw\b", re.I)
_NUMBER = r"\d+(?:[.,]\d+)?(?:e[-+]?\d+)?"
# Not anchored at the left, where launchers put ranks and times. Older versions print no redop or
# no root. Of the two timings in a row this takes the first, which is out of place.
_ROW = re.compile(
    r"(?<![\d.,])(?P<bytes>\d+)\s+\d+\s+(?:u?int\d*|b?float\d*|half|double|char|f(?:p)?8\w*)\s+"
    r"(?:(?P<op>[a-z]+)\s+)?(?P<rest>.*)",
    re.I,
)
_TIMING = rf"(?P<time>{_NUMBER})\s+(?P<algbw>{_NUMBER})\s+(?P<busbw>{_NUMBER})\s+(?P<wrong>\S+)"
_RANK = re.compile(
    r"\brank\s+(?P<rank>\d+)\s+(?:group\s+(?P<group>\d+)\s+)?pid\s+\d+\s+on\s+(?P<host>\S+)\s+"
    r"device\s+\d+\s+\[[^\]]*\]\s*(?P<device>.*)",
    re.I,
)
_KINDS = (
    r"all[-_]?reduce|all[-_]?gatherv?|reduce[-_]?scatter|all[-_]?to[-_]?allv?"
    r"|broadcast|reduce|gather|scatter|sendrecv|hypercube"
)
_PROGRAM = re.compile(rf"\b({_KINDS})_perf", re.I)
_FILE_NAME = re.compile(rf"(?<![a-z])({_KINDS})(?![a-z])", re.I)
# NCCL's own logging lands in the middle of rows. Cutting it out with its line end mends them.
_NCCL_LOG = re.compile(r"[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] (?:\S+ )?NCCL \w+ .*\n")


class _Row(NamedTuple):
    nbytes: int
    microseconds: float
    bus_ratio: float | None
    reduces: bool  # and has no root


@dataclass
class _Run:
    program: str | None
    hosts: dict[int, str]
    device: str
    has_root: bool
    rows: list[_Row] = field(default_factory=list)


def recognises(text: str) -> bool:
    return _HEADER.search(text) is not None


def read(text: str, file_name: str, given: Given) -> Reading:
    runs, notes = _runs(_NCCL_LOG.sub("", text))
    samples = []
    for run in runs:
        if not run.rows:
            continue
        ranks = _ranks(run, given)
        name = run.program or given.collective or _guess(run, ranks, file_name)
        collective = collective_named(name)
        if collective is None or ranks == 1:
            notes.append(f"left out a run of {name} on {ranks} rank(s), which is not modelled")
            continue
        hosts = len(set(run.hosts.values())) or None
        device = run.device or given.hardware
        samples += [Sample(collective, ranks, *row[:2], hosts, device) for row in run.rows]
    return Reading(samples, notes)


def _runs(text: str) -> tuple[list[_Run], list[str]]:
    runs: list[_Run] = []
    notes = []
    program, device = None, ""
    hosts: dict[int, str] = {}
    for line in text.split("\n"):
        if named := _PROGRAM.search(line):
            program = None if "concluded" in line.lower() else named[1]
        elif rank := _RANK.search(line):
            if int(rank["group"] or 0) == 0:
                if int(rank["rank"]) in hosts:
                    hosts = {}
                hosts[int(rank["rank"])], device = rank["host"], rank["device"].strip()
        elif _HEADER.search(line):
            runs.append(_Run(program, hosts, device, "root" in line.lower().split()))
            program, hosts = None, {}
        elif runs and (row := _ROW.search(line)) and int(row["bytes"]) > 0:
            root = r"(?P<root>-?\d+)\s+" if runs[-1].has_root else "(?P<root>)"
            timing = re.match(root + _TIMING, row["rest"], re.I)
            if timing is None or _number(timing["time"]) == 0:
                notes.append(f"left out the row of {row['bytes']} bytes, which is incomplete")
            elif re.fullmatch(r"[1-9]\d*", timing["wrong"]):
                notes.append(f"left out the row of {row['bytes']} bytes, whose results were wrong")
            else:
                runs[-1].rows.append(_row(row, timing))
    return runs, notes


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _row(row: re.Match[str], timing: re.Match[str]) -> _Row:
    algbw = _number(timing["algbw"])
    # Bandwidths have two decimals: below 5 GB/s their ratio is too rough to tell anything.
    ratio = _number(timing["busbw"]) / algbw if algbw >= 5 else None
    rooted = not (timing["root"] or "-").startswith("-")
    reduces = (row["op"] or "none").lower() != "none" and not rooted
    return _Row(int(row["bytes"]), _number(timing["time"]), ratio, reduces)


def _ranks(run: _Run, given: Given) -> int:
    if run.hosts and len(run.hosts) != max(run.hosts) - min(run.hosts) + 1:
        run.hosts = {}  # Some lines were cut, so the others do not give the count.
    ranks = len(run.hosts) or given.ranks
    if ranks is None:
        raise ValueError('a run does not list its devices ("Rank 0 ..."): pass --ranks')
    return ranks


def _guess(run: _Run, ranks: int, file_name: str) -> str:
    """Older versions do not print their name. The bus bandwidth gives the reductions away."""
    largest = max(run.rows, key=lambda row: row.nbytes)
    if largest.reduces and largest.bus_ratio is not None and ranks > 1:
        passes = largest.bus_ratio * ranks / (ranks - 1)
        if abs(passes - 2) < 0.01:
            return "all_reduce"
        if abs(passes - 1) < 0.005:
            return "reduce_scatter"
    if named := _FILE_NAME.search(file_name):
        return named[1]
    raise ValueError("a run does not say which collective it timed: pass --collective")
