"""What a function that is called, and not inlined, might do."""

from collections.abc import Iterator

from halfconv.frontend import library
from halfconv.frontend.clang import Cursor
from halfconv.frontend.library import Effects
from halfconv.frontend.shapes import runs_destructor
from halfconv.ir.types import Scalar

FUNCTIONS = ("FUNCTION_DECL", "CXX_METHOD", "CONVERSION_FUNCTION", "CONSTRUCTOR")


def effects_of(function: Cursor) -> Effects:
    """Of one of the user's functions, with all that it calls."""
    found, pending = {function}, [function]
    is_silent = all(isinstance(one.type, Scalar) for one in function.arguments)
    while pending:
        current = pending.pop()
        if current.is_virtual_member or not (current.is_definition or current.is_defaulted):
            return "any"
        for cursor in current.walk():
            named = cursor.referenced if cursor.kind in ("CALL_EXPR", "DECL_REF_EXPR") else None
            if "ASM" in cursor.kind or cursor.kind in ("CXX_NEW_EXPR", "CXX_DELETE_EXPR"):
                return "any"
            if cursor.kind == "CALL_EXPR" and (named is None or named.kind not in FUNCTIONS):
                return "any"
            if named is None or named in found:
                continue
            found.add(named)
            if named.kind in FUNCTIONS and named.is_users and not named.name.startswith("__builtin_"):
                pending.append(named)
                if named.kind == "CONSTRUCTOR" and (named.is_defaulted or runs_destructor(named.scopes[-1])):
                    pending += _implied(named)
            elif named.kind in FUNCTIONS and not named.is_defaulted:
                effects = library.effects_of(named)
                if effects == "any":
                    return effects
                is_silent = is_silent and effects == "none"
            elif named.kind == "VAR_DECL" and _is_outside(named):
                return "any"
    return "none" if is_silent and function.kind == "FUNCTION_DECL" else "own"


def is_ever_written(variable: Cursor, declarations: list[Cursor]) -> bool:
    """Whether device code does anything with a module variable but read its value."""
    for declaration in declarations:
        is_device = declaration.has("CUDADEVICE_ATTR") or declaration.is_kernel
        if declaration.kind != "FUNCTION_DECL" or is_device or variable.space:
            for parent in declaration.walk():
                is_read = parent.kind == "UNEXPOSED_EXPR" and not parent.holds_const
                uses = (one for one in parent.children if one.kind == "DECL_REF_EXPR")
                if not is_read and any(one.referenced == variable for one in uses):
                    return True
    return False


def _implied(constructor: Cursor) -> Iterator[Cursor]:
    """What runs with it, though no expression names it."""
    record = constructor.scopes[-1]
    yield from record.fields
    for one in (record, *(part.layers.record for part in (*record.bases, *record.fields))):
        for method in one.methods if one and one.is_users else ():
            if method.kind == "DESTRUCTOR" or (one != record and method.kind == "CONSTRUCTOR"):
                yield method.referenced or method


def _is_outside(variable: Cursor) -> bool:
    """Whether it may differ from thread to thread, or hold what the kernel wrote."""
    if variable.space == "constant":
        return False
    if variable.has("CUDASHARED_ATTR") or variable.space == "local" or not variable.is_users:
        return True
    is_automatic = variable.storage not in ("STATIC", "EXTERN") and any(
        scope.kind in FUNCTIONS for scope in variable.scopes
    )
    return not is_automatic and not variable.holds_const and not variable.has("CUDACONSTANT_ATTR")
