"""Lowers the functions of CUDA's library that the IR has nodes for."""

from dataclasses import replace

from halfconv.frontend import library
from halfconv.frontend.bits import bit_cast, can_bit_cast
from halfconv.frontend.clang import Cursor
from halfconv.frontend.inlining import Inlining
from halfconv.frontend.members import member_name
from halfconv.frontend.objects import zero_of
from halfconv.frontend.shapes import shape_for, shape_of
from halfconv.frontend.typemap import CUDA_VECTOR
from halfconv.frontend.values import Parts, element_at, pinned, stripped
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import changed, contains, copied
from halfconv.ir.types import (
    FLOAT,
    Array,
    Opaque,
    Pointer,
    Scalar,
    Type,
    bits_of,
    element_of,
    innermost,
    is_narrow,
)

LONGEST_COPY = 256  # In bytes, of a `memcpy` that is written out.


class Intrinsics(Inlining):
    def intrinsic(self, cursor: Cursor, callee: Cursor, owner: Expr | None, wanted: bool) -> Expr | None:
        """None if it is not known, and then nothing has been lowered."""
        name, given, type_, span = callee.name, cursor.arguments, cursor.type, cursor.span
        scopes = [scope.name for scope in callee.scopes]
        is_number = isinstance(type_, Scalar) and not is_narrow(type_)
        if is_number and name in ("__builtin_expect", "__builtin_expect_with_probability"):
            return self.value(given[0])
        may_fold = is_number and (name.startswith("__builtin_") or not given)
        if may_fold and (constant := cursor.constant) is not None:
            return ir.Literal(constant, type=type_, span=span)
        if owner is not None:
            is_widening = is_narrow(owner.type) and type_ == FLOAT and callee.kind == "CONVERSION_FUNCTION"
            return ir.Convert(owner, "", type=FLOAT, span=span) if is_widening else None
        if "std" in scopes and name in ("move", "forward") and len(given) == 1:
            return self.value(given[0])
        if "std" in scopes and name in ("min", "max") and len(given) == 2 and is_number:
            return self._extreme(name, given, cursor)
        if "std" in scopes and name == "swap" and not isinstance(given[0].type, Array):
            return self._swapped(given, cursor)
        if scopes and "std" not in scopes:
            return None
        if name.startswith("make_") and CUDA_VECTOR.fullmatch(name[5:]) and (shape := shape_of(cursor)):
            return self.from_arguments(shape, callee, given)
        if name in library.CONVERSIONS:
            return ir.Convert(self.value(given[0]), "", type=type_, span=span)
        if name in library.UPDATES and library.effects_of(callee) == "none":
            return self._updated(name, given, cursor)
        if name in library.LOADS:
            return self._loaded(name, cursor)
        if name in library.STORES:
            return self._stored(name, cursor)
        if name in ("memcpy", "__builtin_memcpy") and not wanted:
            return self._copied(cursor)
        if name in library.SINE_AND_COSINE:
            return self._sine_and_cosine(name, cursor)
        if library.ATOMIC.fullmatch(name) and not shape_of(cursor):
            return self._atomic(name, cursor, wanted)
        takes_numbers = all(isinstance(one.type, Scalar) and not is_narrow(one.type) for one in given)
        if is_number and takes_numbers and given and (op := library.operation_of(name)):
            return ir.Call(name, tuple(self.values(given)), op, type=type_, span=span)
        return None

    def narrowed(self, value: Expr | None, cursor: Cursor) -> Expr:
        """`value` as the half or bfloat16 that `cursor` is."""
        if value is None or value.type == cursor.type:
            return value or zero_of(cursor.type, cursor)
        if isinstance(value, ir.Literal) and not value.name and value.value in range(257):
            value = ir.number(float(value.value), FLOAT)  # Both formats hold these.
        if value.type == FLOAT:
            return ir.Convert(value, "", type=cursor.type, span=cursor.span)
        return ir.Foreign(
            f"{self.type_name(cursor)}({{0}})", (value,), "none", type=cursor.type, span=cursor.span
        )

    def _updated(self, name: str, given: list[Cursor], cursor: Cursor) -> Expr:
        operand, target = self.value(given[1]), self.value(given[0])
        text = f"({{0:operand}} {name[-2]} {{1:operand}})"
        result = ir.Foreign(text, (copied(target), operand), "none", type=target.type, span=cursor.span)
        self.assign(target, result, cursor)
        return copied(target)

    def _extreme(self, name: str, given: list[Cursor], cursor: Cursor) -> Expr:
        """Unlike CUDA's, these give their first argument if either is a NaN."""
        first, second = self.values(given)
        if isinstance(first.type, Scalar) and first.type.kind != "float":
            return ir.Call(name, (first, second), name, type=cursor.type, span=cursor.span)
        test = ir.binary("<", *((second, first) if name == "min" else (first, second)))
        return ir.Select(test, copied(second), copied(first), type=cursor.type, span=cursor.span)

    def _swapped(self, given: list[Cursor], cursor: Cursor) -> Expr:
        first, second = (self.referent(one, "swapped") for one in given)
        shape = shape_of(given[0])
        a, b = (self.leaves(side, shape, cursor) if shape else [side] for side in (first, second))
        old = [self.held(copied(leaf), member_name(leaf)) for leaf in (*b, *a)]
        for place, value in zip((*a, *b), old, strict=True):
            self.assign(place, value, cursor)
        return ir.FALSE

    def _loaded(self, name: str, cursor: Cursor) -> Expr:
        value, shape = element_at(*ir.subscript(self.value(cursor.arguments[0])), cursor), shape_of(cursor)

        def marked(load: Expr) -> Expr:
            return replace(load, intrinsic=name) if isinstance(load, ir.Load) else load

        if shape is None:
            return marked(value)
        members = []
        for field, member in zip(
            shape.fields, self.contents(self.as_struct(value, shape, cursor), shape, cursor), strict=True
        ):
            if isinstance(member, ir.Call):
                member = changed(member, arguments=(marked(member.arguments[0]),))
            members.append(self.held(marked(member), f"loaded.{field.name}"))
        return Parts(shape, tuple(members), type=shape.type, span=cursor.span)

    def _stored(self, name: str, cursor: Cursor) -> Expr:
        pointer, value = (self.value(one) for one in cursor.arguments)
        target = element_at(*ir.subscript(pointer), cursor)
        if shape := shape_of(cursor.arguments[1]):
            self.assign_struct(self.as_struct(target, shape, cursor), value, shape, cursor, name)
        else:
            if is_narrow(target.type) and value.type != target.type:
                value = ir.converted(value, FLOAT)
            self.assign(target, ir.converted(value, target.type), cursor)
            if isinstance(store := self.pending[-1], ir.Store):
                self.pending[-1] = replace(store, intrinsic=name)
        return ir.FALSE

    def _copied(self, cursor: Cursor) -> Expr | None:
        """A `memcpy` between things whose scalars pair up."""
        size = cursor.arguments[2].constant
        if not isinstance(size, int) or size > LONGEST_COPY:
            return None
        with self.collecting() as work:
            places, values = (self._scalars_at(stripped(one), size) for one in cursor.arguments[:2])
        if not places or not values or len(places) != len(values):
            return None
        if not all(can_bit_cast(value.type, place.type) for place, value in zip(places, values, strict=True)):
            return None
        self.pending += work
        values = [bit_cast(value, place.type) for place, value in zip(places, values, strict=True)]
        if any(isinstance(place, ir.Read) for place in places):
            self.assign_all(places, values, [member_name(place) for place in places], cursor)
            return ir.FALSE
        for place, value in zip(places, values, strict=True):  # The two may not overlap.
            self.assign(place, value, cursor)
        return ir.FALSE

    def _scalars_at(self, pointer: Cursor, size: int) -> list[Expr] | None:
        """Those that fill the first `size` bytes, with no gaps."""
        if not isinstance(pointer.type, Pointer | Array):
            return None
        record, element = pointer.layers.record, element_of(pointer.type)
        shape = shape_for(record) if record and pointer.layers.around.count("*") <= 1 else None
        if isinstance(element, Opaque) and not shape:
            return None
        base = self.value(pointer)
        base = pinned(base, self.held, "copied") if contains(base, ir.Load) else base
        if isinstance(element, Array) and not element.vector:
            base, element = element_at(base, ir.number(0), pointer), element.element
        each = _size_of(element)
        if not each or size % each:
            return None
        leaves = list(self.leaves_in(base, Array(element, size // each), shape, pointer))
        is_dense = sum(bits_of(leaf.type) for leaf in leaves) == size * 8
        return leaves if is_dense and not any(isinstance(leaf.type, Opaque) for leaf in leaves) else None

    def _sine_and_cosine(self, name: str, cursor: Cursor) -> Expr:
        angle, *pointers = (self.value(argument) for argument in cursor.arguments)
        angle = self.held(angle, "angle")
        for function, op, pointer in zip(
            library.SINE_AND_COSINE[name], ("sin", "cos"), pointers, strict=True
        ):
            value = ir.Call(function, (copied(angle),), op, type=angle.type, span=cursor.span)
            self.assign(element_at(*ir.subscript(pointer), cursor), value, cursor)
        return ir.FALSE

    def _atomic(self, name: str, cursor: Cursor, wanted: bool) -> Expr:
        pointer, *arguments = self.values(cursor.arguments)
        if isinstance(pointer, ir.Convert) and pointer.cast is None:  # OpenCL's take a volatile pointer.
            pointer = (
                pointer.operand if innermost(pointer.operand.type) == innermost(pointer.type) else pointer
            )
        old = Symbol("old", cursor.type) if wanted else None
        self.pending += [ir.Declare(old)] if old else []
        self.pending.append(ir.Atomic(name, *ir.subscript(pointer), tuple(arguments), old, span=cursor.span))
        return ir.read(old) if old else ir.FALSE


def _size_of(type_: Type) -> int:
    if isinstance(type_, Array):
        return type_.length * _size_of(type_.element)
    return type_.size if isinstance(type_, Opaque) else bits_of(type_) // 8
