"""`halfconv tune` and `halfconv run --plan` on unmodified OpenCL programs."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import mostly_slow

from halfconv.choices import Choices, KernelChoice
from halfconv.cli.main import main
from halfconv.devices.opencl.platforms import loader_settings
from halfconv.interposing.numbering import numbered, runs_in
from halfconv.plan import Options
from halfconv.plan_file import PlanFile, Settings
from halfconv.tune import opencl as tuning
from halfconv.tune.quality import Metric
from halfconv.tune.stopwatch import quietest, share_of

HOSTS = Path(__file__).with_name("hosts")
SCRIPT = sys.executable, str(HOSTS / "unmodified.py")
EXACT = [1e7 + 1e6 * (1 + 1 / 3) + 1.5e6, 4e7 + 3e6 + 1.5e6, 1e7 + 1e6 * (1 + 69999 % 97 / 3) + 1.5e6]

pytestmark = pytest.mark.usefixtures("opencl")


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "app"
    subprocess.run(["gcc", "-w", HOSTS / "unmodified.c", "-o", path, "-lOpenCL"], check=True)
    return path


def profiled(words, folder, *arguments, timeout=None):
    command = tuning.Command(list(map(str, words)), Options(device="cpu"), folder, timeout)
    return command, tuning.Interposed(command, [arguments], Metric())


def narrowing(subject, storage="half", kernel="add", wide=()):
    buffers = (one.wide if one.names[0] in wide else one.narrowed(storage, ()) for one in subject.groups)
    return Choices(storage, tuple(buffers), (KernelChoice(kernel),))


def written(path, command, choices):
    path.write_bytes(PlanFile(choices, Settings(), tuple(command.subjects.values())).as_json())
    return path


@pytest.fixture(scope="module")
def plain(app):
    return profiled([app], app.parent)


@pytest.fixture(scope="module")
def plan(app, plain):
    """It narrows everything, whether or not that is faster here."""
    return written(app.with_name("plan.json"), plain[0], narrowing(plain[1]))


@pytest.fixture
def replay(capfd):
    def run(plan, *words):
        status = main(["run", "--plan", str(plan), "--device", "cpu", "--", *map(str, words)])
        printed, said = capfd.readouterr()
        return status, [float(one) for one in printed.split()], said

    return run


def is_rounded(values, step=4096):
    return all(one % step == 0 for one in values)


def test_a_profile_has_each_buffers_size_range_and_copies(plain):
    x, y = plain[1].groups
    assert (x.names, x.parameters, x.size, x.uploads) == (("x#1",), ("add.x",), 280004, (280004,))
    assert (y.names, y.uploads, y.downloads) == (("y#2,3",), (12,), (279996,))
    assert x.seen == pytest.approx((1e-9, 33e-9)) and y.seen == pytest.approx((1e7, 5.483333e7))


def test_a_replay_converts_every_kind_of_copy_and_passes_on_the_status(app, plan, replay):
    status, values, said = replay(plan, app, "status")
    assert (status, said) == (7, "")
    assert values == pytest.approx(EXACT, rel=1e-3) and is_rounded(values)


def test_bfloat16_in_threads(app, plain, replay, tmp_path):
    choices = narrowing(plain[1], "bfloat16")
    buffers = tuple(replace(one, upload="threads", download="threads") for one in choices.buffers)
    _, values, _ = replay(written(tmp_path / "plan.json", plain[0], replace(choices, buffers=buffers)), app)
    assert values == pytest.approx(EXACT, rel=8e-3) and is_rounded(values, 65536)


def test_buffers_that_were_not_foreseen_are_narrowed_when_a_kernel_takes_them(app, plan, replay):
    assert replay(plan, app, "late") == replay(plan, app)


def test_overflow_warns(app, plan, replay):
    status, _, said = replay(plan, app, "huge")
    assert status == 0 and "'x#1' has values that overflow half at upload" in said
    assert "'y#2,3' came back with non-finite values" in said


def test_an_overflow_that_reaches_a_float_buffer_warns(app, plain, replay, tmp_path):
    plan = written(tmp_path / "plan.json", plain[0], narrowing(plain[1], wide=["y#2,3"]))
    assert "'y#2,3' came back with non-finite values" in replay(plan, app, "huge")[2]


STALE = {
    "integers": "read back before a kernel takes it",
    "options": "the build options of add and bits have changed",
    "edited": "the source of add, bits and more has changed",
    "bits": "passed to bits, which is not converted",
    "binary": "passed to add, which is not converted",
    "host": "passed to add with buffers that the plan did not foresee",
    "map": "the host maps it",
    "part": "it has a sub-buffer",
    "rectangle": "copied by rectangles",
    "bytes": "not whole floats",
    "image": "shares data with an image",
    "event": "user events",
}


@pytest.mark.parametrize("mode", mostly_slow(STALE, ["integers", "options", "bits", "map"]))
def test_what_the_plan_did_not_foresee_stops_the_program(app, plan, replay, mode):
    status, values, said = replay(plan, app, mode)
    assert (status, values) == (2, []) and STALE[mode] in said and "[stale-plan]" in said


def test_with_nothing_narrowed_yet_a_stale_plan_runs_the_original(app, plain, replay, tmp_path):
    choices = narrowing(plain[1])
    late = replace(choices, buffers=tuple(replace(one, names=one.parameters) for one in choices.buffers))
    status, values, said = replay(written(tmp_path / "plan.json", plain[0], late), app, "options")
    assert status == 0 and values == pytest.approx(np.add(EXACT, 1e6), rel=1e-6)
    assert "warning: original kernels ran" in said


FLOAT = {
    "map": {"y#2,3": "the host maps it"},
    "image": {"x#1": "no trial can compare", "y#2,3": "with an image"},
    "bits": {"y#2,3": "bits.words takes it as another type"},
    "host": {"x#1": "CL_MEM_USE_HOST_PTR"},
    "part": {"y#2-4": "sub-buffer"},
    "rectangle": {"y#2,3": "rectangles"},
}


@pytest.mark.parametrize("mode", mostly_slow(FLOAT, ["map"]))
def test_what_cannot_be_followed_stays_float_with_a_reason(app, tmp_path, monkeypatch, mode):
    monkeypatch.setattr(tuning, "REPEATS", 1)
    _, subject = profiled([app], tmp_path, mode)
    forecast, causes = subject.forecast(narrowing(subject)), FLOAT[mode]
    assert forecast.reasons.keys() == causes.keys() and not forecast.narrowed & causes.keys()
    assert all(cause in forecast.reasons[name] for name, cause in causes.items())
    assert "must stay float" in subject.run(narrowing(subject)).fault


@pytest.mark.parametrize(
    ("mode", "fault"), [("crash", "SIGKILL"), pytest.param("hang", "timed out", marks=pytest.mark.slow)]
)
def test_a_trial_that_crashes_or_hangs_is_a_failed_candidate(app, tmp_path, mode, fault):
    command, subject = profiled([app], tmp_path, mode)
    command.timeout = 5 if mode == "hang" else None
    assert fault in subject.run(narrowing(subject)).fault


def test_a_program_that_cannot_be_followed_gets_a_plan_that_changes_nothing(app, tmp_path, capfd, replay):
    plan = tmp_path / "plan.json"
    assert main(["tune", "-o", str(plan), "--device", "cpu", "--", str(app), "event"]) == 0
    assert "the original is kept: the program makes user events" in capfd.readouterr().out
    status, values, said = replay(plan, app, "event")
    assert (status, said) == (0, "") and values == pytest.approx(EXACT, rel=1e-6)


def _on_each_runtime(tmp_path, replay, monkeypatch):
    for name, value in loader_settings(os.environ).items():
        monkeypatch.setenv(name, value)
    command, subject = profiled(SCRIPT, tmp_path, "3")
    assert [one.names for one in subject.groups] == [("fine#1",), ("x#2-6/2",), ("y#3-7/2",)]
    choices = narrowing(subject, kernel="blend", wide=["fine#1"])
    status, values, _ = replay(written(tmp_path / "plan.json", command, choices), *SCRIPT, 5)
    x = np.linspace(0.1, 3, 1 << 17)[:: 1 << 15]
    assert status == 0 and values == pytest.approx(x * x / 10, rel=4e-3)
    assert values == np.float16(values).tolist()


def test_pyopencl_follows_a_plan_for_more_steps_than_were_profiled(tmp_path, replay, monkeypatch):
    _on_each_runtime(tmp_path, replay, monkeypatch)


@pytest.mark.slow
def test_pyopencl_on_each_runtime(each_opencl, tmp_path, replay, monkeypatch):
    _on_each_runtime(tmp_path, replay, monkeypatch)


@pytest.mark.slow
def test_a_search_never_narrows_the_buffer_that_needs_its_digits(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "REPEATS", 1)
    monkeypatch.setattr(
        tuning.Interposed, "ways", [one for one in tuning.assumed_ways() if one.method != "wire"]
    )
    plan, report = tmp_path / "plan.json", tmp_path / "report.json"
    options = "--storage", "half", "--args", "2", "--args", "3", "--report", str(report)
    assert main(["tune", "-o", str(plan), *options, "--", *SCRIPT]) == 0
    found = json.loads(report.read_text())["tuning"]
    assert found["times"] == "measured" and found["trials"]
    for trial in found["trials"]:
        assert trial["passed"] == (trial["choices"]["buffers"][0]["format"] == "float")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["--", "true"], "not-interposed"),
        (["--", "false"], "original-failed"),
        (["--", "/no/such/program"], "cannot-start"),
        (["-DN=1", "--", "true"], "bad-option"),
    ],
)
def test_refusals_write_no_plan(tmp_path, capfd, words, name):
    assert main(["tune", "-o", str(tmp_path / "plan.json"), *words]) == 2
    assert f"[{name}]" in capfd.readouterr().err and not list(tmp_path.iterdir())


def test_the_plan_may_not_replace_the_program(app, capfd):
    assert main(["tune", "-o", str(app), "--", str(app)]) == 2
    assert "the command uses this file" in capfd.readouterr().err


@pytest.mark.parametrize("numbers", [[2], [1, 9], [1, 2, 3, 7, 10, 13, 14], range(5, 500, 5)])
def test_a_name_gives_back_its_numbers(numbers):
    runs = list(runs_in(numbered("x", numbers)))
    assert [one for first, last, step in runs for one in range(first, last + 1, step)] == list(numbers)
    assert len(runs) <= 3


def test_one_disturbed_run_neither_makes_nor_hides_a_gain():
    def runs(*seconds):
        return [[("", one), ("kernel", one)] for one in seconds]

    assert quietest([[("", 1), ("k", 9)], [("", 9), ("k", 2)]]) == {"": 1, "k": 2}
    assert share_of(runs(2, 2, 2), runs(1, 9, 1)) == 0.5
    assert share_of(runs(2, 2, 2), runs(2, 1, 2)) == 1
