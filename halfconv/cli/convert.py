"""`halfconv IN -o OUT`."""

import difflib
import io
import sys

from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.conversion import Attempt, convert_file
from halfconv.diagnostics import listed
from halfconv.frontend.program import read_source
from halfconv.frontend.text import decode
from halfconv.plan import Options
from halfconv.report import report_of


def convert(path: str, options: Options, output: str | None, report: str | None, diff: bool) -> bool:
    """Returns whether every kernel was converted and validated."""
    check_report_path(report, path, output)
    content = read_source(path)
    conversion = convert_file(path, content, options)
    for diagnostic in conversion.diagnostics:
        print(diagnostic, file=sys.stderr)
    files = {output: conversion.output} if output else {}
    write_all(files | ({report: as_json(report_of(conversion))} if report else {}))
    if diff:
        before, after = ([decode(line) for line in io.BytesIO(text)] for text in (content, conversion.output))
        for line in difflib.unified_diff(before, after, path, output or path):
            sys.stdout.write(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    for attempt in conversion.attempts:
        print(_summary(attempt), file=sys.stderr if diff or "-" in (output, report) else sys.stdout)
    fresh = [a for a in conversion.attempts if not (a.refusal and a.refusal.name == "already-converted")]
    return bool(conversion.attempts) and all(a.emitted and a.verdict.status == "passed" for a in fresh)


def _summary(attempt: Attempt) -> str:
    name, plan, verdict = attempt.kernel.name, attempt.plan, attempt.verdict
    if not attempt.emitted or not plan:
        return f"{name}: kept"
    parts = [f"{listed(list(plan.narrowed))} in {plan.storage}" if plan.narrowed else "float storage"]
    parts.append(f"{plan.narrow.name if attempt.emitted.has_narrow_arithmetic else 'float'} arithmetic")
    parts.append(f"{plan.width} lanes" if plan.width > 1 else "not packed")
    if verdict.status != "passed":
        return f"{name}: {', '.join(parts)}; not validated"
    lines = [f"{name}: {', '.join(parts)}; validated on the {(verdict.device or '').upper()}"]
    lines += [
        f"  {one.name}: relative L2 {one.relative_l2:.1e}, worst element {one.worst_error:.1e}, "
        f"{one.new_nan + one.new_inf} new NaN or inf, {one.flushed_to_zero} flushed to zero"
        for one in verdict.buffers
    ]
    return "\n".join(lines)
