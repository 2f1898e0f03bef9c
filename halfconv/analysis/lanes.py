"""How each value differs between the neighbouring threads that become the lanes of one.

A value is uniform (stride 0), steps by one from lane to lane (stride 1 or -1), or is varying. For the
first two, the packed thread keeps lane 0's value, and its remainder modulo the width tells whether a
wide access there is aligned. An index is taken not to pass the end of its type within one pack.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import gcd

from halfconv.analysis.liveness import Liveness
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import assigned, declared, find, map_bodies, operands
from halfconv.ir.types import Array, Pointer, Scalar, Type, bits_of, is_integer

# A buffer whose start must be aligned, or a macro that must be a multiple of the width.
Premise = Symbol | ir.Literal


@dataclass(frozen=True)
class Shape:
    stride: int | None
    modulus: int = 1  # Lane 0's value is `remainder` modulo this, given the premises.
    remainder: int = 0
    premises: frozenset[Premise] = frozenset()
    wraps: bool = False  # It is unsigned, and may stand for a negative number.

    def __or__(self, other: "Shape") -> "Shape":
        if self.stride != other.stride:
            return VARYING
        return _combined(
            self.stride,
            gcd(self.modulus, other.modulus, self.remainder - other.remainder),
            self.remainder,
            self,
            other,
        )


UNIFORM, VARYING = Shape(0), Shape(None)


def _combined(stride: int | None, modulus: int, remainder: int, *parts: Shape) -> Shape:
    if stride not in (0, 1, -1):
        return VARYING
    premises = frozenset[Premise]().union(*(part.premises for part in parts if modulus > 1))
    return Shape(stride, modulus, remainder % modulus, premises, any(part.wraps for part in parts))


class Lanes:
    """`function` has no `return` or `continue`. `given` has the shapes of what stands for coordinates."""

    def __init__(self, function: Function, width: int, given: Mapping[Symbol, Shape]) -> None:
        self.width, self.live = width, Liveness(function.body)
        self._given = given
        self._variables: dict[Symbol, Shape] = {
            symbol: Shape(0, width, 0, frozenset([symbol]))
            if isinstance(symbol.type, Pointer)
            else Shape(0, wraps=_is_unsigned(symbol.type))
            for symbol in function.parameters
        } | dict(given)
        self._settled = False
        while not self._settled:
            self._settled = True
            self._body(function.body)

    def of_variable(self, symbol: Symbol) -> Shape:
        return self._variables.get(symbol, UNIFORM)

    def is_uniform(self, expr: Expr) -> bool:
        return self.shape(expr).stride == 0

    def is_aligned(self, shape: Shape) -> bool:
        return shape.modulus == self.width and shape.remainder == 0

    def diverges(self, loop: ir.Loop) -> bool:
        """Whether lanes may leave the loop at different times."""

        def breaks(body: Body, divergent: bool) -> bool:
            return any(
                (isinstance(stmt, ir.Break) and divergent)
                or (isinstance(stmt, ir.Block) and breaks(stmt.body, divergent))
                or (
                    isinstance(stmt, ir.If)
                    and breaks(stmt.then + stmt.otherwise, divergent or not self.is_uniform(stmt.condition))
                )
                for stmt in body
            )

        return not self.is_uniform(loop.condition) or breaks(loop.body, False)

    def address(self, base: Expr, index: Expr) -> Shape:
        """In elements."""
        return _sum(self.shape(base), self.shape(index))

    def may_wrap(self, index: Expr) -> bool:
        """Whether lane 0's element may lie four billion elements from its neighbour's."""
        shape = self.shape(index)
        return shape.wraps and bits_of(index.type) == 32 and not self.is_aligned(shape)

    def shape(self, expr: Expr) -> Shape:
        width = self.width
        match expr:
            case ir.Read(symbol):
                return self.of_variable(symbol)
            case ir.Literal(int(value), None) if is_integer(expr.type):
                return Shape(0, width, value % width, wraps=bits_of(expr.type) == 32 and value >= 1 << 31)
            case ir.Literal(int(value)) if is_integer(expr.type) and value % width == 0:
                return Shape(0, width, 0, frozenset([expr]))
            case ir.Convert(operand) if is_integer(operand.type) and is_integer(expr.type):
                return self._converted(expr, operand)
            case ir.Binary("+" | "-" as op, left, right) if is_integer(right.type):
                other = self.shape(right)
                if isinstance(left.type, Pointer | Array) and (
                    self.may_wrap(right) or not _holds_scalars(left)
                ):
                    return UNIFORM if other.stride == 0 and self.is_uniform(left) else VARYING
                return _sum(self.shape(left), other if op == "+" else _negated(other, right))
            case ir.Unary("-", operand) if is_integer(expr.type):
                return _negated(self.shape(operand), operand)
            case ir.Binary("*", left, right) | ir.Call(_, (left, right), "mul") if is_integer(expr.type):
                return self._product(left, right)
            case ir.Binary("<<", left, ir.Literal(int(places), None)) if 0 <= places < 31:
                return self._product(left, ir.number(1 << places))
            case ir.Helper("whenever"):
                return UNIFORM
        shapes = [self.shape(operand) for operand in operands(expr)]
        if any(shape.stride != 0 for shape in shapes):
            return VARYING
        shrinks = isinstance(expr, ir.Binary) and expr.op in ("/", "%", ">>", "&")
        is_small = isinstance(expr, ir.Coordinate | ir.Literal) or (shrinks and not shapes[0].wraps)
        return Shape(0, wraps=_is_unsigned(expr.type) and not is_small)

    def _converted(self, expr: Expr, operand: Expr) -> Shape:
        shape = self.shape(operand)
        assert isinstance(expr.type, Scalar) and isinstance(operand.type, Scalar)
        if expr.type.bits < 32 or (expr.type.bits > 32 and self.may_wrap(operand)):
            return Shape(0, wraps=shape.wraps) if shape.stride == 0 else VARYING
        may_be_negative = operand.type.kind == "signed" and not (
            isinstance(operand, ir.Literal) and operand.value >= 0
        )
        return replace(shape, wraps=expr.type.kind == "unsigned" and (shape.wraps or may_be_negative))

    def _product(self, left: Expr, right: Expr) -> Shape:
        a, b = self.shape(left), self.shape(right)
        if a.stride != 0 or b.stride != 0:
            return VARYING
        a, b = (
            replace(a, wraps=False) if _is_row_length(left, right) else a,
            replace(b, wraps=False) if _is_row_length(right, left) else b,
        )
        for alone in sorted((a, b), key=lambda shape: len(shape.premises)):
            if self.is_aligned(alone):
                return replace(alone, wraps=a.wraps or b.wraps)
        modulus = gcd(self.width, a.modulus * b.modulus, a.modulus * b.remainder, b.modulus * a.remainder)
        return _combined(0, modulus, a.remainder * b.remainder, a, b)

    def _merge(self, symbol: Symbol, shape: Shape) -> None:
        before = self._variables.get(symbol)
        after = shape if before is None else before | shape
        if after != before and symbol not in self._given:
            self._variables[symbol], self._settled = after, False

    def _body(self, body: Body) -> Body:
        for stmt in body:
            map_bodies(stmt, self._body)
            for symbol in self._set_apart(stmt):
                self._merge(symbol, VARYING)
            if isinstance(stmt, ir.Declare | ir.Assign) and stmt.value:
                self._merge(stmt.symbol, self.shape(stmt.value))
        return body

    def _set_apart(self, stmt: Stmt) -> set[Symbol]:
        """The variables that `stmt` sets in some lanes only, and that are read afterwards."""
        after = self.live.after[id(stmt)]
        match stmt:
            case ir.Atomic():
                return assigned(stmt)
            case ir.If(condition, then, otherwise) if not self.is_uniform(condition):
                return (assigned(stmt) & after) | (assigned(then) & self.live.into(otherwise))
            case ir.Loop() if self.diverges(stmt):
                return assigned(stmt) & after - set(declared(stmt))
        return set()


def _sum(a: Shape, b: Shape) -> Shape:
    if a.stride is None or b.stride is None:
        return VARYING
    return _combined(a.stride + b.stride, min(a.modulus, b.modulus), a.remainder + b.remainder, a, b)


def _negated(shape: Shape, expr: Expr) -> Shape:
    if shape.stride is None:
        return VARYING
    return replace(
        shape, stride=-shape.stride, remainder=-shape.remainder % shape.modulus, wraps=_is_unsigned(expr.type)
    )


def _holds_scalars(pointer: Expr) -> bool:
    return isinstance(pointer.type, Pointer | Array) and isinstance(pointer.type.element, Scalar)


def _is_unsigned(type_: Type) -> bool:
    return isinstance(type_, Scalar) and type_.kind == "unsigned"


def _is_row_length(factor: Expr, row: Expr) -> bool:
    """A parameter that multiplies a thread's row is not negative."""
    inner = factor.operand if isinstance(factor, ir.Convert) else factor
    is_position = any("Idx" in node.name for node in find(row, ir.Coordinate))
    is_row = is_position or (isinstance(row, ir.Read) and row.symbol.space == "local")
    return is_row and isinstance(inner, ir.Read) and inner.symbol.space == "parameter"
