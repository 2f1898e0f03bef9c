"""`halfconv fresh`: is each committed output what its source and its plan give?"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn

from halfconv.cli.arguments import conversion_parser, joined, sources_in
from halfconv.cli.convert import carried_out, host_headers, request_in
from halfconv.cli.output import is_stream, naming, write_all
from halfconv.configuration import NAME, Output, configuration_of, read_configuration
from halfconv.diagnostics import Diagnostic, Error, Span
from halfconv.sweep.tree import files_under


def fresh(words: Sequence[str], updates: bool) -> bool:
    """`words` are those of one conversion. With none, it takes those that are declared."""
    found = [*_findings(words, None, updates)] if words else []
    for folder, output in [] if words else _declared():
        try:
            with chdir(folder):
                found += (_seen_from(folder, one) for one in _findings(output.words, output.span, updates))
        except Error as error:
            cause = error.diagnostic
            span = _seen_from(folder, cause).span if cause.span not in (None, output.span) else output.span
            raise Error(cause.name, span, cause.message) from None
    for diagnostic in found:
        print(diagnostic, file=sys.stderr)
    return all(one.severity == "note" for one in found)


def _declared() -> list[tuple[str, Output]]:
    """In the nearest configuration, and in those below the working folder."""
    below = (Path(path) for path in files_under(os.curdir) if os.path.basename(path) == NAME)
    paths = {Path(os.path.relpath(path)) for path in (configuration_of(NAME), *below) if path}
    found = [(str(path.parent), one) for path in sorted(paths) for one in read_configuration(path).outputs]
    if not found:
        advice = "add an [[outputs]] table with `source` and `output`, or give the conversion's arguments"
        raise Error("no-outputs", None, f"no {NAME} here declares an output; {advice}")
    return found


def _seen_from(folder: str, diagnostic: Diagnostic) -> Diagnostic:
    span = diagnostic.span
    path = span and os.path.normpath(os.path.join(folder, span.file))
    return replace(diagnostic, span=replace(span, file=path)) if span and path else diagnostic


def _findings(words: Sequence[str], declared: Span | None, updates: bool) -> Iterator[Diagnostic]:
    def refuse(message: str) -> NoReturn:
        raise Error("bad-option", declared, message)

    parser = conversion_parser()
    parser.error = refuse  # type: ignore[method-assign]
    arguments = parser.parse_intermixed_args(joined(words))
    outputs = arguments.outputs or [arguments.output or "-"]
    if any(is_stream(path) and not os.path.isdir(path) for path in outputs):
        refuse("name the converted file with -o")
    if any(map(os.path.isdir, arguments.inputs)):
        refuse("name the source files, and not their folder")
    request = request_in(arguments, sources_in(parser, arguments))
    if any(Path(one.path).resolve() == Path(outputs[0]).resolve() for one in request.sources):
        refuse("a file that is converted in place has no source to be compared with")
    try:
        conversion, results = carried_out(request)
    except Error as error:
        if error.diagnostic.name != "stale-plan":
            raise
        yield error.diagnostic
        return
    files = {path: content for path, _, content in results} | host_headers(conversion, results)
    stale = {path: line for path, content in files.items() if (line := _first_difference(path, content))}
    if updates:
        write_all({path: files[path] for path in stale}, make_folders=True)
    for path, line in stale.items():
        if updates:
            yield Diagnostic("note", "updated", Span(path), "it was converted again")
            continue
        source = "its source and plan give" if request.plan else "its source gives"
        cause = f"this is not what {source}" if os.path.exists(path) else "it is missing"
        advice = "run `halfconv fresh --update`" if declared else "convert it again"
        yield Diagnostic("error", "stale-output", Span(path, line), f"{cause}; {advice}")


def _first_difference(path: str, content: bytes) -> int | None:
    """Its line. A checkout may have changed the line endings."""
    if not os.path.exists(path):
        return 1
    with naming(path):
        pairs = zip_longest(Path(path).read_bytes().splitlines(), content.splitlines())
    return next((line for line, (old, new) in enumerate(pairs, 1) if old != new), None)
