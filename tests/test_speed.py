"""The speed benchmark's own judgement. Its figures come from `make bench`."""

import json

import chart
import counted
import pytest
import timed
from versions import BASELINE, DEFAULT, FAST, FLOAT, NAIVE, PYTORCH, VERSIONS


@pytest.fixture(scope="module")
def saxpy():
    return counted.counted("saxpy", 512, "sm_90")


def test_every_version_of_saxpy_is_counted(saxpy):
    assert tuple(saxpy) == VERSIONS
    assert saxpy[FLOAT].sectors == 2 * saxpy[BASELINE].sectors == 512 * 512 * 12 // 32
    assert all(0 < one.registers <= 32 and one.sass and not one.spilled_bytes for one in saxpy.values())
    assert saxpy[FLOAT].error == 0 < saxpy[FAST].error < 1e-3


@pytest.mark.parametrize(
    ("version", "change", "miss"),
    [
        (FAST, {"instructions": 110}, None),
        (FAST, {"instructions": 111}, "1.11x the instructions of by hand"),
        (DEFAULT, {"sectors": 202}, "1.01x the sectors of float"),
        (DEFAULT, {"spilled_bytes": 8}, "spills"),
        (BASELINE, {"error": float("inf")}, "is off by"),
    ],
)
def test_a_count_is_held_to_its_target(version, change, miss):
    figures = dict.fromkeys(VERSIONS, counted.Figures(100, 100, 0, 50, 32, 0, 1e-3))
    figures[FLOAT] = figures[FLOAT]._replace(instructions=200, sectors=200)
    figures[version] = figures[version]._replace(**change)
    assert [miss in one for one in counted.misses(figures)] == [True] * bool(miss)


def timings(**seconds):
    named = {FLOAT: "float", DEFAULT: "default", FAST: "fast", BASELINE: "baseline", PYTORCH: "torch"}
    found = {version: seconds.get(key, 2 if version == FLOAT else 1) for version, key in named.items()}
    return {key: {"seconds": one, "with_transfers": one + 9, "bytes": 95} for key, one in found.items()}


@pytest.mark.parametrize(
    ("name", "seconds", "copy", "miss"),
    [
        ("saxpy", {}, 100, None),
        ("saxpy", {}, 110, "86% of the copy's"),
        ("saxpy", {"baseline": 0.94}, 100, "of by hand"),
        ("saxpy", {"torch": 0.94}, 100, "of PyTorch"),
        ("saxpy", {"default": 2.1}, 100, "of float"),
        ("nbody", {}, 1000, None),
        ("nbody", {"float": 1.7}, 1000, "not 1.8x"),
    ],
)
def test_a_time_is_held_to_its_target(name, seconds, copy, miss):
    assert [miss in one for one in timed.misses(name, timings(**seconds), copy)] == [True] * bool(miss)


@pytest.mark.parametrize(("gains", "count"), [((1.1, 4), 0), ((1, 3.9), 1), ((2, 3), 1), ((1, 2), 2)])
def test_the_mean_and_the_best_case_are_held_to_theirs(gains, count):
    assert len(timed.overall({str(gain): timings(float=gain) for gain in gains})[2]) == count


def test_the_chart_says_whether_it_is_counted_or_measured(saxpy, tmp_path):
    records = [{"step": "speed", "kernel": "saxpy", "versions": timings()}]
    results = {"card": "Card 9", "rehearsal": True, "records": records}
    (tmp_path / "rehearsal.json").write_text(json.dumps(results))
    assert chart.measured(tmp_path) is None
    (tmp_path / "card-9.json").write_text(json.dumps(results | {"rehearsal": False}))
    for one, words in (
        (chart.measured(tmp_path), ("Measured on Card 9", PYTORCH)),
        (chart.counted({"saxpy": saxpy}, "sm_90"), ("Counted", NAIVE)),
    ):
        chart.draw(one, tmp_path / "chart.svg")
        assert all(word in (tmp_path / "chart.svg").read_text() for word in words)
