"""Scores the learned model by Braun et al.'s protocol, and on kernels that it never saw.

It reads files of HKBU-HPML/NV-DVFS-Benchmark, each at one pair of clocks as `calibrate` would meet the card,
and of UniHD-CEG/gpu-mangrove-tutorial. The last line ends with the worst NV-DVFS error in time, in percent.
"""

import argparse
import csv
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import mangrove
import numpy as np
from dvfs import SUFFIX, guess_hardware, read_kernels
from sklearn.model_selection import RepeatedStratifiedKFold

from halfconv.diagnostics import Error, Span
from halfconv.models.calibration import fit
from halfconv.models.forest import mean_answer
from halfconv.models.growing import grow
from halfconv.models.hardware import typical_power
from halfconv.models.learned import paper_features
from halfconv.models.profile import Profile
from halfconv.models.profiles import load_profile
from halfconv.models.tables import missing, read_metrics
from halfconv.models.work import Sample

MANGROVE = "kernel_time_"
FOLDS, ALWAYS_SEEN = 3, 5
STRATA = (1e-3, 0.1)  # Seconds.
# These files give no power limit, and a card's busiest kernel stays somewhat under it.
HEADROOM = 1.2


def read_card(path: Path, top: bool) -> tuple[list[Sample], Profile]:
    """The samples, and the profile to start from."""
    if path.name.startswith(MANGROVE):
        samples, hardware = mangrove.read_samples(path), load_profile("t4", own=False).hardware
    else:
        watts = read_watts(path.with_name(path.name.replace("Performance", "Power")))
        baselines = [kernel.baseline for kernel in read_kernels(path, top).values()]
        samples = [replace(one, watts=watts.get((one.kernel, *one.clocks))) for one in baselines]
        hardware = guess_hardware(samples)
    most = max((sample.watts or 0 for sample in samples), default=0)
    return samples, Profile(
        path.stem, "datasheet", hardware, typical_power(most * HEADROOM) if most else None
    )


def read_watts(path: Path) -> dict[tuple[str, float, float], float]:
    if "Power" not in path.name or not path.exists():
        return {}
    rows = read_metrics(path)
    if absent := [name for name in ("coreF", "memF", "power/W") if name not in rows[0].cells]:
        raise missing(f"column `{absent[0]}`", Span(str(path)))
    return {(row.kernel, row.number("coreF"), row.number("memF")): row.number("power/W") for row in rows}


def by_the_paper(samples: Sequence[Sample], power: bool, repeats: int, trees: int) -> float:
    """The median error over folds that are drawn from launches, so a kernel may be on both sides."""
    rows = np.array([[*paper_features(sample.work).values()] for sample in samples])
    measured = np.array([sample.watts if power else sample.seconds * 1e6 for sample in samples])
    targets, undo = (measured, float) if power else (np.log(measured), math.exp)
    order = np.argsort(measured)
    drawn, largest = order[:-ALWAYS_SEEN], order[-ALWAYS_SEEN:]
    if len(drawn) < FOLDS:
        return math.nan
    strata = np.digitize([samples[index].seconds for index in drawn], STRATA)
    sizes = np.bincount(strata)
    strata[sizes[strata] < FOLDS] = sizes.argmax()  # Too few to put one in each fold.
    errors = []
    folds = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=repeats, random_state=0)
    for train, test in folds.split(drawn, strata):
        seen = [*drawn[train], *largest]
        forest = grow(rows[seen], targets[seen], trees)
        errors.append(fmean(abs(undo(mean_answer(forest, rows[i])) / measured[i] - 1) for i in drawn[test]))
    return median(errors)


def by_the_mean(samples: Sequence[Sample]) -> float:
    """The error of predicting each kernel's power as the mean of the others'."""
    errors = []
    for kernel in {sample.kernel for sample in samples}:
        mean = fmean(sample.watts for sample in samples if sample.kernel != kernel)
        errors.append(fmean(abs(mean / sample.watts - 1) for sample in samples if sample.kernel == kernel))
    return fmean(errors)


def row(name: str, paper: float, errors: dict[str, float], mean: float | None = None) -> str:
    figures = [paper, errors["trees"], errors["residual"], errors["analytical"]]
    cells = [f"{100 * figure:12.1f}" for figure in figures]
    cells.append(" " * 12 if mean is None else f"{100 * mean:12.1f}")
    return f"  {name:6}{''.join(cells)}  {min(errors, key=errors.__getitem__)}"


def report(path: Path, options: argparse.Namespace) -> float:
    samples, start = read_card(path, options.top)
    found = fit(samples, start)
    print(
        f"{path.name}: {len(samples)} launches, {len({sample.kernel for sample in samples})} left out in turn"
    )
    print(row("time", by_the_paper(samples, False, options.repeats, options.trees), found.time_errors))
    if found.power_errors:
        drawing = [sample for sample in samples if sample.watts]
        paper = by_the_paper(drawing, True, options.repeats, options.trees)
        print(row("power", paper, found.power_errors, by_the_mean(drawing)))
    return min(found.time_errors.values())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    patterns = f"*{SUFFIX}", f"{MANGROVE}*.csv"
    what = f"a {' or a '.join(patterns)}, or a folder of them"
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=what)
    parser.add_argument("--top", action="store_true", help="use the highest clocks, not the middle ones")
    parser.add_argument("--repeats", type=int, default=5, help="of the paper's three folds; it has 30")
    parser.add_argument("--trees", type=int, default=128, help="in the paper's forest; it tries up to 1024")
    options = parser.parse_args(arguments)
    files = []
    for path in options.paths:
        files += [file for each in patterns for file in sorted(path.rglob(each))] if path.is_dir() else [path]
    if not files:
        parser.error(f"found no {' or '.join(patterns)}")
    print("Mean error of predicted against measured, in percent")
    print(f"{'':8}{'paper':>12}{'on unseen kernels:':>25}")
    print(
        " " * 8 + "".join(f"{name:>12}" for name in ("protocol", "trees", "residual", "analytical", "mean"))
    )
    try:
        errors = {file: report(file, options) for file in files}
    except (Error, OSError, csv.Error) as error:
        print(error, file=sys.stderr)
        return 2
    counted = [error for file, error in errors.items() if not file.name.startswith(MANGROVE)]
    if counted:
        print(f"worst NV-DVFS file, time of unseen kernels, in percent: {100 * max(counted):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
