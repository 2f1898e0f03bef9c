"""Gives each kernel the hints that its pragmas and `halfconv.toml` state."""

from collections.abc import Iterator, Sequence

from halfconv.diagnostics import Error
from halfconv.frontend.clang import Place
from halfconv.frontend.constants import Source
from halfconv.frontend.hints import Clause, configured_clauses, gather, parse_pragma
from halfconv.frontend.kernels import Kernel
from halfconv.frontend.text import identifiers


def attach_hints(source: Source, path: str, kernels: Sequence[Kernel]) -> None:
    files = dict.fromkeys([path, *(kernel.place.file for kernel in kernels)])
    configured = {file: configured_clauses(file) for file in files}
    stated: dict[int, list[Clause]] = {id(kernel): [] for kernel in kernels}
    for file in files:
        for kernel, clauses in _pragmas(source, file, kernels):
            stated[id(kernel)] += clauses
    for kernel in kernels:
        if kernel.template and not kernel.function:  # Its parameters may have no types yet.
            continue
        # The file that is converted has the last word over the folder of a header that it includes.
        tables = (configured[file] for file in dict.fromkeys([kernel.place.file, path]))
        shared = (one for table in tables for one in table.get(kernel.name, []))
        namesakes = [other for other in kernels if other.name == kernel.name]
        clauses = [own for one in shared for own in _own_part(one, kernel, namesakes)] + stated[id(kernel)]
        constants = kernel.template.constants if kernel.template else {}
        kernel.hints = gather(clauses, kernel.inputs, source.macros, constants)


def _pragmas(source: Source, file: str, kernels: Sequence[Kernel]) -> Iterator[tuple[Kernel, list[Clause]]]:
    text, inactive = source.text_of(file), source.unit.inactive(file)
    for line in text.directives:
        word, _, rest = line.rest.partition(" ")
        at = Place(file, line.start, line.start)
        if (line.word, word) != ("pragma", "halfconv") or any(at in skipped for skipped in inactive):
            continue
        clauses = parse_pragma(rest, text.span(line.start))
        later = (one for one in source.declarations if one.place.file == file and one.place.end > line.start)
        following = next(later, None)
        if not (following and following.is_definition and following.is_kernel):
            advice = "put it directly above a kernel's definition"
            raise Error("bad-hint", text.span(line.start), f"this pragma belongs to no kernel; {advice}")
        for kernel in (kernel for kernel in kernels if kernel.declaration == following):
            kernel.pragmas.append(line)
            yield kernel, clauses


def _own_part(clause: Clause, kernel: Kernel, namesakes: Sequence[Kernel]) -> Iterator[Clause]:
    """Overloads share a table, so what it says of another's parameter is no mistake."""
    others = {one.name for other in namesakes for one in other.inputs} - {one.name for one in kernel.inputs}
    if clause.name == "keep" and others.intersection(clause.arguments):
        own = tuple(name for name in clause.arguments if name not in others)
        yield from [Clause(clause.name, own, clause.span)] * bool(own)
    elif not others.intersection(identifiers(" ".join(clause.arguments))):
        yield clause
