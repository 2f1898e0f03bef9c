"""`halfconv calibrate`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from halfconv.calibration.inspection import SIZES, inspected
from halfconv.calibration.measuring import Measured, Measurer
from halfconv.calibration.sensor import NoSensor, Sensor
from halfconv.calibration.start import starting_profile
from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.cli.run import check_output, workplace
from halfconv.conversion import open_device_or_fail
from halfconv.devices.interface import Device, DeviceError
from halfconv.diagnostics import Diagnostic, Error
from halfconv.interposing import inspection
from halfconv.models.calibration import Fit, fit
from halfconv.models.profiles import save_profile
from halfconv.models.transfers import Way
from halfconv.report import FORMAT


def calibrate(
    device: str, language: str | None, name: str | None, output: str | None, quick: bool, report: str | None
) -> None:
    check_report_path(report, output)
    for path in (output, report):
        check_output(path, [])
    stream = sys.stderr if report == "-" else sys.stdout
    language, opened = _open(device, language)
    print(f"calibrating {opened.name} through {'CUDA' if language == 'cuda' else 'OpenCL'}", file=stream)
    sensor = _sensor(opened)
    measurer = Measurer(
        opened, language, sensor, quick, lambda job: print(f"  {job}", file=stream, flush=True)
    )
    measured = list(measurer.measure())
    transfers = _transfers(language, opened.kind, quick)
    probes, samples = ([one.sample for one in measured if one.is_probe == kind] for kind in (True, False))
    fitted = fit(samples, starting_profile(opened.identify(), sensor, [*probes, *samples]), probes)
    profile = replace(fitted.profile, name=name or fitted.profile.name, transfers=transfers)
    saved = save_profile(profile, Path(output) if output else None)
    print(f"measured {len(measured)} launches. Mean error on kernels left out of the fit:", file=stream)
    for what, errors in (("time", fitted.time_errors), ("power", fitted.power_errors)):
        said = ", ".join(
            f"{model} {error:.0%}" for model, error in sorted(errors.items(), key=lambda pair: pair[1])
        )
        print(f"  {what}: {said or 'not measured'}", file=stream)
    for way in transfers:
        rate = way.sizes[-1] / way.seconds[-1] / 1e9
        print(f"  {way.direction}, {way.method}: {rate:.1f} GB of floats a second", file=stream)
    print(f"saved {saved}; use it with `halfconv predict IN --gpu '{output or saved.stem}'`", file=stream)
    if report:
        write_all(
            {
                report: as_json(
                    _report(profile.name, language, str(saved), fitted, measured)
                    | {"transfers": list(map(asdict, transfers))}
                )
            }
        )


def _open(kind: str, language: str | None) -> tuple[str, Device]:
    if language != "opencl" and kind != "cpu" and (cuda := open_device_or_fail("auto")).kind == "gpu":
        return "cuda", cuda
    if language == "cuda":
        advice = "use a GPU, or calibrate an OpenCL device with --language opencl"
        raise Error(
            "no-device", None, f"CUDA is only emulated on the CPU, so its times mean nothing; {advice}"
        )
    device = open_device_or_fail(kind, "opencl")
    try:
        device.identify()
    except DeviceError as error:
        raise Error("no-device", None, f"there is nothing to calibrate: {error}") from None
    return "opencl", device


def _sensor(device: Device) -> Sensor | None:
    if not (bus := device.identify().bus):
        return None
    try:
        return Sensor(bus)
    except NoSensor as cause:
        print(
            Diagnostic("warning", "no-power", None, f"the profile will lack power: {cause}"), file=sys.stderr
        )
        return None


def _transfers(language: str, kind: str, quick: bool) -> tuple[Way, ...]:
    try:
        with workplace() as folder:
            if language == "opencl":
                return inspection.inspected(kind, folder)
            return inspected("gpu", folder, SIZES[:3] if quick else SIZES)
    except Error as cause:
        message = f"the profile will lack the times of copies: {cause.diagnostic.message}"
        print(Diagnostic("warning", "no-transfers", None, message), file=sys.stderr)
        return ()


def _report(name: str, language: str, path: str, fitted: Fit, measured: list[Measured]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "device": name,
        "language": language,
        "profile": path,
        "errors": {"seconds": fitted.time_errors, "watts": fitted.power_errors},
        "launches": [
            {"precision": one.precision, "n": one.n, "probe": one.is_probe, **asdict(one.sample)}
            for one in measured
        ],
    }
