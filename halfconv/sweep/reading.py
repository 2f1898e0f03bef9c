"""What converting one file shows, as plain data that can pass between processes."""

from dataclasses import dataclass, replace
from typing import Any

from halfconv.attempt import Attempt
from halfconv.conversion import Conversion, convert_sources, read_program
from halfconv.diagnostics import Diagnostic, Error, Span, as_refusal
from halfconv.frontend.clang import Cursor
from halfconv.frontend.program import read_source
from halfconv.frontend.units import Unit
from halfconv.ir.types import DOUBLE, FLOAT, Opaque, Pointer, Scalar, innermost
from halfconv.plan import Options
from halfconv.project import Source
from halfconv.report import report_of


@dataclass(frozen=True)
class Row:
    """One kernel, or some instantiations of one, as one file sees it."""

    key: tuple[str, int, str]  # The same from every file that includes it, and for all of a template.
    names: tuple[str, str]  # Those that `--kernel` knows it by.
    report: dict[str, Any]
    is_float: bool
    refusal: Diagnostic | None


@dataclass(frozen=True)
class Reading:
    rows: tuple[Row, ...] = ()
    headers: frozenset[str] = frozenset()  # By real path.
    diagnostics: tuple[Diagnostic, ...] = ()
    error: Diagnostic | None = None  # Why the file could not be used.


def read_file(source: Source, options: Options) -> Reading:
    try:
        conversion = _converted(source, options)
        rows = tuple(
            _row(attempt, report, options)
            for attempt, report in zip(conversion.attempts, report_of(conversion)["kernels"], strict=True)
        )
    except Error as error:
        return Reading(error=error.diagnostic)
    except Exception as cause:
        refusal = as_refusal(cause, Span(source.path))
        return Reading(error=Diagnostic("error", refusal.name, refusal.span, refusal.reason))
    unit = conversion.units[0]
    said = tuple(one for one in conversion.diagnostics if one.name != "nothing-converted")
    return Reading(rows, frozenset(unit.texts) - {unit.file}, said)


def _converted(source: Source, options: Options) -> Conversion:
    """Of the kernels that were asked for, one file may have some or none."""
    if not options.kernels:
        return convert_sources([source], options)
    program = read_program(source, read_source(source.path), options)
    known = {name for kernel in program.kernels for name in (kernel.name, kernel.scope + kernel.name)}
    if wanted := tuple(name for name in options.kernels if name in known):
        return convert_sources([source], replace(options, kernels=wanted))
    return Conversion([source], options, [Unit(program.text, program.unit, source.include_dirs, program)])


def _row(attempt: Attempt, report: dict[str, Any], options: Options) -> Row:
    span, refusal = attempt.kernel.span, attempt.refusal
    return Row(
        attempt.kernel.home,
        (attempt.kernel.name, attempt.kernel.scope + attempt.kernel.name),
        report,
        bool(attempt.emitted) or _takes_floats(attempt, options),
        Diagnostic("warning", refusal.name, refusal.span or span, refusal.reason) if refusal else None,
    )


def _takes_floats(attempt: Attempt, options: Options) -> bool:
    """A pointer to a template's parameter counts, unless an instantiation shows it to be something else."""
    formats = (FLOAT, DOUBLE) if options.narrow_double else (FLOAT,)
    for symbol in attempt.kernel.inputs:
        element = innermost(symbol.type)
        is_unknown = isinstance(element, Opaque) and element.name.startswith("type-parameter")
        if isinstance(symbol.type, Pointer) and (element in formats or is_unknown):
            return True
    parameters = (child for child in attempt.kernel.cursor.children if child.kind == "PARM_DECL")
    return any(_leads_to(formats, parameter, False, set()) for parameter in parameters)


def _leads_to(formats: tuple[Scalar, ...], value: Cursor, in_memory: bool, passed: set[Cursor]) -> bool:
    layers = value.layers
    in_memory |= "*" in layers.around or (value.kind == "PARM_DECL" and bool(layers.around))
    if layers.record is None or layers.record in passed:
        return in_memory and layers.record is None and innermost(value.type) in formats
    fields = (child for child in layers.record.children if child.kind == "FIELD_DECL")
    return any(_leads_to(formats, field, in_memory, passed | {layers.record}) for field in fields)
