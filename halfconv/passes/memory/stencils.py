"""Recognises a stencil: over a box of rows and columns, each thread reads at fixed distances from its own.

    if (y > 0 && y < h - 1 && x > 0 && x < w - 1)        ->        rows [1, h - 1) and columns [1, w - 1)
      b[y * w + x] = a[(y - 1) * w + x] + a[y * w + x + 1];        of length w; a at (-1, 0) and (0, 1)

Every access is unconditional within the box, and the position is used for nothing else.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.analysis.streams import Streams, Transfer
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of, without_returns
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    conjuncts,
    contains,
    find,
    operands,
    reads,
    surely_loaded,
    walk,
)
from halfconv.ir.types import INT, Array, is_integer
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.unrolling import written_out
from halfconv.passes.throughout import MIRRORED
from halfconv.passes.widen import can_be_wide

ONE = Polynomial.of(1)
MOST_ROWS_AWAY = 4


@dataclass(frozen=True)
class Tap:
    """An access, at so many rows and columns from the element that the thread stores."""

    buffer: Symbol
    origin: Polynomial  # Where the array starts in its buffer.
    down: int
    along: int


@dataclass(frozen=True)
class Stencil:
    body: Body  # What a thread within the box does. It has no loop.
    taps: dict[int, Tap]  # By the `id` of each access that depends on the row and the column.
    length: Polynomial  # Of a row.
    rows: tuple[Polynomial, Polynomial]  # The first and the end, of the elements that are stored.
    columns: tuple[Polynomial, Polynomial]
    axes: tuple[str, str]  # Of the columns and of the rows.
    guards: tuple[Expr, ...]  # The author's tests of anything else.
    naturals: tuple[Polynomial, ...]  # All this holds if none of these is negative,
    bounded: tuple[Polynomial, ...]  # none of these is huge,
    macros: tuple[ir.Literal, ...]  # and these have the values that they have in this build.
    streams: Streams


def stencil_of(positions: Positions) -> Stencil:
    """Raises Declined."""
    function = positions.function
    if not positions.at.keys() >= {"x", "y"} or contains(function.body, ir.Atomic, ir.Report, ir.Foreign):
        raise Declined("it is no stencil over rows and columns")
    body, macros = written_out(without_returns(function.body))
    if contains(body, ir.Loop) or any(one.space != "local" for one in assigned(body)):
        raise Declined("it has a long loop, or changes a parameter")
    return _Reader(replace(positions, function=replace(function, body=body))).stencil(tuple(macros))


class _Reader:
    def __init__(self, positions: Positions) -> None:
        self.positions, self.body = positions, positions.function.body
        self.streams, self.buffers = Streams(positions.function), Buffers(positions.function)
        self.at = {axis: self.streams.know(symbol) for axis, symbol in positions.at.items()}
        self.plane = {self.at["x"], self.at["y"]}
        self.naturals: list[Polynomial] = []
        self.bounded: list[Polynomial] = []

    def stencil(self, macros: tuple[ir.Literal, ...]) -> Stencil:
        before, tests, inner = _opened(self.body)
        moving = {symbol for axis, symbol in self.positions.at.items() if axis != "z"}
        stores = [stmt for stmt in inner if isinstance(stmt, ir.Store)]
        if not stores or len(stores) != sum(1 for _ in find(self.body, ir.Store)):
            raise Declined("not every thread within its guard makes the same stores")
        index = self.place(stores[0])[1]
        axes = ("x", "y") if index.slope(self.at["x"]) == ONE else ("y", "x")
        length = index.slope(self.at[axes[1]])
        if not length or not length.terms or length.atoms & set(self.at.values()):
            raise Declined("it does not store along rows of one length")
        centre = self.tap(stores[0], axes, length)
        taps: dict[int, Tap] = {}
        for access in self.accesses(before, inner):
            tap = self.tap(access, axes, length)
            taps[id(access)] = replace(tap, down=tap.down - centre.down, along=tap.along - centre.along)
        self.check_order(inner, taps)
        spelt = [self.streams.spelt_out(test) for test in tests]
        own = [test for test in spelt if reads(test) & moving]
        rows, columns = (
            self.span(axis, own, Polynomial.of(shift))
            for axis, shift in ((axes[1], centre.down), (axes[0], centre.along))
        )
        guards = tuple(test for test in spelt if not reads(test) & moving)
        if any(one.space == "local" and one not in self.positions.at.values() for one in reads(guards)):
            raise Declined("its guard depends on a variable that changes")
        found = (*before, *inner), taps, length, rows, columns, axes, guards
        return Stencil(*found, tuple(self.naturals), tuple(self.bounded), macros, self.streams)

    def accesses(self, before: Body, inner: Body) -> Iterator[Transfer]:
        """Those that move with the thread. A thread outside the box works on whatever lies there."""
        statements = (*before, *inner)
        certain = {id(load) for stmt in statements for load in surely_loaded(stmt)}
        for node in walk(statements):
            if isinstance(node, ir.Load) and id(node) not in certain:
                raise Declined("it loads under a test of its own")
            if isinstance(node, ir.Call) and node.function and not _is_plain(node.function):
                raise Declined(f"{node.name} may not end for an element that is not to be worked out")
            if isinstance(node, ir.Call | ir.Helper) and any(map(is_address, operands(node))):
                raise Declined("it tests or passes on an address")
        for stmt in statements:
            for access in (*surely_loaded(stmt), *[stmt] * isinstance(stmt, ir.Store)):
                assert isinstance(access, ir.Load | ir.Store)
                where = [self.streams.spelt_out(one) for one in (access.base, access.index)]
                own = {
                    one for one in reads(where) if one.space == "local" and not isinstance(one.type, Array)
                }
                is_fixed = own <= {self.positions.at.get("z")} and not contains(where, ir.Load)
                if is_fixed and not self.buffers.of(access.base) & self.buffers.written:
                    continue
                if any(stmt is one for one in before):
                    raise Declined("it loads before its guard")
                yield access

    def place(self, access: Transfer) -> tuple[Symbol, Polynomial]:
        place = self.streams.place(access.base, access.index)
        if not place or not can_be_wide(access, self.buffers):
            raise Declined("an index is no plain sum of its row and its column")
        return place

    def tap(self, access: Transfer, axes: tuple[str, str], length: Polynomial) -> Tap:
        buffer, index = self.place(access)
        column, row = (Polynomial.of(self.at[axis]) for axis in axes)
        rest = index - column - row * length
        monomial, scale = max(length.terms, key=lambda term: len(term[0]))
        down = round(dict(rest.terms).get(monomial, 0) / scale)
        rest -= length * Polynomial.of(down)
        if rest.atoms & self.plane or abs(down) > MOST_ROWS_AWAY:
            raise Declined(f"{buffer.name} is not read at fixed distances from the element that is stored")
        return Tap(buffer, rest - Polynomial.of(rest.offset), down, rest.offset)

    def check_order(self, inner: Body, taps: dict[int, Tap]) -> None:
        """All loads will come first. So what is written may be read only before that, and at that element."""
        stored: dict[Symbol, Tap] = {}
        for stmt in reversed(inner):
            if isinstance(stmt, ir.Store):
                tap = taps[id(stmt)]
                if tap.buffer in stored or tap.down or tap.along:
                    raise Declined("its stores are not to one element of each buffer")
                stored[tap.buffer] = tap
            for tap in filter(None, (taps.get(id(load)) for load in find(stmt, ir.Load))):
                if tap.buffer in self.buffers.written and stored.get(tap.buffer) != tap:
                    raise Declined(f"it reads an element of {tap.buffer.name} that may have been written")
        touched = {one for one in self.buffers.read | self.buffers.written if one.space != "local"}
        for buffer in stored:
            if not all(one is buffer or one.restrict or buffer.restrict or one.const for one in touched):
                raise Declined(f"{buffer.name} may overlap another buffer")

    def span(self, axis: str, tests: list[Expr], shift: Polynomial) -> tuple[Polynomial, Polynomial]:
        """The first position that passes, and the end."""
        at, threads = self.at[axis], self.streams.form(ir.read(self.positions.threads[axis]))
        firsts, ends, holes = [Polynomial()], list[Polynomial](), list[Polynomial]()
        for op, bound in filter(None, (self.comparison(test, at) for test in tests)):
            found = holes if op == "!=" else ends if op[0] == "<" else firsts
            found.append(bound + ONE if op in ("<=", ">") else bound)
        first, end = self.tightest(firsts, 1), self.tightest([threads, *ends], -1)
        while edges := [hole for hole in holes if hole in (first, end - ONE)]:
            first, end = (first + ONE, end) if edges[0] == first else (first, end - ONE)
            holes = [hole for hole in holes if hole != edges[0]]
        if holes:
            raise Declined("its guard leaves out more than a border")
        self.bounded.append(threads)
        return first + shift, end + shift

    def tightest(self, bounds: list[Polynomial], sign: int) -> Polynomial:
        """Unless constants settle it, the last is taken to be, and the launcher checks that."""
        best = bounds[0]
        for other in bounds[1:]:
            gap = (other - best) * Polynomial.of(sign)
            if gap.constant is None:
                self.naturals.append(gap)
            best = best if (gap.constant or 0) < 0 else other
        return best

    def comparison(self, test: Expr, at: Atom) -> tuple[str, Polynomial] | None:
        """As `at OP bound`; None if it is about the other axis."""
        if (
            not isinstance(test, ir.Binary)
            or test.op not in MIRRORED.keys() - {"=="}
            or not is_integer(test.left.type)
        ):
            raise Declined("its guard is not a box")
        sides = self.streams.form(test.left), self.streams.form(test.right)
        gap = sides[0] - sides[1]
        if not gap.atoms <= self.streams.leaves.keys() or len(gap.atoms & set(self.at.values())) != 1:
            raise Declined("its guard is not a box")
        if at not in gap.atoms:
            return None
        slope = (gap.slope(at) or Polynomial()).constant
        if slope not in (1, -1):
            raise Declined("its guard is not a box")
        if test.left.type != INT:  # Below zero, a side would wrap.
            rests = [side - Polynomial.of(at) if at in side.atoms else side for side in sides]
            if any(at in rest.atoms or (rest.constant or 0) < 0 for rest in rests):
                raise Declined("its guard may wrap")
            self.naturals += rests
            self.bounded += rests
        bound = Polynomial.of(at) - gap * Polynomial.of(slope)
        return test.op if slope == 1 else MIRRORED[test.op], bound


def _opened(body: Body) -> tuple[Body, list[Expr], Body]:
    """What comes before the last guard, the tests of all guards, and what they guard."""
    last: Stmt | None = next(reversed(code_of(body)), None)
    if not isinstance(last, ir.If) or code_of(last.otherwise) or not contains(last, ir.Store):
        return (), [], body
    if contains(last.condition, ir.Load, ir.Call, ir.Helper) or divides_integers(last.condition):
        raise Declined("its guard is not a box")
    before, tests, inner = _opened(last.then)
    own = tuple(stmt for stmt in body if stmt is not last)
    return (*own, *before), [*conjuncts(last.condition), *tests], inner


def _is_plain(function: ir.Function) -> bool:
    inner = (call.function for call in find(function.body, ir.Call) if call.function)
    is_straight = not contains(function.body, ir.Loop, ir.Report, ir.Foreign, ir.Load, ir.Store)
    return is_straight and all(one is not function and _is_plain(one) for one in inner)
