"""Sets the versions of each benchmark side by side with no GPU, and exits with 1 if a target is missed."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import chart
from sass import assembled
from versions import BASELINE, DEFAULT, FAST, FLOAT, TOLERANCE, builders, distance
from workloads import BENCHMARKS

from halfconv.devices.select import open_device

NEAR = 1.1  # Of the baseline.
_ROW = "  {:22}{:>14}{:>11}{:>11}{:>7}{:>11}{:>8}{:>9}"


class Figures(NamedTuple):
    instructions: int
    sectors: int
    conflicts: int
    sass: int
    registers: int
    spilled_bytes: int
    error: float


def counted(name: str, side: int, arch: str) -> dict[str, Figures]:
    found, results = {}, {}
    for version, build in builders(name, side, arch, "cpu").items():
        built = build()
        outcome = open_device("cpu").run(replace(built.launch, count=True))
        counts, results[version] = outcome.counts, built.results(outcome, BENCHMARKS[name].outputs)
        sass, *resources = assembled(built.launch.code, built.launch.entry, arch)
        executed = counts.instructions, counts.global_sectors, counts.bank_conflicts
        found[version] = Figures(*executed, len(sass), *resources, distance(results[FLOAT], results[version]))
    return found


def misses(figures: dict[str, Figures]) -> Iterator[str]:
    for version, own in figures.items():
        if not own.error <= TOLERANCE:
            yield f"{version} is off by {own.error:.1e}"
        if own.spilled_bytes and version in (DEFAULT, FAST):
            yield f"{version} spills {own.spilled_bytes} bytes"
    for version, rival, most in ((FAST, BASELINE, NEAR), (FAST, FLOAT, 1), (DEFAULT, FLOAT, 1)):
        for what in ("instructions", "sectors"):
            if (ratio := getattr(figures[version], what) / getattr(figures[rival], what)) > most:
                yield f"{version} takes {ratio:.2f}x the {what} of {rival}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE.svg", help="measured, if a GPU's results are kept"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}")
    print(f"Counted: executed PTX on the CPU device, and the SASS of every path for {options.arch}.")
    missed, round_sizes = [], {}
    for name in options.names or BENCHMARKS:
        for side in BENCHMARKS[name].sides:
            figures = counted(name, side, options.arch)
            round_sizes.setdefault(name, figures)
            heads = "instructions", "sectors", "conflicts", "SASS", "registers", "spills", "error"
            print(_ROW.format(f"{name}, {side}", *heads)[2:].replace("  ", "    ", 1))
            for version, (*numbers, error) in figures.items():
                print(_ROW.format(version, *map("{:,}".format, numbers), f"{error:.1e}"), flush=True)
            missed += (f"MISSED {name}, {side}: {miss}" for miss in misses(figures))
    print("\n".join(missed) or "Every target is met.")
    if options.chart:
        chart.draw(chart.measured() or chart.counted(round_sizes, options.arch), options.chart)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
