"""Times the bundled kernels on a device, across sizes and precisions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halfconv.analysis.relations import Setting
from halfconv.api import convert
from halfconv.attempt import Attempt
from halfconv.calibration.sensor import LOAD_SECONDS, Sensor, under_load
from halfconv.calibration.suite import KERNELS, PRECISIONS, PROBES, Job, source_of
from halfconv.conversion import Conversion
from halfconv.devices.interface import Device
from halfconv.loaded import LoadedKernel
from halfconv.lookup import find_kernel
from halfconv.models.work import Sample
from halfconv.prediction.features import KernelFeatures
from halfconv.prediction.launches import Sized

REPEATS, MOST_REPEATS = 7, 50_000
SHARES_OF_LARGEST = 64, 8, 1
MOST_ELEMENTS = {"gpu": 1 << 25, "cpu": 1 << 23}  # In one buffer.
QUICK_ELEMENTS, QUICK_KERNELS, QUICK_PROBES = 1 << 20, 4, 4


@dataclass(frozen=True)
class Measured:
    sample: Sample
    precision: str
    n: int
    is_probe: bool


@dataclass
class Measurer:
    device: Device
    language: str
    sensor: Sensor | None
    is_quick: bool
    progress: Callable[[str], None]

    def measure(self) -> Iterator[Measured]:
        """Raises Error if a launch fails."""
        probes = [job for job in PROBES if job.name != "doubles" or self.device.identify().has_double]
        probes = probes[:QUICK_PROBES] if self.is_quick else probes
        kernels = KERNELS[:QUICK_KERNELS] if self.is_quick else KERNELS
        plain = self._converted("probes.cu", probes, storage="float", pack="never", memory="never")
        yield from self._each(plain, probes, "float", is_probe=True)
        if self.device.has_half:
            pairs = [job for job in probes if job.name == "multiply"]
            yield from self._each(self._converted("probes.cu", pairs, arith="half"), pairs, "packed", True)
        for precision, options in PRECISIONS.items():
            conversion = self._converted("kernels.cu", kernels, **options)
            yield from self._each(conversion, kernels, precision, is_probe=False)
        yield from self._each(conversion, kernels, "float", is_probe=False)

    @property
    def _sizes(self) -> list[int]:
        """The largest makes each of a kernel's three buffers twice the last-level cache, in float."""
        if self.is_quick:
            return [QUICK_ELEMENTS // 8, QUICK_ELEMENTS]
        largest = max(self.device.identify().cache_bytes // 2, QUICK_ELEMENTS * 4)
        return [min(largest, MOST_ELEMENTS[self.device.kind]) // share for share in SHARES_OF_LARGEST]

    def _converted(self, file: str, jobs: Sequence[Job], **options: Any) -> Conversion:
        source = source_of(file, self.language, self.device.identify().has_double)
        options |= {"arith": "float"} if not self.device.has_half else {}
        names, arch = [job.name for job in jobs], self.device.arch
        return convert(source, self.language, kernels=names, arch=arch, check=False, **options)._conversion

    def _each(
        self, conversion: Conversion, jobs: Sequence[Job], precision: str, is_probe: bool
    ) -> Iterator[Measured]:
        is_converted = precision != "float"
        for job in jobs:
            self.progress(f"{job.name} in {precision}")
            kernel = LoadedKernel(conversion, job.name, self.device.kind, is_converted)
            attempt = find_kernel(conversion.attempts, job.name)
            launches = {size: setting for setting, size in map(job.launch, self._sizes)}
            for size, setting in launches.items():
                draws = bool(self.sensor) and size == max(launches)
                sample = self._sample(kernel, attempt, setting, size, is_converted, draws)
                yield Measured(sample, precision, setting.values["n"], is_probe)

    def _sample(
        self,
        kernel: LoadedKernel,
        attempt: Attempt,
        setting: Setting,
        size: int,
        is_converted: bool,
        draws: bool,
    ) -> Sample:
        features = KernelFeatures(attempt, Sized(setting, "hints"))
        work = replace((features.converted if is_converted else features.original).work, warm=True)
        values = np.random.default_rng(size).random((2, size), np.float32)
        assert setting.grid
        launch = setting.grid, setting.block, (setting.values["n"], *values, np.zeros(size, np.float32))
        seconds = kernel.seconds(*launch, {"repeats": REPEATS})
        if not (draws and self.sensor):
            return Sample(attempt.kernel.name, work, seconds)
        repeats = math.ceil(LOAD_SECONDS / seconds)
        if repeats > MOST_REPEATS:  # The host could not keep the GPU busy with launches so short.
            return Sample(attempt.kernel.name, work, seconds)
        with self.sensor.watching() as readings:
            seconds = kernel.seconds(*launch, {"repeats": repeats})
        return Sample(attempt.kernel.name, work, seconds, *under_load(readings))
