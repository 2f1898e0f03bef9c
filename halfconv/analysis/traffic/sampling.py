"""Chooses the warps and iterations that stand for a launch. A small launch is taken whole."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfconv.analysis.relations import WARP, Dim3

Grid = Any  # A scalar, or an array that broadcasts to one row for each warp and one column for each lane.


@dataclass(frozen=True)
class Value:
    """A truth is NO, MAYBE or YES, and a pointer is an address in bytes."""

    data: Grid
    guessed: Grid = False


@dataclass
class Sample:
    weights: Any  # How many executions by a warp each row stands for.
    active: Any
    values: dict[Hashable, Value | None]  # Of variables, coordinates, and the loops' iteration numbers.

    def take(self, rows: Any, weights: Any, wanted: set[Hashable]) -> "Sample":
        def taken(grid: Grid) -> Grid:
            return grid[rows] if np.ndim(grid) and len(grid) > 1 else grid

        values = {
            key: value and Value(taken(value.data), taken(value.guessed))
            for key, value in self.values.items()
            if key in wanted or isinstance(key, tuple)
        }
        return Sample(weights, self.active[rows], values)


def scrambled(numbers: Grid) -> Grid:
    """A fraction that looks random, and is the same on every machine."""
    bits = (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(factor)
    return ((bits >> np.uint64(11)) / float(1 << 53)).reshape(np.shape(numbers))


def warps_of(
    grid: Dim3, block: Dim3, width: int, keeps_blocks: bool, most: int, box: Sequence[range]
) -> Sample:
    """From the blocks in `box`. A packed thread is `width` columns, and shrinks the grid or the block."""
    physical = (-(-block[0] // width), *block[1:]) if keeps_blocks else block
    if not keeps_blocks:
        box = [range(box[0].start // width, -(-box[0].stop // width)), *box[1:]]
    warps = -(-math.prod(physical) // WARP)
    places, weights = _blocks([len(side) for side in box], max(most // warps, 1))
    x, y, z = (np.repeat(place + side.start, warps)[:, None] for place, side in zip(places, box, strict=True))
    rank = np.tile(np.arange(warps * WARP).repeat(width).reshape(warps, -1), (len(weights), 1))
    along = rank % physical[0] * width + np.tile(np.arange(width), WARP)
    if width > 1 and not keeps_blocks:
        x, along = np.divmod(x * block[0] * width + along, block[0])
    threads = along, rank // physical[0] % block[1], rank // (physical[0] * block[1])
    named = {"blockIdx": (x, y, z), "threadIdx": threads, "gridDim": grid, "blockDim": block}
    values: dict[Hashable, Value | None] = {
        (name, axis): Value(_slim(np.asarray(one, np.int64)))
        for name, three in named.items()
        for axis, one in zip("xyz", three, strict=True)
    }
    active = (rank < math.prod(physical)) & (along < block[0]) & (x < grid[0])
    return Sample(np.repeat(weights, warps), active, values)


def busy_box(sample: Sample, busy: Mapping[str, tuple[int, int]], box: Sequence[range]) -> list[range]:
    """The blocks that lie between the nearest idle ones of the sample, with room for those it missed."""
    found = []
    for axis, side in zip("xyz", box, strict=True):
        sampled = sample.values["blockIdx", axis]
        assert sampled
        gap = int(np.diff(np.unique(sampled.data)).max(initial=0))
        low, high = busy[axis]
        margin = max(2 * gap, len(side) // 16) if gap > 1 else 0
        found.append(range(max(low - margin, side.start), min(high + margin + 1, side.stop)))
    return found


def iterations_of(weights: Any, trips: Any, most: int) -> tuple[Any, Any, Any]:
    """Rows, an iteration of each, and the new weights. The first iteration often differs from the rest."""
    if trips.sum() <= most:
        return _all_of(weights, trips)
    rows, _, shares = _some_of(weights, np.minimum(trips, 1), most // 4)
    later, iterations, later_shares = _some_of(weights, np.maximum(trips - 1, 0), most - len(rows))
    return np.r_[rows, later], np.r_[np.zeros_like(rows), iterations + 1], np.r_[shares, later_shares]


def _all_of(weights: Any, trips: Any) -> tuple[Any, Any, Any]:
    rows = np.repeat(np.arange(len(trips)), trips)
    return rows, np.arange(len(rows)) - (np.cumsum(trips) - trips)[rows], weights[rows]


def _some_of(weights: Any, trips: Any, count: int) -> tuple[Any, Any, Any]:
    """One from each of `count` equal parts of the work."""
    if trips.sum() <= count:
        return _all_of(weights, trips)
    ends = np.cumsum(weights * trips)
    points = (np.arange(count) + scrambled(np.arange(count))) * (ends[-1] / count)
    rows = np.minimum(np.searchsorted(ends, points, "right"), np.flatnonzero(trips)[-1])
    left = ((ends[rows] - points) / weights[rows]).astype(np.int64)
    return rows, np.maximum(trips[rows] - 1 - left, 0), np.full(count, ends[-1] / count)


def _blocks(grid: Sequence[int], most: int) -> tuple[list[Any], Any]:
    """One block from each cell of a partition of the grid, and the cells' sizes."""
    edges: dict[int, Any] = {}
    for done, axis in enumerate(sorted(range(3), key=lambda axis: grid[axis])):
        edges[axis] = _edges(grid[axis], max(int(most ** (1 / (3 - done))), 2))
        most = max(most // (len(edges[axis]) - 1), 1)
    cells = [one.ravel() for one in np.indices([len(edges[axis]) - 1 for axis in (2, 1, 0)])][::-1]
    sizes = [np.diff(edges[axis])[cells[axis]] for axis in range(3)]
    places = []
    for axis in range(3):
        # Eight cells of one odd size, sampled at one offset, meet every alignment of a row once.
        runs = [cells[other] // (8 if other == axis else 1) << 16 * other for other in range(3)]
        offsets = scrambled(sum(runs) * 3 + axis) * sizes[axis]
        places.append(edges[axis][cells[axis]] + offsets.astype(np.int64))
    return places, np.prod(np.array(sizes, float), axis=0)


def _edges(length: int, parts: int) -> Any:
    """Guards single out the first and the last block, or leave work to only a few at one end."""
    if length < 2 * parts:
        return np.arange(length + 1)
    early = [4**power for power in range(16) if 4**power * parts < length]
    return np.unique(
        np.r_[
            np.arange(0, length, length // parts | 1),
            early,
            length - np.array(early, int),
            length - 1,
            length,
        ].astype(np.int64)
    )


def _slim(grid: Grid) -> Grid:
    """With one column, if the lanes agree."""
    return grid[:, :1] if grid.ndim and (grid == grid[:, :1]).all() else grid


def unrolled_turns(turn: Any, trips: Any, factor: int, is_rest_first: bool) -> tuple[Any, Any]:
    """The iteration that each lane does in one turn of an unrolled loop, and whether it does any.

    The iterations that fill no whole round have a loop of their own, so lanes may be out of step.
    """
    rest = trips % factor
    early, late = (rest, trips - rest) if is_rest_first else (trips - rest, rest)
    later = turn - early.max(axis=1, keepdims=True)
    return np.where(later < 0, turn, early + later), np.where(later < 0, turn < early, later < late)
