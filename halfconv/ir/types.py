"""The types of values."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Scalar:
    name: str  # As C spells it.
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1


@dataclass(frozen=True)
class Pointer:
    element: "Type"
    const: bool = False
    volatile: bool = False
    # OpenCL's address space, where the source says it: "global", "local", "constant" or "private".
    space: str = field(default="", compare=False)


@dataclass(frozen=True)
class Vector:
    """A struct whose members all have one type, with no padding, such as `float4`."""

    name: str  # As code at namespace scope spells it.
    members: tuple[str, ...]  # The path of each element: "x", "position.y" or "payload[2]".
    alignment: int  # In elements.


@dataclass(frozen=True)
class Array:
    element: "Type"
    length: int  # Negative for dynamic shared memory, which the launch sizes.
    vector: Vector | None = None  # The struct that it stands for.
    is_bare: bool = False  # One variable that lives in memory, and is written with no subscript.


@dataclass(frozen=True)
class Pack:
    """One value for each of the threads that share a packed thread."""

    element: "Type"
    width: int
    in_words: bool = field(default=False, compare=False)  # It lives across branches, two lanes a register.


@dataclass(frozen=True)
class Opaque:
    """A type that is carried along and never looked into."""

    name: str
    size: int = field(default=0, compare=False)  # In bytes, where that is known.


Type = Scalar | Pointer | Array | Pack | Opaque

VOID = Opaque("void")
BOOL = Scalar("bool", "bool", 8)
INT = Scalar("int", "signed", 32)
UNSIGNED = Scalar("unsigned", "unsigned", 32)
LONG = Scalar("long", "signed", 64)
HALF = Scalar("half", "float", 16)
BFLOAT16 = Scalar("bfloat16", "float", 16)
FLOAT = Scalar("float", "float", 32)
DOUBLE = Scalar("double", "float", 64)

FORMATS = {"half": HALF, "bfloat16": BFLOAT16, "float": FLOAT}


def is_floating(type_: Type) -> bool:
    return isinstance(type_, Scalar) and type_.kind == "float"


def is_integer(type_: Type) -> bool:
    return isinstance(type_, Scalar) and type_.kind in ("signed", "unsigned")


def is_enumeration(type_: Type) -> bool:
    """One that is scoped takes part in no arithmetic until it is cast."""
    words = {"signed", "unsigned", "char", "short", "int", "long"}
    return isinstance(type_, Scalar) and is_integer(type_) and not words.issuperset(type_.name.split())


def is_index(type_: Type) -> bool:
    """Whether a value of it can say where an access goes."""
    return is_integer(type_) or isinstance(type_, Pointer)


def is_narrow(type_: Type) -> bool:
    return lane_type(type_) in (HALF, BFLOAT16)


def lane_type(type_: Type) -> Type:
    return type_.element if isinstance(type_, Pack) else type_


def element_of(type_: Type) -> Type:
    assert isinstance(type_, Pointer | Array | Pack), type_
    return type_.element


def vector_of(address: Type) -> Vector | None:
    """The struct that a pointer points to, or that an array holds, if it is a vector."""
    element = address.element if isinstance(address, Pointer | Array) else None
    return element.vector if isinstance(element, Array) else None


def innermost(type_: Type) -> Type:
    """What a pointer or an array of any rank holds in the end."""
    return innermost(type_.element) if isinstance(type_, Pointer | Array) else type_


def count_of(type_: Type) -> int:
    """How many scalars make up a value."""
    return max(type_.length, 0) * count_of(type_.element) if isinstance(type_, Array) else 1


def bits_of(type_: Type) -> int:
    return type_.bits if isinstance(type_, Scalar) else 64


def common_type(left: Scalar, right: Scalar) -> Scalar:
    """C's usual arithmetic conversions."""
    promoted = [INT if side.kind != "float" and side.bits < 32 else side for side in (left, right)]
    return max(promoted, key=lambda side: (side.kind == "float", side.bits, side.kind == "unsigned"))
