"""The ways to give a kernel's work to other threads."""

from collections.abc import Callable

from halfconv.passes.memory.exchange import exchange
from halfconv.passes.memory.geometry import Mapped
from halfconv.passes.memory.pairwise.mapping import pairwise
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.products.mapping import tensor
from halfconv.passes.memory.spread import spread
from halfconv.passes.memory.strips import strips
from halfconv.passes.memory.summed import summed
from halfconv.passes.memory.tiles.mapping import tiled, tiled_large
from halfconv.plan import Plan

# By `Plan.mapping`. Each may assume that a buffer marked `restrict` shares no memory with another that is
# written, and raises Declined if it does not apply.
MAPPINGS: dict[str, Callable[[Positions, Plan], Mapped]] = {
    "exchanged": exchange,
    "tensor": tensor,
    "pairwise": pairwise,
    "tiled": tiled,
    "tiled_large": tiled_large,
    "spread": spread,
    "summed": summed,
    "strips": strips,
}

# These gain nothing from `restrict`, so their launchers take buffers that overlap.
TAKE_ANY_BUFFERS = ("exchanged",)
