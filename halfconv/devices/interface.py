"""What every device takes and gives."""

import math
import operator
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
class Local:
    """The argument for a `__local` pointer."""

    size: int  # In bytes.


Argument = np.generic | Address | Struct | Local


@dataclass(frozen=True)
class OpenClSource:
    text: str
    options: tuple[str, ...] = ()


Code = str | OpenClSource  # A string is PTX.


@dataclass(frozen=True)
class Entry:
    """The blocks that a device allows a kernel that it has built."""

    most_threads: int
    largest_block: Dim3
    required_block: Dim3 | None

    def takes(self, block: Dim3) -> bool:
        fits = math.prod(block) <= self.most_threads and all(map(operator.le, block, self.largest_block))
        return fits and self.required_block in (None, block)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Each buffer is copied to its own allocation, aligned as its API promises."""

    code: Code
    entry: str  # The mangled name.
    grid: Dim3
    block: Dim3
    arguments: tuple[Argument, ...]
    buffers: tuple[NDArray[Any], ...]
    symbols: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Contents of module variables.
    shared_bytes: int = 0
    count: bool = False  # CPU: fill in `Outcome.counts`, sectors included.
    repeats: int = 0  # GPU and OpenCL: after taking the results, time this many more launches.
    instruction_limit: int | None = None  # CPU: all threads together; None for the device's default.
    # CPU and OpenCL: take blocks and threads backwards, and give what is left undefined other values.
    contrary: bool = False
    strict_masks: bool = False  # CPU: a warp operation that involves a lane outside its mask is a fault.
    offset: Dim3 = (0, 0, 0)  # OpenCL: the global offset.
    any_block: bool = False  # OpenCL: the runtime divides the same threads into blocks as it likes.
    dimensions: int | None = None  # OpenCL: what `get_work_dim` gives; None for as few as will do.
    time_limit: float | None = None  # OpenCL: in seconds; None for the device's default.
    # CPU: run only these blocks, each up to the instruction limit, and fill in `Outcome.tallies`. Each buffer
    # then repeats without end, so its size must be a power of two.
    sample: tuple[Dim3, ...] = ()


@dataclass(frozen=True)
class Counts:
    """Executed PTX, summed over threads."""

    threads: int
    instructions: int
    half2_instructions: int
    global_accesses: int
    global_bytes: int
    global_sectors: int  # Distinct 32-byte sectors of each warp-wide access.
    bank_conflicts: int = 0  # The passes over shared memory that warps take beyond the least.


@dataclass(frozen=True)
class Tally:
    """What one block executed. A request is one access by a warp."""

    opcodes: Mapping[str, tuple[int, int]]  # How often threads executed each, and how often warps did.
    is_finished: bool  # Or else it met the instruction limit.
    shared_size: int  # In bytes, dynamic ones included.
    global_bytes: int
    global_requests: int
    stored_requests: int  # Those of them that write.
    global_sectors: int
    stored_sectors: int
    shared_requests: int
    shared_passes: int


@dataclass(frozen=True)
class Outcome:
    buffers: tuple[NDArray[Any], ...]  # New arrays, with the shapes and types that went in.
    counts: Counts | None = None
    seconds: float | None = None  # The kernel alone: by events, but wall time for PTX on the CPU.
    tallies: tuple[Tally, ...] = ()


@dataclass(frozen=True)
class Identity:
    kind: str
    name: str
    arch: str | None
    has_half: bool = True
    has_double: bool = True
    # What a real device says of itself. Each is 0 or empty if it does not.
    multiprocessors: int = 0
    cache_bytes: int = 0  # Of the last level.
    core_mhz: float = 0
    bus: str = ""  # A CUDA device's PCI address.


class DeviceError(Exception):
    """The device is absent, or cannot run this code. It says nothing about the kernel being right."""


class CompileError(Exception):
    """A compiler rejected the source. NVRTC's messages call it `source.cu`."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log

    @property
    def first_error(self) -> str:
        lines = [line for line in self.log.splitlines() if "error" in line]
        line = next((line for line in lines if "error: " in line), lines[0] if lines else self.log)
        return " ".join((line.partition("error: ")[2] or line).split())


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
        """The card's name, or "cpu". An OpenCL device's is followed by its platform's."""

    @property
    def arch(self) -> str | None:
        """The newest architecture whose PTX it runs, such as "sm_90"; None if it runs any."""

    @property
    def has_half(self) -> bool:
        """Whether it does half arithmetic."""

    def identify(self) -> Identity:
        """Waits for it to start. Raises DeviceError if there is none."""

    def build(self, source: OpenClSource) -> dict[str, Entry]:
        """OpenCL: its kernels, by name. Raises CompileError or DeviceError."""

    def run(self, launch: Launch) -> Outcome:
        """Raises KernelFault or DeviceError; the device stays usable after either."""
