"""The analytical model's time and power, on the bundled profiles."""

import subprocess
import sys
from dataclasses import replace

import pytest
from pytest import approx
from synthetic_launches import computing, streaming

from halfconv.models.analytical import estimate
from halfconv.models.demand import demand_of
from halfconv.models.prediction import least_energy, predict, sweep
from halfconv.models.profiles import load_profile
from halfconv.models.work import Clocks, Sample, Work

GPUS = {name: load_profile(name, own=False) for name in ("t4", "v100", "a100", "rtx4090", "h100", "h200")}
H100 = GPUS["h100"]


def seconds(work, gpu="h100", clocks=None):
    return estimate(work, GPUS[gpu].hardware, clocks).seconds


@pytest.mark.parametrize("loads", [1, 2, 3])
@pytest.mark.parametrize("gpu", GPUS)
def test_wider_accesses_gain_more(gpu, loads):
    scalar, paired, eight = (
        seconds(streaming(loads=loads), gpu) / seconds(streaming(size=2, width=width, loads=loads), gpu)
        for width in (1, 2, 8)
    )
    assert 1 < scalar < paired < eight
    assert 1.6 < eight < 2.2


@pytest.mark.parametrize(("gpu", "peak"), [("t4", 320e9), ("a100", 1555e9), ("h200", 4800e9)])
def test_a_stream_comes_near_the_datasheet_bandwidth(gpu, peak):
    assert 0.75 < 12 * (1 << 26) / seconds(streaming(), gpu) / peak < 0.95


@pytest.mark.parametrize(
    ("work", "bound"),
    [
        (streaming(), "DRAM"),
        (streaming(256), "launch"),
        (computing(double=1e9), "arithmetic"),
        (computing(move=1e9), "instructions"),
        (Work(13200, 256, 1e8, shared_passes=1e9), "shared memory"),
        (Work(13200, 256, 1e6, stored_sectors=1e9, written_bytes=1 << 20), "L2"),
        (Work(1 << 24, 32, 1 << 24), "starting blocks"),
        (replace(streaming(), occupancy=0.1), "latency"),
        (replace(streaming(), block_shared_bytes=200_000), "latency"),
        (replace(streaming(), registers=255), "latency"),
    ],
)
def test_the_bound_is_named(work, bound):
    assert estimate(work, H100.hardware).bound == bound


def test_packing_a_launch_too_small_to_fill_the_gpu_is_slower():
    plain = Work(132, 128, 132 * 4 * 50_000)
    assert seconds(replace(plain, blocks=17)) > 2 * seconds(plain)


def test_each_class_runs_at_its_own_rate():
    single = seconds(computing(single=1e9), "t4")
    assert seconds(computing(half2=5e8), "t4") == approx(single / 2, rel=0.02)
    assert seconds(computing(half=1e9), "t4") == approx(single, rel=0.02)
    assert seconds(computing(half2=5e8, conversions=5e8), "t4") > 1.5 * single
    assert seconds(computing(double=1e9), "t4") > 20 * single
    assert seconds(computing(mma=1e9), "t4") > 5 * single


def test_time_follows_the_clock_of_what_bounds_it():
    core, memory = H100.hardware.clocks
    for work, by_core, by_memory in (computing(single=1e9), 1.25, 1), (streaming(), 1, 1.28):
        assert seconds(work, clocks=Clocks(core * 0.8, memory)) == approx(seconds(work) * by_core, rel=0.05)
        assert seconds(work, clocks=Clocks(core, memory * 0.8)) == approx(seconds(work) * by_memory, rel=0.05)


def test_caches_absorb_what_is_read_again():
    stencil = replace(streaming(loads=9), read_bytes=4 << 26)
    demand = demand_of(stencil, H100.hardware)
    assert demand.dram_reads == 1 << 23 < demand.l2_reads < stencil.loaded_sectors / 2
    product = Work(65536, 256, 1e10, loaded_sectors=1e10, read_bytes=1 << 27)
    assert demand_of(product, H100.hardware).dram_reads > 10 * (1 << 22)
    assert demand_of(replace(product, dram_reads=7), H100.hardware).dram_reads == 7


def test_only_what_fits_in_l2_stays_warm():
    assert demand_of(replace(streaming(1 << 20), warm=True), H100.hardware).dram_reads == 0
    assert seconds(replace(streaming(), warm=True)) == seconds(streaming())


@pytest.mark.parametrize("work", [Work(0, 0, 0), Work(1, 4096, 1, occupancy=0), Work(1 << 40, 1024, 1e20)])
def test_any_launch_gets_a_finite_answer(work):
    assert 0 < predict(work, H100).joules < float("inf")


@pytest.mark.parametrize("factor", [1e-4, 0.5, 3, 1e5])
def test_an_anchor_is_met_exactly(factor):
    anchor = Sample("k", streaming(), seconds(streaming()) * factor, 222, Clocks(1500, 2000))
    there = predict(anchor.work, H100, anchor.clocks, anchor)
    assert (there.seconds, there.watts) == approx((anchor.seconds, 222))
    assert there.model == "anchored"
    assert there.time_uncertainty < predict(streaming(size=2), H100, anchor=anchor).time_uncertainty


def test_a_slow_anchor_shows_that_dram_is_not_the_bound():
    work = replace(streaming(), instructions=2e8)
    anchor = Sample("k", work, 3 * seconds(work))
    assert estimate(work, H100.hardware).bound == "DRAM"
    slower = estimate(work, H100.hardware, Clocks(990, H100.hardware.memory_mhz), anchor)
    assert slower.bound != "DRAM"
    assert slower.seconds > 1.7 * anchor.seconds


@pytest.mark.parametrize("gpu", GPUS)
def test_least_energy_is_inside_the_sweep(gpu):
    profile = GPUS[gpu]
    busy, waiting = (least_energy(sweep(work, profile)) for work in (computing(single=1e9), streaming()))
    assert min(profile.core_steps_mhz) < busy.clocks.core_mhz < profile.hardware.core_mhz
    assert waiting.clocks.core_mhz <= busy.clocks.core_mhz
    assert waiting.clocks.memory_mhz == profile.hardware.memory_mhz


def test_power_stops_at_the_limit_and_says_so():
    prediction = predict(computing(single=1e9), GPUS["t4"], Clocks(2000, 5001))
    assert (prediction.watts, prediction.throttled) == (70, True)
    assert least_energy(sweep(streaming(), replace(H100, power=None))) is None


def test_predicting_needs_no_numpy():
    code = (
        "import sys, halfconv.models.prediction, halfconv.models.profiles; sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
