"""Runs neighbouring threads along the axis on which memory is contiguous.

    int row = blockIdx.x * blockDim.x + threadIdx.x;        int row = blockIdx.y * blockDim.y + threadIdx.y;
    int col = blockIdx.y * blockDim.y + threadIdx.y;   ->   int col = blockIdx.x * blockDim.x + threadIdx.x;
    y[row * n + col] = ...                                  y[row * n + col] = ...

Independent threads may run in any order, so nothing need be known of their buffers.
"""

from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import binary
from halfconv.passes.memory.extents import Reach
from halfconv.passes.memory.geometry import Declined, Mapped, threads_along, wide
from halfconv.passes.memory.positions import Positions, position_along
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.plan import Plan

BLOCK = (32, 8, 1)
LEAST_ALONG_X = 8  # With fewer, most of each warp would be idle.


def exchange(positions: Positions, plan: Plan) -> Mapped:
    reach = Reach(positions)

    def contiguity(axis: str) -> int:
        slopes = ((access, access.index.slope(reach.at[axis])) for access in reach.accesses)
        near = (access for access, slope in slopes if slope and 0 < abs(slope.constant or 0) <= 4)
        return sum(LOOP_TRIPS ** len(access.counters) for access in near)

    best = max(positions.at, key=contiguity)
    if best == "x" or not contiguity(best):
        raise Declined("no other axis of its threads is more contiguous in memory than x")
    axes = dict(zip("xyz", [best, *(axis for axis in positions.at if axis != best)], strict=False))
    geometry = positions.geometry(BLOCK, {new: (old, BLOCK["xyz".index(new)]) for new, old in axes.items()})
    is_wide = binary(">=", threads_along(best), wide(LEAST_ALONG_X))
    places = (ir.Declare(positions.at[old], position_along(new)) for new, old in axes.items())
    body = (*places, *positions.stopping_surplus(axes.values()), *positions.function.body)
    return Mapped(
        replace(positions.function, body=body),
        replace(geometry, tests=(*geometry.tests, is_wide)),
        f"the threads' axes x and {best} exchanged",
    )
