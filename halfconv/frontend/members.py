"""Lowers structs. A value becomes one variable for each member, and one in memory is reached by member.

    void k(Csr m) { ... m.value[i] ... }        ->        void k(int m.rows, float *m.value) { ... }
    float2 v = p[i];                            ->        float v_x = p[i].x; float v_y = p[i].y;

The members of a whole vector are loaded, or stored, by consecutive statements and in order.
"""

from collections.abc import Iterator
from dataclasses import replace

from halfconv.frontend.bits import as_floats, bit_cast
from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import Expressions
from halfconv.frontend.lowering import checked_name, refusal
from halfconv.frontend.shapes import Field, Shape, shape_for, shape_of
from halfconv.frontend.values import (
    Closure,
    NeedsMemory,
    Parts,
    Pointing,
    Projection,
    Stored,
    element_at,
    pinned,
    pointer_like,
    pointer_to,
    stripped,
)
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import contains, copied, reads
from halfconv.ir.types import (
    FLOAT,
    INT,
    Array,
    Opaque,
    Pointer,
    Scalar,
    Type,
    bits_of,
    common_type,
    element_of,
    vector_of,
)

MOST_MEMBERS = 1024  # In a struct that is copied.
BYTE = Scalar("char", "signed", 8)


class Members(Expressions):
    def typed(self, value: Expr, cursor: Cursor) -> Expr:
        shape = shape_of(cursor) if isinstance(cursor.type, Opaque) else None
        return self.as_struct(value, shape, cursor) if shape else value

    def as_struct(self, value: Expr, shape: Shape, cursor: Cursor) -> Expr:
        match value:
            case Parts() | Stored():
                return value
            case ir.Row(base, index) | ir.Load(base, index, None):
                return Stored(shape, base, index, type=shape.type, span=cursor.span)
            case ir.Aggregate(items):
                return Parts(shape, items, type=shape.type, span=cursor.span)
        whole = value if isinstance(value, ir.Read | Projection) else self.held(value, "whole")
        members = tuple(self.projected(whole, field, cursor) for field in shape.fields)
        return Parts(shape, members, type=shape.type, span=cursor.span)

    def projected(self, whole: Expr, field: Field, cursor: Cursor) -> Expr:
        if field.is_bound:
            raise refusal(cursor, f"the reference or lambda {field.name} in a struct from elsewhere")
        type_ = Pointer(field.type.element, const=True) if isinstance(field.type, Array) else field.type
        text = f"{{0:operand}}.{field.name}"
        if not field.is_named:
            element, bracket, lengths = checked_name(field.cursor.canonical_spelling, cursor).partition("[")
            pointer = f"{element} const (*)[{lengths}" if bracket else f"{element} const *"
            text = f"(*({pointer})((const char *)&{{0:operand}} + {field.offset}))"
        member = Projection(text, (copied(whole),), "none", type=type_, span=cursor.span)
        is_struct = field.shape and not isinstance(field.type, Array)
        return self.as_struct(member, field.shape, cursor) if field.shape and is_struct else member

    def owner(self, access: Cursor) -> Expr:
        """The object before a `.` or a `->`."""
        written = access.expressions[0] if access.expressions else None
        if written is None or stripped(written).kind == "CXX_THIS_EXPR":
            if self.this is None:
                raise refusal(access, "a member outside its object")
            return self.this
        value = self.value(written)
        if not isinstance(written.type, Pointer | Array):
            return value
        value, record = element_at(*ir.subscript(value), access), written.layers.record
        shape = shape_for(record) if record else None
        return self.as_struct(value, shape, access) if shape else value

    def member(self, cursor: Cursor) -> Expr:
        named = cursor.referenced
        if named is None or named.kind not in ("FIELD_DECL", "VAR_DECL", "ENUM_CONSTANT_DECL"):
            return super().member(cursor)
        if named.kind != "FIELD_DECL":
            for written in cursor.expressions[:1]:
                self.effect(written)
            return self._reference(cursor)
        owner = self.owner(cursor)
        if not named.name.isidentifier():  # An anonymous union lends its members to what is around it.
            return owner
        if isinstance(owner, Parts | Stored):
            if named not in owner.shape.positions:
                raise refusal(cursor, f"{named.name} through a cast to a derived class")
            field = owner.shape.fields[owner.shape.positions[named]]
            return replace(copied(self.field(owner, field, cursor)), span=cursor.span)
        return self._of_opaque(owner, named, cursor)

    def _of_opaque(self, owner: Expr, named: Cursor, cursor: Cursor) -> Expr:
        if not named.is_public or named.is_reference:
            raise refusal(cursor, f"the private or reference member {named.name}")
        holder = named.scopes[-1]
        if holder.is_users and holder.name.isidentifier() and holder.type != owner.type:
            raise refusal(cursor, f"the inherited member {named.name} of a class that cannot be taken apart")
        if isinstance(owner, ir.Load) and not owner.intrinsic:
            offset = named.offset_in(named)
            if offset is None:
                raise refusal(cursor, f"the bit-field {named.name} in memory")
            return self._in_memory(owner.base, owner.index, Field(named, offset, True), cursor)
        if isinstance(named.type, Array) or named.holds_volatile:
            raise NeedsMemory(self.origin_of(owner))
        if not isinstance(owner.type, Opaque):
            raise refusal(cursor, f"the member {named.name}")
        return Projection(f"{{0:operand}}.{named.name}", (owner,), "none", type=cursor.type, span=cursor.span)

    def field(self, struct: Parts | Stored, field: Field, cursor: Cursor) -> Expr:
        """`field` may be that of a base."""
        position = struct.shape.positions[field.cursor]
        if isinstance(struct, Parts):
            return struct.members[position]
        field, base, index = struct.shape.fields[position], copied(struct.base), copied(struct.index)
        if field.is_bound:
            raise refusal(cursor, f"the reference or lambda {field.name} in memory")
        if not vector_of(base.type):
            return self._in_memory(base, index, field, cursor)
        offset, row = struct.offset + field.offset, element_at(base, index, cursor)
        if field.shape:
            return Stored(field.shape, base, index, offset, type=field.type, span=cursor.span)
        first = ir.number(offset * 8 // bits_of(element_of(row.type)))
        return pointer_to(row, first) if isinstance(field.type, Array) else ir.load(row, first, cursor.span)

    def _in_memory(self, base: Expr, index: Expr, field: Field, cursor: Cursor) -> Expr:
        is_array = isinstance(field.type, Array)
        type_ = pointer_like(base, element_of(field.type) if is_array else field.cursor.element_type)
        type_ = replace(
            type_,
            const=type_.const or field.cursor.holds_const,
            volatile=type_.volatile or field.cursor.holds_volatile,
        )
        pointer: Expr = ir.Member(
            base, index, field.name, field.offset, is_array, type=type_, span=cursor.span
        )
        if not field.is_named:
            start = ir.Convert(pointer_to(base, index), "", type=pointer_like(base, BYTE))
            pointer = ir.Convert(pointer_to(start, ir.number(field.offset)), "", type=type_)
        return pointer if is_array else self.element(pointer, 0, field.shape, cursor)

    def element(self, array: Expr, position: int, shape: Shape | None, cursor: Cursor) -> Expr:
        """`shape` is that of the innermost elements."""
        base, index = ir.subscript(copied(array))
        if isinstance(index, ir.Literal) and not index.name:
            index = ir.number(int(index.value) + position)
        elif position:
            type_ = common_type(index.type, INT) if isinstance(index.type, Scalar) else INT
            index = ir.binary("+", ir.converted(index, type_), ir.converted(ir.number(position), type_))
        value = element_at(base, index, cursor)
        is_rank = isinstance(row := element_of(base.type), Array) and not row.vector
        return self.as_struct(value, shape, cursor) if shape and not is_rank else value

    def leaves(self, struct: Expr, shape: Shape, cursor: Cursor) -> list[Expr]:
        """The scalars, pointers and opaque values that it holds, in order."""
        assert isinstance(struct, Parts | Stored), struct
        found: list[Expr] = []
        for field in (one for one in shape.fields if not one.is_bound):
            if isinstance(field.type, Array):
                self.assume_all(field.cursor)
            for leaf in self.leaves_in(self.field(struct, field, cursor), field.type, field.shape, cursor):
                found.append(leaf)
                if len(found) > MOST_MEMBERS:
                    raise refusal(cursor, f"a copy of {shape.name}, which has over {MOST_MEMBERS} members")
        return found

    def leaves_in(self, value: Expr, type_: Type, shape: Shape | None, cursor: Cursor) -> Iterator[Expr]:
        if isinstance(type_, Array) and not type_.vector:
            for position in range(type_.length):
                element = self.element(value, position, shape, cursor)
                yield from self.leaves_in(element, type_.element, shape, cursor)
        elif shape:
            yield from self.leaves(value, shape, cursor)
        else:
            yield value

    def contents(self, struct: Expr, shape: Shape, cursor: Cursor) -> list[Expr]:
        """Its leaves, to be read. Floats that are moved as integers are seen to be floats."""
        leaves = self.leaves(struct, shape, cursor)
        floats = as_floats(struct, cursor)
        return [bit_cast(one, leaves[0].type) for one in floats] if floats else leaves

    def assign_struct(
        self, target: Expr, source: Expr, shape: Shape, cursor: Cursor, intrinsic: str | None = None
    ) -> None:
        if isinstance(target, Stored):
            if contains((target.base, target.index), ir.Load, ir.Foreign):
                target = pinned(target, self.held, "target")
            assert isinstance(target, Stored)
            is_whole = isinstance(source, Stored) and source.shape is target.shape is shape
            is_whole = is_whole and not shape.has_own_copy and not vector_of(target.base.type)
            if is_whole and isinstance(source, Stored):
                whole = ir.load(source.base, source.index, cursor.span)
                self.pending.append(ir.Store(target.base, target.index, whole, span=cursor.span))
                return
        values = self.contents(source, shape, cursor)
        places = as_floats(target, cursor)
        if places:
            values = [bit_cast(value, FLOAT) for value in values]
        names = [member_name(leaf) for leaf in self.leaves(target, shape, cursor)]
        self.assign_all(places or self.leaves(target, shape, cursor), values, names, cursor, intrinsic)

    def assign_all(
        self,
        places: list[Expr],
        values: list[Expr],
        names: list[str],
        cursor: Cursor,
        intrinsic: str | None = None,
    ) -> None:
        """As if all at once."""
        stores = any(not isinstance(place, ir.Read) for place in places)
        written, clashes = set[ir.Symbol](), False
        for place, value in zip(places, values, strict=True):
            clashes = clashes or bool(reads(value) & written)
            written |= {place.symbol} if isinstance(place, ir.Read) else set()
        values = [
            self.held(value, name)
            if (stores and contains(value, ir.Load)) or (clashes and not isinstance(value, ir.Literal))
            else value
            for value, name in zip(values, names, strict=True)
        ]
        for place, value in zip(places, values, strict=True):
            self.assign(place, value, cursor)
            if intrinsic and isinstance(last := self.pending[-1], ir.Store):
                self.pending[-1] = replace(last, intrinsic=intrinsic)

    def address_of(self, value: Expr, cursor: Cursor) -> Expr:
        match value:
            case Parts():
                return Pointing(value, type=Pointer(value.shape.declaration.element_type), span=cursor.span)
            case Stored(shape, base, index, offset):
                type_ = pointer_like(base, shape.declaration.element_type)
                if type_.element == element_of(base.type) and not offset:
                    return pointer_to(base, index)
                row = element_at(base, index, cursor)
                first = ir.number(offset * 8 // bits_of(element_of(row.type)))
                return ir.Convert(pointer_to(row, first), "", type=type_, span=cursor.span)
            case Closure():
                raise refusal(cursor, "the address of a lambda")
        return super().address_of(value, cursor)


def member_name(leaf: Expr) -> str:
    """For a variable that holds a new value of `leaf` for a moment."""
    match leaf:
        case ir.Read(symbol):
            return f"new_{symbol.name}"
        case ir.Load(ir.Row(base), ir.Literal(position)) if vector := vector_of(base.type):
            path = vector.members[int(position)]
        case ir.Load(ir.Member(path=path)):
            pass
        case _:
            path = "member"
    return f"new_{path.replace('[', '').replace(']', '')}"
