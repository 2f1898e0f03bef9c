"""Lowers a plain struct to one variable for each member, named by its path.

    void k(Csr m) { ... m.value[i] ... }        ->        void k(int m.rows, float *m.value) { ... }

Nothing can take such a struct's address, so its members are as separate as any other variables.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import Expressions, Unit, refusal
from halfconv.frontend.records import Record, record_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import find, map_bodies, reads
from halfconv.ir.types import VOID, Array, Opaque, Pointer, Scalar, Type

Struct = dict[str, Symbol]  # By path.


@dataclass(frozen=True)
class Leaf:
    """A member, at any depth, that a variable can stand for."""

    path: str
    type: Type
    offset: int


def leaves(record: Record) -> Iterator[Leaf]:
    for member in record.members:
        if member.record and not isinstance(member.type, Array):
            for leaf in leaves(member.record):
                yield Leaf(f"{member.name}.{leaf.path}", leaf.type, member.offset + leaf.offset)
        elif _is_simple(member.type):
            yield Leaf(member.name, member.type, member.offset)


def is_all_leaves(record: Record) -> bool:
    return all(
        is_all_leaves(one.record) if one.record and not isinstance(one.type, Array) else _is_simple(one.type)
        for one in record.members
    )


def _is_simple(type_: Type) -> bool:
    if isinstance(type_, Pointer):
        return isinstance(type_.element, Scalar) or type_.element == VOID
    while isinstance(type_, Array):
        type_ = type_.element
    return isinstance(type_, Scalar)


def record_held(declaration: Cursor, or_referred_to: bool = False) -> Record | None:
    type_ = declaration.type
    if or_referred_to and declaration.is_reference and isinstance(type_, Pointer):
        type_ = type_.element
    return record_of(declaration) if isinstance(type_, Opaque) else None


def flattened(parameter: Cursor, record: Record, authored: bool) -> Struct:
    """An unnamed parameter has no members that anything could use."""
    return {
        leaf.path: Symbol(
            f"{parameter.name}.{leaf.path}",
            leaf.type,
            "table" if isinstance(leaf.type, Array) else "parameter",
            authored=authored,
            span=parameter.span,
        )
        for leaf in leaves(record)
        if parameter.name
    }


class Members(Expressions):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self.structs: dict[Cursor, Struct] = {}
        self._copies: set[Symbol] = set()

    def struct(self, cursor: Cursor) -> Struct | None:
        """The members of the struct that an expression names, or is a copy of."""
        parts, named = cursor.expressions, cursor.referenced
        if cursor.kind in ("PAREN_EXPR", "UNEXPOSED_EXPR") and len(parts) == 1:
            return self.struct(parts[0])
        if cursor.kind == "DECL_REF_EXPR" and named:
            return self.structs.get(named)
        if cursor.kind == "CALL_EXPR" and named and named.kind == "CONSTRUCTOR" and len(parts) == 1:
            return self.struct(parts[0]) if parts[0].struct == cursor.struct else None
        if cursor.kind == "MEMBER_REF_EXPR" and parts and record_held(cursor):
            outer, prefix = self.struct(parts[0]), f"{cursor.name}."
            if outer is not None:
                return {path[len(prefix) :]: one for path, one in outer.items() if path.startswith(prefix)}
        return None

    def known_struct(self, cursor: Cursor) -> Struct:
        struct = self.struct(cursor)
        if struct is None:
            raise refusal(cursor, f"a {cursor.type_spelling} that is not a parameter or a copy of one")
        return struct

    def member(self, cursor: Cursor) -> Expr:
        owner = self.struct(cursor.expressions[0]) if cursor.expressions else None
        if owner is None:
            return super().member(cursor)
        if cursor.name not in owner:
            what = (
                f"the member {cursor.name}, which is not a number, an array of numbers or a pointer to them"
            )
            raise Unsupported(f"it uses {what}", cursor.span)
        return replace(ir.read(owner[cursor.name]), span=cursor.span)

    def declare_struct(self, declaration: Cursor, original: Struct) -> None:
        struct = self.structs[declaration] = dict(original)
        for path, source in struct.items():
            if not declaration.is_reference and source.space != "table":  # A table never changes.
                struct[path] = copy = Symbol(f"{declaration.name}.{path}", source.type, span=declaration.span)
                self._copies.add(copy)
                self.pending.append(ir.Declare(copy, ir.read(source), span=declaration.span))

    def assign_struct(self, cursor: Cursor) -> None:
        targets, sources = map(self.known_struct, cursor.arguments)
        for path, target in targets.items():
            if target.space == "table":
                raise _changes_table(target, cursor)
            self.assign(ir.read(target), ir.read(sources[path]), cursor)

    def without_unread_copies(self, body: Body) -> Body:
        """Compilers warn of them."""

        def without(body: Body, unread: set[Symbol]) -> Body:
            kept = (
                one for one in body if not (isinstance(one, ir.Declare | ir.Assign) and one.symbol in unread)
            )
            return tuple(map_bodies(stmt, lambda inner: without(inner, unread)) for stmt in kept)

        while self._copies and (unread := self._copies - reads(body)):
            self._copies -= unread
            body = without(body, unread)
        return body


def check_tables(parameters: Sequence[Symbol], body: Body, definition: Cursor) -> None:
    """Each thread has its own copy of an array in a parameter. Lanes can share one only if it is constant."""
    tables = [symbol for symbol in parameters if symbol.space == "table"]
    if not tables:
        return
    others = Counter(node.symbol for node in find(body, ir.Read))
    for load in find(body, ir.Load):
        base = load.base
        while isinstance(base, ir.Row):
            base = base.base
        if isinstance(base, ir.Read):
            others[base.symbol] -= 1
    for table in tables:
        if others[table]:
            raise _changes_table(table, definition)


def _changes_table(table: Symbol, cursor: Cursor) -> Unsupported:
    return refusal(cursor, f"the array {table.name} other than by reading its elements")
