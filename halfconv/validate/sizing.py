"""Finds a launch for a kernel that nobody has launched.

For each guess at its arguments, isl gives the grid that covers its stores and the size of each buffer,
and says whether every store happens and keeps clear of other threads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from halfconv.analysis.accesses import FROM_FLOAT, Access, find_accesses
from halfconv.analysis.relations import Dim3, Relations, Setting, TooHard
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.types import Array, count_of
from halfconv.validate.guesses import Guess, guesses
from halfconv.validate.usage import Usage

MOST_ELEMENTS = 20_000_000  # In all buffers together.
MOST_ITERATIONS = 1 << 22  # Of the busiest access, in all threads together.
MOST_THREADS = 1 << 16
MOST_GUESSES = 16
GENEROUS_SIZE = 1 << 20

Footprints = Mapping[Access, tuple[float, float]]


class Underivable(Exception):
    """Its text gives the cause, and the hint that would settle it."""


@dataclass(frozen=True)
class Sizes:
    setting: Setting
    grid: Dim3
    extent: int
    elements: dict[str, tuple[int, int]]  # For each buffer: how many lie before its pointer, and from it on.
    flaws: tuple[bool, ...]  # The ways in which the author would not launch it so, worst first.

    @property
    def total(self) -> int:
        return sum(map(sum, self.elements.values()))


class Sizer:
    def __init__(self, function: Function, hints: Hints) -> None:
        self.function, self.hints = function, hints
        self.usage = Usage(function, find_accesses(function, local_arrays=True))
        self.stores = [one for one in self.usage.accesses if one.writes and one.buffer.space != "local"]

    def find(self, ragged: bool) -> Sizes:
        found, failures = [], []
        for guess in islice(guesses(self.usage, self.hints, ragged), MOST_GUESSES):
            try:
                found.append(self._measure(guess))
            except Underivable as failure:
                failures.append(failure)
            except TooHard:
                failures.append(Underivable(f"its indices are too involved to size; {self.advice()}"))
                break
            if found and not any(found[-1].flaws):
                break
        if not found:
            raise failures[0]
        return min(found, key=lambda sizes: sizes.flaws)

    def advice(self, buffers: Sequence[Symbol] = ()) -> str:
        clauses = [f"size({buffer.name}, ELEMENTS)" for buffer in buffers or self.function.buffers[:1]]
        if not buffers:
            names = [symbol.name for symbol in self.usage.integers if symbol.space == "parameter"]
            clauses += [f"value({name}, NUMBER)" for name in names if name not in self.hints.values][:4]
            clauses.append("grid(X) block(X)")
        return f"add `#pragma halfconv {' '.join(clauses)}` above it"

    def _measure(self, guess: Guess) -> Sizes:
        grid = guess.setting.grid or self._covering_grid(guess)
        while True:
            relations = Relations(self.usage.accesses, replace(guess.setting, grid=grid))
            spans = {one: span for one in self.usage.accesses if (span := relations.footprint(one))}
            if not any(store in spans for store in self.stores):
                raise Underivable(f"it stores nothing at the sizes tried; {self.advice()}")
            elements = {buffer.name: self._elements(buffer, spans, guess) for buffer in self.function.buffers}
            total = sum(map(sum, elements.values()))
            work = max(math.prod(count or 1 for count in relations.extents(one)) for one in spans)
            if guess.setting.grid or max(grid) == 1 or (work <= MOST_ITERATIONS and total <= MOST_ELEMENTS):
                break
            grid = max(grid[0] // 4, 1), max(grid[1] // 4, 1), max(grid[2] // 4, 1)
        if total > MOST_ELEMENTS:
            raise Underivable(f"it needs {total:,} elements; reduce its sizes with -D, or {self.advice()}")
        flaws = (
            any(_overruns_array(one, span) for one, span in spans.items()),
            any(self._races(store, spans, relations) for store in self.stores if store in spans),
            any(before for before, _ in elements.values()),
            any(store not in spans for store in self.stores),
        )
        return Sizes(relations.setting, grid, guess.extent, elements, flaws)

    def _covering_grid(self, guess: Guess) -> Dim3:
        """Every thread that stores, and one block more."""
        usage, block = self.usage, guess.setting.block
        most = round(MOST_THREADS ** (1 / max(len(usage.axes), 1)))
        plain = [math.ceil(guess.extent / size) for size in block]
        x, y, z = (
            max(most // size, blocks + 1) if usage.reads("blockIdx", axis) else 1
            for axis, size, blocks in zip("xyz", block, plain, strict=True)
        )
        relations = Relations(usage.accesses, replace(guess.setting, grid=(x, y, z)))
        reaches = [relations.extents(store) for store in self.stores if relations.footprint(store)]

        def along(position: int, axis: str, ample: int) -> int:
            if not usage.reads("blockIdx", axis):
                return 1
            needed = max((reach[position] or 1 for reach in reaches), default=1)
            blocks = needed + 1 if needed < ample else plain[position]  # Or nothing bounds it.
            strides_the_grid = usage.reads("gridDim", axis) and usage.loops
            return max(blocks // 3, 1) if strides_the_grid else blocks

        return along(0, "x", x), along(1, "y", y), along(2, "z", z)

    def _elements(self, buffer: Symbol, spans: Footprints, guess: Guess) -> tuple[int, int]:
        if buffer.name in self.hints.sizes:
            return 0, max(int(self.hints.evaluate(self.hints.sizes[buffer.name], guess.setting.values)), 1)
        own = {access: span for access, span in spans.items() if access.buffer is buffer}
        unbounded = [access for access, (_, high) in own.items() if high == math.inf]
        if any(atom.detail == FROM_FLOAT for access in unbounded for atom in access.index.all_atoms):
            cause = f"float data decides which elements of {buffer.name} it reaches"
            raise Underivable(f"{cause}; {self.advice([buffer])}")
        # The original runs first, and faults if a generous size is still too small.
        ends = [0, *(int(end) for span in own.values() for end in span if math.isfinite(end))]
        before = math.ceil(-min(ends) / 16) * 16  # Whole accesses, so that the pointer stays aligned.
        return before, max(max(ends) + 1, GENEROUS_SIZE if unbounded else 0)

    def _races(self, store: Access, spans: Footprints, relations: Relations) -> bool:
        if not isinstance(store.node, ir.Store) or not store.exact:
            return False
        sets_flag = isinstance(store.node.value, ir.Literal)  # Any number of threads may do that.
        others = (one for one in spans if one.buffer is store.buffer and one.exact)
        return any(
            relations.is_shared(store, other) for other in others if other is not store or not sets_flag
        )


def _overruns_array(access: Access, span: tuple[float, float]) -> bool:
    is_array = isinstance(access.buffer.type, Array)
    return is_array and any(
        math.isfinite(end) and not 0 <= end < count_of(access.buffer.type) for end in span
    )
