"""Profiles: finding them, saving them, and naming what is wrong with one."""

import json
from dataclasses import replace

import pytest

from halfconv.diagnostics import Error
from halfconv.models.profile import to_json
from halfconv.models.profiles import cpu_profile, load_profile, profile_names, save_profile

STUMP = {"feature": [0, -1, -1], "value": [1.0, 0.0, 0.5], "right": [2, 0, 0]}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFCONV_DATA", str(tmp_path / "data"))


@pytest.mark.parametrize("name", ["rtx4090", "RTX 4090", "NVIDIA GeForce RTX 4090", "rtx-4090", "4090"])
def test_names_are_forgiving(name):
    assert load_profile(name).hardware.multiprocessors == 128


@pytest.mark.parametrize("name", ["h1000", "H100 PCIe", ""])
def test_an_unknown_gpu_is_named_with_the_known_ones(name):
    with pytest.raises(Error, match=rf"`{name}`.*a100, h100, h200, rtx4090, t4 and v100.*\[unknown-gpu\]"):
        load_profile(name)


def test_a_saved_profile_is_found_by_its_name():
    profile = cpu_profile("AMD EPYC(tm) 9B14", 2, 2600, 32 << 20)
    path = save_profile(profile)
    assert load_profile("amd epyc tm 9b14") == load_profile(str(path)) == profile
    assert path.stem in profile_names()


def test_the_users_own_comes_first():
    save_profile(replace(load_profile("t4"), source="measured"))
    assert load_profile("Tesla T4").source == "measured"
    assert load_profile("t4", own=False).source == "datasheet"


def test_a_bad_profile_does_not_replace_a_good_one():
    good = load_profile("t4")
    path = save_profile(good)
    with pytest.raises(Error, match="core_mhz"):
        save_profile(replace(good, hardware=replace(good.hardware, core_mhz=float("nan"))))
    assert load_profile(path) == good


def test_files_that_cannot_be_used_are_named(tmp_path):
    with pytest.raises(Error, match=r"absent\.json.*unreadable-input"):
        load_profile("absent.json")
    (path := tmp_path / "cut.json").write_text('{\n"format": 1,')
    with pytest.raises(Error, match=r"cut\.json:2:.*not JSON"):
        load_profile(path)
    with pytest.raises(Error, match="unwritable-output"):
        save_profile(load_profile("t4"), path / "inside.json")


def test_a_profile_saved_on_windows_reads_the_same(tmp_path):
    profile = load_profile("a100")
    (path := tmp_path / "a.json").write_text(to_json(profile), encoding="utf-8-sig", newline="\r\n")
    assert load_profile(path) == profile


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("format", 2, "`format` is 2"),
        ("format", ..., "`format` is missing"),
        ("source", "rumour", "`source`"),
        ("hardware", [], "`hardware` must be an object"),
        ("hardware.core_mhz", ..., "`hardware.core_mhz` is missing"),
        ("hardware.core_mhz", "fast", "`hardware.core_mhz` must be a number"),
        ("hardware.core_mhz", 0, "`hardware.core_mhz` must be more"),
        ("hardware.multiprocessors", True, "`hardware.multiprocessors` must be a whole"),
        ("hardware.l2_latency", -1, "`hardware.l2_latency` must be from"),
        ("hardware.l2_latancy", 1, "`hardware.l2_latancy` is not"),
        ("hardware.pipe_overlap", 0.5, "`hardware.pipe_overlap`"),
        ("power.voltage_knee", 1, "`power.voltage_knee`"),
        ("uncertainty.time", float("inf"), "`uncertainty.time`"),
        ("core_steps_mhz", [900, "1000"], "`core_steps_mhz[1]`"),
        ("core_steps_mhz", [0], "`core_steps_mhz`"),
        ("learned_time", {"kind": "trees", "features": ["colour"], "trees": [STUMP]}, "`colour`"),
        (
            "learned_time",
            {"kind": "trees", "features": ["blocks"], "trees": [STUMP | {"right": [0, 0, 0]}]},
            "`learned_time.trees`",
        ),
    ],
)
def test_a_malformed_field_is_named(tmp_path, field, value, named):
    data = json.loads(to_json(load_profile("h100")))
    part, _, name = field.rpartition(".")
    record = data[part] if part else data
    if value is ...:
        del record[name]
    else:
        record[name] = value
    (path := tmp_path / "mine.json").write_text(json.dumps(data))
    with pytest.raises(Error, match=r"mine\.json.*\[bad-profile\]") as caught:
        load_profile(path)
    assert named in str(caught.value)
