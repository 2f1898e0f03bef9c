"""What profiling found of the buffers, and the choice that follows for them in a given format."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import networkx

from halfconv.choices import MOST_EXPONENT, BufferChoice, Format, Method
from halfconv.diagnostics import listed
from halfconv.models.transfers import Way, time_of

HEADROOM = 4  # For data that profiling did not see.
_GREATEST_HALF, _SMALL, _TARGET = 65504, 2.0**-8, 13  # A scaled buffer's largest value is near 2 ** 13.
_GREATEST_FLOAT, _LEAST_FLOAT = 3.38e38, 1e-30
_BYTES = {"double": 8, "float": 4, "bfloat16": 2, "half": 2}


@dataclass(frozen=True)
class Group:
    """Buffers that must be stored alike. Sizes are in the original's bytes."""

    names: tuple[str, ...]
    parameters: tuple[str, ...]  # Each as `kernel.parameter`.
    original: Format
    size: int
    seen: tuple[float, float] | None  # The least and the greatest finite value, if any was seen.
    uploads: tuple[int, ...] = field(default=(), repr=False)
    downloads: tuple[int, ...] = field(default=(), repr=False)
    unused: tuple[str, ...] = ()  # Those that no run used, so that nothing is known of their data.

    @property
    def label(self) -> str:
        return listed(list(self.names))

    @property
    def largest(self) -> float:
        return max(map(abs, self.seen or (0,)))

    def exponent(self, storage: Format) -> int | None:
        """None if its range rules that format out."""
        if self.seen is None or self.unused or _BYTES[storage] >= _BYTES[self.original]:
            return None
        if storage != "half":
            return 0 if not self.largest or _LEAST_FLOAT < self.largest < _GREATEST_FLOAT / HEADROOM else None
        if not self.largest or _SMALL <= self.largest <= _GREATEST_HALF / HEADROOM:
            return 0
        exponent = math.ceil(math.log2(self.largest)) - _TARGET
        return exponent if self.original == "float" and abs(exponent) <= MOST_EXPONENT else None

    @property
    def wide(self) -> BufferChoice:
        return BufferChoice(self.names, self.parameters, self.original, self.original)

    def narrowed(self, storage: Format, ways: Sequence[Way]) -> BufferChoice:
        choice = replace(self.wide, format=storage, exponent=self.exponent(storage) or 0)
        if self.seen and self.largest and not choice.exponent and storage == "half":
            low, high = self.seen
            ends = min(low * HEADROOM, low / HEADROOM), max(high * HEADROOM, high / HEADROOM)
            choice = replace(choice, range=tuple(float(f"{end:.3g}") for end in ends))
        if self.original != "float":
            return choice
        upload, download = _fastest(ways, "upload", self.uploads), _fastest(ways, "download", self.downloads)
        return replace(choice, upload=upload, download=download)

    def wired(self, storage: Format) -> BufferChoice:
        return replace(self.wide, exponent=self.exponent(storage) or 0, wire=True)

    def transfer_seconds(self, choice: BufferChoice, ways: Sequence[Way]) -> float:
        total = 0.0
        for direction, sizes in (("upload", self.uploads), ("download", self.downloads)):
            method = "wire" if choice.wire else getattr(choice, direction) if choice.is_narrowed else "plain"
            seconds = time_of(ways, direction, method, sizes)
            total += math.inf if seconds is None else seconds
        return total


def _fastest(ways: Sequence[Way], direction: str, sizes: Sequence[int]) -> Method:
    methods: tuple[Method, ...] = get_args(Method)
    times = {
        method: time for method in methods if (time := time_of(ways, direction, method, sizes)) is not None
    }
    return min(times, key=times.__getitem__, default="loop")


def joined(buffers: Sequence[Group], ties: Iterable[tuple[int, int]] = ()) -> list[Group]:
    """Those that share a parameter become one, as do those at the positions in `ties`."""
    graph = networkx.Graph(list(ties))
    graph.add_nodes_from(range(len(buffers)))
    graph.add_edges_from((at, name) for at, one in enumerate(buffers) for name in one.parameters)
    parts = (
        sorted(at for at in part if isinstance(at, int)) for part in networkx.connected_components(graph)
    )
    return [_merged([buffers[at] for at in part]) for part in sorted(parts)]


def _merged(groups: Sequence[Group]) -> Group:
    ends = [end for one in groups for end in one.seen or ()]
    return Group(
        tuple(dict.fromkeys(name for one in groups for name in one.names)),
        tuple(dict.fromkeys(name for one in groups for name in one.parameters)),
        groups[0].original,
        sum(one.size for one in groups),
        (min(ends), max(ends)) if ends else None,
        tuple(size for one in groups for size in one.uploads),
        tuple(size for one in groups for size in one.downloads),
        tuple(dict.fromkeys(name for one in groups for name in one.unused)),
    )
