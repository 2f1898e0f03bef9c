"""What a folded constant relies on, so that a build with other `-D` options fails and is not wrong."""

from halfconv.frontend.clang import Cursor
from halfconv.frontend.macros import Macros

_NAMED = ("VAR_DECL", "ENUM_CONSTANT_DECL", "TYPEDEF_DECL", "TYPE_ALIAS_DECL")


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
