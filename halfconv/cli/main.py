"""Reads the command line and runs a command."""

import argparse
import gc
import io
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halfconv.cli.arguments import (
    add_reading_options,
    command_parser,
    conversion_parser,
    joined,
    json_path,
    options_in,
    program_sources_in,
    report_path,
    seconds,
    sources_in,
    split,
)
from halfconv.cli.output import DONE, FINDING, SIGNALLED, UNUSABLE, is_page
from halfconv.diagnostics import Error
from halfconv.plan import CHOICES
from halfconv.project import options_for


# Each command is imported once it is chosen, so that `--help` and usage errors answer at once.
def _convert(words: list[str]) -> int:
    parser = conversion_parser()
    arguments = parser.parse_intermixed_args(joined(words))
    if arguments.cmake_dir:
        print(Path(__file__).parents[1] / "integrations" / "cmake")
        return DONE
    if not arguments.inputs and not arguments.database and os.path.isdir(arguments.report or ""):
        arguments.inputs, arguments.report = [arguments.report], ""  # As in `halfconv --report src`.
    has_folder = any(map(os.path.isdir, arguments.inputs))
    is_written = arguments.output or arguments.outputs or arguments.diff
    sources = [] if has_folder else sources_in(parser, arguments)
    if not is_written and arguments.report is None:
        parser.error("say where the result goes: -o OUT, --diff or --report [FILE]")
    if has_folder and arguments.plan:
        parser.error("a plan is for the files that were tuned; name those, and not their folder")
    if has_folder and (arguments.outputs or arguments.depfile):
        parser.error("--outputs and --depfile are for files; name those, and not their folder")
    if has_folder and not is_written and is_page(arguments.report):
        parser.error("a page shows one program; name its files, or convert the folder with -o")
    if arguments.depfile and (arguments.output or "-") == "-" and not arguments.outputs:
        parser.error("--depfile needs a file to be written; name one with -o")
    if has_folder or (not arguments.plan and arguments.report == "" and not is_written):
        is_complete = _sweep(arguments.inputs or [source.path for source in sources], arguments)
    else:
        from halfconv.cli.convert import convert, request_in

        is_complete = convert(request_in(arguments, sources))
    return FINDING if arguments.strict and not is_complete else DONE


def _sweep(paths: list[str], arguments: argparse.Namespace) -> bool:
    options = options_in(arguments)
    from halfconv.cli.sweep import Request, convert_tree, sweep

    jobs = arguments.jobs or len(os.sched_getaffinity(0))
    request = Request(paths, options, arguments.database, jobs, arguments.timeout, arguments.report)
    if arguments.output or arguments.diff:
        return convert_tree(request, arguments.output, arguments.diff)
    return sweep(request)


def _analyze(words: list[str]) -> int:
    description = "Shows each access's pattern, alignment, coalescing and reuse at its source line."
    parser = command_parser("analyze", description, "clang")
    parser.add_argument("--relations", action="store_true", help="also print each access as an isl relation")
    arguments = parser.parse_args(joined(words))
    from halfconv.cli.analyze import analyze

    source = sources_in(parser, arguments)[0]
    analyze(source, options_for(source.path, options_in(arguments)), arguments.report, arguments.relations)
    return DONE


def _run(words: list[str]) -> int:
    parser = command_parser("run", "Builds a program and runs it on a GPU or on the CPU device.", "nvcc")
    parser.add_argument(
        "--profile", metavar="FILE.json", type=report_path, help="write each launch's counts (CPU device)"
    )
    parser.add_argument("--plan", metavar="FILE", help="with no IN, run the OpenCL program after -- as tuned")
    own, programs = split(words)
    arguments = parser.parse_intermixed_args(joined(own))
    if arguments.plan:
        if arguments.inputs or arguments.database or arguments.profile or not programs:
            parser.error("--plan takes an OpenCL program after --, and no IN, -p or --profile")
        from halfconv.cli import tune_opencl

        given = options_in(arguments), arguments.timeout, arguments.report
        return tune_opencl.run(programs, arguments.plan, *given)
    sources, options = program_sources_in(parser, arguments), options_in(arguments)
    from halfconv.cli.run import run

    return run(sources, options, programs, arguments.timeout, arguments.profile, arguments.report)


def _check(words: list[str]) -> int:
    parser = command_parser(
        "check", "Runs a program as it is and converted, and compares the results.", "nvcc"
    )
    parser.add_argument("--plan", metavar="FILE", help="convert as this plan of `halfconv tune` says")
    own, programs = split(words)
    arguments = parser.parse_intermixed_args(joined(own))
    sources, options = program_sources_in(parser, arguments), options_in(arguments)
    from halfconv.cli.check import check

    return (
        DONE
        if check(sources, options, programs, arguments.timeout, arguments.report, arguments.plan)
        else FINDING
    )


def _tune(words: list[str]) -> int:
    parser = command_parser(
        "tune", "Finds the fastest conversion that stays within a tolerance on your data.", "nvcc"
    )
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add(
        "-o",
        "--output",
        metavar="OUT",
        required=True,
        help="the file to write; with several files, the folder",
    )
    add("--plan", metavar="FILE", type=report_path, help="where the plan goes (beside OUT, as .plan.json)")
    add(
        "--args",
        metavar="'ARGS'",
        help="one more set of arguments or inputs; the last set is held back",
        **repeated,
    )
    add(
        "--input",
        metavar="NAME=VALUE",
        help="tune one kernel: a .npy file or a number for each parameter",
        **repeated,
    )
    add("--storage", choices=CHOICES["storage"], help="try only this format (each)")
    add("--metric", choices=("l2", "mean", "worst"), default="l2", help="what --tolerance limits")
    add("--compare", metavar="COMMAND", help="your own metric: it takes two folders, and prints the error")
    own, programs = split(words)
    arguments = parser.parse_intermixed_args(joined(own))
    storages: list[Any] = [arguments.storage] if arguments.storage else ["half", "bfloat16", "float"]
    command = [] if arguments.inputs or arguments.database else programs  # An OpenCL program.
    arguments.storage, arguments.narrow_double = "half", not command
    try:
        first = [] if command else arguments.input or programs
        sets = [first] * bool(first or not arguments.args) + [shlex.split(one) for one in arguments.args]
    except ValueError as error:
        parser.error(f"--args: {error}")
    read = sources_in if arguments.input else program_sources_in
    sources = [] if command else read(parser, arguments)
    from halfconv.cli.tune import Request, tune
    from halfconv.tune.quality import Metric

    metric, paths = (
        Metric(arguments.metric, arguments.compare),
        (arguments.output, arguments.plan, arguments.report),
    )
    request = Request(sets, bool(arguments.input), storages, metric, arguments.timeout, *paths)
    if command:
        from halfconv.cli import tune_opencl

        tune_opencl.tune(command, options_in(arguments), request)
    else:
        tune(sources, options_in(arguments), request)
    return DONE


def _predict(words: list[str]) -> int:
    description = "Predicts the time, power and energy of each kernel, as it is and converted."
    parser = command_parser("predict", description, "clang")
    add = parser.add_argument
    purpose = "a GPU or a profile's path; may repeat (your own profiles, or else every bundled one)"
    add("--gpu", dest="gpus", metavar="NAME", action="append", default=[], help=purpose)
    add("--clocks", action="store_true", help="sweep core and memory clocks, and mark the least energy")
    add("--recorded", metavar="FILE.json", help="take sizes from a file of `run --profile`")
    purpose = "take counts and times from nvprof or Nsight Compute; may repeat"
    add("--counters", metavar="FILE.csv", action="append", default=[], help=purpose)
    purpose = "the measured time of an original kernel on that GPU; may repeat"
    add("--time", metavar="[KERNEL=]SECONDS", type=_time, action="append", default=[], help=purpose)
    arguments = parser.parse_intermixed_args(joined(words))
    arguments.gpu, arguments.check = next(iter(arguments.gpus), None), False
    is_alone = arguments.counters and not arguments.inputs and not arguments.database
    sources = [] if is_alone else sources_in(parser, arguments)
    from halfconv.cli.predict import Request, predict

    given = arguments.recorded, arguments.counters, dict(arguments.time), arguments.clocks
    predict(Request(sources, options_in(arguments), arguments.gpus, *given), arguments.report)
    return DONE


def _time(word: str) -> tuple[str, float]:
    kernel, _, time = word.rpartition("=")
    return kernel, seconds(time)


def _calibrate(words: list[str]) -> int:
    description = "Measures this machine's GPU or OpenCL device, and saves its profile for `predict`."
    parser = argparse.ArgumentParser("halfconv calibrate", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--device", choices=CHOICES["device"], default="auto", help="a GPU if there is one, or else a CPU")
    add("--language", choices=CHOICES["language"], help="CUDA if it has a GPU, or else OpenCL")
    add("--name", help="what `--gpu` is to call it (the device's own name)")
    add("-o", "--output", metavar="FILE.json", help="where to save the profile (your data folder)")
    add("--quick", action="store_true", help="measure fewer kernels at smaller sizes")
    add("--report", metavar="FILE.json", type=json_path, help="write every measurement as JSON")
    arguments = parser.parse_args(words)
    from halfconv.cli.calibrate import calibrate

    calibrate(**vars(arguments))
    return DONE


def _lint(words: list[str]) -> int:
    description = "Finds uncoalesced accesses, and the hazards of hand-written half code."
    parser = argparse.ArgumentParser("halfconv lint", description=description, allow_abbrev=False)
    parser.epilog = "Exit status: 0 no finding; 1 a finding; 2 a file cannot be used."
    add = parser.add_argument
    add("inputs", metavar="FILE", nargs="*", help="a source file (.cl is OpenCL), or a folder of them")
    add_reading_options(parser, "clang")
    add("--ignore", metavar="RULE", action="append", default=[], help="leave out this rule; may repeat")
    add("--format", choices=("text", "sarif"), help="text, unless -o names a .sarif file")
    add("-o", "--output", metavar="FILE", type=report_path, help="write the findings there")
    add("--report", metavar="FILE.json", type=json_path, help="also write them as JSON, or to a .sarif file")
    add("--device", choices=CHOICES["device"], default="auto", help=argparse.SUPPRESS)  # Nothing is run.
    arguments = parser.parse_intermixed_args(joined(words))
    if not arguments.inputs and not arguments.database:
        parser.error("the following arguments are required: FILE")
    from halfconv.cli.lint import lint

    destinations = arguments.format, arguments.output, arguments.report
    return lint(arguments.inputs, options_in(arguments), arguments.database, arguments.ignore, *destinations)


def _fresh(words: list[str]) -> int:
    description = (
        "Tests that converted files are what their sources and plans give: the [[outputs]] of each "
        "halfconv.toml, or the output of the conversion that is named."
    )
    usage = "halfconv fresh [--update] [IN... -o OUT [options]]"
    parser = argparse.ArgumentParser("halfconv fresh", usage, description, allow_abbrev=False)
    parser.epilog = "Exit status: 0 all are fresh; 1 one is not; 2 unusable input."
    parser.add_argument("--update", action="store_true", help="write those that are not")
    arguments, conversion = parser.parse_known_args(joined(words))
    from halfconv.cli.fresh import fresh

    return DONE if fresh(conversion, arguments.update) else FINDING


def _dispatch(words: list[str]) -> int:
    commands = {
        "analyze": _analyze,
        "run": _run,
        "check": _check,
        "tune": _tune,
        "predict": _predict,
        "calibrate": _calibrate,
        "lint": _lint,
        "fresh": _fresh,
    }
    command = commands.get(words[0] if words else "")
    return command(words[1:]) if command else _convert(words)


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(200_000)  # A short run frees little, and looking for it takes a fifth of the time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except Error as error:
        print(error, file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt as stop:
        return SIGNALLED + getattr(stop, "signal", signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again at exit.
        return DONE
    return status
