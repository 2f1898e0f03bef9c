"""What an expression can stand for while it is lowered, beyond the IR's own nodes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from halfconv.frontend.clang import Cursor
from halfconv.frontend.shapes import Shape
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.types import BOOL, Array, Pointer, Type, element_of, is_integer

Hold = Callable[[Expr, str], Expr]  # Gives a value as it is now, under a name.


@dataclass(frozen=True)
class Parts(Expr):
    """A struct, as one expression for each field. That of an array points to its elements."""

    shape: Shape
    members: tuple[Expr, ...]
    origin: Cursor | None = None  # What declares its variables, if it has any.
    is_temporary: bool = False  # Nothing else names those variables.


@dataclass(frozen=True)
class Stored(Expr):
    """A struct in memory."""

    shape: Shape
    base: Expr
    index: Expr
    offset: int = 0  # In bytes, for a struct within a vector.


@dataclass(frozen=True)
class Pointing(Expr):
    """A pointer to a struct that was taken apart. Inlining removes it, or else the struct goes to memory."""

    struct: Parts


@dataclass(frozen=True)
class Closure(Expr):
    """A lambda, and what each name from outside stands for. `None` names `*this`."""

    names: list[Cursor | None]
    values: tuple[Expr, ...]
    changing: frozenset[int]  # The positions of the copies that a call may change.
    text: str | None  # If it can be written out again.


@dataclass(frozen=True)
class Projection(ir.Foreign):
    """A member of an `Opaque` value."""


@dataclass
class Context:
    """What a function shares with all that are inlined into it."""

    in_memory: set[Cursor] = field(default_factory=set)  # Learnt from earlier tries.
    origins: dict[Symbol | str, Cursor] = field(default_factory=dict)  # Or by a parameter's name.
    generated: set[Symbol] = field(default_factory=set)  # These may be merged or dropped.
    stand_ins: set[Symbol] = field(default_factory=set)  # Copies, where C++ has a reference.
    functions: dict[str, Cursor] = field(default_factory=dict)  # By the text of a pointer to them.
    active: list[Cursor] = field(default_factory=list)
    assumed: dict[str, None] = field(default_factory=dict)  # Of macros, in order.
    expansions: int = 0


class NeedsMemory(Exception):
    """These variables must have an address, so the function is lowered again."""

    def __init__(self, *origins: Cursor | None) -> None:
        self.origins = set(origins)


def decayed(value: Expr) -> Type:
    """Its type; for an array, that of a pointer to the first element."""
    if not isinstance(value.type, Array):
        return value.type
    if isinstance(value, ir.Read):
        return Pointer(value.type.element, value.symbol.const, value.symbol.volatile)
    return Pointer(value.type.element)


def truth(value: Expr) -> Expr:
    """`value` as a condition. C++ has converted it already, and C has not."""
    if isinstance(value, Pointing):
        return ir.TRUE
    if isinstance(value, ir.Convert) and value.operand.type == BOOL and value.cast is None:
        inner = value.operand
        return replace(inner, macro=value.macro or inner.macro, parenthesised=value.parenthesised)
    return ir.converted(value, BOOL)


def pointer_like(base: Expr, element: Type) -> Pointer:
    """A pointer to `element`, qualified as the elements of `base` are."""
    type_ = decayed(base)
    assert isinstance(type_, Pointer), base
    return replace(type_, element=element)


def pointer_to(base: Expr, index: Expr) -> Expr:
    return base if index == ir.number(0) else ir.Binary("+", base, index, type=decayed(base), span=base.span)


def element_at(base: Expr, index: Expr, cursor: Cursor) -> Expr:
    if isinstance(base, ir.AddressOf | Pointing) and index == ir.number(0):
        return ir.read(base.symbol) if isinstance(base, ir.AddressOf) else base.struct
    if isinstance(row := element_of(base.type), Array):
        is_first = index == ir.number(0) and not row.vector
        array = base.operand if isinstance(base, ir.Convert) and base.cast is None and is_first else None
        if array and element_of(array.type) == row.element:  # It is `*&array`.
            return array
        return ir.Row(base, index, type=pointer_like(base, row.element), span=cursor.span)
    return ir.load(base, index, cursor.span)


def pinned(value: Expr, hold: Hold, name: str) -> Expr:
    """An address or an index that later statements cannot change, in the shape that analyses know."""
    match value:
        case ir.Literal() | ir.Coordinate() | ir.AddressOf() | Pointing():
            return value
        case ir.Read(symbol) if isinstance(symbol.type, Array) or symbol.const:
            return value
        case ir.Row() | ir.Member() | Stored():
            base, index = pinned(value.base, hold, name), pinned(value.index, hold, name)
            return replace(value, base=base, index=index, macro=None)
        case ir.Convert(operand) if isinstance(value.type, Pointer):
            return replace(value, operand=pinned(operand, hold, name), macro=None)
        case ir.Binary("+", left, right) if isinstance(value.type, Pointer):
            return replace(value, left=pinned(left, hold, name), right=pinned(right, hold, name), macro=None)
    return hold(value, f"{name}_index" if is_integer(value.type) else f"{name}_base")


def stripped(cursor: Cursor) -> Cursor:
    """Under any brackets and implicit conversions."""
    while cursor.kind in ("PAREN_EXPR", "UNEXPOSED_EXPR") and len(cursor.children) == 1:
        if not cursor.children[0].is_expression:
            break
        cursor = cursor.children[0]
    return cursor


def is_place(cursor: Cursor) -> bool:
    """Whether a reference to it names something that exists already, and not a temporary."""
    inner = stripped(cursor)
    kind, parts = inner.kind, inner.expressions
    if inner.type != cursor.type and not (inner.layers.record and cursor.layers.record):
        return False
    if kind == "MEMBER_REF_EXPR":
        return not parts or isinstance(parts[0].type, Pointer | Array) or is_place(parts[0])
    if kind == "CALL_EXPR":
        return bool(inner.referenced and inner.referenced.returns_reference)
    if kind == "UNARY_OPERATOR":
        return inner.unary_operator in ("*", "++x", "--x")
    if kind == "BINARY_OPERATOR":
        return inner.name == "=" or (inner.name == "," and is_place(parts[1]))
    if kind == "CONDITIONAL_OPERATOR":
        return all(_is_unread(side) for side in parts[1:])
    if "CAST" in kind:
        return casts_reference(inner)
    if kind == "DECL_REF_EXPR":
        return bool(inner.referenced and inner.referenced.kind in ("VAR_DECL", "PARM_DECL", "UNEXPOSED_DECL"))
    return kind in ("ARRAY_SUBSCRIPT_EXPR", "COMPOUND_ASSIGNMENT_OPERATOR")


def casts_reference(cast: Cursor) -> bool:
    """Libclang drops the `&` from the type. But the operand of any other cast is read, or copied."""
    if cast.kind == "CXX_FUNCTIONAL_CAST_EXPR" or not cast.expressions:
        return False
    operand = cast.expressions[-1]
    is_struct = cast.layers.record is not None and not cast.layers.around
    return is_place(operand) if is_struct and operand.type == cast.type else _is_unread(operand)


def _is_unread(cursor: Cursor) -> bool:
    is_read = cursor.kind == "UNEXPOSED_EXPR" and not cursor.holds_const
    is_struct = cursor.layers.record is not None and not cursor.layers.around
    return (is_struct or not is_read) and is_place(cursor)
