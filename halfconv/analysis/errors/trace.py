"""A kernel with its short recurrences written out, so that each trip has ranges and gains of its own.

    for (k = 1; k >= 0; k--) p = p * t + c[k];        ->        p = p * t + c[1]; p = p * t + c[0];

It is only analysed, never emitted.
"""

from collections import defaultdict
from dataclasses import replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.overlap import counter_of
from halfconv.analysis.polynomial import local_form
from halfconv.analysis.sums import summand_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import assigned, contains, declared, find, map_bodies, map_operands, walk
from halfconv.ir.types import FLOAT, Array, Scalar, is_integer

MOST_NODES = 4000  # That writing out may add.
LONGEST_SUM = 16  # A longer one is an accumulator, which half helps only by partial sums.


class Trace:
    def __init__(self, function: Function) -> None:
        self.original: dict[int, Expr] = {}  # By the `id` of each copy.
        self.copies: dict[int, list[Expr]] = defaultdict(list)  # By the `id` of each original.
        self.constants: dict[ir.Literal, None] = {}  # The named ones that it rests on.
        self.updates: list[ir.Assign] = []  # Those of the loops that are written out.
        self.walked: list[Expr] = []  # The loads that move with such a loop.
        self._room, self._tables = MOST_NODES, _tables(function)
        self.function = replace(function, body=self._body(function.body, {}))

    @property
    def assumes(self) -> list[str]:
        return [f"({one.name}) == {one.value}" if one.name else one.assumes or "" for one in self.constants]

    def _body(self, body: Body, counters: dict[Symbol, int]) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.Loop) and (found := self._trips(stmt)):
                counter, values = found
                result += (
                    new for value in values for new in self._body(stmt.body, counters | {counter: value})
                )
                result += [ir.Assign(counter, ir.number(values[-1] + values.step, counter.type))]
                continue
            copy = map_operands(stmt, lambda operand: self._copy(operand, counters))
            result.append(copy := map_bodies(copy, lambda inner: self._body(inner, counters)))
            if counters and isinstance(copy, ir.Assign) and copy.symbol.type == FLOAT:
                self.updates.append(copy)
        return tuple(result)

    def _copy(self, expr: Expr, counters: dict[Symbol, int]) -> Expr:
        copy = replace(map_operands(expr, lambda operand: self._copy(operand, counters)))
        match copy:
            case ir.Read(symbol) if symbol in counters:
                copy = ir.number(counters[symbol], symbol.type)
            case ir.Load(ir.Read(table), index) if table in self._tables:
                position, items = local_form(index).constant, self._tables[table]
                if position is not None and 0 <= position < len(items):
                    copy = replace(items[position])
            case ir.Load() if any(one.symbol in counters for one in find(expr, ir.Read)):
                self.walked.append(copy)
        self.original[id(copy)] = expr
        self.copies[id(expr)].append(copy)
        return copy

    def _trips(self, loop: ir.Loop) -> tuple[Symbol, range] | None:
        """The values of its counter, if it is a recurrence that is worth writing out."""
        own = set(declared(loop.body))
        updates = [
            one for one in find(loop.body, ir.Assign) if one.symbol.type == FLOAT and one.symbol not in own
        ]
        found = counted(loop) if updates else None
        if found is None or contains(loop.body, ir.Break, ir.Continue, into_loops=False):
            return None
        counter, values, constants = found
        # A sum can do without an assertion on its length, which would stop builds with other macros.
        if all(map(summand_of, updates)) and (constants or len(values) > LONGEST_SUM):
            return None
        size = len(values) * sum(1 for _ in walk(loop.body))
        if not values or size > self._room:
            return None
        self._room -= size
        in_indices = {id(one) for load in find(loop.body, ir.Load) for one in walk(load)}
        numbers = (
            one for one in find(loop.body, ir.Literal) if is_integer(one.type) and id(one) not in in_indices
        )
        self.constants |= dict.fromkeys([*constants, *(one for one in numbers if one.name)])
        return counter, values


def counted(loop: ir.Loop) -> tuple[Symbol, range, list[ir.Literal]] | None:
    """Its counter, the values that it takes in this build, and the constants that another may change."""
    counter = counter_of(loop) if loop.tests_first else None
    if counter is None or not isinstance(counter.symbol.type, Scalar):
        return None
    header = counter.first, counter.last, counter.step
    if (values := counter.values) is None:
        return None
    ends = values.start, values.stop - (1 if counter.rises else -1), values.start + len(values) * values.step
    types = [one.type for one in find((*loop.start, loop.condition), Expr) if one is not loop.condition]
    if any(
        isinstance(one, Scalar) and not one.limits[0] <= min(ends) <= max(ends) <= one.limits[1]
        for one in types
    ):
        return None  # It wraps.
    return counter.symbol, values, [one for one in find(header, ir.Literal) if one.name or one.assumes]


def _tables(function: Function) -> dict[Symbol, list[ir.Literal]]:
    """The local arrays of floats that hold plain numbers and never change."""
    found = {}
    for stmt in find(function.body, ir.Declare):
        if isinstance(stmt.symbol.type, Array) and isinstance(stmt.value, ir.Aggregate):
            numbers = [one for one in map(_number, stmt.value.items) if one]
            if stmt.symbol.type.element == FLOAT and len(numbers) == len(stmt.value.items):
                found[stmt.symbol] = numbers
    if not found:
        return found
    buffers = Buffers(function)
    changing = {*buffers.written, *buffers.escaped, *buffers.reinterpreted, *assigned(function.body)}
    return {symbol: numbers for symbol, numbers in found.items() if symbol not in changing}


def _number(item: Expr) -> ir.Literal | None:
    match item:
        case ir.Literal(value):
            return ir.number(float(value), FLOAT)
        case ir.Unary("-", operand) | ir.Convert(operand, type=Scalar(kind="float")) if inner := _number(
            operand
        ):
            return ir.number(-inner.value, FLOAT) if isinstance(item, ir.Unary) else inner
        case ir.Binary("/", left, right, type=Scalar(kind="float")):
            above, below = _number(left), _number(right)
            return ir.number(above.value / below.value, FLOAT) if above and below and below.value else None
    return None
