"""What one run of a program did. Offsets, lengths and values are as in the original, even where narrowed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from halfconv.check.frames import Frame
from halfconv.check.store import Blob
from halfconv.diagnostics import Span

Space = Literal["device", "managed", "pinned", "registered", "symbol"]
Direction = Literal["upload", "download", "device", "fill"]


@dataclass(eq=False)
class Buffer:
    """Memory that both runs have. What one place in the program frees and allocates again is one buffer."""

    space: Space
    size: int
    frames: tuple[Frame, ...]
    instruction: tuple[int, ...] = ()  # Tells two calls on one line apart. Empty for a library's.
    name: str = ""
    element: np.dtype | None = None  # None if nothing gives it away.
    format: str | None = None  # Of the converted program, if that narrows it.
    reason: str | None = None  # Why it stays float.
    exponent: int = 0  # Once it is narrowed, it holds its values over 2 to this power.
    planned_name: str = ""
    is_planned_narrow: bool = False
    is_planned_double: bool = False
    is_planned_rearranged: bool = False
    sizes: list[int] = field(default_factory=list)  # Each time that the original allocated it.
    parameters: dict[tuple[str, str], None] = field(default_factory=dict)  # Of kernels, in order of use.
    planned_parameters: tuple[
        tuple[str, str], ...
    ] = ()  # The same from the source, down to a struct's member.

    @property
    def floating(self) -> np.dtype | None:
        """Its element, if that is of a kind that may be narrowed."""
        wide = np.dtype(np.float64 if self.is_planned_double else np.float32)
        return wide if self.element is not None and self.element == wide else None

    @property
    def span(self) -> Span | None:
        return self.frames[0].span if self.frames else None


@dataclass(frozen=True, slots=True)
class Scan:
    """Of all the values in a buffer. The range is of the finite ones."""

    non_finite: int
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, slots=True)
class Allocation:
    buffer: Buffer | None  # None for a helper's own.
    size: int  # As asked for.
    seconds: float
    launches_before: int


@dataclass(frozen=True, slots=True)
class Transfer:
    direction: Direction
    source: Buffer | None
    target: Buffer | None
    size: int  # As moved.
    seconds: float
    launches_before: int
    site: Span | None


@dataclass(slots=True)
class Use:
    """A buffer that a launch was given. Samples and scans are missing where the budget did not allow them."""

    buffer: Buffer
    parameters: tuple[str, ...]  # That it is passed as, or in. A name is empty if it is not known.
    may_write: bool
    is_fresh: bool  # No launch has seen it since the host filled it.
    before: Blob | None = None
    after: Blob | None = None
    scan_before: Scan | None = None
    scan_after: Scan | None = None


@dataclass(slots=True)
class Launch:
    number: int  # From 1.
    kernel: str  # As the original names it.
    entry: str
    site: Span | None
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    stream: int
    scalars: bytes
    uses: list[Use]
    seconds: float = 0.0
    error: str = ""
    thread: int = 0  # Of the host, in the order in which the program started them.

    def __str__(self) -> str:
        return f"launch {self.number} ({self.kernel})"


@dataclass(slots=True)
class Download:
    """Copies from one buffer with no launch between them, or shared memory when the host may read it."""

    buffer: Buffer
    launches_before: int
    site: Span | None
    thread: int
    ranges: list[tuple[int, int]] = field(default_factory=list)  # Starts and ends.
    values: Blob | None = None
    is_sample: bool = False
    scan: Scan = Scan(0)

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.ranges)


Step = Launch | Download


@dataclass
class Trace:
    buffers: list[Buffer] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    copy_errors: dict[str, Span | None] = field(default_factory=dict)
    unseen: set[str] = field(default_factory=set)  # Calls whose effects are not recorded.

    @property
    def downloads(self) -> list[Download]:
        return [step for step in self.steps if isinstance(step, Download)]

    def feeding(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        """These, and the buffers whose values can reach them through launches and copies."""
        found = set(buffers)
        events: list[Launch | Transfer] = [*self.launches, *self.transfers]
        events.sort(key=lambda one: one.number if isinstance(one, Launch) else one.launches_before)
        for event in reversed(events):
            if isinstance(event, Transfer):
                found.update([event.source] if event.source and event.target in found else [])
            elif any(use.may_write and use.buffer in found for use in event.uses):
                found.update(use.buffer for use in event.uses)
        return found
