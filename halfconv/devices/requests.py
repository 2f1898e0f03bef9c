"""A launch as plain bytes, as it travels to a worker, and the checks that every device makes of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from halfconv.devices.interface import Address, Counts, DeviceError, Dim3, Struct

if TYPE_CHECKING:  # Only the worker pays for importing the parser.
    from halfconv.devices.ptx_syntax import Function

LARGEST_GRID = (2**31 - 1, 65535, 65535)
LARGEST_BLOCK = (1024, 1024, 64)
MOST_THREADS = 1024


@dataclass(frozen=True)
class Request:
    """The fields mean what they do in `Launch`."""

    entry: str
    grid: Dim3
    block: Dim3
    arguments: tuple[bytes | Address | Struct, ...]
    buffers: tuple[bytes, ...]
    symbols: dict[str, bytes]
    shared_bytes: int
    count: bool
    repeats: int
    instruction_limit: int | None
    contrary: bool = False
    strict_masks: bool = False


@dataclass(frozen=True)
class Reply:
    buffers: tuple[bytes, ...]
    counts: Counts | None
    seconds: float | None


@dataclass(frozen=True)
class Identity:
    kind: str
    name: str
    arch: str | None


class Backend(Protocol):
    """A device as the worker sees it."""

    identity: Identity

    def run(self, ptx: str, request: Request) -> Reply: ...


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


def argument_bytes(arguments: Sequence[bytes | Address | Struct], addresses: Sequence[int]) -> list[bytes]:
    """The arguments as the kernel gets them, given where each buffer was put."""

    def resolved(argument: bytes | Address | Struct) -> bytes:
        if isinstance(argument, Address):
            return ((addresses[argument.buffer] + argument.offset) % 2**64).to_bytes(8, "little")
        if isinstance(argument, Struct):
            content = bytearray(argument.content)
            for offset, address in argument.addresses:
                content[offset : offset + 8] = resolved(address)
            return bytes(content)
        return argument

    return [resolved(argument) for argument in arguments]
