"""How small a value can be without being zero, and how large without being infinite.

A range cannot say that a divisor is zero or normal but never subnormal. That is what an instruction that
flushes subnormals needs to know, and it follows from the format of the data alone.
"""

import math
from collections.abc import Callable

from halfconv.analysis.flows import computes
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.intervals import Interval, result_of
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.types import FLOAT, HALF, is_floating, is_narrow

ANY, NORMAL = Interval(0, math.inf), Interval(LIMITS[FLOAT].least, 1 / LIMITS[FLOAT].least)
_OF_HALF = Interval(2.0**-24, LIMITS[HALF].greatest)
_OF_INTEGERS = Interval(1, 2.0**64)
_OPERATORS = {"add": "+", "sub": "-", "neg": "-", "mul": "*", "div": "/", "fdivide": "/"}
_LAST_DIGIT = 2.0 ** -LIMITS[FLOAT].digits
_MOST_EXPONENT = 700


def operator_of(expr: Expr) -> str:
    """The same name for an operation in every format; empty if it is none."""
    op = getattr(expr, "op", None) or ""
    return _OPERATORS.get(op, op)


class MixedValues(Values):
    """Follows ranges through 16-bit operations too."""

    def _rule(self, expr: Expr, parts: list[Interval]) -> Interval:
        if isinstance(expr, ir.Call) and is_narrow(expr.type):
            return result_of(operator_of(expr), parts, expr.type)
        return super()._rule(expr, parts)


class Magnitudes:
    def __init__(self, flow: Values, is_half_data: Callable[[Expr], bool]) -> None:
        self.flow, self.is_half_data = flow, is_half_data
        self.given: dict[int, Interval] = {}  # By `id`: what the choice of an instruction has settled.
        self._found: dict[int, Interval] = {}

    def of(self, expr: Expr) -> Interval:
        if id(expr) not in self._found:
            self._found[id(expr)] = ANY  # For a value that feeds itself.
            bounds = [self._rule(expr), self.flow.range(expr).magnitude, self.given.get(id(expr), ANY)]
            bounds += [_OF_HALF] * (expr.type == HALF or self.is_half_data(expr))
            low, high = max(one.low for one in bounds), min(one.high for one in bounds)
            self._found[id(expr)] = Interval(low, high)
        return self._found[id(expr)]

    def is_never_subnormal(self, expr: Expr) -> bool:
        return self.of(expr).low >= NORMAL.low

    def is_never_negative(self, expr: Expr) -> bool:
        def is_plainly(total: Expr) -> bool:
            return all(self.flow.range(term).low >= 0 for term in self._terms(total))

        factors = (
            self.flow.float_inputs(one) if operator_of(one) == "/" else [one] for one in self._terms(expr)
        )
        return all(is_plainly(factor) for some in factors for factor in some)

    def _terms(self, total: Expr) -> list[Expr]:
        """What it adds up, with no change of sign."""

        def adds(expr: Expr) -> bool:
            op = operator_of(expr)
            return op in ("+", "plus") or (self._passes_on(expr) and op != "-")

        return self._sources(total, adds)

    def _passes_on(self, expr: Expr) -> bool:
        """Whether it is one of its float inputs, but for sign and rounding."""
        if isinstance(expr, ir.Read):
            return self.flow.is_set_in_body(expr)
        if isinstance(expr, ir.Load):
            arrays = self.flow.buffers.of(expr.base)
            return bool(arrays) and all(array.space in ("local", "shared") for array in arrays)
        return bool(self.flow.float_inputs(expr)) and (not computes(expr) or getattr(expr, "op", "") == "neg")

    def _sources(self, expr: Expr, through: Callable[[Expr], bool]) -> list[Expr]:
        reached = self.flow.closure([expr], lambda one: self.flow.float_inputs(one) if through(one) else [])
        return [one for one in reached if not through(one)]

    def _hull(self, exprs: list[Expr]) -> Interval:
        found = [self.of(one) for one in exprs if self.flow.range(one).point not in (0, math.inf, -math.inf)]
        return Interval(min(one.low for one in found), max(one.high for one in found)) if found else ANY

    def _rule(self, expr: Expr) -> Interval:
        inputs, op = self.flow.float_inputs(expr), operator_of(expr)
        if not is_floating(expr.type):
            return _OF_INTEGERS
        if self._passes_on(expr):
            return self._hull(self._sources(expr, self._passes_on))
        if isinstance(expr, ir.Convert):
            return _OF_INTEGERS
        if op in ("+", "-", "plus"):
            return self._sum(expr)
        match op, [self.of(one) for one in inputs]:
            case "*", [a, b]:
                return _product(a, b)
            case "/", [a, b]:
                return _product(a, _inverse(b))
            case "fma", [a, b, c]:
                product = _product(a, b)
                return Interval(min(product.low * _LAST_DIGIT, c.low) * _LAST_DIGIT, product.high + c.high)
            case "sqrt" | "rsqrt", [a]:
                root = Interval(math.sqrt(max(a.low, 2.0**-149)), math.sqrt(min(a.high, 2.0**128)))
                return root if op == "sqrt" else _inverse(root)
            case "exp" | "exp2", [a] if a.high < _MOST_EXPONENT:
                return Interval(math.exp(-a.high), math.exp(a.high))
        return ANY

    def _sum(self, total: Expr) -> Interval:
        """Every term is a multiple of the last digit of the smallest, however many are added."""

        def adds(expr: Expr) -> bool:
            return self._passes_on(expr) or operator_of(expr) in ("+", "-", "plus")

        terms = self._terms(total)
        if all(self.flow.range(term).low >= 0 and term is not total for term in terms):
            least = self._hull(terms).low
        else:
            least = self._hull(self._sources(total, adds)).low * _LAST_DIGIT
        parts = self.flow.float_inputs(total)
        return Interval(least, sum(self.of(one).high for one in parts) if len(parts) == 2 else math.inf)


def _product(a: Interval, b: Interval) -> Interval:
    return Interval(a.low * b.low, a.high * b.high if a.high and b.high else 0)


def _inverse(a: Interval) -> Interval:
    return Interval(1 / a.high if a.high else 0, 1 / a.low if a.low else math.inf)
