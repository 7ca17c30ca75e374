"""A report as text, in the columns of nccl-tests, with a line for each contender."""

from collections.abc import Sequence

from .report import Report, Result

_ROW = "{:>12} {:>11} {:>13} {:>6} {:>5} {:>11} {:>8} {:>8} {:>7} {:>8}  {}"
_BEFORE_A_CALL = {"matmul": "a matrix product", "rewrite": "the input is written again"}


def size(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes and nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"


def machine(report: Report) -> str:
    hardware = report.hardware
    words = f"{hardware['cpu']}, {hardware['cpus']} CPUs, {hardware['simd']}"
    return f"{words}; {hardware['gpu']}" if hardware.get("gpu") else words


def heading(report: Report) -> list[str]:
    hardware = report.hardware
    lines = [
        f"{report.ranks} ranks over {report.backend}, on {machine(report)}",
        ", ".join(f"{name}: {version}" for name, version in report.software.items()),
        f"pinned to CPUs {hardware['pinned']}" if hardware.get("pinned") else "not pinned",
    ]
    if hardware.get("cores_per_rank", 1) != 1:
        lines.append(f"{hardware['cores_per_rank']} cores a rank")
    if steps := [words for flag, words in _BEFORE_A_CALL.items() if report.method.get(flag)]:
        lines.append(f"before each call, off the clock: {' and '.join(steps)}")
    if hardware.get("ranks_per_gpu", 1) > 1:
        lines.append("ranks share a GPU: this compares kernels, and says nothing about a cluster")
        if not hardware.get("mps"):
            lines.append("without MPS they take turns, at milliseconds a call: add --mps")
    return [f"# {line}" for line in lines]


def columns(collective: str) -> list[str]:
    names = "size count type redop root time algbw busbw #wrong ratio contender"
    units = ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "", "")
    lines = (_ROW.format(*names.split()), _ROW.format(*units))
    return ["#", f"# {collective}", *(f"#{line[1:]}".rstrip() for line in lines)]


def _figure(value: float | None) -> str:
    return "N/A" if value is None else f"{value:.2f}"


def rows(results: Sequence[Result], graphs: bool) -> list[str]:
    """The lines of one case. A ratio is a contender's time over the first one's."""
    lines, first = [], results[0].time_us
    for r in results:
        if r.time_us is not None:
            notes = [r.form, "eager" if graphs and not r.graph else None]
            label = " ".join([r.contender, *(f"({note})" for note in notes if note)])
            case = r.bytes, r.count, r.dtype, r.op or "none", -1 if r.root is None else r.root
            figures = map(_figure, (r.time_us, r.algbw_gbs, r.busbw_gbs))
            ratio = f"{r.time_us / first:.2f}" if first and r is not results[0] else ""
            lines.append(
                _ROW.format(*case, *figures, "N/A" if r.wrong is None else r.wrong, ratio, label)
            )
        if r.error:
            lines.append(
                f"# {r.contender} FAILED at {size(r.bytes)}: " + r.error.replace("\n", "\n#   ")
            )
        elif r.skipped:
            lines.append(f"# {r.contender} skipped at {size(r.bytes)}: {r.skipped}")
    return lines


class Printer:
    """Prints a report as it grows."""

    def __init__(self, report: Report) -> None:
        self._graphs = bool(report.method.get("graph_launches"))
        self._collective: str | None = None
        print(*heading(report), sep="\n", flush=True)

    def add(self, results: Sequence[Result]) -> None:
        if results[0].collective != self._collective:
            self._collective = results[0].collective
            print(*columns(self._collective), sep="\n")
        print(*rows(results, self._graphs), sep="\n", flush=True)
