"""A launch as plain bytes, as it travels to a worker, and the checks that every device makes of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from halfconv.devices.interface import (
    Address,
    Code,
    Counts,
    DeviceError,
    Dim3,
    Identity,
    KernelFault,
    Local,
    Struct,
    Tally,
)

if TYPE_CHECKING:  # Only the worker pays for importing the parser.
    from halfconv.devices.ptx_syntax import Function

LARGEST_GRID = (2**31 - 1, 65535, 65535)
LARGEST_BLOCK = (1024, 1024, 64)
MOST_THREADS = 1024
GUARD_BYTES = 4096  # A multiple of 256, which keeps a buffer aligned.
WARM_UP_LAUNCHES = 3

Plain = bytes | Address | Struct | Local


@dataclass(frozen=True)
class Request:
    """The fields mean what they do in `Launch`."""

    entry: str
    grid: Dim3
    block: Dim3
    arguments: tuple[Plain, ...]
    buffers: tuple[bytes, ...]
    symbols: dict[str, bytes]
    shared_bytes: int
    count: bool
    repeats: int
    instruction_limit: int | None
    contrary: bool = False
    strict_masks: bool = False
    offset: Dim3 = (0, 0, 0)
    any_block: bool = False
    dimensions: int = 3
    time_limit: float | None = None
    item_sizes: tuple[int, ...] = ()  # Of each buffer.
    sample: tuple[Dim3, ...] = ()


@dataclass(frozen=True)
class Reply:
    buffers: tuple[bytes, ...]
    counts: Counts | None
    seconds: float | None
    tallies: tuple[Tally, ...] = ()


class Backend(Protocol):
    """A device as the worker sees it."""

    identity: Identity

    def run(self, code: Code, request: Request) -> Reply: ...


def check_geometry(entry: "Function", grid: Dim3, block: Dim3) -> None:
    for what, sizes, limits in (("grid", grid, LARGEST_GRID), ("block", block, LARGEST_BLOCK)):
        if len(sizes) != 3 or not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            raise DeviceError(f"the {what} {sizes} is not between (1, 1, 1) and {limits}")
    most = min(math.prod(entry.tunings.get("maxntid", [MOST_THREADS])), MOST_THREADS)
    if math.prod(block) > most:
        raise DeviceError(f"the block {block} has more than the {most} threads that {entry.name} allows")
    required = (*entry.tunings.get("reqntid", block), 1, 1)[:3]
    if tuple(block) != required:
        raise DeviceError(f"{entry.name} requires the block {required}, not {block}")


def check_arguments(entry: "Function", sizes: Sequence[int]) -> None:
    if len(sizes) != len(entry.parameters):
        raise DeviceError(f"{entry.name} takes {len(entry.parameters)} arguments, not {len(sizes)}")
    for index, (parameter, size) in enumerate(zip(entry.parameters, sizes, strict=True)):
        if size != parameter.size:
            raise DeviceError(f"argument {index} of {entry.name} takes {parameter.size} bytes, not {size}")


def check_symbol(name: str, size: int, content: bytes) -> None:
    if len(content) > size:
        raise DeviceError(f"the variable {name} holds {size} bytes, not {len(content)}")


def check_guards(index: int, whole: NDArray[np.uint8], start: int, size: int, filling: int) -> bytes:
    """The buffer within `whole`, if all around it is still `filling`."""
    before, content, after = np.split(whole, [start, start + size])
    for guard, first in ((after, size), (before, -start)):
        changed = np.flatnonzero(guard != filling)
        if changed.size:
            place = f"byte offset {first + changed[0]} of buffer {index}, which has {size} bytes"
            raise KernelFault(f"out-of-bounds write at {place}")
    return content.tobytes()


def argument_bytes(arguments: Sequence[Plain], addresses: Sequence[int]) -> list[bytes]:
    """The arguments as the kernel gets them, given where each buffer was put."""

    def resolved(argument: Plain) -> bytes:
        if isinstance(argument, Local):
            raise DeviceError("only an OpenCL kernel takes local memory as an argument")
        if isinstance(argument, Address):
            return ((addresses[argument.buffer] + argument.offset) % 2**64).to_bytes(8, "little")
        if isinstance(argument, Struct):
            content = bytearray(argument.content)
            for offset, address in argument.addresses:
                content[offset : offset + 8] = resolved(address)
            return bytes(content)
        return argument

    return [resolved(argument) for argument in arguments]
