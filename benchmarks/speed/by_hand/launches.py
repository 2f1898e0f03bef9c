"""How the kernels are launched. `NAME.cu` here holds the three that rival `originals/NAME.cu`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """It takes the original's parameters, in order."""

    name: str  # With any template arguments.
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


class Rivals(NamedTuple):
    tuned: Entry  # Float, optimised as the baseline is.
    naive: Entry  # The original with its types changed to half.
    baseline: Entry
    stay_float: tuple[str, ...] = ()  # The buffers that the last two take as float.


# From the original's grid, its block and its arguments by name.
RIVALS: dict[str, Callable[[Any, Any, Mapping[str, Any]], Rivals]] = {}
