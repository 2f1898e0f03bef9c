"""The macros for code that a build's options choose."""

import re
from collections.abc import Iterable
from dataclasses import astuple

from halfconv.frontend.clang import Cursor
from halfconv.frontend.conditionals import Conditional, evaluated_tests
from halfconv.frontend.constants import Source
from halfconv.frontend.parsing import DEFINITIONS
from halfconv.frontend.text import Text

NUMBERS = re.compile(r"((?P<real>float|double)|(unsigned |u)?(char|short|int|long))(?P<length>\d*)")
_QUALIFIERS = re.compile(
    r"(\s*(__)?(const|restrict|inline|static|kernel|global|constant|attribute__.*)(__)?)*"
)


def code_relied_on(source: Source, used: Iterable[Cursor]) -> dict[str, str]:
    """The operators, functions and expressions that `-D` chooses: each macro's head, and its body."""
    macros, found = source.macros, dict[str, str]()
    places = sorted((one.place for one in used), key=astuple)
    for one in macros.used_by(" ".join(source.text_of(at.file).snippet(at.start, at.end) for at in places)):
        is_number = all(macros.is_constant(inner.name) for inner in macros.used_by(one.name))
        if is_number or NUMBERS.fullmatch(one.body) or _QUALIFIERS.fullmatch(one.body):
            continue
        text = source.text_of(one.place.file)
        is_default = any(
            one.place in test.governs and test.names == [one.name] for test in tests_in(source, text)
        )
        is_quotable = "#" not in one.body and one.body.count("(") == one.body.count(")")
        if (one.place.file == DEFINITIONS or is_default) and is_quotable and macros.is_stable(one.name):
            head = text.snippet(one.place.start, one.place.end).partition(")")[0] + ")"
            found[head if one.takes_arguments else one.name] = one.body
    return found


def tests_in(source: Source, text: Text) -> list[Conditional]:
    return evaluated_tests(text, source.unit.inactive(text.name))
