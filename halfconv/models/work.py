"""What one launch demands of a device, however that was found out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

WARP = 32  # Threads. On a CPU it is only the unit of account.
SECTOR_BYTES = 32
_OF_ONE_BLOCK = ("threads_per_block", "registers", "block_shared_bytes", "occupancy", "warm")


@dataclass(frozen=True)
class Work:
    """Totals over the launch. Instructions and requests count once for each warp, bytes for each thread.

    Only the first three are needed. A count left at 0 costs nothing, and one left at None is derived.
    """

    blocks: int
    threads_per_block: int
    instructions: float  # Of every kind, memory accesses included.

    registers: int = 32  # Of one thread.
    block_shared_bytes: int = 0
    occupancy: float | None = None  # As achieved, from 0 to 1. It overrides the two above.

    # Instructions by class. No instruction is in two, and some are in none.
    integer: float = 0.0
    single: float = 0.0
    double: float = 0.0
    half: float = 0.0
    half2: float = 0.0
    special: float = 0.0  # sqrt, rsqrt, sin, cos, lg2, ex2 and the like.
    conversions: float = 0.0  # To or from a floating type. Other `cvt`s are moves.
    mma: float = 0.0  # In units of m16n8k16, which is 2048 multiply-adds.
    compare: float = 0.0
    logic: float = 0.0
    move: float = 0.0
    control: float = 0.0
    barriers: float = 0.0

    # Requests and bytes, by memory space.
    global_loads: float | None = None
    global_stores: float | None = None
    global_bytes: float = 0.0
    shared_requests: float = 0.0
    shared_bytes: float = 0.0
    local_requests: float = 0.0
    local_bytes: float = 0.0
    constant_requests: float = 0.0
    constant_bytes: float = 0.0
    parameter_bytes: float = 0.0

    shared_passes: float | None = None  # Requests, and their repeats for bank conflicts.
    texture_passes: float = 0.0
    loaded_sectors: float = 0.0  # The distinct sectors of each warp-wide access to global memory.
    stored_sectors: float = 0.0  # An atomic counts as a store.

    # The footprint: distinct bytes over the whole launch. None means that no sector is touched twice.
    read_bytes: float | None = None
    written_bytes: float | None = None
    warm: bool = False  # An earlier launch has left as much of the footprint in L2 as stays there.

    # In sectors, where a profiler counted them.
    l2_reads: float | None = None
    l2_writes: float | None = None
    dram_reads: float | None = None
    dram_writes: float | None = None

    @property
    def warps_per_block(self) -> int:
        return max(math.ceil(self.threads_per_block / WARP), 1)

    @property
    def warps(self) -> int:
        return max(self.blocks, 1) * self.warps_per_block

    def with_counts(self, counts: Mapping[str, Any]) -> "Work":
        return replace(self, **counts)

    def scaled(self, factor: float) -> "Work":
        """A launch of so many times the blocks, each of which does as much on data of its own."""
        totals = {name: value for name, value in vars(self).items() if name not in _OF_ONE_BLOCK}
        counts = {name: value * factor for name, value in totals.items() if value is not None}
        return self.with_counts(counts | {"blocks": max(round(self.blocks * factor), 1)})


class Clocks(NamedTuple):
    core_mhz: float
    memory_mhz: float


@dataclass(frozen=True)
class Sample:
    """A measured launch. Without `clocks`, it ran at the profile's own."""

    kernel: str  # Samples of one name are left out together, so give a kernel's variants the same one.
    work: Work
    seconds: float
    watts: float | None = None
    clocks: Clocks | None = None
