"""What a folded constant relies on, so that a build with other `-D` options fails and is not wrong."""

from halfconv.frontend.clang import Cursor
from halfconv.frontend.macros import Macros
from halfconv.ir.types import Array

_NAMED = ("VAR_DECL", "ENUM_CONSTANT_DECL", "TYPEDEF_DECL", "TYPE_ALIAS_DECL")


def shaping(cursor: Cursor) -> list[Cursor]:
    """It, and the declarations of the constants, arrays and types that it names, at any depth."""
    reached = [cursor]
    for outer in reached:
        for inner in outer.walk():
            named = inner.referenced if inner.kind in ("DECL_REF_EXPR", "TYPE_REF") else None
            if named and named.kind == "VAR_DECL" and not isinstance(named.type, Array):
                named = named if named.holds_const and named.constant is not None else None
            record = (
                inner.layers.record if inner.kind in ("DECL_REF_EXPR", "TYPE_REF", "FIELD_DECL") else None
            )
            found = [named] if named and named.kind in _NAMED else []
            found += record.fields if record and record.is_users and not record.is_closure else []
            reached += [one for one in found if one.is_users and one not in reached]
    return reached


def assumed_in(constant: Cursor, macros: Macros) -> str | None:
    """Holds while its macros, and those of the constants that it names, keep their values."""
    conditions, reached = dict[str, None](), [constant]
    for expression in reached:
        for cursor in expression.walk():
            if cursor.kind.endswith("LITERAL"):
                text, name, other = macros.spelling_of(cursor)
                conditions[f"({name}) == ({text})" if name else other or ""] = None
            elif cursor.kind in ("DECL_REF_EXPR", "TYPE_REF") and (named := cursor.referenced):
                is_constant = named.kind in _NAMED and named.is_users
                reached += [named] if is_constant and named not in reached else []
    return " && ".join(filter(None, conditions)) or None
