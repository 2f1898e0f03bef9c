"""`halfconv tune IN... -o OUT`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from halfconv.choices import NOTHING
from halfconv.cli.convert import files_of, is_for_folder
from halfconv.cli.output import check_report_path, is_stream, write_all
from halfconv.cli.run import check_output, workplace
from halfconv.cli.trials import report_content, report_of, said_of_trial, summary
from halfconv.conversion import Conversion
from halfconv.diagnostics import Error
from halfconv.plan import Options
from halfconv.plan_file import plan_of
from halfconv.project import Source
from halfconv.tune.arrays import Arrays, KernelFile
from halfconv.tune.program import Profiled, Program
from halfconv.tune.quality import Metric
from halfconv.tune.search import Storage
from halfconv.tune.session import Sets, Tuned, tuned
from halfconv.tune.trials import Trial


@dataclass(frozen=True)
class Request:
    sets: Sets  # Of the program's arguments, or of a kernel's inputs.
    has_inputs: bool
    storages: Sequence[Storage]
    metric: Metric
    timeout: float | None
    output: str
    plan: str | None
    report: str | None


def tune(sources: Sequence[Source], options: Options, request: Request) -> None:
    output, report = request.output, request.report
    is_folder = is_for_folder(sources, output)
    beside = (
        os.path.join(output, "halfconv.plan.json")
        if is_folder
        else f"{os.path.splitext(output)[0]}.plan.json"
    )
    plan = request.plan or (None if is_stream(output) and not is_folder else beside)
    for path in (request.plan, report, None if is_folder else output):
        check_output(path, [] if path == output else list(sources))
    check_report_path(report, output, plan)
    check_report_path(plan, output)
    if any(Path(output).resolve() == Path(source.path).resolve() for source in sources):
        raise Error("bad-option", None, "the plan is for the original, which OUT would replace; name another")
    for path in (output, plan, report):
        check_report_path(
            path, *filter(os.path.isfile, (word.rpartition("=")[2] for one in request.sets for word in one))
        )
    stream = sys.stderr if "-" in (output, report, plan) else sys.stdout
    result, conversion = _tuned(sources, options, request)
    files = files_of(conversion, output, is_folder)
    files |= {plan: plan_of(conversion.options, sources, conversion.units).as_json()} if plan else {}
    findings = report_of(result, request.metric, conversion) if report else {}
    files |= {report: report_content(report, findings, [conversion])} if report else {}
    write_all(files, make_folders=is_folder)
    print("\n".join(summary(result, request.metric, options.profile)), file=stream)
    if plan:
        print(f"the plan is in {plan}; replay it with --plan", file=stream)


def progress(trial: Trial) -> None:
    print(f"tried {said_of_trial(trial)}", file=sys.stderr, flush=True)


def _tuned(sources: Sequence[Source], options: Options, request: Request) -> tuple[Tuned, Conversion]:
    given = request.sets, request.storages, options.tolerance, progress
    if request.has_inputs:
        file = KernelFile(sources, options)
        result = tuned(lambda sets: Arrays(file, sets, request.metric), *given)
        return result, file.converted(result.winner.choices if result.winner else NOTHING)
    with workplace() as folder:
        profiled = Profiled(sources, options, folder, request.timeout)
        if not any(one.original == "double" for one in profiled.plain.buffers):
            profiled.options = replace(options, narrow_double=False)
        result = tuned(lambda sets: Program(profiled, sets, request.metric), *given)
    return result, profiled.converted(result.winner.choices if result.winner else NOTHING)
