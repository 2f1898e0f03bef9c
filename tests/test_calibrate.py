"""`halfconv calibrate`: for real on an OpenCL device, and with a stand-in for NVML."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import OPENCL_SAXPY, convert

from halfconv.calibration import measuring
from halfconv.calibration.inspection import inspected
from halfconv.calibration.sensor import NoSensor, Sensor
from halfconv.calibration.start import starting_profile
from halfconv.calibration.suite import KERNELS, PROBES, Job, source_of
from halfconv.cli.main import main
from halfconv.devices.interface import Identity
from halfconv.models.transfers import assumed_ways
from halfconv.models.work import Clocks
from halfconv.programs import process


def test_a_calibrated_device_is_what_predict_then_uses(opencl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFCONV_DATA", str(tmp_path / "data"))
    assert main(["calibrate", "--device", "cpu", "--quick", "--name", "my cpu", "--report", "all.json"]) == 0
    report = json.loads((tmp_path / "all.json").read_text())
    assert {one["precision"] for one in report["launches"]} == {"float", "half", "packed"}
    assert all(one["seconds"] > 0 and one["watts"] is None for one in report["launches"])
    ways = json.loads(Path(report["profile"]).read_text())["transfers"]
    assert len(ways) == 6 and all(0 < one["seconds"][0] < one["seconds"][-1] for one in ways)
    (tmp_path / "in.cl").write_text(OPENCL_SAXPY)
    assert main(["predict", "in.cl", "--report", "predicted.json"]) == 0
    predicted = json.loads((tmp_path / "predicted.json").read_text())
    original = predicted["kernels"][0]["original"]
    assert (predicted["gpu"], predicted["profile"], original["watts"]) == ("my cpu", "measured", None)
    assert original["uncertainty"]["seconds"] == round(min(report["errors"]["seconds"].values()), 4)


def test_the_emulator_is_not_calibrated(capsys):
    assert main(["calibrate", "--device", "cpu", "--language", "cuda"]) == 2
    assert "[no-device]" in capsys.readouterr().err


@pytest.mark.sampled
@pytest.mark.parametrize("language", ["cuda", "opencl"])
def test_every_job_has_its_kernel(language):
    for file, jobs in (("probes.cu", PROBES), ("kernels.cu", KERNELS)):
        kernels = convert(source_of(file, language), language=language, pack="never", memory="never").report[
            "kernels"
        ]
        assert {one["name"] for one in kernels} == {job.name for job in jobs}
    assert all(one["status"] == "converted" for one in kernels)


@pytest.fixture
def nvml(monkeypatch):
    """It has no function that sets anything."""
    module = SimpleNamespace(
        milliwatts=60_000,
        NVMLError=LookupError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByPciBusId={"0:1": "card"}.__getitem__,
        nvmlDeviceGetEnforcedPowerLimit=lambda _: 350_000,
        nvmlDeviceGetPowerUsage=lambda _: module.milliwatts,
        nvmlDeviceGetClockInfo=lambda _, kind: (
            1593 if kind == 2 else 1755 if module.milliwatts > 1e5 else 345
        ),
        nvmlDeviceGetSupportedMemoryClocks=lambda _: [1593],
        nvmlDeviceGetSupportedGraphicsClocks=lambda *_: list(range(1755, 200, -15)),
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


def test_power_and_clocks_are_those_under_load(nvml, monkeypatch):
    def seconds(self, grid, block, arguments, settings):
        """The kernel is compiled and counted, and only its time is made up."""
        if settings["repeats"] > measuring.REPEATS:
            nvml.milliwatts = 280_000
            time.sleep(0.6)
            nvml.milliwatts = 60_000
        return arguments[0] * 1e-9

    monkeypatch.setattr(measuring.LoadedKernel, "seconds", seconds)
    monkeypatch.setattr(measuring, "PROBES", ())
    monkeypatch.setattr(measuring, "KERNELS", (Job("triad"),))
    identity = Identity("gpu", "Unheard of", "sm_90", multiprocessors=114, cache_bytes=1 << 20, bus="0:1")
    device = SimpleNamespace(identify=lambda: identity, kind="cpu", arch="sm_90", has_half=False)
    sensor = Sensor(identity.bus)
    samples = [one.sample for one in measuring.Measurer(device, "cuda", sensor, True, print).measure()]
    assert [(one.watts, one.clocks) for one in samples] == [(None, None), (280, Clocks(1755, 1593))] * 3
    profile = starting_profile(identity, sensor, samples)
    assert (profile.hardware.multiprocessors, profile.hardware.clocks) == (114, (1755, 1593))
    assert (profile.power.limit_watts, profile.core_steps_mhz[-1], len(profile.core_steps_mhz)) == (
        350,
        1755,
        8,
    )


def test_a_card_that_nvml_does_not_know_is_named(nvml):
    with pytest.raises(NoSensor, match="0:2"):
        Sensor("0:2")


def test_every_way_of_copying_is_timed_and_gives_back_what_it_was_given():
    with process.scratch() as folder:
        ways = inspected("cpu", folder, (4, 4_100_012))  # The second is three pieces of a pipeline.
    assert {(one.direction, one.method) for one in ways} == {
        (one.direction, one.method) for one in assumed_ways()
    }
    assert all(len(one.seconds) == 2 and one.time_of(1 << 30) > one.time_of(4_100_012) > 0 for one in ways)
