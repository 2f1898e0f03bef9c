"""Scores the analytical model across core and memory clocks, on files of HKBU-HPML/NV-DVFS-Benchmark.

Each kernel is predicted from its counters at the baseline clocks, with hardware parameters fitted to the
file's other kernels. The last line ends with the worst file's error from one measured time, in percent.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from halfconv.diagnostics import Error, Span
from halfconv.models.analytical import estimate
from halfconv.models.counters import read_counters
from halfconv.models.fitting import fit_hardware, middle_clocks
from halfconv.models.hardware import Hardware
from halfconv.models.work import SECTOR_BYTES, Sample

SUFFIX = "-Performance.csv"
# Wang and Chu score 20 of their 30 kernels. This decides only what is reported under that heading.
NOT_IN_THE_PAPER = """
backpropBackward binomialOptions cfd dxtc eigenvalues gaussian pathfinder scanScanExclusiveShared srad
stereoDisparity
"""
# About the most that one multiprocessor keeps up in a cycle.
MOST_INSTRUCTIONS, MOST_PASSES = 3.0, 0.9


class Kernel(NamedTuple):
    baseline: Sample
    runs: list[Sample]  # At every pair of clocks, all with the baseline's counters.


class Score(NamedTuple):
    unanchored: float
    anchored: float


def files_in(paths: Sequence[Path], suffix: str = SUFFIX) -> list[Path]:
    return [
        file for path in paths for file in (sorted(path.rglob(f"*{suffix}")) if path.is_dir() else [path])
    ]


def read_kernels(path: Path, top: bool = False) -> dict[str, Kernel]:
    runs: dict[str, list[Sample]] = {}
    for counted in read_counters(path):
        if counted.sample and counted.clocks:
            runs.setdefault(counted.kernel, []).append(counted.sample)
    kernels = {}
    for name, samples in runs.items():
        clocks = [sample.clocks for sample in samples]
        baseline = samples[clocks.index(max(clocks) if top else middle_clocks(clocks))]
        if len(set(clocks)) > 1:
            kernels[name] = Kernel(baseline, [replace(sample, work=baseline.work) for sample in samples])
    if len(kernels) < 2:
        message = "fewer than two kernels are timed at several clocks; give a file with more"
        raise Error("bad-samples", Span(str(path)), message)
    return kernels


def guess_hardware(baselines: Sequence[Sample]) -> Hardware:
    """The files do not name their card, so its size is taken from the highest rates that it reaches."""
    multiprocessors = max(
        max(one.work.instructions / MOST_INSTRUCTIONS, one.work.shared_passes / MOST_PASSES)
        / (one.seconds * one.clocks.core_mhz * 1e6)
        for one in baselines
    )
    sectors = max((one.work.dram_reads + one.work.dram_writes) / one.seconds for one in baselines)
    clocks = middle_clocks([one.clocks for one in baselines])
    # The size of L2 plays no part, since its misses were counted.
    return Hardware(max(round(multiprocessors), 1), *clocks, sectors * SECTOR_BYTES, l2_bytes=1 << 21)


def score(name: str, kernels: dict[str, Kernel]) -> Score:
    others = [kernel for other, kernel in kernels.items() if other != name]
    start = guess_hardware([kernel.baseline for kernel in others])
    hardware = fit_hardware([run for kernel in others for run in kernel.runs], start)
    baseline, runs = kernels[name]

    def error(run: Sample, anchor: Sample | None) -> float:
        return 100 * abs(estimate(baseline.work, hardware, run.clocks, anchor).seconds / run.seconds - 1)

    return Score(
        fmean(error(run, None) for run in runs),
        fmean(error(run, baseline) for run in runs if run.clocks != baseline.clocks),
    )


def report(path: Path, top: bool, each: bool) -> float:
    kernels = read_kernels(path, top)
    scores = {name: score(name, kernels) for name in kernels}
    papers = [one.unanchored for name, one in scores.items() if name not in NOT_IN_THE_PAPER.split()]
    unanchored, anchored = map(fmean, zip(*scores.values(), strict=True))
    core, memory = middle_clocks([kernel.baseline.clocks for kernel in kernels.values()])
    worst = max(scores, key=lambda name: scores[name].anchored)
    print(f"{path.name}: {len(kernels)} kernels, baseline {core:g}/{memory:g} MHz")
    for name, one in scores.items() if each else ():
        print(f"    {name:28}{one.unanchored:7.2f}{one.anchored:7.2f}")
    if papers:
        print(f"  with no measured time, the paper's {len(papers)} kernels: {fmean(papers):.2f}")
    print(f"  with no measured time, all kernels: {unanchored:.2f}")
    print(f"  from one measured time, all kernels: {anchored:.2f} ({worst}: {scores[worst].anchored:.1f})")
    return anchored


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help=f"a *{SUFFIX}, or a folder of them"
    )
    parser.add_argument(
        "--top", action="store_true", help="take the highest clocks as baseline, not the middle"
    )
    parser.add_argument("--each", action="store_true", help="print each kernel's two errors")
    options = parser.parse_args(arguments)
    if not (files := files_in(options.paths)):
        parser.error(f"found no *{SUFFIX}")
    print("Mean error of predicted against measured time, in percent, each kernel left out of the fit")
    try:
        worst = max(report(path, options.top, options.each) for path in files)
    except Error as error:
        print(error, file=sys.stderr)
        return 2
    print(f"worst file, from one measured time, in percent: {worst:.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
