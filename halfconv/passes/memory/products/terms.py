"""Reads a loop as a sum of products.

for (k = 0; k < n; k++, p += m)                sum grows by alpha times the sum,
  sum += alpha * a[i * n + k] * *p;     ->     for each step below n, of a[i * n + step] * (p + step * m)[0]
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import reduce

from halfconv.analysis.inductions import steps_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import contains, copied, defined, map_operands, reads, walk
from halfconv.ir.types import FLOAT, INT, Pointer, is_floating, is_index, is_narrow
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Values,
    is_wide,
    plain_value,
    simplified,
    unconverted,
    without,
)

MOST_PRODUCTS = 4
_UNCOUNTED = "its loop does not count up by one to a bound"
_NO_PRODUCT = "its loop adds up something other than products of two elements"


@dataclass(frozen=True)
class _Term:
    factors: tuple[Expr, ...]
    divisors: tuple[Expr, ...] = ()
    is_negative: bool = False

    def __mul__(self, other: "_Term") -> "_Term":
        is_negative = self.is_negative != other.is_negative
        return _Term(self.factors + other.factors, self.divisors + other.divisors, is_negative)


@dataclass(frozen=True)
class Sum:
    accumulator: Symbol
    step: Symbol  # Counts the iterations from zero.
    first: Expr  # The loop's counter starts here, and stops short of `end`.
    end: Expr
    pairs: tuple[tuple[ir.Load, ir.Load], ...]  # In closed form.
    scale: _Term  # Of every pair, over what is in scope before the loop.
    starts_at_zero: bool

    def update(self, total: Expr) -> Stmt:
        """What stands for the loop, given the `total` of its pairs."""
        scale, accumulator = self.scale, self.accumulator
        if self.starts_at_zero and scale == _Term(()):
            return ir.Assign(accumulator, total)
        value = reduce(lambda a, b: binary("*", a, b), [*map(copied, scale.factors), total])
        value = reduce(lambda a, b: binary("/", a, b), map(copied, scale.divisors), value)
        return ir.Assign(accumulator, binary("+-"[scale.is_negative], read(accumulator), value), sugar="op=")


def sum_of(loop: ir.Loop, values: Values, forms: Forms, outliving: Set[Symbol]) -> Sum:
    """`values` hold before the loop, and `outliving` are read after it. Raises Declined."""
    if contains(loop.body, ir.If, ir.Loop, ir.Break, ir.Continue):
        raise Declined("its loop branches, or holds another")
    results = {one for one in defined(loop) if one in outliving or one.space != "local"}
    if len(results) != 1 or (accumulator := results.pop()).type != FLOAT or accumulator.space != "local":
        raise Declined("its loop does not leave just one float sum")
    if any(map(ir.has_effects, walk(loop))) or not all(map(_sets_index, loop.start + loop.step)):
        raise Declined(_NO_PRODUCT)
    start = values.get(accumulator)
    reader = _Reader(loop, forms.after_all(loop.start, values), forms)
    first, end = reader.ends()
    terms = reader.terms(reader.after(loop.body).get(accumulator, read(accumulator)))
    if (kept := _Term((read(accumulator),))) not in terms:
        raise Declined(_NO_PRODUCT)
    terms.remove(kept)
    if not 0 < len(terms) <= MOST_PRODUCTS:
        raise Declined(_NO_PRODUCT)
    pairs, scales = zip(*map(reader.apart, terms), strict=True)
    if len({(one.is_negative, frozenset(Counter(one.factors).items()), one.divisors) for one in scales}) > 1:
        raise Declined("its loop adds up products with different weights")
    return Sum(accumulator, reader.step, first, end, pairs, scales[0], _is_zero(start))


def _sets_index(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Declare | ir.Assign) and is_index(stmt.symbol.type)


def _is_zero(value: Expr | None) -> bool:
    value = value.operand if isinstance(value, ir.Convert) else value
    return isinstance(value, ir.Literal) and value.value == 0 and not (value.name or value.macro)


def _flattened(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        if isinstance(stmt, ir.Block):
            yield from _flattened(stmt.body)
        elif not isinstance(stmt, ir.Comment):
            yield stmt


def _is_single(expr: Expr) -> bool:
    """Whether it has float's precision at most."""
    return expr.type == FLOAT or is_narrow(expr.type)


class _Reader:
    def __init__(self, loop: ir.Loop, values: Values, forms: Forms) -> None:
        self.loop, self.forms, self.entry = loop, forms, values
        self.step = Symbol("step", INT)
        self.changing = defined(loop) | {self.step}
        self.steady = without(values, defined(loop.body + loop.step))
        self.strides = {
            symbol: stride
            for symbol, amount in steps_of(loop).items()
            if symbol in values
            and (isinstance(symbol.type, Pointer) or is_wide(read(symbol)))
            and (stride := forms.closed(amount, self.steady))
        }

    def ends(self) -> tuple[Expr, Expr]:
        match self.loop.condition:
            case ir.Binary("<" | "<=" | "!=" as op, counter, end) | ir.Binary(">" | ">=" as op, end, counter):
                moving, last = unconverted(counter), self.forms.closed(end, self.steady)
            case _:
                raise Declined(_UNCOUNTED)
        stride = self.strides.get(moving.symbol) if isinstance(moving, ir.Read) and is_wide(moving) else None
        if not self.loop.tests_first or not last or not stride or plain_value(simplified(stride)) != 1:
            raise Declined(_UNCOUNTED)
        assert isinstance(moving, ir.Read)
        past = binary("+", last, number(1, last.type)) if op in ("<=", ">=") else last
        return self.entry[moving.symbol], past

    def after(self, body: Body) -> dict[Symbol, Expr]:
        """Each float that an iteration sets, over what it began with."""
        values: Values = {**self.steady, self.step: read(self.step)}
        values = {**values, **{one: self.induced(one) for one in self.strides}}
        floats: dict[Symbol, Expr] = {}

        def resolved(expr: Expr) -> Expr:
            if isinstance(expr, ir.Read):
                return floats.get(expr.symbol, expr)
            if isinstance(expr, ir.Load) and self.moves(expr):
                if (closed := self.forms.closed(expr, values)) is None:
                    raise Declined("its loop reads what it may write, or at places that cannot be told")
                return closed
            return map_operands(expr, resolved)

        for stmt in _flattened(body):
            if _sets_index(stmt):
                values = self.forms.after(stmt, values)
            elif isinstance(stmt, ir.Declare | ir.Assign) and is_floating(stmt.symbol.type):
                floats |= {stmt.symbol: resolved(stmt.value)} if stmt.value else {}
            else:
                raise Declined("its loop does more than add up")
        return floats

    def induced(self, symbol: Symbol) -> Expr:
        stride = self.strides[symbol]
        type_ = stride.type if isinstance(symbol.type, Pointer) else symbol.type
        distance = binary("*", converted(read(self.step), type_), converted(stride, type_))
        return simplified(binary("+", self.entry[symbol], distance))

    def moves(self, expr: Expr) -> bool:
        return bool(reads(expr) & self.changing)

    def terms(self, expr: Expr) -> list[_Term]:
        """Multiplied out. Roundings are dropped: a tensor core's products are exact."""
        match expr:
            case ir.Convert(operand) if _is_single(expr) and _is_single(operand):
                return self.terms(operand)
            case _ if not self.moves(expr) or not _is_single(expr):
                return [_Term((expr,))]
            case ir.Binary(op, left, right):
                return self.combined(expr, op, [left, right])
            case ir.Unary("-", operand):
                return self.combined(expr, "neg", [operand])
            case ir.Call(name, arguments, op, None):
                return self.combined(expr, op or name, list(arguments))
        return [_Term((expr,))]

    def combined(self, expr: Expr, op: str, parts: list[Expr]) -> list[_Term]:
        minus = _Term((), is_negative=True)
        match op, list(map(self.terms, parts)):
            case "+" | "add", [left, right]:
                found = left + right
            case "-" | "sub", [left, right]:
                found = left + [term * minus for term in right]
            case "neg", [terms]:
                found = [term * minus for term in terms]
            case "*" | "mul", [left, right]:
                found = [one * other for one in left for other in right]
            case "fma", [left, right, rest]:
                found = [one * other for one in left for other in right] + rest
            case "/" | "div", [left, [_Term((divisor,), (), False)]] if not self.moves(divisor):
                found = [term * _Term((), (converted(divisor, FLOAT),)) for term in left]
            case _:
                found = [_Term((expr,))]
        if len(found) > MOST_PRODUCTS + 1:
            raise Declined(_NO_PRODUCT)
        return found

    def apart(self, term: _Term) -> tuple[tuple[ir.Load, ir.Load], _Term]:
        """Its two elements, and the rest."""
        rest = tuple(converted(one, FLOAT) for one in term.factors if not self.moves(one))
        match [one for one in term.factors if self.moves(one)]:
            case [ir.Load() as one, ir.Load() as other]:
                return (one, other), replace(term, factors=rest)
        raise Declined(_NO_PRODUCT)
