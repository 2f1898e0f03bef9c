"""A launch of the size that a GPU is bought for, at which to compare ways of running a kernel.

It is never run, so it need only be plausible. Validation has its own, which must be small and right.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from halfconv.analysis.blocks import blocks
from halfconv.analysis.conditions import Condition
from halfconv.analysis.launches import Launched
from halfconv.analysis.polynomial import Atom, constant_value
from halfconv.analysis.relations import Dim3, Setting
from halfconv.analysis.usage import Usage
from halfconv.diagnostics import Error
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Function
from halfconv.ir.types import Scalar, innermost, is_integer

_EXTENTS = {1: 1 << 22, 2: 2048, 3: 1024}  # By the power to which the work grows with the sizes.
_BOX_EXTENT, _SMALL_EXTENT = 256, 64  # For data of three dimensions, and for more work than a cube.
_USUAL_BLOCKS = {0: (), 1: (256,), 2: (32, 8), 3: (32, 4, 2)}
_OFFSET, _SHIFT = 2, 5
_SHORTEST_ROW = 64  # A smaller constant factor is the size of a tile or a struct.
_MOST_BLOCKS = 1 << 31
_STRIDING_BLOCKS = 1024  # Along x, for a loop that strides by the grid.


def typical_launch(
    function: Function, hints: Hints | None = None, launched: Launched | None = None, is_ragged: bool = False
) -> Setting:
    """Hints come first, then the constants of the file's own launches, then guesses, even or odd."""
    usage, hints, launched = Usage(function), hints or Hints(), launched or Launched()
    extent, block = _stated_extent(usage, hints) or _extent(usage) - is_ragged, _block(usage, launched)
    known = dict(launched.values)
    if is_ragged:
        known |= {
            name: known[name] - 1 | 1 for name in launched.unsure if known.get(name, 0) >= _SHORTEST_ROW
        }
    values = _values(usage, extent, block, hints, known)
    try:
        setting = with_hints(Setting(block, None, values), function, hints)
    except Error:  # Validation and `analyze` report a hint that cannot be worked out.
        setting = Setting(block, None, values)
    one = replace(setting, grid=(1, 1, 1))
    stated = (
        size for name, size in setting.values.items() if name in hints.values and "bound" in usage.roles[name]
    )
    guarded = max(stated, default=extent)
    tests = (leaf.value for one in usage.accesses for test in one.conditions for leaf in test.leaves)
    tested = {atom.name.removeprefix("blockIdx.") for test in tests for atom in test.atoms}
    x, y, z = setting.grid or (
        _blocks_along(axis, usage, one, guarded if axis in tested else extent) for axis in "xyz"
    )
    return replace(setting, grid=(x, y, z))


def with_hints(setting: Setting, function: Function, hints: Hints) -> Setting:
    """Raises Error if one cannot be worked out."""
    values = {name: value for name, value in setting.values.items() if name not in hints.values}
    values = {
        name: int(hints.evaluate(hints.values[name], values)) if name in hints.values else value
        for name, value in setting.values.items()
    }
    holders = (one.name for one in function.buffers if is_integer(innermost(one.type)))
    contents = {
        name: (int(ends[0]), int(ends[1])) for name in holders if (ends := hints.range_of(name, values))
    }
    block, grid = hints.extents("block", values) or setting.block, hints.extents("grid", values)
    return Setting(block, grid or setting.grid, values, contents)


def _extent(usage: Usage) -> int:
    products = (atoms for value in usage.polynomials for atoms, _ in value.terms)
    has_planes = any(sum(atom.kind == "parameter" for atom in atoms) > 1 for atoms in products)
    is_box = usage.growth == 3 and (len(usage.axes) == 3 or has_planes)
    return _BOX_EXTENT if is_box else _EXTENTS.get(usage.growth, _SMALL_EXTENT)


def _stated_extent(usage: Usage, hints: Hints) -> int | None:
    """From the longest buffer that a hint gives a number for, unless that may be only a table."""
    sizes = []
    for formula in hints.sizes.values():
        with suppress(Error):
            sizes.append(hints.evaluate(formula, {}))
    dimensions = 1 if usage.growth == 1 else 3 if _extent(usage) == _BOX_EXTENT else 2
    extent = round(max([0, *sizes]) ** (1 / dimensions))
    is_all = len(sizes) == len(usage.function.buffers)
    return extent if extent and (is_all or extent > _extent(usage)) else None


def _room(usage: Usage, name: str, extent: int) -> Iterator[int]:
    """Limits on a size, where rows have a constant length: in `a[i * 512 + j]`, `j < n` needs n <= 512."""
    for access in usage.accesses:
        terms = access.index.substituted(constant_value).terms
        steps = {
            atoms[0]: abs(step)
            for atoms, step in terms
            if len(atoms) == 1 and "blockIdx" not in atoms[0].name
        }
        tests = (leaf.value for test in access.conditions for leaf in test.leaves)
        for test in (test for test in tests if ((Atom(name),), 1) in test.terms):
            own = min((steps[atom] for atom in test.atoms - {Atom(name)} if atom in steps), default=0)
            rows = (step for atom, step in steps.items() if atom not in test.atoms)
            yield from (row // own for row in rows if own and row >= own * _SHORTEST_ROW)
            yield from [max(max(_EXTENTS[1], extent) // own, own)] if own else []


def _in_block(usage: Usage, name: str, block: Dim3) -> list[int]:
    """A size that only ever bounds `threadIdx.x`, in a block that works together, is at most the block's."""
    tests = (leaf.value for access in usage.accesses for test in access.conditions for leaf in test.leaves)
    others = {atom.name for test in tests if Atom(name) in test.atoms for atom in test.atoms} - {name}
    return [block[0]] * (usage.cooperates and others == {"threadIdx.x"})


def _block(usage: Usage, launched: Launched) -> Dim3:
    if required := usage.function.required_block:
        return required[0], required[1], required[2]
    if launched.blocks or usage.cooperates:
        return blocks(usage, launched.blocks, None)[0] if usage.cooperates else launched.blocks[0]
    axes = [axis for axis in "xyz" if usage.reads("threadIdx", axis)]
    extents = dict(zip(axes, _USUAL_BLOCKS[len(axes)], strict=True))
    tiled = {axis: usage.tile(axis) or extents[axis] for axis in axes if not usage.reads("blockDim", axis)}
    x, y, z = ((extents | tiled).get(axis, 1) for axis in "xyz")
    return (x, y, z) if x * y * z <= 1024 else blocks(usage, (), None)[0]


def _values(usage: Usage, extent: int, block: Dim3, hints: Hints, known: Mapping[str, int]) -> dict[str, int]:
    def guess(name: str) -> int:
        roles = usage.roles[name]
        if "block" in roles or "shift" in roles:
            return block[0] if "block" in roles else _SHIFT
        # A radius bounds a loop as a size does, but is also added to an index.
        is_small = roles & {"parts"} or ("row" not in roles and roles >= {"margin", "offset"})
        is_size = roles & {"bound", "row", "divisor"} or not roles
        return (
            min(extent, _EXTENTS[2])
            if roles == {"divisor"}
            else extent
            if is_size and not is_small
            else _OFFSET
        )

    values, ranges = {}, hints.fixed_ranges()
    for symbol in usage.integers:
        assert isinstance(symbol.type, Scalar)
        low, high = ranges.get(symbol.name, symbol.type.limits)
        guessed = min(
            [guess(symbol.name), *_room(usage, symbol.name, extent), *_in_block(usage, symbol.name, block)]
        ) * usage.pitches.get(symbol.name, 1)
        # A size of nothing is the first value of a variable that is set later.
        value = known.get(symbol.name, guessed) or (guessed if guessed > _SHIFT else 0)
        values[symbol.name] = usage.pinned.get(symbol.name, int(min(max(value, low), high)))
    return values


@dataclass(frozen=True)
class _FirstThread(Setting):
    """In the first iteration of every loop, and in the block that is `position` along `axis`."""

    axis: str = "x"
    position: int = 0

    def value_of(self, atom: Atom) -> int | None:
        if atom.kind == "counter" or (atom.kind == "coordinate" and "Idx" in atom.name):
            return self.position if atom.name == f"blockIdx.{self.axis}" else 0
        return super().value_of(atom)


def _blocks_along(axis: str, usage: Usage, setting: Setting, extent: int) -> int:
    """As many as have work, or else as many as cover the extent."""
    if not usage.reads("blockIdx", axis):
        return 1

    def bound(test: Condition) -> int:
        def fails(position: int) -> bool:
            return (
                _FirstThread(setting.block, setting.grid, setting.values, {}, axis, position).holds(test)
                is False
            )

        return (
            bisect_left(range(_MOST_BLOCKS), True, 1, key=fails)
            if _limits(test, axis) and fails(_MOST_BLOCKS)
            else _MOST_BLOCKS
        )

    guards = {frozenset(_conjuncts(one.conditions)) for one in usage.accesses}
    bounds = {test: bound(test) for test in frozenset().union(*guards)}
    needed = [min(map(bounds.__getitem__, tests), default=_MOST_BLOCKS) for tests in guards]
    size = setting.block["xyz".index(axis)]
    plain = -(-extent // max(usage.jump(axis, setting.block), 1 if usage.cooperates else size))
    count = max((count for count in needed if count < _MOST_BLOCKS), default=plain)
    return min(count, _STRIDING_BLOCKS) if usage.reads("gridDim", axis) and usage.loops else count


def _conjuncts(conditions: tuple[Condition, ...]) -> Iterator[Condition]:
    for condition in conditions:
        yield from _conjuncts(condition.parts) if condition.op == "and" else [condition]


def _limits(test: Condition, axis: str) -> bool:
    """Whether it bounds that axis alone, as `i < n` does and `j <= i` does not."""
    values = [leaf.value for leaf in test.leaves]
    named = {atom.name for value in values for atom in value.all_atoms if atom.name.startswith("blockIdx")}
    rising = (atom for value in values for atoms, factor in value.terms if factor > 0 for atom in atoms)
    return named == {f"blockIdx.{axis}"} and (
        test.op == "or" or not any(atom.kind == "counter" for atom in rising)
    )
