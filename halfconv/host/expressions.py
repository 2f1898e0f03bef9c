"""Gives each expression its cell. A use that no rule here explains makes the buffer escape."""

from abc import ABC, abstractmethod
from typing import Any

from halfconv.frontend.clang import Cursor
from halfconv.host.cells import Cell
from halfconv.host.facts import Facts, Instance, Mark, Measured, Site, TypeNamed
from halfconv.host.shapes import RECORDS, Shape, Struct
from halfconv.ir.types import Array, Scalar, innermost

CASTS = (
    "CSTYLE_CAST_EXPR",
    "CXX_FUNCTIONAL_CAST_EXPR",
    "CXX_STATIC_CAST_EXPR",
    "CXX_REINTERPRET_CAST_EXPR",
    "CXX_CONST_CAST_EXPR",
)
HOST_ALLOCATORS = ("malloc", "calloc", "aligned_alloc", "memalign", "valloc", "_mm_malloc")
IN_HOST_MEMORY = "one pointer stands for it and for host memory"
TOUCHED = "the host reads or writes its elements"
UNEXPLAINED = "halfconv cannot follow this use of it"
LONGEST_TABLE = 4000  # Bytes. A longer one is only searched for names, as skipped code is.
_NULLS = ("CXX_NULL_PTR_LITERAL_EXPR", "GNU_NULL_EXPR")
_LITERALS = ("INTEGER_LITERAL", "FLOATING_LITERAL", "STRING_LITERAL", "CHARACTER_LITERAL")


def bare(cursor: Cursor, void_casts: bool = False) -> Cursor:
    """Without brackets and implicit conversions, and if asked without casts to `void *`."""
    while True:
        is_wrapper = cursor.kind in ("PAREN_EXPR", "UNEXPOSED_EXPR") and len(cursor.children) == 1
        is_cast = void_casts and cursor.kind in CASTS and cursor.layers.base == "void"
        if not (is_wrapper or is_cast) or not cursor.expressions:
            return cursor
        cursor = cursor.expressions[-1]


def is_null(cursor: Cursor) -> bool:
    inner = bare(cursor, void_casts=True)
    is_default = inner.kind == "UNEXPOSED_EXPR" and not inner.children and not inner.place.file
    return is_default or inner.kind in _NULLS or (inner.kind == "INTEGER_LITERAL" and inner.constant == 0)


def name_in(cursor: Cursor) -> str:
    """The variable or member that a pointer expression starts from."""
    for inner in cursor.walk():
        if inner.kind in ("DECL_REF_EXPR", "MEMBER_REF_EXPR") and (
            inner.layers.around or inner.layers.record
        ):
            owner = name_in(inner.children[0]) if inner.kind == "MEMBER_REF_EXPR" and inner.children else ""
            return f"{owner}.{inner.name}".lstrip(".")
    return ""


class Expressions(ABC):
    def __init__(self, facts: Facts, instance: Instance | None) -> None:
        self.facts, self.instance, self.shape = facts, instance, facts.shapes.of
        self.element, self.is_storage = facts.shapes.element, facts.shapes.is_storage
        self.depth = instance.depth if instance else 0
        self.loops = 0
        self.asked_about: set[int] = set()  # The hashes of references to kernels that go no further.

    def site(self, kind: type[Site], cursor: Cursor, *details: Any) -> Site:
        self.facts.sites.append(site := kind(self.instance, cursor, self.loops > 0, *details))
        return site

    def escape(self, cell: Cell | None, text: str, cursor: Cursor) -> None:
        if cell:
            # In a macro's argument, the span is the macro's. The very place shows which call is meant.
            at = self.facts.words.real(cursor.written_at) if text == UNEXPLAINED else None
            is_known = at is not None and at.file in self.facts.words.texts
            self.facts.escape(cell, text, self.facts.words.span(at) if at and is_known else cursor.span)

    def fresh(self, cursor: Cursor) -> Cell | None:
        shape = self.shape(cursor)
        if shape is None:
            return None
        cell = self.facts.fresh(shape.struct)
        self.facts.mark_elements(cell, shape)
        return cell

    def foreign(self, cursor: Cursor, text: str, mark: Mark = "unknown") -> Cell | None:
        """A pointer that does not come from a device allocation."""
        cell = self.fresh(cursor)
        if cell:
            self.facts.marks.append((cell, mark))
            self.escape(cell, text, cursor)
        return cell

    def flow(self, value: Cursor, into: Cell | None) -> None:
        cell = self.value(value)
        if cell and into:
            into.join(cell)
        elif cell:
            self.escape(cell, "it is stored as another type", value)
        elif into and not is_null(value):
            self.escape(into, "one pointer stands for it and for another type", value)
            self.facts.marks.append((into, "other type"))

    def unexplained(self, cursor: Cursor, text: str = "") -> Cell | None:
        text = text or UNEXPLAINED
        for child in cursor.children:
            if child.is_expression:
                self.escape(self.value(child), text, child)
            else:
                self.statement(child)
        return self.foreign(cursor, text) if cursor.is_expression else None

    def value(self, cursor: Cursor) -> Cell | None:
        kind = cursor.kind
        if kind in _LITERALS or kind in _NULLS:
            return None
        if kind == "DECL_REF_EXPR":
            return self.reference(cursor)
        if kind == "CALL_EXPR":
            return self.call(cursor)
        if kind == "LAMBDA_EXPR":
            return self.closure(cursor)
        is_table = kind == "INIT_LIST_EXPR" and (self.is_storage(cursor) or not self.shape(cursor))
        if is_table and cursor.place.end - cursor.place.start > LONGEST_TABLE:
            return self.foreign(cursor, IN_HOST_MEMORY, "host")
        parts = cursor.expressions
        if kind in ("PAREN_EXPR", "UNEXPOSED_EXPR", *CASTS) and len(parts) == 1:
            cell = self._converted(parts[0], cursor)
            if kind in CASTS and (cell or cursor.layers.around):
                self.site(TypeNamed, cursor, cell)
            return cell
        if kind == "CXX_THIS_EXPR" and self.element(cursor):
            return self.foreign(cursor, IN_HOST_MEMORY, "host")
        if kind == "CXX_THIS_EXPR" or (kind == "UNEXPOSED_EXPR" and is_null(cursor)):
            return self.fresh(cursor)
        if kind == "MEMBER_REF_EXPR":
            return self._member(cursor)[0]
        if _is_subscript(cursor):
            cell = self._subscripted(cursor)
            if self.shape(cursor):
                return cell
            self.escape(cell, TOUCHED, cursor)
            return None
        if kind == "UNARY_OPERATOR" and parts:
            cell = self._address(parts[0], cursor) if cursor.unary_operator == "&" else self.value(parts[0])
            return (
                self._moved(cell, cursor) if "x" in cursor.unary_operator else self._if_followed(cell, cursor)
            )
        if kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR") and len(parts) == 2:
            return self._binary(cursor, *parts)
        if kind == "CONDITIONAL_OPERATOR":
            self.value(parts[0])
            cell = self.fresh(cursor)
            for side in parts[1:]:
                self.flow(side, cell)
            return cell
        if kind == "CXX_UNARY_EXPR":
            self._size(cursor)
            return None
        if kind == "INIT_LIST_EXPR":
            return self._aggregate(cursor)
        if kind == "CXX_NEW_EXPR":
            return self._new(cursor)
        if kind == "CXX_DELETE_EXPR" and (shape := self.shape(parts[0])) and not shape.is_data:
            self.value(parts[0])
            return None
        return self.unexplained(cursor)

    def _if_followed(self, cell: Cell | None, cursor: Cursor) -> Cell | None:
        return cell if self.shape(cursor) else None

    def _moved(self, cell: Cell | None, cursor: Cursor) -> Cell | None:
        if self.shape(cursor) == Shape("void", 1):
            self.escape(cell, "a pointer into it is moved by bytes", cursor)
        elif cell and cursor.layers.around == "**" and cursor.name != "=":
            self.facts.marks.append((cell, "stepped"))
        elif cell and (shape := self.shape(cursor)) and shape.is_data:
            self.facts.offsets.append((cell, cursor.span))
        return cell

    def _converted(self, operand: Cursor, cursor: Cursor) -> Cell | None:
        cell, before, after = self.value(operand), self.shape(operand), self.shape(cursor)
        if after is None:
            if cell and cursor.type_spelling not in ("bool", "void"):
                self._reinterpret(cell, cursor)
            return None
        if cell is None or before is None:
            return self.fresh(cursor) if is_null(operand) else self._reinterpreted(operand, cursor)
        if cursor.kind in CASTS and self.is_storage(cursor):
            self.escape(cell, "it is cast to rows of an array", cursor)
        if before.struct is after.struct and before.depth == after.depth:
            if after != before:
                self.facts.mark_elements(cell, after)
            return cell
        is_between_classes = (
            before.struct and after.struct and not (before.struct.plain or after.struct.plain)
        )
        if is_between_classes or (
            bare(operand).kind == "CALL_EXPR" and bare(operand).name in HOST_ALLOCATORS
        ):
            return self.fresh(cursor)
        if (
            before == Shape("void", 1)
            and bare(operand).kind == "CALL_EXPR"
            and (holder := self.fresh(cursor))
        ):
            self.facts.made_holders.append((cell, holder, cursor.span))
            return holder
        self._reinterpret(cell, cursor)
        return self._reinterpreted(operand, cursor)

    def _reinterpret(self, cell: Cell, cursor: Cursor) -> None:
        type_ = cursor.type_spelling + " *" * bool(cursor.layers.around)
        holder = cursor.layers.base == "void" and bool(cursor.layers.around)
        text = "the pointer to it is handled as raw bytes" if holder else f"it is cast to {type_}"
        self.escape(cell, text, cursor)
        self._mark_as(cell, cursor)

    def _mark_as(self, cell: Cell | None, other: Cursor) -> None:
        element = innermost(other.type)
        is_bytes = other.layers.base == "void" or (isinstance(element, Scalar) and element.bits == 8)
        if cell:
            self.facts.marks.append((cell, "other type"))
            self.facts.marks += [(cell, "other data")] if other.layers.around and not is_bytes else []

    def _reinterpreted(self, operand: Cursor, cursor: Cursor) -> Cell | None:
        type_ = operand.type_spelling + " *" * bool(operand.layers.around)
        cell = self.foreign(cursor, f"it is cast from {type_}", "other type")
        self._mark_as(cell if self.element(cursor) else None, operand)
        return cell

    def owner(self, cursor: Cursor) -> Cell | None:
        """What stands before `.` or `->`. A member of a vector is one of the buffer's elements."""
        cell, shape = self.value(cursor), self.shape(cursor)
        if shape and isinstance(shape.element, Array):
            self.escape(cell, TOUCHED, cursor)
            return None
        return cell

    def _member(self, cursor: Cursor) -> tuple[Cell | None, Cell | None]:
        """Its cell, and that of its object."""
        owners = [self.owner(part) for part in cursor.expressions]
        member, owner = cursor.referenced, owners[0] if owners else None
        if member is None:
            for cell in owners:
                self.escape(cell, UNEXPLAINED, cursor)
            return None, None
        self.facts.words.see(cursor)
        if member.kind != "FIELD_DECL":
            return self.variable(member, cursor) if member.kind == "VAR_DECL" else None, None
        struct = None if owner else self.facts.shapes.struct(member.scopes[-1])
        return self.field(owner, member, cursor), owner or (self.facts.fresh(struct) if struct else None)

    def field(self, owner: Cell | None, member: Cursor, cursor: Cursor) -> Cell | None:
        if self.shape(cursor) is None:
            return None
        if self.is_storage(member):
            return self.foreign(cursor, IN_HOST_MEMORY, "host")
        parent = member.scopes[-1]
        struct = self.facts.shapes.struct(parent) if parent.kind in RECORDS else None
        if struct is None or (struct.plain and owner is None):
            self.facts.frozen |= set(struct.nested()) if struct else set()
            return self.foreign(cursor, f"it is stored in a {parent.name}")
        if parent.kind == "UNION_DECL" or parent.template:
            kind = "template" if parent.template else "union"
            return self.foreign(cursor, f"it is a member of a {kind}, which halfconv does not rewrite")
        cell = (owner if owner and struct.plain else self.facts.class_cell(struct)).member(member.name)
        cell.join(self.fresh(cursor) or cell)
        return cell

    def _subscripted(self, cursor: Cursor) -> Cell | None:
        parts = cursor.expressions
        cells = [self.value(part) for part in parts]
        cell = next(filter(None, cells), None)
        if cell and len(parts) == 2 and bare(parts[0]).layers.around == "**":
            self.facts.marks.append((cell, "stepped"))
        return cell

    def _address(self, operand: Cursor, cursor: Cursor) -> Cell | None:
        if _is_subscript(bare(operand)):
            cell, shape = self._subscripted(bare(operand)), self.shape(cursor)
            self.facts.offsets += [(cell, cursor.span)] if cell and shape and shape.is_data else []
            return cell
        if bare(operand).kind == "MEMBER_REF_EXPR":
            cell, owner = self._member(bare(operand))
            self.facts.member_addresses += [(cell, owner, cursor.span)] if cell and owner else []
        else:
            cell = self.value(operand)
        return cell or self.foreign(cursor, IN_HOST_MEMORY, "host")

    def _binary(self, cursor: Cursor, left: Cursor, right: Cursor) -> Cell | None:
        op = cursor.name
        if op in (".*", "->*"):
            return self.unexplained(cursor)
        first = self.value(left)
        if op == "=":
            self.flow(right, first)
            return first
        second = self.value(right)
        if op == ",":
            return second
        if first and second and op not in ("&&", "||"):
            first.join(second)
            if op == "-":
                self._moved(first, left)
        return self._moved(self._if_followed(first or second, cursor), cursor)

    def _size(self, cursor: Cursor) -> None:
        """Byte counts stay those of floats, so the size of an element must not follow its type."""
        element = None
        for part in cursor.expressions:
            if _is_subscript(bare(part)) and not self.shape(part):
                element = self._subscripted(bare(part))
            else:
                self.value(part)
        self.site(Measured, cursor, element)

    def _aggregate(self, cursor: Cursor) -> Cell | None:
        shape, parts = self.shape(cursor), cursor.expressions
        if shape is None or self.is_storage(cursor):
            return self.unexplained(cursor)
        cell = self.fresh(cursor)
        assert cell
        if shape.struct and not shape.depth and not (len(parts) == 1 and self.shape(parts[0]) == shape):
            self._initialise_members(cell, shape.struct, parts)
        else:
            for part in parts:
                self._initialise(cell, shape.struct, part)
        return cell

    def _initialise_members(self, cell: Cell, struct: Struct, parts: list[Cursor]) -> None:
        members = [child for child in struct.definition.children if child.kind == "FIELD_DECL"]
        position, is_aligned = 0, not struct.bases and not struct.definition.template
        for part in parts:
            designators = [child for child in part.children if child.kind == "MEMBER_REF"]
            if designators and part.kind == "UNEXPOSED_EXPR":
                self.facts.words.see(designators[0])
                names = [member.name for member in members]
                is_aligned &= len(part.children) == 2 and designators[0].name in names
                position, part = names.index(designators[0].name) if is_aligned else 0, part.children[-1]
            member = members[position] if position < len(members) else None
            has_parts = member and (member.layers.around or "r" * bool(member.layers.record))[:1] in (
                "[",
                "r",
            )
            # Without their own braces, the parts of a member would be taken for the members after it.
            is_elided = has_parts and not (part.layers.around.startswith("[") or part.layers.record)
            is_aligned &= member is not None and not is_elided
            if is_aligned and member and member.name in struct.fields:
                self._initialise(self.field(cell, member, member), struct.fields[member.name].struct, part)
            elif is_aligned:
                self.flow(part, None)
            elif not is_null(part):
                for involved in (cell, self.value(part)):
                    self.escape(involved, "halfconv cannot tell which member this initialises", part)
            position += 1

    def _initialise(self, cell: Cell | None, struct: Struct | None, part: Cursor) -> None:
        shape = self.shape(part)
        if shape and shape.struct is not struct:
            for involved in (cell, self.value(part)):
                self.escape(involved, "halfconv cannot tell which member this initialises", part)
        else:
            self.flow(part, cell)

    def _new(self, cursor: Cursor) -> Cell | None:
        shape = self.shape(cursor)
        if shape is None or shape.is_data:
            for part in cursor.expressions:
                self.flow(part, None)
            return self.foreign(cursor, IN_HOST_MEMORY, "host")
        cell = self.fresh(cursor)
        for part in cursor.expressions:
            inner = self.shape(part)
            self.flow(
                part, cell if inner and (inner.base, inner.struct) == (shape.base, shape.struct) else None
            )
        self.site(TypeNamed, cursor, cell)
        return cell

    @abstractmethod
    def reference(self, cursor: Cursor) -> Cell | None: ...

    @abstractmethod
    def variable(self, declaration: Cursor, use: Cursor) -> Cell | None: ...

    @abstractmethod
    def call(self, cursor: Cursor) -> Cell | None: ...

    @abstractmethod
    def closure(self, cursor: Cursor) -> None: ...

    @abstractmethod
    def statement(self, cursor: Cursor) -> None: ...


def _is_subscript(cursor: Cursor) -> bool:
    is_star = cursor.kind == "UNARY_OPERATOR" and cursor.unary_operator == "*"
    return is_star or cursor.kind == "ARRAY_SUBSCRIPT_EXPR"
