"""The macros that an OpenCL host supplies when it builds a program, and which of them are missing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import groupby

from halfconv.diagnostics import Diagnostic, listed
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.conditionals import Conditional
from halfconv.frontend.constants import Source
from halfconv.frontend.options import NUMBERS, tests_in
from halfconv.frontend.parsing import DEFINITIONS
from halfconv.frontend.text import Text, encode
from halfconv.frontend.translation_unit import Problem

_UNKNOWN = re.compile(r"(undeclared identifier|unknown type name|undeclared function) '(\w+)'")
_OF_COMPILER = re.compile(r"_[_A-Z]\w*|(cl|CL|CLK|FP|FLT|DBL|HALF|M|INT|UINT|CHAR|LONG)_\w+|true|false")
_OF_LATER_STANDARD = re.compile(
    r"'((get_)?(work|sub)_group_\w+|get_\w+_linear_id|get_enqueued_local_size|memory_(order|scope)\w*"
    r"|atomic_(fetch_\w+|load\w*|store\w*|u?int|u?long|float))'"
)
_KERNEL = re.compile(rb"\b(__)?kernel\b[^;{]*\bvoid\b")


def advice_for(source: Source, problems: Sequence[Problem]) -> str | None:
    """The options to try, if a missing one may be what causes `problems`."""
    missing: dict[str, str] = {}
    switches: list[str] = []
    for problem in problems:
        code, at = source.text_of(problem.place.file).code, problem.place.start
        found = _UNKNOWN.search(problem.message)
        if "'__global__'" in problem.message:
            return "this looks like CUDA; give it a name that ends in .cu"
        if _OF_LATER_STANDARD.search(problem.message):
            return "if the host builds it as OpenCL C 2.0, pass --extra-arg -cl-std=CL2.0"
        if code[code.rfind(b"\n", 0, at) + 1 : at].strip() == b"#":  # An `#error`.
            switches += _switches(source, problem.place)
        # A declaration that fails leaves its variables unknown too, and those are not in capitals.
        elif found and found[2] not in missing and (found[2].isupper() or not (missing or switches)):
            name = encode(found[2])
            defined = re.compile(rb"#\s*define\s+%s\b|\btypedef\b[^;]*\b%s\s*;" % (name, name))
            switches += (choosing := _switches_for(source, defined))
            missing |= {} if choosing else {found[2]: _option(source, found[2], problem)}
    advice = [f"if the host defines {listed(list(missing))}, pass {' '.join(missing.values())}"] * bool(
        missing
    )
    advice += [f"if the host chooses a branch, pass {' or '.join(dict.fromkeys(switches))}"] * bool(switches)
    return "; ".join(advice) or None


def _option(source: Source, name: str, problem: Problem) -> str:
    code = b"\n".join(text.code for text in _texts(source))
    word = rb"\b%s\b" % encode(name)
    is_declaring = re.search(rb"(?<!define )" + word + rb"[ \t]+[A-Za-z_]\w*\s*[=;,\[)]", code)
    if "type name" in problem.message or is_declaring:
        return f"-D {name}=TYPE"
    return f"-D '{name}(...)=...'" if re.search(word + rb"\(", code) else f"-D {name}=..."


def warnings_for(source: Source, has_kernels: bool) -> Iterator[Diagnostic]:
    """Of what compiles without the macro, and then means something else."""
    said: dict[str, Diagnostic] = {}
    for text in _texts(source):
        skipped = source.unit.inactive(text.name)
        for end, chain in groupby(tests_in(source, text), key=lambda test: test.governs.end):
            tests = list(chain)
            is_empty = len(tests) > 1 and any(
                gap.start <= tests[0].governs.start and gap.end >= end - 1 for gap in skipped
            )
            names = {name: test for test in tests for name in _missing(source, test)}
            valued = {name: test for name, test in names.items() if _reads_value(test, name)}
            for name, test in valued.items():
                message = (
                    f"{name} is not defined, and counts as 0 here; if the host defines it, pass -D {name}=..."
                )
                said.setdefault(name, Diagnostic("warning", "missing-macro", test.span, message))
            if names and is_empty and not valued:
                options = " or ".join(f"-D {name}" for name in names)
                message = f"no branch of this conditional is taken; if the host chooses one, pass {options}"
                said.setdefault(options, Diagnostic("warning", "missing-macro", tests[0].span, message))
    yield from said.values()
    if not has_kernels and not said and (switches := _switches_for(source, _KERNEL)):
        message = f"every kernel is in a branch that is skipped; pass {' or '.join(switches)}"
        yield Diagnostic("warning", "missing-macro", _texts(source)[0].span(0), message)


def types_relied_on(source: Source, used: Iterable[Cursor]) -> list[str]:
    """What must hold of the types that a host chooses, in the declarations `used`."""
    macros, chosen = source.macros, dict[str, str]()
    for declaration in sorted(used, key=lambda one: astuple(one.place)):
        at = declaration.place
        named = macros.used_by(source.text_of(at.file).snippet(at.start, at.end))
        chosen |= {
            one.name: one.body
            for one in named
            if not one.takes_arguments and macros.is_stable(one.name) and _may_differ(source, one.place)
        }
        is_plain_typedef = declaration.kind == "TYPEDEF_DECL" and not declaration.scopes
        if is_plain_typedef and _may_differ(source, at):
            chosen[declaration.name] = declaration.canonical_spelling
    conditions = []
    for name, type_ in chosen.items():
        if found := NUMBERS.fullmatch(type_):
            conditions.append(f"sizeof({name}) == sizeof({type_})")
            if found["length"]:
                conditions.append(f"vec_step({name}) == vec_step({type_})")
            else:
                conditions.append(f"({name})0.5f {'!=' if found['real'] else '=='} 0")
    return conditions


def _may_differ(source: Source, place: Place) -> bool:
    """Whether a definition is an option, or is in a conditional that an option could change."""
    tests = tests_in(source, source.text_of(place.file))
    return place.file == DEFINITIONS or any(place in test.governs for test in tests)


def _texts(source: Source) -> list[Text]:
    files = dict.fromkeys([source.unit.end.file, *(one.place.file for one in source.unit.cursors)])
    return [source.text_of(file) for file in files if file]


def _missing(source: Source, test: Conditional) -> list[str]:
    return [
        one for one in test.names if one not in source.macros.definitions and not _OF_COMPILER.fullmatch(one)
    ]


def _reads_value(test: Conditional, name: str) -> bool:
    return not re.search(rf"\bdefined\s*\(?\s*{name}\b", test.condition)


def _is_used_elsewhere(source: Source, name: str) -> bool:
    """Than in conditionals, so that it needs a value."""
    used = re.compile(rb"^(?![ \t]*#[ \t]*(el|if|error)).*\b%s\b" % encode(name), re.MULTILINE)
    return any(used.search(text.code) for text in _texts(source))


def _switches(source: Source, place: Place) -> list[str]:
    """The options that could change the conditionals around `place`."""
    return [
        f"-D {name}" + "=..." * (_reads_value(test, name) or _is_used_elsewhere(source, name))
        for test in tests_in(source, source.text_of(place.file))
        if place in test.governs
        for name in _missing(source, test)
    ]


def _switches_for(source: Source, wanted: re.Pattern[bytes]) -> list[str]:
    """Those that could bring in a skipped branch that has `wanted`."""
    found = (
        Place(text.name, match.start(), match.start())
        for text in _texts(source)
        for gap in source.unit.inactive(text.name)
        for match in wanted.finditer(text.code, gap.start, gap.end)
    )
    return list(dict.fromkeys(option for place in found for option in _switches(source, place)))
