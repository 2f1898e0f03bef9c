"""Ranges that one pass over a kernel cannot find: those of arrays, of sums of one sign, and of averages."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from halfconv.analysis.intervals import Interval
from halfconv.analysis.overlap import counter_of
from halfconv.analysis.polynomial import Polynomial, local_form
from halfconv.analysis.sums import Summand, summand_of
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import assigned, contains, declared, find, reads, walk
from halfconv.ir.types import FLOAT, is_integer

ROUNDS = 3  # Enough for a variance, which needs a mean, which may need an array.
ZERO = Interval(0, 0)


@dataclass(frozen=True)
class Accumulation:
    """An update of a sum that its loop only adds to."""

    update: ir.Assign
    summand: Summand
    loop: ir.Loop
    peers: int  # The loop's updates of that sum.


class Ranges:
    def __init__(self, function: Function, declared_ranges: Mapping[Symbol, Interval]) -> None:
        self.sums = {id(one.update.value): one for one in _accumulations(function)}
        self.averages: dict[int, Accumulation] = {}
        self._changing = assigned(function.body)
        self._given: dict[int, Interval] = {}
        self.flow = Values(function, declared_ranges)
        for _ in range(ROUNDS):
            found = {key: one for key, expr in self.flow.nodes.items() if (one := self._narrower(expr))}
            if not found:
                break
            self._given |= found
            self.flow = Values(function, declared_ranges, self._given)

    def term(self, total: Accumulation) -> Interval:
        summand = total.summand
        parts = [self.flow.range(one) for one in ([summand.product] if summand.product else summand.factors)]
        is_square = len(parts) == 2 and summand.factors[0] == summand.factors[1]
        term = reduce(Interval.__mul__, [one.magnitude for one in parts] if is_square else parts)
        return -term if summand.is_subtracted else term

    def source(self, expr: Expr) -> Expr:
        """Through the variables that have one value."""
        while isinstance(expr, ir.Read) and self.flow.is_set_in_body(expr):
            origins = self.flow.inputs(expr)
            if len(origins) != 1 or id(origins[0]) in self.sums or origins[0] is expr:
                break
            if isinstance(origins[0], ir.Read) and origins[0].symbol in self._changing - {expr.symbol}:
                return origins[0]  # Copies could go round a loop.
            if isinstance(origins[0], ir.Read) and origins[0].symbol is expr.symbol:
                break
            expr = origins[0]
        return expr

    def _narrower(self, expr: Expr) -> Interval | None:
        found = None
        if expr.type != FLOAT:
            return None
        if isinstance(expr, ir.Load):
            found = self._of_array(expr)
        elif isinstance(expr, ir.Read):
            found = self._of_sum(expr)
        elif isinstance(expr, ir.Binary) and (total := self._averaged(expr)):
            self.averages[id(expr)], found = total, self.term(total) | ZERO
        return found if found and self.flow.range(expr) not in found else None

    def _of_array(self, load: ir.Load) -> Interval | None:
        flow = self.flow
        arrays, contents = flow.buffers.of(load.base), flow.contents(load)
        unseen = {*flow.buffers.escaped, *flow.buffers.reinterpreted}
        unseen = unseen.union(*(flow.buffers.of(one.base) for one in find(flow.function.body, ir.Atomic)))
        is_own = all(
            one.space in ("local", "shared") and one not in flow.function.parameters for one in arrays
        )
        if not contents or not is_own or arrays & unseen or any(one.type != FLOAT for one in contents):
            return None
        return reduce(Interval.__or__, map(flow.range, contents), ZERO)  # Braces may leave zeros.

    def _of_sum(self, variable: ir.Read) -> Interval | None:
        origins = self.flow.inputs(variable)
        if not self.flow.is_set_in_body(variable) or not any(id(one) in self.sums for one in origins):
            return None

        def earlier(origin: Expr) -> list[Expr]:
            return self.flow.inputs(self.sums[id(origin)].summand.carried) if id(origin) in self.sums else []

        parts = self.flow.closure(origins, earlier)
        if not all(
            self.flow.is_set_in_body(self.sums[id(p)].summand.carried) for p in parts if id(p) in self.sums
        ):
            return None
        ranges = (
            self.term(self.sums[id(one)]) if id(one) in self.sums else self.flow.range(one) for one in parts
        )
        return Interval(0, math.inf) if all(one.low >= 0 for one in ranges) else None

    def _averaged(self, quotient: ir.Binary) -> Accumulation | None:
        """`sum / n` or `sum * (1.0f / n)`, after at most `n` terms from zero."""
        flow, count = self.flow, self.source(quotient.right)
        if quotient.op == "*" and isinstance(count, ir.Binary) and count.op == "/":
            count = self.source(count.right) if flow.range(count.left).point == 1 else count
        elif quotient.op != "/":
            return None
        total = self.source(quotient.left)
        if not (
            isinstance(count, ir.Convert) and is_integer(count.operand.type) and isinstance(total, ir.Read)
        ):
            return None
        match sorted(flow.inputs(total), key=lambda origin: id(origin) in self.sums):
            case [start, last] if id(last) in self.sums and flow.range(start) == ZERO:
                one = self.sums[id(last)]
            case _:
                return None
        is_once = one.peers == 1 and flow.depth[id(last)] == flow.depth[id(start)] + 1
        is_fresh = set(map(id, flow.inputs(one.summand.carried))) == {id(start), id(last)}
        is_whole = flow.is_set_in_body(total) and flow.is_set_in_body(one.summand.carried)
        if not (is_once and is_fresh and is_whole and self._has_trips(one.loop, count.operand)):
            return None
        return one

    def _has_trips(self, loop: ir.Loop, count: Expr) -> bool:
        counter = counter_of(loop)
        if not counter or counter.stride != 1 or reads(count) & self._changing or contains(count, ir.Load):
            return False
        return local_form(counter.last) - local_form(counter.first) + Polynomial.of(1) == local_form(count)


def _accumulations(function: Function) -> Iterator[Accumulation]:
    for loop in find(function.body, ir.Loop):
        inside = [*loop.body, loop.condition, *loop.step]
        summands = {id(stmt): summand for stmt in find(loop.body, ir.Assign) if (summand := summand_of(stmt))}
        carried = {id(summand.carried) for summand in summands.values()}
        excluded = {one.symbol for one in find(inside, ir.Read) if id(one) not in carried}
        excluded |= {one.symbol for one in find(inside, ir.Assign) if id(one) not in summands}
        excluded |= set(declared(loop.body))
        updated = [one.symbol for one in find(loop.body, ir.Assign)]
        for stmt in walk(loop.body, into_loops=False):
            if isinstance(stmt, ir.Assign) and id(stmt) in summands and stmt.symbol not in excluded:
                yield Accumulation(stmt, summands[id(stmt)], loop, updated.count(stmt.symbol))
