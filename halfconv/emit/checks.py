"""Stops a build whose macros differ in a way that the converted text would not follow."""

import json
import re
from collections.abc import Collection, Sequence

from halfconv.diagnostics import listed
from halfconv.emit.expressions import number_text
from halfconv.frontend.conditionals import Conditional
from halfconv.frontend.macros import Macro
from halfconv.frontend.options import code_relied_on
from halfconv.frontend.program import DEFINITIONS, Kernel, Program
from halfconv.frontend.text import identifiers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import contains, find
from halfconv.ir.types import DOUBLE, innermost, is_floating, vector_of

_QUALIFIERS = re.compile(r"((__\w+__(\(.*\))?|inline|static)\s*)+")


def constants_relied_on(program: Program, function: Function) -> list[str]:
    """Which operations may be narrow was worked out from the values of the macros in the arithmetic."""
    casts = (cast for cast in find(function.body, ir.Convert) if is_floating(cast.type))
    literals = [literal for literal in find(function.body, ir.Literal) if is_floating(literal.type)]
    literals += [
        literal for cast in casts if not contains(cast, ir.Read) for literal in find(cast, ir.Literal)
    ]
    return [
        f"({literal.name}) == {number_text(literal.value, literal.type)}"
        for literal in literals
        if literal.name and program.macros.is_constant(literal.name)
    ]


def code_expanded(program: Program, kernel: Kernel, entry: str) -> list[str]:
    """Conditions on the macros for code, such as `-D OP=+`, that the text `entry` no longer follows."""
    macros, named = program.macros, set(identifiers(entry))
    inlined = [
        one
        for one in program.dependencies(kernel.cursor)
        if one.kind == "FUNCTION_DECL" and one.name not in named
    ]
    followed = {one.name for one in macros.used_by(entry)}

    def is_checked(macro: Macro) -> bool:
        # A system's header may define `MIN` first, in other words that mean the same.
        is_fallback = macro.takes_arguments and macro.place.file != DEFINITIONS
        return macro.name not in followed and not is_fallback and not _QUALIFIERS.fullmatch(macro.body)

    return [
        f"HALFCONV_SAME_CODE_AS(({head}), ({body}))"
        for head, body in code_relied_on(program, {kernel.cursor, *inlined}).items()
        if is_checked(macros.definitions[head.partition("(")[0]])
    ]


def element_checks(kernel: Kernel, narrowed: Collection[str]) -> str:
    """Host code that converts floats would take doubles for pairs of them."""
    buffers = (buffer for buffer in kernel.inputs if buffer.name in narrowed and not vector_of(buffer.type))
    spellings = ((one.spelling, "double" if innermost(one.type) == DOUBLE else "float") for one in buffers)
    advice = json.dumps("convert the program again with this build's macros")
    return "".join(
        f"\nstatic_assert(sizeof({name}) == sizeof({original}), {advice});"
        for name, original in dict.fromkeys(spellings)
        if name and name != original
    )


def checks_text(program: Program, kernel: Kernel, assumptions: list[str], of_gpu: bool = True) -> str:
    """`of_gpu` also stops a build for a GPU that has other code."""
    advice = json.dumps(_again(kernel), ensure_ascii=False)
    lines = [f"static_assert({assumption}, {advice});" for assumption in dict.fromkeys(assumptions)]
    return "\n".join([*lines, *branch_checks(program, kernel, of_gpu)])


def _again(kernel: Kernel) -> str:
    return f"convert {kernel.name} again with this build's macros"


def branch_checks(program: Program, kernel: Kernel, of_gpu: bool = True) -> list[str]:
    """Stops a build that takes other `#if` branches."""
    again, lines = _again(kernel), list[str]()
    tests = [
        test
        for test in program.conditionals(kernel)
        if (of_gpu and test.tells_gpus_apart) or not test.is_about_device
    ]
    if others := " || ".join(dict.fromkeys(test.reversed for test in tests)):
        on_device = any(test.is_about_device for test in tests)  # nvcc reads the file for the host too.
        lines += [f"#if defined(__CUDA_ARCH__) && ({others})" if on_device else f"#if {others}"]
        names = listed(list(dict.fromkeys(name for test in tests for name in test.names)))
        lines += [f"#error {json.dumps(f'{again}: it depends on {names}', ensure_ascii=False)}", "#endif"]
    return lines


def by_gpu(kernel: Kernel, branches: Sequence[tuple[Sequence[Conditional], str]]) -> str:
    """Each text where its tests come out as they did. The host's pass of nvcc takes the first."""
    lines: list[str] = []
    for tests, text in branches:
        condition = " && ".join(dict.fromkeys(test.repeated for test in tests)) or "1"
        lines += [f"#elif {condition}" if lines else f"#if !defined(__CUDA_ARCH__) || ({condition})", text]
    advice = json.dumps(f"convert {kernel.name} again with --arch for this GPU", ensure_ascii=False)
    return "\n".join([*lines, "#else", f"#error {advice}", "#endif"])
