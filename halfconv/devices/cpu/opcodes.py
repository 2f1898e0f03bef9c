"""Opcodes taken apart, and the table of rules for those that only compute.

A rule maps the bits of its sources to the bits of its result. Each distinct opcode in a kernel becomes
one small LLVM function, so a long kernel is mostly calls: quick to compile, and inlined if it runs long.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from halfconv.devices.cpu.builder import Value
from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_syntax import TYPE_BITS


@dataclass(frozen=True)
class Opcode:
    text: str
    base: str
    modifiers: frozenset[str]
    types: tuple[str, ...]

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    @property
    def type(self) -> str:
        """That of the sources."""
        return self.types[-1]

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.type]

    @property
    def signed(self) -> bool:
        return self.type.startswith("s")

    @property
    def lanes(self) -> int:
        return 2 if self.type.endswith("x2") else 1

    def choice(self, *options: str) -> str | None:
        return next((option for option in options if option in self.modifiers), None)

    def required(self, *options: str) -> str:
        if chosen := self.choice(*options):
            return chosen
        raise self.unsupported()

    def allow(self, modifiers: frozenset[str]) -> None:
        """Ignoring a modifier that we do not know could give a wrong result without a word."""
        if not self.modifiers <= modifiers:
            raise self.unsupported()

    def unsupported(self) -> DeviceError:
        return DeviceError(f"the CPU device does not support the PTX instruction {self.text}")


@functools.cache
def decode(text: str) -> Opcode:
    base, *words = text.split(".")
    modifiers = frozenset(word.partition("::")[0] if word.endswith(_OWN) else word for word in words)
    return Opcode(
        text, base, modifiers.difference(TYPE_BITS), tuple(word for word in words if word in TYPE_BITS)
    )


_OWN = ("::cta", "::entry", "::func")  # These spell out what the bare state space means.


def is_float(type: str) -> bool:
    return "f" in type


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


Compute = Callable[..., Value | tuple[Value, ...]]
_Compute = TypeVar("_Compute", bound=Compute)


@dataclass(frozen=True)
class Rule:
    compute: Compute
    modifiers: frozenset[str]
    sources: tuple[str, ...]  # Their types, where they are not all the opcode's own; "_" stands for that.

    def source_type(self, opcode: Opcode, index: int) -> str:
        type = self.sources[index] if index < len(self.sources) else "_"
        if type == "result":
            return f"b{2 * opcode.bits}" if "wide" in opcode else opcode.types[0]
        return opcode.type if type == "_" else type


_RULES: dict[tuple[str, bool], Rule] = {}


def rule(bases: str, kinds: str, modifiers: str = "", sources: str = "") -> Callable[[_Compute], _Compute]:
    """Enters a function in the table. `kinds` holds "integer", "float" or both, going by the sources."""

    def register(compute: _Compute) -> _Compute:
        for base in bases.split():
            for kind in kinds.split():
                _RULES[base, kind == "float"] = Rule(compute, words(modifiers), tuple(sources.split()))
        return compute

    return register


def rule_for(opcode: Opcode) -> Rule:
    found = _RULES.get((opcode.base, is_float(opcode.type))) if opcode.types else None
    if found is None:
        raise opcode.unsupported()
    opcode.allow(found.modifiers)
    return found


def compute(opcode: Opcode, sources: list[Value], result: int = 0) -> Value:
    """One of the instruction's results. A second is the `q` of `p|q`, or the carry."""

    def body(*parameters: Value) -> Value:
        results = rule_for(opcode).compute(opcode, *parameters)
        return (results if isinstance(results, tuple) else (results,))[result]

    return sources[0].code.helper(f"{opcode.text}/{len(sources)}/{result}", body, *sources)
