"""Reads, from a command line of nvcc or a host compiler, the options that change what a file means."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_NVCC = {
    "--include-path": "-I",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--std": "-std",
    "--options-file": "@",
    "-optf": "@",
    "--compiler-options": "-Xcompiler",
    "--relocatable-device-code": "-rdc",
}
_JOINED = "-I", "-D", "-U", "-isystem", "-iquote", "-idirafter", "-include", "-imacros", "@"
# Each of these takes a value that may look like an option.
_FOR_OTHER_TOOLS = re.compile(r"-X\w+|--\w+-options|--run-args|-M[FTQ]|-o")
_SWITCHES = re.compile(
    r"--?(expt-relaxed-constexpr|(expt-)?extended-lambda|use_fast_math)"
    r"|--?(ftz|prec-div|prec-sqrt|fmad|default-stream)=\S+"
)
_ITEM = re.compile(r'(?:"[^"]*"|\\,|[^,])+')  # nvcc splits a value at its other commas.
_MOST_NESTED = 16


@dataclass
class Flags:
    include_dirs: list[str] = field(default_factory=list)
    defines: list[str] = field(default_factory=list)
    extra_args: list[str] = field(default_factory=list)  # Both clang and nvcc take these.
    nvcc_args: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # The response files that were read.


def read_flags(words: Sequence[str], folder: Path, is_nvcc: bool) -> Flags:
    """Relative paths start at `folder`. Raises ValueError, or OSError for a response file."""
    flags, standard, late = Flags(), list[str](), list[str]()
    for option, value in _options(words, folder, is_nvcc, 0):
        path = os.path.normpath(folder / value)
        match option:
            case "-I" | "-iquote":
                flags.include_dirs.append(path)
            case "-isystem":
                flags.extra_args += [option, path]
            case "-idirafter":
                late += ["-isystem", path]
            case "-include" | "-imacros":
                flags.extra_args += ["-include", path if os.path.exists(path) else value]
            case "-D":
                flags.defines.append(value)
            case "-U":
                flags.defines = [one for one in flags.defines if re.split(r"[=(]", one)[0] != value]
            case "-std" if "++" in value:
                standard = [f"-std={value.replace('gnu', 'c')}"]
            case "-rdc":
                flags.nvcc_args.append(f"-rdc={value}")
            case "switch":
                flags.nvcc_args.append(value)
            case "@":
                flags.files.append(path)
    flags.extra_args = [*standard, *flags.extra_args, *late]
    return flags


def _options(words: Sequence[str], folder: Path, is_nvcc: bool, depth: int) -> Iterator[tuple[str, str]]:
    """Each option by one name, with one value."""
    if depth > _MOST_NESTED:
        raise ValueError("a response file names itself")
    rest, passed_on = iter(words), list[str]()
    for word in rest:
        name, equals, value = word.partition("=")
        option = _NVCC.get(name, name)
        if option not in (*_JOINED, "-std", "-Xcompiler", "-rdc"):
            if _FOR_OTHER_TOOLS.fullmatch(word):
                next(rest, None)
            elif word in ("-dc", "--device-c"):
                yield "-rdc", "true"
            elif is_nvcc and _SWITCHES.fullmatch(word):
                yield "switch", word
            option = next((one for one in _JOINED if word.startswith(one) and word != "-include-pch"), "")
            value = word.removeprefix(option)
        elif not equals and not (value := next(rest, "")):
            raise ValueError(f"{word} needs a value")
        items = [one.replace("\\,", ",") for one in _ITEM.findall(value)] if is_nvcc else [value]
        if option == "-Xcompiler":  # An option and its value may come in two of these.
            passed_on += (part for item in items for part in shlex.split(item))
        elif option:
            for item in items:
                yield option, item
                if option == "@":
                    inner = shlex.split(os.fsdecode((folder / item).read_bytes()))
                    yield from _options(inner, folder, is_nvcc, depth + 1)
    if passed_on:
        yield from _options(passed_on, folder, False, depth + 1)
