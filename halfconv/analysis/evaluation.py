"""The value of an expression that the launch alone decides."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from halfconv.analysis.relations import Dim3
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import COMPARE
from halfconv.ir.types import is_floating

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    **COMPARE,
}


def at_launch(expr: ir.Expr, grid: Dim3, block: Dim3, arguments: Mapping[str, float]) -> Any:
    """As C works it out, but with no overflow. Raises ZeroDivisionError."""

    def value(expr: ir.Expr) -> Any:
        match expr:
            case ir.Literal(number):
                return number
            case ir.Read(symbol):
                return arguments[symbol.name]
            case ir.Coordinate("gridDim" | "blockDim" as name, axis):
                return (grid if name == "gridDim" else block)["xyz".index(axis)]
            case ir.Binary("&&", left, right):
                return value(left) and value(right)
            case ir.Binary("||", left, right):
                return value(left) or value(right)
            case ir.Binary("/", left, right) if is_floating(expr.type):
                return value(left) / value(right)
            case ir.Binary("/" | "%" as op, left, right):
                a, b = value(left), value(right)
                quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
                return quotient if op == "/" else a - quotient * b
            case ir.Binary(op, left, right):
                return _OPERATORS[op](value(left), value(right))
            case ir.Select(condition, chosen, other):
                return value(chosen if value(condition) else other)
            case ir.Unary("!", operand):
                return not value(operand)
            case ir.Unary("-", operand):
                return -value(operand)
            case ir.Unary("+", operand) | ir.Convert(operand):
                return value(operand)
        raise AssertionError(expr)

    return value(expr)
