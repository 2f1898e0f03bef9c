"""The shared arrays that hold a kernel's tiles."""

from collections.abc import Sequence
from functools import reduce

from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Symbol
from halfconv.ir.types import Array, Type, bits_of, count_of, innermost, vector_of
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.choice import Chooser, Tile
from halfconv.passes.memory.tiles.layouts import Layout

MOST_BYTES = 24 << 10  # OpenCL promises 32 KB, and a multiprocessor should hold a few blocks.
LEAST_DEPTH = 16


class Storage:
    def __init__(self, layout: Layout, chooser: Chooser) -> None:
        self.layout, self.chooser = layout, chooser
        self.arrays: list[Symbol] = []
        self.tiles: dict[Tile, tuple[int, ...]] = {}  # With their sizes.

    def hold(self, tiles: Sequence[Tile], now: Symbol | None) -> tuple[int, dict[Tile, Symbol]]:
        """How many iterations fit, and the arrays. Those of earlier loops are used again."""
        depth = self.layout.shape.depth
        while True:
            counts = {at: span.count for at, span in self.layout.ranges.items()} | (
                {now: depth} if now else {}
            )
            free, arrays = list(self.arrays), dict[Tile, Symbol]()
            for tile in tiles:
                type_: Type = reduce(Array, self.chooser.lengths(tile, counts)[::-1], tile.element.type)
                new = Symbol(_name(tile), type_, "shared")
                arrays[tile] = next((old for old in free if (old.name, old.type) == (new.name, type_)), new)
                free = [old for old in free if old is not arrays[tile]]
            everything = list(dict.fromkeys([*self.arrays, *arrays.values()]))
            if (
                sum(count_of(one.type) * bits_of(innermost(one.type)) // 8 for one in everything)
                <= MOST_BYTES
            ):
                self.arrays = everything
                self.tiles |= {tile: tuple(counts[axis] for axis in tile.axes) for tile in tiles}
                return depth, arrays
            if depth <= LEAST_DEPTH:
                raise Declined(f"its tiles would take more than {MOST_BYTES >> 10} KB of shared memory")
            depth //= 2

    def declarations(self) -> Body:
        """OpenCL takes them only in a kernel's outermost scope."""
        body: list[ir.Stmt] = []
        for array in self.arrays:
            row = array.type.element if isinstance(array.type, Array) else None
            is_padded = isinstance(row, Array) and row.length % LEAST_DEPTH
            body += [
                ir.Declare(array),
                *[ir.Comment("// Padded against bank conflicts.", True)] * bool(is_padded),
            ]
        return tuple(body)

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
