"""The syntax tree of PTX functions and variables, and the parser that builds it."""

import functools
import io
import math
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import lark

from halfconv.devices import cache
from halfconv.devices.interface import DeviceError
from halfconv.files import cache_path

SPACES = frozenset({"reg", "param", "local", "shared", "const", "global"})
TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64, "pred": 1, "b128": 128},
    **{"f16x2": 32, "bf16x2": 32, "s16x2": 32, "u16x2": 32, "f32x2": 64},
}


class Name(NamedTuple):
    text: str
    offset: int = 0
    negated: bool = False


class FloatBits(NamedTuple):
    """A literal such as 0f3F800000."""

    value: int
    bits: int


class Brackets(NamedTuple):
    """A memory operand."""

    inside: "Operand"


class Group(NamedTuple):
    """A vector, a call's arguments, or the two results `d|p`."""

    items: "tuple[Operand, ...]"


Operand = Name | FloatBits | Brackets | Group | int | float


class Instruction(NamedTuple):
    guard: Name | None
    opcode: str
    operands: tuple[Operand, ...]


class Label(NamedTuple):
    name: str
    targets: tuple[str, ...] = ()  # Set if this names a jump table, not a place.


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # In bytes; zero for an array of unstated length.
    alignment: int
    copies: int | None  # `%r<5>` declares %r0 to %r4.
    initializer: tuple[Operand, ...]
    external: bool
    managed: bool = False


class Scope(NamedTuple):
    statements: "tuple[Instruction | Label | Variable | Scope, ...]"


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    tunings: dict[str, tuple[int, ...]]  # Such as "maxntid".
    body: Scope


def parse_function(text: str) -> Function:
    function: Function = _parse(text, "function")
    return function


def parse_variables(text: str) -> list[Variable]:
    variables: list[Variable] = _parse(text, "declaration")
    return variables


def _parse(text: str, start: str) -> Any:
    try:
        return parser().parse(text, start)
    except lark.UnexpectedInput as error:
        line = text.split("\n")[max(error.line, 0) - 1]
        raise DeviceError(f"cannot parse the PTX `{' '.join(line.split())[:200]}`") from None


def grammar() -> str:
    return resources.files("halfconv.grammars").joinpath("ptx.lark").read_text()


@functools.cache
def parser() -> lark.Lark:
    path = cache_path("grammars", grammar(), lark.__version__, Path(__file__).read_text())
    if stored := cache.read(path):
        return lark.Lark.load(io.BytesIO(stored))
    built = lark.Lark(grammar(), parser="lalr", start=["function", "declaration"], transformer=_Builder())
    saved = io.BytesIO()
    built.save(saved)
    cache.write(path, saved.getvalue())
    return built


def _number(text: str) -> int | float | FloatBits:
    digits = text.lstrip("-").rstrip("U").lower()
    sign = -1 if text.startswith("-") else 1
    if bits := {"0f": 32, "0d": 64}.get(digits[:2]):
        return FloatBits(int(digits[2:], 16) ^ ((sign < 0) << (bits - 1)), bits)
    if digits.startswith(("0x", "0b")):
        return sign * int(digits, 0)
    if digits.isdigit():
        return sign * int(digits, 8 if re.fullmatch("0[0-7]+", digits) else 10)
    return sign * float(digits)


def _integer(text: str | None) -> int:
    value = _number(text or "0")
    if not isinstance(value, int):
        raise DeviceError(f"the PTX has {text} where an integer belongs")
    return value


@functools.lru_cache(maxsize=1 << 14)
def _plain_operand(text: str) -> Operand:
    if text.startswith("["):
        name, _, offset = text[1:-1].partition("+")
        return Brackets(Name(name, _integer(offset)))
    return _number(text) if text[0] in "-0123456789" else Name(text)


def _flattened(initializer: Operand | None) -> tuple[Operand, ...]:
    if isinstance(initializer, Group):
        return tuple(leaf for item in initializer.items for leaf in _flattened(item))
    return () if initializer is None else (initializer,)


def _variable(qualifiers: list[str], declarator: list[Any]) -> Variable:
    name, copies, dimensions, initializer = declarator
    if "ptr" in qualifiers:  # What follows describes the memory pointed to.
        qualifiers = qualifiers[: qualifiers.index("ptr")]
    space = next((word for word in qualifiers if word in SPACES), None)
    element = next((word for word in qualifiers if word in TYPE_BITS), None)
    if space is None or element is None:
        raise DeviceError(f"the PTX declaration `.{' .'.join(qualifiers)} {name}` is not supported")
    lanes = next((int(word[1]) for word in qualifiers if word in ("v2", "v4")), 1)
    width = max(TYPE_BITS[element] // 8, 1)
    values = _flattened(initializer)
    return Variable(
        name=str(name),
        space=space,
        type=element,
        size=width * (lanes * math.prod(dimensions) or len(values)),
        alignment=int(qualifiers[qualifiers.index("align") + 1]) if "align" in qualifiers else width * lanes,
        copies=_integer(copies) if copies else None,
        initializer=values,
        external="extern" in qualifiers,
        managed=any("managed" in word for word in qualifiers),
    )


class _Builder(lark.Transformer[Any, Any]):
    """One method for each rule of the grammar, called while parsing."""

    def function(self, parts: list[Any]) -> Function:
        _, results, name, parameters, tunings, body = parts
        return Function(str(name), results or (), parameters or (), tunings, body)

    def parameters(self, parts: list[Any]) -> tuple[Variable, ...]:
        return tuple(parts)

    def parameter(self, parts: list[Any]) -> Variable:
        return _variable(*parts)

    def tunings(self, parts: list[Any]) -> dict[str, tuple[int, ...]]:
        return dict(parts)

    def tuning(self, parts: list[Any]) -> tuple[str, tuple[int, ...]]:
        return parts[0][1:], tuple(map(_integer, parts[1:]))

    def declaration(self, parts: list[Any]) -> list[Variable]:
        return [_variable(parts[0], declarator) for declarator in parts[1:]]

    def qualifiers(self, parts: list[Any]) -> list[str]:
        return [part.lstrip(".") for part in parts]

    def declarator(self, parts: list[Any]) -> list[Any]:
        return parts

    def dimensions(self, parts: list[Any]) -> list[int]:
        return [_integer(part) for part in parts]

    def scope(self, parts: list[Any]) -> Scope:
        statements = []
        for part in parts:
            if isinstance(part, list):
                statements.extend(part)
            elif not isinstance(part, lark.Token):  # The name of a call prototype.
                statements.append(part)
        return Scope(tuple(statements))

    def label(self, parts: list[Any]) -> Label:
        return Label(parts[0].value)

    def targets(self, parts: list[Any]) -> Label:
        return Label(parts[0].value, tuple(part.value for part in parts[1:]))

    def instruction(self, parts: list[Any]) -> Instruction:
        return Instruction(parts[0], parts[1].value, tuple(parts[2:]))

    def plain_instruction(self, parts: list[Any]) -> Instruction:
        opcode, operands = parts[1].value[:-1].split(maxsplit=1)
        return Instruction(parts[0], opcode, tuple(map(_plain_operand, operands.split(", "))))

    def name(self, parts: list[Any]) -> Name:
        return Name(parts[0].value)

    def negated(self, parts: list[Any]) -> Name:
        return Name(parts[0].value, negated=True)

    def displaced(self, parts: list[Any]) -> Name:
        return Name(parts[0].value, _integer(parts[1]))

    pointer = displaced

    def number(self, parts: list[Any]) -> int | float | FloatBits:
        return _number(parts[0].value)

    def address(self, parts: list[Any]) -> Brackets:
        return Brackets(parts[0] if len(parts) == 1 else Group(tuple(parts)))

    def group(self, parts: list[Any]) -> Group:
        return Group(tuple(parts))

    pair = group
