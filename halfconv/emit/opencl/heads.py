"""What opens an OpenCL entry: its attributes and pragmas, and the checks of the macros that it relies on."""

import re
from collections.abc import Sequence

from halfconv.analysis.relations import Dim3
from halfconv.emit.layout import bracketed, wrapped
from halfconv.emit.opencl.helpers import PREFIX, Helpers
from halfconv.frontend.options import code_relied_on
from halfconv.frontend.program import Kernel, Program

_SIZES = re.compile(r"\b(?:__)?(reqd_work_group_size|work_group_size_hint)(?:__)?\s*")
_DISABLES = re.compile(r"OPENCL EXTENSION (all|cl_khr_fp16) ?: ?disable")
_NO_CONTRACTION = "OPENCL FP_CONTRACT OFF"


def opencl_head(
    program: Program, kernel: Kernel, signature: str, keeps_block: bool, block: Dim3 | None
) -> str:
    """`signature` is the original's. `block` is the size that the entry is always launched with, if any."""
    macros = program.macros.used_by(signature)
    texts = [signature, *(one.body for one in macros if not one.takes_arguments)]
    sizes = {
        found[1]: found[1] + bracketed(text[found.end() :])
        for text in texts
        for found in _SIZES.finditer(text)
    }
    if kernel.function and (
        required := kernel.function.required_block
    ):  # A macro may hide how it is written.
        sizes.setdefault("reqd_work_group_size", f"reqd_work_group_size{required}")
    attributes = [f"reqd_work_group_size{block}"] if block else list(sizes.values()) * keeps_block
    return "__kernel " + "".join(f"__attribute__(({one}))\n" for one in attributes) + "void "


def with_contraction(program: Program, kernel: Kernel, definition: str) -> str:
    """Off in the whole entry if it is off anywhere inside the original or what that calls."""
    places = (one.place for one in program.dependencies(kernel.cursor))
    lines = (line for at in places for line in program.text_of(at.file).directives_in(at.start, at.end))
    is_off = any(line.rest == _NO_CONTRACTION for line in lines)
    return definition.replace(") {\n", f") {{\n#pragma {_NO_CONTRACTION}\n", 1) if is_off else definition


def half_enabled(program: Program, kernel: Kernel) -> list[str]:
    """The helpers enable it at the top, and the user's text may have disabled it since."""
    texts = program.text, program.text_of(kernel.place.file)
    if not any(_DISABLES.fullmatch(line.rest) for text in texts for line in text.directives):
        return []
    return ["#ifdef cl_khr_fp16", "#pragma OPENCL EXTENSION cl_khr_fp16 : enable", "#endif"]


def code_checks(program: Program, kernel: Kernel, helpers: Helpers) -> list[str]:
    """The entries have the expansions of these macros, and would not follow another build's."""
    found = code_relied_on(program, program.dependencies(kernel.cursor))
    return [f"{helpers.use('same_code')}(({head}), ({body}))" for head, body in found.items()]


def opencl_assertions(kernel: Kernel, assumptions: Sequence[str], of_code: Sequence[str]) -> list[str]:
    """An array's length could not compare floats. An initialiser can, and may not divide by zero.

    Those `of_code` get a line each, because a break in one would change its text.
    """
    if not assumptions and not of_code:
        return []
    condition = " && ".join(f"({one})" if len(assumptions) + len(of_code) > 1 else one for one in assumptions)
    lines = wrapped(
        f"__constant int {PREFIX}macros_of_{kernel.name} = 1 / ({condition}{'' if of_code else ');'}"
    )
    if of_code:
        lines[-1] += " &&" * bool(assumptions)
        lines.append(" &&\n".join(f"    {one}" for one in of_code) + ");")
    return [f"// If this does not build, convert {kernel.name} again with this build's macros.", *lines]
