"""Estimates what a launch demands from the kernel's text alone, and predicts its time on a GPU."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.relations import SECTOR_BYTES, Setting
from halfconv.analysis.shares import Share
from halfconv.diagnostics import Unsupported
from halfconv.ir.nodes import Body, Function, Loop
from halfconv.ir.traverse import declared, walk
from halfconv.ir.types import count_of
from halfconv.limits import MAX_ESTIMATED_LOOPS, NAME
from halfconv.models import analytical
from halfconv.models.hardware import Hardware
from halfconv.models.work import Work
from halfconv.plan import profile_for


@dataclass(frozen=True)
class Cost:
    sectors: int  # Distinct 32-byte sectors of each warp-wide access to global memory, over the launch.
    seconds: float
    exact: bool  # No address, branch or trip count that matters to `sectors` had to be guessed.
    shares: tuple[Share, ...] = ()
    bound: str = ""  # What takes longest.
    work: Work = Work(1, 1, 0)  # noqa: RUF009 - it is frozen.

    @property
    def dram_bytes(self) -> int:
        return round((self.work.read_bytes or 0) + (self.work.written_bytes or 0))


def estimate(
    function: Function,
    setting: Setting,
    sizes: Mapping[str, int] = MappingProxyType({}),
    width: int = 1,
    lanes: Literal["threads", "iterations"] = "threads",
    gpu: Hardware | None = None,
) -> Cost:
    """`sizes` overrides the bytes of an element, by buffer. `width` costs it as if it were packed.

    A large launch is sampled, so estimates within about 2% of each other are a tie.
    """
    from halfconv.analysis.traffic.counting import keeps_blocks, shares_of  # NumPy is slow to import.

    if _loop_depth(function.body) > MAX_ESTIMATED_LOOPS:
        raise Unsupported(f"its loops nest more than {MAX_ESTIMATED_LOOPS} deep", function.span, NAME)
    blocks, threads = math.prod(setting.grid or ()), math.prod(setting.block)
    if lanes == "threads" and keeps_blocks(function):
        threads = math.ceil(threads / width)
    elif lanes == "threads":
        blocks = math.ceil(blocks / width)
    arrays = (one.type for one in declared(function.body) if one.space == "shared")
    held = sum(count_of(one) * element_bytes(one) for one in arrays)
    shares, instructions = shares_of(function, setting, sizes, width, lanes)
    return cost_of(shares, instructions, Work(blocks, threads, 0, block_shared_bytes=held), gpu)


def cost_of(
    shares: tuple[Share, ...], instructions: Mapping[str, float], launch: Work, gpu: Hardware | None
) -> Cost:
    """`instructions` are by the names of `Work`'s fields, and `launch` has only a shape."""

    def total(field: str, *spaces: str, writes: bool | None = None) -> float:
        chosen = (one for one in shares if one.space in spaces and writes in (None, one.writes))
        return float(sum(getattr(one, field) for one in chosen))

    work = replace(
        launch,
        barriers=total("requests", "barrier"),
        global_loads=total("requests", "global", writes=False),
        global_stores=total("requests", "global", writes=True),
        shared_requests=total("requests", "shared"),
        shared_passes=total("passes", "shared", "constant"),
        constant_requests=total("requests", "constant"),
        loaded_sectors=total("sectors", "global", writes=False),
        stored_sectors=total("sectors", "global", writes=True),
        read_bytes=_distinct_bytes([one for one in shares if not one.writes]),
        written_bytes=_distinct_bytes([one for one in shares if one.writes]),
    )
    work = work.with_counts(instructions)
    timing = analytical.estimate(work, gpu or profile_for().hardware)
    is_exact = all(share.exact for share in shares if share.space == "global")
    return Cost(round(total("sectors", "global")), timing.seconds, is_exact, shares, timing.bound, work)


def _loop_depth(body: Body) -> int:
    loops = (node for node in walk(body, into_loops=False) if isinstance(node, Loop))
    return max((1 + _loop_depth(loop.body) for loop in loops), default=0)


def busy_seconds(share: Share, whole: Cost, gpu: Hardware) -> float:
    """For how long it occupies the first-level caches."""
    queues = analytical.estimate(cost_of((share,), {}, whole.work, gpu).work, gpu).queues
    return queues.l1 + queues.shared


def _distinct_bytes(shares: Sequence[Share]) -> float:
    streams = defaultdict[str, list[Share]](list)
    for share in shares:
        if share.sectors:
            streams[share.buffer].append(share)
    total = 0.0
    for stream in streams.values():
        span = max(one.extent[1] for one in stream) - min(one.extent[0] for one in stream)
        each = (min(one.sectors * SECTOR_BYTES, one.extent[1] - one.extent[0]) for one in stream)
        total += min(span, sum(each))
    return total
