"""Runs compilers, and keeps the shared libraries that are made of halfconv's own C++."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from halfconv.devices import cache
from halfconv.diagnostics import Error, Span
from halfconv.files import cache_path, cuda_root
from halfconv.programs.process import Process, scratch
from halfconv.programs.toolchain import host_tool

_MOST_LINES = 60
_STARTED = str(int(time.time()))  # So that the programs that are compared agree on __DATE__ and __TIME__.


class BuildError(Error):
    """`log` is all that the compiler said. The message shows the start of it."""

    def __init__(self, what: str, path: str | None, log: str) -> None:
        super().__init__("build-failed", Span(path) if path else None, f"{what}; its messages follow")
        self.log = log

    def __str__(self) -> str:
        lines = self.log.strip().splitlines()
        if len(lines) > _MOST_LINES:  # Warnings must not crowd out the first error.
            first = next((n for n, line in enumerate(lines) if re.search(r"\b(error|fatal)\b.*:", line)), 0)
            lines = lines[max(first - 3, 0) :]
        rest = [f"... and {len(lines) - _MOST_LINES} more lines"] * (len(lines) > _MOST_LINES)
        return "\n".join([str(self.diagnostic), *lines[:_MOST_LINES], *rest])


def run_tools(commands: Sequence[Sequence[str | Path]], folder: Path) -> list[tuple[bool, str]]:
    """Whether each succeeded, and what it said. They share the cores, and keep their files in `folder`."""
    results = []
    environment = {"TMPDIR": str(folder), "SOURCE_DATE_EPOCH": os.environ.get("SOURCE_DATE_EPOCH", _STARTED)}
    running: deque[tuple[Process, IO[bytes]]] = deque()

    def finish() -> None:
        process, log = running.popleft()
        ending = process.wait()
        log.seek(0)
        killed = f"it was killed by signal {ending.signal}" if ending.signal else ""
        results.append((ending.status == 0, os.fsdecode(log.read()) + killed))

    with ExitStack() as stack:
        for command in commands:
            if len(running) == len(os.sched_getaffinity(0)):
                finish()
            log = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            process = Process(
                command, environment=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            running.append((stack.enter_context(process), log))
        while running:
            finish()
    return results


def output_of(command: Sequence[str | Path], folder: Path) -> str:
    ((succeeded, log),) = run_tools([command], folder)
    if not succeeded:
        raise BuildError(f"{Path(command[0]).name} failed", None, log)
    return log


def shared_library(
    target: Path, files: Sequence[Path], flags: Sequence[str] = (), texts: Mapping[str, str] | None = None
) -> Path:
    """Puts at `target` the library that g++ makes of `files` and of `texts`, which are files by name.

    Those named *.cpp are compiled, with CUDA's headers at hand; list their own headers too. `{folder}` in
    a flag stands for where they all are. The result is cached, and two processes may ask at once.
    """
    contents = {path.name: path.read_text() for path in files} | dict(texts or {})
    compiler = host_tool("g++")
    built_by = repr(
        (
            os.path.realpath(compiler),
            os.stat(compiler).st_mtime,
            platform.machine(),
            os.confstr("CS_GNU_LIBC_VERSION"),
        )
    )
    stored = cache_path("libraries", built_by, repr(sorted(contents.items())), target.name, *flags)
    if content := cache.read(stored):
        target.write_bytes(content)
        return target
    with scratch() as folder:
        for name, text in contents.items():
            (folder / name).write_text(text)
        sources = [folder / name for name in contents if name.endswith(".cpp")]
        options = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{target.name}"]
        options += ["-isystem", str(cuda_root() / "include"), "-o", str(folder / "library")]
        given = [flag.replace("{folder}", str(folder)) for flag in flags]
        output_of([compiler, *options, *sources, *given, "-ldl"], folder)
        shutil.copy(folder / "library", target)
    cache.write(stored, target.read_bytes())
    return target
