"""Turns return addresses into the lines of the user's source."""

import functools
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from halfconv.diagnostics import Span
from halfconv.programs.toolchain import host_tool

_STUBS = ("__device_stub", "__wrapper__device_stub", "__cudaLaunchKernel")


@dataclass(frozen=True)
class Frame:
    function: str  # Without return type, template arguments or parameters.
    file: str  # The real path.
    line: int
    instance: str  # With them, since a template's line allocates floats in one and doubles in another.

    @property
    def span(self) -> Span:
        relative = os.path.relpath(self.file)
        return Span(self.file if relative.startswith("..") else relative, self.line)


@dataclass(frozen=True)
class Stack:
    addresses: tuple[int, ...]  # Empty for a call that thrust or CUB makes.
    frames: tuple[Frame, ...]  # The user's, innermost first.
    is_helper: bool  # The call is made by the code that halfconv adds.

    def site(self, callee: str = "") -> Span | None:
        """A launch goes through a function that has the kernel's name and line."""
        return next((frame.span for frame in self.frames if frame.function != callee), None)


def base_name(signature: str) -> str:
    name = signature.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>|\[abi:\w+\]", "", name)) != name:
        name = shorter
    return name.partition("(")[0].strip().rpartition(" ")[2]


@functools.cache
def _is_library(file: str) -> bool:
    """CUDA's own headers, with thrust beneath them, and the standard library's."""
    return "/include/c++/" in file or any(
        folder.name == "include" and (folder / "crt/host_runtime.h").exists() for folder in Path(file).parents
    )


class Symbols:
    """Asks addr2line, which comes with g++. Use it in a `with`."""

    def __init__(self, executable: Path) -> None:
        options = ["--addresses", "--functions", "--inlines", "--demangle", "--exe"]
        self._tool = subprocess.Popen(
            [host_tool("addr2line"), *options, executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._frames: dict[int, list[Frame]] = {}
        self._stacks: dict[str, Stack] = {}

    def __enter__(self) -> "Symbols":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._tool:
            self._tool.kill()

    def stack(self, places: str) -> Stack:
        if places not in self._stacks:
            addresses = tuple(map(int, places.split()))
            frames = [frame for address in addresses for frame in self._at(address)]
            users = (f for f in frames if f.line and not f.function.startswith(_STUBS))
            is_indirect = any(frame.function.startswith(("thrust::", "cub::")) for frame in frames)
            self._stacks[places] = Stack(
                () if is_indirect else addresses,
                tuple(frame for frame in users if not _is_library(frame.file)),
                any(frame.function.startswith("halfconv::") for frame in frames),
            )
        return self._stacks[places]

    def _at(self, address: int) -> list[Frame]:
        """Inlining gives one address any number of frames, so the answer for address 0 marks the end."""
        if address in self._frames:
            return self._frames[address]
        question, answer = self._tool.stdin, self._tool.stdout
        assert question and answer
        question.write(b"%x\n0\n" % address)
        question.flush()
        lines = (os.fsdecode(line).rstrip("\n") for line in answer)
        frames = self._frames[address] = []
        next(lines, None)
        for function in lines:
            place = re.fullmatch(r"(.*):(\d*)\??( \(discriminator \d+\))?", next(lines, ""))
            if re.fullmatch("0x0+", function):
                next(lines, None)
                break
            file, line = (place[1], int(place[2] or 0)) if place else ("", 0)
            frames.append(
                Frame(base_name(function), os.path.realpath(file), line, function.partition(" [clone")[0])
            )
        return frames
