"""A part of the adapter: OpenCL's vectors, of which libclang shows little.

Each vector type has a struct in the prelude that stands in for it, so lowering takes it apart as it does
CUDA's `float4`. `raw` is always a type or a cursor of libclang.
"""

from typing import Any

from clang import cindex

from halfconv.ir.types import Scalar

LENGTHS = (2, 3, 4, 8, 16)
STAND_IN = "__halfconv_"
_INTEGERS = ("char", "short", "int", "long")
_ELEMENTS = (*_INTEGERS, *(f"u{name}" for name in _INTEGERS), "half", "float", "double")


def member_names(length: int) -> tuple[str, ...]:
    return tuple("xyzw"[:length]) if length <= 4 else tuple(f"s{position:x}" for position in range(length))


def short_name(element: Scalar) -> str:
    """As in the name of a vector or of a conversion: `uchar` for `unsigned char`."""
    if element.kind == "float":
        return element.name
    return "u" * (element.kind == "unsigned") + _INTEGERS[element.bits.bit_length() - 4]


def stand_ins() -> str:
    """The text that declares them."""
    return "".join(
        f"struct __attribute__((aligned(sizeof({name}{length})))) {STAND_IN}{name}{length} "
        f"{{ {name} {', '.join(member_names(length))}; }};\n"
        for name in _ELEMENTS
        for length in LENGTHS
    )


def stand_in(unit: Any, name: str) -> Any:
    """The struct for the vector `name`, if OpenCL has such a vector."""
    known = vars(unit)
    if "_stand_ins" not in known:
        structs = (one for one in unit.cursor.get_children() if one.kind.name == "STRUCT_DECL")
        known["_stand_ins"] = {one.spelling: one for one in structs}
    return known["_stand_ins"].get(STAND_IN + name)


def exposed_kind(raw: Any) -> str:
    """Libclang shows `v.xy` and `as_int(x)` as it does an implicit conversion."""
    children = list(raw.get_children())
    if len(children) != 1:
        return "UNEXPOSED_EXPR"
    (child,) = children
    if child.kind.name == "PAREN_EXPR" and raw.extent.begin_int_data != child.extent.begin_int_data:
        return "AS_TYPE_EXPR"
    return "SWIZZLE_EXPR" if _is_swizzle(raw, child) else "UNEXPOSED_EXPR"


def _is_swizzle(raw: Any, child: Any) -> bool:
    whole, part = child.type.get_canonical(), raw.type.get_canonical()
    if whole.kind.name == "POINTER":
        is_converted = part.kind.name in ("POINTER", "BOOL")
        return not is_converted and whole.get_pointee().kind.name == "EXTVECTOR"
    if whole.kind.name != "EXTVECTOR":
        return False
    if part.kind.name != "EXTVECTOR" or part.element_count != whole.element_count:
        return True
    if part.element_type.kind != whole.element_type.kind:
        return False
    # Reading a variable drops its address space, and a swizzle keeps it. A literal and `p->xy` have none.
    if whole.get_address_space():
        return bool(part.get_address_space())
    if raw.extent != child.extent:  # Within a macro they are always equal.
        return True
    if "OPERATOR" in child.kind.name or not _is_in_macro(raw):
        return False
    while child.kind.name in ("PAREN_EXPR", "UNEXPOSED_EXPR", "MEMBER_REF_EXPR"):
        child = next(child.get_children())
    root = child.type.get_canonical()
    return not (
        child.kind.name == "COMPOUND_LITERAL_EXPR" or root.kind.name == "POINTER" or root.get_address_space()
    )


def _is_in_macro(raw: Any) -> bool:
    at = raw.location
    return bool(at != cindex.SourceLocation.from_offset(raw.translation_unit, at.file, at.offset))
