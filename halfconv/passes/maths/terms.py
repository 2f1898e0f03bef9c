"""Takes float products apart and puts them together, with their constants gathered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfconv.analysis.formats import GENERATED
from halfconv.analysis.intervals import Interval
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function
from halfconv.ir.traverse import map_bodies, map_operands, operands, walk
from halfconv.ir.types import FLOAT, is_floating

LOG2_E, ROOT_2 = math.log2(math.e), math.sqrt(2)
MODERATE = Interval(1e-8, 1e8)
_NEARLY = 2.0**-22  # Constants that an author wrote to float's digits undo each other to within this.


def number(value: float) -> Expr:
    return ir.number(float(np.float32(value)), FLOAT)


def library(op: str, *arguments: Expr) -> Expr:
    return ir.Call(f"{op}f", arguments, op, type=FLOAT, span=arguments[0].span)


def helper(name: str, op: str, *arguments: Expr) -> Expr:
    """A float function among the generated helpers, which analyses take for `op`."""
    return ir.Call(GENERATED + name, arguments, op, type=FLOAT, span=arguments[0].span)


def is_constant(expr: Expr) -> bool:
    """Whether the compiler works it out."""
    kinds = ir.Literal | ir.Unary | ir.Binary | ir.Convert
    return all(isinstance(one, kinds) or (isinstance(one, ir.Call) and one.op) for one in walk(expr))


def plain_value(expr: Expr) -> float | None:
    """Of a finite number that no other build changes."""
    match expr:
        case ir.Literal(value, None, assumes=None, macro=None) if abs(value) < 2.0**127:
            return float(value)
        case ir.Convert(ir.Literal() as operand, macro=None) if is_floating(expr.type):
            return plain_value(operand)
        case ir.Unary("-", operand, macro=None) if (inner := plain_value(operand)) is not None:
            return -inner if is_floating(expr.type) or operand.type == ir.number(0).type else None
    return None


class Product(NamedTuple):
    scale: float = 1
    constants: tuple[Expr, ...] = ()  # Those that keep their names, for the compiler to multiply.
    factors: tuple[Expr, ...] = ()

    def times(self, other: "Product") -> "Product":
        return Product(
            self.scale * other.scale, self.constants + other.constants, self.factors + other.factors
        )

    @property
    def coefficient(self) -> "Product":
        return self._replace(factors=())

    @property
    def expr(self) -> Expr:
        parts = [*self.constants, *self.factors]
        if not parts or abs(abs(self.scale) - 1) > _NEARLY:
            parts.insert(0, number(self.scale))
        elif self.scale < 0:
            parts[0] = ir.Unary("-", parts[0], type=FLOAT)
        return multiplied(parts)


def multiplied(parts: Sequence[Expr]) -> Expr:
    return reduce(lambda left, right: ir.binary("*", left, right), parts)


def product_of(expr: Expr) -> Product:
    if (value := plain_value(expr)) is not None:
        return Product(value)
    if is_constant(expr):
        return Product(1, (expr,))
    match expr:
        case ir.Binary("*", left, right):
            return product_of(left).times(product_of(right))
        case ir.Unary("-", operand):
            return product_of(operand).times(Product(-1))
    return Product(1, (), (expr,))


def is_moderate(flow: Values, expr: Expr) -> bool:
    """Whether the constants of a product can be gathered with no risk of leaving float's range."""
    if is_constant(expr):
        return flow.range(expr).magnitude in MODERATE
    is_product = isinstance(expr, ir.Binary | ir.Unary) and expr.op == "*-"[isinstance(expr, ir.Unary)]
    return not is_product or all(is_moderate(flow, part) for part in operands(expr))


def with_expressions(function: Function, change: Callable[[Expr], Expr]) -> Function:
    """`change` takes each statement's own operands. The function is the same object if none changes."""

    def visit(body: Body) -> Body:
        return tuple(map_bodies(map_operands(stmt, change), visit) for stmt in body)

    body = visit(function.body)
    is_same = all(old is new for old, new in zip(function.body, body, strict=True))
    return function if is_same else replace(function, body=body)
