"""Chooses the type of each object of a plain struct.

If all its objects agree and nothing else needs the original, the struct's own members change. Otherwise
the objects with narrowed members get a variant of it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from halfconv.analysis.formats import narrowed
from halfconv.emit.edits import Edit, inserting
from halfconv.emit.records import Variant, needed
from halfconv.emit.vectors import element_name
from halfconv.host.cells import Cell, Reason
from halfconv.host.facts import Declared, Facts
from halfconv.host.formats import Formats
from halfconv.host.shapes import Shape, Struct
from halfconv.ir.types import Array, Scalar


class Types:
    def __init__(self, facts: Facts, formats: Formats, stored: Scalar, read_only: set[str]) -> None:
        self._facts, self._read_only = facts, read_only
        self.formats, self.stored = formats, stored
        self.vectors: set[Array] = set()
        self.variants: set[Variant] = set()
        self._objects: dict[Struct, dict[Cell, None]] = defaultdict(dict)
        for cell, struct in facts.objects:
            self._objects[struct][cell.root] = None
        self._in_place = self._objects.keys() - facts.frozen
        while mixed := [struct for struct in self._in_place if len(self._member_types(struct)) > 1]:
            self._in_place -= {inner for struct in mixed for inner in struct.nested()}
        self.variants.clear()

    def of(self, cell: Cell | None, shape: Shape | None) -> str | None:
        """The new innermost type, or None if it stays."""
        if cell is None or shape is None:
            return None
        if shape.struct is None:
            if shape.element is None or not self.formats.is_narrow(cell):
                return None
            element = narrowed(shape.element, self.stored)
            self.vectors |= {element} if isinstance(element, Array) else set()
            return element_name(element)
        record = shape.struct.plain
        if record is None or shape.struct in self._in_place:
            return None
        paths = frozenset(path for path in record.buffers if self.formats.is_narrow(cell.member(path)))
        self.variants |= {variant := Variant(record, paths)}
        return variant.name if paths else None

    def _member_types(self, struct: Struct) -> set[tuple[str | None, ...]]:
        fields = struct.fields.items()
        return {
            tuple(self.of(cell.member(name), shape) for name, shape in fields)
            for cell in self._objects[struct]
        }

    def members(self) -> Iterator[Declared]:
        """The declarations in the structs that change in place."""
        for struct, (cell, *_) in self._objects.items():
            fields = (child for child in struct.definition.children if child.kind == "FIELD_DECL")
            for _start, group in (
                groupby(fields, lambda field: field.place.start) if struct in self._in_place else ()
            ):
                declarators = [
                    (one, cell.member(one.name) if one.name in struct.fields else None) for one in group
                ]
                yield Declared(None, declarators[0][0], False, declarators, True)

    def declarations(self) -> Iterator[Edit]:
        """A variant is declared wherever its struct is before the definition."""
        for struct, cursor in self._facts.forward:
            place = self._facts.words.real(cursor.place)
            end = self._facts.words.texts[place.file].code.find(b";", place.end) + 1
            keyword = cursor.kind.removesuffix("_DECL").lower()
            for variant in needed(self.variants) if place.file not in self._read_only else ():
                if variant.record == struct.plain:
                    yield inserting(place.file, end, f" {keyword} {variant.name.rpartition('::')[2]};")

    def inexpressible(self) -> Iterator[tuple[Cell, Reason]]:
        for struct, cells in self._objects.items():
            if struct.plain and struct.plain.place.file in self._read_only:
                text = f"it is a member of {struct.definition.name}, whose file cannot name CUDA's half"
                yield from ((cell, Reason(text, struct.definition.span)) for cell in cells)
        for struct, cells in self._objects.items():
            for name, shape in struct.fields.items() if struct.plain and struct not in self._in_place else ():
                members = [
                    one.member(name) for one in cells if shape.element and self.of(one.member(name), shape)
                ]
                if struct.plain and name not in struct.plain.buffers:
                    text = f"it is a member of {struct.definition.name}, whose objects would differ in type"
                    yield from ((member, Reason(text, struct.definition.span)) for member in members)
        for cell, struct in self._behind_pointers():
            text = f"a {struct.definition.name} points to the struct that holds it"
            yield cell, Reason(text, struct.definition.span)

    def _behind_pointers(self) -> Iterator[tuple[Cell, Struct]]:
        """A variant has other types for the structs in it, and not for those that it points to."""
        for struct, cells in self._objects.items():
            paths = struct.plain.buffers if struct.plain and struct not in self._in_place else None
            for name, shape in struct.fields.items() if paths is not None else ():
                if shape.struct and not any(path.startswith(f"{name}.") for path in paths or ()):
                    yield from (
                        (cell.member(name), struct) for cell in cells if self.of(cell.member(name), shape)
                    )
