"""Fits to launches whose times come from a known, made-up device."""

import random
import time
from dataclasses import replace

import dvfs
import learned
import pytest
from pytest import approx
from sklearn.ensemble import ExtraTreesRegressor
from synthetic_launches import computing, mixed, streaming

from halfconv.diagnostics import Error
from halfconv.models.analytical import estimate
from halfconv.models.calibration import fit
from halfconv.models.fitting import fit_hardware
from halfconv.models.forest import mean_answer
from halfconv.models.growing import grow
from halfconv.models.prediction import predict
from halfconv.models.profiles import cpu_profile, load_profile, save_profile
from halfconv.models.work import Clocks, Sample

START = load_profile("v100", own=False)
CARD = replace(
    START,
    hardware=replace(START.hardware, dram_bytes_per_second=600e9, double_cycles=8, launch_seconds=6e-6),
    power=replace(START.power, static_watts=60, dram_watts=110),
)


def measured(kernel, work, card=CARD, slower=1.0):
    truth = predict(work, card)
    return Sample(kernel, work, truth.seconds * slower, truth.watts)


def samples_of(kernels=3, slower=lambda work: 1.0):
    works = enumerate(mixed(12 * kernels))
    return [measured(f"k{number % kernels}", work, slower=slower(work)) for number, work in works]


def test_a_fit_finds_the_card():
    probe = measured("probe", computing(special=1e9), slower=1.5)
    found = fit(samples_of(), START, [probe])
    profile = found.profile
    assert profile.source == "measured"
    assert profile.hardware.dram_bytes_per_second == approx(600e9, rel=0.05)
    assert profile.hardware.double_cycles == approx(8, rel=0.05)
    assert profile.hardware.special_cycles == approx(3, rel=0.1)
    assert profile.hardware.mma_cycles == START.hardware.mma_cycles
    assert profile.uncertainty.time == approx(min(found.time_errors.values()), abs=1e-4)
    assert max(profile.uncertainty.time, profile.uncertainty.power) < 0.03
    assert predict(streaming(), profile).watts == approx(predict(streaming(), CARD).watts, rel=0.05)


def test_trees_are_kept_where_they_see_what_the_formulas_cannot(tmp_path):
    found = fit(samples_of(slower=lambda work: 2.0 if work.blocks == 3200 else 1.0), START)
    assert found.time_errors["residual"] < found.time_errors["analytical"] / 2
    profile = load_profile(save_profile(found.profile, tmp_path / "card.json"))
    assert profile == found.profile

    work = next(work for work in mixed(20, seed=1) if work.blocks == 3200)
    started = time.thread_time()
    prediction = [predict(work, profile) for _ in range(20)][-1]
    assert (time.thread_time() - started) / 20 < 5e-3
    assert prediction.model == "residual"
    assert prediction.seconds == approx(2 * predict(work, CARD).seconds, rel=0.2)


def test_the_error_is_of_kernels_that_were_left_out():
    odd = [replace(one, seconds=one.seconds * 4) if one.kernel == "k0" else one for one in samples_of(4)]
    found = fit([replace(one, watts=None) for one in odd], START)
    assert found.profile.uncertainty.time > 0.7 / 4
    assert (found.power_errors, found.profile.power) == ({}, START.power)


def test_a_cpu_may_be_far_from_where_its_fit_starts():
    start = cpu_profile("cpu", 2, 3000, 32 << 20)
    changes = {"dram_bytes_per_second": 6e9, "issue_cycles": 12, "launch_seconds": 150e-6}
    cpu = replace(start, hardware=replace(start.hardware, **changes))
    works = [*mixed(30), *(streaming(1 << bits, width=8) for bits in (8, 16, 24))]
    hardware = fit_hardware([measured("k", work, cpu) for work in works], start.hardware, doubt=3)
    for work in [*mixed(10, seed=1), streaming(64)]:
        assert estimate(work, hardware).seconds == approx(predict(work, cpu).seconds, rel=0.15)


def test_unusable_samples_are_named():
    with pytest.raises(Error, match="needs 3 and has 2"):
        fit(samples_of(2), START)
    with pytest.raises(Error, match=r"late is 0.*bad-samples"):
        fit([*samples_of(), Sample("late", streaming(), 0)], START)


def test_plain_trees_answer_as_scikit_learn_does():
    draw = random.Random(0)
    rows = [[draw.random() for _ in range(3)] for _ in range(60)]
    targets = [x * y - z for x, y, z in rows[:40]]
    trees, expected = (
        grow(rows[:40], targets, 8),
        ExtraTreesRegressor(8, random_state=0).fit(rows[:40], targets),
    )
    assert [mean_answer(trees, row) for row in rows] == approx(expected.predict(rows), abs=1e-6)


def write_card(folder, kernels, odd=lambda clocks: 1.0):
    """In the layout of NV-DVFS-Benchmark. `odd` scales the times of the first kernel."""
    lines, power = [], ["appName,coreF,memF,power/W"]
    for number, work in enumerate(mixed(kernels, seed=3)):
        for clocks in (Clocks(core, memory) for core in (900, 1200, 1500) for memory in (600, 900)):
            seconds = estimate(work, CARD.hardware, clocks).seconds * (odd(clocks) if number == 0 else 1)
            row = {"appName": f"k{number}", "coreF": clocks[0], "memF": clocks[1], "time/ms": seconds * 1e3}
            row |= {
                "blocks": f"({work.blocks} 1 1) (256 1 1)",
                "warps": work.warps,
                "achieved_occupancy": 0.9,
            }
            row |= {"inst_executed": work.instructions, "inst_fp_64": work.double * 32, "inst_bit_convert": 0}
            row |= {"shared_load_transactions": work.shared_passes, "shared_store_transactions": 0}
            for level in "l2", "dram":
                row[f"{level}_read_transactions"] = work.loaded_sectors
                row[f"{level}_write_transactions"] = work.stored_sectors
            lines.append(",".join(map(str, row.values())))
            power.append(f"k{number},{clocks[0]},{clocks[1]},{predict(work, CARD, clocks).watts}")
    (folder / "card-Power.csv").write_text("\n".join(power))
    (path := folder / "card-Performance.csv").write_text("\n".join([",".join(row), *lines]))
    return path


def test_the_dvfs_benchmark_ends_with_the_worst_error(tmp_path, capsys):
    path = write_card(tmp_path, 8)
    assert dvfs.main([str(tmp_path)]) == 0
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 4
    path.write_text(path.read_text().replace("dram_write_transactions", "other"))
    assert dvfs.main([str(path)]) == 2
    assert "`dram_write_transactions`" in capsys.readouterr().err


def test_the_dvfs_benchmark_sees_only_the_baseline_of_the_kernel_it_predicts(tmp_path, monkeypatch):
    fitted = []
    monkeypatch.setattr(dvfs, "fit_hardware", lambda *given: fitted.append(given) or CARD.hardware)
    assert dvfs.score("k0", dvfs.read_kernels(write_card(tmp_path, 3))) == approx((0, 0), abs=0.5)
    odd = write_card(tmp_path, 3, lambda clocks: 0.01 if clocks == (1200, 600) else 0.02)
    assert dvfs.score("k0", dvfs.read_kernels(odd)).anchored > 40
    assert fitted[0] == fitted[1]


def test_the_learned_benchmark_scores_time_and_power(tmp_path, capsys):
    write_card(tmp_path, 8)
    assert learned.main([str(tmp_path), "--repeats", "1", "--trees", "4"]) == 0
    *_, times, powers, last = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (times[0], powers[0]) == ("time", "power")
    assert float(last[-1]) == approx(min(map(float, times[2:5])), abs=0.06)
    assert min(map(float, powers[2:5])) < float(powers[5])
