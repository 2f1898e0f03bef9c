"""Reads what the layer recorded of one run. Buffers go by their order of creation."""

import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halfconv.interposing.sources import Build
from halfconv.models.transfers import Way


@dataclass
class Buffer:
    size: int
    ends: list[float] = field(default_factory=list)  # Of the values seen, if they are floats.
    uploads: list[int] = field(default_factory=list)
    downloads: list[int] = field(default_factory=list)
    results: list[tuple[Path, int, int]] = field(default_factory=list)  # Each a file, an offset and a size.
    stays: str | None = None  # Why it cannot be narrowed.
    escapes: bool = False  # Whether its values go where they cannot be compared.


@dataclass(frozen=True)
class Launch:
    build: Build | None  # None for a program with no source.
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]  # Zeros if the runtime chooses.
    arguments: tuple[int | bytes | None, ...]  # A buffer, a value, or None for local memory or no buffer.
    has_pointers: bool  # To shared virtual memory.


@dataclass
class Trace:
    processes: int = 0  # That loaded the layer.
    owners: set[Path] = field(default_factory=set)  # The records of those with a buffer or a launch.
    devices: list[str] = field(default_factory=list)  # One for each that launched a kernel.
    buffers: dict[int, Buffer] = field(default_factory=dict)
    ties: set[tuple[int, int]] = field(default_factory=set)  # One is copied to the other, or holds it.
    launches: list[Launch] = field(default_factory=list)
    used: list[Build] = field(default_factory=list)  # Those that had a kernel launched.
    times: list[tuple[str, float]] = field(default_factory=list)  # By kernel; a copy has no name.
    ways: dict[tuple[str, str], dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    has_unseen_results: bool = False  # Images, or shared virtual memory.
    obstacle: str | None = None  # Why the layer stopped following the program.
    failed: str | None = None  # Why an original kernel ran in the place of a converted one.
    stale: str | None = None  # Why the layer ended the program.

    @property
    def measured_ways(self) -> tuple[Way, ...]:
        points: Iterable[Any] = (
            (*key, *zip(*sorted(one.items()), strict=True)) for key, one in self.ways.items()
        )
        return tuple(Way(*one) for one in points)


def read_trace(folder: Path, builds: list[Build]) -> Trace:
    """`builds` are in the order of the numbers that the layer was given, from 1."""
    trace = Trace()
    for path in sorted(folder.glob("trace-*")):
        trace.processes += 1
        for line in path.read_text(errors="replace").split("\n")[:-1]:
            kind, _, rest = line.partition(" ")
            if kind in ("buffer", "device"):
                trace.owners.add(path)
            if kind in ("obstacle", "failed", "stale"):
                setattr(trace, kind, getattr(trace, kind) or rest)
            elif kind == "device":
                trace.devices.append(rest)
            else:
                _add(trace, [kind, *rest.split()], folder, builds)
    return trace


def _add(trace: Trace, words: list[str], folder: Path, builds: list[Build]) -> None:
    match words:
        case ["buffer", number, size]:
            trace.buffers[int(number)] = Buffer(int(size))
        case ["tie", one, other]:
            trace.ties.add((int(one), int(other)))
        case ["copied" | "ran", nanoseconds, *kernel]:
            trace.times.append(("".join(kernel), int(nanoseconds) / 1e9))
        case ["way", direction, method, size, nanoseconds]:
            times, seconds = trace.ways[direction, method], int(nanoseconds) / 1e9
            times[int(size)] = min(seconds, times.get(int(size), seconds))
        case ["used", number]:
            trace.used += [builds[int(number) - 1]] if int(number) > 0 else []
        case ["unseen"]:
            trace.has_unseen_results = True
        case ["launch", number, name, *rest]:
            build, sizes = builds[int(number) - 1] if int(number) > 0 else None, tuple(map(int, rest[:6]))
            arguments = tuple(map(_argument, rest[6:]))
            trace.launches.append(Launch(build, name, sizes[:3], sizes[3:], arguments, "?" in rest))
        case [kind, number, *rest]:
            _add_to_buffer(trace.buffers[int(number)], [kind, *rest], folder)


def _add_to_buffer(buffer: Buffer, words: list[str], folder: Path) -> None:
    match words:
        case ["range", *bits]:
            ends = [*buffer.ends, *struct.unpack("2f", struct.pack("2I", *map(int, bits)))]
            buffer.ends = [min(ends), max(ends)]
        case ["upload", size]:
            buffer.uploads.append(int(size))
        case ["download", size]:
            buffer.downloads.append(int(size))
        case ["result", name, offset, size]:
            if not name.endswith("-0"):  # That file holds only the latest.
                buffer.results = [one for one in buffer.results if one[0].name != name]
            buffer.results.append((folder / name, int(offset), int(size)))
        case ["stays", *reason]:
            buffer.stays = " ".join(reason)
        case ["escapes"]:
            buffer.escapes = True


def _argument(word: str) -> int | bytes | None:
    return bytes.fromhex(word[1:]) if word.startswith("x") else int(word) if word.isdigit() else None
