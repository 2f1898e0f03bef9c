"""Rehearses `make gpu` on the CPU device, so that its first run on a GPU is not its first run."""

import importlib
import json
import math
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from halfconv.devices.select import open_device
from halfconv.models.profiles import load_profile

SUITE = Path(__file__).parents[1] / "benchmarks/gpu"


def run(folder, *options, **environment):
    command = [sys.executable, SUITE / "offline.py", "--build", folder, *options]
    environment = os.environ | {"OUT": str(folder)} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def results_in(folder):
    results = json.loads((folder / "rehearsal.json").read_text())
    return results, {(record["step"], record["kernel"]): record for record in results["records"]}


@pytest.mark.slow
def test_rehearsal_runs_every_step_and_says_what_it_is(tmp_path):
    # Only the tests of the devices: that other test files import is not this test's concern.
    done = run(tmp_path, "--device", "cpu", "--kernels", "spmv_csr", "saxpy", PYTEST_ADDOPTS="tests/devices")
    assert done.returncode == 0, done.stdout + done.stderr
    results, records = results_in(tmp_path)
    assert (results["format"], results["card"], results["rehearsal"]) == (1, "cpu", True)
    steps = "convert agreement tests opencl approximations copy speed calibrate timing"
    assert list(dict.fromkeys(step for step, _ in records)) == steps.split()
    assert records["tests", None]["passed"] + records["tests", None]["skipped"] > 0
    assert list(records["timing", "spmv_csr"]["entries"]) == ["float", "scalar"]
    entries = records["timing", "saxpy"]["entries"]
    assert entries["float"]["data_bytes"] == 2 * entries["packed"]["data_bytes"] >= 8 * results["l2_bytes"]
    assert 0 < entries["packed"]["relative_l2"] < 1e-3
    versions = records["speed", "saxpy"]["versions"]
    assert (
        versions["float"]["bytes"]
        == 2 * versions["by hand"]["bytes"]
        == 12 * records["speed", "saxpy"]["side"] ** 2
    )
    assert all(one["with_transfers"] > one["seconds"] > 0 for one in versions.values())
    if os.environ.get("HALFCONV_REQUIRE_OPENCL"):
        assert load_profile(tmp_path / records["calibrate", None]["profile"]).source == "measured"
    table = done.stdout[done.stdout.rindex("REHEARSAL") :].splitlines()
    assert [line.split()[0] for line in table[2:4]] == ["saxpy", "spmv_csr"]
    assert table[-2].startswith("OpenCL on" if os.environ.get("HALFCONV_REQUIRE_OPENCL") else "OpenCL")


def test_a_failing_kernel_does_not_lose_the_others(tmp_path):
    done = run(
        tmp_path, "--device", "cpu", "--kernels", "absent", "horner", "--steps", "convert", "agreement"
    )
    _, records = results_in(tmp_path)
    assert done.returncode == 1
    assert [record["status"] for record in records.values()] == ["failed", "passed", "failed", "passed"]
    assert "FAILED convert absent: FileNotFoundError" in done.stdout


def test_without_a_gpu_it_says_so_before_doing_anything(tmp_path):
    done = run(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert done.stderr.startswith("There is no GPU here")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(SUITE)
    return SimpleNamespace(**{name: importlib.import_module(name) for name in ("offline", "steps", "runner")})


class Tampered:
    """The CPU device, with each outcome passed through `change`."""

    kind = "cpu"

    def __init__(self, change):
        self.change = change

    def run(self, launch):
        return self.change(open_device("cpu").run(launch), launch)


def on_saxpy(scripts, step_name, change, rehearsal=True):
    class Context(scripts.steps.Context):
        is_rehearsal = rehearsal

    context = Context(Tampered(change), l2_bytes=1 << 15)
    (step,) = (step for step in scripts.steps.STEPS if step.name == step_name)
    return scripts.runner.attempt(step, context, "saxpy")


@pytest.mark.parametrize("step", ["agreement", "timing"])
@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_wrong_results_from_the_packed_entry_fail(scripts, step, factor):
    def spoil(outcome, launch):
        x, y = outcome.buffers
        return replace(outcome, buffers=(x, y * factor)) if "_x8" in launch.entry else outcome

    record = on_saxpy(scripts, step, spoil)
    assert record["status"] == "failed"
    assert "packed entry" in record["reason"]


@pytest.mark.parametrize(("speedup", "status"), [(1.89, "failed"), (1.91, "passed")])
def test_saxpy_is_held_to_its_target_on_a_gpu(scripts, speedup, status):
    def clock(outcome, launch):
        return replace(outcome, seconds=1.0 if "_x8" in launch.entry else speedup)

    record = on_saxpy(scripts, "timing", clock, rehearsal=False)
    assert (record["status"], record["entries"]["packed"]["speedup"]) == (status, speedup)


def endless(context, record):
    while True:
        pass


def crash(context, record):
    os.abort()


def test_the_suite_outlives_a_hang_and_a_crash_but_not_its_deadline(scripts):
    step = scripts.steps.Step("copy", scripts.steps.measure_copy, per_kernel=False, limit_seconds=600)
    with closing(scripts.runner.Runner("cpu", 1 << 15)) as runner:
        assert "time limit" in runner.run(replace(step, run=endless), None, 0.5)["reason"]
        assert "crashed" in runner.run(replace(step, run=crash), None, math.inf)["reason"]
        assert runner.run(step, None, math.inf)["status"] == "passed"
        assert runner.run(step, None, 0)["status"] == "not run"


def test_the_machines_cuda_files_are_linked_in_beside_the_wheels(scripts, tmp_path):
    for name in (
        "machine/include/half.h",
        "machine/include/both.h",
        "machine/lib/rtc",
        "site/include/both.h",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name.split("/")[0])
    scripts.offline.link_into(tmp_path / "site", tmp_path / "machine")
    found = [
        (tmp_path / "site" / name).read_text() for name in ("include/half.h", "include/both.h", "lib/rtc")
    ]
    assert found == ["machine", "site", "machine"]
