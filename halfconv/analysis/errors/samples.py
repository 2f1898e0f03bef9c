"""Predicts the error in each stored result for data that is spread over the declared ranges.

Bounds say nothing of `1 + tanh(x)`, which loses its digits near zero, where it matters least.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from halfconv.analysis.errors.ranges import Ranges
from halfconv.analysis.intervals import Interval
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import operands
from halfconv.ir.types import BOOL, is_floating

ARGUMENTS, POINTS = 12, 128  # Sets of scalar arguments, and elements for each.
SHRINK = 8  # Data is also drawn from this small a part of its range, at the end nearest zero.
MOST_NODES = 600
_NUDGE = 1e-7


def _erf(x: Any) -> Any:
    """Abramowitz and Stegun, 7.1.26. It is good to 2e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = np.polyval((1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0), t)
    return np.sign(x) * (1 - series * np.exp(-x * x))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": np.multiply,
    **dict.fromkeys(("/", "fdivide"), np.divide),
    "fma": lambda a, b, c: a * b + c,
    "min": np.minimum,
    "max": np.maximum,
    "rsqrt": lambda a: a**-0.5,
    "erf": _erf,
    "erfc": lambda a: 1 - _erf(a),
    "normcdf": lambda a: 0.5 + 0.5 * _erf(a * math.sqrt(0.5)),
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "exp2", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh")},
}


class Samples:
    """Each value has an axis for the kind of data, one for the scalar arguments and one for elements."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges, self.flow = ranges, ranges.flow
        self._random = np.random.default_rng(0)
        self._drawn: dict[object, Any] = {}
        self._values: dict[int, Any] = {}
        self._rules: dict[int, tuple[Callable[..., Any], list[Expr]]] = {}

    def gains(self, stored: Expr) -> dict[int, tuple[float, float]]:
        """For each value on the way to `stored`, what a relative error in it and an absolute one do to that
        result's norm, at worst. Empty unless the result is a formula of inputs with declared ranges."""
        with np.errstate(all="ignore"):
            result = self._value(stored)
            before = {id(one) for one in self.flow.closure([stored], self._parts)}
            if result is None or len(before) > MOST_NODES or not np.isfinite(result).all():
                return {}
            norm, slopes, found = _norms(result), {id(stored): np.ones(_SHAPE)}, {}
            for key in reversed(self._values):
                if key not in slopes:
                    continue
                slope = slopes[key]
                relative, absolute = (
                    np.max(_norms(one) / norm) for one in (slope * self._values[key], slope)
                )
                found[key] = (
                    float(np.nan_to_num(relative, nan=math.inf)),
                    float(np.nan_to_num(absolute, nan=math.inf)),
                )
                for part, own in self._slopes(key):
                    slopes[id(part)] = slopes.get(id(part), 0) + slope * own
            return found

    def _parts(self, expr: Expr) -> list[Expr]:
        return self._rules[id(expr)][1] if id(expr) in self._rules else []

    def _slopes(self, key: int) -> list[tuple[Expr, Any]]:
        if key not in self._rules:
            return []
        rule, parts = self._rules[key]
        values, found = [self._values[id(part)] for part in parts], []
        for position, part in enumerate(parts):
            if is_floating(part.type):
                nudge = _NUDGE * (np.abs(values[position]) + _NUDGE)
                nudged = rule(*values[:position], values[position] + nudge, *values[position + 1 :])
                found.append((part, (nudged - self._values[key]) / nudge))
        return found

    def _value(self, expr: Expr) -> Any:
        """Operands are entered before their users."""
        if id(expr) not in self._values:
            self._values[id(expr)] = None  # For a value that depends on itself.
            value = self._work_out(expr)
            del self._values[id(expr)]
            self._values[id(expr)] = value
        return self._values[id(expr)]

    def _work_out(self, expr: Expr) -> Any:
        known, parts = self.flow.range(expr), operands(expr)
        rule: Callable[..., Any] | None = None
        match expr:
            case _ if not is_floating(expr.type) and expr.type != BOOL:
                return None
            case _ if known.point is not None:
                return np.float64(known.point)
            case ir.Load(base):
                buffers = self.flow.buffers.of(base)
                is_input = len(buffers) == 1 and buffers <= self.flow.known.keys()
                return self._data(expr, next(iter(buffers)), known) if is_input else None
            case ir.Read(symbol) if not self.flow.is_set_in_body(expr):
                is_input = symbol in self.flow.known and not self.flow.inputs(expr)
                return self._argument(symbol, known) if is_input else None
            case ir.Read() | ir.Convert():
                parts = self.flow.inputs(expr)
                rule = np.positive if len(parts) == 1 and is_floating(parts[0].type) else None
            case ir.Select():
                rule = np.where
            case ir.Unary(op) | ir.Binary(op) | ir.Call(op=str(op)):
                rule = _OPERATIONS.get(op)
        values = [self._value(part) for part in parts] if rule else []
        if rule is None or any(value is None for value in values):
            return None
        self._rules[id(expr)] = rule, parts
        return rule(*values)

    def _argument(self, symbol: ir.Symbol, known: Interval) -> Any:
        if symbol not in self._drawn:
            shares = self._random.permutation(np.linspace(-0.5, 1.5, ARGUMENTS).clip(0, 1))  # Often an end.
            self._drawn[symbol] = _within(known, shares[None, :, None])
        return self._drawn[symbol]

    def _data(self, load: ir.Load, buffer: ir.Symbol, known: Interval) -> Any:
        """Spread over the range; over a small part of it; and smooth, with a buffer's elements alike."""
        if load not in self._drawn:
            own = self._random.random(_SHAPE[1:])
            if buffer not in self._drawn:
                self._drawn[buffer] = self._random.random(_SHAPE[1:])
            wide = _within(known, own)
            nearest = min(max(known.low, 0), known.high)
            smooth = _within(known, 0.99 * self._drawn[buffer] + 0.01 * own)
            self._drawn[load] = np.stack([wide, nearest + (wide - nearest) / SHRINK, smooth])
        return self._drawn[load]


_SHAPE = 3, ARGUMENTS, POINTS


def _within(known: Interval, shares: Any) -> Any:
    return known.low + (known.high - known.low) * shares


def _norms(values: Any) -> Any:
    return np.sqrt(np.mean(np.broadcast_to(values, _SHAPE) ** 2, axis=-1))
