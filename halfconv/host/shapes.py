"""The types whose values are followed: pointers to float or void, and the user's structs that hold any.

A vector of floats, such as `float4`, counts as float: its bytes halve and convert as theirs do.
So does a double, if the user asks for those to be narrowed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from halfconv.frontend.clang import Cursor
from halfconv.frontend.records import Record, plain_record
from halfconv.ir.types import DOUBLE, FLOAT, Array, Scalar, innermost

_SCALARS = {"float": FLOAT, "double": DOUBLE}
RECORDS = ("STRUCT_DECL", "CLASS_DECL", "UNION_DECL")


@dataclass(eq=False)
class Struct:
    """Each object of a plain struct has formats of its own. Those of any other class share theirs."""

    definition: Cursor
    plain: Record | None
    fields: dict[str, "Shape"] = field(default_factory=dict)
    bases: list["Struct"] = field(default_factory=list)

    def nested(self, above: tuple["Struct", ...] = ()) -> Iterator["Struct"]:
        """Itself, and the structs in it or pointed to by it, at any depth."""
        if self not in above:
            yield self
            for inner in (*self.bases, *(shape.struct for shape in self.fields.values())):
                yield from inner.nested((*above, self)) if inner else ()


@dataclass(frozen=True)
class Shape:
    base: str  # "float", "void" or "record".
    depth: int  # How many subscripts lead to the base.
    struct: Struct | None = None
    element: Scalar | Array | None = None  # What the base "float" stands for.

    @property
    def is_data(self) -> bool:
        """Whether it points straight at elements."""
        return self.struct is None and self.depth == 1


class Shapes:
    def __init__(self, key: Callable[[Cursor], str], bases: set[str], with_doubles: bool) -> None:
        self._key, self._bases = key, bases
        self._formats = (FLOAT, DOUBLE) if with_doubles else (FLOAT,)
        self._structs: dict[str, Struct | None] = {}

    def of(self, cursor: Cursor) -> Shape | None:
        layers, element = cursor.layers, self.element(cursor)
        if layers.record and not element:
            struct = self.struct(layers.record)
            return Shape("record", len(layers.around), struct) if struct else None
        if not (element or layers.base == "void") or not layers.around:
            return None
        depth = 1 if layers.around.endswith("[") else len(layers.around)
        return Shape("float" if element else "void", depth, element=element)

    def struct(self, declaration: Cursor) -> Struct | None:
        key = self._key(declaration)
        if key not in self._structs:
            definition = declaration.referenced or declaration
            if not definition.is_users or not definition.is_definition or self.element(definition):
                return None
            struct = self._structs[key] = Struct(
                definition, None if definition.identity in self._bases else plain_record(definition)
            )
            for child in (definition.template or definition).children:
                holds = child.kind == "FIELD_DECL" and not self.is_storage(child)
                if (holds or child.kind in RECORDS) and (shape := self.of(child)):
                    struct.fields[child.name] = shape
                    if shape.struct and not shape.struct.plain and plain_record(shape.struct.definition):
                        struct.plain = None  # A variant would hold a variant of that member's type.
                elif child.kind == "CXX_BASE_SPECIFIER" and (shape := self.of(child)) and shape.struct:
                    struct.bases.append(shape.struct)
            if not (struct.fields or struct.bases or definition.template):
                self._structs[key] = None
        return self._structs[key]

    def element(self, cursor: Cursor) -> Scalar | Array | None:
        """Its innermost type, if that is one whose buffers are followed."""
        layers = cursor.layers
        type_ = layers.record.element_type if layers.record else _SCALARS.get(layers.base)
        is_plain = isinstance(type_, Scalar) or (isinstance(type_, Array) and type_.vector)
        if isinstance(type_, Scalar | Array) and is_plain and innermost(type_) in self._formats:
            return type_
        return None

    def is_storage(self, cursor: Cursor) -> bool:
        """Whether its floats are an array or rows of one, which no device allocation is."""
        layers = cursor.layers
        is_pointer = cursor.kind == "PARM_DECL" and layers.around == "[" and not cursor.is_reference
        return layers.around.endswith("[") and not is_pointer and self.element(cursor) is not None
