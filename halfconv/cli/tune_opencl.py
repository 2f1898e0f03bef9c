"""`halfconv tune -o PLAN -- COMMAND` and `halfconv run --plan PLAN -- COMMAND`, for OpenCL programs."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields

from halfconv.choices import NOTHING
from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.cli.run import check_output, report_of_ending, workplace
from halfconv.cli.trials import report_content, report_of, summary
from halfconv.cli.tune import Request, progress
from halfconv.diagnostics import Diagnostic, Error, Span
from halfconv.interposing.replaying import Replay
from halfconv.interposing.running import NOT_LOADED, Interposer, Mode
from halfconv.interposing.trace import Trace
from halfconv.plan import Options
from halfconv.plan_file import PlanFile, Settings, read_plan
from halfconv.tune.opencl import Command, Interposed
from halfconv.tune.session import tuned

_AGAIN = "run `halfconv tune` again"


def tune(words: Sequence[str], options: Options, request: Request) -> None:
    """Each of the request's sets follows `words`."""
    output, report = request.output, request.report
    _check_options(options)
    if request.plan or request.has_inputs:
        raise Error("bad-option", None, "with no IN, -o names the plan, and --plan and --input do not apply")
    check_report_path(report, output)
    _check_outputs([output, report], [*words, *(word for one in request.sets for word in one)])
    with workplace() as folder:
        command = Command(words, options, folder, request.timeout)
        given = request.sets, request.storages, options.tolerance, progress
        result = tuned(lambda sets: Interposed(command, sets, request.metric), *given)
        subject = result.trials.subject
        assert isinstance(subject, Interposed)
        lines = [f"on {subject.device}:"] * bool(subject.device)
        lines += summary(result, request.metric, options.profile)
        findings = report_of(result, request.metric, None) | {"device_name": subject.device}
    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    subjects = tuple(dict.fromkeys(command.subjects.values()))
    plan = PlanFile(choices := result.winner.choices if result.winner else NOTHING, settings, subjects)
    conversions = [command.converted(build, choices) for build in command.subjects]
    reports = {report: report_content(report, findings, conversions)} if report else {}
    write_all({output: plan.as_json()} | reports)
    use = "replay it with `halfconv run --plan`" if result.winner else "it changes nothing"
    stream = sys.stderr if "-" in (output, report) else sys.stdout
    print("\n".join([*lines, f"the plan is in {output}; {use}"]), file=stream)


def run(words: Sequence[str], path: str, options: Options, timeout: float | None, report: str | None) -> int:
    _check_options(options)
    _check_outputs([report], [path, *words])
    plan = read_plan(path)
    if any(len(one.digest.split()) != 2 for one in plan.subjects) or _narrows_doubles(plan):
        message = "this plan is for source files; convert them with `halfconv IN -o OUT --plan`"
        raise Error("bad-plan", Span(path), message)
    replay = Replay(plan)
    with workplace() as folder:
        interposer = Interposer(folder, options.device)
        done = interposer.run(words, Mode.PLAIN, plan.choices, replay.answer, timeout=timeout)
    trace, ending = done.trace, done.ending
    changes = [replay.causes[one] for one in trace.used if one in replay.causes]
    if trace.stale:
        causes = ", and ".join([*changes[-1:], trace.stale])
        raise Error(
            "stale-plan", Span(path), f"the program was stopped, for the plan is stale: {causes}; {_AGAIN}"
        )
    said = list(_warnings(trace, changes, path)) if plan.choices.kernels else []
    said += [ending.failure] if ending.failure and ending.signal != "SIGPIPE" else []
    for diagnostic in said:
        print(diagnostic, file=sys.stderr)
    if report:
        write_all({report: as_json(report_of_ending(ending, next(iter(trace.devices), "none"), said))})
    return ending.status


def _narrows_doubles(plan: PlanFile) -> bool:
    return any(one.is_narrowed and one.original != "float" for one in plan.choices.buffers)


def _warnings(trace: Trace, changes: Sequence[str], path: str) -> Iterator[Diagnostic]:
    if not trace.processes:
        yield Diagnostic("warning", "not-interposed", None, f"the plan had no effect, because {NOT_LOADED}")
    for cause in dict.fromkeys(filter(None, [*changes, trace.failed, trace.obstacle])):
        message = f"original kernels ran, for the plan is stale: {cause}; {_AGAIN}"
        yield Diagnostic("warning", "stale-plan", Span(path), message)


def _check_options(options: Options) -> None:
    if options.defines or options.include_dirs or options.extra_args:
        message = "-D, -I and --extra-arg need an IN; an OpenCL program gives its own to clBuildProgram"
        raise Error("bad-option", None, message)


def _check_outputs(paths: Sequence[str | None], words: Sequence[str]) -> None:
    """`words` may name the program, its script and its data."""
    named = {os.path.realpath(shutil.which(word) or word) for word in words}
    for path in filter(None, paths):
        check_output(path, [])
        if os.path.isfile(path) and os.path.realpath(path) in named:
            raise Error("bad-option", Span(path), "the command uses this file; name another to write")
