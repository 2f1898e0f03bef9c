"""The profile that a fit starts from: a datasheet's, with what the device and its probes tell."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from halfconv.calibration.sensor import Sensor
from halfconv.devices.interface import Identity
from halfconv.diagnostics import Error
from halfconv.models.hardware import typical_power
from halfconv.models.profile import Profile
from halfconv.models.profiles import cpu_profile, load_profile
from halfconv.models.work import Sample
from halfconv.plan import profile_for


def starting_profile(device: Identity, sensor: Sensor | None, samples: Sequence[Sample]) -> Profile:
    profile = _nearest(device)
    largest = max(samples, key=_footprint)
    hardware = replace(
        profile.hardware,
        multiprocessors=device.multiprocessors,
        l2_bytes=device.cache_bytes or profile.hardware.l2_bytes,
        launch_seconds=min(one.seconds for one in samples),
    )
    if _footprint(largest) > 2 * hardware.l2_bytes:
        streams = (one for one in samples if 2 * _footprint(one) > _footprint(largest))
        hardware = replace(
            hardware, dram_bytes_per_second=max(_footprint(one) / one.seconds for one in streams)
        )
    clocks = [one.clocks for one in samples if one.clocks]
    if not (sensor and clocks):
        return replace(profile, hardware=hardware, power=None)
    core, memory = (median(each) for each in zip(*clocks, strict=True))
    power = profile.power or typical_power(sensor.limit_watts)
    core_steps, memory_steps = sensor.steps()
    return replace(
        profile,
        hardware=replace(hardware, core_mhz=core, memory_mhz=memory),
        power=replace(power, limit_watts=sensor.limit_watts),
        core_steps_mhz=core_steps or profile.core_steps_mhz,
        memory_steps_mhz=memory_steps or profile.memory_steps_mhz,
    )


def _footprint(sample: Sample) -> float:
    return (sample.work.read_bytes or 0) + (sample.work.written_bytes or 0)


def _nearest(device: Identity) -> Profile:
    if device.kind == "cpu":
        return cpu_profile(
            device.name, device.multiprocessors, device.core_mhz or 2500, device.cache_bytes or 1 << 25
        )
    try:
        return load_profile(device.name, own=False)
    except Error:
        hardware = profile_for(arch=device.arch).hardware
        return Profile(
            device.name, "datasheet", replace(hardware, core_mhz=device.core_mhz or hardware.core_mhz)
        )
