"""Converts an extension's CUDA sources before another `build_ext` compiles them."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halfconv import __version__
from halfconv.files import write_atomically
from halfconv.integrations.depfile import files_in


class BuildExtMixin:
    """List it before the command that knows how to compile `.cu` files:

    class build_ext(halfconv.BuildExtMixin, BuildExtension):
        halfconv_options = ["--fast-math"]
    """

    halfconv_options: Sequence[str] = ()

    def run(self: Any) -> None:
        """Not `build_extension`, which a command that calls nvcc itself may never reach."""
        originals = [(extension, extension.sources) for extension in self.extensions or ()]
        try:
            for extension, _ in originals:
                extension.sources = _converted_sources(extension, self)
            super().run()  # type: ignore[misc]
        finally:
            for extension, sources in originals:
                extension.sources = sources


def _converted_sources(extension: Any, command: Any) -> list[str]:
    every = list(map(os.fspath, extension.sources))
    if not (sources := [source for source in every if source.endswith(".cu")]):
        return every
    folder = Path(command.build_temp, "halfconv", extension.name)
    outputs = {source: str(folder / str(at) / Path(source).name) for at, source in enumerate(sources)}
    database, depfile = folder / "compile_commands.json", folder / "converted.d"
    words = [*sources, "-p", str(database), f"--depfile={depfile}", *map(str, command.halfconv_options)]
    words += [*["--partial"] * (len(sources) < len(every)), "--outputs", *outputs.values()]
    # The command goes into the database too, so that other options convert again.
    entry = {
        "directory": os.getcwd(),
        "arguments": _nvcc_words(extension, command),
        "halfconv": [__version__, *words],
    }
    content = json.dumps([entry | {"file": source} for source in sources], indent=2).encode()
    if not database.exists() or database.read_bytes() != content:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(database, content)
    if command.force or _is_outdated(depfile, list(outputs.values())):
        _convert(words, depfile)
    return [outputs.get(source, source) for source in every]


def _nvcc_words(extension: Any, command: Any) -> list[str]:
    """PyTorch's extensions have a list of arguments for each compiler."""
    words = [f"-I{folder}" for folder in (*extension.include_dirs, *command.include_dirs)]
    for name, value in (*(command.define or ()), *extension.define_macros):
        words.append(f"-D{name}" if value is None else f"-D{name}={value}")
    words += (f"-U{name}" for name in (*(command.undef or ()), *extension.undef_macros))
    extra = extension.extra_compile_args
    extra = extra.get("nvcc", []) if isinstance(extra, dict) else extra
    return ["nvcc", *(word.replace(",", "\\,") for word in words), *extra]


def _is_outdated(depfile: Path, outputs: Sequence[str]) -> bool:
    try:
        files = files_in(depfile.read_bytes())
        return max(map(os.path.getmtime, files)) > min(map(os.path.getmtime, outputs))
    except (OSError, ValueError):
        return True


def _convert(words: Sequence[str], depfile: Path) -> None:
    """In a process of its own, whose messages and exit status are the command's."""
    from setuptools.errors import CompileError

    if status := subprocess.run([sys.executable, "-P", "-m", "halfconv", *words]).returncode:
        depfile.unlink(missing_ok=True)  # Under --strict the outputs are written, and must not count.
        raise CompileError(f"halfconv exited with status {status}; its messages are above")
