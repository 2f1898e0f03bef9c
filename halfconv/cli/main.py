"""Reads the command line and runs a command."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from halfconv import __version__
from halfconv.diagnostics import Error
from halfconv.plan import CHOICES, Options

DONE, FINDING, UNUSABLE, INTERRUPTED = 0, 1, 2, 130


def _shared_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help="a CUDA source file")
    add("-I", dest="include_dirs", metavar="DIR", action="append", default=[], help="search DIR for headers")
    add("-D", dest="defines", metavar="NAME[=VALUE]", action="append", default=[], help="define a macro")
    add(
        "--extra-arg", dest="extra_args", metavar="ARG", action="append", default=[], help="pass ARG to clang"
    )
    add("--arch", metavar="sm_NN", help="the architecture to parse and compile for")
    add(
        "--kernel",
        dest="kernels",
        metavar="NAME",
        action="append",
        default=[],
        help="only this kernel; may repeat",
    )
    add("--report", metavar="FILE.json", help="write the findings as JSON")
    add("--device", choices=CHOICES["device"], default="auto", help="where to validate")
    add(
        "--tolerance",
        type=float,
        default=1e-2,
        help="the relative L2 error allowed per buffer (default 1e-2)",
    )
    add("--storage", choices=CHOICES["storage"], default="half", help="the format of buffers")
    add("--arith", choices=CHOICES["arith"], default="auto", help="the format of arithmetic")
    add("--pack", choices=CHOICES["pack"], default="auto", help="when threads become the lanes of one")


def _conversion_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "halfconv",
        usage="halfconv IN -o OUT [options]\n       halfconv analyze IN [options]",
        description="Converts float CUDA kernels to packed half precision, and validates them.",
        epilog="Exit status: 0 done; 1 a kept or unvalidated kernel under --strict; 2 unusable input.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help="the file to write")
    _shared_options(parser)
    add("--no-check", dest="check", action="store_false", help="neither compile nor validate")
    add("--strict", action="store_true", help="exit 1 if a kernel is kept or not validated")
    add("--diff", action="store_true", help="print the change as a unified diff")
    add("--replace", action="store_true", help="drop the originals of converted kernels")
    add("--version", action="version", version=f"halfconv {__version__}")
    return parser


def _analysis_parser() -> argparse.ArgumentParser:
    description = "Shows each access's pattern, alignment, coalescing and reuse at its source line."
    parser = argparse.ArgumentParser("halfconv analyze", description=description, allow_abbrev=False)
    _shared_options(parser)
    parser.add_argument("--relations", action="store_true", help="also print each access as an isl relation")
    return parser


def _joined(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--extra-arg -std=c++20` for an option."""
    rest = iter(words)
    return [f"{word}={next(rest, '')}" if word == "--extra-arg" else word for word in rest]


def _options(arguments: argparse.Namespace) -> Options:
    given: dict[str, Any] = {}
    for field in fields(Options):
        value = getattr(arguments, field.name, field.default)
        given[field.name] = tuple(value) if isinstance(value, list) else value
    return Options(**given)


def _run(words: list[str]) -> int:
    # Each command is imported once it is chosen, so that `--help` and usage errors answer at once.
    if words[:1] == ["analyze"]:
        arguments = _analysis_parser().parse_args(words[1:])
        from halfconv.cli.analyze import analyze

        analyze(arguments.input, _options(arguments), arguments.report, arguments.relations)
        return DONE
    parser = _conversion_parser()
    arguments = parser.parse_args(words)
    if not (arguments.output or arguments.diff or arguments.report):
        parser.error("say where the result goes: -o OUT, --diff or --report FILE.json")
    from halfconv.cli.convert import convert

    is_complete = convert(
        arguments.input, _options(arguments), arguments.output, arguments.report, arguments.diff
    )
    return FINDING if arguments.strict and not is_complete else DONE


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(200_000)  # A short run frees little, and looking for it takes a fifth of the time.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        status = _run(_joined(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except Error as error:
        print(error, file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again at exit.
        return DONE
    return status
