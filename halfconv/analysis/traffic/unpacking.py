"""Writes a packed thread as plain code, whose addresses can be worked out.

    for (lane...) in[lane] = i + lane < n;      ->      in_0 = i + 0 < n; in_1 = i + 1 < n; ...
    load_masked(&x[i], in)                              all && aligned ? wide : {in_0 ? x[i] : 0, ...}

It follows emit/kernel_helpers. Packs of floats stay as they are, since they steer nothing that can be known.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.traffic.redundancy import WIDEST_ACCESS, lanes_of
from halfconv.analysis.traffic.rows import spelt_out
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, number
from halfconv.ir.traverse import contains, copied, map_bodies, map_operands, rewrite_body, substitution
from halfconv.ir.types import BOOL, LONG, Pack, Pointer, element_of, is_index

_LOADS = ("load", "load_any", "load_masked", "load_lanes", "load_members")
_STORES = ("store", "store_any", "store_masked", "store_lanes", "store_members")


def unpacked(body: Body) -> Body:
    return _Unpacker().body(body)


def _is_lane(counter: Symbol) -> bool:
    return counter.name == "lane" and counter.span is None


def _steers(type_: Any) -> bool:
    return isinstance(type_, Pack) and (type_.element == BOOL or is_index(type_.element))


class _Unpacker:
    def __init__(self) -> None:
        self.variables: dict[tuple[Symbol, int], Symbol] = {}

    def body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self.statement(stmt))

    def statement(self, stmt: Stmt) -> Iterator[Stmt]:
        match stmt:
            case ir.Loop((ir.Declare(lane),), ir.Binary("<", _, ir.Literal(int(count))), body) if _is_lane(
                lane
            ):
                for position in range(count):
                    own = self.body(rewrite_body(body, substitution({lane: number(position)})))
                    skips = contains(own, ir.Continue, into_loops=False)
                    yield ir.Loop((), ir.FALSE, own, tests_first=False) if skips else ir.Block(own)
            case ir.Declare(symbol, value) | ir.Assign(symbol, value) if _steers(symbol.type):
                if value and contains(value, ir.Helper):  # For the sake of its loads.
                    yield ir.Evaluate(ir.Helper("used", (self.expression(value),), type=value.type))
                for position in range(lanes_of(symbol.type)):
                    variable = self.variable(symbol, position)
                    yield type(stmt)(variable, self.lane(value, position)) if value else ir.Declare(variable)
            case ir.Store(ir.Read(symbol), ir.Literal(int(position)), value) if _steers(symbol.type):
                yield ir.Assign(self.variable(symbol, position), self.expression(value))
            case ir.Evaluate(ir.Helper(name, (to, value, *mask))) if name in _STORES:
                to, held = self.expression(to), Symbol("stored", value.type)
                yield ir.Declare(held, self.expression(value))
                wide = ir.Store(to, number(0), ir.read(held), span=stmt.span)
                each = tuple(
                    ir.If(test, (ir.Store(copied(at), number(0), ir.load(ir.read(held), number(0))),))
                    for test, at in self.parts(name, to, mask, value.type)
                )
                yield wide if name == "store" else ir.If(self.is_wide(to, mask, value.type), (wide,), each)
            case _:
                yield map_bodies(map_operands(stmt, self.expression), self.body)

    def variable(self, pack: Symbol, position: int) -> Symbol:
        return self.variables.setdefault(
            (pack, position), Symbol(f"{pack.name}_{position}", element_of(pack.type))
        )

    def lane(self, pack: Expr, position: int) -> Expr:
        type_ = element_of(pack.type)
        match pack:
            case ir.Read(symbol):
                return ir.read(self.variable(symbol, position))
            case ir.Aggregate(items):
                return self.expression(items[position]) if items else number(0, type_)
            case ir.Helper("broadcast", (value,)):
                return self.expression(copied(value))
        return ir.Foreign("", type=type_, effects="none")

    def tests(self, mask: list[Expr], pack: Any) -> list[Expr]:
        return [self.lane(mask[0], position) if mask else ir.TRUE for position in range(lanes_of(pack))]

    def parts(self, name: str, start: Expr, mask: list[Expr], pack: Any) -> Iterator[tuple[Expr, Expr]]:
        """When each access of a pack that is not moved whole happens, and where it starts."""
        size, count = element_bytes(start.type), lanes_of(pack)
        if not name.endswith("_any") or size not in (2, 4) or size * count % WIDEST_ACCESS:
            yield from ((test, ir.address(start, number(k))) for k, test in enumerate(self.tests(mask, pack)))
            return

        def bit(value: Expr, mask: int) -> Expr:
            return binary("&", value, number(mask, LONG))

        place = ir.Helper("trusted", (copied(start),), type=LONG)
        odd, step = bit(place, 2), number(size, LONG)
        lead = bit(binary("+", place, odd), 4)
        two, one = (
            binary("+", odd, lead),
            binary("-", binary("+", odd, number(8, LONG)), binary("+", lead, lead)),
        )
        ends: list[tuple[Expr, Expr]] = [
            (ir.TRUE, two),
            (ir.TRUE, one),
            (ir.TRUE, binary("+", odd, number(12, LONG))),
        ]
        ends += [(binary("!=", odd, number(0, LONG)), number(0, LONG))] * (size == 2)
        for part in range(0, size * count, WIDEST_ACCESS):
            for test, offset in ends:
                yield test, ir.address(start, binary("/", binary("+", offset, number(part, LONG)), step))

    def is_wide(self, address: Expr, mask: list[Expr], pack: Any) -> Expr:
        size = min(lanes_of(pack) * element_bytes(address.type), WIDEST_ACCESS)
        rest = binary("&", ir.Helper("trusted", (copied(address),), type=LONG), number(size - 1, LONG))
        return reduce(ir.conjunction, [binary("==", rest, number(0, LONG)), *self.tests(mask, pack)])

    def expression(self, expr: Expr) -> Expr:
        match expr:
            case ir.Load(ir.Read(symbol), ir.Literal(int(position))) if _steers(symbol.type):
                return ir.read(self.variable(symbol, position))
            case ir.Helper("any" | "all" as name, (pack,)):
                op = "||" if name == "any" else "&&"
                return reduce(lambda a, b: binary(op, a, b), self.tests([pack], pack.type))
            case ir.Helper("load_inner", (start, is_inner)):
                whole = self.expression(replace(expr, name="load_any", arguments=(start,)))
                start, last = self.expression(start), lanes_of(expr.type) - 1
                ends = tuple(ir.load(copied(start), number(k), expr.span) for k in (0, last))
                crosses = binary("&&", copied(is_inner), ir.negation(self.is_wide(start, [], expr.type)))
                return ir.Select(crosses, ir.Aggregate(ends, type=expr.type), whole, type=expr.type)
            case ir.Helper(name, (start, *mask)) if name in _LOADS:
                start = self.expression(start)
                wide = ir.Load(start, number(0), type=expr.type, span=expr.span)
                loads = (
                    ir.Select(
                        test,
                        one := ir.load(copied(at), number(0), expr.span),
                        number(0, one.type),
                        type=one.type,
                    )
                    for test, at in self.parts(name, start, mask, expr.type)
                )
                each = ir.Aggregate(tuple(loads), type=expr.type)
                return (
                    wide
                    if name == "load"
                    else ir.Select(self.is_wide(start, mask, expr.type), wide, each, type=expr.type)
                )
            case ir.Helper("shifted", (ir.Literal(int(gap)), held, start)):
                lacking = (k for k in range(lanes_of(expr.type)) if not 0 <= k + gap < lanes_of(expr.type))
                # The compiler does not see that these repeat the loads of another pack.
                opaque = Pointer(element_of(start.type), volatile=True)
                start = ir.Convert(self.expression(start), type=opaque)
                fresh = (ir.load(copied(start), number(k), expr.span) for k in lacking)
                return ir.Aggregate((held, *fresh), type=expr.type)
        return map_operands(spelt_out(expr), self.expression)
