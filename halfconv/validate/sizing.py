"""Finds a launch for a kernel that nobody has launched.

For each guess at its arguments, isl gives the grid that covers its stores and the size of each buffer,
and says whether every store happens and keeps clear of other threads.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from halfconv.analysis.accesses import FROM_FLOAT, Access, element_bytes
from halfconv.analysis.blocks import blocks
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.launches import Launched
from halfconv.analysis.relations import Dim3, Relations, Setting, TooHard, is_fixed_at_launch
from halfconv.analysis.usage import Usage, vector_length
from halfconv.diagnostics import Error
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import declared, find
from halfconv.ir.types import Array, count_of, element_of, vector_of
from halfconv.validate.guesses import Guess, guesses

MOST_ELEMENTS = 20_000_000  # In all buffers together.
MOST_ITERATIONS = 1 << 22  # Of the busiest access, in all threads together.
MOST_THREADS = 1 << 16
MOST_COOPERATING_THREADS, MOST_COOPERATING_ELEMENTS = 1 << 14, 4_000_000
MOST_SHARED_BYTES = 48 << 10  # A GPU gives no more unless it is asked.
MOST_LOCAL_BYTES = 32 << 10  # What every OpenCL device has.
MOST_DIVISIONS = 2  # With more in an index, isl takes seconds to look for a race.
MOST_GUESSES = 20
GENEROUS_SIZE = 1 << 20

Footprints = Mapping[Access, tuple[float, float]]


class Underivable(Exception):
    """Its text gives the cause, and the hint that would settle it."""


@dataclass(frozen=True)
class Sizes:
    setting: Setting
    grid: Dim3
    extent: int
    ragged: bool  # Whether that was asked for.
    elements: dict[str, tuple[int, int]]  # For each buffer: how many lie before its pointer, and from it on.
    shared_bytes: int
    local_bytes: dict[str, int] = field(default_factory=dict)  # For each `__local` parameter.
    flaws: tuple[bool, ...] = ()  # The ways in which the author would not launch it so, worst first.
    is_race_free: bool = False  # As far as isl can tell.

    @property
    def total(self) -> int:
        return sum(map(sum, self.elements.values()))


class Sizer:
    def __init__(self, function: Function, hints: Hints, launched: Launched | None = None) -> None:
        self.function, self.hints, self.launched = function, hints, launched or Launched()
        self.bound: int | None = None  # The most threads that a block may have.
        self.required: Dim3 | None = None  # The only block that it may have.
        self.usage = usage = Usage(function)
        self.stores = [one for one in usage.accesses if one.writes and one.buffer.space != "local"]
        buffers = Buffers(function)
        handed = (argument for node in find(function.body, ir.Foreign) for argument in node.arguments)
        self._unseen = set[Symbol]().union(*map(buffers.of, handed))  # No index says how far these are used.
        self._sized = usage.accesses + [one for one in usage.shared if is_dynamic(one.buffer)]
        self._preferred: list[Dim3] = []
        self._is_too_hard = False

    def prefer(self, block: Dim3) -> None:
        """It has worked once."""
        self._preferred = [block]

    def find(self, ragged: bool) -> Sizes:
        return next(self.candidates(ragged))

    def candidates(self, ragged: bool) -> Iterator[Sizes]:
        """The best first. Raises Underivable if there are none."""
        shapes = list(
            dict.fromkeys([*self._preferred, *blocks(self.usage, self.launched.blocks, self.bound)])
        )
        every = guesses(
            self.usage,
            self.hints,
            ragged,
            [self.required] if self.required else shapes,
            dict(self.launched.values),
        )
        ordered = _last(
            every, lambda guess: self.usage.breaks_assertion(replace(guess.setting, grid=(1, 1, 1)))
        )
        flawed, failures, is_any = [], [], False
        for guess in islice(ordered, MOST_GUESSES):
            try:
                sizes = self._measure(guess)
            except Underivable as failure:
                failures.append(failure)
                continue
            is_any = True
            if any(sizes.flaws):
                flawed.append(sizes)
            else:
                yield sizes
        if not is_any:
            raise failures[0]
        yield from sorted(flawed, key=lambda sizes: sizes.flaws)

    def squarer(self, sizes: Sizes) -> Sizes | None:
        """With a warp's worth of threads along x and y, where the grid was cut to save time."""
        x, y, z = (
            max(count, -(-ir.WARP // size)) if self.usage.reads("blockIdx", axis) and axis != "z" else count
            for axis, count, size in zip("xyz", sizes.grid, sizes.setting.block, strict=True)
        )
        square = max(sizes.setting.values.values(), default=0) ** 2
        if (
            len(self.usage.axes) == 1 and square <= MOST_THREADS
        ):  # Its position may stand for a row and a column.
            x = max(x, int(square) // sizes.setting.block[0])
        if (x, y, z) != sizes.grid and "grid" not in self.hints.geometry:
            with suppress(Underivable):
                return self._measure(
                    Guess(sizes.extent, sizes.ragged, replace(sizes.setting, grid=(x, y, z)))
                )
        return None

    def advice(self, buffers: Sequence[Symbol] = ()) -> str:
        clauses = [f"size({buffer.name}, ELEMENTS)" for buffer in buffers or self.function.buffers[:1]]
        if not buffers:
            names = [symbol.name for symbol in self.usage.integers if symbol.space == "parameter"]
            clauses += [f"value({name}, NUMBER)" for name in names if name not in self.hints.values][:4]
            clauses.append("grid(X) block(X)")
        return f"add `#pragma halfconv {' '.join(clauses)}` above it"

    def _measure(self, guess: Guess) -> Sizes:
        if not self._is_too_hard:
            try:
                return self._without_overhang(self._measure_exactly(guess), guess)
            except TooHard:
                self._is_too_hard = True
        grid = guess.setting.grid or self._affordable(self._plain_grid(guess), guess.setting.block)
        elements = {buffer.name: self._elements(buffer, None, guess) for buffer in self.function.buffers}
        return Sizes(
            replace(guess.setting, grid=grid),
            grid,
            guess.extent,
            guess.ragged,
            elements,
            self._shared_bytes(None, guess),
            self._local_bytes(None, guess),
        )

    def _without_overhang(self, sizes: Sizes, guess: Guess) -> Sizes:
        """Where the threads past the end of a row store too, the author launches none."""
        grid = self._plain_grid(guess)
        if not any(sizes.flaws) or guess.setting.grid or math.prod(grid) >= math.prod(sizes.grid):
            return sizes
        with suppress(Underivable):
            tight = self._measure_exactly(replace(guess, setting=replace(guess.setting, grid=grid)))
            return sizes if any(tight.flaws) else tight
        return sizes

    def _measure_exactly(self, guess: Guess) -> Sizes:
        grid = guess.setting.grid or self._affordable(self._covering_grid(guess), guess.setting.block)
        while True:
            relations = Relations(self._sized, replace(guess.setting, grid=grid))
            spans = {one: span for one in self._sized if (span := relations.footprint(one))}
            if not any(store in spans for store in self.stores) and not self._unseen:
                raise Underivable(f"it stores nothing at the sizes tried; {self.advice()}")
            elements = {buffer.name: self._elements(buffer, spans, guess) for buffer in self.function.buffers}
            total = sum(map(sum, elements.values()))
            work = max((self._work(one, relations) for one in spans), default=0)
            most = MOST_COOPERATING_ELEMENTS if self.usage.cooperates else MOST_ELEMENTS
            if guess.setting.grid or max(grid) == 1 or (work <= MOST_ITERATIONS and total <= most):
                break
            grid = max(grid[0] // 4, 1), max(grid[1] // 4, 1), max(grid[2] // 4, 1)
        if total > MOST_ELEMENTS:
            raise Underivable(f"it needs {total:,} elements; reduce its sizes with -D, or {self.advice()}")
        shared = self._shared_bytes(spans, guess), self._local_bytes(spans, guess)
        sizes = Sizes(relations.setting, grid, guess.extent, guess.ragged, elements, *shared)
        if self.usage.cooperates:  # The device judges these better and sooner than isl.
            return sizes
        written = {store.buffer for store in self.stores}
        contested = [one for one in spans if one.buffer in written]
        simple = [one for one in contested if one.exact and _divisions(one) <= MOST_DIVISIONS]
        races = any(self._races(store, simple, relations) for store in self.stores if store in simple)
        flaws = (
            any(_overruns_array(one, span) for one, span in spans.items()),
            races,
            any(before for before, _ in elements.values()),
            any(store not in spans for store in self.stores),
        )
        is_known = all(one in simple and not isinstance(one.node, ir.Atomic) for one in contested)
        is_foreign = any(map(ir.has_effects, find(self.function.body, ir.Foreign)))
        return replace(sizes, flaws=flaws, is_race_free=is_known and not races and not is_foreign)

    def _work(self, access: Access, relations: Relations) -> int:
        return math.prod(count or 1 for count in relations.extents(access))

    def _affordable(self, grid: Dim3, block: Dim3) -> Dim3:
        """Threads that wait for each other are slow on the CPU."""
        extents = list(grid)
        while self.usage.cooperates and math.prod(extents) * math.prod(block) > MOST_COOPERATING_THREADS:
            extents[extents.index(max(extents))] //= 2
        return extents[0], extents[1], extents[2]

    def _plain_grid(self, guess: Guess) -> Dim3:
        usage, block = self.usage, guess.setting.block
        x, y, z = (
            math.ceil(guess.extent / max(usage.jump(axis, block), 1 if usage.cooperates else size))
            if usage.reads("blockIdx", axis)
            else 1
            for axis, size in zip("xyz", block, strict=True)
        )
        return x, y, z

    def _covering_grid(self, guess: Guess) -> Dim3:
        """Every thread that stores, and one block more."""
        usage, block = self.usage, guess.setting.block
        most = round(MOST_THREADS ** (1 / max(len(usage.axes), 1)))
        plain = self._plain_grid(guess)
        x, y, z = (
            max(most // size, blocks + 1) if usage.reads("blockIdx", axis) else 1
            for axis, size, blocks in zip("xyz", block, plain, strict=True)
        )
        relations = Relations(self._sized, replace(guess.setting, grid=(x, y, z)))
        reaches = [relations.extents(store) for store in self.stores if relations.footprint(store)]

        def along(position: int, axis: str, ample: int) -> int:
            if not usage.reads("blockIdx", axis):
                return 1
            needed = max((reach[position] or 1 for reach in reaches), default=ample if self._unseen else 1)
            blocks = needed + 1 if needed < ample else plain[position]  # Or nothing bounds it.
            if needed >= ample and usage.is_guarded(axis) and not usage.reads("gridDim", axis):
                blocks = max(blocks, ample // 8)
            strides_the_grid = usage.reads("gridDim", axis) and usage.loops
            return max(blocks // 3, 1) if strides_the_grid else blocks

        return along(0, "x", x), along(1, "y", y), along(2, "z", z)

    def _elements(self, buffer: Symbol, spans: Footprints | None, guess: Guess) -> tuple[int, int]:
        """With no `spans`, nothing is known."""
        each = count_of(element_of(buffer.type))
        if buffer.name in self.hints.sizes:
            stated = int(self.hints.evaluate(self.hints.sizes[buffer.name], guess.setting.values))
            return 0, max(stated, 1) * (each if vector_of(buffer.type) else 1)
        own = {access: span for access, span in (spans or {}).items() if access.buffer is buffer}
        unbounded = [access for access, (_, high) in own.items() if high == math.inf]
        if any(atom.detail == FROM_FLOAT for access in unbounded for atom in access.index.all_atoms):
            cause = f"float data decides which elements of {buffer.name} it reaches"
            raise Underivable(f"{cause}; {self.advice([buffer])}")
        # The original runs first, and faults if a generous size is still too small.
        ends = [0, *(int(end) for span in own.values() for end in span if math.isfinite(end))]
        before = math.ceil(-min(ends) / 16) * 16  # Whole accesses, so that the pointer stays aligned.
        is_open = unbounded or spans is None or buffer in self._unseen
        after = max(max(ends) + 1, GENEROUS_SIZE * 4 // max(element_bytes(buffer.type), 4) if is_open else 0)
        # The compiler may load all of a vector for the sake of one member.
        whole = math.lcm(1, *(vector_length(one) * one.reach for one in own))
        return before, math.ceil(after / whole) * whole

    def _shared_bytes(self, spans: Footprints | None, guess: Guess) -> int:
        if self.hints.shared:
            stated = int(self.hints.evaluate(self.hints.shared, guess.setting.values))
            if stated < 0:
                raise Error("bad-hint", self.hints.shared.span, f"{stated} is not a possible count of bytes")
            return stated
        dynamic = list(filter(is_dynamic, declared(self.function.body)))
        return self._bytes_reached(dynamic, spans, self._room(MOST_SHARED_BYTES)) if dynamic else 0

    def _local_bytes(self, spans: Footprints | None, guess: Guess) -> dict[str, int]:
        arrays, found = list(filter(is_dynamic, self.function.parameters)), {}
        for array in arrays:
            each = max(count_of(element_of(array.type)) * element_bytes(array.type), 1)
            if array.name in self.hints.sizes:
                size = int(self.hints.evaluate(self.hints.sizes[array.name], guess.setting.values)) * each
            else:
                size = self._bytes_reached([array], spans, self._room(MOST_LOCAL_BYTES) // len(arrays))
            found[array.name] = max(size // each, 1) * each
        return found

    def _room(self, most: int) -> int:
        arrays = (one for one in declared(self.function.body) if one.space == "shared")
        return max(most - sum(count_of(one.type) * element_bytes(one.type) for one in arrays), 0)

    def _bytes_reached(self, arrays: Sequence[Symbol], spans: Footprints | None, room: int) -> int:
        if spans is None or self._unseen.intersection(arrays):
            return room
        ends = (
            math.ceil(min(high + 1, room) / vector_length(one)) * vector_length(one) * one.element_bytes
            for one, (_, high) in spans.items()
            if one.buffer in arrays
        )
        return int(min(max(ends, default=0), room))

    def _races(self, store: Access, accesses: Sequence[Access], relations: Relations) -> bool:
        if not isinstance(store.node, ir.Store):
            return False
        sets_flag = isinstance(store.node.value, ir.Literal)  # Any number of threads may do that.
        others = (one for one in accesses if one.buffer is store.buffer)
        return any(
            relations.is_shared(store, other) for other in others if other is not store or not sets_flag
        )


def _overruns_array(access: Access, span: tuple[float, float]) -> bool:
    is_array = isinstance(access.buffer.type, Array)
    return is_array and any(
        math.isfinite(end) and not 0 <= end < count_of(access.buffer.type) for end in span
    )


def _divisions(access: Access) -> int:
    operations = (atom for atom in access.index.all_atoms if atom.kind == "operation")
    return sum(atom.detail.op in ("/", "%") and not is_fixed_at_launch(atom) for atom in operations)


def is_dynamic(buffer: Symbol) -> bool:
    return buffer.space == "shared" and isinstance(buffer.type, Array) and buffer.type.length < 0


def _last(guessed: Iterable[Guess], is_unlikely: Callable[[Guess], bool]) -> Iterator[Guess]:
    unlikely = []
    for guess in guessed:
        if is_unlikely(guess):
            unlikely.append(guess)
        else:
            yield guess
    yield from unlikely
