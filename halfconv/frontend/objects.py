"""Makes structs: their variables, their initial values and their copies."""

from abc import abstractmethod
from collections import deque
from dataclasses import replace

from halfconv.frontend.clang import Cursor
from halfconv.frontend.lowering import checked_name, refusal
from halfconv.frontend.members import MOST_MEMBERS, Members
from halfconv.frontend.reach import effects_of
from halfconv.frontend.shapes import Field, Shape, runs_destructor, shape_for, shape_of
from halfconv.frontend.values import Closure, Hold, Parts, Pointing, Stored, is_place, pinned, stripped
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import reads, rewrite, substitution
from halfconv.ir.types import FLOAT, Array, Opaque, Pointer, Type, element_of, innermost, is_narrow


class Objects(Members):
    @abstractmethod
    def inlined(self, cursor: Cursor, callee: Cursor, this: Expr | None, given: list[Cursor]) -> Expr:
        """The result of a call; that of a constructor is its object."""

    def new_struct(self, shape: Shape, name: str, origin: Cursor) -> Parts | Stored:
        """Its members have no values yet."""
        if runs_destructor(shape.declaration):
            raise refusal(origin, f"a variable of the class {shape.name}, which has a destructor")
        if origin in self.context.in_memory:
            self.check_declarable(shape, origin)
            symbol = Symbol(name, Array(shape.declaration.element_type, 1, is_bare=True), span=origin.span)
            self.pending.append(ir.Declare(symbol, span=origin.span))
            return Stored(shape, ir.read(symbol), ir.number(0), type=shape.type, span=origin.span)
        members = tuple(
            self._new_member(field, f"{name}.{field.name}", origin, shape) for field in shape.fields
        )
        return Parts(shape, members, origin, type=shape.type, span=origin.span)

    def _new_member(self, field: Field, name: str, origin: Cursor, owner: Shape) -> Expr:
        if field.is_bound:
            return ir.NULL
        if field.shape and not isinstance(field.type, Array):
            return self.new_struct(field.shape, name, origin)
        if field.shape:
            self.check_declarable(field.shape, origin)
        if isinstance(inner := innermost(field.type), Opaque):
            checked_name(inner.name, origin)
        alignment = owner.declaration.alignment if isinstance(field.type, Array) else 0
        is_aligned = (
            alignment > max(field.cursor.alignment, 8 * len(owner.fields[1:2]))
            and field.offset % alignment == 0
        )
        symbol = Symbol(name, field.type, span=origin.span, alignment=alignment if is_aligned else 0)
        self.context.origins[symbol] = origin
        self.context.generated.add(symbol)
        self.pending.append(ir.Declare(symbol, span=origin.span))
        if isinstance(field.type, Array):
            self.assume_all(field.cursor)
        return ir.read(symbol)

    def check_declarable(self, shape: Shape, cursor: Cursor) -> None:
        """The declaration of a struct in memory runs its default constructor, ahead of the lowered one."""
        assert isinstance(shape.type, Opaque)
        checked_name(shape.type.name, cursor)
        methods = shape.declaration.methods
        default = next((one for one in methods if one.is_default_constructor), None)
        is_missing = default is None and bool(shape.constructors)
        if is_missing or any(field.is_bound or field.cursor.holds_const for field in shape.fields):
            raise refusal(cursor, f"the address of a {shape.name}, which has no default constructor")
        is_written = default and not default.is_defaulted and shape.declaration.is_users
        if default and is_written and effects_of(default.referenced or default) == "any":
            raise refusal(cursor, f"the address of a {shape.name}, whose constructor has effects")
        for inner in (field.shape for field in shape.own if field.shape):
            self.check_declarable(inner, cursor)

    def copy_of(
        self, value: Expr, shape: Shape | None, name: str, origin: Cursor, hold: Hold | None = None
    ) -> Expr:
        """A new struct or lambda with the same contents. `hold` makes its variables."""
        if isinstance(value, Closure):
            copies = list(value.values)
            for position in sorted(value.changing):
                declaration = value.names[position]
                assert declaration
                copies[position] = self.captured(copies[position], declaration)
            return replace(value, values=tuple(copies))
        assert shape and isinstance(value, Parts | Stored), value
        if isinstance(value, Parts) and origin not in self.context.in_memory:
            return self._copy_of_parts(value, shape, name, origin, hold or self.held)
        target = self.new_struct(shape, name, origin)
        self.assign_struct(target, value, shape, origin)
        return target

    def _copy_of_parts(self, source: Parts, shape: Shape, name: str, origin: Cursor, hold: Hold) -> Parts:
        members: list[Expr] = []
        for field in shape.fields:
            value, path = self.field(source, field, origin), f"{name}.{field.name}"
            is_table = isinstance(value, ir.Read) and value.symbol.space == "table"  # It never changes.
            if (
                field.cursor.is_reference
                or is_table
                or (isinstance(field.type, Array) and source.is_temporary)
            ):
                members.append(value)
            elif isinstance(field.type, Array):
                members.append(self._new_member(field, path, origin, shape))
                self.copy_array(members[-1], value, field.type, field.shape, origin)
            elif isinstance(value, Parts | Stored | Closure):
                inner = (
                    replace(value, is_temporary=source.is_temporary) if isinstance(value, Parts) else value
                )
                members.append(self.copy_of(inner, field.shape, path, origin, hold))
            else:
                members.append(hold(ir.converted(value, field.type), path))
                self.context.origins.update(dict.fromkeys(reads(members[-1]), origin))
        return Parts(shape, tuple(members), origin, type=shape.type, span=source.span)

    def copy_array(
        self, target: Expr, source: Expr, type_: Array, shape: Shape | None, cursor: Cursor
    ) -> None:
        if type_.length > MOST_MEMBERS:
            raise refusal(cursor, f"a copy of an array of over {MOST_MEMBERS} elements")
        places, values = (self.leaves_in(side, type_, shape, cursor) for side in (target, source))
        for place, value in zip(places, values, strict=True):
            self.assign(place, value, cursor)

    def captured(self, value: Expr, declaration: Cursor) -> Expr:
        """A lambda's copy of a variable."""
        if isinstance(value, Parts | Stored | Closure):
            return self.copy_of(value, shape_of(declaration), declaration.name, declaration)
        type_ = element_of(declaration.type) if declaration.is_reference else declaration.type
        layers = declaration.layers
        if isinstance(type_, Array):
            shape = shape_for(layers.record) if layers.record and "*" not in layers.around else None
            self.assume_all(declaration)
            symbol = Symbol(declaration.name, type_)
            self.pending.append(ir.Declare(symbol))
            self.copy_array(ir.read(symbol), value, type_, shape, declaration)
            return ir.read(symbol)
        return value if isinstance(value, ir.Literal | Pointing) else self.held(value, declaration.name)

    def referent(self, cursor: Cursor, name: str, hold: Hold | None = None) -> Expr:
        """What a reference to `cursor` stands for from here on."""
        return self.referring(self.value(cursor), cursor, is_place(cursor), name, hold or self.held)

    def referring(self, value: Expr, cursor: Cursor, exists: bool, name: str, hold: Hold) -> Expr:
        if isinstance(value, Closure):
            return value
        if isinstance(value, Parts) and (exists or value.is_temporary):
            return replace(value, is_temporary=False)
        if isinstance(value, Parts | Stored) and not exists:
            return self.copy_of(value, shape_of(cursor) or value.shape, name, cursor, hold)
        if isinstance(value, Stored) or isinstance(cursor.type, Array):
            return pinned(value, hold, name)
        return self.bound(value, name, hold) if exists else hold(value, name)

    def chosen_struct(self, condition: Expr, shape: Shape, cursor: Cursor) -> Expr:
        sides = cursor.expressions[1:]
        if cursor in self.context.in_memory and is_place(cursor):
            pointer = self.choice(
                condition, lambda side: self.address_of(self.value(side), side), sides, None
            )
            return self.element(pointer, 0, shape, cursor)
        if any(field.is_bound for field in shape.fields):
            raise refusal(cursor, "a choice between structs that hold references")
        result = self.new_struct(shape, "chosen", cursor)
        then, otherwise = (
            self.apart(lambda side: self.assign_struct(result, self.value(side), shape, side), side)[0]
            for side in sides
        )
        self.pending.append(ir.If(condition, then, otherwise, span=cursor.span))
        if is_place(cursor):
            self.context.stand_ins |= reads(result)
        return result

    def temporary(self, shape: Shape, cursor: Cursor) -> Expr:
        """The struct that braces or a constructor make."""
        with self.collecting() as work:
            result = self.initialised(self.new_struct(shape, "made", cursor), shape.type, shape, cursor)
        own = {stmt.symbol for stmt in work if isinstance(stmt, ir.Declare) and stmt.value is None}
        values = {stmt.symbol: stmt.value for stmt in work if isinstance(stmt, ir.Assign)}
        is_set_once = own == values.keys() == reads(result) and len(work) == 2 * len(own)
        if isinstance(result, Parts) and is_set_once and not reads(values.values()) & own:
            return rewrite(result, substitution(values))
        self.pending += work
        return replace(result, is_temporary=True) if isinstance(result, Parts) else result

    def initialised(self, target: Expr, type_: Type, shape: Shape | None, cursor: Cursor) -> Expr:
        """Gives `target` its first value. What comes back has its references bound."""
        inner = construction_in(cursor)
        is_array = isinstance(type_, Array) and not type_.vector
        if inner.kind == "INIT_LIST_EXPR" and (shape or is_array):
            items = inner.expressions
            given = shape_of(items[0]) if len(items) == 1 and not is_array else None
            if shape and given and given.includes(shape):
                return self.initialised(target, type_, shape, items[0])
            if shape and shape.constructors and not is_array:
                return self._constructed_from(target, shape, items, inner)
            return self._filled(target, type_, shape, deque(items), inner)
        if inner.kind == "INIT_LIST_EXPR" and not inner.expressions:
            return self.defaulted(target, type_, shape, inner, zeroed=True)
        callee = inner.referenced if inner.kind == "CALL_EXPR" else None
        if callee and callee.kind == "CONSTRUCTOR" and (shape or is_array):
            if is_array or (callee.is_defaulted and not inner.arguments):
                return self.defaulted(target, type_, shape, inner, zeroed=not self.is_bare(inner))
            if callee.is_users and not callee.is_defaulted:
                return self._run_constructor(target, callee, inner)
        if is_array:
            raise refusal(cursor, "this initialiser for an array")
        if shape and shape.has_own_copy and is_place(cursor):
            raise refusal(cursor, f"the copy constructor of {shape.name} between braces")
        value = self.value(cursor)
        if shape is None:
            self.assign(target, ir.converted(value, type_), cursor)
            return target
        self.assign_struct(target, value, shape, cursor)
        for field in (one for one in shape.fields if one.is_bound or one.shape):
            if isinstance(value, Parts) and isinstance(target, Parts):
                source = self.field(value, field, cursor)
                if field.is_bound:
                    target = _with_member(target, field, source)
                elif any(one.is_bound for one in (field.shape.fields if field.shape else ())):
                    raise refusal(cursor, f"a reference within the member {field.name}")
        return target

    def _run_constructor(self, target: Expr, constructor: Cursor, call: Cursor) -> Expr:
        """Clang's tree does not show what one from `using Base::Base` does."""
        shape = shape_for(constructor.scopes[-1])
        if shape is None or not shape.inherits(constructor):
            return self.inlined(call, constructor, target, call.arguments)
        chosen = [
            (base, one.referenced or one)
            for base in shape.bases
            for one in base.constructors
            if one.parameter_types == constructor.parameter_types
        ]
        if len(chosen) != 1:
            raise refusal(call, f"a constructor that {shape.name} inherits")
        for base in shape.bases:
            if base is chosen[0][0]:
                target = self._run_constructor(target, chosen[0][1], call)
            else:
                target = self.defaulted(target, base.type, base, call, zeroed=False)
        for field in shape.own:
            target = self.with_field(target, field, None, call)
        return target

    def _constructed_from(self, target: Expr, shape: Shape, given: list[Cursor], whole: Cursor) -> Expr:
        """Between braces, clang's tree does not say which constructor makes an element."""
        if not given:
            return self.defaulted(target, shape.type, shape, whole, zeroed=True)
        constructor = shape.constructor_for(given)
        if constructor is None:
            raise refusal(
                whole, f"braces that leave it to the compiler to choose a constructor of {shape.name}"
            )
        return self.inlined(whole, constructor, target, given)

    def is_bare(self, construction: Cursor) -> bool:
        """Whether it stands for a missing initialiser."""
        at = construction.place
        is_empty = not any(argument.place.file for argument in construction.arguments)
        return is_empty and self.unit.text_of(at.file).code[at.end - 1 : at.end] not in (b")", b"}")

    def _filled(
        self, target: Expr, type_: Type, shape: Shape | None, items: deque[Cursor], whole: Cursor
    ) -> Expr:
        if isinstance(type_, Array) and not type_.vector:
            for position in range(type_.length):
                self._next(self.element(target, position, shape, whole), type_.element, shape, items, whole)
            return target
        assert shape and isinstance(target, Parts | Stored)
        for base in shape.bases:
            target = self._next(target, base.type, base, items, whole)
        for field in shape.own:
            given = _designated(items[0]) if items else None
            if given and given[0] == field.cursor:
                items.popleft()
                target = self.with_field(target, field, given[1], whole)
            elif given or not items:
                target = self.with_field(target, field, None, whole, zeroed=True)
            elif field.is_bound:
                target = self.with_field(target, field, items.popleft(), whole)
            else:
                assert isinstance(target, Parts | Stored)
                member = self._next(self.field(target, field, whole), field.type, field.shape, items, whole)
                target = _with_member(target, field, member)
        if items and _designated(items[0]):
            raise refusal(whole, "designators that are nested or out of order")
        return target

    def _next(
        self, target: Expr, type_: Type, shape: Shape | None, items: deque[Cursor], whole: Cursor
    ) -> Expr:
        """Takes one item, or as many as it needs where the author left out its braces."""
        if not items or _designated(items[0]):
            return self.defaulted(target, type_, shape, whole, zeroed=True)
        is_array, given = isinstance(type_, Array) and not type_.vector, shape_of(items[0])
        is_whole = not is_array and (shape is None or bool(given and given.includes(shape)))
        if is_whole or items[0].kind in ("INIT_LIST_EXPR", "STRING_LITERAL"):
            return self.initialised(target, type_, shape, items.popleft())
        if shape and shape.constructors and not is_array:
            return self._constructed_from(target, shape, [items.popleft()], whole)
        return self._filled(target, type_, shape, items, whole)

    def with_field(
        self, struct: Expr, field: Field, given: Cursor | None, at: Cursor, zeroed: bool = False
    ) -> Expr:
        """Initialises one field."""
        assert isinstance(struct, Parts | Stored)
        member, outer = self.field(struct, field, at), self.this
        if given is None and field.default:
            given, self.this = field.default, struct
        if given and field.cursor.is_reference:
            member = self.referent(given, field.name)
        elif given and field.is_bound:
            member = self.copy_of(self.value(given), None, field.name, given)
        elif given:
            member = self.initialised(member, field.type, field.shape, given)
        else:
            member = self.defaulted(member, field.type, field.shape, at, zeroed)
        self.this = outer
        return _with_member(struct, field, member)

    def defaulted(self, target: Expr, type_: Type, shape: Shape | None, cursor: Cursor, zeroed: bool) -> Expr:
        if not zeroed and (shape is None or shape.starts_undefined):
            return target
        if isinstance(type_, Array) and not type_.vector:
            if type_.length > MOST_MEMBERS:
                raise refusal(cursor, f"constructors for an array of over {MOST_MEMBERS} elements")
            for position in range(type_.length):
                self.defaulted(
                    self.element(target, position, shape, cursor), type_.element, shape, cursor, zeroed
                )
        elif shape is None:
            self.assign(target, zero_of(type_, cursor), cursor)
        elif constructor := next((one for one in shape.constructors if one.is_default_constructor), None):
            return self.inlined(cursor, constructor.referenced or constructor, target, [])
        else:
            for base in shape.bases:
                target = self.defaulted(target, base.type, base, cursor, zeroed)
            for field in shape.own:
                target = self.with_field(target, field, None, cursor, zeroed)
        return target


def construction_in(cursor: Cursor) -> Cursor:
    """Under what is written around braces or a constructor's arguments, such as `T(...)`."""
    while True:
        cursor = stripped(cursor)
        is_cast = cursor.kind in ("CXX_FUNCTIONAL_CAST_EXPR", "COMPOUND_LITERAL_EXPR") and cursor.expressions
        if not is_cast or cursor.expressions[-1].type != cursor.type:
            return cursor
        cursor = cursor.expressions[-1]


def zero_of(type_: Type, cursor: Cursor) -> Expr:
    if isinstance(type_, Opaque):
        return ir.Foreign(f"{checked_name(type_.name, cursor)}{{{{}}}}", (), "none", type=type_)
    if isinstance(type_, Pointer):
        return ir.converted(ir.NULL, type_)
    return ir.Convert(ir.number(0.0, FLOAT), "", type=type_) if is_narrow(type_) else ir.number(0, type_)


def _with_member(struct: Expr, field: Field, member: Expr) -> Expr:
    if not isinstance(struct, Parts):
        return struct
    position = struct.shape.positions[field.cursor]
    return replace(struct, members=(*struct.members[:position], member, *struct.members[position + 1 :]))


def _designated(item: Cursor) -> tuple[Cursor | None, Cursor] | None:
    """The field and the value of `.x = 1`."""
    if item.kind != "UNEXPOSED_EXPR" or not item.has("MEMBER_REF"):
        return None
    return item.children[0].referenced if len(item.children) == 2 else None, item.children[-1]
