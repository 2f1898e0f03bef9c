"""The classes whose values can be taken apart into their members."""

from dataclasses import dataclass
from functools import cached_property

from halfconv.frontend.clang import Cursor
from halfconv.frontend.components import STAND_IN
from halfconv.frontend.extent import has_too_many_structs
from halfconv.frontend.typemap import CUDA_VECTOR
from halfconv.ir.types import Array, Opaque, Scalar, Type, is_narrow


@dataclass(frozen=True, eq=False)
class Field:
    cursor: Cursor
    offset: int  # In bytes.
    is_named: bool  # Whether code outside the class can reach it by its name.

    @property
    def name(self) -> str:
        return self.cursor.name

    @property
    def type(self) -> Type:
        return self.cursor.type

    @cached_property
    def shape(self) -> "Shape | None":
        """Of the field, or of its elements."""
        layers = self.cursor.layers
        return shape_for(layers.record) if layers.record and "*" not in layers.around else None

    @cached_property
    def is_bound(self) -> bool:
        """Whether it stands for something else and has no variables of its own: a reference or a lambda."""
        record = self.cursor.layers.record
        return self.cursor.is_reference or bool(record and record.is_closure)

    @property
    def default(self) -> Cursor | None:
        last = self.cursor.expressions[-1] if self.cursor.expressions else None
        if last is None or last.place.start < self.cursor.name_offset:
            return None
        return None if isinstance(self.type, Array) and not isinstance(last.type, Array) else last


@dataclass(frozen=True, eq=False)
class Shape:
    declaration: Cursor
    bases: tuple["Shape", ...]
    own: tuple[Field, ...]
    fields: tuple[Field, ...]  # Those of its bases too.

    @property
    def type(self) -> Type:
        return self.declaration.type

    @property
    def name(self) -> str:
        return self.declaration.name.removeprefix(STAND_IN)

    @property
    def is_vector(self) -> bool:
        """Whether it is one of OpenCL's, which have arithmetic."""
        return self.declaration.name.startswith(STAND_IN)

    @cached_property
    def positions(self) -> dict[Cursor, int]:
        return {field.cursor: position for position, field in enumerate(self.fields)}

    @cached_property
    def constructors(self) -> list[Cursor]:
        """Those that the author wrote out."""
        methods = self.declaration.methods
        return [one for one in methods if one.kind == "CONSTRUCTOR" and not one.is_defaulted]

    @cached_property
    def inner(self) -> list["Shape"]:
        return [*self.bases, *(field.shape for field in self.own if field.shape and not field.is_bound)]

    @cached_property
    def starts_undefined(self) -> bool:
        """Whether a declaration with no initialiser does nothing."""
        is_set = any(one.is_default_constructor for one in self.constructors)
        is_set = is_set or any(field.default for field in self.own)
        return not is_set and all(shape.starts_undefined for shape in self.inner)

    @cached_property
    def has_own_copy(self) -> bool:
        """Whether copying it runs code of the author's."""
        is_written = any(one.is_copying and not one.is_defaulted for one in self.declaration.methods)
        return is_written or any(shape.has_own_copy for shape in self.inner)

    @property
    def _written(self) -> list[Cursor]:
        return (self.declaration.template or self.declaration).children

    def inherits(self, constructor: Cursor) -> bool:
        usings = (one for one in self._written if one.kind in ("USING_DECLARATION", "UNEXPOSED_DECL"))
        return any(constructor.place in one.place for one in usings) or any(
            base.name == constructor.name != self.name for base in self.bases
        )

    def constructor_for(self, given: list[Cursor]) -> Cursor | None:
        """The one that takes these numbers, if no other could."""
        is_open = any(
            one.kind in ("USING_DECLARATION", "UNEXPOSED_DECL")
            or (one.kind == "FUNCTION_TEMPLATE" and one.name.partition("<")[0] == self.name)
            for one in self._written
        )
        fitting = [
            one
            for one in self.constructors
            if not one.is_copying
            and len(given) <= len(one.arguments)
            and all(parameter.initialiser for parameter in one.arguments[len(given) :])
        ]
        if is_open or len(fitting) != 1:
            return None
        types = (one.type for one in (*fitting[0].arguments, *given))
        are_numbers = all(isinstance(type_, Scalar) and not is_narrow(type_) for type_ in types)
        return (fitting[0].referenced or fitting[0]) if are_numbers else None

    def includes(self, other: "Shape") -> bool:
        return self is other or any(base.includes(other) for base in self.bases)


def shape_of(cursor: Cursor) -> Shape | None:
    """Of an expression, or of a declaration under any reference."""
    if not isinstance(cursor.type, Opaque) and not cursor.is_reference:
        return None
    layers = cursor.layers
    return shape_for(layers.record) if layers.record and not layers.around else None


def shape_for(record: Cursor) -> Shape | None:
    """None for a library's class, a lambda, a union, and whatever has bit-fields or virtual functions."""
    known = record.memo("shapes")
    if record not in known:
        known[record] = None if has_too_many_structs(record) else _read(record)
    shape: Shape | None = known[record]
    return shape


def runs_destructor(record: Cursor) -> bool:
    """Whether the end of its life does something."""
    for method in record.methods:
        if method.kind == "DESTRUCTOR" and not method.is_defaulted:
            body = (method.referenced or method).children[-1:]
            if not body or body[0].kind != "COMPOUND_STMT" or body[0].children:
                return True
    held = (one.layers for one in (*record.bases, *record.fields) if not one.is_reference)
    return any(runs_destructor(one.record) for one in held if one.record and "*" not in one.around)


def _read(record: Cursor) -> Shape | None:
    if record.kind == "UNION_DECL" or record.is_closure or not isinstance(record.type, Opaque):
        return None
    is_vector = CUDA_VECTOR.fullmatch(record.qualified_name) or record.name.startswith(STAND_IN)
    if record.size <= 0 or not (record.is_users or is_vector or _is_c_struct(record)):
        return None
    if any(method.is_virtual_member for method in record.methods):
        return None
    bases, fields = list[Shape](), list[Field]()
    for specifier in record.bases:
        base = shape_for(specifier.layers.record) if specifier.layers.record else None
        if base is None or (start := specifier.offset_in(record)) is None:
            return None
        bases.append(base)
        fields += [
            Field(one.cursor, start + one.offset, one.is_named and specifier.is_public) for one in base.fields
        ]
    inherited = len(fields)
    for field in record.fields:
        offset = field.offset_in(record)
        if offset is None or not field.name.isidentifier() or field.size < 0 or field.holds_volatile:
            return None
        fields.append(Field(field, offset, field.is_public))
    if len({field.cursor for field in fields}) < len(fields):
        return None
    names = [field.name for field in fields]
    fields = [Field(one.cursor, one.offset, one.is_named and names.count(one.name) == 1) for one in fields]
    return Shape(record, tuple(bases), tuple(fields[inherited:]), tuple(fields))


def _is_c_struct(record: Cursor) -> bool:
    """Such as `cudaExtent`."""
    is_simple = not record.scopes and not record.is_instantiation and not record.name.startswith("__")
    is_data = all(method.is_defaulted for method in record.methods) and not record.bases
    return is_simple and is_data and all(field.is_public for field in record.fields)
