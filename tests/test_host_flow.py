"""Buffers are followed through host code, and the rewritten program does what the original does."""

import re
import subprocess
import sys

import pytest
from host_scenarios import SCENARIOS, program

import halfconv


@pytest.mark.sampled
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_buffer_is_narrowed_or_has_a_reason(name):
    scenario, result = SCENARIOS[name], halfconv.convert(program([name]), check=False)
    buffers = result.report["buffers"]
    staying, words = scenario.stays or ("", "")
    assert {one["name"] for one in buffers if one["format"] == "half"} == set(scenario.narrowed.split()), (
        buffers
    )
    assert {one["name"] for one in buffers if one["format"] == "float"} == set(staying.split())
    for one in buffers:
        assert one["format"] == "half" or re.search(words, one["reason"])
        assert one["format"] == "half" or any(one["reason"] in said.message for said in result.diagnostics)
    for text in scenario.shows:
        assert text in result.source


def printed(folder, source):
    (path := folder / "program.cu").write_text(source)
    command = [sys.executable, "-m", "halfconv", "run", path, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return dict(line.split(":") for line in done.stdout.splitlines())


@pytest.mark.parametrize(
    ("storage", "pack"), [("half", "always"), pytest.param("bfloat16", "never", marks=pytest.mark.slow)]
)
def test_every_scenario_prints_what_it_did(tmp_path, storage, pack):
    source = program(SCENARIOS)
    result = halfconv.convert(source, check=False, storage=storage, pack=pack)
    narrowed = [one for one in result.report["buffers"] if one["format"] == storage]
    assert len(narrowed) >= sum(len(one.narrowed.split()) for one in SCENARIOS.values())
    before = printed(tmp_path, source)
    assert all(len(set(before[name].split())) > 1 for name in SCENARIOS)
    assert printed(tmp_path, result.source) == before
    if pack == "never":
        assert (
            halfconv.convert(result.source, check=False, storage=storage, pack=pack).source == result.source
        )
