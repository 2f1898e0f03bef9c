"""Finds the kernel that a name such as `matmul`, `ns::matmul<16>` or `scale(float *, int)` means."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfconv.attempt import Attempt
from halfconv.diagnostics import Error, listed
from halfconv.frontend.program import Program
from halfconv.frontend.templates import Arguments, Parameter, Template, bracketed, number_argument, number_in
from halfconv.frontend.text import identifiers

_NAME = re.compile(r"\s*(?:::)?([\w:]+)\s*(?:<(.*)>)?\s*(?:\((.*)\))?\s*", re.DOTALL)
_MOST_LISTED = 12


def find_kernel(attempts: Sequence[Attempt], name: str) -> Attempt:
    """For a template, the result's kernel has the template arguments that were asked for."""
    found = list(_matches(attempts, name))
    own = [one for one in found if not (one[0].kernel.template and one[0].kernel.template.is_guessed)]
    found = own or found
    if len(found) != 1:
        alike = [one for one in attempts if one.kernel.name in identifiers(name)[:1] + name.split("::")[-1:]]
        names = list(dict.fromkeys(name for attempt in alike or attempts for name in _names_of(attempt)))
        known = listed(names[:_MOST_LISTED] + ["others"] * (len(names) > _MOST_LISTED)) or "none"
        raise Error("unknown-kernel", None, f"{name} does not name one kernel; the source has {known}")
    return _instantiated(*found[0])


def _names_of(attempt: Attempt) -> Iterator[str]:
    kernel = attempt.kernel
    signature = f"({', '.join(kernel.types)})" * kernel.has_namesakes
    instances = kernel.template.instances.values() if kernel.template else [()]
    for arguments in instances:
        yield kernel.scope + kernel.name + bracketed(arguments) * bool(arguments) + signature


def _matches(attempts: Sequence[Attempt], name: str) -> Iterator[tuple[Attempt, Arguments]]:
    parts = _NAME.fullmatch(name)
    if parts is None:
        return
    plain, given, signature = parts.groups()
    named = [one for one in attempts if plain == one.kernel.scope + one.kernel.name]
    for attempt in named or [one for one in attempts if plain == one.kernel.name]:
        kernel, template = attempt.kernel, attempt.kernel.template
        if signature is not None and _bare(signature) != _bare(",".join(kernel.types)):
            continue
        if template is None:
            yield from [(attempt, ())] * (given is None)
        elif given is None and not template.is_guessed:
            yield from ((attempt, arguments) for arguments in dict.fromkeys(template.instances.values()))
        else:
            arguments = _completed(attempt.program, template, _split(given or ""))
            if arguments and (arguments in template.instances.values() or template.covers(arguments)):
                yield attempt, arguments


def _bare(text: str) -> str:
    return re.sub(r"\s", "", text)


def _split(text: str) -> list[str]:
    pieces, depth = [""], 0
    for character in text:
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece.strip() for piece in pieces] if text.strip() else []


def _completed(program: Program, template: Template, given: Sequence[str]) -> Arguments | None:
    """A type that is left out is the one converted. A constant that is left out needs a default."""
    arguments = []
    for position, (parameter, own) in enumerate(zip(template.parameters, template.arguments, strict=False)):
        text = given[position] if position < len(given) else None
        if parameter.kind != "number":
            arguments.append(own if text is None or _bare(text) == _bare(own) else text)
        elif (value := _value(program, parameter, text or parameter.default or "")) is not None:
            arguments.append(value)
        elif text is None and parameter.default and list(arguments) == list(template.arguments[:position]):
            arguments += [own] * template.is_guessed
    return tuple(arguments) if len(given) <= len(arguments) == len(template.names) else None


def _value(program: Program, parameter: Parameter, text: str) -> str | None:
    value = number_in(re.sub(r"(?<=\d)[uUlL]+$", "", _bare(text)))
    if value is None:
        enumerations = (one for one in program.declarations if one.kind == "ENUM_DECL")
        members = (
            member for one in enumerations for member in one.children if member.kind.startswith("ENUM")
        )
        values = {one.constant for one in members if f"::{one.qualified_name}".endswith(f"::{text}")}
        value = int(values.pop() or 0) if len(values) == 1 else None
    return None if value is None else number_argument(value, parameter.type)


def _instantiated(attempt: Attempt, arguments: Arguments) -> Attempt:
    template, emitted = attempt.kernel.template, attempt.emitted
    if template is None or arguments == template.arguments:
        return attempt
    kernel = copy.copy(attempt.kernel)
    kernel.template = replace(template, arguments=arguments)
    constants = kernel.template.constants
    for choice in emitted.choices if emitted else ():
        # The generated launcher tests these in C++. Only a parameter's own value is known here.
        for name in (literal.name or "" for literal in choice.launcher.multiples):
            code = " ".join([name, *(macro.body for macro in attempt.program.macros.used_by(name))])
            if (
                emitted
                and constants.keys() & identifiers(code)
                and constants.get(name, 1) % choice.launcher.width
            ):
                is_first = choice.name == emitted.packed_name
                emitted = replace(emitted, launcher=None) if is_first else replace(emitted, fallback=None)
    return replace(attempt, kernel=kernel, emitted=emitted)
