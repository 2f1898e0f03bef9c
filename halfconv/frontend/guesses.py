"""Instantiates with float the kernel templates that a file does not, as a header library does not."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.lowering import Unit
from halfconv.frontend.templates import Parameter, arguments_of, bracketed, number_argument, parameters_of
from halfconv.frontend.text import encode, identifiers
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.ir.types import BOOL

_SIZES = (32, 128, 4, 1)  # A template may assert that a constant is large or small.
_SQUARE_SIZE = 16  # For a kernel whose blocks have two dimensions.


def guesses_for(unit: Unit, template: Cursor, instances: Sequence[Cursor]) -> list[str]:
    """Template-ids to try in turn. None if the file has its own, or float would change nothing."""
    try:
        parameters = [one for one in parameters_of(unit, template) if one.name]
        seen = [arguments_of(unit, instance, parameters) for instance in instances]
    except Unsupported:
        return []
    elements = _element_types(unit, template, parameters)
    positions = [position for position, one in enumerate(parameters) if one.name in elements]
    if seen and (not elements or any(arguments[at] == "float" for arguments in seen for at in positions)):
        return []
    if seen:
        lists = [["float" if at in positions else one for at, one in enumerate(seen[0])]]
    else:
        code = unit.text_of(template.place.file).snippet(template.place.start, template.place.end)
        first = _SQUARE_SIZE if re.search(r"threadIdx\s*\.\s*y", code) else _SIZES[0]
        choices = [("float", first), ("int", first), *(("float", size) for size in _SIZES[1:])]
        lists = [list(_invented(parameters, elements, *choice)) for choice in choices]
    return list(dict.fromkeys(template.qualified_name + bracketed(arguments) for arguments in lists))


def _element_types(unit: Unit, template: Cursor, parameters: Sequence[Parameter]) -> set[str]:
    """The type parameters that the kernel's buffers are made of."""
    types = {one.name for one in parameters if one.kind == "type"}
    declared = (child.place for child in template.children if child.kind == "PARM_DECL")
    texts = (unit.text_of(at.file).snippet(at.start, at.end) for at in declared)
    return types & {word for text in texts if re.search(r"[*\[<]", text) for word in identifiers(text)}


def _invented(parameters: Sequence[Parameter], elements: set[str], type_: str, size: int) -> Iterator[str]:
    needed = [at for at, one in enumerate(parameters) if not one.default or one.name in elements]
    for parameter in parameters[: max(needed, default=-1) + 1]:
        if parameter.kind == "type":
            yield "float" if parameter.name in elements else parameter.default or type_
        else:
            is_size = parameter.type != BOOL and "(" not in number_argument(size, parameter.type)
            yield parameter.default or number_argument(size * is_size, parameter.type)


def with_guesses(
    plain: TranslationUnit,
    guesses: Mapping[Cursor, Sequence[str]],
    needs: Callable[[Cursor], set[Cursor]],
    parse: Callable[[bytes], TranslationUnit],
) -> TranslationUnit:
    """Parses again, with the first guess for each template that compiles. `parse` appends its argument."""
    pending = {template: list(names) for template, names in guesses.items() if names}
    known = {(problem.place, problem.message) for problem in plain.problems}
    while pending:
        lines = [
            encode(f"\nauto *const halfconv_guess_{number} = &{names[0]};")
            for number, names in enumerate(pending.values())
        ]
        unit = parse(b"\n" + b"".join(lines))
        problems = [one for one in unit.problems if (one.place, one.message) not in known]
        if not problems:
            return unit
        blamed, start = [], unit.end.start + 1
        for template, line in zip(pending, lines, strict=True):
            places = [Place(unit.end.file, start, start + len(line)), *(one.place for one in needs(template))]
            at_fault = (at for one in problems for at in (one.place, *one.requested_at))
            blamed += [template] * any(at in place for at in at_fault for place in places)
            start += len(line)
        for template in blamed or list(pending):
            pending[template].pop(0)
        pending = {template: names for template, names in pending.items() if names}
    return plain
