"""Runs eight iterations of a sum's loop at once, with neighbouring ones in the halves of a half2.

dx = __hsub(x[lane], xi);                       dx = hsub(x, broadcast<8>(xi));
sum += (float)pull * (float)dx;        ->       pair = word_plus_products(pair, pull, dx);
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from halfconv.analysis.sums import half_summand
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, converted, number, read
from halfconv.ir.traverse import (
    assigned,
    changed,
    copied,
    declared,
    find,
    map_operands,
    reads,
    rewrite,
    substitution,
)
from halfconv.ir.types import BOOL, FLOAT, Pack, is_floating, is_narrow
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.widen import over_lanes

WIDTH = 8


def speculated(body: Body, sums: tuple[Symbol, ...]) -> Body:
    """With nothing but updates of sums under a test, where it is harmless to work out the rest anyway."""
    return tuple(new for stmt in body for new in _speculated(stmt, sums))


def _speculated(stmt: Stmt, sums: tuple[Symbol, ...]) -> Iterator[Stmt]:
    if isinstance(stmt, ir.Block):
        yield from speculated(stmt.body, sums)
        return
    if (
        not isinstance(stmt, ir.If)
        or code_of(stmt.otherwise)
        or not any(map(_is_wide, find(stmt.then, Expr)))
    ):
        yield stmt
        return
    inside = speculated(stmt.then, sums)
    if not all(map(_is_harmless, find(inside, Expr))) or assigned(inside) - {*sums, *declared(inside)}:
        yield stmt
        return
    taken = Symbol("taken", BOOL)
    yield ir.Declare(taken, stmt.condition)
    for one in inside:
        if not assigned(one).intersection(sums):
            yield one
        elif isinstance(one, ir.If) and not one.otherwise:
            yield changed(one, condition=ir.conjunction(read(taken), one.condition))
        else:
            yield ir.If(read(taken), (one,))


def paired_update(stmt: Stmt) -> tuple[ir.Assign, Expr] | None:
    """An update whose terms half may add up, and when it is made."""
    match stmt:
        case ir.Assign() if half_summand(stmt):
            return stmt, ir.TRUE
        case ir.If(test, [ir.Assign() as update], ()) if half_summand(update):
            return update, test
    return None


def _is_wide(expr: Expr) -> bool:
    return (
        isinstance(expr, ir.Call)
        and not expr.function
        and bool(expr.arguments)
        and all(is_narrow(argument.type) for argument in expr.arguments)
        and (is_narrow(expr.type) or expr.type == BOOL)
    )


def _is_harmless(expr: Expr) -> bool:
    """Whether a lane that would have skipped it may work it out."""
    return not divides_integers(expr) and not (isinstance(expr, ir.Call) and expr.function)


class Iterations:
    def __init__(self, lane: Symbol, pairs: Mapping[Symbol, ir.Load], sums: Mapping[Symbol, ir.Load]) -> None:
        """`pairs` and `sums` say where each of the author's sums is held."""
        self.lane, self.pairs, self.sums = lane, pairs, sums
        self.packs: dict[Symbol, Expr] = {}
        self.output: list[Stmt] = []

    def body(self, body: Body) -> Body:
        """`body` is one iteration, over `lane`."""
        if not self.pairs and not any(map(_is_wide, find(body, Expr))):
            return (over_lanes(self.lane, WIDTH, tuple(in_cells(stmt, self.sums) for stmt in body)),)
        for stmt in body:
            if isinstance(stmt, ir.Declare):
                pack = replace(stmt.symbol, type=Pack(stmt.symbol.type, WIDTH), const=False, spelling=None)
                value = stmt.value and self.as_pack(rewrite(stmt.value, substitution(self.packs)))
                self.output.append(ir.Declare(pack, value, span=stmt.span))
                self.packs[stmt.symbol] = ir.load(read(pack), read(self.lane))
            elif isinstance(stmt, ir.Comment):
                self.output.append(stmt)
            else:
                self.statement(stmt)
        return tuple(self.output)

    def statement(self, stmt: Stmt) -> None:
        found = paired_update(stmt)
        if found and found[0].symbol in self.pairs:
            self.add(*found)
        elif isinstance(stmt, ir.Assign) and isinstance(cell := self.packs.get(stmt.symbol), ir.Load):
            assert isinstance(cell.base, ir.Read)
            value = self.as_pack(rewrite(stmt.value, substitution(self.packs)))
            self.output.append(ir.Assign(cell.base.symbol, value, span=stmt.span))
        else:
            single = map_operands(in_cells(stmt, {**self.packs, **self.sums}), self.in_lane)
            self.output.append(over_lanes(self.lane, WIDTH, (single,)))

    def add(self, update: ir.Assign, test: Expr) -> None:
        found = half_summand(update)
        assert found
        summand, pair = found[1], self.pairs[update.symbol]
        factors = [self.as_pack(rewrite(one, substitution(self.packs))) for one in summand.factors]
        if summand.is_subtracted:
            factors[0] = ir.Helper("neg", (factors[0],), type=factors[0].type)
        if test != ir.TRUE:  # Both are cleared, since either may be infinite where the test fails.
            mask = self.as_pack(rewrite(test, substitution(self.packs)))
            zero = self.as_pack(converted(number(0.0, FLOAT), summand.factors[0].type))
            factors = [ir.Helper("select", (mask, one, zero), type=one.type) for one in factors]
        total = ir.Helper(
            "word_plus_products" if factors[1:] else "word_plus_terms", (pair, *factors), type=pair.type
        )
        self.output.append(ir.Store(pair.base, pair.index, total, span=update.span))

    def as_pack(self, expr: Expr) -> Expr:
        type_ = Pack(expr.type, WIDTH)
        if self.lane not in reads(expr):
            return ir.Helper("broadcast", (expr,), type=type_)
        if isinstance(expr, ir.Load) and expr.index == read(self.lane):
            return expr.base
        if isinstance(expr, ir.Call) and _is_wide(expr):
            return ir.Helper(expr.name, tuple(map(self.as_pack, expr.arguments)), type=type_)
        if isinstance(expr, ir.Convert) and is_narrow(expr.type) and expr.operand.type == FLOAT:
            return ir.Helper("rounded", (self.as_pack(expr.operand),), type=type_)
        value, pack = self.in_lane(expr), Symbol("result" if is_floating(expr.type) else "lanes", type_)
        self.output += (
            ir.Declare(pack),
            over_lanes(self.lane, WIDTH, (ir.Store(read(pack), read(self.lane), value),)),
        )
        return read(pack)

    def in_lane(self, expr: Expr) -> Expr:
        if not _is_wide(expr) or not all(map(_is_harmless, find(expr, Expr))) or self.lane not in reads(expr):
            return map_operands(expr, self.in_lane)
        value = self.as_pack(expr)
        self.output.append(ir.Declare(pack := Symbol("result", value.type, const=True), value))
        return ir.load(read(pack), read(self.lane))


def in_cells(stmt: Stmt, cells: Mapping[Symbol, Expr]) -> Stmt:
    """With an element of an array or a pack in place of each of those variables."""

    def rule(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.Assign) and isinstance(cell := cells.get(node.symbol), ir.Load):
            return ir.Store(
                copied(cell.base), copied(cell.index), node.value, span=node.span, sugar=node.sugar
            )
        return substitution(cells)(node)

    return rewrite(stmt, rule)
