"""A running program's allocations: which buffer each is, and what is in it."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import ml_dtypes
import numpy as np

from halfconv.check import store
from halfconv.check.channel import Channel
from halfconv.check.frames import Frame
from halfconv.check.measure import joined, scan_of
from halfconv.check.trace import Buffer, Scan
from halfconv.ir.types import FORMATS
from halfconv.passes.memory import layouts

Place = str | tuple[int, tuple[Frame, ...]]  # A variable's name, or a host thread and its calls.
_COPY = re.compile(r"_half_?\d*$")
Places = dict[Place, list[Buffer]]  # The buffers that each place in a program allocates, in order.
_NARROW = {"half": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}
_BYTES = {name: type_.bits // 8 for name, type_ in FORMATS.items()}


@dataclass(eq=False)
class Block:
    """A live allocation. Except for `address` and `size`, its bytes are counted as the original's."""

    address: int
    size: int
    buffer: Buffer | None  # None for a helper's staging memory.
    format: str | None = None
    is_fresh: bool = True
    is_scanned: bool = False
    is_passed: bool = False  # To some launch.
    staged: "tuple[Block, int] | None" = None  # Where a helper last filled it from.
    places: layouts.Places | None = None  # If its elements are rearranged.
    original_size: int = 0
    factor: float = 1.0  # Of the values that it stands for, over those that it holds.

    @property
    def scale(self) -> int:
        return (_ratio(self.buffer, self.format) if self.buffer else 2) if self.format else 1

    @property
    def length(self) -> int:
        if self.places:  # It was rounded up.
            return min(self.original_size, self.size * self.scale // self.places.pitch * self.places.length)
        return self.size * self.scale

    def offset_of(self, address: int) -> int:
        """Among rearranged elements, `address` must start a panel or a row."""
        offset = (address - self.address) * self.scale
        return offset // self.places.pitch * self.places.length if self.places else offset


class Pairing:
    """Finds the original's buffer for an allocation. In the original's own run, there is nothing to find.

    A thread's places are paired in the order in which they first allocate, which no loop's length changes.
    """

    def __init__(self, originals: Places | None, storage: str) -> None:
        self._storage = storage
        self.places: Places = {}
        self._unpaired = dict(originals or {})
        self._paired: Places = {}
        self._narrow: set[Buffer] = set()
        self._originals_of_copies: dict[Place, Place] = {}

    def buffer(self, place: Place, new: Buffer, live: set[Buffer]) -> tuple[Buffer, bool]:
        """The buffer, which is `new` if no run has had it yet, and whether this run narrows it."""
        place = self._standing_for(place)
        known = self.places.setdefault(place, [])
        if free := next((buffer for buffer in known if buffer not in live), None):
            return free, free in self._narrow
        if not known:
            self._paired[place] = self._pair(place, new)
        theirs = self._paired[place]
        buffer = theirs[len(known)] if len(known) < len(theirs) else new
        model = theirs[min(len(known), len(theirs) - 1)] if theirs else None
        if model and model.size != new.size and (self._is_narrowed(model, new) or model.is_planned_narrow):
            buffer.is_planned_double = model.is_planned_double
            self._narrow.add(buffer)
        known.append(buffer)
        return buffer, buffer in self._narrow

    def _standing_for(self, place: Place) -> Place:
        """One line may call a wrapper twice, and once converted call two copies of it."""
        if place not in self._originals_of_copies:
            waiting = (key for key, known in self.places.items() if len(known) < len(self._paired[key]))
            alike = (key for key in waiting if _differ_by_copies(key, place))
            self._originals_of_copies[place] = min(
                alike, key=lambda key: len(self.places[key]), default=place
            )
        return self._originals_of_copies[place]

    def _pair(self, place: Place, new: Buffer) -> list[Buffer]:
        if isinstance(place, str):  # A variable's name.
            return self._unpaired.pop(place, [])
        alike = {
            key: theirs[0]
            for key, theirs in self._unpaired.items()
            if theirs[0].space == new.space and not isinstance(key, str)
        }
        alike = {key: first for key, first in alike.items() if key[0] == place[0]} or alike
        fitting = (
            key
            for key, first in alike.items()
            if first.size == new.size or self._is_narrowed(first, new) or first.is_planned_rearranged
        )
        return self._unpaired.pop(next(fitting, next(iter(alike)))) if alike else []

    def _is_narrowed(self, original: Buffer, new: Buffer) -> bool:
        narrow = _BYTES[self._storage]
        return original.size // (narrow * _ratio(original, self._storage)) * narrow == new.size


def _differ_by_copies(one: Place, other: Place) -> bool:
    if isinstance(one, str) or isinstance(other, str) or (one[0], len(one[1])) != (other[0], len(other[1])):
        return False
    differing = ((a.function, b.function) for a, b in zip(one[1], other[1], strict=True) if a != b)
    return all(a != b and _COPY.sub("", a) == _COPY.sub("", b) for a, b in differing)


def _ratio(buffer: Buffer, storage: str) -> int:
    """How many times as large its elements are in the original."""
    return (8 if buffer.is_planned_double else 4) // _BYTES[storage]


class Memory:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._starts: list[int] = []
        self._widened: dict[str, np.ndarray] = {}
        self.blocks: dict[int, Block] = {}
        self.live: set[Buffer] = set()
        self.managed: dict[Block, None] = {}

    def add(self, block: Block) -> None:
        self.remove(block.address)
        bisect.insort(self._starts, block.address)
        self.blocks[block.address] = block
        if block.buffer:
            self.live.add(block.buffer)
            if block.buffer.space == "managed":
                self.managed[block] = None

    def remove(self, address: int) -> None:
        if block := self.blocks.pop(address, None):
            del self._starts[bisect.bisect_left(self._starts, address)]
            self.live.discard(block.buffer)
            self.managed.pop(block, None)

    def at(self, address: int) -> Block | None:
        index = bisect.bisect_right(self._starts, address)
        block = self.blocks[self._starts[index - 1]] if index else None
        return block if block and address < block.address + block.size else None

    def read(self, block: Block, ranges: Sequence[tuple[int, int]]) -> bytes | None:
        scale = block.scale
        if block.places:
            raw = self._in_order(block, block.places, ranges)
        else:
            raw = self._channel.read(
                [(block.address + start // scale, size // scale) for start, size in ranges]
            )
        if raw is None:
            return None
        if block.format and block.buffer and block.buffer.is_planned_double:
            narrow = np.dtype(_NARROW[block.format])
            with np.errstate(invalid="ignore"):
                return np.frombuffer(raw, narrow, len(raw) // narrow.itemsize).astype(np.float64).tobytes()
        if block.format:
            if block.format not in self._widened:  # A table is several times as fast as NumPy's conversion.
                patterns = np.arange(1 << 16, dtype=np.uint16).view(_NARROW[block.format])
                self._widened[block.format] = patterns.astype(np.float32)
            values = self._widened[block.format].take(np.frombuffer(raw, np.uint16, len(raw) // 2))
            with np.errstate(all="ignore"):
                return (values if block.factor == 1 else values * np.float32(block.factor)).tobytes()
        return self._without_pointers(raw) if block.buffer and block.buffer.element is None else raw

    def _in_order(
        self, block: Block, places: layouts.Places, ranges: Sequence[tuple[int, int]]
    ) -> bytes | None:
        size, pieces = 4 // block.scale, list[np.ndarray]()
        for start, length in ranges:
            first, end = start // 4, (start + length) // 4
            # The end of one long row lies a whole panel from the start of the next.
            cut = (
                min(end, first - first % places.length + places.length)
                if length // 4 < places.length
                else end
            )
            pieces += [places[np.arange(*ends)] for ends in ((first, cut), (cut, end)) if ends[0] < ends[1]]
        spans = [(int(piece.min()), int(piece.max() - piece.min()) + 1) for piece in pieces]
        raw = self._channel.read([(block.address + low * size, count * size) for low, count in spans])
        if raw is None:
            return None
        elements, starts = (
            np.frombuffer(raw, f"u{size}"),
            accumulate((count for _, count in spans), initial=0),
        )
        return b"".join(
            elements[piece - piece.min() + at].tobytes() for piece, at in zip(pieces, starts, strict=False)
        )

    def chunks(self, block: Block, start: int, end: int) -> Iterator[bytes]:
        for piece in store.pieces(start, end):
            if (content := self.read(block, [piece])) is None:
                return
            yield content

    def sample(self, block: Block) -> bytes | None:
        return self.read(block, store.windows(block.length))

    def scan(self, block: Block, element: np.dtype) -> Scan:
        return joined(scan_of(chunk, element) for chunk in self.chunks(block, 0, block.length))

    def _without_pointers(self, raw: bytes) -> bytes:
        """Addresses in a struct differ from run to run, and mean the same."""
        content = bytearray(raw)
        words = np.frombuffer(content, np.uint64, len(raw) // 8)
        starts = np.array(self._starts, np.uint64)
        if starts.size:
            ends = starts + np.array([self.blocks[start].size for start in self._starts], np.uint64)
            index = np.searchsorted(starts, words, side="right") - 1
            words[(index >= 0) & (words <= ends[index])] = 0
        return bytes(content)
