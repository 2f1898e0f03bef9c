"""A buffer's name says which of the program's buffers it stands for, by their order of creation.

`x#2` is the second. `x#1,4-10/3` is the first, and every third from the fourth to the tenth.
"""

import re
from collections.abc import Iterable, Iterator

_RUN = r"(\d{1,15})(?:-(\d{1,15})(?:/([1-9]\d{0,14}))?)?"


def numbered(name: str, numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and (len(runs[-1]) == 1 or number - runs[-1][-1] == runs[-1][1] - runs[-1][0]):
            runs[-1].append(number)
        else:
            runs.append([number])
    return f"{name}#{','.join(map(_said, runs))}"


def _said(run: list[int]) -> str:
    if len(run) < 3:
        return ",".join(map(str, run))
    return f"{run[0]}-{run[-1]}" + f"/{run[1] - run[0]}" * (run[1] - run[0] > 1)


def runs_in(name: str) -> Iterator[tuple[int, int, int]]:
    """The first, the last and the step of each."""
    for part in name.partition("#")[2].split(","):
        if found := re.fullmatch(_RUN, part, re.ASCII):
            yield int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
