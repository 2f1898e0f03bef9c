"""Fuses the loop over an author's tiles with the loop along each."""

from collections.abc import Set
from dataclasses import dataclass

from halfconv.analysis.conditions import ONE
from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import changed, conjuncts, contains, defined, map_operands, reads
from halfconv.ir.types import INT, Pointer, is_floating, is_integer
from halfconv.passes.lifting.untiling.cells import Cells
from halfconv.passes.lifting.untiling.quantities import MOST_FIXED
from halfconv.passes.lifting.untiling.spelling import Fusion, Speller
from halfconv.passes.memory.geometry import MOST_POSITIONS, WIDE, Declined
from halfconv.passes.memory.tiles.forms import Values, is_wide, unconverted, without

EXACT_IN_FLOAT = 1 << 24
_UNCOUNTED = "the threads of a block do not count its tiles steadily, and alike"
_NO_WALK = "between its barriers it does something other than walk along its tiles"


@dataclass(frozen=True)
class Fused:
    counter: Symbol
    end: Polynomial  # With the padding of the last tile.
    body: Body
    lost: Set[Symbol]  # The variables that no longer get their values.
    source: ir.Loop


def flattened(body: Body) -> Body:
    """Less the braces around barriers, such as those of an inlined function."""
    return tuple(
        inner
        for stmt in body
        for inner in (flattened(stmt.body) if isinstance(stmt, ir.Block) and _is_staged(stmt) else (stmt,))
    )


def _is_staged(stmt: Stmt) -> bool:
    return contains(stmt, ir.Barrier)


class Rounds:
    def __init__(self, speller: Speller) -> None:
        self.speller, self.forms, self.quantities = speller, speller.forms, speller.quantities

    def fused(self, loop: ir.Loop, values: Values) -> Fused:
        """Raises Declined."""
        if not loop.tests_first or contains(loop.body, ir.Break, into_loops=False):
            raise Declined(_UNCOUNTED)
        fills, walk, rest = _phases(loop)
        turn, step = Symbol("turn", INT), Symbol("step", INT)
        values = self._induced(loop, self.forms.after_all(loop.start, values), turn)
        turns = self._count(self._closed(loop.condition, values), turn)
        cells = Cells(self.forms, self.quantities)
        values = cells.fill(fills, values)
        inner, values, guards, aside = self._walk(walk, values)
        if not all(map(_only_sets, (*loop.start, *rest, *loop.step, *inner.start, *inner.step))):
            raise Declined(_NO_WALK)
        values = self._induced(inner, self.forms.after_all(inner.start, values), step)
        length, tests, body = self._steps(inner, values, step)
        lost = defined((*loop.start, *fills, *aside, *rest, *loop.step, *inner.start, *inner.step))
        if lost & defined(body):
            raise Declined("its walk along a tile starts afresh in each round")
        self.quantities.require(Polynomial.of(MOST_POSITIONS) - turns * length)
        names = sorted(one.name for one in defined(inner.step) & reads(inner.condition))
        counter = Symbol(names[0] if names else "step", INT)
        self.speller.fusion = Fusion(turn, step, length, counter, cells)
        body = self.speller.body(body, values)
        for test in reversed((*guards, *tests)):
            body = (ir.If(self.speller.expression(test), body),)
        self.speller.fusion = None
        return Fused(counter, turns * length, body, lost, inner)

    def _closed(self, expr: Expr, values: Values) -> Expr:
        if (closed := self.forms.closed(expr, values)) is None:
            raise Declined(_UNCOUNTED)
        return closed

    def _induced(self, loop: ir.Loop, entry: Values, count: Symbol) -> Values:
        """As an iteration begins, after `count` others."""
        steady = without(entry, defined(loop.body + loop.step))
        values = dict(steady)
        for symbol, amount in steps_of(loop).items():
            is_pointer, stride = isinstance(symbol.type, Pointer), self.forms.closed(amount, steady)
            if symbol in entry and stride and (is_pointer or is_wide(read(symbol))):
                type_ = WIDE if is_pointer else symbol.type
                distance = binary("*", converted(read(count), type_), converted(stride, type_))
                values[symbol] = binary("+", entry[symbol], distance)
        return values

    def _count(self, test: Expr, count: Symbol) -> Polynomial:
        """How many iterations pass `test`, which is at least one."""
        quantities, test = self.quantities, self._in_integers(test)
        gap, atom = quantities.gap(test), quantities.atom(read(count))
        slope = gap.slope(atom) if gap else None
        if not gap or not slope or not quantities.is_fixed(first := gap - slope * Polynomial.of(atom)):
            raise Declined(_UNCOUNTED)
        quantities.require(first)
        quantities.require(-slope - ONE)
        if slope.constant == -1:
            total = first + ONE
        elif first.constant is not None and slope.constant:
            total = Polynomial.of(first.constant // -slope.constant + 1)
        else:
            total = (
                quantities.form(binary("/", *(quantities.spelt(one, INT) for one in (first, -slope)))) + ONE
            )
        quantities.variable(count, total + ONE)  # The test is made once more.
        quantities.check_sides(test)
        quantities.variable(count, total)
        return total

    def _in_integers(self, expr: Expr) -> Expr:
        """`t < ceil(n / 16.0)` is `t < (n + 15) / 16`."""
        match expr:
            case ir.Binary("<", ir.Convert(count), end) if is_floating(end.type) and is_wide(count):
                whole = self._ceiling(end)
                return binary("<", converted(count, INT), whole) if whole and count.type == INT else expr
            case ir.Convert(operand) if is_wide(expr) and (whole := self._ceiling(operand)):
                return converted(whole, expr.type)
        return map_operands(expr, self._in_integers)

    def _ceiling(self, expr: Expr) -> Expr | None:
        match _unwidened(expr):
            case ir.Call(_, (ratio,), "ceil", None) if getattr(ratio := _unwidened(ratio), "op", "") == "/":
                assert isinstance(ratio, ir.Binary)
                if is_integer(ratio.type):  # It has been rounded down already.
                    return None
                count, divisor = _unwidened(ratio.left), _unwidened(ratio.right)
            case _:
                return None
        if is_integer(divisor.type):
            size = self.quantities.form(divisor).constant
        else:
            is_plain = isinstance(divisor, ir.Literal) and not divisor.name and divisor.value % 1 == 0
            size = int(divisor.value) if isinstance(divisor, ir.Literal) and is_plain else None
        if not is_wide(count) or not size or not 0 < size <= MOST_FIXED or size & (size - 1):
            return None  # Only a power of two divides exactly.
        form = self.quantities.whole_form(count)
        self.quantities.require(form)
        self.quantities.require(Polynomial.of(EXACT_IN_FLOAT) - form)
        return binary("/", binary("+", converted(count, INT), number(size - 1)), number(size))

    def _walk(self, body: Body, values: Values) -> tuple[ir.Loop, Values, list[Expr], Body]:
        """The loop along a tile, what holds before it, the tests around it, and the statements beside it."""
        others = tuple(stmt for stmt in body if not contains(stmt, ir.Loop))
        if len(body) != len(others) + 1 or not all(map(_only_sets, others)):
            raise Declined(_NO_WALK)
        place = next(place for place, stmt in enumerate(body) if contains(stmt, ir.Loop))
        values = self.forms.after_all(body[:place], values)
        match body[place]:
            case ir.Loop() as loop if loop.tests_first:
                return loop, values, [], others
            case ir.Block(inside):
                guards = []
            case ir.If(test, inside, otherwise) if not code_of(otherwise):
                guards = [self._closed(test, values)]
            case _:
                raise Declined(_NO_WALK)
        loop, values, more, aside = self._walk(inside, values)
        return loop, values, guards + more, others + aside

    def _steps(self, loop: ir.Loop, values: Values, step: Symbol) -> tuple[Polynomial, list[Expr], Body]:
        """The length of a whole tile, the tests that may end a walk sooner, and its body."""
        tests = list(conjuncts(self._closed(loop.condition, values)))
        body, before = code_of(loop.body), list[Stmt]()
        while contains(body, ir.Break, into_loops=False):
            match body[0]:
                case ir.If(test, [ir.Break()], ()):
                    tests += conjuncts(ir.negation(self._closed(test, values)))
                case ir.Declare(_, value) as stmt if value and not contains(value, ir.Load):
                    before.append(stmt)
                    values = self.forms.after(stmt, values)
                case _:
                    raise Declined(_NO_WALK)
            body = body[1:]
        quantities, atom = self.quantities, self.quantities.atom(read(step))
        tests = [part for test in tests for part in self._below_each(test)]
        lengths = []
        for test in tests:
            gap = quantities.gap(test)
            slope = gap.slope(atom) if gap else None
            others = quantities.varying(gap + Polynomial.of(atom)) if gap else []
            is_hidden = any(step in reads(quantities.exprs[one]) for one in others)
            if (
                not gap or not slope or slope.constant != -1 or is_hidden
            ):  # It must stay failed once it fails.
                raise Declined(_NO_WALK)
            lengths += [test] * (not others)
        if not lengths:
            raise Declined(_NO_WALK)
        length = self._count(lengths[0], step)
        tests.remove(lengths[0])
        for test in tests:
            quantities.check_sides(test)
        return length, tests, loop.body if body == code_of(loop.body) else (*before, *body)

    def _below_each(self, test: Expr) -> list[Expr]:
        """A counter is below `min(a, b)` while it is below both."""
        if not isinstance(test, ir.Binary) or test.op != "<" or not is_wide(test.left):
            return [test]
        quantities, end = self.quantities, unconverted(test.right)
        if isinstance(end, ir.Call) and end.op == "min":
            sides = end.arguments
        elif isinstance(end, ir.Select) and (gap := quantities.gap(end.condition)):
            sides = end.chosen, end.other
            if (quantities.form(end.other) - quantities.form(end.chosen) - gap).constant not in (0, 1):
                return [test]
            quantities.check_sides(end.condition)
        else:
            return [test]
        if not all(map(is_wide, sides)):
            return [test]
        quantities.check_sides(binary("<", *(converted(side, end.type) for side in sides)))
        tests = [changed(test, right=converted(side, test.right.type)) for side in sides]
        return [part for one in tests for part in self._below_each(one)]


def _phases(loop: ir.Loop) -> tuple[Body, Body, Body]:
    """The statements that fill the tiles, those that read them, and those after the last barrier."""
    parts: list[list[Stmt]] = [[]]
    for stmt in code_of(flattened(loop.body)):
        if isinstance(stmt, ir.Barrier) and "LOCAL" in stmt.fences:
            parts.append([])
        elif _is_staged(stmt):
            raise Declined("not every thread is sure to reach each barrier")
        else:
            parts[-1].append(stmt)
    if len(parts) != 3:
        raise Declined(
            "it has not just one barrier before its tiles are read, and one before they are filled"
        )
    first, second, third = map(tuple, parts)
    return (first, second, third) if contains(first, ir.Store) else (first + second, third, ())


def _only_sets(stmt: Stmt) -> bool:
    match stmt:
        case ir.If(_, then, otherwise):
            return all(map(_only_sets, then + otherwise))
        case ir.Block(body):
            return all(map(_only_sets, body))
    return isinstance(stmt, ir.Declare | ir.Assign | ir.Comment)


def _unwidened(expr: Expr) -> Expr:
    """Less its conversions to a float type, which change no small number."""
    while isinstance(expr, ir.Convert) and is_floating(expr.type) and getattr(expr.type, "bits", 0) >= 32:
        expr = expr.operand
    return expr
