"""Times the versions of a benchmark, and holds the times to their targets. `make gpu` calls it."""

import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import pytorch
from versions import BASELINE, DEFAULT, FAST, FLOAT, PYTORCH, TOLERANCE, builders, distance
from workloads import BENCHMARKS

from halfconv.devices.interface import Device

Timings = dict[str, dict[str, float]]  # By version.

OF_RIVALS, OF_COPY, WHEN_COMPUTING, MEAN, BEST = 0.95, 0.9, 1.8, 2, 3


def side_for(name: str, least_bytes: int, on_gpu: bool) -> int:
    benchmark = BENCHMARKS[name]
    if benchmark.timed_side:
        return benchmark.timed_side if on_gpu else 64
    size = sum(getattr(value, "nbytes", 0) for value in benchmark.case(256).arguments.values())
    return 256 * math.ceil(math.sqrt(least_bytes / size))


def time_versions(found: Timings, name: str, side: int, device: Device, repeats: int) -> None:
    """Fills in `found` as it goes."""
    benchmark, on_gpu = BENCHMARKS[name], device.kind == "gpu"

    def note(version: str, seconds: float, results: list[np.ndarray]) -> None:
        uploads = [size for key, size in sizes.items() if key not in benchmark.outputs or benchmark.updates]
        downloads = [sizes[key] for key in benchmark.outputs]
        copies = [_copy_seconds(size, on_gpu)[0] for size in uploads]
        copies += [_copy_seconds(size, on_gpu)[1] for size in downloads]
        found[version] = {"seconds": seconds, "with_transfers": seconds + sum(copies)}
        found[version] |= {"bytes": sum(uploads + downloads), "relative_l2": distance(expected, results)}

    for version, build in builders(name, side, device.arch or "sm_90", device.kind).items():
        built = build()
        outcome = device.run(replace(built.launch, repeats=repeats))
        sizes = {key: one.nbytes for key, one in zip(built.buffers, built.launch.buffers, strict=True)}
        if version == FLOAT:
            expected = built.results(outcome, benchmark.outputs)
        note(version, outcome.seconds, built.results(outcome, benchmark.outputs))
    if theirs := pytorch.timed(name, benchmark.case(side).arguments, on_gpu, repeats):
        note(PYTORCH, theirs[1], [theirs[0]])  # It moves what the baseline does.


@cache
def _copy_seconds(size: int, on_gpu: bool) -> tuple[float, float]:
    """Up and down, for pageable memory. A rehearsal copies within the host."""
    host = np.ones(size, np.uint8)
    if not on_gpu:
        start = time.perf_counter()
        host.copy()
        return (time.perf_counter() - start,) * 2
    import cupy
    from cupyx.profiler import benchmark

    there = cupy.empty(size, np.uint8)
    copies = (lambda: there.set(host)), (lambda: there.get(out=host))
    up, down = (float(np.median(benchmark(copy, n_repeat=5, n_warmup=1).gpu_times)) for copy in copies)
    return up, down


def errors(found: Timings) -> Iterator[str]:
    for version, own in found.items():
        if not own["relative_l2"] <= TOLERANCE:
            yield f"{version} is off by {own['relative_l2']:.1e}"


def speedup(found: Timings, version: str = FAST, over: str = FLOAT) -> float:
    return found[over]["seconds"] / found[version]["seconds"]


def misses(name: str, found: Timings, copy_bytes_per_second: float) -> Iterator[str]:
    is_streaming = BENCHMARKS[name].bound == "memory"
    floors = {(FAST, rival): OF_RIVALS for rival in (BASELINE, PYTORCH) if rival in found}
    floors |= {(DEFAULT, FLOAT): 1, (FAST, FLOAT): 1 if is_streaming else WHEN_COMPUTING}
    for (version, rival), least in floors.items():
        if (ratio := speedup(found, version, rival)) < least:
            yield f"{version} has {ratio:.2f}x the speed of {rival}, not {least}x"
    share = found[FAST]["bytes"] / found[FAST]["seconds"] / copy_bytes_per_second
    if is_streaming and share < OF_COPY:
        yield f"{FAST} has {share:.0%} of the copy's bandwidth, not {OF_COPY:.0%}"


def overall(timings: Mapping[str, Timings]) -> tuple[float, float, list[str]]:
    """The geometric mean over float, the best case, and the targets that they miss."""
    gains = [speedup(found) for found in timings.values()]
    mean, best = statistics.geometric_mean(gains), max(gains)
    missed = [f"the geometric mean is {mean:.2f}x, not {MEAN}x"] * (mean < MEAN)
    return mean, best, missed + [f"the best case is {best:.2f}x, not above {BEST}x"] * (best <= BEST)
