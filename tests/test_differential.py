"""Random kernels, run beside their conversions. `make fuzz` runs thousands more."""

from dataclasses import replace

import pytest
from fuzzing.comparison import AS_IT_IS, Format
from fuzzing.rounds import Round
from harness import mostly_slow

from halfconv.analysis.lanes import Lanes, WarpLanes
from halfconv.passes import packing

ROUNDS = {
    "independent": Round(range(12), AS_IT_IS, ("independent",)),
    "barriers": Round(range(110, 122), AS_IT_IS, ("barriers",)),
    "warps": Round(range(200, 212), AS_IT_IS, ("warps",)),
    "groups": Round(range(300, 308), Format("half", "auto"), ("groups",)),
    "half": Round(range(400, 420), Format("half", "half")),
    "half-auto": Round(range(500, 516), Format("half", "auto")),
    "half-storage": Round(range(600, 612), Format("half", "float")),
    "bfloat16": Round(range(700, 716), Format("bfloat16", "half")),
}
BUGS = {
    # A variable that only some lanes set is taken to be the same in all.
    "independent": (Lanes, "_set_apart", lambda self, stmt: set()),
    # A barrier that only some lanes reach is repeated for each of them.
    "barriers": (packing, "meets", lambda tree: False),
    # A selector that differs between threads is taken to be the same in the whole warp.
    "warps": (WarpLanes, "is_uniform", lambda self, expr: True),
}


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", mostly_slow(ROUNDS, {"barriers", "warps", "groups", "half-auto", "bfloat16"})
)
def test_every_entry_gives_the_same_bits(name):
    round_ = ROUNDS[name]
    findings = round_.findings()
    for seed, finding in findings.items():
        if finding.kind:
            pytest.fail(round_.describe(seed, round_.shrunk(seed, finding)), pytrace=False)
    assert sum(finding.ran_packed for finding in findings.values()) > len(findings) / 2


@pytest.mark.parametrize("name", mostly_slow(BUGS, {"warps"}))
def test_a_planted_packing_bug_is_caught(monkeypatch, name):
    monkeypatch.setattr(*BUGS[name])
    first = ROUNDS[name].seeds.start
    rounds = (replace(ROUNDS[name], seeds=range(seed, seed + 12)) for seed in range(first, first + 120, 12))
    findings = (finding for round_ in rounds for finding in round_.findings().values())
    assert any(finding.kind == "differs" and "packed entry" in finding.detail for finding in findings)


def test_a_seed_always_gives_the_same_case():
    round_ = ROUNDS["half"]
    assert round_.case(1) == round_.case(1) != round_.case(2)


def test_a_failing_case_shrinks_to_one_statement_and_the_simplest_launch():
    def fails(case):
        return "__shfl_xor_sync" in case.body

    round_ = ROUNDS["warps"]
    cases = ((seed, round_.case(seed)) for seed in range(100))
    seed = next(seed for seed, case in cases if fails(case) and case.body.count(";") > 20)
    smallest = round_.smallest(seed, fails)
    assert fails(smallest)
    assert smallest.body.count(";") <= 14
    assert "__global__ void k0(" in repr(smallest)
    assert "Setting(grid=(1, 1, 1), block=(32, 1, 1)" in repr(smallest)
