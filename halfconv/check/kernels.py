"""What a kernel's parameters are: from its symbol, which serves for templates, and from its source."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from halfconv.attempt import Attempt
from halfconv.check.frames import base_name
from halfconv.frontend.clang import Cursor
from halfconv.ir.types import Pointer, Scalar, innermost

_ELEMENTS = {
    "float": "f4",
    "double": "f8",
    "__half": "f2",
    "bool": "u1",
    "char": "i1",
    "signed char": "i1",
    "short": "i2",
    "int": "i4",
    "long": "i8",
    "long long": "i8",
    "longlong": "i8",
}
_KINDS = {"float": "f", "signed": "i", "unsigned": "u", "bool": "u"}


@dataclass(frozen=True)
class Parameter:
    name: str = ""
    is_number: bool = False
    is_pointer: bool = False
    is_const: bool = False  # Of what it points to.
    element: np.dtype | None = None


@dataclass(frozen=True)
class Signature:
    entry: str
    kernel: str  # The original that the entry stands for.
    parameters: tuple[Parameter, ...]

    def parameter(self, index: int) -> Parameter:
        return self.parameters[index] if index < len(self.parameters) else Parameter()


class Kernels:
    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self._attempts: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            self._attempts.setdefault(base_name(attempt.kernel.scope + attempt.kernel.name), []).append(
                attempt
            )
        self._signatures: dict[str, Signature] = {}

    def attempts(self, kernel: str) -> list[Attempt]:
        return self._attempts.get(kernel, [])

    def attempt(self, kernel: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts(kernel) if attempt.emitted), None)

    @cached_property
    def variables(self) -> dict[str, np.dtype | None]:
        """The elements of the variables at namespace scope that kernels use."""
        pending = [attempt.kernel.cursor for alike in self._attempts.values() for attempt in alike]
        seen, found = set(pending), {}
        while pending:
            for cursor in pending.pop().walk():
                target = cursor.referenced if cursor.kind in ("DECL_REF_EXPR", "CALL_EXPR") else None
                if target is None or target in seen or not target.is_users:
                    continue
                seen.add(target)
                if target.kind != "VAR_DECL":
                    pending.append(target)
                elif all(scope.kind == "NAMESPACE" for scope in target.scopes):
                    found[target.name] = None if isinstance(target.type, Pointer) else _element(target)
        return found

    def signature(self, symbol: str) -> Signature:
        if symbol not in self._signatures:
            self._signatures[symbol] = self._read(symbol)
        return self._signatures[symbol]

    def _read(self, symbol: str) -> Signature:
        kernel = entry = base_name(symbol) or "an unregistered kernel"
        if entry not in self._attempts:
            kernel = max((k for k in self._attempts if entry.startswith(k + "_half")), key=len, default=entry)
        spelled = [_spelled(text) for text in _parameter_types(symbol)]
        overloads = [_declared(attempt.kernel.cursor) for attempt in self._attempts.get(kernel, ())]
        declared = next(
            (one for one in overloads if len(one) == len(spelled)), overloads[0] if overloads else []
        )
        if not spelled:  # extern "C".
            return Signature(entry, kernel, tuple(declared))
        for index, (symbols, sources) in enumerate(zip(spelled, declared, strict=False)):
            element = sources.element if symbols.element is None else symbols.element
            spelled[index] = Parameter(
                sources.name, symbols.is_number, symbols.is_pointer, symbols.is_const, element
            )
        return Signature(entry, kernel, tuple(spelled))


def _parameter_types(symbol: str) -> list[str]:
    text = symbol.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>", "", text)) != text:
        text = shorter
    inside = text.partition("(")[2].removesuffix(")").replace("(*)", "*")
    return [part.strip() for part in re.sub(r"\([^()]*\)", "", inside).split(",") if part.strip()]


def _spelled(text: str) -> Parameter:
    """Such as `float const*`, `unsigned int` or `uchar4 * [16]`."""
    pointee, star, rest = text.partition("*")
    name = " ".join(word for word in pointee.split() if word not in ("const", "volatile"))
    scalar = re.sub(r"[1-4](_\d+a)?$", "", name)
    signed = re.sub(r"^(unsigned |u(?=char|short|int|long))", "", scalar)
    code = _ELEMENTS.get(signed)
    if not star:
        return Parameter(is_number=code is not None)
    element = np.dtype(code if signed == scalar else "u" + code[1]) if code and "*" not in rest else None
    return Parameter(is_pointer=True, is_const="const" in pointee.split(), element=element)


def _declared(kernel: Cursor) -> list[Parameter]:
    parameters = []
    for cursor in (child for child in kernel.children if child.kind == "PARM_DECL"):
        type_ = cursor.type
        if isinstance(type_, Pointer) and not isinstance(type_.element, Pointer):
            parameters.append(Parameter(cursor.name, False, True, type_.const, _element(cursor)))
        else:
            parameters.append(Parameter(cursor.name, isinstance(type_, Scalar)))
    return parameters


def _element(declaration: Cursor) -> np.dtype | None:
    scalars = _scalars(declaration, set())
    return np.dtype(scalars.pop()) if len(scalars) == 1 and "" not in scalars else None


def _scalars(cursor: Cursor, seen: set[Cursor]) -> set[str]:
    """NumPy's codes for all that a declaration's type is made of, with "" for a pointer inside it."""
    if cursor in seen:
        return set()
    seen.add(cursor)
    if cursor.kind == "FIELD_DECL" and isinstance(cursor.type, Pointer):
        return {""}
    if isinstance(scalar := innermost(cursor.type), Scalar):
        return {f"{_KINDS[scalar.kind]}{scalar.bits // 8}"}
    parts = [c.referenced if c.kind == "TYPE_REF" else c for c in cursor.children]
    kinds = ("FIELD_DECL", "STRUCT_DECL", "CLASS_DECL", "TYPEDEF_DECL", "TYPE_ALIAS_DECL")
    inside = [part for part in parts if part and part.kind in kinds]
    return set[str]().union(*(_scalars(part, seen) for part in inside)) if inside else {""}
