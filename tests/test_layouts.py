"""Buffers of whole programs are rearranged where that pays, and the programs print what they did."""

import json
import subprocess
import sys

import pytest
from harness import convert
from layout_scenarios import DECLINED, MADE, PRELUDE, program

from halfconv.check.session import Programs
from halfconv.plan import Options
from halfconv.project import Source
from halfconv.rearranging import variants

EXACT = {"storage": "float", "arith": "float"}
FORCED = {"memory": "always", "device": "cpu"}
PARTICLES = (
    PRELUDE
    + """
#ifndef MEMBERS
#define MEMBERS 6
#endif
__global__ void move(float *p, float *energy, int n) {
  int i = THREAD;
  if (i >= n) return;
  p[MEMBERS * i] += p[MEMBERS * i + 4];
  energy[3 * i] = p[MEMBERS * i + 2];
  energy[3 * i + 2] = p[MEMBERS * i + 4];
}
int main() {
  const int n = 20011;
  float *h = numbers(n * MEMBERS), *p, *energy;
  cudaMalloc(&p, n * MEMBERS * sizeof(float));
  cudaMalloc(&energy, n * 3 * sizeof(float));
  UP(p, h, n * MEMBERS);
  for (int step = 0; step < STEPS; ++step) move<<<(n + 255) / 256, 256>>>(p, energy, n);
  cudaMemcpy(h, p, n * MEMBERS * sizeof(float), cudaMemcpyDeviceToHost);
  show("p", h, n * MEMBERS);
  cudaMemcpy(h, energy, n * 3 * sizeof(float), cudaMemcpyDeviceToHost);
  printf("%g\\n", h[3 * n - 1]);
}
"""
)


def particles(steps):
    return PARTICLES.replace("STEPS", str(steps))


def written(folder, source):
    (path := folder / "program.cu").write_text(source)
    return path


def command(folder, verb, source, *options):
    words = [sys.executable, "-m", "halfconv", verb, written(folder, source), *options]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(folder, source, *options):
    """What it prints, and the sectors of all its launches, those that rearrange included."""
    printed = command(
        folder, "run", source, "--device", "cpu", "--profile", folder / "profile.json", *options
    )
    launches = json.loads((folder / "profile.json").read_text())["launches"]
    return printed, sum(launch["global_sectors"] for launch in launches)


def layouts(result):
    return {one["name"]: one["layout"] for one in result.report["buffers"]}


def test_rearranged_programs_hold_what_they_did_element_by_element(tmp_path):
    outcome = Programs([Source(str(written(tmp_path, program(MADE))))], Options(**FORCED), tmp_path).check(
        [], None
    )
    decisions = {one.name: one.decision for one in outcome.conversion.buffers}
    for name, scenario in MADE.items():
        assert decisions[name].change.made and scenario.outcome in decisions[name].layout
    verdicts = {one.kernel.name: one.rearranged.verdict.status for one in outcome.conversion.attempts}
    del verdicts["wrapping_edit"]  # No buffer can be sized for an index that wraps.
    assert set(verdicts.values()) == {"passed"}
    assert outcome.status == "passed" and not outcome.match.output_differs
    results = outcome.match.comparison.results.values()
    assert sum(one.downloads for one in results) == 16
    assert {one.error for one in results} == {one.launch_error for one in results} == {0, None}


def test_what_is_not_understood_keeps_its_layout():
    result = convert(program(DECLINED), memory="always", pack="never", **EXACT)
    for name, scenario in DECLINED.items():
        assert not layouts(result)[name]["made"] and scenario.outcome in layouts(result)[name]["text"], name
    assert "rearranged" not in result.source


@pytest.mark.slow
def test_a_time_loop_touches_fewer_sectors_whatever_the_macro_is(tmp_path):
    result = convert(particles(40), **EXACT)
    (before, many), (after, few) = (
        run(tmp_path, one, "-DMEMBERS=7") for one in (particles(40), result.source)
    )
    assert after == before and many > 3 * few
    (kernel,) = result.report["kernels"]
    assert (kernel["launcher"], kernel["rearranged"]["launcher"]) == (
        "halfconv_launch_move",
        "halfconv_launch_move_rearranged",
    )
    assert 'static_assert((long long)(MEMBERS) >= 5, "convert move again' in result.source
    assert convert(result.source, **EXACT).source == result.source


def test_one_launch_does_not_repay_the_rearranging(tmp_path):
    printed = command(tmp_path, "analyze", particles(1), "--report", tmp_path / "report.json")
    assert "layout of p: not rows of MEMBERS transposed in panels of 32, because rearranging it" in printed
    layout = json.loads((tmp_path / "report.json").read_text())["buffers"][0]["layout"]
    assert not layout["made"] and layout["rearranging"]["seconds"] > layout["before"]["seconds"]
    assert layouts(convert(particles(40), memory="never")) == {"p": None, "energy": None}


def test_a_wrong_index_fails_validation_and_the_layout_is_dropped(monkeypatch):
    monkeypatch.setattr(variants, "reindexed", lambda function, layouts: function)
    monkeypatch.setattr(
        variants.Variants, "cost", lambda _, given, planned: variants.Cost(9 - len(given), 1, True)
    )
    result = convert(particles(40), memory="always", pack="never", check=True, **EXACT)
    assert "re-indexed, move is not validated" in layouts(result)["p"]["text"]
    assert "rearranged" not in result.source
