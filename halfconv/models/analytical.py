"""A launch's time from the queues that it keeps busy, after Wang and Chu.

They take the longer of a compute queue and a memory queue, or a latency formula at low occupancy. Here
each such choice is a p-norm, so that time is smooth in the clocks and the parameters can be fitted.

The formulas use arithmetic operators only: a fit passes arrays through them, and nobody else needs NumPy.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from halfconv.models.demand import Demand, demand_of
from halfconv.models.hardware import Hardware
from halfconv.models.work import SECTOR_BYTES, Clocks, Sample, Work

_INDEPENDENT = 16  # The p for units that do not hinder each other, which is all but a maximum.
_TINY = 1e-30
_DRAM_DOUBT = 0.05  # The variance of the error in DRAM's time, over that in the core's.
_STEPS = 3
_NUDGE = 1.01


class Queues(NamedTuple):
    """The seconds that each would take alone."""

    instructions: float
    arithmetic: float  # In the busiest of the pipes that run at about the rate of issue.
    slow_arithmetic: float  # Doubles and conversions.
    shared: float
    l1: float
    l2: float
    blocks: float
    dram: float
    core_latency: float
    dram_latency: float


class Timing(NamedTuple):
    seconds: float
    bound: str  # What takes longest: one of the keys of `shares`.
    queues: Queues


class Correction(NamedTuple):
    """Factors that make the model agree with a measured time."""

    core: float = 1.0
    dram: float = 1.0
    whole: float = 1.0


def estimate(
    work: Work, hardware: Hardware, clocks: Clocks | None = None, anchor: Sample | None = None
) -> Timing:
    """`anchor` is a measured run: of this launch at other clocks, or of another version of the kernel."""
    correction = Correction()
    if anchor:
        measured = queues_of(demand_of(anchor.work, hardware), hardware, anchor.clocks or hardware.clocks)
        correction = correction_for(measured, hardware, anchor.seconds)
    queues = queues_of(demand_of(work, hardware), hardware, clocks or hardware.clocks)
    times = shares(queues, hardware, correction)
    return Timing(seconds_of(queues, hardware, correction), max(times, key=times.__getitem__), queues)


def queues_of(demand: Demand, hardware: Hardware, clocks: Clocks) -> Queues:
    d, h = demand, hardware
    hertz = h.core_mhz * 1e6 * (clocks.core_mhz / h.core_mhz) ** h.core_scaling
    cycle = 1 / (hertz * d.multiprocessors)
    slower = h.memory_mhz / clocks.memory_mhz

    sectors = d.dram_reads + d.dram_writes
    turns = 2 * d.dram_reads * d.dram_writes / (sectors + _TINY) * h.turnaround * slower**2
    dram = (sectors + turns) * SECTOR_BYTES / h.dram_bytes_per_second * slower**h.memory_scaling

    waits = d.first_loads + d.later_misses / h.loads_in_flight
    waiting = d.instructions * h.instruction_latency + d.shared_passes * h.shared_latency
    waiting = waiting + d.barriers * h.barrier_latency + waits * h.l2_latency

    arithmetic = _norm(
        _INDEPENDENT,
        d.integer * h.integer_cycles,
        d.single * h.single_cycles,
        d.half * h.half_cycles + d.half2 * h.half2_cycles,
        d.special * h.special_cycles,
        d.mma * h.mma_cycles,
    )
    l1 = d.requests * h.request_cycles + d.sectors * h.sector_cycles + d.texture_passes * h.texture_cycles
    return Queues(
        instructions=(d.instructions * h.issue_cycles + d.control * h.control_cycles) * cycle,
        arithmetic=arithmetic * cycle,
        slow_arithmetic=(d.double * h.double_cycles + d.conversions * h.conversion_cycles) * cycle,
        shared=(d.shared_passes * h.pass_cycles + d.barriers * h.barrier_cycles) * cycle,
        l1=l1 * cycle,
        l2=(d.l2_reads * h.l2_read_cycles + d.l2_writes * h.l2_write_cycles) * cycle,
        blocks=d.blocks * h.block_cycles * cycle,
        dram=dram + d.texture_passes * h.texture_stall_cycles * cycle,
        core_latency=waiting / d.resident_warps / hertz,
        dram_latency=waits * d.dram_share * h.dram_latency * slower / d.resident_warps / (h.core_mhz * 1e6),
    )


def seconds_of(queues: Queues, hardware: Hardware, correction: Correction) -> float:
    return _combined(_core(queues, hardware), queues, hardware, correction)


def shares(queues: Queues, hardware: Hardware, correction: Correction) -> dict[str, float]:
    """What may bound a launch, with the seconds that each would take alone."""
    q, (core, dram, _) = queues, correction
    return {
        "launch": hardware.launch_seconds,
        "DRAM": q.dram * dram,
        "L2": q.l2 * core,
        "L1": q.l1 * core,
        "shared memory": q.shared * core,
        "arithmetic": max(q.arithmetic, q.slow_arithmetic) * core,
        "instructions": q.instructions * core,
        "starting blocks": q.blocks * core,
        "latency": q.core_latency * core + q.dram_latency * dram,
    }


def correction_for(
    queues: Queues, hardware: Hardware, seconds: float, log: Callable[[float], float] = math.log
) -> Correction:
    """The likeliest factors that explain `seconds`, by Gauss-Newton steps on their logarithms.

    DRAM's time follows from bytes and bandwidth, so the core takes the blame wherever it can.
    """
    busy = _core(queues, hardware)
    core = dram = 1.0
    for _ in range(_STEPS):
        now = _combined(busy, queues, hardware, Correction(core, dram))
        by_core = log(_combined(busy, queues, hardware, Correction(core * _NUDGE, dram)) / now) / log(_NUDGE)
        by_dram = 1 - by_core
        miss = log(seconds / now) + by_core * log(core) + by_dram * log(dram)
        step = miss / (by_core**2 + _DRAM_DOUBT * by_dram**2)
        core, dram = math.e ** (step * by_core), math.e ** (step * by_dram * _DRAM_DOUBT)
    return Correction(core, dram, seconds / _combined(busy, queues, hardware, Correction(core, dram)))


def _core(queues: Queues, hardware: Hardware) -> float:
    """For how long the units on the core clock are busy."""
    issuing = _norm(_INDEPENDENT, queues.instructions, queues.arithmetic)
    pipes = _norm(hardware.pipe_overlap, issuing, queues.slow_arithmetic, queues.shared)
    return _norm(_INDEPENDENT, pipes, queues.l1, queues.l2, queues.blocks)


def _combined(core: float, queues: Queues, hardware: Hardware, correction: Correction) -> float:
    busy = _norm(hardware.memory_overlap, core * correction.core, queues.dram * correction.dram)
    waiting = queues.core_latency * correction.core + queues.dram_latency * correction.dram
    return (hardware.launch_seconds + _norm(hardware.latency_overlap, busy, waiting)) * correction.whole


def _norm(p: float, *times: float) -> float:
    scale = sum(times) + _TINY  # Keeps the powers from overflowing.
    norm: float = scale * sum((time / scale) ** p for time in times) ** (1 / p)
    return norm
