"""`halfconv run`: builds a program and runs it, passing on its output and exit status."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.diagnostics import Diagnostic, Error, Span
from halfconv.plan import Options
from halfconv.programs import process
from halfconv.programs.build import build, resolve_device
from halfconv.project import Source


def run(
    sources: list[Source],
    options: Options,
    arguments: list[str],
    timeout: float | None,
    profile: str | None,
    report: str | None,
) -> int:
    check_output(profile, sources)
    check_output(report, sources)
    if profile and report and Path(profile).resolve() == Path(report).resolve():
        raise Error("bad-option", Span(report), "--profile and --report name the same file; name two")
    if profile and options.device == "gpu":
        raise Error("bad-option", None, "--profile counts on the CPU device, not on a GPU; use --device cpu")
    device = "cpu" if profile else resolve_device(options.device)
    with workplace() as folder:
        executable = build(sources, folder, device, arch=options.arch)
        ending = process.run(executable, arguments, timeout=timeout, profile=bool(profile))
    if ending.failure and ending.signal != "SIGPIPE":  # As in a shell, `| head` is no crash.
        print(ending.failure, file=sys.stderr)
    outputs = {}
    if profile:
        outputs[profile] = as_json({"format": 1, "launches": ending.launches})
    if report:
        outputs[report] = as_json(report_of_ending(ending, device, [*ending.problems, ending.failure]))
    write_all(outputs)
    return ending.status


@contextmanager
def workplace() -> Iterator[Path]:
    """A temporary folder. A signal cleans up, and then exits as a shell would."""
    try:
        with process.terminable(), process.scratch() as folder:
            yield folder
    except process.Terminated as stop:
        message = f"interrupted by {stop.signal.name}; the build or program was stopped"
        print(Diagnostic("error", "interrupted", None, message), file=sys.stderr)
        sys.exit(128 + stop.signal)


def check_output(path: str | None, sources: list[Source]) -> None:
    """Now, and not after a long run."""
    check_report_path(path, *(source.path for source in sources))
    if not path or path == "-":
        return
    if os.path.isdir(path):
        raise Error("unwritable-output", Span(path), "cannot write it: it is a folder; name a file")
    if not os.path.exists(path) and not os.access(Path(path).resolve().parent, os.W_OK):
        raise Error("unwritable-output", Span(path), "cannot write it: its folder is missing or read-only")


def report_of_ending(
    ending: process.Ending, device: str, said: Iterable[Diagnostic | None]
) -> dict[str, object]:
    problems = filter(None, said)
    return {
        "format": 1,
        "status": ending.status,
        "device": device,
        "seconds": ending.seconds,
        "signal": ending.signal,
        "timed_out": ending.timed_out,
        "diagnostics": [
            {"severity": one.severity, "name": one.name, "message": one.message} for one in problems
        ],
    }
