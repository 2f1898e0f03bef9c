"""Runs a command under the layer, and answers the layer's questions meanwhile."""

import os
import select
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from halfconv.choices import NOTHING, Choices
from halfconv.interposing.answers import Answer, format_words
from halfconv.interposing.libraries import build_launchers, build_layer
from halfconv.interposing.numbering import runs_in
from halfconv.interposing.sources import Build
from halfconv.interposing.trace import Trace, read_trace
from halfconv.programs.compilers import BuildError
from halfconv.programs.process import Ending, Process

NOT_LOADED = (
    "the program did not load halfconv's OpenCL layer: it calls no OpenCL, or clears its environment, or its "
    "libOpenCL is not ocl-icd 2.3 or Khronos's loader of 2021 or later"
)
_DEVICE_TYPES = {"auto": 0, "cpu": 1 << 1, "gpu": 1 << 2}
_POLL_SECONDS = 0.05


class Mode(IntEnum):
    """As the layer's. Each does all that those before it do."""

    PLAIN = 0
    TIMED = 1
    RECORDED = 2
    PROFILED = 3


@dataclass(frozen=True)
class Run:
    ending: Ending
    trace: Trace
    folder: Path  # It holds the results.


class Interposer:
    def __init__(self, folder: Path, device: str) -> None:
        """Unless `device` is "auto", a program gets that type of device whichever it asks for."""
        self._folder, self._device, self._layer = folder, device, build_layer(folder)

    def run(
        self,
        command: Sequence[str],
        mode: Mode,
        choices: Choices = NOTHING,
        answer: Callable[[Build], Answer | None] = lambda _: None,
        measures_ways: bool = False,
        **settings: Any,
    ) -> Run:
        """The other settings are those of `Process`."""
        folder, builds = Path(tempfile.mkdtemp(dir=self._folder)), list[Build]()
        first = f"{mode:d} {choices.storage == 'bfloat16':d} {measures_ways:d} {_DEVICE_TYPES[self._device]}"
        (folder / "settings").write_text("\n".join([first, *_foreseen(choices)]), errors="replace")
        environment = {
            "HALFCONV_LAYER": str(folder),
            "OPENCL_LAYERS": ":".join(filter(None, [os.environ.get("OPENCL_LAYERS"), str(self._layer)])),
            "PYOPENCL_NO_CACHE": "1",  # Its cache would build from binaries.
        }
        with ExitStack() as stack:
            server = stack.enter_context(_listening(folder))
            process = stack.enter_context(Process(command, environment=environment, **settings))
            while not (ending := process.poll()):
                if select.select([server], [], [], _POLL_SECONDS)[0]:
                    with server.accept()[0] as channel, suppress(ConnectionError):
                        _serve(channel, folder, builds, answer)
        return Run(ending, read_trace(folder, builds), folder)


def _foreseen(choices: Choices) -> Iterator[str]:
    for choice in (one for one in choices.buffers if one.is_narrowed):
        for name in choice.names:
            for first, last, step in runs_in(name):
                yield f"{first} {last} {step} {format_words(name, choice.exponent, choice)}"


def _listening(folder: Path) -> socket.socket:
    """An address has no room for a long path."""
    server, directory = socket.socket(socket.AF_UNIX), os.open(folder, os.O_PATH)
    try:
        server.bind(f"/proc/self/fd/{directory}/socket")
    finally:
        os.close(directory)
    server.listen()
    return server


def _serve(
    channel: socket.socket, folder: Path, builds: list[Build], answer: Callable[[Build], Answer | None]
) -> None:
    question = b"".join(iter(lambda: channel.recv(1 << 16), b""))
    if question.count(b"\0") < 2:  # The program ended while it asked.
        return
    builds.append(Build.asked(question))
    if found := answer(builds[-1]):
        with suppress(BuildError):  # The layer reports that they do not load.
            build_launchers(found.launchers, folder / f"program-{len(builds)}.so")
        (folder / f"program-{len(builds)}.answer").write_bytes(found.content)
    channel.sendall(b"%d\n" % len(builds))
