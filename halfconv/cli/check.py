"""`halfconv check`: shows how the converted program's results compare with the original's."""

import math
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from halfconv.check.comparison import Result
from halfconv.check.outputs import Output
from halfconv.check.report import element_name, report_of
from halfconv.check.session import Outcome, Programs
from halfconv.check.trace import Buffer
from halfconv.check.verdict import Match
from halfconv.cli.output import as_json, is_page, write_all
from halfconv.cli.run import check_output, workplace
from halfconv.plan import Options
from halfconv.plan_file import check_fresh, read_plan
from halfconv.project import Source

_HEADINGS = (
    "buffer",
    "stored as",
    "range seen",
    "error",
    "worst element",
    "overflow",
    "flushed",
    "lost updates",
)
_MOST_BUFFERS, _MOST_CHANGES, _LONGEST_LINE = 60, 6, 160


def check(
    sources: list[Source],
    options: Options,
    arguments: list[str],
    timeout: float | None,
    report: str | None,
    plan_path: str | None = None,
) -> bool:
    check_output(report, sources)
    plan = read_plan(plan_path) if plan_path else None
    options = plan.applied_to(options) if plan else options
    with workplace() as folder:
        programs = Programs(sources, options, folder)
        if plan and plan_path:
            check_fresh(plan, plan_path, sources, programs.conversion.units)
        outcome = programs.check(arguments, timeout)
    show(outcome, options.tolerance, report)
    return outcome.status == "passed"


def show(outcome: Outcome, tolerance: float, report: str | None) -> None:
    for diagnostic in outcome.conversion.diagnostics:
        if diagnostic.severity != "note" and "halfconv check" not in diagnostic.message:
            _say(str(diagnostic), sys.stderr)
    stream = sys.stderr if report == "-" else sys.stdout
    if outcome.match:
        changes = (line for output in outcome.match.outputs for line in _changes(output))
        for line in (*_table(outcome.match), *changes):
            _say(line, stream)
    for line in (*map(str, outcome.diagnostics), *(f"  | {line}" for line in outcome.log)):
        _say(line, sys.stderr)
    _say(_summary(outcome, tolerance), stream)
    if report and is_page(report):
        from halfconv.page.writing import page

        findings = report_of(outcome, tolerance) | {"summary": _summary(outcome, tolerance)}
        write_all({report: page([outcome.conversion], check=findings)})
    elif report:
        write_all({report: as_json(report_of(outcome, tolerance))})


def _say(line: str, stream: TextIO) -> None:
    """A reader that leaves early, as `head` does, must not change the verdict."""
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _table(match: Match) -> Iterator[str]:
    results = match.comparison.results
    buffers = [buffer for buffer in match.original.trace.buffers if buffer in results]
    worst_first = sorted(buffers, key=lambda buffer: -(results[buffer].error or 0))
    shown = set(worst_first[:_MOST_BUFFERS])
    rows = [_HEADINGS, *(_row(buffer, results[buffer]) for buffer in buffers if buffer in shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows * bool(buffers):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    if len(buffers) > len(shown):
        yield f"... and {len(buffers) - len(shown)} more with smaller errors, which --report lists"
    for buffer in (one for one in buffers if one in shown):
        result = results[buffer]
        if result.sampled or result.skipped:
            counts = f"{result.downloads - result.sampled} in full, {result.sampled} by a sample"
            yield f"{buffer.name}: of its downloads, {counts} and {result.skipped} not at all were compared"


def _row(buffer: Buffer, result: Result) -> tuple[str, ...]:
    seen, worst = result.seen, result.difference.worst if result.difference else None
    made, lost = (sum(getattr(updates, name) for updates in result.updates) for name in ("made", "lost"))
    error = result.launch_error if result.error is None else result.error
    figure = "-" if error is None else f"{error:.1e}" if math.isfinite(error) else "infinite"
    return (
        buffer.name,
        buffer.format or element_name(buffer).replace("float32", "float").replace("float64", "double"),
        "-" if seen.low is None else f"{seen.low:.4g} to {seen.high:.4g}",
        f"({figure})" if result.error is None and error is not None else figure,
        f"[{worst.index}] {worst.actual:.6g} for {worst.expected:.6g}" if worst else "-",
        str(result.overflowed),
        str(result.flushed),
        f"{lost} of {made}" if made else "-",
    )


def _changes(output: Output) -> Iterator[str]:
    changes = sorted(output.changes, key=lambda change: not change.fails)
    for change in changes[:_MOST_CHANGES]:
        is_judged = change.fails or change.reason == "within the tolerance"
        yield f"{output.name}: {change.reason}{'' if is_judged else '; shown, not judged'}"
        for sign, line in (("-", change.before), ("+", change.after)):
            if line is not None:
                yield f"  {sign} {line[:_LONGEST_LINE]}{'...' * (len(line) > _LONGEST_LINE)}"
    if len(changes) > _MOST_CHANGES:
        yield f"{output.name}: ... and {len(changes) - _MOST_CHANGES} more changes, which --report lists"


def _summary(outcome: Outcome, tolerance: float) -> str:
    if outcome.status == "inconclusive":
        return "check is inconclusive"
    if outcome.status == "failed" or not outcome.match:
        culprit = outcome.culprit
        return "check failed" + (f": first at {culprit.launch}, in {culprit.buffer.name}" if culprit else "")
    launches = outcome.match.other.trace.launches
    converted = sum(launch.entry != launch.kernel and not launch.error for launch in launches)
    errors = [one.error for one in outcome.match.comparison.results.values() if one.error is not None]
    return (
        f"check passed on the {outcome.device.upper()}: {converted} of {len(launches)} launches converted; "
        f"the largest error in a download is {max(errors):.1e}, within {tolerance:g}"
    )
