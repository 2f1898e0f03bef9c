"""What one access costs a whole launch."""

from dataclasses import dataclass
from typing import Literal

from halfconv.ir.nodes import Node


@dataclass(frozen=True)
class Share:
    node: Node  # An access, a barrier or a warp operation.
    buffer: str
    space: Literal["global", "shared", "constant", "barrier"]
    writes: bool
    warps: float  # How many take part.
    requests: float = 0.0  # Executions by a warp. There are none if the compiler removes it.
    sectors: float = 0.0  # Of global memory.
    passes: float = 0.0  # Over the banks of shared memory, or through the constant cache.
    extent: tuple[int, int] = (0, 0)  # The addresses that it stays between.
    exact: bool = True
