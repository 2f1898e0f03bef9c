"""Applies every rule to a file, and to the user's headers that it includes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from halfconv.conversion import read_program
from halfconv.diagnostics import Diagnostic, Error, Span, as_refusal
from halfconv.emit.kernel import is_generated
from halfconv.frontend.program import Program, read_source
from halfconv.limits import budget
from halfconv.lint.accesses import scalar_half, uncoalesced
from halfconv.lint.casts import unguarded_casts
from halfconv.lint.functions import Functions
from halfconv.lint.rules import is_silenced
from halfconv.lint.sums import half_accumulators
from halfconv.lint.values import constants_out_of_range, half2_branches
from halfconv.plan import Options
from halfconv.project import Source
from halfconv.sweep.tree import HEADER_SUFFIXES, read_tree


class Linter:
    def __init__(self, options: Options, folders: Sequence[str]) -> None:
        """A header that no -I gives is looked for in `folders`, or else in the file's repository."""
        self._options, self._folders = options, tuple(folders)
        self._tree = cache(read_tree)

    def of(self, source: Source) -> list[Diagnostic]:
        try:
            program = self._read(source)
        except Error as error:
            cause = error.diagnostic
            if cause.span is None:
                raise
            if cause.name == "ill-formed-input" and self._is_included(source):
                message = (
                    f"it does not compile by itself, and is linted where it is included ({cause.message})"
                )
                return [Diagnostic("note", "not-linted", cause.span, message)]
            return [cause]
        found = (one for one in _findings(program) if one.span and os.path.isfile(one.span.file))
        heard = (one for one in found if one.span and not is_silenced(one, program.text_of(one.span.file)))
        by_line = {(_line_of(one), one.name, one.message): _named(one, source) for one in heard}
        return sorted(by_line.values(), key=lambda one: one.span or Span(""))

    def _is_included(self, source: Source) -> bool:
        if source.path.endswith(HEADER_SUFFIXES):
            return True
        tree = self._tree(self._folders or _repository_of(source.path))
        headers = (tree.with_headers(replace(source, path=other))[1] for other in tree.sources)
        return any(os.path.realpath(source.path) in one for one in headers)

    def _read(self, source: Source) -> Program:
        content, roots = read_source(source.path), self._folders or _repository_of(source.path)
        with suppress(Error):
            program = read_program(source, content, self._options, is_converted=False)
            if not roots or all(one.name != "missing-header" for one in program.diagnostics):
                return program
        found = self._tree(roots).with_headers(source)[0] if roots else source
        return read_program(found, content, self._options, is_converted=False)


def _repository_of(path: str) -> tuple[str, ...]:
    return tuple(str(one) for one in Path(os.path.abspath(path)).parents if (one / ".git").exists())[:1]


def _line_of(one: Diagnostic) -> Span | None:
    return one.span and replace(one.span, column=1)


def _named(one: Diagnostic, source: Source) -> Diagnostic:
    """A header has one name, by whichever path it was reached."""
    assert one.span
    name = os.path.abspath if os.path.isabs(source.path) else os.path.relpath
    return replace(one, span=replace(one.span, file=name(one.span.file)))


def _findings(program: Program) -> Iterator[Diagnostic]:
    functions = Functions(program)
    for function in functions.all:
        try:
            yield from half_accumulators(function)
            yield from constants_out_of_range(function)
            yield from half2_branches(function)
            yield from unguarded_casts(function, functions)
        except Exception as cause:
            yield _skipped(function.cursor.name, cause, function.cursor.span)
    for kernel in (kernel for kernel in program.kernels if not is_generated(program, kernel)):
        if kernel.refusal and kernel.refusal.name == "does-not-compile":
            yield _skipped(kernel.name, kernel.refusal, kernel.span)
        elif kernel.function:
            try:
                with budget(kernel.span):
                    yield from list(uncoalesced(program, kernel))
                    yield from list(scalar_half(kernel, functions))
            except Exception as cause:
                yield _skipped(kernel.name, cause, kernel.span)


def _skipped(name: str, cause: Exception, span: Span) -> Diagnostic:
    refusal = as_refusal(cause, span)
    message = f"not every rule was applied to {name}: {refusal.reason}"
    return Diagnostic("warning", "not-linted", refusal.span or span, message)
