"""The files of one invocation, each with the options that it is compiled with."""

import argparse
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from halfconv.diagnostics import Error, Span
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

    def for_clang(self) -> "Source":
        """Of `extra_args` meant for nvcc, keeps those that change what the text means."""
        given = _compiled_with(self.path, self.extra_args, Path())
        return _joined(replace(self, extra_args=()), given)


def sources_of(paths: Sequence[str], options: Options, database: str | None = None) -> list[Source]:
    """With a compilation database and no paths, every file that it lists."""
    listed = _listed(database)
    paths = paths or [source.path for source in listed.values()]
    if not paths:
        raise Error("bad-option", Span(database) if database else None, "there is no source file; name one")
    for path in (path for path in paths if database and os.path.realpath(path) not in listed):
        raise Error("bad-option", Span(path), f"{database} does not list this file")
    return _sources(paths, options, listed)


def sources_in_tree(paths: Sequence[str], options: Options, database: str | None) -> list[Source]:
    """A file that the database does not list, such as a header, has the options of the command line."""
    return _sources(paths, options, _listed(database))


def _listed(database: str | None) -> dict[str, Source]:
    return {os.path.realpath(source.path): source for source in _read(database)} if database else {}


def _sources(paths: Sequence[str], options: Options, listed: dict[str, Source]) -> list[Source]:
    sources: dict[str, Source] = {}
    for path in paths:
        real = os.path.realpath(path)
        given = Source(path, options.include_dirs, options.defines, options.extra_args)
        sources.setdefault(real, _joined(replace(listed.get(real, Source(path)), path=path), given))
    return list(sources.values())


def _joined(first: Source, second: Source) -> Source:
    return Source(
        first.path,
        first.include_dirs + second.include_dirs,
        first.defines + second.defines,
        first.extra_args + second.extra_args,
    )


def _read(database: str) -> list[Source]:
    path = Path(database, "compile_commands.json") if Path(database).is_dir() else Path(database)
    try:
        sources = []
        for entry in json.loads(path.read_bytes()):
            folder = path.parent / entry["directory"]
            words = entry.get("arguments") or shlex.split(entry["command"])
            sources.append(_compiled_with(os.path.normpath(folder / entry["file"]), words[1:], folder))
    except OSError as error:
        raise Error("unreadable-input", Span(str(path)), f"cannot read it: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        message = f"this is not a compilation database ({type(error).__name__}: {error})"
        raise Error("unreadable-input", Span(str(path)), message) from None
    return sources


def _compiled_with(path: str, words: Sequence[str], folder: Path) -> Source:
    """Reads a command line of nvcc or the host compiler, whose relative paths start at `folder`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-I", "--include-path", dest="folders", action="append", default=[])
    parser.add_argument("-D", "--define-macro", dest="defines", action="append", default=[])
    parser.add_argument("-U", "--undefine-macro", dest="undefined", action="append", default=[])
    parser.add_argument("-isystem", "--system-include", dest="system", action="append", default=[])
    parser.add_argument("-include", "--pre-include", dest="forced", action="append", default=[])
    parser.add_argument("-std", "--std")
    try:
        found, _ = parser.parse_known_args(list(_expanded(words, folder)))
    except argparse.ArgumentError as error:
        raise Error("bad-option", Span(path), f"in its compiler options, {error}") from None

    def folders(values: list[str]) -> list[str]:
        return [os.path.normpath(folder / part) for value in values for part in value.split(",")]

    extra = [f"-std={found.std.replace('gnu', 'c')}"] if found.std and "++" in found.std else []
    extra += [word for name in folders(found.system) for word in ("-isystem", name)]
    for name in found.forced:
        extra += ["-include", str(folder / name) if (folder / name).exists() else name]
    defines = (one for one in found.defines if one.partition("=")[0] not in found.undefined)
    return Source(path, tuple(folders(found.folders)), tuple(defines), tuple(extra))


def _expanded(words: Sequence[str], folder: Path) -> Iterator[str]:
    """CMake passes nvcc its include folders in a file."""
    rest = iter(words)
    for word in rest:
        option, _, value = word.partition("=")
        if option in ("--options-file", "-optf") or word.startswith("@"):
            name = word[1:] if word.startswith("@") else value or next(rest, "")
            yield from _expanded(shlex.split((folder / name).read_text()), folder)
        elif word.startswith("-isystem") and option != "-isystem":
            yield from ("-isystem", word.removeprefix("-isystem"))
        else:
            yield word
