"""The members of a kernel's struct parameters, each of which stands as a parameter of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from halfconv.frontend.clang import Cursor
from halfconv.frontend.records import Record, described_record, record_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import VOID, Array, Opaque, Pointer, Scalar, Type, vector_of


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
        return isinstance(type_.element, Scalar) or type_.element == VOID or vector_of(type_) is not None
    while isinstance(type_, Array):
        type_ = type_.element
    return isinstance(type_, Scalar)


def record_held(declaration: Cursor) -> Record | None:
    if not isinstance(declaration.type, Opaque):
        return None
    return record_of(declaration) or described_record(declaration)


def flattened(parameter: Cursor, record: Record, authored: bool) -> dict[str, Symbol]:
    """By path. An unnamed parameter has no members that anything could use."""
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


def changed_tables(parameters: Sequence[Symbol], body: Body) -> list[Symbol]:
    """Each thread has its own copy of an array in a parameter. Lanes can share one only if it is constant."""
    tables = [symbol for symbol in parameters if symbol.space == "table"]
    if not tables:
        return []
    others = Counter(node.symbol for node in find(body, ir.Read))
    for load in find(body, ir.Load):
        base = load.base
        while isinstance(base, ir.Row):
            base = base.base
        if isinstance(base, ir.Read):
            others[base.symbol] -= 1
    return [table for table in tables if others[table]]
