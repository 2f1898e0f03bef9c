"""How each value differs between the neighbouring threads that become the lanes of one.

A value is uniform (stride 0), steps by one from lane to lane (stride 1 or -1), or is varying. For the
first two, the packed thread keeps lane 0's value, and its remainder modulo the width tells whether a
wide access there is aligned. An index is taken not to pass the end of its type within one pack.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import gcd

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.liveness import Liveness
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import assigned, declared, find, map_bodies, operands
from halfconv.ir.types import (
    Array,
    Pointer,
    Scalar,
    Type,
    bits_of,
    innermost,
    is_index,
    is_integer,
    vector_of,
)

# A buffer whose start must be aligned, or a macro that must be a multiple of the width.
Premise = Symbol | ir.Literal
Given = Mapping[Symbol | ir.Coordinate, "Shape"]

LARGEST_EXTENT = 1 << 20  # A larger constant may be there to make a product wrap.


@dataclass(frozen=True)
class Shape:
    stride: int | None
    modulus: int = 1  # Lane 0's value is `remainder` modulo this, given the premises.
    remainder: int = 0
    premises: frozenset[Premise] = frozenset()
    wraps: bool = False  # It is unsigned, and may stand for a negative number.
    is_natural: bool = False  # It is known not to be negative.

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


UNIFORM, VARYING, COUNT = Shape(0), Shape(None), Shape(0, is_natural=True)


def _combined(stride: int | None, modulus: int, remainder: int, *parts: Shape) -> Shape:
    if stride not in (0, 1, -1):
        return VARYING
    premises = frozenset[Premise]().union(*(part.premises for part in parts if modulus > 1))
    wraps, is_natural = any(part.wraps for part in parts), all(part.is_natural for part in parts)
    return Shape(stride, modulus, remainder % modulus, premises, wraps, is_natural)


class Lanes:
    """`function` has no `return` or `continue`. `given` has the shapes of what stands for coordinates."""

    def __init__(self, function: Function, width: int, given: Given) -> None:
        self.width, self.live, self._given = width, Liveness(function.body), given
        self.required: set[Premise] = set()  # What strides rest on. The rest matter only to alignment.
        self._written = Buffers(function).written
        self._extents = {stmt.symbol: stmt.extents for stmt in find(function.body, ir.Declare)}
        self._variables: dict[Symbol, Shape] = {
            symbol: Shape(0, width, 0, frozenset([symbol]))
            if isinstance(symbol.type, Pointer)
            else Shape(0, wraps=_is_unsigned(symbol.type))
            for symbol in function.parameters
        } | {symbol: shape for symbol, shape in given.items() if isinstance(symbol, Symbol)}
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

    def vector(self, access: ir.Load | ir.Store | ir.Atomic) -> Shape | None:
        """In vectors, the address of the one that `access` names a member of."""
        row, member = access.base, access.index
        is_member = isinstance(member, ir.Literal) and not member.name
        if not isinstance(row, ir.Row) or not is_member or not (vector := vector_of(row.base.type)):
            return None
        if self.may_wrap(row.index) or not 0 <= int(getattr(member, "value", 0)) < len(vector.members):
            return None
        return self.address(row.base, row.index)

    def stride_of(self, access: ir.Load | ir.Store | ir.Atomic) -> int | None:
        """From lane to lane, in elements or in whole vectors."""
        return (self.vector(access) or self.address(access.base, access.index)).stride

    def may_wrap(self, index: Expr) -> bool:
        """Whether lane 0's element may lie four billion elements from its neighbour's."""
        shape = self.shape(index)
        return shape.wraps and bits_of(index.type) == 32 and not self.is_aligned(shape)

    def shape(self, expr: Expr) -> Shape:
        width = self.width
        match expr:
            case ir.Read(symbol):
                return self.of_variable(symbol)
            case ir.Coordinate():
                return self._given.get(expr, COUNT)
            case ir.Literal(int(value), None) if is_integer(expr.type):
                wraps = bits_of(expr.type) == 32 and value >= 1 << 31
                return Shape(0, width, value % width, wraps=wraps, is_natural=0 <= value <= LARGEST_EXTENT)
            case ir.Literal(int(value)) if is_integer(expr.type) and value % width == 0:
                return Shape(0, width, 0, frozenset([expr]))
            case ir.Convert(operand) if is_integer(operand.type) and is_integer(expr.type):
                return self._converted(expr, operand)
            case ir.Convert(operand) if _element_bits(operand) and _element_bits(operand) == _element_bits(
                expr
            ):
                return self.shape(operand)
            case ir.Convert(ir.Read(Symbol(space="parameter")) as start) if (
                vector_of(start.type) and _element_bits(expr) == bits_of(innermost(start.type))
            ) and (shape := self.shape(start)).stride == 0:
                return shape if self.is_aligned(shape) else UNIFORM
            case ir.Row(base, index) if not vector_of(base.type):
                return self._row(base, index)
            case ir.Binary("/" | "%" | "&" | ">>" | "^" | "|" | "<" | ">=" as op, left, right) if is_integer(
                left.type
            ):
                return self._by_packs(expr, op, left, right)
            case ir.Binary("+" | "-" as op, left, right) if is_integer(right.type):
                other = self.shape(right)
                if isinstance(left.type, Pointer | Array) and (
                    self.may_wrap(right) or not (_element_bits(left) or vector_of(left.type))
                ):
                    return UNIFORM if other.stride == 0 and self.is_uniform(left) else VARYING
                return _sum(self.shape(left), other if op == "+" else _negated(other, right))
            case ir.Unary("-", operand) if is_integer(expr.type):
                return _negated(self.shape(operand), operand)
            case ir.Binary("*", left, right) | ir.Call(_, (left, right), "mul") if is_integer(expr.type):
                return self._product(left, right)
            case ir.Binary("<<", left, ir.Literal(int(places), None)) if 0 <= places < 31:
                return self._product(left, ir.number(1 << places))
            case ir.Select(test, chosen, other) if is_index(expr.type) and self.is_uniform(test):
                if (shape := self.shape(chosen) | self.shape(other)).stride != 0:
                    return shape
            case ir.Helper("whenever"):
                return UNIFORM
            case ir.Collective(op) if op in ir.VOTES:
                return self.vote(expr)
        if ir.has_effects(expr) or any(self.shape(operand).stride != 0 for operand in operands(expr)):
            return VARYING
        return Shape(0, wraps=_is_unsigned(expr.type) and not isinstance(expr, ir.Literal))

    def vote(self, expr: Expr) -> Shape:
        return Shape(0, wraps=_is_unsigned(expr.type))

    def _by_packs(self, expr: Expr, op: str, left: Expr, right: Expr) -> Shape:
        """A pack that starts at a multiple of the width never straddles another, as in `i / 32`."""
        a, b = self.shape(left), self.shape(right)
        shrinks = op in ("/", "%", ">>", "&")
        wraps = _is_unsigned(expr.type) and (a.wraps or not shrinks)
        is_natural = a.is_natural and (op in ("%", ">>", "&") or b.is_natural)
        uniform = Shape(0, wraps=wraps, is_natural=is_natural)
        if a.stride == b.stride == 0:
            return uniform
        if a.stride != 1 or b.stride != 0 or not self.is_aligned(a):
            return VARYING
        stepping = replace(uniform, stride=1, modulus=self.width)
        by_multiple = self.is_aligned(b)
        result = VARYING
        if op in ("/", "%") and by_multiple and (a.is_natural or _is_unsigned(left.type)):
            result = uniform if op == "/" else stepping
        elif op == "&" and b.modulus == self.width and b.remainder in (0, self.width - 1):
            result = stepping if b.remainder else replace(uniform, modulus=self.width)
        elif op in ("^", "|") and by_multiple:
            result = stepping
        elif op == ">>" and isinstance(right, ir.Literal) and not right.name:
            result = uniform if 2**right.value >= self.width else VARYING
        # A test at run time costs less than a premise, which another build may break.
        elif op in ("<", ">=") and by_multiple and not a.premises | b.premises:
            result = UNIFORM
        if result != VARYING:
            self.required |= a.premises | b.premises
        return result

    def _row(self, base: Expr, index: Expr) -> Shape:
        """In scalars, like the shape of any pointer to them."""
        start, offset = self.shape(base), self.shape(index)
        if start.stride != 0 or offset.stride != 0:
            return VARYING
        root, depth = base, 1
        while isinstance(root, ir.Row):
            root, depth = root.base, depth + 1
        # Only a declaration tells whether a row's length is a macro's.
        written = self._extents.get(root.symbol) if isinstance(root, ir.Read) else None
        lengths = _lengths(root.type)
        if written is None or not isinstance(innermost(root.type), Scalar) or isinstance(root.type, Pointer):
            return UNIFORM
        extents = [*map(ir.number, lengths[: len(lengths) - len(written)]), *written]
        rows = (shape for shape in map(self.shape, extents[depth:]) if self.is_aligned(shape))
        return _sum(start, next(rows, UNIFORM))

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
        a, b = (
            replace(shape, is_natural=shape.is_natural or _is_extent(side))
            for shape, side in ((a, left), (b, right))
        )
        for alone in sorted((a, b), key=lambda shape: len(shape.premises)):
            if self.is_aligned(alone):
                return replace(alone, wraps=a.wraps or b.wraps, is_natural=a.is_natural and b.is_natural)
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
            if isinstance(stmt, ir.Declare) and stmt.symbol.space == "shared":
                self._merge(stmt.symbol, Shape(0, self.width if stmt.symbol.alignment >= ACCESS_BYTES else 1))
            elif isinstance(stmt, ir.Declare) and isinstance(stmt.symbol.type, Array):
                is_table = stmt.value and stmt.symbol not in self._written and self.is_uniform(stmt.value)
                self._merge(stmt.symbol, UNIFORM if is_table else VARYING)
            elif isinstance(stmt, ir.Declare | ir.Assign) and stmt.value:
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


class WarpLanes(Lanes):
    """Takes the threads of a whole warp for the lanes, and tells only what is uniform among them."""

    def __init__(self, function: Function, packed: Lanes) -> None:
        threads = [ir.coordinate("threadIdx", axis) for axis in ("x", "y", "z", ir.ALL_AXES)]
        stepping = [key for key, shape in packed._given.items() if shape.stride]
        super().__init__(function, ir.WARP, dict.fromkeys([*threads, *stepping], VARYING))

    def vote(self, expr: Expr) -> Shape:
        return VARYING  # Each tile has its own.


def _sum(a: Shape, b: Shape) -> Shape:
    if a.stride is None or b.stride is None:
        return VARYING
    return _combined(a.stride + b.stride, min(a.modulus, b.modulus), a.remainder + b.remainder, a, b)


def _negated(shape: Shape, expr: Expr) -> Shape:
    if shape.stride is None:
        return VARYING
    remainder = -shape.remainder % shape.modulus
    return Shape(-shape.stride, shape.modulus, remainder, shape.premises, _is_unsigned(expr.type))


def _element_bits(pointer: Expr) -> int | None:
    """Of a pointer to scalars."""
    element = pointer.type.element if isinstance(pointer.type, Pointer | Array) else None
    return element.bits if isinstance(element, Scalar) else None


def _lengths(type_: Type) -> list[int]:
    return [type_.length, *_lengths(type_.element)] if isinstance(type_, Array) and not type_.vector else []


def _is_extent(factor: Expr) -> bool:
    """A positive macro that multiplies is positive in any build."""
    inner = factor.operand if isinstance(factor, ir.Convert) else factor
    return isinstance(inner, ir.Literal) and 0 < inner.value <= LARGEST_EXTENT


def _is_unsigned(type_: Type) -> bool:
    return isinstance(type_, Scalar) and type_.kind == "unsigned"


def _is_row_length(factor: Expr, row: Expr) -> bool:
    """A parameter that multiplies a thread's row is not negative."""
    inner = factor.operand if isinstance(factor, ir.Convert) else factor
    is_position = any("Idx" in node.name for node in find(row, ir.Coordinate))
    is_row = is_position or (isinstance(row, ir.Read) and row.symbol.space == "local")
    return is_row and isinstance(inner, ir.Read) and inner.symbol.space == "parameter"
