"""What clang's errors mean for one kernel, and for the file as a whole."""

import re
from collections.abc import Sequence
from typing import Protocol

from halfconv.diagnostics import Diagnostic, Error, Unsupported
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.constants import Source
from halfconv.frontend.text import identifiers
from halfconv.frontend.translation_unit import Problem

_STRICTER_MESSAGES = r"__shared__ variables|relocatable device code|inline assembly|variable-sized object"
_STRICTER_LINES = rb"<<\s+<|>>\s+>\s*\(|\basm\b"


class Outcome(Protocol):
    """Of reading one kernel."""

    place: Place
    refusal: Unsupported | None


def check_compiles(source: Source, used: set[Cursor]) -> None:
    """Clang recovers from errors silently, so a tree with one in it is not the user's program."""
    problems = source.unit.problems
    if not problems:
        return
    for problem in problems:
        if any(problem.place in cursor.place for cursor in used):
            if _nvcc_accepts(source, problem):
                raise Unsupported(f"clang cannot read it: {problem.message}", problem.span)
            reason = f"it does not compile: {problem.message}; check -I and -D"
            raise Unsupported(reason, problem.span, "does-not-compile")
    # A statement that names a broken declaration vanishes, with no error of its own.
    code = " ".join(source.text_of(one.place.file).snippet(one.place.start, one.place.end) for one in used)
    words = {*identifiers(code), *(w for m in source.macros.used_by(code) for w in identifiers(m.body))}
    for cursor in (*used, *source.declarations):
        if cursor.name in words and cursor.is_invalid:
            cause = next((p.message for p in problems if p.place in cursor.place), "it is invalid")
            reason = f"it uses {cursor.name}, which does not compile: {cause}; check -I and -D"
            raise Unsupported(reason, cursor.span, "does-not-compile")


def _nvcc_accepts(source: Source, problem: Problem) -> bool:
    """Whether the error is one of those by which clang is stricter than nvcc."""
    if problem.in_system_header or problem.span.line < 1:
        return problem.in_system_header
    line = source.text_of(problem.place.file).content.split(b"\n")[problem.span.line - 1]
    return bool(re.search(_STRICTER_MESSAGES, problem.message) or re.search(_STRICTER_LINES, line))


def warnings_for(source: Source, kernels: Sequence[Outcome]) -> list[Diagnostic]:
    """Raises Error when nothing in the file can be trusted."""
    warnings = []
    missing = [problem for problem in source.unit.problems if "file not found" in problem.message]
    others = [p for p in source.unit.problems if p not in missing and not _nvcc_accepts(source, p)]
    for problem in missing:
        message = f"{problem.message}; pass its folder with -I if the kernels depend on it"
        warnings.append(Diagnostic("warning", "missing-header", problem.span, message))
    broken = [k.refusal for k in kernels if k.refusal and k.refusal.name == "does-not-compile"]
    # An error within one kernel leaves its neighbours readable, unless it unbalances the braces.
    syntax = [
        problem
        for problem in others
        if problem.is_syntax and not missing
        if "'}'" in problem.message or not any(problem.place in kernel.place for kernel in kernels)
    ]
    if syntax:
        raise _ill_formed(syntax[0])
    if (others or (missing and not kernels)) and len(broken) == len(kernels):
        at_kernels = [problem for problem in others if any(problem.span == one.span for one in broken)]
        raise _ill_formed((missing or at_kernels or others)[0])
    elsewhere = [p for p in others if not any(p.place in kernel.place for kernel in kernels)]
    if elsewhere and not missing:
        message = f"{elsewhere[0].message}; kernels that do not depend on this are converted"
        warnings.append(Diagnostic("warning", "does-not-compile", elsewhere[0].span, message))
    return warnings


def _ill_formed(problem: Problem) -> Error:
    return Error("ill-formed-input", problem.span, f"{problem.message}; fix it, or check -I and -D")
