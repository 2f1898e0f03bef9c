"""The ways to give a kernel's work to other threads."""

from collections.abc import Callable

from halfconv.passes.memory.geometry import Mapped
from halfconv.passes.memory.positions import Positions
from halfconv.plan import Plan

# By `Plan.mapping`. Each may assume that a buffer marked `restrict` shares no memory with another that is
# written, and raises Declined if it does not apply.
MAPPINGS: dict[str, Callable[[Positions, Plan], Mapped]] = {}
