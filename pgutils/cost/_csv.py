"""A table of times with a header row, as scripts and spreadsheets save it."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ._profile import ALGORITHMS, DIRECT, collective_named
from ._samples import Given, Reading, Sample

_COLUMNS = {
    "collective": "collective|op|opname|operation",
    "ranks": "n?ranks|numranks|n?gpus|numgpus|worldsize",
    "hosts": "n?hosts|numhosts|n?nodes|numnodes",
    "bytes": "n?bytes|(message|msg)?size(in)?(b|bytes)?",
    "device": "device|devicename|gpu|hardware",
    "system": "system",
    "algorithm": "algorithm",
}
_TIME_UNITS = {
    "ns|nanoseconds?": 1e-3,
    "us|usecs?|microseconds?": 1.0,
    "ms|msecs?|milliseconds?": 1e3,
    "s|secs?|seconds?": 1e6,
}
_TIME = "(?:time|latency|duration)"
# None is runs of blanks.
_SEPARATORS = (",", ";", "\t", "|", None)
_MISSING = {"", "-", "--", "n/a", "#n/a", "na", "nan", "null", "none"}
_GROUPED = r"[1-9]\d{0,2}(?:%s\d{3})+"
_SIZE_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}


class _Layout(NamedTuple):
    separator: str | None
    width: int
    columns: dict[str, int]
    time_unit: float


class _Row(NamedTuple):
    line: int
    cells: dict[str, str]
    time_unit: float


def read(text: str, given: Given) -> Reading:
    rows = list(_rows(unicodedata.normalize("NFKC", text).split("\n"), given))
    mark = _decimal_mark(rows)
    reading = Reading([], [])
    for row in rows:
        try:
            sample = _sample(row, mark, given)
        except ValueError as error:
            raise ValueError(f"line {row.line}: {error}") from None
        if isinstance(sample, str):
            reading.notes.append(f"left out line {row.line}: {sample}")
        else:
            reading.samples.append(sample)
    return reading


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+(?: \(\S+\)(?!\S))?', line)]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip().removeprefix("=").strip("\"'").strip() for cell in cells]


def _layout(line: str, number: int, given: Given) -> _Layout | None:
    """How the table under `line` is laid out, if `line` is a header."""
    for separator in _SEPARATORS:
        cells = _split(line.lstrip("# "), separator)
        columns: dict[str, int] = {}
        unit = None
        for index, cell in enumerate(cells):
            word = re.sub(r"[\W_]", "", cell.lower().replace("\u03bc", "u"))
            name = next((name for name, rule in _COLUMNS.items() if re.fullmatch(rule, word)), None)
            for rule, scale in _TIME_UNITS.items():
                if re.fullmatch(f"(?:{_TIME}(?:in)?)?(?:{rule})", word):
                    name, unit = "time", scale
            if re.fullmatch(_TIME, word) and unit is None:
                columns["time without unit"] = index
            elif name is not None and columns.setdefault(name, index) != index:
                columns["repeated"] = index
        if "bytes" not in columns or not {"time", "time without unit"} & columns.keys():
            continue
        if separator is None and len(columns) * 2 <= len(cells):
            continue  # A sentence that mentions bytes and seconds.
        if unit is None:
            raise ValueError(f'line {number}: give the time column a unit, as in "microseconds"')
        if "repeated" in columns:
            raise ValueError(
                f"line {number}: the column {cells[columns['repeated']]!r} means the same as an "
                "earlier one: remove or rename one of them"
            )
        for name, value in (("collective", given.collective), ("ranks", given.ranks)):
            if name not in columns and value is None:
                raise ValueError(f'line {number}: there is no column "{name}": pass --{name}')
        return _Layout(separator, len(cells), columns, unit)
    return None


def _rows(lines: Iterable[str], given: Given) -> Iterator[_Row]:
    layout = None
    for number, line in enumerate(lines, 1):
        # A header names the size, and most rows can be told from one by that alone.
        if re.search("bytes|size", line, re.I) and (header := _layout(line, number, given)):
            layout = header
        elif layout is not None and not line.lstrip().startswith("#"):
            cells = _cells(line, layout)
            if not _is_data(cells, layout):
                continue
            if len(cells) <= max(layout.columns.values()) or any(cells[layout.width :]):
                raise ValueError(
                    f"line {number} has {len(cells)} fields and the header has {layout.width}: "
                    "complete the line, or quote the fields that hold the separator"
                )
            named = {name: cells[index] for name, index in layout.columns.items()}
            yield _Row(number, named, layout.time_unit)
    if layout is None:
        raise ValueError(
            "found neither the table of nccl-tests nor a header with the columns "
            "collective, ranks, bytes and microseconds"
        )


def _cells(line: str, layout: _Layout) -> list[str]:
    cells = _split(line.lstrip(" "), layout.separator)
    surplus = len(cells) - layout.width
    if layout.separator is None and surplus > 0 and "device" in layout.columns:
        at = layout.columns["device"]
        cells[at : at + surplus + 1] = [" ".join(cells[at : at + surplus + 1])]
    return cells


def _is_data(cells: list[str], layout: _Layout) -> bool:
    """Tells a row, even a faulty one, from titles, totals, rules and log lines."""

    def cell(name: str) -> str:
        return cells[layout.columns[name]] if layout.columns[name] < len(cells) else ""

    if any(re.fullmatch(r"(grand )?total:?", text, re.I) for text in cells[:2]):
        return False
    numbers = [
        re.fullmatch(r"[-+.,]?\d[-+\d.,'_ e]*[a-z\u03bc]{0,3}", cell(name), re.I) is not None
        for name in ("bytes", "time", "ranks")
        if name in layout.columns
    ]
    if "collective" not in layout.columns:
        return all(numbers) or (numbers[0] and len(cells) == layout.width)
    if _collective(cell("collective")):
        return any(numbers)
    if layout.separator is not None and len(cells) != layout.width:
        return any(map(_collective, cells)) and len(cells) > layout.width // 2
    return all(numbers)


def _collective(cell: str) -> str | None:
    return collective_named(cell.lower().removesuffix("_perf"))


def _digits(cell: str) -> str:
    return re.sub(r"(?<=\d)[ '_\u2019](?=\d{3})", "", cell)


def _decimal_mark(rows: list[_Row]) -> str | None:
    """The file's decimal mark, if any number shows it. "1,234" alone does not."""
    marks = set()
    for row in rows:
        for name in ("time", "bytes"):
            number = re.sub(r"[^\d.,].*", "", _digits(row.cells[name]))
            for mark, other in (".,", ",."):
                if mark not in number:
                    continue
                if not re.fullmatch(_GROUPED % re.escape(mark), number):
                    if number.rfind(mark) > number.rfind(other):
                        marks.add(mark)
                elif number.count(mark) > 1 or (name == "bytes" and number == row.cells[name]):
                    marks.add(other)
    return marks.pop() if len(marks) == 1 else None


def _number(name: str, cell: str, mark: str | None) -> float:
    text = _digits(cell)
    if re.fullmatch(_GROUPED % "[.,]", text):
        # Sizes are whole, so there the separator groups digits. For a time the file must tell.
        if name == "time" and mark is None and "," in text:
            raise ValueError(
                f"the comma in the time {cell!r} may mark decimals or thousands: "
                "write times with a decimal point and no grouping"
            )
        if name != "time" or (mark or ".") not in text:
            text = re.sub("[.,]", "", text)
    elif "." in text and "," in text:
        text = text.replace("," if text.rfind(".") > text.rfind(",") else ".", "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < 1 << 62:
        raise ValueError(f"{cell!r} is not valid for {name}: expected a finite number from 0")
    return value


def _whole(name: str, cell: str, least: int = 1) -> int:
    value = _number(name, cell, None)
    if not value.is_integer() or value < least:
        raise ValueError(f"{cell!r} is not valid for {name}: expected a whole number from {least}")
    return int(value)


def parse_size(text: str) -> int:
    """Bytes from "4096", "4K" or "1.5 MiB". Units are powers of 1024, as in nccl-tests."""
    found = re.fullmatch(r"(.*?) ?(?:([kmg])i?)?b?", text.strip(), re.I)
    try:
        if found is None or not found[2]:
            return _whole("bytes", found[1] if found else text, 0)
        return round(_number("time", found[1], ".") * (1 << _SIZE_UNITS[found[2].lower()]))
    except ValueError:
        raise ValueError(
            f"{text!r} is not valid for bytes: expected a size such as 512, 64K or 1.5M"
        ) from None


def _microseconds(row: _Row, mark: str | None) -> float:
    cell, scale = row.cells["time"].replace("\u03bc", "u"), row.time_unit
    for rule, unit in _TIME_UNITS.items():
        if found := re.fullmatch(rf"(.*\d) ?(?:{rule})", cell, re.I):
            cell, scale = found[1], unit
            break
    return _number("time", cell, mark) * scale


def _sample(row: _Row, mark: str | None, given: Given) -> Sample | str:
    """The row's measurement, or why it has none."""
    cells = row.cells
    name = cells.get("collective", given.collective or "")
    if not name:
        raise ValueError("the collective is empty: fill it in on every line")
    collective = _collective(name)
    if collective is None:
        return f"{name} is not modelled"
    if cells["time"].lower() in _MISSING:
        return "it has no time"
    ranks = _whole("ranks", cells.get("ranks", str(given.ranks)))
    nbytes, microseconds = parse_size(cells["bytes"]), _microseconds(row, mark)
    if ranks == 1 or nbytes == 0:
        return "it moves no data"
    if microseconds == 0:
        return "its time is 0"
    hosts = _whole("hosts", cells["hosts"]) if cells.get("hosts") else None
    if hosts is not None and hosts > ranks:
        raise ValueError(f"{ranks} ranks cannot be on {hosts} hosts")
    # Other values name NCCL's own algorithms, such as "ring".
    algorithm = cells.get("algorithm", "").lower()
    if algorithm not in (*ALGORITHMS, DIRECT):
        algorithm = "nccl"
    for column in ("device", "system"):
        if cells.get(column) == "" and not given.hardware:
            raise ValueError(f"the {column} is empty: fill it in on every line, or drop the column")
    device = " ".join(cells.get("device", "").split()) or given.hardware
    system = cells.get("system", "")
    return Sample(collective, ranks, nbytes, microseconds, hosts, device, system, algorithm)
