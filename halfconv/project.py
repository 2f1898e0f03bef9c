"""The files of one invocation, each with the options that it is compiled with."""

import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from halfconv.diagnostics import Error, Span
from halfconv.flags import read_flags
from halfconv.plan import Options

LANGUAGES = {"cuda": "CUDA", "opencl": "OpenCL C"}


def language_of(path: str) -> str:
    return "opencl" if path.lower().endswith(".cl") else "cuda"


def options_for(path: str, options: Options) -> Options:
    """A `.cl` file is OpenCL, whatever the other files are."""
    return replace(options, language="opencl") if language_of(path) == "opencl" else options


@dataclass(frozen=True)
class Source:
    path: str
    include_dirs: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    extra_args: tuple[str, ...] = ()
    nvcc_args: tuple[str, ...] = ()  # Those of a compilation database that only a build needs.
    read_from: tuple[str, ...] = ()  # That database, and its response files.

    def for_clang(self) -> "Source":
        """Of `extra_args` meant for nvcc, keeps those that change what the text means."""
        given = _compiled_with(self.path, ["nvcc", *self.extra_args], Path())
        return _joined(replace(self, extra_args=()), given)


Listed = dict[str, tuple[str, Callable[[], Source]]]  # By real path. An entry is read only if it is needed.


def sources_of(
    paths: Sequence[str], options: Options, database: str | None = None, outputs: Sequence[str] = ()
) -> list[Source]:
    """With a compilation database and no paths, every file that it lists.

    A build that compiles the `outputs`, one for each path, lists those in their place.
    """
    listed = _listed(database)
    for path, output in zip(paths, map(os.path.realpath, outputs), strict=False):
        listed |= {os.path.realpath(path): listed[output]} if output in listed else {}
    paths = paths or [path for path, _ in listed.values()]
    if not paths:
        raise Error("bad-option", Span(database) if database else None, "there is no source file; name one")
    for path in (path for path in paths if database and os.path.realpath(path) not in listed):
        raise Error("bad-option", Span(path), f"{database} does not list this file")
    return _sources(paths, options, listed)


def sources_in_tree(paths: Sequence[str], options: Options, database: str | None) -> list[Source]:
    """A file that the database does not list, such as a header, has the options of the command line."""
    return _sources(paths, options, _listed(database))


def _sources(paths: Sequence[str], options: Options, listed: Listed) -> list[Source]:
    sources: dict[str, Source] = {}
    for path in paths:
        real = os.path.realpath(path)
        known = replace(listed[real][1](), path=path) if real in listed else Source(path)
        given = Source(path, options.include_dirs, options.defines, options.extra_args)
        sources.setdefault(real, _joined(known, given))
    return list(sources.values())


def _joined(first: Source, second: Source) -> Source:
    return replace(
        first,
        include_dirs=first.include_dirs + second.include_dirs,
        defines=first.defines + second.defines,
        extra_args=first.extra_args + second.extra_args,
    )


def _listed(database: str | None) -> Listed:
    if not database:
        return {}
    path = Path(database, "compile_commands.json") if Path(database).is_dir() else Path(database)
    found: Listed = {}
    try:
        for entry in json.loads(path.read_bytes()):
            folder = path.parent / entry["directory"]
            file = os.path.normpath(folder / entry["file"])
            words = [*map(str, entry.get("arguments") or shlex.split(entry["command"]))]
            found[os.path.realpath(file)] = file, partial(_compiled_with, file, words, folder, str(path))
    except OSError as error:
        raise Error("unreadable-input", Span(str(path)), f"cannot read it: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        message = f"this is not a compilation database ({type(error).__name__}: {error})"
        raise Error("unreadable-input", Span(str(path)), message) from None
    return found


def _compiled_with(path: str, command: Sequence[str], folder: Path, *database: str) -> Source:
    """The compiler may stand behind a launcher, such as ccache."""
    is_nvcc = any(Path(word).stem == "nvcc" for word in command if not word.startswith("-"))
    try:
        flags = read_flags(command[1:], folder, is_nvcc)
    except OSError as error:
        message = f"cannot read {error.filename}, which its compiler options name: {error.strerror}"
        raise Error("unreadable-input", Span(path), message) from None
    except ValueError as error:
        raise Error("bad-option", Span(path), f"in its compiler options, {error}") from None
    options = flags.include_dirs, flags.defines, flags.extra_args, flags.nvcc_args, [*database, *flags.files]
    return Source(path, *map(tuple, options))
