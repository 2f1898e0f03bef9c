"""How much the rounding of one value can disturb what a kernel stores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from halfconv.analysis.intervals import Interval
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt
from halfconv.ir.traverse import operands
from halfconv.ir.types import is_floating

CANCELLATION = 4  # A sum cancels if it may be this many times smaller than its terms.
_LOGARITHMS = ("log", "log2", "log10")


@dataclass(frozen=True)
class Gain:
    """Bounds on how much an error grows. Rounding makes a relative one, and underflow an absolute one."""

    absolute: float = math.inf
    relative: float = math.inf

    def __mul__(self, other: "Gain") -> "Gain":
        def product(a: float, b: float) -> float:
            return math.inf if math.inf in (a, b) else a * b

        return Gain(product(self.absolute, other.absolute), product(self.relative, other.relative))

    def __add__(self, other: "Gain") -> "Gain":
        return Gain(self.absolute + other.absolute, self.relative + other.relative)

    def __or__(self, other: "Gain") -> "Gain":
        return Gain(max(self.absolute, other.absolute), max(self.relative, other.relative))


def is_sum(expr: Expr) -> bool:
    is_binary = isinstance(expr, ir.Binary) and expr.op in ("+", "-")
    return is_floating(expr.type) and (is_binary or (isinstance(expr, ir.Call) and expr.op == "fma"))


class Sensitivity:
    def __init__(
        self, flow: Values, is_data: Callable[[Expr], bool], is_output: Callable[[Stmt], bool]
    ) -> None:
        """`is_data` and `is_output` pick the loads and stores of narrowed buffers."""
        self.flow, self.is_data, self.is_output = flow, is_data, is_output
        self._gains: dict[int, Gain] = {}
        self._signs: dict[int, frozenset[int]] = {}
        self._scales: dict[int, bool] = {}

    def gain(self, expr: Expr) -> Gain:
        """From `expr` to any stored value."""
        if id(expr) not in self._gains:
            self._gains[id(expr)], total = Gain(), Gain(0, 0)  # A value that feeds itself has no bound.
            for stmt in self.flow.statements[id(expr)]:
                if not isinstance(stmt, ir.Declare | ir.Assign):
                    total |= Gain(1, 1) if self.is_output(stmt) else Gain()
            for user in self.flow.users(expr):
                total |= self._step(expr, user) * self.gain(user)
            self._gains[id(expr)] = total
        return self._gains[id(expr)]

    def is_difference(self, expr: Expr) -> bool:
        """Whether the author wrote something that may cancel: `a - b`, `a + -2 * b`, `1 + erf(x)`."""
        if isinstance(expr, ir.Call) and expr.op in _LOGARITHMS:  # It subtracts 1, in effect.
            (argument,) = expr.arguments
            return self.flow.range(expr).least == 0 and any(map(is_sum, self._origins(argument)))
        if not is_sum(expr) or not self._may_cancel(expr):
            return False
        ranges = [self.flow.range(side) for side in operands(expr)]
        is_offset = any(side.point for side in ranges) and not any(
            map(self._scales_with_data, operands(expr))
        )
        return len(self._weights(expr)) > 1 or (is_offset and self.flow.range(expr).greatest < math.inf)

    def _origins(self, expr: Expr) -> list[Expr]:
        passes = ir.Read | ir.Convert
        return self.flow.closure([expr], lambda e: self.flow.float_inputs(e) if isinstance(e, passes) else [])

    def _sides(self, total: Expr) -> tuple[Interval, Interval]:
        """The ranges of the two terms that it adds."""
        parts = operands(total)
        *factors, last = map(self.flow.range, parts)
        if len(factors) == 2:
            factors = [
                factors[0].magnitude * factors[0].magnitude
                if parts[0] == parts[1]
                else factors[0] * factors[1]
            ]
        return factors[0], -last if getattr(total, "op", None) == "-" else last

    def _signs_agree(self, total: Expr) -> bool:
        first, last = self._sides(total)
        return min(first.low, last.low) >= 0 or max(first.high, last.high) <= 0

    def _may_cancel(self, total: Expr) -> bool:
        # Cancelling needs two terms of like size, so the smaller bounds what can be lost.
        smaller = min(side.greatest for side in self._sides(total))
        return not self._signs_agree(total) and self.flow.range(total).least * CANCELLATION < smaller

    def _weights(self, expr: Expr) -> frozenset[int]:
        """The signs that the author gave to the terms of `expr`. Data counts as positive."""

        def product(sides: list[Expr]) -> frozenset[int]:
            a, b = (self._weights(side) for side in sides)
            return frozenset(x * y for x in a for y in b)

        if id(expr) not in self._signs:
            self._signs[id(expr)] = signs = frozenset([1])
            known, parts = self.flow.range(expr), self.flow.float_inputs(expr)
            if known.low >= 0 or known.high <= 0:
                signs = frozenset([1 if known.low >= 0 else -1])
            elif isinstance(expr, ir.Unary) or getattr(expr, "op", None) == "-":
                signs = frozenset(-sign for sign in self._weights(parts[-1])).union(
                    *map(self._weights, parts[:-1])
                )
            elif getattr(expr, "op", None) in ("*", "/", "fma"):
                signs = product(parts[:2]).union(*map(self._weights, parts[2:]))
            elif parts and not isinstance(expr, ir.Call):
                signs = frozenset[int]().union(*map(self._weights, parts))
            self._signs[id(expr)] = signs
        return self._signs[id(expr)]

    def _scales_with_data(self, expr: Expr) -> bool:
        """Whether rounding the buffers has already put an error in `expr` as large as its own last digit."""
        if id(expr) not in self._scales:
            self._scales[id(expr)], parts = False, self.flow.float_inputs(expr)
            if getattr(expr, "op", None) in ("*", "/"):
                scales = any(map(self._scales_with_data, parts))
            elif is_sum(expr) or isinstance(expr, ir.Read | ir.Convert | ir.Unary):
                scales = bool(parts) and all(map(self._scales_with_data, parts))
            else:
                scales = self.is_data(expr)
            self._scales[id(expr)] = scales
        return self._scales[id(expr)]

    def _term_gain(self, term: list[Expr], total: Expr) -> float:
        """The relative gain from a term, given as its factors, to its sum."""
        if not self._may_cancel(total):
            sizes = math.prod(self.flow.range(factor).greatest for factor in term)
            least = self.flow.range(total).least
            return min(sizes / least, CANCELLATION) if least and sizes < math.inf else 1
        # Signed data may cancel by chance, but then storage alone has lost as much.
        is_constant = all(self.flow.range(factor).point is not None for factor in term)
        peers = operands(total) if is_constant else term
        return 1 if any(map(self._scales_with_data, peers)) and not self.is_difference(total) else math.inf

    def _step(self, source: Expr, user: Expr) -> Gain:
        value, result = self.flow.range(source), self.flow.range(user)
        match user:
            case ir.Call(_, (left, right, _), "fma") if source is left or source is right:
                other = self.flow.range(right if source is left else left)
                return Gain(other.greatest, self._term_gain([left, right], user))
            case ir.Call(op="fma") | ir.Binary("+" | "-"):
                return Gain(1, self._term_gain([source], user))
            case ir.Binary("*", left, right):
                return Gain(self.flow.range(right if source is left else left).greatest, 1)
            case ir.Binary("/", left, right):
                inverse = Gain(self.flow.range(right).reciprocal.greatest, 1)
                return inverse if source is left else inverse * Gain(result.greatest, 1)
            case ir.Call(op="exp" | "exp2"):
                return Gain(result.high, value.greatest)
            case ir.Call(op="log" | "log2" | "log10"):
                return Gain(1.5 * value.reciprocal.greatest, 1.5 * result.reciprocal.greatest)
            case ir.Call(op="sqrt"):
                return Gain(0.5 * result.reciprocal.greatest, 0.5)
            case ir.Call(op="rsqrt"):
                return Gain(0.5 * result.greatest * result.greatest * result.greatest, 0.5)
            case ir.Call(op="sin" | "cos"):
                return Gain(1, 1.6 if value.greatest <= 1 else math.inf)
            case ir.Call(op="erf"):
                return Gain(1.2, 1)
            case ir.Call(op="erfc" | "normcdf"):
                return Gain(1.2 if user.op == "erfc" else 0.4, 1 + 2 * value.greatest * value.greatest)
            case ir.Call(op="tanh" | "abs" | "min" | "max"):
                return Gain(1, 1)
            case ir.Read() | ir.Unary() | ir.Select() | ir.Convert() if is_floating(user.type):
                return Gain(1, 1)
        return Gain()
