"""The benchmark's JSON as Markdown tables."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from pgutils._cli.bench import text
from pgutils._cli.bench.report import Report, Result


def table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _time(result: Result | None) -> str:
    if result is None or result.time_us is None:
        return "failed" if result and result.error else "n/a"
    return "wrong" if result.wrong else figure(result.time_us)


def _ratio(ours: Result | None, peer: Result | None) -> float | None:
    if ours and peer and ours.time_us and peer.time_us and not (ours.wrong or peer.wrong):
        return peer.time_us / ours.time_us
    return None


def _bold(ratio: float | None) -> str:
    return f"**{figure(ratio)}**" if ratio else "n/a"


def comparison(reports: Sequence[Report]) -> str:
    """A table for each collective: the times, then each peer's time over each of ours."""
    sections = []
    for call in dict.fromkeys(r.case[:3] for report in reports for r in report.results):
        body: list[list[str]] = []
        for report in reports:
            lines: dict[str, list[Result | None]] = {}
            results = [r for r in report.results if r.case[:3] == call]
            sizes = sorted({r.bytes for r in results})
            for r in results:
                lines.setdefault(r.contender, [None] * len(sizes))[sizes.index(r.bytes)] = r
            if lines:
                body += _block(report.ranks, lines)
                labels = list(map(text.size, sizes))
        title = f"{call[0]}, {call[1]}" if labels != ["0 B"] else call[0]
        header = [
            "Ranks",
            "µs a call",
            *("" if x == "0 B" else x for x in labels),
            "Geometric mean",
        ]
        rows = [row if len(labels) > 1 else row[:-1] for row in (header, *body)]
        sections.append(f"{title}:\n\n{table(rows)}")
    return "\n\n".join(sections)


def _block(ranks: int, lines: dict[str, list[Result | None]]) -> list[list[str]]:
    rows = [["", name, *map(_time, results), ""] for name, results in lines.items()]
    ours = [name for name in lines if name.startswith("pgutils")]
    pairs = [(peer, own) for peer in lines if peer not in ours and peer != "dist" for own in ours]
    pairs = [(peer, own) for peer, own in pairs if peer != "gloo" or own == ours[0]]
    if {"gloo", "dist"} <= lines.keys():
        pairs.append(("gloo", "dist"))
    for peer, own in pairs:
        ratios = list(map(_ratio, lines[own], lines[peer]))
        if known := list(filter(None, ratios)):
            # A mean that left out the cells that failed would flatter.
            mean = statistics.geometric_mean(known) if all(ratios) else None
            rows.append(["", f"{peer} / {own}", *map(_bold, (*ratios, mean))])
    rows[0][0] = str(ranks)
    return rows


def ratios(reports: Sequence[Report], per_rank: bool = False) -> str:
    """A row for each collective and rank count: the first contender's time, and in bold the
    strongest other's over it. Of runs beside several MPIs, the one with the least ratio counts, and
    that MPI's initial follows."""
    found: dict[str, dict[int, dict[int, list[tuple[Result, float | None, str]]]]] = {}
    several = len({mpi_name(report) for report in reports}) > 1
    for report in reports:
        initial = f" {mpi_name(report)[0].upper()}" if several else ""
        for _, (ours, *peers) in itertools.groupby(report.results, lambda result: result.case):
            row = found.setdefault(ours.collective, {}).setdefault(report.ranks, {})
            cell = row.setdefault(ours.bytes, [])
            cell += [(ours, _ratio(ours, peer), initial) for peer in peers or [None]]
    ranks, sizes = next(iter(next(iter(found.values())).items()))
    labels = [text.size(size // ranks if per_rank else size) for size in sizes]
    rows = [["Call", "Ranks", *labels, "Geometric mean"]]
    for call, by_ranks in found.items():
        for index, (ranks, row) in enumerate(by_ranks.items()):
            # A peer with no ratio counts as the strongest: leaving it out would flatter.
            least = [min(cell, key=lambda each: each[1] or 0) for cell in row.values()]
            cells = [f"{_time(ours)} {_bold(ratio)}{initial}" for ours, ratio, initial in least]
            known = [ratio for _, ratio, _ in least if ratio]
            mean = statistics.geometric_mean(known) if len(known) == len(least) else None
            cells += [""] * (len(labels) - len(cells))
            rows.append(["" if index else call, str(ranks), *cells, _bold(mean)])
    return table(rows)


def mpi_name(report: Report) -> str:
    """As in "intel", "open" or "mpich"."""
    return report.software.get("mpi", "none").split()[0].lower()


def dtypes(reports: Sequence[Report]) -> str:
    """The time for each dtype, then each one's time over the first one's."""
    rows = []
    for report in reports:
        lines: dict[str, list[Result]] = {}
        for r in report.results:
            lines.setdefault(r.dtype, []).append(r)
        first, *others = lines
        block = [["", name, *map(_time, results)] for name, results in lines.items()]
        for name in others:
            ratios = map(_ratio, lines[first], lines[name])
            block.append(["", f"{name} / {first}", *map(_bold, ratios)])
        block[0][0] = str(report.ranks)
        rows += block
    return table([["Ranks", "µs a call", *(text.size(r.bytes) for r in lines[first])], *rows])


def scaling(reports: Sequence[Report]) -> str:
    """Time, rate, and the peak memory of a rank beyond its buffer."""
    quantities: dict[str, Callable[[Report, Result], float]] = {
        "ms a call": lambda _, r: (r.time_us or 0) / 1e3,
        "GB/s": lambda _, r: r.algbw_gbs or 0,
        "MiB beyond the buffer": lambda report, r: (
            ((r.peak_rss_bytes or 0) - report.start_rss_bytes - r.buffer_bytes) / 2**20
        ),
    }
    rows = [["Ranks", "", *(text.size(r.bytes) for r in reports[0].results)]]
    for report in reports:
        for index, (name, of) in enumerate(quantities.items()):
            cells = [
                figure(of(report, r)) if r.time_us and not r.wrong else _time(r)
                for r in report.results
            ]
            rows.append(["" if index else str(report.ranks), name, *cells])
    return table(rows)


def notes(reports: Sequence[Report]) -> str:
    """The machine, the versions, and why any cell is empty."""
    software = dict.fromkeys(pair for report in reports for pair in report.software.items())
    lines = [f"{text.machine(reports[0])}. {', '.join(map(' '.join, software))}."]
    if any(report.hardware.get("ranks_per_gpu", 1) > 1 for report in reports):
        lines.append(
            "Ranks share a GPU, so these compare kernels and predict nothing about a cluster."
        )
    for report in reports:
        for r in report.results:
            if why := r.error or r.skipped:
                lines.append(f"{r.contender} at {report.ranks} ranks: {why.splitlines()[0]}")
    return "\n\n".join(dict.fromkeys(lines))
