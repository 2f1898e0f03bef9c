"""Rows that a warp takes in packs: ragged ends, shifted vectors, rows in registers, and bundles of rows."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from harness import INDEX, convert, entry, launch, original, relative_l2, run, uniform

import halfconv
from halfconv.passes.memory import mappings

EACH = "for (int j = 0; j < n; j++)"
ROW = "float *r = a + i * n, s = 0;"
HELD = {
    "centred": f"{ROW} {EACH} s += r[j]; s = s > 0; float t = 0; {EACH} t += (r[j] - s) * (r[j] - s);"
    f" t = t > n; float *o = b + i * n; {EACH} o[j] = (r[j] - s) * x[j] + t + j % 3;",
    "read back": f"{ROW} float m = -9, v; int j; for (j = 0; j < n; j++) if (r[j] > m) m = r[j];"
    " for (j = 0; j < n; j++) { v = fabsf(r[j] - m); b[i * n + j] = v; s += b[i * n + j]; }"
    " for (j = 0; j < n; j++) b[i * n + j] -= s > n; y[i] = b[i * n + n - 1];",
    # Each has something between its loops that a value must not be carried past.
    "changed": f"{ROW} float m = 1, t = 0; {EACH} s += r[j] - m; m = 2;"
    f" {EACH} {{ t += r[j] - m; r[j] += 1; b[i * n + j] = r[j] - m; }} y[i] = s - t - n;",
    "disturbed": f"{ROW} {EACH} {{ s += r[j] * x[j]; b[i * n + j] = 1; }} r[9] = 3; s += b[i * n + 11];"
    f" {EACH} b[i * n + j] = r[j] + x[j]; y[i] = s;",
}
STREAMED = {
    "product": f"float s = y[i]; {EACH} s += a[i * n + j] * x[j]; y[i] = s;",
    "offset": "float s = 0; for (long j = 3; j <= n - 2; j++) s += a[i * n + j + 1] * x[j - 2];"
    " atomicAdd(&y[i / 2], s);",
    "two pitches": f"{EACH} b[i * n + j] = a[i * (n - 1) + j] + x[j];",
    "triangle": "a += i * n; float s = 0; for (int j = 5 * i; j < n; j++) s += a[j] * x[j]; y[i] = s;",
}


def by_rows(body, above=""):
    head = "__global__ void k(float *a, float *b, const float *x, float *y, int rows, int n)"
    return f"{above}\n{head} {{ {INDEX} if (i >= rows) return; {body} }}"


@cache
def spread(body, above="", **options):
    with patch.dict(mappings.MAPPINGS, {"spread": mappings.MAPPINGS["spread"]}, clear=True):
        result = convert(by_rows(body, above), memory="always", arch="sm_80", **options)
    assert entry(result)["mapped_entry"] == "k_half_spread"
    return result


def small_integers(rows, n):
    random = np.random.default_rng(n)
    arrays = (random.integers(-1, 2, count).astype(np.float32) for count in (rows * n, rows * n, n, rows))
    return 1, 64, *arrays, rows, n


def check(result, sizes):
    converted, kept = (halfconv.load(one, "k", device="cpu") for one in (result, original(result)))
    for size in sizes:
        ours, theirs = small_integers(*size), small_integers(*size)
        assert converted.run(*ours[:2], ours[2:], count=True).counts.threads % 256 == 0
        kept.run(*theirs[:2], theirs[2:])
        for one, other in zip(ours[2:6], theirs[2:6], strict=True):
            np.testing.assert_array_equal(one, other)


@pytest.mark.sampled
@pytest.mark.parametrize("name", HELD)
def test_a_row_in_registers_gives_the_same_results(name):
    result = spread(HELD[name])
    assert "_held[" in result.source and (name != "centred" or "a_term_held" in result.source)
    check(result, [(9, 17), (9, 263), (2, 768), (3, 1023), (3, 2047), (2, 2051)])


@pytest.mark.parametrize("name", STREAMED)
def test_a_row_in_packs_gives_the_same_results(name):
    result = spread(STREAMED[name])
    assert "load_across" in result.source
    check(result, [(9, 23), (43, 67), (17, 256), (8, 1301)])


def test_a_row_of_floats_is_held_too():
    check(spread(HELD["read back"], storage="float", arith="float"), [(5, 19), (5, 1021), (2, 1030)])


def test_a_row_is_read_once_and_written_once():
    result = spread(HELD["read back"])
    assert launch(result, *small_integers(8, 512), count=True).counts.global_sectors == 2 * 8 * (
        512 // 16 + 1
    )


def test_four_rows_share_a_vector():
    counts = launch(spread(STREAMED["product"]), *small_integers(32, 512), count=True).counts
    assert counts.global_sectors == (32 + 8) * 512 // 16 + 2 * 32


@pytest.mark.filterwarnings("ignore:.*came back infinite")
def test_extremes_of_pairs_pass_over_nan_as_float_does():
    result = spread(
        f"{ROW} float most = x[0], least = x[0]; {EACH} {{ most = fmaxf(most, r[j]); if (r[j] < least)"
        " least = r[j]; } y[i] = most; b[i] = least;"
    )
    assert "keep_greatest" in result.source and "keep_least" in result.source
    a = uniform(4 * 99).reshape(4, 99)
    a[0], a[1, ::2], a[2, 40], a[3, 50] = np.nan, np.nan, np.inf, -np.inf
    for start in (np.nan, 0.5):
        launched = 1, 32, a.ravel(), uniform(4), np.float32([start]), uniform(4), 4, 99
        for ours, theirs in zip(run(result, *launched), run(original(result), *launched), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("access", ["if (x[j] > 0) s += a[i * n + j];", "s += a[i * n + j] * b[2 * j];"])
def test_a_loop_that_lanes_would_scatter_is_not_taken_in_packs(access):
    assert (
        "a_packs" not in convert(by_rows(f"float s = 0; {EACH} {access} y[i] = s;"), memory="always").source
    )


def test_a_row_is_spread_an_element_at_a_time_where_packing_is_off():
    result = spread(STREAMED["product"], pack="never")
    assert entry(result)["width"] == 1 and "j += 32" in result.source


def test_products_in_half_join_a_float_sum():
    result = spread(STREAMED["product"], "#pragma halfconv range(a, -1, 1) range(x, -1, 1)", fast_math=True)
    assert "add_products" in result.source
    launched = 1, 64, uniform(11 * 2301), uniform(1), uniform(2301, seed=1), uniform(11), 11, 2301
    assert relative_l2(run(result, *launched)[3], run(original(result), *launched)[3]) < 2e-3


SCALED = f"float s = 0; {EACH} s += a[i * n + j]; {EACH} b[i * n + j] = a[i * n + j] + (s > 0);"


@pytest.mark.parametrize(("more", "is_mapped"), [("", True), (f"{EACH} y[i] += a[i * n + j];", False)])
def test_a_launch_in_place_is_mapped_if_all_reads_come_first(more, is_mapped):
    result, outcomes = spread(SCALED + more), []
    assert ("(a == b || " in result.source) == is_mapped
    for one in (result, original(result)):
        grid, block, a, _, *rest = small_integers(9, 301)
        threads = launch(one, grid, block, a, a, *rest, count=True).counts.threads
        outcomes.append((threads, a.tobytes(), rest[1].tobytes()))
    assert outcomes[0][1:] == outcomes[1][1:] and (outcomes[0][0] != 64) == is_mapped


def test_a_few_long_rows_keep_a_block_each():
    source = """__global__ void k(const float *a, float *y, int n) {
      __shared__ float part[256];
      float s = 0;
      for (int j = threadIdx.x; j < n; j += 256) s += a[blockIdx.x * n + j];
      part[threadIdx.x] = s;
      __syncthreads();
      for (int gap = 128; gap > 0; gap >>= 1) {
        if (threadIdx.x < gap) part[threadIdx.x] += part[threadIdx.x + gap];
        __syncthreads();
      }
      if (threadIdx.x == 0) y[blockIdx.x] = part[0];
    }"""
    result = convert(source)
    threads = [
        launch(result, 16, 256, uniform(16 * n), uniform(16), n, count=True).counts.threads
        for n in (999, 9999)
    ]
    assert threads[0] == 16 * 32 < threads[1]
    assert not any(one["kind"].startswith("tiled") and one["after"] for one in entry(result)["memory"])


def test_a_loop_that_sets_a_module_variable_is_not_spread():
    source = by_rows(
        f"float s = 0; {EACH} {{ last = j; s += a[i * n + j]; }} y[i] = s;", "__device__ int last;"
    )
    assert entry(convert(source, memory="always"))["mapped_entry"] != "k_half_spread"
