"""The blocks that a kernel's author may have written it for."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.analysis.relations import WARP, Dim3, Setting
from halfconv.analysis.usage import Usage, with_unit_parameters
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find
from halfconv.ir.types import count_of

MOST_THREADS = 1024
_USUAL = {0: (), 1: (64,), 2: (32, 4), 3: (16, 4, 2)}
# For threads that cooperate: several whole warps, square tiles, and a power of two for trees.
_COOPERATING: dict[int, list[tuple[int, ...]]] = {
    0: [()],
    1: [(128,), (32,), (256,), (1024,)],
    2: [(16, 16), (32, 8), (32, 4), (8, 8)],
    3: [(8, 4, 2), (4, 8, 8), (32, 2, 2)],
}


def blocks(usage: Usage, launched: Sequence[Dim3], bound: int | None) -> list[Dim3]:
    """The likeliest first. `launched` are those in the file, and `bound` is from `__launch_bounds__`."""
    axes = [axis for axis in "xyz" if usage.reads("threadIdx", axis)]
    if usage.cooperates:
        found = [*launched, *_cooperating(usage, axes, bound)]
    else:
        usual = dict(zip(axes, _USUAL[len(axes)], strict=True))
        tiled = {axis: usage.tile(axis) or usual[axis] for axis in axes if not usage.reads("blockDim", axis)}
        found = [_block(usual | tiled), *launched, _block(usual)]
    most = min(bound or MOST_THREADS, MOST_THREADS)
    found = [block for block in dict.fromkeys(found) if math.prod(block) <= most and block[2] <= 64]

    def objections(block: Dim3) -> tuple[bool, ...]:
        splits_a_warp = usage.uses_warps and math.prod(block) % WARP != 0
        return usage.breaks_assertion(Setting(block, (1, 1, 1))), splits_a_warp and block not in launched

    return sorted(found, key=objections) or [_block(dict.fromkeys(axes[:1], most))]


def _block(extents: dict[str, int]) -> Dim3:
    return extents.get("x", 1), extents.get("y", 1), extents.get("z", 1)


def _cooperating(usage: Usage, axes: list[str], bound: int | None) -> Iterator[Dim3]:
    usual = _COOPERATING[len(axes)]
    choices = [_extents(usage, axis) for axis in axes]
    if len(axes) == 1 and bound:
        choices[0].insert(0, bound)
    choices = [own[:3] or [usual[0][position]] for position, own in enumerate(choices)]
    ranked = sorted(product(*map(enumerate, choices)), key=lambda picks: sum(rank for rank, _ in picks))
    derived = [tuple(extent for _, extent in picks) for picks in ranked]
    others = [(size,) for size in _named_sizes(usage)] if len(axes) == 1 else []
    every = [*derived[:4], *others[:2], *usual]
    for extents in sorted(every, key=lambda extents: bool(bound) and math.prod(extents) != bound):
        yield _block(dict(zip(axes, extents, strict=True)))


def _extents(usage: Usage, axis: str) -> list[int]:
    """How many threads along an axis fit between one row, tile or iteration and the next."""
    thread, votes = Atom(f"threadIdx.{axis}"), Counter[int]()
    shared = [(one.index, count_of(one.buffer.type)) for one in usage.shared]
    # A kernel that asks for the size of its block does not build it into its global indices.
    others = [] if usage.reads("blockDim", axis) else [(value, 0) for value in usage.polynomials]
    for group in (shared, others):
        for extent in {room for value, length in group if (room := _room(value, thread, length))}:
            unpadded = 1 << extent.bit_length() - 1
            votes[unpadded if extent - unpadded == 1 and unpadded > 2 else extent] += 1
            votes[unpadded] += 0
    if pinned := usage.pinned.get(f"blockDim.{axis}"):
        votes[pinned] += 3
    # A block that is too large overruns or overlaps. One that is too small more often just does less.
    return sorted(votes, key=lambda extent: (extent < 4, -votes[extent], extent))


def _room(value: Polynomial, thread: Atom, length: int) -> int | None:
    value = with_unit_parameters(value)
    step = abs((value.slope(thread) or Polynomial()).constant or 0)
    jumps = [abs(factor) for atoms, factor in value.terms if len(atoms) == 1 and atoms[0].kind != "unknown"]
    room = min((jump for jump in (*jumps, length) if jump > step), default=0) // step if step else 0
    return room if 1 < room <= MOST_THREADS else None


def _named_sizes(usage: Usage) -> list[int]:
    """Macros and template constants that could be the size of a block."""
    named = (
        int(one.value)
        for one in find(usage.function.body, ir.Literal)
        if one.name and isinstance(one.value, int)
    )
    return sorted({value for value in named if WARP < value <= MOST_THREADS and value % WARP == 0})
