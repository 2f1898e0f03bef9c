"""Runs a program behind the shim, so that each run gets the input and the files that the first one got."""

import os
import shutil
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from halfconv.check.channel import Channel
from halfconv.check.frames import Symbols
from halfconv.check.memory import Places
from halfconv.check.recording import Recorder, Setting
from halfconv.check.stdin import StandardInput
from halfconv.check.trace import Trace
from halfconv.programs import process
from halfconv.programs.build import Executable, shared_library

# Lines for the call stacks, and no frame left out of them. Device code is compiled as it would be anyway.
# With DWARF 5, addr2line 2.40 names the wrong file for a function whose code is all from the first one.
COMPILE_FLAGS = ("-Xcompiler=-gdwarf-4,-g1,-fno-optimize-sibling-calls",)


@dataclass(frozen=True)
class Run:
    executable: Executable
    trace: Trace
    places: Places
    ending: process.Ending
    seconds: float  # Without the recording.
    is_runaway: bool  # It was stopped for launching far more than the original.
    folder: Path

    def stream(self, name: str) -> Path:
        """Where its "stdout" or "stderr" is."""
        return self.folder / name

    def files(self) -> dict[str, Path]:
        """The paths that it or the first run changed, each with where a later run's version is."""
        notes = (self.folder / "files").glob("*.path")
        return dict(sorted((os.fsdecode(note.read_bytes()), note.with_suffix(".data")) for note in notes))


class Runner:
    """`folder` is an empty one, directly inside the folder that the programs were built in."""

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self._folder, self._arguments = folder.resolve(), arguments
        self._input = StandardInput(folder / "stdin")
        self._runs = 0
        sources = sorted(Path(__file__).with_name("shim").glob("*.[ch]*"))
        # Without builtins, or g++ would take the calloc in malloc for a malloc.
        self._shim = shared_library(folder / "libhalfconv_check.so", sources, ["-O1", "-fno-builtin"])

    def run(self, executable: Executable, setting: Setting, timeout: float | None) -> Run:
        folder, is_first = self._folder / f"run-{self._runs}", self._runs == 0
        self._runs += 1
        if is_first:
            (folder / "files").mkdir(parents=True)
        else:
            shutil.copytree(self._folder / "run-0/files", folder / "files")
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            symbols = stack.enter_context(Symbols(executable.path))
            with ExitStack() as handed_over:
                handed_over.callback(theirs.close)
                program = process.start(
                    executable,
                    self._arguments,
                    environment=self._environment(folder, is_first, theirs.fileno()),
                    stdin=stack.enter_context(self._input.opened()),
                    stdout=handed_over.enter_context((folder / "stdout").open("ab")),
                    stderr=handed_over.enter_context((folder / "stderr").open("ab")),
                    pass_fds=[theirs.fileno()],
                )
                stack.enter_context(program)
            channel = Channel(ours, program, timeout)
            recorder = Recorder(channel, symbols, setting, folder)
            recorder.record()
            if not recorder.is_runaway:
                channel.finish()
            ending = program.stop()
        if channel.timed_out and timeout is not None:
            ending = replace(ending, status=124, seconds=timeout, signal=None, timed_out=True)
        places = recorder.pairing.places
        return Run(executable, recorder.trace, places, ending, channel.waited, recorder.is_runaway, folder)

    def _environment(self, folder: Path, is_first: bool, channel: int) -> dict[str, str]:
        return {
            "LD_PRELOAD": " ".join([str(self._shim), *os.environ.get("LD_PRELOAD", "").split()]),
            "CUDA_CACHE_PATH": str(
                self._folder / "driver-cache"
            ),  # Or it would count as the program's output.
            "HALFCONV_CHECK_FIRST": "1" * is_first,
            "HALFCONV_CHECK_SOCKET": str(channel),
            "HALFCONV_CHECK_TAPES": str(self._folder / "tapes"),
            "HALFCONV_CHECK_FILES": str(folder / "files"),
            "HALFCONV_CHECK_SCRATCH": str(self._folder.parent),
            "HALFCONV_CHECK_STARTED": str(time.time_ns()),
        }
