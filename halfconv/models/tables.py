"""Reads the CSV that profilers print into one table of metrics for each launch, whatever its layout."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from halfconv.diagnostics import Error, Span

_KERNEL_COLUMNS = ("appName", "Kernel Name", "Kernel", "Name")
_ABSENT = {"", "n/a", "nan", "<overflow>", "<invalid>"}
_NUMBER = re.compile(r"((?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?)\s*([A-Za-z%/]*)")
_PREFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
# To seconds, bytes, hertz and fractions.
_UNITS = {
    **dict.fromkeys(("inst", "sector", "request", "warp", "thread", "block", "register"), 1.0),
    **{
        prefix + unit: scale
        for prefix, scale in _PREFIXES.items()
        for unit in ("s", "second", "byte", "hz", "Hz")
    },
    **{f"cycle/{prefix}second": 1 / scale for prefix, scale in _PREFIXES.items()},
    **{"": 1.0, "%": 0.01, "B": 1.0, "KB": 1024.0, "MB": 1024.0**2},
}


class Cell(NamedTuple):
    text: str
    unit: str
    span: Span


@dataclass
class Metrics:
    """Of one launch, or the mean over a kernel's launches."""

    kernel: str
    span: Span
    cells: dict[str, Cell] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return name in self.cells and self.cells[name].text.lower() not in _ABSENT

    def number(self, *names: str) -> float | None:
        """The first of them that has a value, in base units."""
        for name in filter(self.has, names):
            text, unit, span = self.cells[name]
            if not (match := _NUMBER.fullmatch(text)) or not math.isfinite(_plain(match)):
                raise bad(f"`{name}` is `{text}`, which is not a count; profile under LC_ALL=C", span)
            unit = match[2] or unit
            if (scale := _UNITS.get(unit, _UNITS.get(unit.partition("/")[0]))) is None:
                raise bad(f"`{name}` has the unknown unit `{unit}`; try `--print-units base`", span)
            return _plain(match) * scale
        return None


def bad(message: str, span: Span) -> Error:
    return Error("bad-counters", span, message)


def missing(what: str, span: Span) -> Error:
    return Error("missing-column", span, f"there is no {what}; docs/models.md lists what to collect")


def read_metrics(path: Path) -> list[Metrics]:
    launches = [launch for header, rows in _tables(path) for launch in _launches(header, rows)]
    if not launches:
        names = ", ".join(f"`{name}`" for name in _KERNEL_COLUMNS)
        raise missing(f"comma-separated table with a column of kernels ({names})", Span(str(path)))
    return launches


_Rows = list[tuple[Span, dict[str, str]]]


def _plain(match: re.Match[str]) -> float:
    return float(match[1].replace(",", ""))


def _tables(path: Path) -> list[tuple[list[str], _Rows]]:
    """Skips the profiler's `==` lines, and whatever the program printed before the first header."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        message = f"cannot read it ({error.strerror}); check the path"
        raise Error("unreadable-input", Span(str(path)), message) from None
    tables: list[tuple[list[str], _Rows]] = []
    for number, line in enumerate(lines, 1):
        span = Span(str(path), number)
        try:  # Line by line, so that a stray quote in the program's output swallows nothing.
            cells = [cell.strip() for cell in next(csv.reader([line], skipinitialspace=True))]
        except csv.Error as error:
            raise bad(f"this is not CSV ({error}); run the profiler with `--csv`", span) from None
        if line.startswith("==") or len(cells) < 2 or not any(cells):
            continue
        # A kernel may itself be called `Kernel`, but no header holds a number.
        if any(name in cells for name in _KERNEL_COLUMNS) and not any(map(_NUMBER.fullmatch, cells)):
            tables.append((cells, []))
        elif tables:
            header, rows = tables[-1]
            # Nsight Compute leaves off the columns of a rule where a row holds none.
            needed = header.index("Metric Value") + 1 if "Metric Value" in header else len(header)
            if len(cells) < needed or any(cells[len(header) :]):
                cause = f"this row has {len(cells)} cells and its header {len(header)}"
                raise bad(f"{cause}; keep the program's output apart with `--log-file`", span)
            rows.append((span, dict(zip(header, cells, strict=False))))
    return tables


def _launches(header: list[str], rows: _Rows) -> Iterator[Metrics]:
    column = next(name for name in _KERNEL_COLUMNS if name in header)
    launches: dict[object, Metrics] = {}
    units: dict[str, str] = {}
    for span, row in rows:
        if not (kernel := row.get(column)):
            units = units if launches else row
            continue
        kernel = re.sub(r" \[\d+\]$", "", kernel)  # nvprof's trace numbers each launch.
        named = row.get("Metric Name", row.get("Event Name"))
        key = span if named is None else (row.get("Process ID"), row.get("ID"), row.get("Device"), kernel)
        if key not in launches:
            cells = {name: Cell(text, units.get(name, ""), span) for name, text in row.items()}
            launches[key] = Metrics(kernel, span, cells if named is None else _without_statistics(cells))
        if named:
            if (value := row.get("Metric Value", row.get("Avg"))) is None:
                raise missing("column `Metric Value` or `Avg`", span)
            launches[key].cells[named] = Cell(value, row.get("Metric Unit", ""), span)
    yield from launches.values()


def _without_statistics(cells: dict[str, Cell]) -> dict[str, Cell]:
    """`Avg` is a time only in nvprof's summary, which has a row for each kernel and not for each metric."""
    return {name: cell for name, cell in cells.items() if name != "Avg"}
