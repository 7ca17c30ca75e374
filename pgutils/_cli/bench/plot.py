"""A report as a picture: time against size, one panel for each collective, dtype and op."""

from pathlib import Path
from typing import Any

from ..._errors import ConfigError
from . import text
from .report import Report, Result


def new_figure(path: Path) -> Any:
    """An empty figure. Raises if it could not be saved as `path`."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ConfigError("--plot needs matplotlib: pip install 'pgutils[plot]'") from error
    figure = Figure(layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")
    return figure


def literal(words: str) -> str:
    """matplotlib takes what stands between two dollar signs for a formula."""
    return words.replace("$", r"\$")


def save(report: Report, path: Path) -> None:
    panels: dict[str, dict[str, list[Result]]] = {}
    for r in report.results:
        if r.time_us is not None and not r.wrong:
            words = r.collective, r.dtype, None if r.op == "sum" else r.op
            title = ", ".join(filter(None, words)) if r.bytes else r.collective
            panels.setdefault(title, {}).setdefault(r.contender, []).append(r)
    if not panels:
        raise ValueError("nothing to plot: no call gave a time and a right result")
    contenders = list(dict.fromkeys(r.contender for r in report.results))
    across = min(len(panels), 3)
    down = -(-len(panels) // across)
    figure = new_figure(path)
    figure.set_size_inches(max(7, 5 * across), 4 * down + 0.5)
    heading = f"{report.ranks} ranks on {text.machine(report)}"
    figure.suptitle(literal(heading), fontsize="medium", wrap=True)
    for index, (title, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, index + 1)
        axes.set(title=literal(title), ylabel="µs a call")
        sizes = sorted({r.bytes for rows in curves.values() for r in rows})
        for name, rows in curves.items():
            points = sorted((r.bytes, r.time_us) for r in rows)
            color = f"C{contenders.index(name)}"
            if sizes[0]:
                axes.plot(*zip(*points, strict=True), marker="o", color=color)
            else:
                axes.bar_label(axes.bar(literal(name), points[0][1], color=color), fmt="%.2f")
        if sizes[0]:
            ticks = sizes[:: -(-len(sizes) // 6)]
            axes.set_yscale("log")
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, [text.size(tick) for tick in ticks])
            axes.grid(alpha=0.3)
            # Set afterwards, since a legend leaves out labels that start with an underscore.
            legend = axes.legend(axes.lines, ["?"] * len(curves))
            for label, name in zip(legend.get_texts(), curves, strict=True):
                label.set_text(literal(name))
    figure.savefig(path)
