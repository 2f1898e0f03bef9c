"""Estimates what a launch costs in sectors of global memory, and predicts its time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from halfconv.analysis.relations import SECTOR_BYTES, Setting
from halfconv.analysis.shares import Share
from halfconv.diagnostics import Unsupported
from halfconv.ir.nodes import Body, Function, Loop
from halfconv.ir.traverse import walk
from halfconv.limits import MAX_ESTIMATED_LOOPS, NAME


@dataclass(frozen=True)
class Machine:
    """Round figures for a GPU in a data centre. None was measured."""

    multiprocessors: int = 80
    hertz: float = 1.5e9
    resident_warps: int = 48  # In one multiprocessor.
    dram_bytes_per_second: float = 900e9
    launch_seconds: float = 2e-6
    # The cycles for which each of these keeps a multiprocessor's path to memory busy.
    loaded_sector_cycles: float = 1.0
    stored_sector_cycles: float = 2.0  # Stores write through to the second-level cache.
    pass_cycles: float = 1.0
    barrier_cycles: float = 2.0  # For each warp.
    issue_cycles: float = 2.0  # For an instruction, on each of the schedulers.
    schedulers: int = 4  # In one multiprocessor.
    # The cycles for which a warp waits.
    global_latency: float = 400.0
    shared_latency: float = 30.0
    barrier_latency: float = 40.0
    loads_in_flight: float = 4.0  # Of one warp.


TYPICAL_GPU = Machine()


@dataclass(frozen=True)
class Cost:
    sectors: int  # Distinct 32-byte sectors of each warp-wide access to global memory, over the launch.
    seconds: float
    exact: bool  # No address, branch or trip count that matters to `sectors` had to be guessed.
    shares: tuple[Share, ...] = ()
    dram_bytes: int = 0
    bound: str = ""  # What takes longest: "DRAM", "the caches", "latency" or "instructions".
    instructions: float = 0.0  # Issued by warps. A rough figure.


def estimate(
    function: Function,
    setting: Setting,
    sizes: Mapping[str, int] = MappingProxyType({}),
    width: int = 1,
    lanes: Literal["threads", "iterations"] = "threads",
    machine: Machine = TYPICAL_GPU,
) -> Cost:
    """`sizes` overrides the bytes of an element, by buffer. `width` costs it as if it were packed.

    A large launch is sampled, so estimates within about 2% of each other are a tie.
    """
    from halfconv.analysis.traffic.counting import shares_of  # It needs NumPy, which is slow to import.

    if _loop_depth(function.body) > MAX_ESTIMATED_LOOPS:
        raise Unsupported(f"its loops nest more than {MAX_ESTIMATED_LOOPS} deep", function.span, NAME)
    return cost_of(*shares_of(function, setting, sizes, width, lanes), math.prod(setting.grid or ()), machine)


def cost_of(
    shares: tuple[Share, ...], instructions: float, blocks: int, machine: Machine = TYPICAL_GPU
) -> Cost:
    dram_bytes, warps = _distinct_bytes(shares), max((share.warps for share in shares), default=1)
    issuing = max(min(min(machine.multiprocessors, blocks) * machine.schedulers, warps), 1)
    times = {
        "DRAM": dram_bytes / machine.dram_bytes_per_second,
        "the caches": sum(busy_seconds(share, blocks, machine) for share in shares),
        "latency": sum(_waiting_seconds(share, machine) for share in shares),
        "instructions": instructions * machine.issue_cycles / issuing / machine.hertz,
    }
    return Cost(
        round(sum(share.sectors for share in shares)),
        machine.launch_seconds + math.hypot(*times.values()),  # They overlap, but never wholly.
        all(share.exact for share in shares if share.space == "global"),
        shares,
        dram_bytes,
        max(times, key=times.__getitem__),
        instructions,
    )


def _loop_depth(body: Body) -> int:
    loops = (node for node in walk(body, into_loops=False) if isinstance(node, Loop))
    return max((1 + _loop_depth(loop.body) for loop in loops), default=0)


def busy_seconds(share: Share, blocks: int, machine: Machine = TYPICAL_GPU) -> float:
    """For how long it occupies the caches of the multiprocessors that run it."""
    cycles = share.sectors * (machine.stored_sector_cycles if share.writes else machine.loaded_sector_cycles)
    cycles += share.passes * (machine.barrier_cycles if share.space == "barrier" else machine.pass_cycles)
    return cycles / max(min(machine.multiprocessors, blocks, share.warps), 1) / machine.hertz


def _waiting_seconds(share: Share, machine: Machine) -> float:
    if share.space == "barrier":
        cycles = machine.barrier_latency
    else:
        latency = machine.global_latency if share.space == "global" else machine.shared_latency
        cycles = 0.0 if share.writes else latency / machine.loads_in_flight
    at_once = max(min(machine.multiprocessors * machine.resident_warps, share.warps), 1)
    return share.requests * cycles / at_once / machine.hertz


def _distinct_bytes(shares: Sequence[Share]) -> int:
    """Each buffer is read once and written once at most, as if the caches held all that is used again."""
    streams = defaultdict[tuple[str, bool], list[Share]](list)
    for share in shares:
        if share.sectors:
            streams[share.buffer, share.writes].append(share)
    total = 0.0
    for stream in streams.values():
        span = max(one.extent[1] for one in stream) - min(one.extent[0] for one in stream)
        each = (min(one.sectors * SECTOR_BYTES, one.extent[1] - one.extent[0]) for one in stream)
        total += min(span, sum(each))
    return round(total)
