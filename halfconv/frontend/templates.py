"""A kernel template: its parameters, and the arguments that one converted text is right for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.lowering import Unit
from halfconv.frontend.text import identifiers
from halfconv.ir.types import BOOL, Scalar

Arguments = tuple[str, ...]  # One for each parameter that has a name, as code at namespace scope spells it.
Case = Mapping[str, str]  # Arguments by parameter. A parameter that it leaves out may have any value.

_KINDS = ("TEMPLATE_TYPE_PARAMETER", "TEMPLATE_NON_TYPE_PARAMETER", "TEMPLATE_TEMPLATE_PARAMETER")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["type", "number", "address"]
    declaration: str  # Such as `unsigned TILE`.
    default: str | None
    type: Scalar | None  # Of a number, unless that depends on another parameter.


@dataclass
class Template:
    """What a `Kernel` has if it stands for some instantiations of a template."""

    cursor: Cursor  # The primary template.
    parameters: tuple[Parameter, ...] = ()  # Those with no name come last, and have defaults.
    arguments: Arguments = ()  # Of the instantiation that is lowered and validated.
    instances: dict[Cursor, Arguments] = field(default_factory=dict)  # All that it stands for.
    cases: list[Case] = field(default_factory=list)  # The converted text is right for any of these,
    excluded: list[Case] = field(default_factory=list)  # except for these.
    assertions: tuple[str, ...] = ()  # The author's `static_assert`s on its parameters.
    meanings: frozenset[str] = frozenset()  # The names that literals have from its parameters.
    has_rivals: bool = False  # Other texts of the same name may serve other arguments.
    is_guessed: bool = False  # The file does not instantiate it so.

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.name]

    @property
    def varying(self) -> set[str]:
        """The parameters for which the text serves more than one argument."""
        return {
            name
            for name in self.names
            if len(values := {case.get(name) for case in self.cases}) > 1 or None in values
        }

    @property
    def constants(self) -> dict[str, int]:
        """The numbers among `arguments`."""
        pairs = zip(self.parameters, self.arguments, strict=False)
        values = {one.name: number_in(argument) for one, argument in pairs if one.kind == "number"}
        return {name: value for name, value in values.items() if value is not None}

    def covers(self, arguments: Arguments) -> bool:
        given = dict(zip(self.names, arguments, strict=False))
        is_excluded = any(overlap(case, given) for case in self.excluded)
        return bool(given) and not is_excluded and any(overlap(case, given) for case in self.cases)

    def includes(self, case: Case) -> bool:
        return _is_among(case, self.cases)

    def hand_over(self, others: Sequence["Template"]) -> bool:
        """Gives its instances to those `others` that serve them. Whether it has none left."""
        for instance, arguments in list(self.instances.items()):
            serving = (one for one in others if arguments in one.instances.values() or one.covers(arguments))
            if other := next(serving, None):
                del self.instances[instance]
                other.instances |= {} if self.is_guessed else {instance: arguments}
        return bool(others) and not self.instances

    def leave_to(self, others: Sequence["Template"]) -> None:
        """Excludes what the texts for `others` are right for."""
        for other in others:
            contested = [own for own in self.cases if not _is_among(own, other.excluded)]
            for case in other.cases:
                if case not in self.excluded and any(overlap(own, case) for own in contested):
                    self.excluded.append(case)


def _is_among(case: Case, wider: Iterable[Case]) -> bool:
    return any(one.items() <= case.items() for one in wider)


def overlap(first: Case, second: Case) -> bool:
    return all(second.get(name, argument) == argument for name, argument in first.items())


def bracketed(arguments: Iterable[str]) -> str:
    return f"<{', '.join(arguments)}>"


def number_in(argument: str) -> int | None:
    digits = re.fullmatch(r"(?:\([\w:]+\))?(-?\d+)u?", argument)
    return int(digits[1]) if digits else {"false": 0, "true": 1}.get(argument)


def parameter_cursors(template: Cursor) -> list[Cursor]:
    return [child for child in template.children if child.kind in _KINDS]


def parameters_of(unit: Unit, template: Cursor, others: Sequence[Cursor] = ()) -> tuple[Parameter, ...]:
    """`others` are its other declarations, any of which may give a default."""

    def refusal(what: str) -> Unsupported:
        return Unsupported(f"it is a template {what}, which halfconv does not convert", template.span)

    parameters = []
    for position, cursor in enumerate(parameter_cursors(template)):
        if unit.macros.invocation_of(template):
            raise refusal("that a macro defines")
        alike = [cursor, *(parameter_cursors(other)[position] for other in others)]
        texts = [_split(unit, one) for one in alike]
        declaration, default = texts[0][0], next((default for _, default in texts if default), None)
        if "..." in declaration or cursor.kind == "TEMPLATE_TEMPLATE_PARAMETER":
            raise refusal("on a pack or on another template")
        is_type, type_ = cursor.kind == "TEMPLATE_TYPE_PARAMETER", cursor.type
        kind: Literal["type", "number", "address"] = "number"
        if is_type or cursor.layers.around:
            kind = "type" if is_type else "address"
        scalar = type_ if isinstance(type_, Scalar) else None
        parameters.append(Parameter(cursor.name, kind, declaration, default, scalar))
    named = sum(bool(parameter.name) for parameter in parameters)
    if any(parameter.name or not parameter.default for parameter in parameters[named:]):
        raise refusal("with a parameter that has no name")
    return tuple(parameters)


def _split(unit: Unit, parameter: Cursor) -> tuple[str, str | None]:
    at = parameter.place
    text = unit.text_of(at.file).snippet(at.start, at.end)
    bare = re.sub(r"\([^()]*\)|[<>]=", "", text)
    # Clang's extent is not exact where `>>` closes both a default and the list.
    surplus = bare.count(">") - bare.count("<")
    if text.endswith(">") and surplus > 0:
        text = text[:-1]
    elif surplus < 0 and parameter.kind == "TEMPLATE_TYPE_PARAMETER":
        text += ">"
    declaration, *default = re.split(r"(?<![=!<>])=(?!=)", text, maxsplit=1)
    return declaration.strip(), default[0].strip() if default else None


def arguments_of(unit: Unit, instance: Cursor, parameters: Sequence[Parameter]) -> Arguments:
    """Raises Unsupported if one cannot be written out."""
    arguments = []
    for parameter, value in zip(parameters, instance.template_values, strict=False):
        if not parameter.name:
            break
        if parameter.kind == "address":
            value = _address_in(unit, instance, parameter.name)
        if value is None or re.search(r"\((lambda|unnamed|anonymous)", str(value)):
            reason = f"its template argument for {parameter.name} has no name that generated code could use"
            raise Unsupported(reason, instance.span)
        arguments.append(value if isinstance(value, str) else number_argument(value, parameter.type))
    return tuple(arguments)


def number_argument(value: int, type_: Scalar | None) -> str:
    if type_ == BOOL:
        return "true" if value else "false"
    if type_ and type_.kind == "unsigned":
        value %= 1 << type_.bits
    is_enumeration = type_ and not re.fullmatch(r"((un)?signed|char|short|int|long| )+", type_.name)
    return f"({type_.name}){value}" if type_ and is_enumeration else str(value) + "u" * (value >= 1 << 63)


def _address_in(unit: Unit, instance: Cursor, name: str) -> str | None:
    """libclang does not give such an argument, but shows it wherever it is used."""
    for use in instance.walk():
        if substituted_name(unit, use) == name:
            target = next((inner.referenced for inner in use.walk() if inner.referenced), None)
            if target and target.kind == "FUNCTION_DECL" and not target.is_instantiation:
                return target.qualified_name
    return None


def substituted_name(unit: Unit, cursor: Cursor) -> str | None:
    """The template parameter that `cursor` was before it was instantiated."""
    if cursor.kind != "DECL_REF_EXPR" or cursor.name or not cursor.children:
        return None
    at = cursor.spelled_at
    words = identifiers(unit.text_of(at.file).snippet(at.start, at.start + 200)) if cursor.is_users else []
    return words[0] if words else None
