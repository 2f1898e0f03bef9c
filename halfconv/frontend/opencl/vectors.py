"""Lowers OpenCL's vector expressions, one component at a time.

    float2 v = x[i].yx * a;        ->        float v_x = x[i].y * a; float v_y = x[i].x * a;

Expressions have no effects in the IR, so the order of the components does not matter until they are assigned,
and they are assigned as if all at once.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import combined, is_update
from halfconv.frontend.islands import Holes
from halfconv.frontend.lowering import checked_name, refusal
from halfconv.frontend.members import member_name
from halfconv.frontend.opencl.swizzles import positions_of, swizzles_in
from halfconv.frontend.shapes import Shape, shape_for, shape_of
from halfconv.frontend.statements import Statements
from halfconv.frontend.values import NeedsMemory, Parts, Stored, element_at, pinned, stripped, truth
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import contains, copied, find
from halfconv.ir.types import (
    BOOL,
    INT,
    Array,
    Opaque,
    Pointer,
    Scalar,
    Type,
    bits_of,
    common_type,
    is_floating,
)

_OPERATORS = ("BINARY_OPERATOR", "UNARY_OPERATOR", "CONDITIONAL_OPERATOR")


class Vectors(Statements):
    def _explicit(self, cursor: Cursor) -> Expr:
        kind, parts = cursor.kind, cursor.expressions
        if kind == "SWIZZLE_EXPR":
            return self._swizzle(cursor)
        if kind == "ARRAY_SUBSCRIPT_EXPR" and vector_shape(parts[0]):
            return self._subscript(cursor)
        shape = vector_shape(cursor)
        if shape and kind == "INIT_LIST_EXPR":
            swizzles_in(self.definition)  # It refuses one that looks like a plain read of this literal.
            return self._literal(shape, cursor)
        if shape and kind == "CSTYLE_CAST_EXPR":
            return self._converted(self.value(parts[-1]), cursor)
        if (
            shape
            and kind in _OPERATORS
            and not is_update(cursor)
            and (values := self._computed(cursor, shape))
        ):
            return vector(shape, values, cursor)
        return super()._explicit(cursor)

    def _converted(self, value: Expr, cursor: Cursor) -> Expr:
        shape = vector_shape(cursor)
        if shape is None or (isinstance(value, Parts | Stored) and value.shape is shape):
            return super()._converted(value, cursor)
        if isinstance(value, Parts | Stored):
            raise refusal(cursor, f"a cast from {value.shape.name} to {shape.name}")
        if stripped(cursor.expressions[-1]).type == BOOL:  # Compilers differ on whether true is 1 or -1.
            raise refusal(cursor, "a bool as a vector")
        one = ir.converted(value, shape.fields[0].type)
        return vector(shape, self.spread(one, len(shape.fields)), cursor)

    def spread(self, value: Expr, count: int) -> list[Expr]:
        """A scalar for each component."""
        value = self.settled(value, "each") if count > 1 else value
        return [copied(value) for _ in range(count)]

    def settled(self, value: Expr, name: str) -> Expr:
        """In a form that costs nothing to repeat."""
        inner = value.operand if isinstance(value, ir.Convert | ir.Unary) else value
        is_cheap = isinstance(inner, ir.Read | ir.Literal | ir.Coordinate)
        return value if is_cheap else self.held(value, name)

    def components(self, value: Expr, cursor: Cursor) -> list[Expr]:
        """To be read. Those of a vector in memory are loaded together, and a scalar is its own."""
        if not isinstance(value, Parts | Stored):
            return [value]
        values = self.contents(value, value.shape, cursor)
        if isinstance(value, Parts):
            return [copied(one) for one in values]
        name = next((one.symbol.name for one in find(value.base, ir.Read)), "loaded")
        fields = value.shape.fields
        return [self.held(one, f"{name}.{field.name}") for one, field in zip(values, fields, strict=True)]

    def operands(self, cursors: Sequence[Cursor], count: int) -> list[list[Expr]]:
        """The `count` components of each. A scalar is spread."""
        lowered = []
        for cursor in cursors:
            values = self.components(self.value(cursor), cursor)
            lowered.append((values if len(values) > 1 else self.spread(values[0], count), len(self.pending)))
        return [[self.as_it_was(one, start) for one in values] for values, start in reversed(lowered)][::-1]

    def _swizzle(self, cursor: Cursor) -> Expr:
        (written,) = cursor.children
        whole, record = self.value(written), written.layers.record
        shape = shape_for(record) if record else None
        known = swizzles_in(self.definition)
        if shape is None or cursor.node not in known:
            raise refusal(cursor, "this swizzle")
        if isinstance(written.type, Pointer):
            whole = self.as_struct(element_at(*ir.subscript(whole), cursor), shape, cursor)
        positions = positions_of(known[cursor.node], len(shape.fields))
        if len(positions) > 1:
            whole = self._in_place(whole)
        members = self.leaves(whole, shape, cursor)
        if len(members) in positions:  # The padding of a vector of three.
            members.append(self.held(ir.number(0, members[0].type), "padding"))
        for position in {one for one in positions if positions.count(one) > 1}:
            members[position] = self.settled(members[position], "each")
        chosen = [
            replace(self._unfused(copied(members[position])), span=cursor.span) for position in positions
        ]
        result = vector_shape(cursor)
        return vector(result, chosen, cursor) if result else chosen[0]

    def _unfused(self, value: Expr) -> Expr:
        """A compiler does not fuse a product with a sum across a vector literal or a swizzle."""
        inner = value.operand if isinstance(value, ir.Unary) else value
        is_product = isinstance(inner, ir.Binary) and inner.op == "*" and is_floating(inner.type)
        return self.held(value, "product") if is_product else value

    def _in_place(self, whole: Expr) -> Expr:
        """A store to one component must not move the others."""
        may_move = isinstance(whole, Stored) and contains((whole.base, whole.index), ir.Load, ir.Foreign)
        return pinned(whole, self.held, "target") if may_move else whole

    def _subscript(self, cursor: Cursor) -> Expr:
        written, index = cursor.expressions
        whole, position = self.value(written), index.constant
        assert isinstance(whole, Parts | Stored)
        if isinstance(position, int) and 0 <= position < len(whole.shape.fields):
            self.assume_all(index)
            return copied(self.leaves(whole, whole.shape, cursor)[position])
        if isinstance(whole, Parts):
            raise NeedsMemory(whole.origin)
        first = self.address_of(self.leaves(whole, whole.shape, cursor)[0], cursor)
        return ir.load(first, self.value(index), cursor.span)

    def _literal(self, shape: Shape, cursor: Cursor) -> Expr:
        element, lowered = shape.fields[0].type, []
        for part in cursor.expressions:
            values = self.components(self.value(part), part)
            lowered += [
                (ir.converted(value, element), len(self.pending)) for value in map(self._unfused, values)
            ]
        values = [self.as_it_was(value, start) for value, start in reversed(lowered)][::-1]
        zeros = [ir.number(0, element) for _ in shape.fields[len(values) :]]
        return vector(shape, [*values, *zeros], cursor)

    def _computed(self, cursor: Cursor, shape: Shape) -> list[Expr] | None:
        """None if it only chooses or fetches a whole vector."""
        parts, count, element = cursor.expressions, len(shape.fields), shape.fields[0].type
        if cursor.kind == "CONDITIONAL_OPERATOR":
            if not vector_shape(parts[0]):
                return None
            return [
                ir.Select(is_set(test), *(ir.converted(one, element) for one in sides), type=element)
                for test, *sides in zip(*self.operands(parts, count), strict=True)
            ]
        op = cursor.name if cursor.kind == "BINARY_OPERATOR" else cursor.unary_operator
        if op == "," or (op == "*" and len(parts) == 1):
            return None
        rows = zip(*self.operands(parts, count), strict=True)
        return [_unary(op, *row, element) if len(row) == 1 else _binary(op, *row, element) for row in rows]  # type: ignore[call-arg]

    def _update(self, cursor: Cursor, wanted: bool) -> Expr:
        """Unlike C++, C assigns a struct with no function."""
        first, *second = cursor.children
        shape = shape_of(first)
        if shape is None:
            return super()._update(cursor, wanted)
        if cursor.name == "=":
            value = self.value(second[0])
            with self.collecting() as effects:
                target = self._in_place(self.value(first))
            self.pending += effects
            self.assign_struct(target, value, shape, cursor)
            return target
        op = cursor.name[:-1] if second else cursor.unary_operator.strip("x")[0]
        element, count = shape.fields[0].type, len(shape.fields)
        given = self.operands(second, count)[0] if second else self.spread(ir.number(1, element), count)
        target = self._in_place(self.value(first))
        before = self.components(target, cursor)
        is_late = wanted and not second and cursor.unary_operator.startswith("x")
        before = [self.held(one, "before") for one in before] if is_late else before
        values = [_binary(op, *pair, element) for pair in zip(before, given, strict=True)]
        places = self.leaves(target, shape, cursor)
        self.assign_all(places, values, [member_name(place) for place in places], cursor)
        for position, stmt in enumerate(self.pending[-count:], len(self.pending) - count):
            if isinstance(stmt, ir.Assign) and getattr(stmt.value, "left", None) == ir.read(stmt.symbol):
                self.pending[position] = replace(stmt, sugar="op=")
        return vector(shape, [copied(one) for one in before], cursor) if is_late else target

    def initialised(self, target: Expr, type_: Type, shape: Shape | None, cursor: Cursor) -> Expr:
        if shape is None or not _is_one_vector(type_, shape):
            return super().initialised(target, type_, shape, cursor)
        values = self.operands([cursor], len(shape.fields))[0]
        values = [ir.converted(one, shape.fields[0].type) for one in values]
        self.assign_struct(target, vector(shape, values, cursor), shape, cursor)
        return target

    def _next(
        self, target: Expr, type_: Type, shape: Shape | None, items: deque[Cursor], whole: Cursor
    ) -> Expr:
        """A scalar in the place of a vector fills it. In that of a struct, it is the first member."""
        if shape and _is_one_vector(type_, shape) and items and isinstance(items[0].type, Scalar):
            return self.initialised(target, type_, shape, items.popleft())
        return super()._next(target, type_, shape, items, whole)

    def whole(self, value: Expr, cursor: Cursor) -> Expr:
        """A vector as one value again."""
        if not isinstance(value, Parts | Stored):
            return value
        holes = Holes()
        text = self.operand(value, cursor, holes)
        return ir.Foreign(text, tuple(holes.operands), "none", type=value.type, span=cursor.span)

    def operand(
        self,
        value: Expr,
        cursor: Cursor,
        holes: Holes,
        is_changed: bool = False,
        style: str = "",
        by_reference: bool = False,
    ) -> str:
        if not isinstance(value, Parts | Stored):
            return super().operand(value, cursor, holes, is_changed, style, by_reference)
        shape = value.shape
        assert isinstance(shape.type, Opaque)
        if shape.is_vector:
            return f"({shape.name})({', '.join(map(holes, self.components(value, cursor)))})"
        if any(field.shape for field in shape.fields):
            return super().operand(value, cursor, holes, is_changed, style, by_reference)
        members = ", ".join(map(holes, self.leaves(value, shape, cursor)))
        return f"({checked_name(shape.type.name, cursor)}){{{{{members}}}}}"


def vector_shape(cursor: Cursor) -> Shape | None:
    shape = shape_of(cursor)
    return shape if shape and shape.is_vector else None


def _is_one_vector(type_: Type, shape: Shape) -> bool:
    """`shape` may be that of an array's elements."""
    return shape.is_vector and (not isinstance(type_, Array) or type_.vector is not None)


def vector(shape: Shape, values: Sequence[Expr], cursor: Cursor) -> Parts:
    members = tuple(one if one.span else replace(one, span=cursor.span) for one in values)
    return Parts(shape, members, type=shape.type, span=cursor.span)


def mask(test: Expr, type_: Type) -> Expr:
    """In a vector, true is -1."""
    sides = (cast(ir.number(value), type_) for value in (-1, 0))
    return ir.Select(test, *sides, type=type_, span=test.span)


def is_set(value: Expr) -> Expr:
    """Whether the top bit is, which is what chooses between the components of vectors."""
    assert isinstance(value.type, Scalar)
    if isinstance(value, ir.Select) and value == mask(value.condition, value.type):
        return value.condition
    if value.type.kind == "unsigned":
        return _compared(">", value, ir.number(value.type.limits[1] >> 1, value.type))
    return _compared("<", value, ir.number(0, value.type))


def cast(value: Expr, type_: Type) -> Expr:
    """A conversion that is always written out, since it chooses among overloads or cuts off bits."""
    return value if value.type == type_ else ir.Convert(value, "", type=type_, span=value.span)


def _compared(op: str, left: Expr, right: Expr) -> Expr:
    assert isinstance(left.type, Scalar) and isinstance(right.type, Scalar)
    common = common_type(left.type, right.type)
    return ir.binary(op, ir.converted(left, common), ir.converted(right, common))


def _unary(op: str, operand: Expr, type_: Type) -> Expr:
    if op == "!":
        return mask(ir.negation(truth(operand)), type_)
    promoted = INT if bits_of(type_) < 32 else type_
    result = ir.Unary(op, ir.converted(operand, promoted), type=promoted, span=operand.span)
    return operand if op == "+" else cast(result, type_)


def _binary(op: str, left: Expr, right: Expr, type_: Type) -> Expr:
    """Components are not promoted: a result is cut to their size, and so is the count of a shift."""
    if op in ir.COMPARISONS:
        return mask(_compared(op, left, right), type_)
    if op in ("&&", "||"):
        return mask(ir.binary(op, truth(left), truth(right)), type_)
    if op in ("<<", ">>") and bits_of(type_) < 32:
        right = ir.binary("&", ir.converted(right, INT), ir.number(bits_of(type_) - 1))
    result = combined(op, left, right)
    return cast(result.operand, type_) if isinstance(result, ir.Convert) else result
