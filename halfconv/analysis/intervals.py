"""Interval arithmetic, for the ranges of values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halfconv.ir.types import Scalar, Type


@dataclass(frozen=True)
class Interval:
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def around(*values: float) -> "Interval":
        return Interval() if any(map(math.isnan, values)) else Interval(min(values), max(values))

    @staticmethod
    def of_type(type_: Type) -> "Interval":
        return Interval(*type_.limits) if isinstance(type_, Scalar) and type_.kind != "float" else Interval()

    def __or__(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __add__(self, other: "Interval") -> "Interval":
        return Interval.around(self.low + other.low, self.high + other.high)

    def __mul__(self, other: "Interval") -> "Interval":
        corners = [(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        return Interval.around(*(float(a) * b if a and b else 0 for a, b in corners))

    def __contains__(self, other: "Interval") -> bool:
        return self.low <= other.low and other.high <= self.high

    @property
    def greatest(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)

    @property
    def least(self) -> float:
        """The least magnitude."""
        return max(self.low, -self.high, 0)

    @property
    def magnitude(self) -> "Interval":
        return Interval(self.least, self.greatest)

    @property
    def reciprocal(self) -> "Interval":
        return Interval(1 / self.high, 1 / self.low) if self.least else Interval()

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high else None


def _rising(function: Callable[[float], float], least: float = -math.inf) -> Callable[[Interval], Interval]:
    def at(value: float, otherwise: float) -> float:
        try:
            return function(max(value, least))
        except (OverflowError, ValueError):
            return otherwise

    return lambda x: Interval(at(x.low, -math.inf), at(x.high, math.inf))


_RULES: dict[str, Callable[..., Interval]] = {
    "+": lambda a, b: a + b,
    "-": lambda a, b=None: -a if b is None else a + -b,
    "*": lambda a, b: a * b,
    "/": lambda a, b: a * b.reciprocal,
    "%": lambda a, b: Interval(-b.greatest if a.low < 0 else 0, b.greatest),
    "&": lambda a, b: (
        Interval(0, min(x.high for x in (a, b) if x.low >= 0)) if max(a.low, b.low) >= 0 else Interval()
    ),
    ">>": lambda a, b: a * Interval(0, 2.0 ** -min(max(b.low, 0), 64)),
    "fma": lambda a, b, c: a * b + c,
    "abs": lambda a: a.magnitude,
    "min": lambda a, b: Interval(min(a.low, b.low), min(a.high, b.high)),
    "max": lambda a, b: Interval(max(a.low, b.low), max(a.high, b.high)),
    "sqrt": _rising(math.sqrt, 0),
    "rsqrt": lambda a: _rising(math.sqrt, 0)(a).reciprocal,
    "exp": _rising(math.exp),
    "exp2": _rising(math.exp2),
    "log": _rising(math.log, 0),
    "log2": _rising(math.log2, 0),
    "log10": _rising(math.log10, 0),
    "tanh": _rising(math.tanh),
    "erf": _rising(math.erf),
    "erfc": lambda a: _rising(lambda x: math.erfc(-x))(-a),
    "atan": _rising(math.atan),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "round"), lambda a: a + Interval(-1, 1)),
    **dict.fromkeys(("sin", "cos", "sinpi", "cospi"), lambda _: Interval(-1, 1)),
    **dict.fromkeys(("saturate", "normcdf"), lambda _: Interval(0, 1)),
    **dict.fromkeys(("asin", "acos", "atan2"), lambda *_: Interval(-math.pi, math.pi)),
}
_RULES["fmod"], _RULES["fdivide"] = _RULES["%"], _RULES["/"]


def result_of(op: str | None, operands: Sequence[Interval], type_: Type) -> Interval:
    whole = Interval.of_type(type_)
    result = _RULES[op](*operands) if op in _RULES else whole
    if op == "/" and whole != Interval():
        result = result | Interval(0, 0)  # Integer division rounds towards zero.
    return result if result in whole else whole
