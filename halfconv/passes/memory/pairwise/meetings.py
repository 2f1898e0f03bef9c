"""Reads a loop as the meeting of what each thread brings with what all threads walk along.

for (j = 0; j < n; j++)               sources:  x[j], mass[j]
  sum += mass[j] * f(x[j] - xi);      own:      xi
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import partial

from halfconv.analysis.inductions import steps_of
from halfconv.analysis.liveness import Liveness
from halfconv.analysis.sums import summand_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, read
from halfconv.ir.traverse import (
    assigned,
    changed,
    contains,
    declared,
    defined,
    find,
    map_operands,
    operands,
    reads,
    walk,
)
from halfconv.ir.types import Scalar
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.pairwise.relays import without_relays
from halfconv.passes.memory.tiles.forms import Forms, Values, is_wide, plain_value, unconverted, without
from halfconv.passes.memory.tiles.guards import tidied

MOST_SUMS, MOST_VALUES, MOST_NODES = 6, 8, 400
_UNCOUNTED = "its loop does not count up by one, alike in all threads"
_UNSHARED = "its loop reads elements that are not the same for all threads, or that a thread may skip"


@dataclass(frozen=True)
class Meeting:
    counter: Symbol
    first: Expr
    end: Expr
    body: Body  # It reads nothing but parameters, its own variables, the counter, and the symbols below.
    sources: dict[Symbol, Expr]  # Over the counter and parameters.
    own: dict[Symbol, Expr]  # Over what is in scope before the loop.
    sums: tuple[Symbol, ...]


def meeting_of(loop: ir.Loop, values: Values, at: Symbol, forms: Forms, live: Liveness) -> Meeting:
    """`values` hold before the loop. Raises Declined."""
    kinds = ir.Store, ir.Atomic, ir.Report, ir.Evaluate, ir.Loop, ir.Break, ir.Helper, ir.Foreign
    if contains(loop.body, *kinds) or sum(1 for _ in walk(loop.body)) > MOST_NODES:
        raise Declined("its loop does more than a little arithmetic")
    counter, first, end = _count(loop, values, at, forms)
    outliving = live.after[id(loop)]
    carried = live.into(loop.body) | outliving
    loop = replace(loop, body=without_relays(loop.body, carried))
    targets = dict.fromkeys(stmt.symbol for stmt in find(loop.body, ir.Assign))
    outer = [one for one in targets if one not in declared(loop.body)]
    sums = tuple(one for one in outer if one in carried)
    updates = [stmt for stmt in find(loop.body, ir.Assign) if stmt.symbol in sums]
    uses = Counter(one.symbol for one in find(loop.body, ir.Read) if one.symbol in sums)
    is_summed = all(map(summand_of, updates)) and uses == Counter(stmt.symbol for stmt in updates)
    is_private = all(one.space == "local" for one in outer) and counter not in outliving
    if not is_summed or not is_private or not 0 < len(sums) <= MOST_SUMS:
        raise Declined("its loop leaves something other than a few float sums")
    reader = _Reader(loop, counter, at, forms)
    inside = {**without(values, defined(loop)), counter: read(counter)}
    reader.note_sure(loop.body, inside)
    temporaries = (ir.Declare(one) for one in outer if one not in sums)
    body = tidied((*temporaries, *reader.body(loop.body, inside)))
    if any(not isinstance(one.type, Scalar) for one in declared(body)) or contains(body, ir.Load):
        raise Declined(_UNSHARED)
    sources, own = (
        {symbol: value for value, symbol in found.items() if symbol in reads(body)}
        for found in (reader.sources, reader.own)
    )
    if not sources or not own or max(len(sources), len(own)) > MOST_VALUES:
        raise Declined("its threads do not each bring a few values to a few shared elements")
    return Meeting(counter, first, end, body, sources, own, sums)


def _count(loop: ir.Loop, values: Values, at: Symbol, forms: Forms) -> tuple[Symbol, Expr, Expr]:
    match loop:
        case ir.Loop(
            [ir.Declare(counter, Expr() as start) | ir.Assign(counter, start)], ir.Binary("<", left, right)
        ):
            step = steps_of(loop).get(counter)
        case _:
            raise Declined(_UNCOUNTED)
    first, end = forms.closed(start, values), forms.closed(right, without(values, defined(loop)))
    is_plain = is_wide(read(counter)) and unconverted(left) == read(counter) and len(loop.step) == 1
    if not is_plain or not step or plain_value(unconverted(step)) != 1 or assigned(loop.step) != {counter}:
        raise Declined(_UNCOUNTED)
    if not first or not end or at in reads((first, end)):
        raise Declined(_UNCOUNTED)
    return counter, first, end


def _always_evaluated(node: ir.Node) -> Iterator[Expr]:
    for part in operands(node)[: 1 if isinstance(node, Expr) and ir.short_circuits(node) else None]:
        yield part
        yield from _always_evaluated(part)


class _Reader:
    def __init__(self, loop: ir.Loop, counter: Symbol, at: Symbol, forms: Forms) -> None:
        self.counter, self.at, self.forms, self.changing = counter, at, forms, defined(loop)
        self.sources: dict[Expr, Symbol] = {}
        self.own: dict[Expr, Symbol] = {}
        self.sure: set[Expr] = set()  # The elements that the launch is sure to read, for every count.
        self.evaluated = {id(one) for stmt in loop.body for one in _always_evaluated(stmt)}

    def note_sure(self, body: Body, values: Values) -> None:
        for site in self.forms.sites(body, values, ()):
            assert isinstance(site.node, ir.Load)
            if all(map(self.is_other, site.path)):
                self.sure.add(site.element or site.node)

    def is_other(self, test: Expr) -> bool:
        """`j != i`, which for each `j` some thread passes, and for each thread some `j`."""
        if not isinstance(test, ir.Binary) or test.op != "!=":
            return False
        return {unconverted(test.left), unconverted(test.right)} == {read(self.counter), read(self.at)}

    def body(self, body: Body, values: Values) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            new = map_operands(stmt, partial(self.expression, values=values))
            if isinstance(new, ir.If):
                new = changed(
                    new, then=self.body(new.then, values), otherwise=self.body(new.otherwise, values)
                )
            elif isinstance(new, ir.Block):
                new = changed(new, body=self.body(new.body, values))
            result.append(new)
            values = self.forms.after(stmt, values)
        return tuple(result)

    def expression(self, expr: Expr, values: Values) -> Expr:
        if not isinstance(expr.type, Scalar):
            return map_operands(expr, lambda operand: self.expression(operand, values))
        if not reads(expr) & self.changing:
            return self.steady(expr, values)
        if source := self.source(expr, values):
            name = min(one.name for load in find(source, ir.Load) for one in self.forms.buffers.of(load.base))
            return read(self.sources.setdefault(source, Symbol(name, expr.type)))
        return map_operands(expr, lambda operand: self.expression(operand, values))

    def steady(self, expr: Expr, values: Values) -> Expr:
        if not self.is_safe(expr, values):
            return map_operands(expr, lambda operand: self.expression(operand, values))
        if not contains(expr, ir.Load) and all(one.space != "local" for one in reads(expr)):
            return expr
        closed = self.forms.closed(expr, values)
        if closed and self.at not in reads(closed) and not contains(closed, ir.Load):
            return closed
        names = [one.symbol.name for one in find(expr, ir.Read)]
        return read(self.own.setdefault(expr, Symbol(names[0].rpartition(".")[2], expr.type)))

    def is_safe(self, expr: Expr, values: Values) -> bool:
        """Whether it may be worked out before the loop."""
        is_pure = not any(call.function for call in find(expr, ir.Call))
        loads: Set[Expr] = {self.forms.closed(load, values) or load for load in find(expr, ir.Load)}
        return is_pure and loads <= self.sure and not divides_integers(expr)

    def source(self, expr: Expr, values: Values) -> Expr | None:
        """An element, perhaps converted or padded, that any thread may fetch for all."""
        copy = self.copy(expr, values)
        if not copy or not contains(copy, ir.Load):
            return None
        return copy if id(expr) in self.evaluated or self.is_safe(expr, values) else None

    def copy(self, expr: Expr, values: Values) -> Expr | None:
        if isinstance(expr, ir.Convert | ir.Select):
            parts = {id(part): self.copy(part, values) for part in operands(expr)}
            return map_operands(expr, lambda part: parts[id(part)] or part) if all(parts.values()) else None
        closed = self.forms.closed(expr, values) if not isinstance(expr, ir.Read) else None
        return closed if closed and self.at not in reads(closed) else None
