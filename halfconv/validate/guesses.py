"""Guesses at the integer arguments and the block that a kernel's author would launch it with."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from halfconv.analysis.relations import Dim3, Setting
from halfconv.analysis.usage import Usage
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Opaque, Scalar, innermost, is_integer

OFFSET, DIVISOR = 2, 24
PITCH_ALIGNMENT = 128  # In bytes.
MOST_LAUNCHED = 1024  # A larger constant in the file's own launch is the size of a real workload.

# By the number of dimensions: an extent that leaves a ragged end, and one of whole aligned packs.
_EXTENTS = {1: (4099, 2056), 2: (131, 136), 3: (43, 40), 4: (19, 16)}
_FEW = (5, 8)

Integers = tuple[int, dict[str, int]]  # A typical extent, and each integer's value.


@dataclass(frozen=True)
class Guess:
    extent: int
    ragged: bool
    setting: Setting  # With a grid only if a hint gives one.


def guesses(
    usage: Usage, hints: Hints, ragged: bool, blocks: Sequence[Dim3], launched: Mapping[str, int]
) -> Iterator[Guess]:
    """The likeliest first. `launched` has the constant arguments of the file's own launches."""
    kinds = (one.buffer for one in usage.accesses if _holds_integers(one.buffer))
    buffers, seen = list(dict.fromkeys(kinds)), []
    each = [_Integers(usage, ragged, block, launched) for block in blocks]
    # Each block gets its likely arguments before the first gets its unlikely ones.
    likely = 2 if usage.cooperates else 12
    early = ((one, found) for one in each[:6] for found in islice(one.all(), likely))
    late = ((one, found) for one in each[:2] for found in one.all())
    for one, (extent, guessed) in chain(islice(early, 4), islice(late, 5), early, late):
        values = _with_hints(guessed, usage, hints)
        block = hints.extents("block", values) or one.block
        if (block, values) not in seen:
            seen.append((block, values))
            contents = {buffer.name: _contents(buffer, usage, hints, extent, values) for buffer in buffers}
            yield Guess(extent, ragged, Setting(block, hints.extents("grid", values), values, contents))


class _Integers:
    """Arguments to go with one block."""

    def __init__(self, usage: Usage, ragged: bool, block: Dim3, launched: Mapping[str, int]) -> None:
        self.usage, self.ragged, self.block, self.roles = usage, ragged, block, usage.roles
        self.names = [symbol.name for symbol in usage.integers]
        self.launched = {n: v for n, v in launched.items() if n in self.names and abs(v) <= MOST_LAUNCHED}
        self.extent = _EXTENTS.get(usage.dimensions, _FEW)[not ragged]

    def all(self) -> Iterator[Integers]:
        extent, roles = self.extent, self.roles
        plain = self.by_role(extent)
        # A radius bounds a loop as an extent does, but is also added to an index.
        radii = [
            name for name in self.names if {"margin", "offset"} <= roles[name] and "row" not in roles[name]
        ]
        # A kernel with no bounds test needs whole blocks.
        whole = _rounded_up(extent, max(self.block))
        if self.usage.cooperates:
            first = [(extent, plain), self.tiled(extent)]
            yield from first if self.ragged else reversed(first)
            yield extent, self.tiled(extent)[1] | self.launched
            yield self.tiled(8)
        yield extent, plain
        yield extent, plain | dict.fromkeys(radii, OFFSET)
        yield whole, self.by_role(whole)
        yield self.tiled(extent)
        # An offset may be the distance between planes, as in `x[i + 2 * n]`.
        yield whole, self.settled(dict.fromkeys(self.names, whole))
        yield extent, plain | self.launched
        if self.usage.cooperates:  # The sizes may be tied to the block's in a way that no index shows.
            for size in (math.prod(self.block), 2 * math.prod(self.block), 32):
                yield size, self.settled(dict.fromkeys(self.names, size))
        for value in (OFFSET, 0, 1):
            yield from ((extent, plain | {name: value}) for name in self.names)

    def by_role(self, extent: int) -> dict[str, int]:
        def value(name: str) -> int:
            roles = self.roles[name]
            is_position = "position" in roles and "bound" not in roles
            if "inset" in roles if self.usage.cooperates else is_position:
                return OFFSET
            if roles & {"bound", "row"} or not roles:
                return extent
            return min(extent, DIVISOR + self.ragged) if "divisor" in roles else OFFSET

        return self.settled({name: value(name) for name in self.names})

    def tiled(self, extent: int) -> Integers:
        """Each size is a whole number of the tiles that walk it, and of what it is divided by."""
        extent = max(extent // 8 * 8, 8)
        granules, values = self.usage.granules(self.block), self.by_role(extent)
        for name in self.names:
            if self.roles[name] & {"parts", "inset"}:
                values[name] = OFFSET
            elif values[name] != OFFSET or (name in granules and "margin" not in self.roles[name]):
                values[name] = _rounded_up(values[name], math.lcm(granules.get(name, 1), 8))
        return extent, self.settled(values)

    def settled(self, values: dict[str, int]) -> dict[str, int]:
        """With the values that follow from the kernel, the block or the other values."""
        usage = self.usage
        values = values | {name: self.block[0] for name in self.names if "block" in self.roles[name]}
        places = self.block[0].bit_length() + 1 if usage.cooperates else 5  # A few elements for each thread.
        values |= {name: min(values[name], places) for name in self.names if "shift" in self.roles[name]}
        longest = max(values.values(), default=1)
        values |= {name: _rounded_up(longest * size, PITCH_ALIGNMENT) for name, size in usage.pitches.items()}
        values |= {name: position + 1 for position, name in enumerate(usage.handles)}
        values |= {name: choices[-self.ragged] for name, choices in usage.enumerations.items()}
        values |= usage.pinned
        return {name: values[name] for name in self.names}


def _rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _holds_integers(buffer: Symbol) -> bool:
    return is_integer(innermost(buffer.type)) or isinstance(innermost(buffer.type), Opaque)


def _with_hints(guessed: dict[str, int], usage: Usage, hints: Hints) -> dict[str, int]:
    values = {name: value for name, value in guessed.items() if name not in hints.values}
    for symbol in usage.integers:
        if symbol.name in values and isinstance(symbol.type, Scalar):
            low, high = hints.range_of(symbol.name, values) or symbol.type.limits
            values[symbol.name] = int(min(max(values[symbol.name], low), high))
    stated = (name for name in guessed if name in hints.values)
    return values | {name: int(hints.evaluate(hints.values[name], values)) for name in stated}


def _contents(
    buffer: Symbol, usage: Usage, hints: Hints, extent: int, values: dict[str, int]
) -> tuple[int, int]:
    """The range of an integer buffer's elements, or of a struct's integer members."""
    element = innermost(buffer.type)
    if isinstance(element, Scalar) and (stated := hints.range_of(buffer.name, values)):
        return int(stated[0]), int(max(stated))
    greatest = element.limits[1] if isinstance(element, Scalar) else extent
    if usage.holds_indices(buffer) or usage.holds_loop_bounds(buffer):
        return 0, min(extent - 1, greatest)
    is_bits = isinstance(element, Scalar) and (
        element.bits == 8 or (element.kind == "unsigned" and usage.holds_bits(buffer))
    )
    return 0, min(greatest, (1 << 63) - 1) if is_bits else 3
