"""Runs a few blocks of a launch on the CPU device, and scales what they did to the whole grid."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from halfconv.devices.interface import Dim3, Launch, Tally
from halfconv.devices.select import open_device
from halfconv.models.work import Work
from halfconv.prediction.opcodes import work_of

FIRST_BLOCKS, MOST_BLOCKS = 3, 64
BLOCK_INSTRUCTIONS, ALL_INSTRUCTIONS = 4_000_000, 30_000_000  # Summed over threads.
WHERE_ALIKE = 4_000_000  # The same, if the first blocks all did as much.
_STEPS = 0.8191725134, 0.6710436067, 0.5497004779  # Their multiples spread evenly over a cube.
_TRAFFIC = (
    "global_loads global_stores global_bytes loaded_sectors stored_sectors shared_requests shared_passes"
)


class Sampled(NamedTuple):
    work: Work
    blocks: int  # That were run.
    is_whole: bool  # Whether each ran to its end.


def sampled(launch: Launch, estimated: Work) -> Sampled:
    """`estimated` has the footprint, and the length of blocks that are too long to run.

    Raises KernelFault or DeviceError.
    """
    blocks = math.prod(launch.grid)
    tallies = _run(launch, spread(launch.grid, FIRST_BLOCKS))
    lengths = {sum(threads for threads, _ in one.opcodes.values()) for one in tallies}
    allowed = ALL_INSTRUCTIONS if len(lengths) > 1 else WHERE_ALIKE
    affordable = min(allowed // max(lengths), MOST_BLOCKS, blocks)
    if affordable > len(tallies) and all(one.is_finished for one in tallies):
        tallies = _run(launch, spread(launch.grid, affordable))
    work = work_of(_total(tallies), math.prod(launch.block)).scaled(blocks / len(tallies))
    if not (is_whole := all(one.is_finished for one in tallies)):
        work = _continued(work, estimated)
    footprint = {"read_bytes": estimated.read_bytes, "written_bytes": estimated.written_bytes}
    known = {name: size for name, size in footprint.items() if size}
    return Sampled(work.with_counts(known | {"blocks": blocks}), len(tallies), is_whole)


def spread(grid: Dim3, count: int) -> tuple[Dim3, ...]:
    """One from each of `count` equal slices of the longest axis, and scattered along the others."""
    if math.prod(grid) <= count:
        return tuple((x, y, z) for z, y, x in itertools.product(*map(range, reversed(grid))))
    longest = grid.index(max(grid))

    def along(axis: int, turn: int) -> int:
        share = (0.5 + turn * _STEPS[axis]) % 1
        return int(((turn + share) / count if axis == longest else share) * grid[axis])

    return tuple((along(0, turn), along(1, turn), along(2, turn)) for turn in range(count))


def _run(launch: Launch, chosen: tuple[Dim3, ...]) -> tuple[Tally, ...]:
    return (
        open_device("cpu").run(replace(launch, sample=chosen, instruction_limit=BLOCK_INSTRUCTIONS)).tallies
    )


def _total(tallies: Sequence[Tally]) -> Tally:
    opcodes: dict[str, tuple[int, int]] = {}
    for opcode, (threads, warps) in (item for one in tallies for item in one.opcodes.items()):
        earlier = opcodes.get(opcode, (0, 0))
        opcodes[opcode] = earlier[0] + threads, earlier[1] + warps
    names = vars(tallies[0]).keys() - {"opcodes", "is_finished", "shared_size"}
    sums: dict[str, Any] = {name: sum(getattr(one, name) for one in tallies) for name in names}
    return replace(tallies[0], opcodes=opcodes, **sums)


def _continued(begun: Work, estimated: Work) -> Work:
    """The estimate has accesses exactly and instructions roughly, so a loop goes by accesses if it can."""

    def requests(work: Work) -> float:
        return (work.global_loads or 0) + (work.global_stores or 0) + work.shared_requests

    by_requests = max(requests(estimated) / max(requests(begun), 1), 1)
    by_instructions = estimated.instructions / begun.instructions
    traffic = begun.scaled(by_requests)
    whole = traffic if 2 * by_requests > by_instructions else begun.scaled(by_instructions)
    return whole.with_counts({name: getattr(traffic, name) for name in _TRAFFIC.split()})
