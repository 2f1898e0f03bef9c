"""What clang's errors mean for one kernel, and for the file as a whole."""

import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from halfconv.diagnostics import Diagnostic, Error, Unsupported
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.constants import Source
from halfconv.frontend.opencl import supplied
from halfconv.frontend.text import identifiers
from halfconv.frontend.translation_unit import LIBRARY, Problem

_STRICTER_MESSAGES = r"__shared__ variables|relocatable device code|inline assembly|variable-sized object"
_STRICTER_LINES = rb"<<\s+<|>>\s+>\s*\(|\basm\b"


class Outcome(Protocol):
    """Of reading one kernel."""

    place: Place
    refusal: Unsupported | None


def is_declared_by_user(cursor: Cursor) -> bool:
    """Clang declares a built-in function where it is first used."""
    is_built_in = cursor.kind == "FUNCTION_DECL" and cursor.name.startswith("__") and not cursor.is_definition
    return cursor.is_users and cursor.kind != "NAMESPACE" and not is_built_in


def check_compiles(source: Source, kernel: Cursor) -> None:
    """Clang recovers from errors silently, so a tree with one in it is not the user's program."""
    problems = source.unit.problems
    if not problems:
        return
    used = _needed(kernel)
    places = [place for cursor in used for place in _device_parts(cursor)]
    for problem in problems:
        if any(problem.place in place for place in places):
            if _nvcc_accepts(source, problem):
                raise Unsupported(f"clang cannot read it: {problem.message}", problem.span)
            reason = f"it does not compile: {problem.message}; {_advice(source, places)}"
            raise Unsupported(reason, problem.span, "does-not-compile")
    # A statement that names a broken declaration vanishes, with no error of its own.
    code = " ".join(source.text_of(at.file).snippet(at.start, at.end) for at in places)
    words = {*identifiers(code), *(w for m in source.macros.used_by(code) for w in identifiers(m.body))}
    for cursor in (*used, *source.declarations):
        if cursor.name in words and cursor.is_invalid:
            cause = next((p.message for p in problems if p.place in cursor.place), "it is invalid")
            reason = (
                f"it uses {cursor.name}, which does not compile: {cause}; {_advice(source, [cursor.place])}"
            )
            raise Unsupported(reason, cursor.span, "does-not-compile")


def _advice(source: Source, places: Sequence[Place] = (), otherwise: str = "check -I and -D") -> str:
    """For the errors in `places`, or else for all."""
    problems = source.unit.problems
    if source.unit.language != "opencl" or any("file not found" in one.message for one in problems):
        return otherwise
    inside = [one for one in problems if any(one.place in place for place in places)]
    return supplied.advice_for(source, inside or problems) or otherwise


def _needed(kernel: Cursor) -> set[Cursor]:
    """Unlike all that it depends on, this leaves out what only a class's host functions use."""
    used, pending = {kernel}, [kernel]
    while pending:
        cursor = pending.pop()
        target = cursor.referenced if "REF" in cursor.kind else None
        if target and target not in used and is_declared_by_user(target):
            used.add(target)
            pending.append(target)
        pending += (child for child in cursor.children if not _is_host_member(child))
    return used


def _is_host_member(cursor: Cursor) -> bool:
    return cursor.kind == "CXX_METHOD" and not cursor.has("CUDADEVICE_ATTR") and not cursor.is_virtual


def _device_parts(declaration: Cursor) -> Iterator[Place]:
    at, start = declaration.place, declaration.place.start
    for member in (one.place for one in declaration.children if _is_host_member(one) and one.place in at):
        yield Place(at.file, start, member.start)
        start = member.end
    yield Place(at.file, start, at.end)


def _nvcc_accepts(source: Source, problem: Problem) -> bool:
    """Whether the error is one of those by which clang is stricter than nvcc."""
    if source.unit.language != "cuda":
        return False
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
        raise _ill_formed(source, syntax[0])
    # A header that is missing may hold the kernels, unless it is a library's.
    is_hiding = any(not LIBRARY.search(problem.message) for problem in missing)
    if len(broken) == len(kernels) and (is_hiding if missing and not kernels else others):
        at_kernels = [problem for problem in others if any(problem.span == one.span for one in broken)]
        raise _ill_formed(source, (missing or at_kernels or others)[0])
    elsewhere = [p for p in others if not any(p.place in kernel.place for kernel in kernels)]
    if elsewhere and not missing:
        advice = _advice(source, [one.place for one in elsewhere], "")
        message = f"{elsewhere[0].message}; kernels that do not depend on this are converted"
        message += f"; {advice}" * bool(advice)
        warnings.append(Diagnostic("warning", "does-not-compile", elsewhere[0].span, message))
    if source.unit.language == "opencl":
        warnings += supplied.warnings_for(source, bool(kernels))
    return warnings


def _ill_formed(source: Source, problem: Problem) -> Error:
    advice = _advice(source, otherwise="fix it, or check -I and -D")
    return Error("ill-formed-input", problem.span, f"{problem.message}; {advice}")
