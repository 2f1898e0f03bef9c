"""The types whose values are followed: pointers to float or void, and the user's structs that hold any."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from halfconv.frontend.clang import Cursor
from halfconv.frontend.records import Record, plain_record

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

    @property
    def is_data(self) -> bool:
        """Whether it points straight at elements."""
        return self.struct is None and self.depth == 1


class Shapes:
    def __init__(self, key: Callable[[Cursor], str], bases: set[str]) -> None:
        self._key, self._bases = key, bases
        self._structs: dict[str, Struct | None] = {}

    def of(self, cursor: Cursor) -> Shape | None:
        layers = cursor.layers
        if layers.record:
            struct = self.struct(layers.record)
            return Shape("record", len(layers.around), struct) if struct else None
        if layers.base not in ("float", "void") or not layers.around:
            return None
        return Shape(layers.base, 1 if layers.around.endswith("[") else len(layers.around))

    def struct(self, declaration: Cursor) -> Struct | None:
        key = self._key(declaration)
        if key not in self._structs:
            definition = declaration.referenced or declaration
            if not definition.is_users or not definition.is_definition:
                return None
            struct = self._structs[key] = Struct(
                definition, None if definition.identity in self._bases else plain_record(definition)
            )
            for child in (definition.template or definition).children:
                holds = child.kind == "FIELD_DECL" and not is_storage(child)
                if (holds or child.kind in RECORDS) and (shape := self.of(child)):
                    struct.fields[child.name] = shape
                    if shape.struct and not shape.struct.plain and plain_record(shape.struct.definition):
                        struct.plain = None  # A variant would hold a variant of that member's type.
                elif child.kind == "CXX_BASE_SPECIFIER" and (shape := self.of(child)) and shape.struct:
                    struct.bases.append(shape.struct)
            if not (struct.fields or struct.bases or definition.template):
                self._structs[key] = None
        return self._structs[key]


def is_storage(cursor: Cursor) -> bool:
    """Whether its floats are an array or rows of one, which no device allocation is."""
    layers = cursor.layers
    is_pointer = cursor.kind == "PARM_DECL" and layers.around == "[" and not cursor.is_reference
    return layers.base == "float" and layers.around.endswith("[") and not is_pointer
