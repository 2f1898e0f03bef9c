"""Random kernels, run beside their conversions. Set HALFCONV_SEEDS=FIRST:LAST to try more."""

import os

import numpy as np
import pytest
from harness import blocks, convert, entry, launch, original
from random_kernels import MARGIN, random_kernel

from halfconv.analysis import lanes
from halfconv.devices.nvrtc import compile_ptx
from halfconv.validate import module

SEEDS = range(*map(int, os.environ.get("HALFCONV_SEEDS", "0:30").split(":")))
OPTIONS = [
    {"arith": "half"},
    {"arith": "auto"},
    {"arith": "float"},
    {"arith": "half"},
    {"storage": "float", "arith": "float"},
]
# Elements, block, how far `x` starts from an aligned address, and whether `y` and `z` are one buffer.
LAUNCHES = [(203, 32, 0, False), (77, 24, 0, True), (130, 40, 3, False), (5, 8, 0, False), (96, 12, 0, False)]


@pytest.fixture(autouse=True)
def without_contraction(monkeypatch):
    def compile_unfused(source, options, **rest):
        return compile_ptx(source, options=[*options, "--fmad=false"], **rest)

    monkeypatch.setattr(module, "compile_ptx", compile_unfused)


def results(result, source, seed, exact, may_alias=True):
    random = np.random.default_rng(seed)
    for n, block, offset, aliased in LAUNCHES:
        data = (
            random.integers(-9, 10, (3, n + 2 * MARGIN))
            if exact
            else random.uniform(-3, 3, (3, n + 2 * MARGIN))
        )
        x, y, z = (row.astype(np.float16).astype(np.float32) for row in data)
        y, z = y[:n].copy(), z[:n].copy()
        if "gridDim" in source:
            grid = 2
        else:
            grid = (blocks(24, block), blocks(n, 24)) if "blockIdx.y" in source else blocks(n, block) + 1
        keys, m = random.integers(0, 5, n).astype(np.int32), int(random.integers(0, 5))
        x = np.concatenate([np.zeros(offset, np.float32), x])
        launch(result, grid, block, x[offset:], y, y if aliased and may_alias else z, keys, 2.0, m, n)
        yield np.stack([y, z])


def converted(source, **options):
    result = convert(source, **options)
    if "every buffer must stay float" in (entry(result)["reason"] or ""):
        result = convert(source, **{**options, "storage": "float"})
    assert entry(result)["status"] == "converted"
    return result


def assert_same(first, second, source, seed, exact):
    may_alias = len({"y", "z"} & set(entry(second)["narrowed"])) != 1  # One array has one format.
    runs = (results(result, source, seed, exact, may_alias) for result in (first, second))
    for a, b in zip(*runs, strict=True):
        np.testing.assert_array_equal(a, b, err_msg=source)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_packing_changes_no_bits(seed):
    source, options = random_kernel(seed, exact=False), OPTIONS[seed % len(OPTIONS)]
    packed = converted(source, pack="always", **options)
    assert entry(packed)["width"] > 1
    assert_same(converted(source, pack="never", **options), packed, source, seed, exact=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_arithmetic_gives_the_originals_bits(seed):
    source = random_kernel(-seed - 1_000_000, exact=True)
    result = converted(source, pack="always", **OPTIONS[seed % len(OPTIONS)])
    assert_same(original(result), result, source, seed, exact=True)


def test_a_planted_packing_bug_is_caught(monkeypatch):
    monkeypatch.setattr(lanes.Lanes, "_set_apart", lambda self, stmt: set())
    caught = 0
    for seed in range(12):
        source = random_kernel(seed, exact=True)
        result = convert(source, pack="always", storage="float", arith="float")
        pairs = zip(
            results(original(result), source, seed, True), results(result, source, seed, True), strict=True
        )
        caught += any(not np.array_equal(a, b) for a, b in pairs)
    assert caught
