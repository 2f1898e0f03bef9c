"""Places a launch on a device: how many warps run at once, and how far down the caches its accesses go."""

import math
from typing import NamedTuple

from halfconv.models.hardware import Hardware
from halfconv.models.work import SECTOR_BYTES, WARP, Work

_ACHIEVED = 0.9  # Of the occupancy that resources allow, since a block's place is empty while it is replaced.
_COALESCED = 4  # Sectors in a warp's access to consecutive floats.
_LIVE_REQUESTS = 4  # Those of each resident warp whose lines L1 must hold for them to be used again.


class Demand(NamedTuple):
    """Totals over the launch. They depend on the device's sizes, and on none of its rates."""

    multiprocessors: float  # In use, on average.
    resident_warps: float  # On all of them together.
    blocks: float
    instructions: float
    control: float
    integer: float
    single: float
    half: float
    half2: float
    double: float
    special: float
    conversions: float
    mma: float
    barriers: float
    shared_passes: float
    texture_passes: float
    requests: float
    sectors: float
    first_loads: float  # A warp waits in full for its first load,
    later_misses: float  # and for several at once of the later ones that miss L1.
    dram_share: float  # Of the reads from L2.
    l2_reads: float
    l2_writes: float
    dram_reads: float
    dram_writes: float


def demand_of(work: Work, hardware: Hardware) -> Demand:
    blocks = max(work.blocks, 1)
    # The launch lasts as long as the multiprocessor that gets the most blocks.
    multiprocessors = blocks / math.ceil(blocks / hardware.multiprocessors)
    resident = min(max(_warps_held(work, hardware), 1) * multiprocessors, work.warps)
    loads = _given(work.global_loads, work.loaded_sectors / _COALESCED)
    stores = _given(work.global_stores, work.stored_sectors / _COALESCED)
    read = min(_given(work.read_bytes, math.inf) / SECTOR_BYTES, work.loaded_sectors)
    written = min(_given(work.written_bytes, math.inf) / SECTOR_BYTES, work.stored_sectors)

    live = resident / multiprocessors * _LIVE_REQUESTS * SECTOR_BYTES * work.loaded_sectors / max(loads, 1)
    live = min(live, read * SECTOR_BYTES)
    l2_reads = _given(work.l2_reads, read + (work.loaded_sectors - read) * live / (live + hardware.l1_bytes))
    l2_writes = _given(work.l2_writes, work.stored_sectors)  # L1 writes through.

    l2_sectors, waves = hardware.l2_bytes / SECTOR_BYTES, work.warps / resident
    cold = _missing(read + written, l2_sectors) if work.warm else 1.0
    dram_reads = _given(work.dram_reads, read * cold + _fetched_again(read, l2_reads, waves, l2_sectors))
    dram_writes = _given(
        work.dram_writes, written * cold + _fetched_again(written, l2_writes, waves, l2_sectors)
    )

    first_loads = min(loads, work.warps)
    return Demand(
        multiprocessors,
        resident,
        blocks,
        work.instructions,
        work.control,
        work.integer + work.logic + work.compare,
        work.single,
        work.half,
        work.half2,
        work.double,
        work.special,
        work.conversions,
        work.mma,
        work.barriers,
        _given(work.shared_passes, max(work.shared_requests, work.shared_bytes / (4 * WARP))),
        work.texture_passes,
        loads + stores + work.local_requests,
        work.loaded_sectors + work.stored_sectors + work.local_bytes / SECTOR_BYTES,
        first_loads,
        (loads - first_loads) * min(l2_reads / max(min(work.loaded_sectors, loads * _COALESCED), 1), 1),
        min(dram_reads / max(l2_reads, 1), 1),
        l2_reads,
        l2_writes,
        dram_reads,
        dram_writes,
    )


def _given(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value


def _warps_held(work: Work, hardware: Hardware) -> float:
    """By one multiprocessor, while there are blocks to spare."""
    if work.occupancy is not None:
        return work.occupancy * hardware.resident_warps
    blocks = min(
        hardware.resident_blocks,
        hardware.resident_warps // work.warps_per_block,
        hardware.registers // max(work.registers * WARP * work.warps_per_block, 1),
        hardware.shared_bytes // max(work.block_shared_bytes, 1),
    )
    return min(max(blocks, 1) * work.warps_per_block, hardware.resident_warps) * _ACHIEVED


def _missing(sectors: float, capacity: float) -> float:
    """The share of them that a cache cannot hold. At twice its size, each is evicted before it is reused."""
    return min(max(sectors / capacity - 1, 0), 1)


def _fetched_again(footprint: float, accesses: float, waves: float, capacity: float) -> float:
    """Resident blocks share what they fetch, so each wave of them passes over the footprint once at most."""
    each_wave = min(footprint, accesses / waves)
    return max(each_wave * waves - footprint, 0) * _missing(each_wave, capacity)
