"""Turns clang's types into the IR's. A part of the adapter: `raw` is always a type of libclang."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from clang import cindex

from halfconv.frontend.components import STAND_IN, member_names, short_name, stand_in
from halfconv.ir.types import (
    BFLOAT16,
    BOOL,
    DOUBLE,
    FLOAT,
    HALF,
    INT,
    LONG,
    UNSIGNED,
    VOID,
    Array,
    Opaque,
    Pointer,
    Scalar,
    Type,
    Vector,
)

LONGEST_VECTOR = 32  # In members.
CUDA_VECTOR = re.compile(r"dim3|(u?(char|short|int|long|longlong)|float|double)[1-4](_(16|32)a)?")

_SCALARS: dict[str, Type] = {
    "VOID": VOID,
    "BOOL": BOOL,
    "CHAR_S": Scalar("char", "signed", 8),
    "CHAR_U": Scalar("char", "unsigned", 8),
    "SCHAR": Scalar("signed char", "signed", 8),
    "UCHAR": Scalar("unsigned char", "unsigned", 8),
    "SHORT": Scalar("short", "signed", 16),
    "USHORT": Scalar("unsigned short", "unsigned", 16),
    "INT": INT,
    "UINT": UNSIGNED,
    "LONG": LONG,
    "ULONG": Scalar("unsigned long", "unsigned", 64),
    "LONGLONG": Scalar("long long", "signed", 64),
    "ULONGLONG": Scalar("unsigned long long", "unsigned", 64),
    "HALF": HALF,
    "FLOAT": FLOAT,
    "DOUBLE": DOUBLE,
    "NULLPTR": Pointer(VOID),
}
_NARROW = {"__half": HALF, "__nv_bfloat16": BFLOAT16}
_SPACES = ("", "global", "local", "constant", "private", "generic")
_UNNAMED = re.compile(r"\((lambda|unnamed|anonymous|local)\b")
_QUALIFIED = re.compile(r"[A-Za-z_][\w:]*")
_SCOPES_WITH_NAMES = ("NAMESPACE", "LINKAGE_SPEC", "STRUCT_DECL", "CLASS_DECL", "UNION_DECL")


def kind_of(raw: Any) -> str:
    try:
        return str(raw.kind.name)
    except ValueError:
        return "UNKNOWN"


def type_of(raw: Any) -> Type:
    """A struct is `Opaque` here. It is a vector only where it is an element."""
    raw = raw.get_canonical()
    kind = kind_of(raw)
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind in ("POINTER", "LVALUEREFERENCE", "RVALUEREFERENCE"):
        pointee = raw.get_pointee()
        if kind_of(pointee) == "FUNCTIONPROTO":
            return type_of(pointee)
        qualifiers = pointee.is_const_qualified(), pointee.is_volatile_qualified(), space_of(pointee)
        return Pointer(element_type_of(pointee), *qualifiers)
    if kind == "EXTVECTOR" and isinstance(element := type_of(raw.element_type), Scalar):
        return Opaque(f"{short_name(element)}{raw.element_count}", raw.get_size())
    if kind == "FUNCTIONPROTO":  # It stands for a pointer, and this name can stand before a declarator.
        result, *parameters = (one.spelling for one in (raw.get_result(), *raw.argument_types()))
        pointer = f"{result} (*)({', '.join(parameters)})".replace("(anonymous namespace)::", "")
        return Opaque(f"decltype(({pointer})0)", 8)
    if kind in ("CONSTANTARRAY", "INCOMPLETEARRAY"):
        return Array(element_type_of(raw.element_type), raw.get_array_size())
    if kind == "ENUM" and isinstance(underlying := type_of(raw.get_declaration().enum_type), Scalar):
        if raw.get_declaration().is_anonymous():
            return INT
        return replace(underlying, name=_spelling(raw)) if _is_reachable(raw) else underlying
    if kind != "RECORD":
        return Opaque(_spelling(raw))
    name = _spelling(raw)
    if name in _NARROW:
        return _NARROW[name]
    return Opaque(name if _is_reachable(raw) else f"(local) {name}", max(raw.get_size(), 0))


def element_type_of(raw: Any) -> Type:
    """The type as it is in memory."""
    type_, raw = type_of(raw), as_struct(raw.get_canonical())
    if not isinstance(type_, Opaque) or kind_of(raw) != "RECORD":
        return type_
    known: dict[str, Type] = vars(raw.translation_unit).setdefault("_element_types", {})
    if type_.name not in known:
        known[type_.name] = type_  # A member may point back to it.
        known[type_.name] = _vector(raw, type_) or type_
    return known[type_.name]


def as_struct(raw: Any) -> Any:
    """For one of OpenCL's vectors, the struct that stands in for it. Any other type stays as it is."""
    if kind_of(raw) != "EXTVECTOR" or not isinstance(type_ := type_of(raw), Opaque):
        return raw
    struct = stand_in(raw.translation_unit, type_.name)
    return raw if struct is None else struct.type


def space_of(raw: Any) -> str:
    """OpenCL's address space. In CUDA it is empty."""
    number = raw.get_address_space()
    return _SPACES[number] if number < len(_SPACES) else ""


def without_space(spelling: str) -> str:
    return re.sub(rf"\b__({'|'.join(_SPACES[1:])})\b ?", "", spelling).strip()


def is_nameable(name: str) -> bool:
    """Whether the name of an `Opaque` type means that type outside the function that it came from."""
    return not _UNNAMED.search(name)


def _spelling(raw: Any) -> str:
    name = str(raw.spelling).replace("(anonymous namespace)::", "")
    if "<" in name and kind_of(raw) in ("RECORD", "ENUM") and is_nameable(name):
        # Clang prints a specialisation's arguments as they stand in its own namespace.
        full = str(raw.get_fully_qualified_name(cindex.PrintingPolicy.create(raw.get_declaration())))
        name = name if set(_QUALIFIED.findall(name)) <= set(_QUALIFIED.findall(full)) else full
    name = re.sub(r"_Atomic\((?:(u)nsigned )?(\w+)\)", r"atomic_\1\2", name)  # As OpenCL C 2.0 names them.
    return re.sub(r"^((const|volatile) )+", "", without_space(name)).removeprefix(f"struct {STAND_IN}")


def _is_reachable(raw: Any) -> bool:
    scope = raw.get_declaration()
    while scope.access_specifier.name not in ("PRIVATE", "PROTECTED"):
        scope = scope.semantic_parent
        if scope is None or scope.kind.name == "TRANSLATION_UNIT":
            return True
        if scope.kind.name not in _SCOPES_WITH_NAMES:
            break
    return False


def _vector(raw: Any, whole: Opaque) -> Array | None:
    if not is_nameable(whole.name) or not 0 < whole.size <= LONGEST_VECTOR * 8:
        return None
    if STAND_IN in raw.spelling:  # A vector of three takes the room of four.
        fields = [type_of(field.type) for field in raw.get_fields()]
        length = len(fields) + (len(fields) == 3)
        return Array(fields[0], length, Vector(whole.name, member_names(len(fields)), length))
    members = list(_members(raw, ""))
    types = {type_ for _, type_ in members}
    if len(types) != 1 or not isinstance(element := types.pop(), Scalar) or len(members) > LONGEST_VECTOR:
        return None
    if len(members) * element.bits != whole.size * 8:
        return None
    alignment = max(raw.get_align() * 8 // element.bits, 1)
    return Array(element, len(members), Vector(whole.name, tuple(path for path, _ in members), alignment))


def _members(raw: Any, prefix: str) -> Iterator[tuple[str, Type]]:
    """Each scalar's path and type. `VOID` stands for anything that a vector may not hold."""
    declaration = raw.get_declaration()
    is_library = declaration.location.is_in_system_header and not CUDA_VECTOR.fullmatch(_spelling(raw))
    is_library = is_library and STAND_IN not in raw.spelling
    has_life_cycle = any(
        (method.kind.name == "DESTRUCTOR" or method.is_copy_constructor()) and not method.is_default_method()
        for method in raw.get_methods()
    )
    if is_library or has_life_cycle or declaration.kind.name == "UNION_DECL":
        yield prefix, VOID
        return
    for field in raw.get_fields():
        path, type_ = prefix + field.spelling, type_of(field.type)
        inner = as_struct(field.type.get_canonical())
        is_plain = (
            field.access_specifier.name not in ("PRIVATE", "PROTECTED") and field.spelling.isidentifier()
        )
        if not is_plain or field.is_bitfield() or inner.is_volatile_qualified():
            yield path, VOID
        elif isinstance(type_, Array):
            yield from ((f"{path}[{position}]", type_.element) for position in range(type_.length))
        elif isinstance(type_, Opaque) and kind_of(inner) == "RECORD":
            yield from _members(inner, f"{path}.")
        else:
            yield path, type_
