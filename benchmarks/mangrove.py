"""Reads the measurements of UniHD-CEG/gpu-mangrove-tutorial, exported from SQLite as CSV, into samples."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

from halfconv.diagnostics import Span
from halfconv.models.tables import missing
from halfconv.models.work import SECTOR_BYTES, WARP, Sample, Work

KEY = ("bench", "app", "dataset", "lseq")
NOT_OPCODES = {"gX", "gY", "gZ", "bX", "bY", "bZ", "shm", "time"}
# The first that matches decides.
CLASSES = {
    "special": r"(sqrt|rsqrt|sin|cos|lg2|ex2)\.",
    "conversions": r"cvt\..*f\d\d",
    "move": r"(mov|cvt|cvta)\.",
    "compare": r"(set|setp|selp|slct)\.",
    "logic": r"(and|or|xor|not|cnot|lop3|shf|shl|shr)\.",
    "control": r"bra|call|ret|exit",
    "barriers": r"bar\.",
    "double": r"(add|sub|mul|fma|mad|div|abs|neg|min|max|rcp)\..*f64",
    "single": r"(add|sub|mul|fma|mad|div|abs|neg|min|max|rcp)\..*f32",
    "integer": r"(add|sub|mul|mad|div|rem|abs|neg|min|max)\.",
}
# The fields that take an access's requests and its bytes.
ACCESSES = {
    "ld.global": ("global_loads", "loaded"),
    "(st|atom).global": ("global_stores", "stored"),
    "(ld|st|atom).shared": ("shared_requests", "shared_bytes"),
    "(ld|st).local": ("local_requests", "local_bytes"),
    "ld.param": ("move", "parameter_bytes"),
}


def read_samples(times: Path) -> list[Sample]:
    """`times` is a `kernel_time_GPU.csv`. Samples are named by application, so that those stay together."""
    counts = defaultdict[tuple[str, ...], dict[str, float]](dict)
    for row in _rows(times.with_name("cuda_flux_metrics.csv"), "metric", "value"):
        counts[tuple(row[name] for name in KEY)][row["metric"]] = float(row["value"])
    power = times.with_name(times.name.replace("_time_", "_power_"))
    watts = _medians(power, "power") if power.exists() else {}
    return [
        Sample(key[1], _work(counts[key]), microseconds * 1e-6, watts.get(key))
        for key, microseconds in _medians(times, "time").items()
        if key in counts
    ]


def _rows(path: Path, *columns: str) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if absent := [name for name in (*KEY, *columns) if name not in (rows.fieldnames or ())]:
            raise missing(f"column `{absent[0]}`", Span(str(path)))
        yield from rows


def _medians(path: Path, column: str) -> dict[tuple[str, ...], float]:
    repeats = defaultdict(list)
    for row in _rows(path, column):
        repeats[tuple(row[name] for name in KEY)].append(float(row[column]))
    return {key: median(values) for key, values in repeats.items()}


def _work(metrics: Mapping[str, float]) -> Work:
    """The data has no addresses, so every access is taken as coalesced, and no sector as used twice."""
    totals = Counter()
    for opcode, threads in metrics.items():
        if opcode in NOT_OPCODES:
            continue
        totals["instructions"] += threads / WARP
        if name := next((name for name, pattern in CLASSES.items() if re.match(pattern, opcode)), None):
            totals[name] += threads / WARP
        for pattern, (requests, moved) in ACCESSES.items():
            if re.match(pattern, opcode):
                sizes = map(
                    int, re.findall(r"\.[a-z](\d+)", opcode)
                )  # A vector's width, and its type's bits.
                totals[requests] += threads / WARP
                totals[moved] += threads * math.prod(sizes) / 8
    loaded, stored = totals.pop("loaded", 0), totals.pop("stored", 0)
    return Work(
        *(round(math.prod(metrics[level + axis] for axis in "XYZ")) for level in "gb"),
        block_shared_bytes=round(metrics.get("shm", 0)),
        global_bytes=loaded + stored,
        loaded_sectors=loaded / SECTOR_BYTES,
        stored_sectors=stored / SECTOR_BYTES,
        **totals,
    )
