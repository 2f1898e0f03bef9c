"""Chooses a launch that suits a kernel, and makes its data."""

import math
from dataclasses import dataclass

import numpy as np

from fuzzing.expressions import MARGIN

MOST_THREADS, MOST_COLUMNS, MOST_ROWS = 192, 48, 12
ROW = 24
# By dimensions. The packed entry can take the first of each pair at every width.
BLOCKS = {
    1: ([(8,), (32,), (24,), (40,), (64,), (72,), (96,), (120,), (160,)], [(12,), (7,), (20,), (33,), (50,)]),
    2: ([(8, 4), (8, 3), (16, 6), (24, 4), (24, 5), (32, 3), (48, 2), (8, 12)], [(12, 8), (6, 5), (4, 8)]),
    3: ([(8, 2, 2), (8, 3, 3), (16, 2, 3), (24, 2, 2), (32, 1, 3)], [(4, 4, 2), (5, 3, 2), (12, 4, 2)]),
}


@dataclass(frozen=True)
class Layout:
    """How a kernel finds `i`, and so which launches it can take."""

    indexing: str  # "ranked", "strided", "rows" of ROW elements, or "columns" of `c`.
    dimensions: int = 1
    is_ragged: bool = True  # Whether there may be threads beyond `n`.
    has_whole_warps: bool = False
    takes_offset: bool = False  # Whether `i` stays in range and unique under a global offset.


@dataclass(frozen=True)
class Setting:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    n: int
    m: int
    d: int
    c: int
    misaligned: str | None  # The buffer that starts `offset` elements after an aligned address.
    offset: int
    is_aliased: bool  # Whether `y` and `z` are one buffer.
    is_contrary: bool  # Whether the device takes the threads backwards, which would show a race.
    data_seed: int
    global_offset: int = 0  # Along x, in OpenCL.

    @property
    def shared_bytes(self):
        return 2 * 4 * math.prod(self.block)

    def scalars(self, is_exact):
        return {"a": np.float32(2 if is_exact else 1.7)} | {
            name: np.int32(getattr(self, name)) for name in "mdcn"
        }

    def memory(self, members, is_exact, may_share):
        """The arrays; and for each parameter its array, and its start in it."""
        arrays, places = {}, {}
        for name, count in members.items():
            if name == "z" and self.is_aliased and may_share("y", "z"):
                places["z"] = places["y"]
                continue
            data, skipped = (
                self._values(name, is_exact, count),
                self.offset * count * (name == self.misaligned),
            )
            arrays[name], places[name] = np.concatenate([np.ones(skipped, data.dtype), data]), (name, skipped)
        return arrays, places

    def _values(self, name, is_exact, members):
        """No larger than the kernel needs, so that the device sees a stray access. Every format holds it."""
        random = np.random.default_rng([self.data_seed, *name.encode()])
        if name in ("keys", "counts"):
            return random.integers(0, 5, self.n if name == "keys" else 13).astype(np.int32)
        rows = max(16 * self.n, math.prod(self.grid) * _blocks(math.prod(self.block), 32) * self.c)
        size = {"x": self.n + 2 * MARGIN, "table": rows, "w": rows}.get(name, self.n * members)
        values = random.integers(-9, 10, size) if is_exact else random.integers(-192, 193, size) / 64
        return values.astype(np.float32)


def _blocks(count, size):
    return -(-count // size)


def setting_for(chooser, layout, is_awkward):
    """An awkward launch often falls back to the scalar entry, and shows whether it must."""
    usual, odd = BLOCKS[layout.dimensions]
    blocks = [
        one for one in usual + odd * is_awkward if not layout.has_whole_warps or math.prod(one) % 32 == 0
    ]
    block = (*chooser.choose(*blocks), 1, 1)[:3]
    n, c = chooser.choose(5, 77, 96, 130, 203, 64, 1), chooser.choose(8, 24, 32, 40, 64, 96, 1, 33, 70)
    spare = chooser.below(2)
    if layout.indexing == "strided":
        grid = chooser.choose(1, 2, 3), 1
    elif layout.indexing == "rows":
        grid = _blocks(ROW, block[0]) + spare, _blocks(n, ROW)
    elif layout.indexing == "columns":
        grid = _blocks(c, block[0]) + spare, _blocks(_blocks(n, c), block[1] * block[2])
    else:
        grid = (
            (chooser.choose(1, 2, 3, 9), 1)
            if layout.dimensions == 1
            else chooser.choose((1, 1), (3, 1), (2, 2))
        )
        threads = math.prod(grid) * math.prod(block)
        n = max(threads - chooser.choose(0, 1, 3, 8, 13, 37, 100), 1) if layout.is_ragged else threads
    misaligned = chooser.choose(None, None, "x", "y", "z", "keys", "q") if is_awkward else None
    return Setting(
        (*grid, 1),
        block,
        n,
        m=chooser.below(5),
        d=chooser.choose(1, 2, 3, 4, 7, 8, 12, 16),
        c=c,
        misaligned=misaligned,
        offset=chooser.choose(1, 2, 3, 4) if misaligned else 0,
        is_aliased=chooser.one_in(3),
        is_contrary=chooser.one_in(2),
        data_seed=chooser.below(100),
        global_offset=chooser.choose(0, 0, 3, 8) if is_awkward and layout.takes_offset else 0,
    )
