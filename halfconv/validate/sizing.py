"""Finds a launch for a kernel that nobody has launched: integer arguments, geometry and buffer sizes.

Each integer gets a guess from the part that it plays in the access relations. isl then says whether
every access happens, stays inside a buffer of some size, and keeps clear of other threads' stores.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from halfconv.analysis.accesses import FROM_FLOAT, Access
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.analysis.relations import Dim3, Relations, Setting, TooHard, is_fixed_at_launch
from halfconv.diagnostics import Error
from halfconv.frontend.formula import Formula, Number
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import find, module_variables
from halfconv.ir.types import Scalar, innermost, is_integer

MOST_ELEMENTS = 1 << 24  # In all buffers together.
MOST_ITERATIONS = 1 << 22  # Of the busiest access, in all threads together.
ATTEMPTS = 16
OFFSET, DIVISOR = 2, 24

# By the number of nested dimensions: an extent that leaves a ragged end, and one of whole aligned packs.
_EXTENTS = {1: (4099, 2056), 2: (131, 136), 3: (43, 40), 4: (19, 16)}
_FEW = (5, 8)
_BLOCKS = {1: (64,), 2: (32, 4), 3: (16, 4, 2)}


class Underivable(Exception):
    """Its text gives the cause, and the hint that would settle it."""


@dataclass(frozen=True)
class Sizes:
    setting: Setting
    grid: Dim3
    extent: int
    elements: dict[str, tuple[int, int]]  # For each buffer: how many lie before its pointer, and from it on.
    flaws: int  # How far it falls short of a launch that the author would make.


class Sizer:
    def __init__(self, function: Function, accesses: Sequence[Access], hints: Hints) -> None:
        self.function, self.hints = function, hints
        self.accesses = list({(a.buffer, a.writes, a.index, a.conditions): a for a in accesses}.values())
        self.coordinates = {(node.name, node.axis) for node in find(function.body, ir.Coordinate)}
        self.integers = [s for s in (*function.parameters, *module_variables(function)) if is_integer(s.type)]
        self.tests = list({leaf.value for a in accesses for test in a.conditions for leaf in test.leaves})
        self.indices = [access.index for access in self.accesses]

    def find(self, ragged: bool) -> Sizes:
        best, failure = None, Underivable("no sizes were found at which it stores anything; " + self.advice())
        for attempt, (extent, values) in zip(range(ATTEMPTS), self._guesses(ragged), strict=False):
            try:
                sizes = self._measure(extent, values)
            except Underivable as error:
                failure = error if attempt == 0 else failure
                continue
            except TooHard:
                raise Underivable("its indices are too involved to size; " + self.advice()) from None
            if best is None or sizes.flaws < best.flaws:
                best = sizes
            if not sizes.flaws:
                break
        if best is None:
            raise failure
        return best

    def advice(self, buffers: Sequence[Symbol] = ()) -> str:
        clauses = [f"size({buffer.name}, ELEMENTS)" for buffer in buffers or self.function.buffers[:1]]
        if not buffers:
            unstated = [
                s for s in self.integers if s.name not in self.hints.values and s.space == "parameter"
            ]
            clauses += [*(f"value({symbol.name}, NUMBER)" for symbol in unstated[:4]), "grid(X) block(X)"]
        return f"add `#pragma halfconv {' '.join(clauses)}` above it"

    def evaluate(self, formula: Formula, values: dict[str, int]) -> Number:
        def value_of(name: str) -> Number:
            if name in values or name in self.hints.constants:
                return values.get(name, self.hints.constants.get(name, 0))
            if name not in self.hints.values:
                raise Error(
                    "bad-hint", formula.span, f"`{name}` has no value here; add value({name}, NUMBER)"
                )
            return Sizer.evaluate(self._without(name), self.hints.values[name], values)

        return formula.evaluate(value_of)

    def _without(self, name: str) -> "Sizer":
        """So that a value stated in terms of itself is an error, not a loop."""
        rest = {other: formula for other, formula in self.hints.values.items() if other != name}
        return Sizer(self.function, (), replace(self.hints, values=rest))

    @cached_property
    def _axes(self) -> list[str]:
        return [axis for axis in "xyz" if {("threadIdx", axis), ("blockIdx", axis)} & self.coordinates]

    @cached_property
    def _roles(self) -> dict[str, set[str]]:
        roles: dict[str, set[str]] = {symbol.name: set() for symbol in self.integers}

        def note(atoms: Sequence[Atom] | frozenset[Atom], role: str) -> None:
            for atom in atoms:
                if atom.kind == "parameter":
                    roles[atom.name].add(role)

        operations = {a for p in (*self.indices, *self.tests) for a in p.all_atoms if a.kind == "operation"}
        for atom in operations:
            if atom.detail.op in ("/", "%"):
                note(atom.detail.operands[1].all_atoms, "divisor")
        for test in self.tests:
            if any(sign < 0 and not all(map(is_fixed_at_launch, monomial)) for monomial, sign in test.terms):
                note([atom for monomial, sign in test.terms if sign > 0 for atom in monomial], "bound")
        for index in (
            *self.indices,
            *(operand for atom in operations for operand in atom.detail.operands[:1]),
        ):
            for monomial, _ in index.terms:
                note(monomial, "offset" if all(map(is_fixed_at_launch, monomial)) else "row")
        for test in self.tests:
            note([atom for monomial, sign in test.terms if sign < 0 for atom in monomial], "margin")
        return roles

    def _guesses(self, ragged: bool) -> Iterator[tuple[int, dict[str, int]]]:
        """The likeliest first, then those that differ from it in one integer."""
        loops = max((len(access.counters) for access in self.accesses), default=0)
        strides = sum(("gridDim", axis) in self.coordinates for axis in "xyz")
        degree = max(
            (sum(a.kind == "parameter" for a in m) for p in self.tests + self.indices for m, _ in p.terms),
            default=0,
        )
        extent = _EXTENTS.get(max(len(self._axes) + max(loops - strides, 0), degree, 1), _FEW)[not ragged]

        def guess(roles: set[str], extent: int) -> int:
            if roles & {"bound", "row"} or not roles:
                return extent
            return min(extent, DIVISOR + ragged) if "divisor" in roles else OFFSET

        width = self._block({})[0]
        whole = -(-extent // width) * width
        first, even = (
            {name: guess(roles, size) for name, roles in self._roles.items()} for size in (extent, whole)
        )
        free = [name for name in first if name not in self.hints.values]
        margins = {
            name: OFFSET
            for name in free
            if {"margin", "offset"} <= self._roles[name] and "row" not in self._roles[name]
        }
        guesses = [(extent, first), (extent, first | margins), (whole, even)]
        guesses += [(extent, first | {name: value}) for value in (OFFSET, 0, 1) for name in free]
        seen = []
        for size, values in guesses:
            if (stated := self._with_hints(values)) not in seen:
                seen.append(stated)
                yield size, stated

    def _with_hints(self, guessed: dict[str, int]) -> dict[str, int]:
        values = {name: value for name, value in guessed.items() if name not in self.hints.values}
        for symbol in self.integers:
            assert isinstance(symbol.type, Scalar)
            low, high = symbol.type.limits
            if symbol.name in self.hints.ranges:
                low, high = (int(self.evaluate(end, values)) for end in self.hints.ranges[symbol.name])
            if symbol.name in values:
                values[symbol.name] = min(max(values[symbol.name], low), high)
        stated = {
            name: int(self.evaluate(self.hints.values[name], values))
            for name in guessed.keys() - values.keys()
        }
        return values | stated

    def _stated_geometry(self, which: str, values: dict[str, int]) -> Dim3:
        x, y, z, *_ = [*(int(self.evaluate(extent, values)) for extent in self.hints.geometry[which]), 1, 1]
        if min(x, y, z) < 1 or (which == "block" and x * y * z > 1024):
            raise Error(
                "bad-hint", self.hints.geometry[which][0].span, f"({x}, {y}, {z}) is not a possible {which}"
            )
        return x, y, z

    def _block(self, values: dict[str, int]) -> Dim3:
        if "block" in self.hints.geometry and values:
            return self._stated_geometry("block", values)
        axes = [axis for axis in self._axes if ("threadIdx", axis) in self.coordinates]
        extents = dict(zip(axes, _BLOCKS.get(len(axes), ()), strict=True))
        for axis in axes:
            if ("blockDim", axis) not in self.coordinates:
                extents[axis] = self._tile(axis) or extents[axis]
        if math.prod(extents.values()) > 1024:
            extents = dict(zip(axes, _BLOCKS[len(axes)], strict=True))
        return extents.get("x", 1), extents.get("y", 1), extents.get("z", 1)

    def _tile(self, axis: str) -> int | None:
        """The `TILE` in `blockIdx.x * TILE + threadIdx.x`, which the block must match."""
        for value in self.indices + self.tests:
            value = value.substituted(
                lambda atom: (
                    atom.detail if atom.kind == "constant" else 1 if atom.kind == "parameter" else None
                )
            )
            block, thread = (
                value.slope(Atom(f"{name}.{axis}")) or Polynomial() for name in ("blockIdx", "threadIdx")
            )
            if block.constant and thread.constant and 1 < (tile := block.constant // thread.constant) <= 1024:
                return tile
        return None

    def _grid(self, setting: Setting, extent: int) -> Dim3:
        """Covers every thread that stores, and one block more."""
        plain = [
            -(-extent // size) if ("blockIdx", axis) in self.coordinates else 1
            for axis, size in zip("xyz", setting.block, strict=True)
        ]
        most = round(65536 ** (1 / max(len(self._axes), 1)))
        ample = [
            max(most // size, blocks + 1) if blocks > 1 or ("blockIdx", axis) in self.coordinates else 1
            for axis, size, blocks in zip("xyz", setting.block, plain, strict=True)
        ]
        relations = Relations(self.accesses, replace(setting, grid=(ample[0], ample[1], ample[2])))
        reach = [relations.extents(a) for a in self.accesses if a.writes and relations.footprint(a)]
        grid = []
        for position, axis in enumerate("xyz"):
            needed = max((extents[position] or 1 for extents in reach), default=1)
            blocks = needed + 1 if needed < ample[position] else plain[position]
            grid.append(
                max(blocks // 3, 1)
                if ("gridDim", axis) in self.coordinates and any(a.counters for a in self.accesses)
                else blocks
            )
        return grid[0], grid[1], grid[2]

    def _measure(self, extent: int, values: dict[str, int]) -> Sizes:
        contents = {
            buffer.name: self._contents(buffer, extent, values)
            for buffer in {a.buffer for a in self.accesses}
            if is_integer(innermost(buffer.type))
        }
        block = self._stated_geometry("block", values) if "block" in self.hints.geometry else self._block({})
        setting = Setting(block, None, values, contents)
        is_stated = "grid" in self.hints.geometry
        grid = self._stated_geometry("grid", values) if is_stated else self._grid(setting, extent)
        while True:
            relations = Relations(self.accesses, replace(setting, grid=grid))
            spans = {access: span for access in self.accesses if (span := relations.footprint(access))}
            if not any(access.writes for access in spans):
                raise Underivable("it stores nothing at the sizes tried; " + self.advice())
            work = max(math.prod(count or 1 for count in relations.extents(access)) for access in spans)
            elements = self._elements(spans, values, extent * math.prod(grid) * math.prod(block))
            total = sum(map(sum, elements.values()))
            if is_stated or max(grid) == 1 or (work <= MOST_ITERATIONS and total <= MOST_ELEMENTS):
                break
            grid = (max(grid[0] // 4, 1), max(grid[1] // 4, 1), max(grid[2] // 4, 1))
        if total > MOST_ELEMENTS:
            raise Underivable(
                f"its buffers would hold {total:,} elements; reduce its sizes with -D, or " + self.advice()
            )
        stores = [access for access in spans if isinstance(access.node, ir.Store) and access.exact]
        races = any(
            relations.is_shared(store, other)
            for store in stores
            for other in spans
            if other.buffer is store.buffer
            and other.exact
            and not (
                other is store
                and isinstance(store.node, ir.Store)
                and isinstance(store.node.value, ir.Literal)
            )
        )
        unreached = sum(access.writes and access not in spans for access in self.accesses)
        flaws = 4 * races + 2 * any(before for before, _ in elements.values()) + bool(unreached)
        return Sizes(relations.setting, grid, extent, elements, flaws)

    def _contents(self, buffer: Symbol, extent: int, values: dict[str, int]) -> tuple[int, int]:
        if buffer.name in self.hints.ranges:
            low, high = (int(self.evaluate(end, values)) for end in self.hints.ranges[buffer.name])
            return low, max(low, high)
        element = innermost(buffer.type)
        assert isinstance(element, Scalar)
        is_place = self.holds_indices(buffer) or self.holds_loop_bounds(buffer)
        return 0, min(extent - 1 if is_place else 255 if element.bits == 8 else 3, element.limits[1])

    def holds_indices(self, buffer: Symbol) -> bool:
        return any(atom.detail is buffer for index in self.indices for atom in index.all_atoms)

    def holds_loop_bounds(self, buffer: Symbol) -> bool:
        looped = (test for test in self.tests if any(atom.kind == "counter" for atom in test.atoms))
        return any(atom.detail is buffer for test in looped for atom in test.atoms)

    def _elements(
        self, spans: dict[Access, tuple[float, float]], values: dict[str, int], plenty: int
    ) -> dict[str, tuple[int, int]]:
        elements = {}
        for buffer in self.function.buffers:
            own = {access: span for access, span in spans.items() if access.buffer is buffer}
            low = min((low for low, _ in own.values() if low > -math.inf), default=0)
            high = max((high for _, high in own.values()), default=0)
            if buffer.name in self.hints.sizes:
                low, high = 0, max(int(self.evaluate(self.hints.sizes[buffer.name], values)), 1) - 1
            elif high == math.inf:
                if any(
                    atom.detail == FROM_FLOAT
                    for access, span in own.items()
                    if span[1] == math.inf
                    for atom in access.index.all_atoms
                ):
                    raise Underivable(
                        f"float data decides which elements of {buffer.name} it reaches; "
                        + self.advice([buffer])
                    )
                # A guess. The original runs first, and faults if it is too small.
                high = max([min(plenty, 1 << 20), *(end for _, end in own.values() if end < math.inf)])
            elements[buffer.name] = (math.ceil(max(-low, 0) / 16) * 16, max(int(high), 0) + 1)
        return elements
