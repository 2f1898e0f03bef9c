"""Runs the author's threads on one part of a tile, with the finished sum in place of her loop.

    if (row < m && col < n) {                  for (lane = 0; lane < 8; ++lane) {
      for (...) sum += ...;            ->        sum = products[lane];
      C[row * n + col] = sum;                    C_lanes[lane] = sum;
    }                                          }
                                               store(&C[row * n + first], C_lanes);

That is for a part whose threads all reach the loop, and whose rows are aligned. In any other, neighbouring
threads take neighbouring elements, one at a time, and at the edges they keep the author's own tests.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.polynomial import Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import (
    changed,
    copied_body,
    declared,
    map_bodies,
    map_operands,
    reads,
    rewrite_body,
    walk,
)
from halfconv.ir.types import BOOL, FLOAT, INT, UNSIGNED, VOID, Pack, is_narrow
from halfconv.passes.memory.products.axes import Axes
from halfconv.passes.memory.products.shapes import PART, Product, slope_of
from halfconv.passes.memory.products.sizes import spelt
from halfconv.passes.memory.products.terms import Sum
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Path,
    Site,
    Values,
    all_of,
    bound,
    offset_form,
    simpler,
    simplified,
)
from halfconv.passes.memory.tiles.guards import tidied

THREADS, PITCH, LANES = 128, 72, 8  # As emit/kernel_helpers has them.


@dataclass(frozen=True)
class Part:
    sums: Symbol
    thread: Symbol
    firsts: dict[Symbol, Symbol]  # Its least row and column, by position.
    counts: dict[Symbol, Symbol]  # How many rows and columns of the launch reach the loop.


@dataclass(frozen=True)
class _Run:
    """The accesses to one element, which is next to that of the next lane."""

    element: ir.Load
    sites: list[Site]
    pitch: Expr


def counting(counter: Symbol, end: Expr, body: Body, pragma: str = "unroll") -> ir.Loop:
    step = ir.Assign(counter, binary("+", read(counter), number(1)), sugar="++x")
    test = binary("<", read(counter), end)
    return ir.Loop((ir.Declare(counter, number(0)),), test, body, (step,), pragma=pragma)


def signed(op: str, left: Expr, right: Expr | int) -> Expr:
    return binary(
        op, converted(left, INT), number(right) if isinstance(right, int) else converted(right, INT)
    )


def _as_signed(body: Body, symbols: dict[Symbol, Symbol]) -> Body:
    def rule(node: Node) -> Node:
        if isinstance(node, ir.Read) and node.symbol in symbols:
            return converted(read(symbols[node.symbol]), node.type)
        is_twice = isinstance(node, ir.Convert) and isinstance(node.operand, ir.Convert)
        return simpler(node) if is_twice else node

    return rewrite_body(body, rule)


class Epilogue:
    def __init__(self, space: Axes, loop: ir.Loop, path: Path, total: Sum, product: Product) -> None:
        self.space, self.loop, self.path, self.total, self.product = space, loop, path, total, product
        self.forms = Forms(space.function)
        self.row, self.column = product.rows.at, product.columns.at

    def statements(self, part: Part) -> Body:
        body, launched = self.space.function.body, all_of(self.space.launched)
        guarded = self.one_at_a_time(part, body if launched == ir.TRUE else (ir.If(launched, body),))
        straight = tuple(self.past_tests(body, self.space.values))
        if (wide := self.by_lanes(part, straight)) is None:
            return guarded
        whole = ir.If(*wide, self.one_at_a_time(part, straight))
        return (ir.If(ir.negation(all_of(self.is_whole(part))), guarded, (whole,)),)

    def with_sum(self, body: Body, value: Expr) -> Body:
        update = replace(self.total.update(value), span=self.loop.span)
        return tuple(
            update if stmt is self.loop else map_bodies(stmt, lambda inner: self.with_sum(inner, value))
            for stmt in body
        )

    def turns(self, part: Part, width: int, body: Body, cell: Symbol, column: Symbol) -> ir.Loop:
        """Each thread takes `width` columns from `column` on, in every so many rows."""
        turn, across, own_row = Symbol("turn", INT), PART // width, Symbol("own_row", INT, const=True)
        down, along = (signed(op, read(part.thread), across) for op in "/%")
        along = simplified(signed("*", along, width))
        # Compilers step through addresses only where the arithmetic is signed.
        row, first = (replace(one, type=INT) for one in (self.row, column))
        start = (
            ir.Declare(own_row, signed("+", signed("*", read(turn), THREADS // across), down)),
            ir.Declare(row, signed("+", read(part.firsts[self.row]), read(own_row))),
            ir.Declare(first, signed("+", read(part.firsts[self.column]), along)),
            ir.Declare(cell, signed("+", signed("*", read(own_row), PITCH), along)),
        )
        body = tidied(copied_body((*start, *_as_signed(body, {self.row: row, column: first}))))
        return counting(turn, number(PART * across // THREADS), body, "unroll" if width > 1 else "unroll 8")

    def one_at_a_time(self, part: Part, body: Body) -> Body:
        cell = Symbol("cell", INT, const=True)
        body = self.with_sum(body, ir.load(read(part.sums), read(cell)))
        return (self.turns(part, 1, body, cell, self.column),)

    def by_lanes(self, part: Part, body: Body) -> tuple[Expr, Body] | None:
        """The test for it, and its code. None if a store would be scattered."""
        lane, cell = Symbol("lane", INT), Symbol("cell", INT, const=True)
        first = Symbol("first_of_lanes", INT, const=True)
        products = Symbol("products", Pack(FLOAT, LANES), const=True)
        body = copied_body(self.with_sum(body, ir.load(read(products), read(lane))))
        if (runs := self.runs(body)) is None:
            return None
        source = ir.address(read(part.sums), read(cell))
        before: list[Stmt] = [ir.Declare(products, ir.Helper("load", (source,), type=products.type))]
        after: list[Stmt] = []
        packs: dict[int, Symbol] = {}
        for run in runs:
            address = _address(run.element, {self.column: converted(read(first), UNSIGNED)})
            pack = self.pack_for(run)
            packs |= {id(site.node): pack for site in run.sites}
            is_read = not all(site.writes for site in run.sites)
            before.append(
                ir.Declare(pack, ir.Helper("load", (address,), type=pack.type) if is_read else None)
            )
            if any(site.writes for site in run.sites):
                stored = Pack(run.element.type, LANES)
                value = (
                    read(pack) if pack.type == stored else ir.Helper("rounded", (read(pack),), type=stored)
                )
                after.append(ir.Evaluate(ir.Helper("store", (address, value), type=VOID)))
        own = ir.Declare(self.column, converted(signed("+", read(first), read(lane)), UNSIGNED))
        lanes = counting(lane, number(LANES), (own, *(_in_packs(stmt, packs, lane) for stmt in body)))
        corner = {at: converted(read(least), UNSIGNED) for at, least in part.firsts.items()}
        aligned = (
            ir.Helper("rows_aligned", (_address(run.element, corner), run.pitch), type=BOOL) for run in runs
        )
        test = all_of(dict.fromkeys(aligned))
        return test, (self.turns(part, LANES, (*before, lanes, *after), cell, first),)

    def is_whole(self, part: Part) -> Iterator[Expr]:
        yield from self.product.shared_tests
        for at, count in part.counts.items():
            yield signed("<=", signed("+", read(part.firsts[at]), PART), read(count))
        if self.product.triangle:
            yield binary("<", *(read(part.firsts[at]) for at in self.product.triangle))

    def past_tests(self, body: Body, values: Values) -> Iterator[Stmt]:
        """As it is for a thread that reaches the loop."""
        for stmt in body:
            sides = ((stmt.then, True), (stmt.otherwise, False)) if isinstance(stmt, ir.If) else ()
            for side, holds in sides:
                assert isinstance(stmt, ir.If)
                if set(self.forms.tests(stmt.condition, holds, values)) <= set(self.path):
                    inner = tuple(self.past_tests(side, values))
                    others = {one.name for one in declared(other for other in body if other is not stmt)}
                    is_apart = stmt is body[-1] and not others & {one.name for one in declared(inner)}
                    yield from inner if is_apart or not declared(inner) else [ir.Block(inner)]
                    break
            else:
                if isinstance(stmt, ir.Block):
                    yield changed(stmt, body=tuple(self.past_tests(stmt.body, values)))
                else:
                    yield stmt
            values = self.forms.after(stmt, values)

    def runs(self, body: Body) -> list[_Run] | None:
        buffers = self.forms.buffers
        groups = defaultdict[tuple[frozenset[Symbol], Polynomial | None], list[Site]](list)
        for site in self.forms.sites(body, self.space.values, ()):
            reached = frozenset(buffers.of(site.node.base))
            if any(one.space != "local" for one in reached) or (site.writes and not reached):
                groups[reached, offset_form(site.element) if site.element else None].append(site)
        runs: list[_Run] = []
        for (reached, _), sites in groups.items():
            others = [other for (other, _), rest in groups.items() if rest is not sites]
            if not any(site.writes for site in sites):
                is_steady = not self.forms.may_overlap(reached, buffers.written)
                runs += filter(None, [self.run(sites)] * is_steady)
            elif (run := self.run(sites)) and not self.forms.may_overlap(reached, set().union(*others)):
                runs.append(run)
            else:
                return None
        return runs if not buffers.escaped and not self.forms.written_in(_foreign(body)) else None

    def run(self, sites: list[Site]) -> _Run | None:
        """Every lane must be sure to make the access that stands for them all."""
        element, writes = sites[0].element, any(site.writes for site in sites)
        is_sure = any(not site.path and site.writes == writes for site in sites)
        is_plain = not any(isinstance(site.node, ir.Atomic) or site.node.intrinsic for site in sites)
        if (
            not element
            or not is_sure
            or not is_plain
            or not (element.type == FLOAT or is_narrow(element.type))
        ):
            return None
        if any(site.element and site.element.type != element.type for site in sites):
            return None
        along, down = slope_of(element, self.column), slope_of(element, self.row)
        if not along or along.constant != 1 or down is None:
            return None
        pitch = spelt(down, element)
        return None if self.column in reads(pitch) else _Run(element, sites, pitch)

    def pack_for(self, run: _Run) -> Symbol:
        """Floats, if they can be rounded in pairs."""
        is_rounded = is_narrow(run.element.type) and all(_unrounded(site.node) for site in run.sites)
        name = min(one.name for one in self.forms.buffers.of(run.sites[0].node.base))
        is_fixed = not any(site.writes for site in run.sites)
        return Symbol(f"{name}_lanes", Pack(FLOAT if is_rounded else run.element.type, LANES), const=is_fixed)


def _foreign(body: Body) -> list[Node]:
    return [node for node in walk(body) if isinstance(node, ir.Foreign)]


def _address(element: ir.Load, values: Values) -> Expr:
    return ir.address(bound(element.base, values), bound(element.index, values))


def _unrounded(node: Node) -> Expr | None:
    value = node.value if isinstance(node, ir.Store) else None
    return value.operand if isinstance(value, ir.Convert) and value.operand.type == FLOAT else None


def _in_packs(stmt: Stmt, packs: dict[int, Symbol], lane: Symbol) -> Stmt:
    def expression(expr: Expr) -> Expr:
        return (
            ir.load(read(packs[id(expr)]), read(lane))
            if id(expr) in packs
            else map_operands(expr, expression)
        )

    if isinstance(stmt, ir.Store) and (pack := packs.get(id(stmt))):
        value = stmt.value if pack.type == Pack(stmt.value.type, LANES) else _unrounded(stmt)
        assert value
        return ir.Store(read(pack), read(lane), expression(value), span=stmt.span, sugar=stmt.sugar)
    return map_bodies(
        map_operands(stmt, expression), lambda body: tuple(_in_packs(one, packs, lane) for one in body)
    )
