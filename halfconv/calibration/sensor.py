"""Reads a GPU's power and clocks through NVML. It sets nothing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, median
from typing import NamedTuple

from halfconv.models.work import Clocks

# NVML averages power over up to a second, so a kernel must repeat for longer than that.
LOAD_SECONDS, PAUSE_SECONDS, BUSIEST_READINGS = 1.5, 0.02, 10
_MOST_STEPS = 8


class NoSensor(Exception):
    """Its text says why."""


class Reading(NamedTuple):
    watts: float
    clocks: Clocks


class Sensor:
    def __init__(self, bus: str) -> None:
        try:
            import pynvml
        except ImportError:
            raise NoSensor("nvidia-ml-py is not installed; it comes with the extra `gpu`") from None
        self._nvml = nvml = pynvml
        try:
            nvml.nvmlInit()
            self._gpu = nvml.nvmlDeviceGetHandleByPciBusId(bus)
            self.limit_watts: float = nvml.nvmlDeviceGetEnforcedPowerLimit(self._gpu) / 1000
            self.read()
        except nvml.NVMLError as error:
            raise NoSensor(f"NVML says: {error}") from None

    def read(self) -> Reading:
        nvml = self._nvml
        kinds = nvml.NVML_CLOCK_SM, nvml.NVML_CLOCK_MEM
        clocks = Clocks(*(nvml.nvmlDeviceGetClockInfo(self._gpu, kind) for kind in kinds))
        return Reading(nvml.nvmlDeviceGetPowerUsage(self._gpu) / 1000, clocks)

    def steps(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Some of the upper core clocks and memory clocks that it supports. Not every card tells."""
        try:
            memory = self._nvml.nvmlDeviceGetSupportedMemoryClocks(self._gpu)
            core = self._nvml.nvmlDeviceGetSupportedGraphicsClocks(self._gpu, max(memory))
        except self._nvml.NVMLError:
            return (), ()
        return _thinned(core), _thinned(memory)

    @contextmanager
    def watching(self) -> Iterator[list[Reading]]:
        readings, done = [self.read()], threading.Event()

        def watch() -> None:
            while not done.wait(PAUSE_SECONDS):
                readings.append(self.read())

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield readings
        finally:
            done.set()
            watcher.join()


def under_load(readings: list[Reading]) -> Reading:
    """Most of the others were taken during transfers."""
    busiest = sorted(readings)[-BUSIEST_READINGS:]
    core, memory = (median(each) for each in zip(*(one.clocks for one in busiest), strict=True))
    return Reading(fmean(one.watts for one in busiest), Clocks(core, memory))


def _thinned(clocks: list[int]) -> tuple[float, ...]:
    upper = sorted((one for one in set(clocks) if one >= 0.4 * max(clocks)), reverse=True)
    return tuple(reversed(upper[:: -(-len(upper) // _MOST_STEPS)]))
