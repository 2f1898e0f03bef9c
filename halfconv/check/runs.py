"""Runs a program behind the shim, so that each run gets the input and the files that the first one got."""

import os
import select
import shutil
import socket
import stat
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from halfconv.check.channel import Channel
from halfconv.check.frames import Symbols
from halfconv.check.memory import Places
from halfconv.check.recording import Recorder, Setting
from halfconv.check.trace import Trace
from halfconv.programs import process
from halfconv.programs.build import Executable, shared_library

# Lines for the call stacks, and no frame left out of them. Device code is compiled as it would be anyway.
COMPILE_FLAGS = ("-Xcompiler=-g1,-fno-optimize-sibling-calls",)
_PIECE = 1 << 16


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
    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        self._folder, self._arguments = folder.resolve(), arguments
        self._input = _Input(folder / "stdin")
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
            "HALFCONV_CHECK_SCRATCH": str(self._folder),
            "HALFCONV_CHECK_STARTED": str(time.time_ns()),
        }


class _Input:
    """Our standard input, from the same point for each run. A pipe is read as the program reads."""

    def __init__(self, copy: Path) -> None:
        self._copy = copy
        self._is_stream, self._start = False, None
        with suppress(OSError):
            mode = os.fstat(0).st_mode
            self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
            self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)

    @contextmanager
    def opened(self) -> Iterator[int]:
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
            yield 0
        elif self._is_stream:
            reading, writing = os.pipe()
            feeder = threading.Thread(target=self._feed, args=(writing,), daemon=True)
            feeder.start()
            try:
                yield reading
            finally:
                os.close(reading)
                feeder.join()
        else:  # A terminal would wait at a prompt that nobody sees.
            yield subprocess.DEVNULL

    def _feed(self, pipe: int) -> None:
        watcher = select.poll()
        watcher.register(0, select.POLLIN)
        watcher.register(pipe, 0)  # Reports only that the reader has gone.
        with suppress(OSError), self._copy.open("a+b") as copy, open(pipe, "wb") as program:
            copy.seek(0)
            shutil.copyfileobj(copy, program)
            program.flush()
            while pipe not in dict(watcher.poll()) and (content := os.read(0, _PIECE)):
                copy.write(content)
                program.write(content)
                program.flush()
