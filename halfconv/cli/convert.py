"""`halfconv IN... -o OUT`."""

import difflib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from halfconv.attempt import Attempt
from halfconv.cli.arguments import options_in
from halfconv.cli.layouts import layout_lines
from halfconv.cli.output import as_json, check_report_path, header_beside, is_page, is_stream, write_all
from halfconv.conversion import Conversion, convert_sources
from halfconv.diagnostics import Error, Span, listed
from halfconv.frontend.text import Text, decode, encode
from halfconv.integrations.depfile import depfile_text
from halfconv.passes.memory.changes import Change
from halfconv.plan import Options
from halfconv.plan_file import check_fresh, read_plan
from halfconv.project import Source, language_of
from halfconv.report import report_of


@dataclass(frozen=True)
class Request:
    sources: Sequence[Source]
    options: Options
    output: str | None
    outputs: Sequence[str]  # In place of `output`, one for each source.
    plan: str | None
    report: str | None
    depfile: str | None
    diff: bool

    @property
    def is_folder(self) -> bool:
        return not self.outputs and is_for_folder(self.sources, self.output)


Results = list[tuple[str, Text, bytes]]  # Each file's destination, its original, and its content.


def request_in(arguments: Namespace, sources: Sequence[Source]) -> Request:
    outputs = arguments.outputs
    if outputs and (arguments.output or len({*map(os.path.realpath, outputs)}) != len(sources)):
        raise Error("bad-option", None, "--outputs takes another file for each IN, and there is then no -o")
    paths = arguments.plan, arguments.report, arguments.depfile
    return Request(sources, options_in(arguments), arguments.output, outputs, *paths, arguments.diff)


def convert(request: Request) -> bool:
    """Returns whether every kernel was converted and validated."""
    output, report, depfile = request.output, request.report, request.depfile
    for path in (report, depfile):
        check_report_path(path, output, request.plan, *(source.path for source in request.sources))
    conversion, results = carried_out(request)
    _say(conversion)
    is_written = output or request.outputs
    files = {path: content for path, _, content in results} if is_written else {}
    headers = host_headers(conversion, results) if is_written else {}
    read = conversion.files | set(filter(None, [request.plan])) if depfile or report else set()
    check_report_path(report, *files, *headers, *read, depfile)
    check_report_path(depfile, *files, *headers, *read)
    lists = {depfile: depfile_text(list(files), read)} if depfile else {}
    reports = {report: report_content(report, conversion, {"headers": list(headers)})} if report else {}
    write_all(files | headers | reports | lists, make_folders=request.is_folder or bool(request.outputs))
    stream = sys.stderr if request.diff or "-" in (output, report, depfile) else sys.stdout
    is_complete = show(conversion, results if request.diff else [], stream)
    for path in headers:
        print(f"for the host: {path}", file=stream)
    return is_complete


def carried_out(request: Request) -> tuple[Conversion, Results]:
    """It prints and writes nothing."""
    sources, options, is_folder = request.sources, request.options, request.is_folder
    plan = read_plan(request.plan) if request.plan else None
    conversion = convert_sources(
        *(_as_tuned(sources, plan.applied_to(options)) if plan else (sources, options))
    )
    if plan and request.plan:
        check_fresh(plan, request.plan, sources, conversion.units)
    if not request.outputs:
        return conversion, _results(conversion, request.output, is_folder)
    _check_not_inputs(request.outputs, conversion)
    units = {unit.text.name: unit for unit in conversion.units}
    pairs = zip(request.outputs, (units[source.path] for source in sources), strict=True)
    return conversion, [(to, unit.text, conversion.file_in(os.path.dirname(to), unit)) for to, unit in pairs]


def report_content(path: str, conversion: Conversion, more: dict[str, Any]) -> bytes:
    """`more` are further keys of the JSON."""
    if not is_page(path):
        return as_json(report_of(conversion) | more)
    from halfconv.page.writing import page

    return page([conversion])


def _as_tuned(sources: Sequence[Source], options: Options) -> tuple[Sequence[Source], Options]:
    """`tune` takes the arguments of nvcc."""
    return [one.for_clang() if language_of(one.path) == "cuda" else one for one in sources], options


def is_for_folder(sources: Sequence[Source], output: str | None) -> bool:
    is_folder = len(sources) > 1 or bool(output and (output.endswith(os.sep) or os.path.isdir(output)))
    if is_folder and output and (output == "-" or (os.path.exists(output) and not os.path.isdir(output))):
        raise Error("bad-option", Span(output), "several files need a folder to go to; name one with -o")
    return is_folder


def files_of(conversion: Conversion, output: str, is_folder: bool) -> dict[str, bytes]:
    results = _results(conversion, output, is_folder)
    return {path: content for path, _, content in results} | host_headers(conversion, results)


def converted(sources: Sequence[Source], options: Options) -> Conversion:
    _say(conversion := convert_sources(sources, options))
    return conversion


def _say(conversion: Conversion) -> None:
    for diagnostic in conversion.diagnostics:
        print(diagnostic, file=sys.stderr)


def show(conversion: Conversion, diffs: Results, stream: TextIO) -> bool:
    """Prints the diffs and the summary. Returns whether every kernel was converted and validated."""
    for path, original, content in diffs:
        before, after = ([decode(line) for line in io.BytesIO(text)] for text in (original.content, content))
        for line in difflib.unified_diff(before, after, original.name, path):
            sys.stdout.write(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
    for line in (*map(_summary, conversion.attempts), *_host_summary(conversion)):
        print(line, file=stream)
    if conversion.options.choices:
        return all(
            one.emitted or not conversion.options.choices.of_kernel(one.kernel.name)
            for one in conversion.attempts
        )
    fresh = [a for a in conversion.attempts if not (a.refusal and a.refusal.name == "already-converted")]
    return bool(conversion.attempts) and all(a.emitted and a.verdict.status == "passed" for a in fresh)


def originals_of(conversion: Conversion) -> set[str]:
    return {file for unit in conversion.units for file in unit.files}


def _check_not_inputs(paths: Iterable[str], conversion: Conversion) -> None:
    read = set(map(os.path.realpath, conversion.files))
    for path in (path for path in paths if os.path.realpath(path) in read):
        raise Error("unwritable-output", Span(path), "cannot write over this input; name another")


def _results(conversion: Conversion, output: str | None, is_folder: bool) -> Results:
    if not is_folder:
        original = conversion.units[0].text
        if output and os.path.realpath(output) != conversion.units[0].file:
            _check_not_inputs([output], conversion)
        return [(output or original.name, original, conversion.one_file())]
    tree = conversion.tree()
    _check_not_inputs([os.path.join(output, path) for path in tree.files] if output else [], conversion)
    return [
        (os.path.join(output, path) if output else tree.originals[path].name, tree.originals[path], content)
        for path, content in tree.files.items()
    ]


def host_headers(conversion: Conversion, results: Results) -> dict[str, bytes]:
    """The C header of each OpenCL file, by its destination."""
    units = {unit.text.name: unit for unit in conversion.units}
    return {
        header_beside(path): encode(header)
        for path, original, _ in results
        if original.name in units and not is_stream(path)
        if (header := conversion.host_header(units[original.name]))
    }


def _host_summary(conversion: Conversion) -> list[str]:
    if not conversion.buffers:
        return []
    names: dict[str, dict[str, None]] = {conversion.options.storage: {}, "float": {}, "double": {}}
    for buffer in conversion.buffers:
        names[buffer.format][buffer.name] = None
    parts = (f"{listed(list(group))} in {format_}" for format_, group in names.items() if group)
    return [f"device buffers: {'; '.join(parts)}", *layout_lines(conversion.buffers)]


def _saving(change: Change) -> str:
    if not change.before or not change.after or change.before.sectors <= change.after.sectors:
        return ""
    return f" (an estimated {change.before.sectors / max(change.after.sectors, 1):.1f}x fewer sectors)"


def _summary(attempt: Attempt) -> str:
    name, plan, verdict = attempt.kernel.label, attempt.plan, attempt.verdict
    if not attempt.emitted or not plan:
        return f"{name}: kept"
    parts = [f"{listed(list(plan.narrowed))} in {plan.storage}" if plan.narrowed else "float storage"]
    parts.append(f"{plan.narrow.name if attempt.emitted.has_narrow_arithmetic else 'float'} arithmetic")
    parts.append(f"{plan.width} lanes" if plan.width > 1 else "not packed")
    changes = [f"  memory: {one.text}{_saving(one)}" for one in attempt.changes if one.made]
    if verdict.status != "passed":
        state = "as the plan says" if attempt.planner and attempt.planner.options.choices else "not validated"
        return "\n".join([f"{name}: {', '.join(parts)}; {state}", *changes])
    device = verdict.device_name if plan.language == "opencl" else f"the {(verdict.device or '').upper()}"
    lines = [f"{name}: {', '.join(parts)}; validated on {device}", *changes]
    lines += [
        f"  {one.name}: relative L2 {one.relative_l2:.1e}, worst element {one.worst_error:.1e}, "
        f"{one.new_nan + one.new_inf} new NaN or inf, {one.flushed_to_zero} flushed to zero"
        for one in verdict.buffers
    ]
    return "\n".join(lines)
