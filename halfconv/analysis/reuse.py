"""Who else reads an element, and so where it could be kept.

Each load's relation is inverted at one element from the middle of the launch, which gives all that read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import islpy as isl

from halfconv.analysis.accesses import Access
from halfconv.analysis.relations import THREAD, WARP, Relations, TooHard

MOST_LOADS = 40  # Of one buffer. Past this, each is looked at alone.
_SET = isl.dim_type.set


@dataclass(frozen=True)
class Reuse:
    scope: Literal["iterations", "thread", "warp", "block", "launch"]
    factor: int  # How many iterations, accesses, threads or blocks read the element.
    placement: str


def reuse_of(load: Access, relations: Relations) -> list[Reuse]:
    if load.writes or any(atom.kind in ("data", "unknown") for atom in load.index.all_atoms):
        return []
    try:
        found: list[Reuse] = relations.ask(_reuse, load, relations)
    except TooHard:
        return []
    return [one for one in found if one.factor > 1]


def _reuse(load: Access, relations: Relations) -> list[Reuse]:
    relation = relations.of(load)
    if (at := _middle(relation.domain())) is None:
        return []
    element = _fixed(relation.domain(), at).apply(relation).lexmin()
    others = [one for one in relations.accesses if one.buffer is load.buffer]
    loads = [
        one
        for one in others
        if not one.writes and not any(a.kind in ("data", "unknown") for a in one.index.all_atoms)
    ]
    threads = None
    accesses = 0
    for one in loads if len(loads) <= MOST_LOADS else [load]:
        readers = (
            relations.of(one)
            .intersect_range(element)
            .domain()
            .project_out(_SET, len(THREAD), len(one.counters))
        )
        accesses += not _fixed(readers, at[: len(THREAD)]).is_empty()
        threads = readers if threads is None else threads.union(readers)
    assert threads is not None
    x, y, _ = relations.setting.block
    first = (at[3] + x * (at[4] + y * at[5])) // WARP * WARP
    warp = isl.Set(
        f"{{ [a, b, c, x, y, z] : {first} <= x + {x}y + {x * y}z < {first + WARP} }}", relation.get_ctx()
    )
    block = _fixed(threads, at[:3])
    in_warp, in_block = _count(block.intersect(warp)), _count(block)
    is_uniform = not any(atom in THREAD for atom in load.index.all_atoms)
    is_constant = is_uniform and not any(one.writes for one in others)
    return [
        Reuse(
            "iterations",
            _count(_fixed(relation.intersect_range(element).domain(), at[: len(THREAD)])),
            "a register",
        ),
        Reuse("thread", accesses, "a register"),
        Reuse(
            "warp",
            in_warp,
            "one broadcast" if load.lane_stride and not load.lane_stride.terms else "the first-level cache",
        ),
        Reuse("block", in_block * (in_block > in_warp), "a shared tile"),
        Reuse(
            "launch",
            _count(threads.project_out(_SET, 3, 3)),
            "constant or read-only memory" if is_constant else "the second-level cache",
        ),
    ]


def _middle(domain: Any) -> list[int] | None:
    at: list[int] = []
    for position in range(domain.dim(_SET)):
        low, high = domain.dim_min_val(position), domain.dim_max_val(position)
        if not low.is_int():
            return None
        choices = [(low.to_python() + (high if high.is_int() else low).to_python()) // 2, low.to_python()]
        at.append(
            next(one for one in choices if one == choices[-1] or not _fixed(domain, [*at, one]).is_empty())
        )
        domain = _fixed(domain, at)
    return at


def _fixed(points: Any, values: Sequence[int]) -> Any:
    for position, value in enumerate(values):
        points = points.fix_val(_SET, position, isl.Val(str(value), points.get_ctx()))
    return points


def _count(points: Any) -> int:
    """Zero where data decides how many there are."""
    return int(points.count_val().to_python()) if points.is_bounded() else 0
