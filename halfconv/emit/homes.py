"""Where a kernel's converted text goes. That is after the kernel, unless its names mean nothing there."""

from dataclasses import dataclass

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.text import identifiers

_ENDS_WITH_BRACE = ("NAMESPACE", "LINKAGE_SPEC", "FUNCTION_DECL", "FUNCTION_TEMPLATE")


@dataclass(frozen=True)
class Home:
    after: Place
    namespaces: tuple[str, ...]  # To open there, outermost first.
    is_displaced: bool  # It is further down than the kernel.


def home_of(program: Program, kernel: Kernel, text: str) -> Home:
    """A template may be instantiated with types, and so call functions, that are declared below it."""
    anchor = (_last_needed(program, kernel, text) if kernel.template else None) or kernel.declaration
    wanted = namespaces_of(kernel.cursor)
    while anchor != kernel.declaration and (
        (around := _written_in(anchor)) != wanted[: len(around)]
        or anchor.lexical_parent.kind == "LINKAGE_SPEC"
    ):
        anchor = anchor.lexical_parent
    at = anchor.place
    if anchor.kind not in _ENDS_WITH_BRACE or not anchor.is_definition:
        at = Place(at.file, at.start, max(program.text_of(at.file).code.find(b";", at.end) + 1, at.end))
    return Home(at, wanted[len(_written_in(anchor)) :], anchor != kernel.declaration)


def namespaces_of(declaration: Cursor) -> tuple[str, ...]:
    return tuple(map(_name_of, declaration.scopes))


def inside(namespaces: tuple[str, ...], text: str) -> str:
    opening = [" ".join(filter(None, ["namespace", name, "{"])) for name in namespaces]
    closing = [f"}}  // namespace {name}".rstrip() for name in reversed(namespaces)]
    return "\n".join([*opening, text, *closing])


def _name_of(namespace: Cursor) -> str:
    return namespace.name if namespace.name.isidentifier() else ""


def _written_in(declaration: Cursor) -> tuple[str, ...]:
    parent = declaration.lexical_parent
    if parent.kind == "TRANSLATION_UNIT":
        return ()
    return _written_in(parent) + (_name_of(parent),) * (parent.kind == "NAMESPACE")


def _last_needed(program: Program, kernel: Kernel, text: str) -> Cursor | None:
    words = set(identifiers(text.replace(".", " ")))
    position = program.declarations.index(kernel.declaration)
    above, below = program.declarations[:position], program.declarations[position + 1 :]
    prototypes = {one.identity for one in above if one.kind == "FUNCTION_DECL"}
    used = (one for one in program.dependencies(kernel.cursor) if one.name in words)
    needed = [one.place for one in used if one.identity not in prototypes and _has_global_name(one)]
    return next((one for one in reversed(below) if any(place in one.place for place in needed)), None)


def _has_global_name(declaration: Cursor) -> bool:
    return all(scope.kind in ("NAMESPACE", "ENUM_DECL") for scope in declaration.scopes)
