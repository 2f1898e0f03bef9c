"""Closed forms: what a variable holds, over nothing but a thread's position, counters and parameters.

    const float *row = A + i * n;        ->        row[k]  is  (A + (int)at_x * n)[k]

They are the author's own expressions, with her types, so that another thread that works one out gets
the very same value, wrapped or not.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import reduce

from halfconv.analysis.buffers import Buffers, holds_pointers, is_address
from halfconv.analysis.polynomial import Polynomial, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    Tree,
    conjuncts,
    copied,
    defined,
    map_operands,
    operands,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import Array, Scalar, Type, bits_of, count_of, element_of, is_floating, is_integer

MOST_NODES = 200  # In one closed form.
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul}

Values = Mapping[Symbol, Expr]
Path = tuple[Expr, ...]  # The tests that a thread passes, in order, on its way to an access.


@dataclass(frozen=True)
class Unknown(Expr):
    """Stands in a path for a test that has no closed form."""

    test: int  # The `id` of its node.
    holds: bool


@dataclass(frozen=True, eq=False)
class Site:
    node: ir.Load | ir.Store | ir.Atomic
    element: ir.Load | None  # In closed form.
    path: Path
    values: Values
    depth: int  # How many loops stand around it, within the statements that were searched.

    @property
    def writes(self) -> bool:
        return not isinstance(self.node, ir.Load)


class Forms:
    def __init__(self, function: Function) -> None:
        self.buffers = Buffers(function)

    def may_overlap(self, buffers: Set[Symbol], written: Set[Symbol]) -> bool:
        def may(one: Symbol, other: Symbol) -> bool:
            if one is other or holds_pointers(one.type) or holds_pointers(other.type):
                return True
            return "local" not in (one.space, other.space) and not (one.restrict or other.restrict)

        return any(may(one, other) for one in buffers for other in written)

    def written_in(self, tree: Tree) -> set[Symbol]:
        found = set[Symbol]()
        for node in walk(tree):
            if isinstance(node, ir.Store | ir.Atomic):
                found |= self.buffers.of(node.base) or {*self.buffers.read, *self.buffers.written}
            elif isinstance(node, ir.Foreign) and node.effects != "none":
                found |= self.buffers.reached_by(node) | self.buffers.escaped.keys()
        return found

    def closed(self, expr: Expr, values: Values) -> Expr | None:
        if not all(self._is_closed(node, values) for node in walk(expr)):
            return None
        result = _replaced(expr, values)
        return result if sum(1 for _ in walk(result)) <= MOST_NODES else None

    def _is_closed(self, node: Node, values: Values) -> bool:
        match node:
            case ir.Read(symbol):
                is_table = symbol.space in ("module", "table") and isinstance(symbol.type, Array)
                return symbol in values or is_table
            case ir.Load(base):
                sources = self.buffers.of(base)
                return bool(sources) and not self.may_overlap(sources, self.buffers.written)
            case ir.Literal() | ir.Convert() | ir.Row() | ir.Member():
                return True
            # A compiler may contract two copies of a float expression in different ways.
            case ir.Unary() | ir.Binary() | ir.Select() | ir.Call(function=None):
                return not is_floating(node.type)
        return False

    def tests(self, condition: Expr, holds: bool, values: Values) -> Path:
        parts = conjuncts(condition if holds else ir.negation(condition))
        closed = [self.closed(part, values) for part in parts]
        if any(part is None for part in closed):
            return (Unknown(id(condition), holds, type=condition.type),)
        return tuple(inner for part in closed if part for inner in conjuncts(part))

    def after(self, stmt: Stmt, values: Values) -> Values:
        result = without(values, defined(stmt))
        match stmt:
            case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value):
                is_own = symbol.space == "local" and not isinstance(symbol.type, Array)
                if is_own and (closed := self.closed(value, values)):
                    result[symbol] = closed
            case ir.Block(body):
                return self.after_all(body, values)
            case ir.If(condition, then, otherwise) if test := self.closed(condition, values):
                one, other = (self.after_all(side, values) for side in (then, otherwise))
                for symbol in (symbol for symbol in one if symbol in other and symbol not in result):
                    choice = ir.Select(test, one[symbol], other[symbol], type=symbol.type)
                    if sum(1 for _ in walk(choice)) <= MOST_NODES:
                        result[symbol] = choice
        return result

    def after_all(self, body: Body, values: Values) -> Values:
        for stmt in body:
            values = self.after(stmt, values)
        return values

    def sites(self, body: Body, values: Values, path: Path, depth: int = 0) -> Iterator[Site]:
        """The accesses in `body`, in the order in which they happen. It has no `return` or `continue`."""
        for stmt in body:
            if isinstance(stmt, ir.Loop):
                inside = without(self.after_all(stmt.start, values), defined(stmt.body + stmt.step))
                entered = (*path, Unknown(id(stmt), True, type=stmt.condition.type))
                yield from self.sites(stmt.start, values, path, depth)
                yield from self._sites_in(stmt.condition, inside, entered, depth + 1)
                yield from self.sites(stmt.body + stmt.step, inside, entered, depth + 1)
            else:
                yield from self._sites_in(stmt, values, path, depth)
            if isinstance(stmt, ir.Block):
                yield from self.sites(stmt.body, values, path, depth)
            if isinstance(stmt, ir.If):
                for side, holds in ((stmt.then, True), (stmt.otherwise, False)):
                    tests = self.tests(stmt.condition, holds, values)
                    yield from self.sites(side, values, path + tests, depth)
            values = self.after(stmt, values)

    def _sites_in(self, node: Node, values: Values, path: Path, depth: int) -> Iterator[Site]:
        parts = operands(node)
        for position, part in enumerate(parts):
            tests: Path = ()
            if position and isinstance(node, Expr) and ir.short_circuits(node):
                tests = self.tests(parts[0], position == 1 and getattr(node, "op", "&&") == "&&", values)
            yield from self._sites_in(part, values, path + tests, depth)
        if isinstance(node, ir.Load | ir.Store | ir.Atomic):
            base, index = self.closed(node.base, values), self.closed(node.index, values)
            element = ir.load(base, index, node.span) if base and index else None
            yield Site(node, element, path, values, depth)


def _replaced(expr: Expr, values: Values) -> Expr:
    if isinstance(expr, ir.Read) and values.get(expr.symbol, expr) != expr:
        return values[expr.symbol]
    return map_operands(expr, lambda operand: _replaced(operand, values))


def without(values: Values, symbols: Set[Symbol]) -> dict[Symbol, Expr]:
    return {symbol: value for symbol, value in values.items() if symbol not in symbols}


def all_of(tests: Iterable[Expr]) -> Expr:
    parts: list[Expr] = [ir.TRUE, *(part for test in tests for part in conjuncts(test))]
    return reduce(ir.conjunction, parts)


def bound(expr: Expr, values: Values) -> Expr:
    """`expr` with `values` in place of their symbols."""
    return simplified(rewrite(expr, substitution(values)))


def simplified(expr: Expr) -> Expr:
    return rewrite(expr, simpler)


def simpler(node: Node) -> Node:
    """A rule that drops the terms and conversions which a substitution has made idle."""
    match node:
        case ir.Convert(ir.Literal(value) as operand) if _holds(node.type, plain_value(operand)):
            return ir.number(value, node.type)
        case ir.Convert(ir.Convert(inner) as middle) if all(map(is_wide, (node, middle, inner))):
            return ir.converted(inner, node.type) if bits_of(middle.type) >= bits_of(node.type) else node
        case ir.Binary(op, left, right) if is_integer(node.type):
            a, b = plain_value(left), plain_value(right)
            if a is not None and b is not None and op in _FOLDED and _holds(node.type, _FOLDED[op](a, b)):
                return ir.number(_FOLDED[op](a, b), node.type)
            if op == "*" and 0 in (a, b) and is_total(node):
                return ir.number(0, node.type)
            if b is not None and b == {"+": 0, "-": 0, "*": 1, "/": 1}.get(op):
                return left
            if (op, a) == ("-", 0) and b is None:
                return ir.Unary("-", right, type=node.type)
            if a is not None and a == {"+": 0, "*": 1}.get(op):
                return right
    return node


def lesser(one: Expr, other: Expr) -> Expr:
    return ir.Select(ir.binary("<", one, other), copied(one), copied(other), type=one.type)


def _holds(type_: Type, value: int | None) -> bool:
    if value is None or not isinstance(type_, Scalar) or not is_integer(type_):
        return False
    return type_.limits[0] <= value <= type_.limits[1]


def plain_value(expr: Expr) -> int | None:
    """The value of an integer that is the same in every build."""
    if not isinstance(expr, ir.Literal) or expr.name or expr.assumes or expr.macro:
        return None
    return int(expr.value) if is_integer(expr.type) else None


def is_wide(expr: Expr) -> bool:
    return is_integer(expr.type) and bits_of(expr.type) >= 32


def unconverted(expr: Expr) -> Expr:
    while isinstance(expr, ir.Convert) and is_wide(expr) and is_wide(expr.operand):
        expr = expr.operand
    return expr


def is_total(tree: Tree) -> bool:
    """Whether any thread may work it out, whatever its variables hold."""

    return all(map(is_safe_alone, walk(tree)))


def is_safe_alone(node: Node) -> bool:
    match node:
        case ir.Binary("/" | "%", _, divisor) if is_integer(node.type):
            return (plain_value(unconverted(divisor)) or 0) > 0
        case ir.Call(function=None) | ir.Read() | ir.Literal() | ir.Convert() | ir.Row() | ir.Member():
            return True
    return isinstance(node, ir.Unary | ir.Binary | ir.Select | ir.Aggregate)


def offset_form(address: Expr) -> Polynomial:
    """Where an element or a pointer lies in its buffer, in scalars."""
    match address:
        case ir.Load(base, index) | ir.Row(base, index) | ir.Binary("+" | "-", base, index):
            size = count_of(element_of(base.type)) * (-1 if getattr(address, "op", "+") == "-" else 1)
            return _start_form(base) + local_form(index) * Polynomial.of(size)
    return local_form(address)


def _start_form(base: Expr) -> Polynomial:
    while isinstance(base, ir.Convert) and is_address(base.operand):
        base = base.operand
    return local_form(base) if isinstance(base, ir.Load) else offset_form(base)
