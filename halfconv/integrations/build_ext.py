"""Converts an extension's CUDA sources before another `build_ext` compiles them."""

import copy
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

    def build_extension(self: Any, extension: Any) -> None:
        sources = [source for source in map(os.fspath, extension.sources) if source.endswith(".cu")]
        if not sources:
            return super().build_extension(extension)  # type: ignore[misc, no-any-return]
        folder = Path(self.build_temp, "halfconv", extension.name).absolute()
        outputs = {source: str(folder / str(at) / Path(source).name) for at, source in enumerate(sources)}
        compiler = _compiler_words(extension, self.compiler)
        entries = [{"directory": os.getcwd(), "file": one, "arguments": compiler} for one in sources]
        database, depfile = folder / "compile_commands.json", folder / "converted.d"
        words = [*sources, "-p", str(database), f"--depfile={depfile}", *map(str, self.halfconv_options)]
        words += ["--partial"] * (len(sources) < len(extension.sources))
        words += ["--outputs", *outputs.values()]
        # The command goes into the database too, so that other options convert again.
        content = json.dumps(
            [entry | {"halfconv": [__version__, *words]} for entry in entries], indent=2
        ).encode()
        if not database.exists() or database.read_bytes() != content:
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(database, content)
        if self.force or _is_outdated(depfile, list(outputs.values())):
            _convert(words, depfile)
        converted = copy.copy(extension)
        converted.sources = [outputs.get(source, source) for source in map(os.fspath, extension.sources)]
        super().build_extension(converted)  # type: ignore[misc]
        return None


def _compiler_words(extension: Any, compiler: Any) -> list[str]:
    """PyTorch's extensions have a list of arguments for each compiler."""
    extra = extension.extra_compile_args
    words = ["nvcc", *(extra.get("nvcc", []) if isinstance(extra, dict) else extra)]
    plain = [f"-I{folder}" for folder in (*extension.include_dirs, *compiler.include_dirs)]
    for name, *value in (*compiler.macros, *extension.define_macros, *zip(extension.undef_macros)):
        plain.append(f"-U{name}" if not value else f"-D{name}" + f"={value[0]}" * (value[0] is not None))
    return [words[0], *(word.replace(",", "\\,") for word in plain), *words[1:]]


def _is_outdated(depfile: Path, outputs: Sequence[str]) -> bool:
    try:
        files = files_in(depfile.read_bytes())
        return max(map(os.path.getmtime, files)) > min(map(os.path.getmtime, outputs))
    except (OSError, ValueError):
        return True


def _convert(words: Sequence[str], depfile: Path) -> None:
    """In a process of its own, since extensions may be built in threads."""
    from setuptools.errors import CompileError

    if status := subprocess.run([sys.executable, "-P", "-m", "halfconv", *words]).returncode:
        depfile.unlink(missing_ok=True)  # Under --strict the outputs are written, and must not count.
        raise CompileError(f"halfconv exited with status {status}; its messages are above")
