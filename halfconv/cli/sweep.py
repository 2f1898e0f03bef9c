"""`halfconv DIR --report` and `halfconv DIR -o OUTDIR`."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from halfconv.cli.convert import converted, host_headers, originals_of, report_content, show
from halfconv.cli.output import as_json, check_report_path, naming, write_all
from halfconv.cli.run import check_output
from halfconv.diagnostics import Diagnostic, Error, Span, listed
from halfconv.emit.tree import mirrored
from halfconv.files import replacing
from halfconv.plan import Options
from halfconv.programs.process import terminable
from halfconv.project import Source, language_of, sources_in_tree
from halfconv.report import FORMAT
from halfconv.sweep.reading import Reading
from halfconv.sweep.tally import Tally, tally
from halfconv.sweep.tree import HOST_SUFFIXES, Tree, read_tree
from halfconv.sweep.workers import read_all

_MOST_SKIPPED = 10


@dataclass(frozen=True)
class Request:
    paths: Sequence[str]
    options: Options
    database: str | None
    jobs: int
    timeout: float
    report: str | None


class _Files:
    """The files of a request, each with the options to read it with."""

    def __init__(self, request: Request, output: str | None = None) -> None:
        for path in (path for path in request.paths if not os.path.exists(path)):
            raise Error("unreadable-input", Span(path), "cannot read it: No such file or directory")
        self.tree = tree = read_tree(request.paths, output)
        if not tree.sources:
            skipped = (f"{path} was skipped, as {why}" for path, why in tree.skipped.items())
            advice = next(skipped, "name a folder with .cu or .cl files")
            message = f"there is no CUDA or OpenCL source here; {advice}"
            raise Error("empty-input", Span(request.paths[0]), message)
        host = [path for path in tree.files if path.endswith(HOST_SUFFIXES) and tree.scan(path).is_text]
        self.sources: dict[str, Source] = {}
        self.headers: dict[str, set[str]] = {}
        self.folders: set[str] = set()  # Those that were searched for headers with no -I.
        for source in sources_in_tree(
            [*tree.sources, *host * bool(output)], request.options, request.database
        ):
            self.sources[source.path], self.headers[source.path] = tree.with_headers(source)
            self.folders.update(self.sources[source.path].include_dirs[len(source.include_dirs) :])
        check_output(request.report, list(self.sources.values()))


def sweep(request: Request) -> bool:
    """Returns whether every file could be used, and every kernel was converted and validated."""
    files = _Files(request)
    result = _read(files, request, request.options)
    if request.report:
        report = {
            "format": FORMAT,
            "input": request.paths[0],
            "inputs": files.tree.sources,
            "tolerance": request.options.tolerance,
        }
        write_all({request.report: as_json(report | result.report() | _notes(files))})
    for line in (*_totals(result, files.tree, request.options), *_kept(result), *_left_out(result, files)):
        print(line, file=sys.stderr if request.report == "-" else sys.stdout)
    return result.is_complete


def _read(files: _Files, request: Request, options: Options) -> Tally:
    tree = files.tree
    readings = {
        path: Reading(error=Diagnostic("error", "unreadable-input", Span(path), f"cannot read it: {why}"))
        for path, why in tree.unreadable.items()
    }
    columns = ("Converting", BarColumn(), MofNCompleteColumn(), "files", TimeElapsedColumn())
    results = read_all([files.sources[path] for path in tree.sources], options, request.jobs, request.timeout)
    progress = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    with terminable(), progress, closing(results):
        for source, reading in progress.track(results, len(tree.sources)):
            error = reading.error
            if (
                error
                and not error.span
                and error.name in ("bad-option", "no-device", "missing-system-headers")
            ):
                raise Error(error.name, None, error.message)
            readings[source.path] = reading
    result = tally(readings)
    if result.unusable and not result.roots:
        *others, last = result.unusable.values()
        for error in others:
            print(error, file=sys.stderr)
        raise Error(last.name, last.span, last.message)
    for name in options.kernels:
        if not any(name in row.names for row in result.rows):
            raise Error("unknown-kernel", Span(request.paths[0]), f"there is no kernel {name} here")
    return result


def _notes(files: _Files) -> dict[str, object]:
    return {
        "skipped": [{"path": path, "reason": why} for path, why in sorted(files.tree.skipped.items())],
        "found_include_dirs": sorted(files.folders),
    }


def _totals(result: Tally, tree: Tree, options: Options) -> Iterator[str]:
    totals = result.totals
    yield f"{'files':<14}{len(tree.sources):>6}"
    for name, count in totals.items():
        line = f"{name.replace('_', ' '):<14}{count:>6}"
        if name == "validated" and not options.check:
            line += "  (--no-check)"
        elif "kernels" not in name and totals["float_kernels"]:
            line += f"  {100 * count // totals['float_kernels']:>3}% of float kernels"
        yield line
    if not totals["converted"]:
        yield "nothing was converted"


def _kept(result: Tally) -> Iterator[str]:
    for heading, rows in result.kept().items():
        yield f"\nkept, because {heading} ({len(rows)})"
        table = []
        for row in rows:
            assert row.refusal and row.refusal.span
            report, cause = row.report, row.refusal.span
            detail = row.refusal.message.removeprefix(heading).lstrip(";: ")
            if os.path.realpath(cause.file) != os.path.realpath(report["file"]):
                detail += f" (at {cause.file}:{cause.line})"
            elif cause.line != report["line"]:
                detail += f" (at line {cause.line})"
            table.append(
                (f"{report['file']}:{report['line']}", report["label"], detail.strip() * row.is_float)
            )
        widths = [max(len(cells[column]) for cells in table) for column in (0, 1)]
        for place, name, detail in table:
            yield f"  {place:<{widths[0]}}  {name:<{widths[1]}}  {detail}".rstrip()


def _left_out(result: Tally, files: _Files) -> Iterator[str]:
    if result.unusable:
        yield f"\nfiles that could not be used ({len(result.unusable)})"
    for path, error in result.unusable.items():
        yield f"  {error}" if error.span and error.span.file == path else f"  {path}: {error}"
    skipped = sorted(files.tree.skipped.items())
    if skipped:
        yield f"\nskipped, unless named ({len(skipped)})"
    yield from (f"  {path}: {why}" for path, why in skipped[:_MOST_SKIPPED])
    if len(skipped) > _MOST_SKIPPED:
        yield f"  ... and {len(skipped) - _MOST_SKIPPED} more, which --report FILE.json lists"
    if files.folders:
        yield f"\nheaders that no -I gave were found in {listed(sorted(files.folders))}"


def convert_tree(request: Request, output: str | None, diff: bool) -> bool:
    """The files are converted together, as one program. A first reading finds those that can take part."""
    if output and (output == "-" or (os.path.exists(output) and not os.path.isdir(output))):
        raise Error("bad-option", Span(output), "a folder needs a folder to go to; name one with -o")
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in request.paths]
    root = os.path.commonpath([os.path.realpath(folder) for folder in folders])
    if output and os.path.realpath(output) in (root, *map(os.path.realpath, folders)):
        raise Error("unwritable-output", Span(output), "cannot write over the inputs; name another folder")
    files = _Files(request, output or os.devnull)
    first = _read(files, request, replace(request.options, check=False))
    conversion = converted([files.sources[path] for path in _program(files, first)], request.options)
    tree, originals = mirrored(conversion.units, conversion.edits, root), originals_of(conversion)
    results = [
        (os.path.join(output, path) if output else tree.originals[path].name, tree.originals[path], content)
        for path, content in tree.files.items()
    ]
    written = {path: content for path, _, content in results} if output else {}
    headers = host_headers(conversion, results) if output else {}
    written |= headers
    copies = _copies(files.tree, root, output, tree.files.keys()) if output else {}
    copies = {destination: path for destination, path in copies.items() if destination not in headers}
    originals |= set(map(_location, (*files.tree.files, *files.tree.links)))
    targets = {path: os.path.realpath(path) for path in written} | {path: _location(path) for path in copies}
    for path in (path for path, target in targets.items() if target in originals):
        raise Error("unwritable-output", Span(path), "cannot write over this input; name another folder")
    changed = {os.path.realpath(text.name) for _, text, content in results if content != text.content}
    for path in first.unusable:
        for header in sorted(files.headers.get(path, set()) & changed)[:1]:
            message = f"it is left as it is, and may not build with the converted {os.path.basename(header)}"
            print(Diagnostic("warning", "does-not-compile", Span(path), message), file=sys.stderr)
    check_report_path(request.report, *written, *copies)
    for destination, path in copies.items():
        _copy(path, destination)
    if request.report:
        unusable = {"unusable": first.report()["unusable"], "headers": list(headers)}
        written[request.report] = report_content(request.report, conversion, unusable | _notes(files))
    write_all(written, make_folders=True)
    stream = sys.stderr if diff or request.report == "-" else sys.stdout
    is_complete = show(conversion, results if diff else [], stream)
    for line in _left_out(first, files):
        print(line, file=stream)
    return is_complete and not first.unusable


def _program(files: _Files, first: Tally) -> list[str]:
    """The files of kernels, and the C and C++ files that may launch those in CUDA or handle their buffers."""
    cuda = [path for path in first.roots if language_of(path) == "cuda"]
    headers = {header for path in cuda for header in files.headers[path]}
    others = [
        path
        for path in files.sources.keys() - {*files.tree.sources, *files.tree.skipped}
        if cuda and (files.tree.scan(path).mentions_cuda or files.headers[path] & headers)
    ]
    included = headers.union(*(files.headers[path] for path in others))
    return [*first.roots, *sorted(path for path in others if os.path.realpath(path) not in included)]


def _location(path: str) -> str:
    """Its real path, but that a link stands for itself."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _copies(tree: Tree, root: str, output: str, written: Collection[str]) -> dict[str, str]:
    """What else a build of the output may need, by destination."""
    kept = (path for path in (*tree.files, *tree.links) if os.path.islink(path) or os.path.isfile(path))
    places = {os.path.relpath(_location(path), root): path for path in kept}
    return {os.path.join(output, place): path for place, path in places.items() if place not in written}


def _copy(path: str, destination: str) -> None:
    with naming(destination):
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        if os.path.islink(destination):
            os.unlink(destination)
        if os.path.islink(path):
            Path(destination).unlink(missing_ok=True)
            os.symlink(os.readlink(path), destination)
        else:
            with replacing(Path(destination)) as temporary:
                shutil.copy2(path, temporary)
