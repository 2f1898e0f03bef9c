"""What the GPU suite does. To extend it, write a function and add it to STEPS.

A step fills in its record as it goes, so that its figures outlive a failure, and raises to fail.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import approximations
import numpy as np
import timed
from launches import COPY_SOURCE, KERNELS, ROOT, copy_launch, entries, side_for
from versions import TOLERANCE, distance
from workloads import BENCHMARKS

import halfconv
from halfconv.cli.main import main
from halfconv.devices.interface import Device, DeviceError, Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.devices.select import open_device

Record = dict[str, Any]

SPEEDUP_TARGETS = {"saxpy": 1.9}
REPEATS = 25
L2_MULTIPLE = 6  # For the float data, so the converted data is still three times the L2.
TARGET_L2_MULTIPLE = 16  # A launch's few microseconds must not decide whether a target is met.
RAGGED_SIDE = 203
# The devices differ in approximate instructions and in fused multiply-adds, which can move a stored
# half by one unit in its last place.
AGREEMENT = {"float": 1e-4, "scalar": 2**-10, "packed": 2**-10}

OPENCL_KERNELS = Path(__file__).with_name("opencl_kernels.cl")


class Failure(Exception):
    """A step ran, and what it found is wrong."""


@dataclass
class Context:
    device: Device
    l2_bytes: int
    conversions: dict[str, halfconv.Result] = field(default_factory=dict)
    copy: Record = field(default_factory=dict)

    @property
    def is_rehearsal(self) -> bool:
        return self.device.kind != "gpu"

    def converted(self, name: str) -> halfconv.Result:
        if name not in self.conversions:
            path = KERNELS / f"{name}.cu"
            self.conversions[name] = halfconv.convert(path.read_text(), path=path, device=self.device.kind)
        return self.conversions[name]

    def entries(self, name: str, side: int) -> dict[str, Launch]:
        result = self.converted(name)
        require(result.report["kernels"][0]["status"] == "converted", "it was not converted")
        return entries(result, name, side, self.device.kind)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise Failure(message)


def convert(context: Context, record: Record, name: str) -> None:
    result = context.converted(name)
    (kernel,) = result.report["kernels"]
    validation = kernel["validation"]
    record.update(width=kernel["width"], half_arithmetic=kernel["half_arithmetic"], validation=validation)
    require(kernel["status"] == "converted", f"kept: {kernel['reason']}")
    require(validation["status"] == "passed", f"not validated: {validation['reason']}")
    warnings = [one.message for one in result.diagnostics if one.severity != "note" and one.name != "no-gain"]
    require(not warnings, "; ".join(warnings))


def compare_devices(context: Context, record: Record, name: str) -> None:
    errors = record["relative_l2"] = {}
    identical = record["identical"] = {}
    for entry, launch in context.entries(name, RAGGED_SIDE).items():
        ours, theirs = (device.run(launch).buffers for device in (open_device("cpu"), context.device))
        errors[entry] = distance(theirs, ours)
        identical[entry] = all(a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True))
    for entry, error in errors.items():
        require(error <= AGREEMENT[entry], f"the devices differ by {error:.1e} on the {entry} entry")


def run_tests(context: Context, record: Record) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        # With the working folder on the path, its halfconv/ would hide the one that has the grammars.
        pytest = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        options = ["-m", "gpu", "--continue-on-collection-errors", f"--junitxml={report}"]
        status = subprocess.run([*pytest, *options], cwd=ROOT).returncode
        require(report.exists(), f"pytest exited with {status} and no report")
        cases = list(ElementTree.parse(report).iter("testcase"))
    problems = {
        case.get("name"): problem.get("message")
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    record.update(passed=len(cases) - len(problems) - skipped, skipped=skipped, problems=problems)
    require(status == 0, f"pytest exited with {status}; {len(problems)} tests failed")
    require(record["passed"] or context.is_rehearsal, "every test was skipped")


def measure_copy(context: Context, record: Record) -> None:
    """The ceiling for a kernel that is bound by memory. It is timed twice, to show the noise."""
    launch = copy_launch(compile_ptx(COPY_SOURCE, arch="sm_75").ptx, L2_MULTIPLE * context.l2_bytes)
    size = sum(buffer.nbytes for buffer in launch.buffers)
    outcomes = [context.device.run(replace(launch, repeats=REPEATS)) for _ in range(2)]
    require(np.array_equal(outcomes[0].buffers[1], launch.buffers[0]), "the copy is wrong")
    fast, slow = sorted(outcome.seconds for outcome in outcomes)
    record.update(bytes=size, bytes_per_second=size / fast, spread=slow / fast - 1)


def time_entries(context: Context, record: Record, name: str) -> None:
    target = SPEEDUP_TARGETS.get(name)
    side = side_for(name, context.l2_bytes * (TARGET_L2_MULTIPLE if target else L2_MULTIPLE))
    record.update(side=side, target=target, entries={})
    for entry, launch in context.entries(name, side).items():
        outcome = context.device.run(replace(launch, repeats=REPEATS))
        if entry == "float":
            original = outcome
        record["entries"][entry] = {
            "seconds": outcome.seconds,
            "speedup": original.seconds / outcome.seconds,
            "data_bytes": sum(buffer.nbytes for buffer in launch.buffers),
            "relative_l2": distance(original.buffers, outcome.buffers),
        }
    for entry, figures in record["entries"].items():
        error = figures["relative_l2"]
        require(error <= TOLERANCE, f"the {entry} entry is off by {error:.1e}")
    if target and not context.is_rehearsal:
        speedup = figures["speedup"]  # Of the last entry, which is the one that the launcher picks.
        require(speedup >= target, f"{speedup:.2f}x over float misses the target of {target}x")


def compare_versions(context: Context, record: Record, name: str) -> None:
    side = timed.side_for(name, L2_MULTIPLE * context.l2_bytes, not context.is_rehearsal)
    record.update(side=side, versions=(found := {}))
    timed.time_versions(found, name, side, context.device, REPEATS)
    if not context.copy:
        measure_copy(context, context.copy)
    record["copy_bytes_per_second"] = rate = context.copy["bytes_per_second"]
    problems = [*timed.errors(found), *(() if context.is_rehearsal else timed.misses(name, found, rate))]
    require(not problems, "; ".join(problems))


def measure_approximations(context: Context, record: Record) -> None:
    modelled = approximations.measure("cpu")
    found = modelled if context.is_rehearsal else approximations.measure("gpu")
    record["errors"] = {f"{one.format} {one.title}": one.error for one in found}
    beyond = approximations.excesses(found, modelled)
    require(not beyond, f"beyond the documented worst case: {', '.join(beyond)}")


def check_opencl(context: Context, record: Record) -> None:
    """A machine with no OpenCL is no failure of halfconv's, so it passes, and says so."""
    kind = context.device.kind
    try:
        record["device"] = open_device(kind, "opencl").name
    except DeviceError as absence:
        record["absent"] = str(absence)
        return
    result = halfconv.convert(OPENCL_KERNELS.read_text(), "opencl", path=OPENCL_KERNELS, device=kind)
    record["kernels"] = {one["name"]: one["validation"] for one in result.report["kernels"]}
    for name, validation in record["kernels"].items():
        require(validation["status"] == "passed", f"{name} is not validated: {validation['reason']}")
    warnings = [one.message for one in result.diagnostics if one.name == "backed-off"]
    require(not warnings, "; ".join(warnings))
    blocks = L2_MULTIPLE * context.l2_bytes // (8 * 256)
    x, y = np.random.default_rng(0).random((2, blocks * 256), np.float32)
    seconds = halfconv.load(result, "saxpy", kind).time(blocks, 256, (x.size, 0.5, x, y), repeats=REPEATS)
    record["saxpy_speedup"] = seconds.original / seconds.converted


def calibrate(context: Context, record: Record) -> None:
    """The profile goes beside the results. A rehearsal takes an OpenCL device, if there is one."""
    if context.is_rehearsal:
        try:
            open_device("cpu", "opencl").identify()
        except DeviceError as absence:
            record["absent"] = str(absence)
            return
    with tempfile.TemporaryDirectory() as folder:
        report, profile = Path(folder, "report.json"), Path(folder, "profile.json")
        words = ["calibrate", "--device", context.device.kind, "-o", str(profile), "--report", str(report)]
        require(not main(words + ["--quick"] * context.is_rehearsal), "it failed; see stderr")
        measured = json.loads(report.read_text())
        name = "rehearsal" if context.is_rehearsal else re.sub(r"[^a-z0-9]+", "-", measured["device"].lower())
        kept = results_folder() / "profiles" / f"{name}.json"
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(profile, kept)
    record.update(profile=f"profiles/{name}.json", errors=measured["errors"], launches=measured["launches"])
    require(measured["errors"]["watts"] or context.is_rehearsal, "no power was measured")


def results_folder() -> Path:
    return Path(os.environ.get("OUT") or ROOT / "benchmarks/results")


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[..., None]
    per_kernel: bool  # If so, `run` also takes the kernel's name.
    limit_seconds: float  # For each call.
    kernels: Sequence[str] = ()  # Those that it takes, if not the files in kernels/.


# Timings are last because they are the longest: if time runs out, only the last kernels are lost.
STEPS = [
    Step("convert", convert, per_kernel=True, limit_seconds=60),
    Step("agreement", compare_devices, per_kernel=True, limit_seconds=30),
    Step("tests", run_tests, per_kernel=False, limit_seconds=150),
    Step("opencl", check_opencl, per_kernel=False, limit_seconds=60),
    Step("approximations", measure_approximations, per_kernel=False, limit_seconds=60),
    Step("copy", measure_copy, per_kernel=False, limit_seconds=45),
    Step("speed", compare_versions, per_kernel=True, limit_seconds=75, kernels=tuple(BENCHMARKS)),
    Step("calibrate", calibrate, per_kernel=False, limit_seconds=400),
    Step("timing", time_entries, per_kernel=True, limit_seconds=75),
]
