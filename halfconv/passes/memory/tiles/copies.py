"""The statements in which a block copies a tile, in the author's own terms.

    const int A_row = first_y + ty;
    const int A_k = first_k + tx;
    if (A_row < m && A_k < n) A_tile[ty][tx] = A[A_row * n + A_k];

Neighbouring threads take neighbouring elements, whichever threads will use them.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, number, read
from halfconv.ir.traverse import copied, map_operands, reads
from halfconv.ir.types import BOOL, INT
from halfconv.passes.memory.tiles.choice import Tile
from halfconv.passes.memory.tiles.forms import Path, Values, is_total, simplified
from halfconv.passes.memory.tiles.layouts import Layout, counting, when
from halfconv.passes.vectors import row_of

Names = Mapping[Expr, Symbol]  # The variables that hold a closed form in every thread of the block.


@dataclass(frozen=True)
class Axis:
    count: int
    own: Expr  # The offset of the element that a thread uses.
    at: Callable[[Expr], Expr]  # What the axis's symbol stands for at an offset.


def named(expr: Expr, names: Names) -> Expr:
    if expr in names:
        return read(names[expr])
    return map_operands(expr, lambda operand: named(operand, names))


def cell(array: Symbol, offsets: Sequence[Expr]) -> ir.Load:
    *rows, last = map(copied, offsets)
    return ir.load(reduce(row_of, rows, read(array)), last)


class Copier:
    def __init__(self, layout: Layout, axes: Mapping[Symbol, Axis], names: Names, known: Set[Expr]) -> None:
        """`known` are the tests that the whole block has passed."""
        self.layout, self.axes, self.names, self.known = layout, axes, names, known

    def copy(self, tile: Tile, array: Symbol, inwards: bool) -> Body:
        paths = tile.loaded if inwards else tile.stored
        if not paths:
            return ()
        layout, counts = self.layout, [self.axes[axis].count for axis in tile.axes]
        if len(counts) == 2:
            starts, steps = [read(layout.ty), read(layout.tx)], layout.shape.block[::-1]
        else:
            starts, steps = (
                [read(layout.tx) if counts[0] == layout.shape.block[0] else layout.rank],
                (layout.threads,),
            )
        counters = [Symbol(name, INT) for name in ("row", "column")[-len(counts) :]]
        ranges = list(zip(counters, starts, counts, steps, strict=True))
        offsets = [read(counter) if count > step else start for counter, start, count, step in ranges]
        body = self._one(tile, cell(array, offsets), offsets, paths, inwards)
        for counter, start, count, step in reversed(ranges):
            if count > step:
                body = (counting(counter, start, number(count), step, body),)
            elif count < step:
                is_inside = (
                    layout.among_first(count) if len(counts) == 1 else binary("<", start, number(count))
                )
                body = when(is_inside, body)
        return body

    def _one(
        self, tile: Tile, place: ir.Load, offsets: list[Expr], paths: Sequence[Path], inwards: bool
    ) -> Body:
        moved = {
            axis: self.axes[axis].at(offset)
            for axis, offset in zip(tile.axes, offsets, strict=True)
            if offset != self.axes[axis].own
            or (self.layout.takes_turns and axis is not next(iter(self.layout.ranges)))
        }
        speller = _Speller(tile.buffer.name, moved, self.names, tile.sites[0].values)
        tests = (
            reduce(ir.conjunction, (speller.spelt(test) for test in path if test not in self.known), ir.TRUE)
            for path in paths
        )
        test = reduce(lambda a, b: ir.TRUE if ir.TRUE in (a, b) else binary("||", a, b), tests)
        element = ir.load(
            speller.spelt(tile.element.base), speller.spelt(tile.element.index), tile.element.span
        )
        intrinsics = {getattr(site.node, "intrinsic", None) for site in tile.sites if site.writes != inwards}
        intrinsic = intrinsics.pop() if len(intrinsics) == 1 else None
        if inwards:
            copy = ir.Store(place.base, place.index, replace(element, intrinsic=intrinsic), span=element.span)
        else:
            copy = ir.Store(element.base, element.index, place, intrinsic, span=element.span)
        return *speller.declarations, *when(test, (copy,))


class _Speller:
    """Gives the variables of the thread that an element is copied for the names of the author's."""

    def __init__(self, prefix: str, moved: Values, names: Names, values: Values) -> None:
        self.prefix, self.moved, self.names = prefix.replace(".", "_"), moved, names
        self.authors = {value: symbol for symbol, value in reversed(list(values.items())) if symbol.authored}
        self.declarations: list[Stmt] = []
        self._copies: dict[Expr, Symbol] = {}

    def spelt(self, expr: Expr) -> Expr:
        if reads(expr).isdisjoint(self.moved):
            return named(expr, self.names)
        if expr not in self.authors or not is_total(expr) or expr.type == BOOL:
            return self._parts(expr)
        if expr not in self._copies:
            value, like = simplified(self._parts(expr)), self.authors[expr]
            name = f"{self.prefix}_{like.name}"
            self._copies[expr] = Symbol(name, like.type, const=True, spelling=like.spelling)
            self.declarations.append(ir.Declare(self._copies[expr], value))
        return read(self._copies[expr])

    def _parts(self, expr: Expr) -> Expr:
        return (
            copied(self.moved[expr.symbol]) if isinstance(expr, ir.Read) else map_operands(expr, self.spelt)
        )
