"""Guesses at the integer arguments and the block that a kernel's author would launch it with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from halfconv.analysis.relations import Dim3, Setting
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Scalar, innermost, is_integer
from halfconv.validate.usage import Usage

OFFSET, DIVISOR = 2, 24

# By the number of dimensions: an extent that leaves a ragged end, and one of whole aligned packs.
_EXTENTS = {1: (4099, 2056), 2: (131, 136), 3: (43, 40), 4: (19, 16)}
_FEW = (5, 8)
_BLOCKS = {0: (), 1: (64,), 2: (32, 4), 3: (16, 4, 2)}


@dataclass(frozen=True)
class Guess:
    extent: int
    setting: Setting  # With a grid only if a hint gives one.


def guesses(usage: Usage, hints: Hints, ragged: bool) -> Iterator[Guess]:
    """The likeliest first."""
    block, seen = _block(usage), []
    for extent, guessed in _integers(usage, ragged, block):
        values = _with_hints(guessed, usage, hints)
        if values not in seen:
            seen.append(values)
            buffers = {
                access.buffer for access in usage.accesses if is_integer(innermost(access.buffer.type))
            }
            contents = {buffer.name: _contents(buffer, usage, hints, extent, values) for buffer in buffers}
            stated_block, stated_grid = hints.extents("block", values), hints.extents("grid", values)
            yield Guess(extent, Setting(stated_block or block, stated_grid, values, contents))


def _integers(usage: Usage, ragged: bool, block: Dim3) -> Iterator[tuple[int, dict[str, int]]]:
    names, roles = [symbol.name for symbol in usage.integers], usage.roles

    def by_role(name: str, extent: int) -> int:
        if roles[name] & {"bound", "row"} or not roles[name]:
            return extent
        return min(extent, DIVISOR + ragged) if "divisor" in roles[name] else OFFSET

    extent = _EXTENTS.get(usage.dimensions, _FEW)[not ragged]
    plain = {name: by_role(name, extent) for name in names}
    yield extent, plain
    # A radius bounds a loop as an extent does, but is also added to an index.
    radii = [name for name in names if {"margin", "offset"} <= roles[name] and "row" not in roles[name]]
    yield extent, plain | dict.fromkeys(radii, OFFSET)
    # A kernel with no bounds test needs whole blocks.
    whole = math.ceil(extent / max(block)) * max(block)
    yield whole, {name: by_role(name, whole) for name in names}
    for value in (OFFSET, 0, 1):
        yield from ((extent, plain | {name: value}) for name in names)


def _with_hints(guessed: dict[str, int], usage: Usage, hints: Hints) -> dict[str, int]:
    values = {name: value for name, value in guessed.items() if name not in hints.values}
    for symbol in usage.integers:
        if symbol.name in values and isinstance(symbol.type, Scalar):
            low, high = hints.range_of(symbol.name, values) or symbol.type.limits
            values[symbol.name] = int(min(max(values[symbol.name], low), high))
    stated = (name for name in guessed if name in hints.values)
    return values | {name: int(hints.evaluate(hints.values[name], values)) for name in stated}


def _block(usage: Usage) -> Dim3:
    axes = [axis for axis in "xyz" if usage.reads("threadIdx", axis)]
    usual = dict(zip(axes, _BLOCKS[len(axes)], strict=True))
    tiled = {axis: usage.tile(axis) or usual[axis] for axis in axes if not usage.reads("blockDim", axis)}
    extents = usual | tiled if math.prod((usual | tiled).values()) <= 1024 else usual
    return extents.get("x", 1), extents.get("y", 1), extents.get("z", 1)


def _contents(
    buffer: Symbol, usage: Usage, hints: Hints, extent: int, values: dict[str, int]
) -> tuple[int, int]:
    """The range of an integer buffer's elements."""
    if stated := hints.range_of(buffer.name, values):
        return int(stated[0]), int(max(stated))
    element = innermost(buffer.type)
    assert isinstance(element, Scalar)
    if usage.holds_indices(buffer) or usage.holds_loop_bounds(buffer):
        return 0, min(extent - 1, element.limits[1])
    return 0, element.limits[1] if element.bits == 8 else 3
