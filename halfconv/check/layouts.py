"""Learns from a converted program's launches which of its allocations are rearranged, and how."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from halfconv.attempt import Attempt
from halfconv.emit.kernel import scalar_name
from halfconv.frontend.parameters import leaves
from halfconv.frontend.program import Kernel
from halfconv.ir.types import Scalar
from halfconv.passes.memory.layouts import Places

REARRANGES = "halfconv::rearrange_kernel"
_PLAIN_SOURCE, _PLAIN_TARGET = 1, 2  # As in emit/layouts.cuh.


@dataclass(frozen=True)
class Sighting:
    address: int
    places: Places
    size: int  # Of an element.


@dataclass(frozen=True)
class Move:
    """A launch of the helper behind uploads, downloads, copies and fills. A plain end is None."""

    target: Sighting | None
    source: Sighting | None
    count: int

    @staticmethod
    def of(values: Sequence[bytes]) -> "Move":
        to, start, length, height, pitch, size, count, plain = struct.unpack_from("=7Qi", b"".join(values))
        target, source = (Sighting(address, Places(length, height, pitch), size) for address in (to, start))
        return Move(
            target if plain != _PLAIN_TARGET else None,
            source if start and plain != _PLAIN_SOURCE else None,
            count,
        )


def sightings(attempts: Sequence[Attempt], entry: str, values: Sequence[bytes]) -> Iterator[Sighting]:
    """Of a launch of `entry`, which stands for one of `attempts`. A buffer may not have been uploaded."""
    variants = [
        one.rearranged
        for one in attempts
        if one.rearranged and len(values) >= len(one.kernel.parameters)
        if entry.rpartition("::")[2].startswith(scalar_name(one.rearranged.kernel))
    ]
    # Among overloads that differ, a download will tell.
    if len({one.kernel.rearranged for one in variants}) == 1 and (plan := variants[0].plan):
        arguments = dict(_integers(variants[0].kernel, values))
        for name, layout in variants[0].layouts.items():
            size = plan.stored.bits // 8 if name in plan.narrowed else 4
            yield Sighting(arguments[name], layout.places(arguments), size)


def _integers(kernel: Kernel, values: Sequence[bytes]) -> Iterator[tuple[str, int]]:
    """Pointers count too."""
    for parameter, value in zip(kernel.parameters, values, strict=False):
        is_signed = isinstance(parameter.type, Scalar) and parameter.type.kind == "signed"
        yield parameter.name, int.from_bytes(value, "little", signed=is_signed)
        for leaf in leaves(kernel.records[parameter]) if parameter in kernel.records else ():
            yield f"{parameter.name}.{leaf.path}", int.from_bytes(value[leaf.offset :][:8], "little")
