"""What every device takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Address:
    """A pointer argument: so many bytes into one of the launch's buffers."""

    buffer: int
    offset: int = 0


@dataclass(frozen=True)
class Struct:
    """A struct argument. Each address is written over `content` at its byte offset."""

    content: bytes
    addresses: tuple[tuple[int, Address], ...] = ()


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Each buffer is copied to its own allocation, aligned to 256 bytes."""

    ptx: str
    entry: str  # The mangled name.
    grid: Dim3
    block: Dim3
    arguments: tuple[np.generic | Address | Struct, ...]
    buffers: tuple[NDArray[Any], ...]
    symbols: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Contents of module variables.
    shared_bytes: int = 0
    count: bool = False  # CPU: fill in `Outcome.counts`, sectors included.
    repeats: int = 0  # GPU: after taking the results, time this many more launches.
    instruction_limit: int | None = None  # CPU: all threads together; None for the device's default.
    # CPU: take blocks, warps and lanes backwards, and give what CUDA leaves undefined other values.
    contrary: bool = False
    strict_masks: bool = False  # CPU: a warp operation that involves a lane outside its mask is a fault.


@dataclass(frozen=True)
class Counts:
    """Executed PTX, summed over threads."""

    threads: int
    instructions: int
    half2_instructions: int
    global_accesses: int
    global_bytes: int
    global_sectors: int  # Distinct 32-byte sectors of each warp-wide access.


@dataclass(frozen=True)
class Outcome:
    buffers: tuple[NDArray[Any], ...]  # New arrays, with the shapes and types that went in.
    counts: Counts | None = None
    seconds: float | None = None  # The kernel alone: the median by events on a GPU, wall time on the CPU.


class DeviceError(Exception):
    """The device is absent, or cannot run this code. It says nothing about the kernel being right."""


class KernelFault(Exception):
    """The kernel went out of bounds, was misaligned, trapped, ran away or crashed."""

    # On the CPU: "out-of-bounds", "misaligned", "assertion", "trap", "runaway", "deadlock" or "mask".
    kind = ""
    output = b""  # What the kernel had printed.


class Device(Protocol):
    @property
    def kind(self) -> str:
        """Either "cpu" or "gpu"."""

    @property
    def name(self) -> str:
        """The card's name, or "cpu"."""

    @property
    def arch(self) -> str | None:
        """The newest architecture whose PTX it runs, such as "sm_90"; None if it runs any."""

    def run(self, launch: Launch) -> Outcome:
        """Raises KernelFault or DeviceError; the device stays usable after either."""
