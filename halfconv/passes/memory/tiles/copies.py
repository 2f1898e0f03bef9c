"""The statements in which a block copies its tiles, in the author's own terms.

    const int A_row = first_y + ty;
    const int A_k = first_k + tx;
    if (A_row < m && A_k < n) A_tile[ty][tx] = A[A_row * n + A_k];

Neighbouring threads take neighbouring elements, whichever threads will use them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, number, read
from halfconv.ir.traverse import (
    copied,
    find,
    map_bodies,
    map_operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    without_variables,
)
from halfconv.ir.types import BOOL, INT
from halfconv.passes.memory.tiles.choice import Tile
from halfconv.passes.memory.tiles.forms import Path, Values, all_of, is_total, simpler
from halfconv.passes.memory.tiles.layouts import Layout, counting, when
from halfconv.passes.vectors import row_of

Names = Mapping[Expr, Symbol]  # The variables that hold a closed form in every thread of the block.


@dataclass(frozen=True)
class Owner:
    """The position or the count for which an element is copied."""

    values: Values
    setup: Body = ()
    tests: Path = ()  # If there are any, they also keep the offset within the tile.


@dataclass(frozen=True)
class Side:
    """Of a tile."""

    count: int
    own: Expr  # The offset of the element that a thread uses.
    owner_at: Callable[[Expr], Owner]


@dataclass(frozen=True)
class Held:
    tile: Tile
    array: Symbol
    sides: tuple[Side, ...]

    def cell(self, offsets: Iterable[Expr]) -> ir.Load:
        *rows, last = map(copied, offsets)
        return ir.load(row_of(read(self.array), *rows) if rows else read(self.array), last)


def named(expr: Expr, names: Names) -> Expr:
    if expr in names:
        return read(names[expr])
    return map_operands(expr, lambda operand: named(operand, names))


def through_tiles(body: Body, held: Sequence[Held]) -> Body:
    """With each staged access made to its tile."""
    cells = {
        id(site.node): one.cell(side.own for side in one.sides) for one in held for site in one.tile.sites
    }

    def expression(expr: Expr) -> Expr:
        return (
            replace(cells[id(expr)], span=expr.span) if id(expr) in cells else map_operands(expr, expression)
        )

    def statement(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Store) and (place := cells.get(id(stmt))):
            return replace(
                stmt, base=place.base, index=place.index, value=expression(stmt.value), intrinsic=None
            )
        return map_bodies(map_operands(stmt, expression), lambda inner: tuple(map(statement, inner)))

    return tuple(map(statement, body))


class Copier:
    def __init__(self, layout: Layout, names: Names, known: Set[Expr]) -> None:
        """`known` are the tests that the whole block has passed."""
        self.layout, self.names, self.known = layout, names, known

    def copies(self, held: Sequence[Held], inwards: bool) -> Body:
        """A thread copies the same cells out as in, so no barrier need stand between the two."""
        alike: dict[object, list[Held]] = {}
        for one in held:
            if one.tile.loaded if inwards else one.tile.stored:
                alike.setdefault((one.tile.axes, one.tile.window), []).append(one)
        return tuple(stmt for group in alike.values() for stmt in self._sweep(group, inwards))

    def _sweep(self, group: list[Held], inwards: bool) -> Body:
        """Loops that take the block over tiles of one size. Compilers unroll them, so loads overlap."""
        layout, sides = self.layout, group[0].sides
        walks: list[tuple[str, Expr, int]]
        if len(sides) == 2:
            walks = [
                ("down", read(layout.ty), layout.shape.block[1]),
                ("across", read(layout.tx), layout.shape.block[0]),
            ]
        else:
            is_row = sides[0].count == layout.shape.block[0]
            walks = [("along", read(layout.tx) if is_row else layout.rank, layout.threads)]
        offsets: list[Expr] = []
        inside: list[Expr] = []
        owners = []
        loops = []
        for side, (name, start, step) in zip(sides, walks, strict=True):
            if side.count > step:
                loops.append((counter := Symbol(name, INT), side.count, step))
                start = binary("+", start, read(counter))
            owners.append(owner := side.owner_at(start))
            inside += owner.tests
            if side.count % step and not owner.tests:
                is_plain = len(sides) == 1 and side.count < step
                inside.append(
                    layout.among_first(side.count) if is_plain else binary("<", start, number(side.count))
                )
            offsets.append(start)
        moved = {axis: value for owner in owners for axis, value in owner.values.items()}
        setup = (stmt for owner in owners for stmt in owner.setup)
        body = *setup, *self._cells(group, offsets, moved, inside, inwards)
        for counter, count, step in reversed(loops):
            body = (counting(counter, number(0), number(count), step, body),)
        return body

    def _cells(
        self, group: list[Held], offsets: list[Expr], moved: Values, inside: list[Expr], inwards: bool
    ) -> Body:
        names = {one.tile.buffer.name for one in group}
        values = {symbol: value for one in group for symbol, value in one.tile.sites[0].values.items()}
        speller = _Speller(names.pop() if len(names) == 1 else "tile", moved, self.names, values)
        result: list[Stmt] = []
        for paths, alike in groupby(group, lambda one: one.tile.loaded if inwards else one.tile.stored):
            test = all_of([*map(copied, inside), *map(speller.spelt, self._tests(paths))])
            result += when(test, tuple(_copy(one, offsets, speller, inwards) for one in alike))
        return speller.declaring(tuple(result))

    def _tests(self, paths: Sequence[Path]) -> list[Expr]:
        """What the alternatives share comes first, and once."""
        shared = [test for test in paths[0] if is_total(test) and all(test in path for path in paths)]
        settled = {*self.known, *shared * (len(paths) > 1)}
        rests = [all_of(test for test in path if test not in settled) for path in paths]
        either = ir.TRUE if ir.TRUE in rests else reduce(lambda a, b: binary("||", a, b), rests)
        return [*(test for test in shared if test in settled - self.known), either]


def _copy(held: Held, offsets: list[Expr], speller: "_Speller", inwards: bool) -> ir.Store:
    place, closed = held.cell(offsets), held.tile.element
    element = ir.load(speller.spelt(closed.base), speller.spelt(closed.index), closed.span)
    hints = {getattr(site.node, "intrinsic", None) for site in held.tile.sites if site.writes != inwards}
    hint = hints.pop() if len(hints) == 1 else None
    if inwards:
        return ir.Store(place.base, place.index, replace(element, intrinsic=hint), span=element.span)
    return ir.Store(element.base, element.index, place, hint, span=element.span)


class _Speller:
    """Names the variables of the thread that an element is copied for after the author's."""

    def __init__(self, prefix: str, moved: Values, names: Names, values: Values) -> None:
        self.prefix, self.moved, self.names = prefix, moved, names
        self.authors = {value: symbol for symbol, value in reversed(list(values.items())) if symbol.authored}
        self._declarations: list[ir.Declare] = []
        self._copies: dict[Expr, Symbol] = {}

    def spelt(self, expr: Expr) -> Expr:
        if reads(expr).isdisjoint(self.moved):
            return named(expr, self.names)
        like = self.authors.get(expr) or (expr.symbol if isinstance(expr, ir.Read) else None)
        if not like or not is_total(expr) or expr.type == BOOL:
            return map_operands(expr, self.spelt)
        if expr not in self._copies:
            value = self.moved[expr.symbol] if isinstance(expr, ir.Read) else map_operands(expr, self.spelt)
            name = f"{self.prefix}_{like.name if like.authored else like.name.removeprefix('at_')}"
            self._copies[expr] = Symbol(name, like.type, const=True, spelling=like.spelling)
            self._declarations.append(ir.Declare(self._copies[expr], value))
        return read(self._copies[expr])

    def declaring(self, body: Body) -> Body:
        """A position or a count that the author has no name for needs none if it is used once."""
        body = *self._declarations, *body
        uses = Counter(node.symbol for node in find(body, ir.Read))
        unnamed = {symbol for expr, symbol in self._copies.items() if expr not in self.authors}
        once = {
            one.symbol: one.value
            for one in self._declarations
            if one.value and one.symbol in unnamed and uses[one.symbol] == 1
        }
        body = rewrite_body(without_variables(body, set(once)), substitution(once))
        return tuple(rewrite(stmt, simpler) for stmt in body)
