"""Joins the readings of a tree's files, so that each kernel counts once."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from halfconv.diagnostics import Diagnostic
from halfconv.report import diagnostic_of
from halfconv.sweep.reading import Reading, Row


@dataclass(frozen=True)
class Tally:
    rows: list[Row]
    unusable: dict[str, Diagnostic]  # By file.
    diagnostics: list[Diagnostic]
    roots: list[str]  # The files that could be used, and that no other such file includes.

    @property
    def totals(self) -> dict[str, int]:
        """A template that has several rows counts once, by the best."""
        kernels = [max(rows, key=_merit) for _, rows in groupby(self.rows, key=lambda row: row.key)]
        converted = [row.report for row in kernels if not row.refusal]
        return {
            "kernels": len(kernels),
            "float_kernels": sum(row.is_float for row in kernels),
            "converted": len(converted),
            "packed": sum(report["width"] > 1 for report in converted),
            "validated": sum(report["validation"]["status"] == "passed" for report in converted),
        }

    @property
    def is_complete(self) -> bool:
        fresh = [row for row in self.rows if not (row.refusal and row.refusal.name == "already-converted")]
        are_valid = all(not row.refusal and row.report["validation"]["status"] == "passed" for row in fresh)
        return bool(self.rows) and not self.unusable and are_valid

    def kept(self) -> dict[str, list[Row]]:
        """By reason, the commonest first. Kernels that take no floats come last."""
        groups = defaultdict(list)
        for row in self.rows:
            if row.refusal:
                groups[_heading(row.refusal) if row.is_float else "it takes no float buffer"].append(row)
        return dict(sorted(groups.items(), key=lambda one: (not one[1][0].is_float, -len(one[1]), one[0])))

    def report(self) -> dict[str, Any]:
        return {
            "totals": self.totals,
            "kernels": [row.report for row in self.rows],
            "kept": [
                {"reason": heading, "kernels": [_kept(row) for row in rows]}
                for heading, rows in self.kept().items()
            ],
            "unusable": [{"path": path, **diagnostic_of(error)} for path, error in self.unusable.items()],
            "diagnostics": [diagnostic_of(diagnostic) for diagnostic in self.diagnostics],
        }


def tally(readings: Mapping[str, Reading]) -> Tally:
    included = {header for reading in readings.values() for header in reading.headers}
    fragments = {path for path in readings if os.path.realpath(path) in included}
    best: dict[tuple[str, int, str], tuple[list[Row], str]] = {}
    # Between equal readings, that of a whole file is the one that a build has.
    for path in sorted(readings, key=lambda path: (path in fragments, path)):
        families = defaultdict(list)
        for row in readings[path].rows:
            if not (path in fragments and row.refusal and row.refusal.name == "does-not-compile"):
                families[row.key].append(row)
        for key, family in families.items():
            if key not in best or max(map(_merit, family)) > max(map(_merit, best[key][0])):
                best[key] = family, path
    spelled = {os.path.realpath(path): path for path in readings}
    rows = []
    for row in (row for key in sorted(best) for row in best[key][0]):
        file = spelled.get(os.path.realpath(row.report["file"]), row.report["file"])
        rows.append(replace(row, report={**row.report, "file": file}))
    whole = sorted(readings.keys() - fragments)
    heard = sorted({*whole, *(path for _, path in best.values())})
    return Tally(
        rows,
        {path: error for path in whole if (error := readings[path].error)},
        list(dict.fromkeys(one for path in heard for one in readings[path].diagnostics)),
        [path for path in whole if not readings[path].error],
    )


def _merit(row: Row) -> tuple[bool, ...]:
    is_read = not (row.refusal and row.refusal.name == "does-not-compile")
    is_validated = row.report["validation"]["status"] == "passed"
    return not row.refusal, is_validated, row.report["width"] > 1, is_read, row.is_float


def _heading(refusal: Diagnostic) -> str:
    """What the reasons of one kind share, without their details and advice."""
    known = {
        "failed-validation": "it fails validation",
        "does-not-compile": "it does not compile",
        "nothing-to-narrow": "its buffers must stay float",
        "internal-error": "halfconv has a bug",
        "name-taken": "a name that the output needs is taken",
    }
    return known.get(refusal.name) or re.split(r"[;:] ", refusal.message)[0]


def _kept(row: Row) -> dict[str, Any]:
    return {key: row.report[key] for key in ("name", "label", "file", "line")} | {
        "is_float": row.is_float,
        "cause": row.refusal and diagnostic_of(row.refusal),
    }
