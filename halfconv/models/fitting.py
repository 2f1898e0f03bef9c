"""Refines the analytical model's parameters on measured launches, by robust least squares."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from halfconv.models.analytical import Correction, Queues, correction_for, queues_of, seconds_of
from halfconv.models.demand import Demand, demand_of
from halfconv.models.hardware import Hardware, Power
from halfconv.models.power import watts_of
from halfconv.models.work import Clocks, Sample

Array = NDArray[np.float64]
Record = TypeVar("Record", Hardware, Power)

# How far each may be from where it starts: the standard deviation of its logarithm.
_HARDWARE_DOUBTS = {
    "dram_bytes_per_second": 0.3,
    "issue_cycles": 0.3,
    "control_cycles": 1.0,
    "integer_cycles": 0.3,
    "single_cycles": 0.3,
    "half_cycles": 0.7,
    "half2_cycles": 0.7,
    "double_cycles": 2.0,
    "special_cycles": 0.5,
    "conversion_cycles": 1.0,
    "mma_cycles": 0.7,
    "pass_cycles": 0.15,
    "barrier_cycles": 1.0,
    "request_cycles": 0.4,
    "sector_cycles": 0.4,
    "texture_cycles": 0.4,
    "l2_read_cycles": 0.2,
    "l2_write_cycles": 0.5,
    "block_cycles": 0.7,
    "instruction_latency": 0.3,
    "shared_latency": 0.7,
    "barrier_latency": 0.7,
    "l2_latency": 0.3,
    "dram_latency": 0.7,
    "loads_in_flight": 0.3,
    "launch_seconds": 0.5,
    "turnaround": 0.7,
    "texture_stall_cycles": 1.0,
    "pipe_overlap": 0.3,
    "memory_overlap": 0.7,
    "latency_overlap": 0.5,
    "core_scaling": 0.05,
    "memory_scaling": 0.03,
}
_POWER_DOUBTS = {
    **dict.fromkeys(("static_watts", "core_clock_watts", "memory_clock_watts"), 0.7),
    **dict.fromkeys(("issue_watts", "arithmetic_watts", "shared_watts", "l2_watts", "dram_watts"), 0.7),
    "least_voltage": 0.15,
    "voltage_knee": 0.2,
}
# A launch's error counts by its square up to the first figure, and then only by its size. The second is its
# weight against the doubts. How a launch scales with the clocks is measured far better than it is modelled.
_TIME, _SCALING, _POWER = (0.05, 20.0), (0.02, 60.0), (0.1, 12.0)
_MOST_DEVIATIONS = 8
_NUDGE = 1e-5


def fit_hardware(samples: Sequence[Sample], start: Hardware, doubt: float = 1.0) -> Hardware:
    """`doubt` widens every parameter's range. One that the samples do not exercise stays as it is."""
    demands = {work: demand_of(work, start) for work in {sample.work for sample in samples}}
    demand = Demand(*np.array([demands[sample.work] for sample in samples]).T)
    clocks, seconds = _clocks(samples, start), np.array([sample.seconds for sample in samples])
    launch, anchors = _launches(samples, start)
    weights = np.bincount(launch)[launch] ** -0.5

    def residuals(hardware: Hardware) -> Array:
        queues = queues_of(demand, hardware, clocks)
        errors = [_robust(seconds_of(queues, hardware, Correction()) / seconds, *_TIME) * weights]
        if len(anchors) < len(samples):
            there = Queues(*(_any(queue)[..., anchors] for queue in queues))
            found = correction_for(there, hardware, _any(seconds[anchors]), np.log)
            correction = Correction(*(_any(factor)[..., launch] for factor in found))
            errors.append(_robust(seconds_of(queues, hardware, correction) / seconds, *_SCALING) * weights)
        return np.hstack(errors)

    return _refined(start, {name: doubt * spread for name, spread in _HARDWARE_DOUBTS.items()}, residuals)


def fit_power(samples: Sequence[Sample], hardware: Hardware, start: Power) -> Power:
    """Of samples that all have watts. It uses predicted times, as a prediction will."""
    demand = Demand(*np.array([demand_of(sample.work, hardware) for sample in samples]).T)
    clocks, watts = _clocks(samples, hardware), np.array([sample.watts for sample in samples], float)
    queues = queues_of(demand, hardware, clocks)
    seconds = seconds_of(queues, hardware, Correction())
    launch, _ = _launches(samples, hardware)
    weights = np.bincount(launch)[launch] ** -0.5
    start = replace(start, limit_watts=max(start.limit_watts, float(watts.max())))

    def residuals(power: Power) -> Array:
        drawn = np.minimum(watts_of(queues, seconds, clocks, hardware, power), power.limit_watts)
        return _robust(drawn / watts, *_POWER) * weights

    return _refined(start, _POWER_DOUBTS, residuals)


def middle_clocks(clocks: Sequence[Clocks]) -> Clocks:
    """The pair nearest to the median of each clock's steps, or to the lower of two medians."""
    core, memory = (sorted(set(steps)) for steps in zip(*clocks, strict=True))
    middle = core[(len(core) - 1) // 2], memory[(len(memory) - 1) // 2]
    return min(sorted(set(clocks)), key=lambda pair: math.dist(np.log(pair), np.log(middle)))


def _any(array: object) -> Any:
    """The formulas are typed for floats, and hold for arrays."""
    return array


def _clocks(samples: Sequence[Sample], hardware: Hardware) -> Clocks:
    return Clocks(*np.array([sample.clocks or hardware.clocks for sample in samples], float).T)


def _launches(samples: Sequence[Sample], hardware: Hardware) -> tuple[NDArray[np.intp], list[int]]:
    """The launch that each sample is a run of, and for each launch the sample to anchor the others on."""
    runs = defaultdict[object, list[int]](list)
    for index, sample in enumerate(samples):
        runs[sample.kernel, sample.work].append(index)
    launch, anchors = np.zeros(len(samples), np.intp), []
    for number, indices in enumerate(runs.values()):
        launch[indices] = number
        clocks = [samples[index].clocks or hardware.clocks for index in indices]
        anchors.append(indices[clocks.index(middle_clocks(clocks))])
    return launch, anchors


def _robust(ratios: Array, knee: float, weight: float) -> Array:
    errors = np.log(ratios)
    return np.asarray(weight * errors / np.sqrt(np.sqrt(1 + (errors / knee) ** 2)))


def _range(name: str) -> tuple[float, float]:
    if name.endswith("_overlap"):
        return 1, 64
    if name.endswith("_scaling"):
        return 0.5, 2
    return (0, 0.95) if "voltage" in name else (0, math.inf)


def _refined(start: Record, doubts: Mapping[str, float], residuals: Callable[[Record], Array]) -> Record:
    """The unknowns are deviations from `start` in units of `doubts`, and each is a residual too."""
    first, spreads = np.array([getattr(start, name) for name in doubts], float), np.array([*doubts.values()])
    least, most = np.array([_range(name) for name in doubts]).T

    def values(deviations: Array) -> Array:
        bounded = np.clip(deviations, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return np.asarray(np.clip(first * np.exp(bounded * spreads), least, most))

    def batch(deviations: Array) -> Array:
        """Each row is one set of parameters, so that a whole Jacobian is one pass through the formulas."""
        columns = dict(zip(doubts, values(deviations).T[:, :, np.newaxis], strict=True))
        return np.hstack([residuals(replace(start, **columns)), deviations])

    def jacobian(deviations: Array) -> Array:
        rows = batch(np.vstack([deviations, deviations + _NUDGE * np.eye(len(doubts))]))
        return np.transpose((rows[1:] - rows[0]) / _NUDGE)

    found = least_squares(
        lambda deviations: batch(deviations[np.newaxis])[0],
        np.zeros(len(doubts)),
        jacobian,
        ftol=1e-3,
        max_nfev=40,
    )
    rounded: dict[str, Any] = {
        name: float(f"{value:.4g}") for name, value in zip(doubts, values(found.x), strict=True)
    }
    return replace(start, **rounded)
