"""What tuning has decided for a program, as plain data. A conversion follows it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Format = Literal["double", "float", "bfloat16", "half"]
Method = Literal["loop", "threads", "pipeline", "kernel"]
MOST_EXPONENT = 112  # Both 2 to this power and its inverse are normal floats.


@dataclass(frozen=True)
class BufferChoice:
    """For buffers that must be stored alike, because one pointer or parameter stands for them all."""

    names: tuple[str, ...]
    parameters: tuple[str, ...]  # Each as `kernel.parameter`.
    original: Format
    format: Format
    exponent: int = 0  # What is stored, or sent, is the value over 2 to this power.
    range: tuple[float, ...] = ()  # The least and the greatest value that arithmetic may count on.
    wire: bool = False  # Whether it keeps its format on the device, and is narrowed only to cross the bus.
    upload: Method = "loop"
    download: Method = "loop"

    @property
    def is_narrowed(self) -> bool:
        return self.format != self.original


@dataclass(frozen=True)
class KernelChoice:
    name: str
    arith: Literal["auto", "half", "float"] = "float"
    width: int | None = None  # None leaves it to the converter.


@dataclass(frozen=True)
class Choices:
    storage: Literal["float", "bfloat16", "half"]
    buffers: tuple[BufferChoice, ...]
    kernels: tuple[KernelChoice, ...]  # Any other is kept.

    def of_kernel(self, name: str) -> KernelChoice | None:
        return next((one for one in self.kernels if one.name == name), None)

    def narrowed_in(self, kernel: str) -> dict[str, BufferChoice]:
        """By the names of its parameters."""
        pairs = ((path.partition("."), one) for one in self.buffers for path in one.parameters)
        return {name: one for (own, _, name), one in pairs if own == kernel and one.is_narrowed}

    def of_buffer(self, parameters: Iterable[str], names: Iterable[str]) -> BufferChoice | None:
        """One that no kernel takes goes by its name."""
        passed, known = set(parameters), set(names)
        found = (one for one in self.buffers if passed.intersection(one.parameters))
        named = (one for one in self.buffers if known.intersection(one.names))
        return next(found if passed else named, None)


NOTHING = Choices("half", (), ())  # It keeps the original.
