"""The options that commands share, and those of a conversion."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from halfconv import __version__
from halfconv.cli.output import is_page
from halfconv.diagnostics import Error, Span
from halfconv.plan import CHOICES, Options
from halfconv.project import Source, language_of, sources_of

USAGE = """halfconv IN... -o OUT [options]
       halfconv DIR --report [FILE.json] [options]
       halfconv analyze IN [options]
       halfconv run IN... [options] [-- ARGS]
       halfconv check IN... [options] [-- ARGS]
       halfconv tune IN... -o OUT [options] [-- ARGS]
       halfconv tune -o PLAN [options] -- OPENCL_PROGRAM [ARGS]
       halfconv run --plan PLAN [options] -- OPENCL_PROGRAM [ARGS]
       halfconv predict IN [--gpu NAME] [options]
       halfconv calibrate [options]
       halfconv lint FILE... [options]
       halfconv fresh [--update] [IN... -o OUT [options]]"""


def command_parser(command: str, description: str, compiler: str) -> argparse.ArgumentParser:
    """With the options that every command has."""
    parser = argparse.ArgumentParser(
        f"halfconv {command}".strip(), description=description, allow_abbrev=False
    )
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    inputs = "a source file" if command else "a source file (.cl is OpenCL), or a folder of them"
    add("inputs", metavar="IN", nargs=1 if command == "analyze" else "*", help=inputs)
    add_reading_options(parser, compiler)
    add("--device", choices=CHOICES["device"], default="auto", help="where kernels run")
    add("--tolerance", type=float, default=1e-2, help="the relative L2 error allowed per buffer (1e-2)")
    if command in ("check", "tune"):
        add(
            "--report",
            metavar="FILE",
            type=report_path,
            help="write the findings as JSON, or as a page if FILE ends in .html",
        )
    elif command:
        add("--report", metavar="FILE.json", type=json_path, help="write the findings as JSON")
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
        add("--timeout", type=seconds, metavar="SECONDS", help="stop a program that runs for longer")
    return parser


def add_reading_options(parser: argparse.ArgumentParser, compiler: str) -> None:
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("-I", dest="include_dirs", metavar="DIR", help="search DIR for headers", **repeated)
    add("-D", dest="defines", metavar="NAME[=VALUE]", help="define a macro", **repeated)
    add("-p", dest="database", metavar="PATH", help="take files and options from compile_commands.json")
    add("--extra-arg", dest="extra_args", metavar="ARG", help=f"pass ARG to {compiler}", **repeated)
    add("--arch", metavar="sm_NN", help="the architecture to parse and compile for")


def report_path(word: str) -> str:
    """A slip of the hand must not cost a header, which no command line names."""
    if os.path.isfile(word) and re.search(
        r"\.(cu|cuh|cl|c|cc|cpp|cxx|h|hh|hpp|hxx|inc|inl|py|npy|toml)$", word
    ):
        raise Error("bad-option", Span(word), "this would overwrite a source file; name another")
    return word


def json_path(word: str) -> str:
    if is_page(word):
        raise argparse.ArgumentTypeError(
            "a page is written by `halfconv IN`, `check` and `tune`; name a .json"
        )
    return report_path(word)


def seconds(word: str) -> float:
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a positive number of seconds")


def _count(word: str) -> int:
    if word.isdecimal() and int(word) > 0:
        return int(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a positive whole number")


def sources_in(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Source]:
    if not arguments.inputs and not arguments.database:
        parser.error("the following arguments are required: IN")
    outputs = [
        path.removesuffix(".new") for path in getattr(arguments, "outputs", ())
    ]  # As CMake stages them.
    return sources_of(arguments.inputs, options_in(arguments), arguments.database, outputs)


def program_sources_in(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Source]:
    sources = sources_in(parser, arguments)
    for path in (source.path for source in sources if language_of(source.path) == "opencl"):
        advice = (
            "`halfconv IN.cl -o OUT.cl` validates its kernels, and `halfconv.load` runs them on your data"
        )
        raise Error("bad-option", Span(path), f"`{parser.prog}` takes CUDA programs, not OpenCL; {advice}")
    return sources


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """halfconv's own words, and those for the user's program."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def joined(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--extra-arg -std=c++20` for an option."""
    rest = iter(words)
    return [f"{word}={next(rest, '')}" if word in ("--extra-arg", "--args") else word for word in rest]


def options_in(arguments: argparse.Namespace) -> Options:
    given: dict[str, Any] = {}
    for field in fields(Options):
        value = getattr(arguments, field.name, field.default)
        given[field.name] = tuple(value) if isinstance(value, list) else value
    return Options(**given)


def conversion_parser() -> argparse.ArgumentParser:
    parser = command_parser("", "Converts float CUDA and OpenCL kernels to packed half precision.", "clang")
    parser.usage = USAGE
    parser.epilog = "Exit status: 0 done; 1 a failed check, or a finding under --strict; 2 unusable input."
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help="the file to write; with several files, the folder")
    purpose = "in place of -o, a file for each IN, which finds its headers from where it is"
    add("--outputs", metavar="OUT", nargs="+", default=[], help=purpose)
    add("--partial", action="store_true", help="the program has other files, which stay as they are")
    add("--depfile", metavar="FILE", help="list the files that were read, for Make or Ninja")
    add("--plan", metavar="FILE", help="convert as this plan of `halfconv tune` says")
    add("--no-check", dest="check", action="store_false", help="neither compile nor validate")
    add("--strict", action="store_true", help="exit 1 if a kernel is kept or not validated")
    add("--diff", action="store_true", help="print the change as a unified diff")
    add("--replace", action="store_true", help="drop the originals of converted kernels")
    purpose = "write the findings as JSON, or as a page if FILE ends in .html"
    purpose += "; for a folder, or with no FILE, print totals and why kernels are kept"
    add("--report", metavar="FILE", type=report_path, nargs="?", const="", help=purpose)
    add(
        "-j",
        "--jobs",
        type=_count,
        metavar="N",
        help="how many files of a folder to read at once (all cores)",
    )
    add("--timeout", type=seconds, default=600.0, metavar="SECONDS", help="for each file of a folder (600)")
    add("--cmake-dir", action="store_true", help="print the folder of the CMake package")
    add("--version", action="version", version=f"halfconv {__version__}")
    return parser
