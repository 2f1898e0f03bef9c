"""The shared arrays that hold a kernel's tiles."""

from collections.abc import Sequence
from functools import reduce

from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Symbol
from halfconv.ir.types import Array, Type, bits_of, count_of, innermost, vector_of
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.choice import Tile
from halfconv.passes.memory.tiles.layouts import Layout

MOST_BYTES = 24 << 10  # OpenCL promises 32 KB, and a multiprocessor should hold a few blocks.
LEAST_DEPTH = 16
BANK_BITS = 32


class Storage:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.arrays: dict[Symbol, bool] = {}  # And whether each is padded.
        self.tiles: dict[Tile, tuple[int, ...]] = {}  # With their sizes.

    def hold(self, tiles: Sequence[Tile]) -> tuple[int, dict[Tile, Symbol]]:
        """How many iterations fit, and the arrays. Those of earlier loops are used again."""
        depth = self.layout.shape.depth
        while True:
            arrays: dict[Tile, Symbol] = {}
            for tile in tiles:
                *rows, length = self._size(tile, depth)
                type_: Type = reduce(Array, [length + self._padding(tile, length), *rows], tile.element.type)
                new, free = (
                    Symbol(_name(tile), type_, "shared"),
                    (old for old in self.arrays if old not in arrays.values()),
                )
                arrays[tile] = next((old for old in free if (old.name, old.type) == (new.name, type_)), new)
            bits = sum(
                count_of(one.type) * bits_of(innermost(one.type)) for one in {*self.arrays, *arrays.values()}
            )
            if bits <= MOST_BYTES * 8:
                self.tiles |= {tile: self._size(tile, depth) for tile in tiles}
                self.arrays |= {
                    arrays[tile]: bool(self._padding(tile, self.tiles[tile][-1])) for tile in tiles
                }
                return depth, arrays
            if depth <= LEAST_DEPTH:
                raise Declined(f"its tiles would take more than {MOST_BYTES >> 10} KB of shared memory")
            depth //= 2

    def _size(self, tile: Tile, depth: int) -> tuple[int, ...]:
        counts = {at: span.count for at, span in self.layout.ranges.items()}
        if tile.window:
            counts[tile.window.at] += depth - 1
        return tuple(counts.get(axis, depth) for axis in tile.axes)

    def _padding(self, tile: Tile, length: int) -> int:
        """Where a warp goes down a column, an odd number of words in a row spreads it over all the banks."""
        is_down = tile.axes[:-1] == (next(iter(self.layout.ranges)),)
        word = max(BANK_BITS // bits_of(tile.element.type), 1)
        return (word - length) % (2 * word) if is_down else 0

    def declarations(self) -> Body:
        """OpenCL takes them only in a kernel's outermost scope."""
        remark = ir.Comment("// Padded against bank conflicts.", trailing=True)
        return tuple(
            stmt
            for array, is_padded in self.arrays.items()
            for stmt in (ir.Declare(array), *[remark] * is_padded)
        )

    def summary(self) -> str:
        by_size: dict[tuple[int, ...], dict[str, None]] = {}
        for tile, size in self.tiles.items():
            by_size.setdefault(size, {})[tile.buffer.name] = None
        parts = (
            f"{listed(list(names))}{' staged' * (not position)} in tiles of {' by '.join(map(str, size))}"
            for position, (size, names) in enumerate(by_size.items())
        )
        return ", ".join(parts)


def _name(tile: Tile) -> str:
    base, index, words = tile.element.base, tile.element.index, [tile.buffer.name]
    if isinstance(base, ir.Row) and (vector := vector_of(base.base.type)) and isinstance(index, ir.Literal):
        words += [member for member in vector.members[int(index.value) :][:1] if member.isidentifier()]
    return "_".join([*words, "tile"])
