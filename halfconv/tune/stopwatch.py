"""Times from several runs of a program on a machine that may be busy with other work."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

Times = Sequence[tuple[str, float]]  # Of each command of a run, by its kernel's name if it has one.


def total(times: Times) -> float:
    return sum(seconds for _, seconds in times)


def quietest(runs: Sequence[Times]) -> dict[str, float]:
    """By name. Noise only adds, so a command counts with its least time, if the runs have the same ones."""
    if len({tuple(name for name, _ in one) for one in runs}) > 1:
        runs = [min(runs, key=total)]
    sums = defaultdict[str, float](float)
    for command in zip(*runs, strict=True):
        sums[command[0][0]] += min(seconds for _, seconds in command)
    return dict(sums)


def share_of(originals: Sequence[Times], candidates: Sequence[Times]) -> float:
    """The candidate's time over the original's, from runs made in turns: the worse of two estimates."""
    least = sum(quietest(candidates).values()) / sum(quietest(originals).values())
    pairs = zip(originals, candidates, strict=True)
    return max(least, statistics.median(total(after) / total(before) for before, after in pairs))
