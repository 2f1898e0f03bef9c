"""Reads the command line and runs a command."""

import argparse
import gc
import io
import math
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from halfconv import __version__
from halfconv.diagnostics import Error, Span
from halfconv.plan import CHOICES, Options
from halfconv.project import Source, language_of, options_for, sources_of

DONE, FINDING, UNUSABLE, SIGNALLED = 0, 1, 2, 128


USAGE = """halfconv IN... -o OUT [options]
       halfconv DIR --report [FILE.json] [options]
       halfconv analyze IN [options]
       halfconv run IN... [options] [-- ARGS]
       halfconv check IN... [options] [-- ARGS]
       halfconv tune IN... -o OUT [options] [-- ARGS]
       halfconv tune -o PLAN [options] -- OPENCL_PROGRAM [ARGS]
       halfconv run --plan PLAN [options] -- OPENCL_PROGRAM [ARGS]
       halfconv predict IN [--gpu NAME] [options]
       halfconv calibrate [options]"""


def _parser(command: str, description: str, compiler: str) -> argparse.ArgumentParser:
    """With the options that every command has."""
    parser = argparse.ArgumentParser(
        f"halfconv {command}".strip(), description=description, allow_abbrev=False
    )
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    inputs = "a source file" if command else "a source file (.cl is OpenCL), or a folder of them"
    add("inputs", metavar="IN", nargs=1 if command == "analyze" else "*", help=inputs)
    add("-I", dest="include_dirs", metavar="DIR", help="search DIR for headers", **repeated)
    add("-D", dest="defines", metavar="NAME[=VALUE]", help="define a macro", **repeated)
    add("-p", dest="database", metavar="PATH", help="take files and options from compile_commands.json")
    add("--extra-arg", dest="extra_args", metavar="ARG", help=f"pass ARG to {compiler}", **repeated)
    add("--arch", metavar="sm_NN", help="the architecture to parse and compile for")
    add("--device", choices=CHOICES["device"], default="auto", help="where kernels run")
    add("--tolerance", type=float, default=1e-2, help="the relative L2 error allowed per buffer (1e-2)")
    if command:
        add("--report", metavar="FILE.json", help="write the findings as JSON")
    if command not in ("run", "tune"):
        add("--storage", choices=CHOICES["storage"], default="half", help="the format of buffers")
        add("--narrow-double", action="store_true", help="narrow double buffers and arithmetic too")
        add("--arith", choices=CHOICES["arith"], default="auto", help="the format of arithmetic")
    if command != "run":
        add("--kernel", dest="kernels", metavar="NAME", help="only this kernel; may repeat", **repeated)
        add("--fast-math", action="store_true", help="allow approximate exp, tanh, division and their kin")
        add("--pack", choices=CHOICES["pack"], default="auto", help="when threads become the lanes of one")
        add("--memory", choices=CHOICES["memory"], default="auto", help="when memory access is rearranged")
    if command not in ("run", "predict"):
        add("--gpu", metavar="NAME", help="the GPU, or its profile, by whose predicted times to choose")
    if command in ("run", "check", "tune"):
        parser.usage = f"halfconv {command} IN... [options] [-- ARGS]"
        add("--timeout", type=_seconds, metavar="SECONDS", help="stop a program that runs for longer")
    return parser


def _seconds(word: str) -> float:
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a positive number of seconds")


def _count(word: str) -> int:
    if word.isdecimal() and int(word) > 0:
        return int(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a positive whole number")


def _sources(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Source]:
    if not arguments.inputs and not arguments.database:
        parser.error("the following arguments are required: IN")
    return sources_of(arguments.inputs, _options(arguments), arguments.database)


def _program_sources(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Source]:
    sources = _sources(parser, arguments)
    for path in (source.path for source in sources if language_of(source.path) == "opencl"):
        advice = (
            "`halfconv IN.cl -o OUT.cl` validates its kernels, and `halfconv.load` runs them on your data"
        )
        raise Error("bad-option", Span(path), f"`{parser.prog}` takes CUDA programs, not OpenCL; {advice}")
    return sources


# Each command is imported once it is chosen, so that `--help` and usage errors answer at once.
def _convert(words: list[str]) -> int:
    parser = _parser("", "Converts float CUDA and OpenCL kernels to packed half precision.", "clang")
    parser.usage = USAGE
    parser.epilog = "Exit status: 0 done; 1 a failed check, or a finding under --strict; 2 unusable input."
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help="the file to write; with several files, the folder")
    add("--plan", metavar="FILE", help="convert as this plan of `halfconv tune` says")
    add("--no-check", dest="check", action="store_false", help="neither compile nor validate")
    add("--strict", action="store_true", help="exit 1 if a kernel is kept or not validated")
    add("--diff", action="store_true", help="print the change as a unified diff")
    add("--replace", action="store_true", help="drop the originals of converted kernels")
    purpose = (
        "write the findings as JSON; for a folder, or with no FILE, print totals and why kernels are kept"
    )
    add("--report", metavar="FILE.json", nargs="?", const="", help=purpose)
    add(
        "-j",
        "--jobs",
        type=_count,
        metavar="N",
        help="how many files of a folder to read at once (all cores)",
    )
    add("--timeout", type=_seconds, default=600.0, metavar="SECONDS", help="for each file of a folder (600)")
    add("--version", action="version", version=f"halfconv {__version__}")
    arguments = parser.parse_intermixed_args(_joined(words))
    if not arguments.inputs and not arguments.database and os.path.isdir(arguments.report or ""):
        arguments.inputs, arguments.report = [arguments.report], ""  # As in `halfconv --report src`.
    has_folder, is_written = any(map(os.path.isdir, arguments.inputs)), arguments.output or arguments.diff
    sources = [] if has_folder else _sources(parser, arguments)
    if not is_written and arguments.report is None:
        parser.error("say where the result goes: -o OUT, --diff or --report [FILE.json]")
    if has_folder and arguments.plan:
        parser.error("a plan is for the files that were tuned; name those, and not their folder")
    if has_folder or (not arguments.plan and arguments.report == "" and not is_written):
        is_complete = _sweep(arguments.inputs or [source.path for source in sources], arguments)
    else:
        from halfconv.cli.convert import convert

        options = _options(arguments)
        is_complete = convert(
            sources, options, arguments.output, arguments.report, arguments.diff, arguments.plan
        )
    return FINDING if arguments.strict and not is_complete else DONE


def _sweep(paths: list[str], arguments: argparse.Namespace) -> bool:
    options = _options(arguments)
    from halfconv.cli.sweep import Request, convert_tree, sweep

    jobs = arguments.jobs or len(os.sched_getaffinity(0))
    request = Request(paths, options, arguments.database, jobs, arguments.timeout, arguments.report)
    if arguments.output or arguments.diff:
        return convert_tree(request, arguments.output, arguments.diff)
    return sweep(request)


def _analyze(words: list[str]) -> int:
    description = "Shows each access's pattern, alignment, coalescing and reuse at its source line."
    parser = _parser("analyze", description, "clang")
    parser.add_argument("--relations", action="store_true", help="also print each access as an isl relation")
    arguments = parser.parse_args(_joined(words))
    from halfconv.cli.analyze import analyze

    source = _sources(parser, arguments)[0]
    analyze(source, options_for(source.path, _options(arguments)), arguments.report, arguments.relations)
    return DONE


def _run(words: list[str]) -> int:
    parser = _parser("run", "Builds a program and runs it on a GPU or on the CPU device.", "nvcc")
    parser.add_argument("--profile", metavar="FILE.json", help="write each launch's counts (CPU device)")
    parser.add_argument("--plan", metavar="FILE", help="with no IN, run the OpenCL program after -- as tuned")
    own, programs = _split(words)
    arguments = parser.parse_intermixed_args(_joined(own))
    if arguments.plan:
        if arguments.inputs or arguments.database or arguments.profile or not programs:
            parser.error("--plan takes an OpenCL program after --, and no IN, -p or --profile")
        from halfconv.cli import tune_opencl

        given = _options(arguments), arguments.timeout, arguments.report
        return tune_opencl.run(programs, arguments.plan, *given)
    sources, options = _program_sources(parser, arguments), _options(arguments)
    from halfconv.cli.run import run

    return run(sources, options, programs, arguments.timeout, arguments.profile, arguments.report)


def _check(words: list[str]) -> int:
    parser = _parser("check", "Runs a program as it is and converted, and compares the results.", "nvcc")
    parser.add_argument("--plan", metavar="FILE", help="convert as this plan of `halfconv tune` says")
    own, programs = _split(words)
    arguments = parser.parse_intermixed_args(_joined(own))
    sources, options = _program_sources(parser, arguments), _options(arguments)
    from halfconv.cli.check import check

    return (
        DONE
        if check(sources, options, programs, arguments.timeout, arguments.report, arguments.plan)
        else FINDING
    )


def _tune(words: list[str]) -> int:
    parser = _parser(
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
    add("--plan", metavar="FILE", help="where the plan goes (beside OUT, as .plan.json)")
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
    own, programs = _split(words)
    arguments = parser.parse_intermixed_args(_joined(own))
    storages: list[Any] = [arguments.storage] if arguments.storage else ["half", "bfloat16", "float"]
    command = [] if arguments.inputs or arguments.database else programs  # An OpenCL program.
    arguments.storage, arguments.narrow_double = "half", not command
    try:
        first = [] if command else arguments.input or programs
        sets = [first] * bool(first or not arguments.args) + [shlex.split(one) for one in arguments.args]
    except ValueError as error:
        parser.error(f"--args: {error}")
    read = _sources if arguments.input else _program_sources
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

        tune_opencl.tune(command, _options(arguments), request)
    else:
        tune(sources, _options(arguments), request)
    return DONE


def _predict(words: list[str]) -> int:
    description = "Predicts the time, power and energy of each kernel, as it is and converted."
    parser = _parser("predict", description, "clang")
    add = parser.add_argument
    purpose = "a GPU or a profile's path; may repeat (your own profiles, or else every bundled one)"
    add("--gpu", dest="gpus", metavar="NAME", action="append", default=[], help=purpose)
    add("--clocks", action="store_true", help="sweep core and memory clocks, and mark the least energy")
    add("--recorded", metavar="FILE.json", help="take sizes from a file of `run --profile`")
    purpose = "take counts and times from nvprof or Nsight Compute; may repeat"
    add("--counters", metavar="FILE.csv", action="append", default=[], help=purpose)
    purpose = "the measured time of an original kernel on that GPU; may repeat"
    add("--time", metavar="[KERNEL=]SECONDS", type=_time, action="append", default=[], help=purpose)
    arguments = parser.parse_intermixed_args(_joined(words))
    arguments.gpu, arguments.check = next(iter(arguments.gpus), None), False
    is_alone = arguments.counters and not arguments.inputs and not arguments.database
    sources = [] if is_alone else _sources(parser, arguments)
    from halfconv.cli.predict import Request, predict

    given = arguments.recorded, arguments.counters, dict(arguments.time), arguments.clocks
    predict(Request(sources, _options(arguments), arguments.gpus, *given), arguments.report)
    return DONE


def _time(word: str) -> tuple[str, float]:
    kernel, _, seconds = word.rpartition("=")
    return kernel, _seconds(seconds)


def _calibrate(words: list[str]) -> int:
    description = "Measures this machine's GPU or OpenCL device, and saves its profile for `predict`."
    parser = argparse.ArgumentParser("halfconv calibrate", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--device", choices=CHOICES["device"], default="auto", help="a GPU if there is one, or else a CPU")
    add("--language", choices=CHOICES["language"], help="CUDA if it has a GPU, or else OpenCL")
    add("--name", help="what `--gpu` is to call it (the device's own name)")
    add("-o", "--output", metavar="FILE.json", help="where to save the profile (your data folder)")
    add("--quick", action="store_true", help="measure fewer kernels at smaller sizes")
    add("--report", metavar="FILE.json", help="write every measurement as JSON")
    arguments = parser.parse_args(words)
    from halfconv.cli.calibrate import calibrate

    calibrate(**vars(arguments))
    return DONE


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """halfconv's own words, and those for the user's program."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def _joined(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--extra-arg -std=c++20` for an option."""
    rest = iter(words)
    return [f"{word}={next(rest, '')}" if word in ("--extra-arg", "--args") else word for word in rest]


def _options(arguments: argparse.Namespace) -> Options:
    given: dict[str, Any] = {}
    for field in fields(Options):
        value = getattr(arguments, field.name, field.default)
        given[field.name] = tuple(value) if isinstance(value, list) else value
    return Options(**given)


def _dispatch(words: list[str]) -> int:
    commands = {
        "analyze": _analyze,
        "run": _run,
        "check": _check,
        "tune": _tune,
        "predict": _predict,
        "calibrate": _calibrate,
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
