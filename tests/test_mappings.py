"""Kernels whose work is given to other threads: exchanged axes, and rows spread over a team."""

import json
import re

import numpy as np
import pytest
from harness import INDEX, convert, entry, launch, names, original, run

from halfconv.analysis.accesses import find_accesses
from halfconv.analysis.evaluation import at_launch
from halfconv.analysis.relations import Relations, Setting
from halfconv.cli.main import main
from halfconv.passes.memory import mappings
from halfconv.passes.memory.extents import restricted
from halfconv.passes.memory.positions import positions_of

PLANE = f"{INDEX} int j = blockIdx.y * blockDim.y + threadIdx.y;"
FLOAT = {"storage": "float", "arith": "float"}
ROWS = {
    "sum": "float s = y[i]; for (int j = 0; j < n; j++) s += a[i * n + j] * x[j]; y[i] = s;",
    "in memory": "y[i] *= 2; int j; for (j = 0; j <= n - 1; j++) y[i] -= a[i * n + j] * x[j];",
    "two sums": "float s = 1, t = 0; for (int j = 0; j < n; j++) { float v = a[i * n + j];"
    " if (v > 0) s += v; else t = fmaf(v, x[j], t); } y[i] = s - t;",
    "extremes": "float most = -9, least = 9; for (int j = 0; j < n; j++) { float v = a[i * n + j];"
    " if (v > most) most = v; least = fminf(least, v * x[j]); } y[i] = most - least;",
    "written back": "float *row = a + i * n, s = 0; for (int j = 0; j < n; j++) s += row[j];"
    " for (int j = 0; j < n; j++) row[j] -= s; y[i] = row[n - 1] + row[0];",
    "outer loop": "for (int k = 0; k < 3; k++) { float s = 0; for (int j = k; j < n; j++) s += a[i * n + j];"
    " if (s < -4) return; y[i] = y[i] + s; }",
    "triangle": "float s = 0; for (int j = 0; j <= i && j < n; j++) s += 1;"
    " for (int j = i; j < n; j++) s += a[i * n + j]; atomicAdd(&y[i / 2], s);",
}
IN_ORDER = {
    "each iteration needs s": "float s = 0; for (int j = 0; j < n; j++)"
    " s = s * 0.5f + a[i * n + j]; y[i] = s;",
    "needs s from": "float s = 0; for (int j = 0; j < n; j++) { s += a[i * n + j]; a[i * n + j] = s; }",
    "needs at": "int at = 0; float m = 0; for (int j = 0; j < n; j++)"
    " if (a[i * n + j] > m) { m = a[i * n + j]; at = j; } y[i] = x[at];",
    "another writes": "for (int j = 2; j < n; j++) a[i * n + j] += a[i * n + j - 2];",
    "end early": "float s = 0; for (int j = 0; j < n; j++) "
    "{ if (x[j] > 2) break; s += a[i * n + j]; } y[i] = s;",
    "starts from": "int s = 1; for (int j = s; j < n; j++) s += a[i * n + j] > 0; y[i] = s;",
    "read after": "float s = 0; int j; for (j = 0; j < n; j++) s += a[i * n + j]; y[i] = s + j;",
    "own array": "float t[2] = {0, 0}; for (int j = 0; j < n; j++) t[j & 1] += a[i * n + j];"
    " y[i] = t[0] - t[1];",
}


@pytest.fixture
def only(monkeypatch):
    def choose(name):
        for other in set(mappings.MAPPINGS) - {name}:
            monkeypatch.delitem(mappings.MAPPINGS, other)

    return choose


def by_rows(body):
    head = "__global__ void k(float *a, const float *x, float *y, int rows, int n)"
    return f"{head} {{ {INDEX} if (i >= rows) return; {body} }}"


def in_opencl(source):
    source = source.replace("__global__", "__kernel").replace("fminf", "fmin").replace("fmaf", "fma")
    source = re.sub(r"((const )?float \*)", r"__global \1", source).replace(", s = 0;", "; float s = 0;")
    return re.sub(
        r"blockIdx\.(.) \* blockDim\.. \+ threadIdx\..",
        lambda at: f"get_global_id({'xy'.index(at[1])})",
        source,
    )


def integers(count, seed):
    return np.random.default_rng(seed).integers(-3, 4, count).astype(np.float32)


def agrees(result, grid, block, *arguments):
    pairs = zip(*(run(one, grid, block, *arguments) for one in (result, original(result))), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def sectors(result, *launched):
    return launch(result, *launched, count=True).counts.global_sectors


def change(result, kind):
    return next(one for one in entry(result)["memory"] if one["kind"] == kind)


def check_rows(result):
    assert entry(result)["mapped_entry"] == "k_half_spread"
    for rows, n, grid in ((37, 67, 2), (9, 128, 1), (70, 33, 1), (5, 3, 1), (0, 40, 1)):
        data = integers(max(rows * n, 1), 1), integers(n, 2), integers(max(rows, 1), 3)
        assert agrees(result, grid, 48, *data, rows, n)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "pack"), [*((name, "never") for name in ROWS), *((name, "always") for name in list(ROWS)[1:5])]
)
def test_a_spread_row_gives_the_same_results(name, pack, only):
    only("spread")
    check_rows(convert(by_rows(ROWS[name]), memory="always", pack=pack, **FLOAT))


@pytest.mark.parametrize("name", ["in memory", "extremes", "written back", "outer loop"])
def test_a_row_is_spread_over_a_work_group(name, only, opencl):
    only("spread")
    check_rows(convert(in_opencl(by_rows(ROWS[name])), language="opencl", memory="always", **FLOAT))


@pytest.mark.parametrize("reason", IN_ORDER)
def test_a_loop_that_must_run_in_order_is_not_spread(reason, only):
    only("spread")
    found = change(convert(by_rows(IN_ORDER[reason]), memory="always", **FLOAT), "spread")
    assert not found["made"] and reason in found["text"]


@pytest.mark.parametrize("options", [FLOAT, {"pack": "always"}])
def test_no_sum_is_reordered_where_the_options_promise_the_same_bits(options, only):
    only("spread")
    found = change(convert(by_rows(ROWS["sum"]), **options), "spread")
    assert not found["made"] and "reorder" in found["text"]


def test_a_spread_row_touches_fewer_sectors_and_validates(only):
    only("spread")
    result = convert(by_rows(ROWS["in memory"]), check=True)
    assert entry(result)["validation"]["status"] == "passed" and "backed-off" not in names(result)
    launched = 2, 64, integers(128 * 256, 1), integers(256, 2), integers(128, 3), 128, 256
    assert sectors(original(result), *launched) >= 8 * sectors(result, *launched)


def test_buffers_that_overlap_take_the_scalar_entry(only):
    only("spread")
    result = convert(by_rows(ROWS["in memory"]), memory="always", **FLOAT)
    outcomes = []
    for one in (result, original(result)):
        a = integers(64, 1)
        threads = launch(one, 1, 32, a, integers(64, 2), a[40:41], 1, 64, count=True).counts.threads
        outcomes.append((threads, a.tobytes()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(("start", "is_mapped"), [("0", True), ("y[i]", False)])
def test_copies_along_an_unused_axis_are_dropped_only_if_they_repeat_the_work(start, is_mapped, only):
    only("spread")
    result = convert(by_rows(ROWS["sum"].replace("s = y[i]", f"s = {start}")), memory="always", **FLOAT)
    launched = 1, (32, 3), integers(20 * 40, 1), integers(40, 2), integers(20, 3), 20, 40
    assert agrees(result, *launched)
    assert (launch(result, *launched, count=True).counts.threads != 96) == is_mapped


EXCHANGED = {
    "guarded": f"{PLANE} if (i < rows && j < n) y[i * n + j] += a[i * n + j] * x[j];",
    "by the launch": f"{PLANE} y[i * n + j] = a[i * n + j] + gridDim.y * blockDim.y;",
    "with parts": f"{PLANE} if (i < rows && j < n) y[i * n + j] = a[i * n + j] + threadIdx.x - blockIdx.y;",
    "fixed tile": "int bx = blockIdx.x, tx = threadIdx.x, i = bx * 16 + tx, j = blockIdx.y * 2 + threadIdx.y;"
    " if (i < rows && j < n) y[i * n + j] = a[i * n + j] * 2;",
}


def by_plane(name):
    head = "__global__ void k(const float *a, const float *x, float *y, int rows, int n)"
    return f"{head} {{ {EXCHANGED[name]} }}"


@pytest.mark.sampled
@pytest.mark.parametrize("name", EXCHANGED)
@pytest.mark.parametrize("options", [FLOAT, {}])
def test_exchanged_axes_give_the_same_results(name, options, only):
    if name == "with parts":  # Tiles serve it as well.
        only("exchanged")
    result = convert(by_plane(name), **options)
    assert entry(result)["mapped_entry"] == "k_half_exchanged"
    data = integers(4000, 1), integers(100, 2), integers(4000, 3)
    for grid, block in (((3, 24), (16, 2)), ((2, 9), (16, 2)), ((5, 9), (3, 5)), ((2, 1), (4, 2))):
        assert agrees(result, grid, block, *data, 37, 48 if name == "by the launch" else 45)


def test_exchanged_axes_touch_fewer_sectors():
    result = convert(by_plane("guarded"), **FLOAT)
    launched = (2, 32), (32, 8), integers(64 * 256, 1), integers(256, 2), integers(64 * 256, 3), 64, 256
    assert sectors(original(result), *launched) >= 6 * sectors(result, *launched)


def test_axes_are_exchanged_in_opencl(opencl):
    result = convert(in_opencl(by_plane("guarded")), language="opencl")
    assert entry(result)["mapped_entry"] == "k_half_exchanged"
    assert agrees(result, (10, 6), (4, 8), integers(4000, 1), integers(100, 2), integers(4000, 3), 37, 45)


@pytest.mark.parametrize("options", [{"memory": "never"}, {"pack": "never"}])
def test_the_threads_stay_as_they_are_on_request(options):
    assert entry(convert(by_plane("guarded"), **options))["mapped_entry"] is None


def test_launch_bounds_give_way_to_the_new_block():
    result = convert(by_plane("guarded").replace("void k", "void __launch_bounds__(64) k"), check=True)
    assert entry(result)["validation"]["status"] == "passed"
    assert "__launch_bounds__(256) k_half_exchanged" in result.source


def test_a_mapped_entry_is_not_converted_again():
    once = convert(by_plane("guarded")).source
    assert convert(once).source == once


@pytest.mark.parametrize(
    "body",
    [
        "if (i < m) for (int k = 0; k < n; k++) y[i] += a[i * n + k];",
        "if (i < m) for (int k = i; k < n; k += 3) y[i] += a[k * m + i];",
        "if (i < m) for (int k = n - 1; k >= 2; k--) y[i] += a[i * n + k];",
        "if (i > 0 && i < m - 1 && j > 0 && j < n - 1) y[i * n + j] = a[(i - 1) * n + j] + a[i * n + j + 1];",
        "if (i < m && j < n) y[i * n + j] = a[min(i + 1, m - 1) * n + max(j - 1, 0)];",
        "if (i < m * n) y[i % n * m + i / n] = a[i];",
        "for (int k = i; k < m * n; k += gridDim.x * blockDim.x) y[k] = a[m * n - 1 - k];",
        "y[j * gridDim.x * blockDim.x + i] = a[2 * i - j];",
    ],
)
def test_an_extent_holds_every_access_and_little_more(body):
    source = f"__global__ void k(const float *a, float *y, int m, int n) {{ {PLANE} {body} }}"
    function = convert(source, memory="never")._conversion.attempts[0].kernel.function
    found = restricted(function, positions_of(function))
    assert all(buffer.restrict for buffer in found.function.buffers)
    given, accesses = ((30, 3, 1), (8, 8, 1), {"m": 11, "n": 19}), find_accesses(function)
    relations = Relations(accesses, Setting(given[1], given[0], given[2]))
    assert all(at_launch(test, *given) for test in found.tests)
    for extent in found.apart[0]:
        ends = [relations.footprint(one) for one in accesses if one.buffer is extent.buffer]
        low, high = min(one[0] for one in ends), max(one[1] for one in ends)
        assert low - 1 <= at_launch(extent.first, *given) <= low
        assert high < at_launch(extent.end, *given) <= high + 1 + ("+= 3" in body) * 2 * 11


def test_an_extent_is_not_trusted_where_its_size_may_wrap_or_has_a_namesake():
    source = f"__global__ void k(const float *a, float *y, size_t m) {{ {INDEX} if (i < m) y[i] = a[i]; }}"
    function = convert(source, memory="never")._conversion.attempts[0].kernel.function
    tests = restricted(function, positions_of(function)).tests
    assert [all(at_launch(one, (1, 1, 1), (1, 1, 1), {"m": m}) for one in tests) for m in (5, -1)] == [
        True,
        False,
    ]
    helper = "const int n = 64;\n__device__ float last(const float *x) { return x[n - 1]; }\n"
    result = convert(helper + by_rows(ROWS["sum"].replace("y[i] = s", "y[i] = s * last(x)")), **FLOAT)
    assert entry(result)["mapped_entry"] is None and "names both" in str(entry(result)["memory"])


def test_a_gathered_buffer_has_no_extent():
    source = f"__global__ void k(const float *a, const int *at, float *y) {{ {INDEX} y[i] = a[at[i]]; }}"
    function = convert(source)._conversion.attempts[0].kernel.function
    marked = restricted(function, positions_of(function)).function.buffers
    assert [buffer.name for buffer in marked if buffer.restrict] == ["at"]


PROGRAM = """
#include <cstdio>
int main() {
  const int rows = 40, n = 64;
  static float host[rows * n + n + rows];
  for (int at = 0; at < rows * n + n + rows; at++) host[at] = at % 5;
  float *all;
  cudaMalloc(&all, sizeof host);
  cudaMemcpy(all, host, sizeof host, cudaMemcpyHostToDevice);
  float *a = all + n, *y = a + rows * n;
  halfconv_launch_k(1, 64, 0, 0, a, all, y, rows, n);
  halfconv_launch_k(1, 64, 0, 0, a, all, a + n - 1, 1, n);
  halfconv_launch_k(1, 32, 0, 0, a, all, y, rows, n);
  halfconv_launch_k(1, 64, 0, 0, a, all, y, rows, 3);
  return cudaDeviceSynchronize();
}
"""


def test_the_launcher_tests_extents_to_the_element(tmp_path, only):
    only("spread")
    program, profile = tmp_path / "program.cu", tmp_path / "profile.json"
    program.write_text(convert(by_rows(ROWS["sum"]), memory="always", **FLOAT).source + PROGRAM)
    assert main(["run", str(program), "--device", "cpu", "--profile", str(profile)]) == 0
    kernels = [one["kernel"] for one in json.loads(profile.read_text())["launches"]]
    assert ["spread" in name for name in kernels] == [True, False, False, False]


def gain(result, grid, block, *arguments):
    assert agrees(result, grid, block, *arguments)
    return sectors(original(result), grid, block, *arguments) / sectors(result, grid, block, *arguments)


STRIDING = f"{INDEX} for (int t = i; t < m * n; t += gridDim.x * blockDim.x)"
NAIVE = {
    "transpose": (f"{PLANE} if (i < n && j < m) y[i * m + j] = a[j * n + i];", (3, 9), (32, 8)),
    "row in a block": (
        "int i = threadIdx.x, j = blockIdx.x; if (i < n) y[i * m + j] = a[j * n + i];",
        67,
        96,
    ),
    "striding": (f"{STRIDING} y[t % n * m + t / n] = a[t];", 20, 256),
    "moved pointer": (
        f"{INDEX} if (i >= m) return; a += i * n; for (int k = 0; k < n; k++) y[i] += a[k];",
        1,
        96,
    ),
    "mirrored": (
        f"{PLANE} if (j >= m || i > j) return; y[j * m + i] = 0; for (int k = 0; k < n; k++)"
        " y[j * m + i] += a[i * n + k] * a[j * n + k]; y[i * m + j] = y[j * m + i];",
        (5, 5),
        (16, 16),
    ),
}


def naive(name, below=""):
    return f"__global__ void k(const float *a, float *y, int m, int n) {{ {NAIVE[name][0]} }}{below}"


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAIVE)
def test_a_naive_kernel_gains_at_odd_sizes(name):
    result, data = convert(naive(name), **FLOAT), (integers(67 * 75, 1), integers(67 * 75, 2), 67, 75)
    assert gain(result, *NAIVE[name][1:], *data) > 3
    assert name != "striding" or agrees(result, 19, 256, *data)


def test_a_size_that_may_change_is_not_taken_to_be_even():
    body = "int n = 512; if (to) n = to; k<<<9, dim3(32, 8)>>>(a, y, n, n);"
    host = f"void f(float *a, float *y, int to) {{ {body} }}"
    data = integers(67 * 75, 1), integers(67 * 75, 2), 67, 75
    assert gain(convert(naive("transpose", host), **FLOAT), (3, 9), (32, 8), *data) > 3


def test_a_small_transpose_is_tiled():
    body = f"{PLANE} if (i < 64 && j < 64) y[i * 64 + j] = a[j * 64 + i];"
    source = f"__global__ void k(const float *a, float *y) {{ {body} }}"
    assert entry(convert(source, **FLOAT))["mapped_entry"] == "k_half_tiled"


def test_a_matrix_in_half_times_a_vector_gains_at_odd_sizes():
    result = convert(by_rows(ROWS["sum"]))
    for n, least in ((75, 5), (523, 8)):  # A row's two ends cost the same however short it is.
        assert gain(result, 1, 96, integers(67 * n, 1), integers(n, 2), integers(67, 3), 67, n) > least


def test_parameters_may_have_the_names_that_a_mapping_adds():
    body = f"{INDEX} if (i < threads_x) for (int k = 0; k < at_x; k++) y[i] += a[i * at_x + k];"
    source = f"__global__ void k(const float *a, float *y, int threads_x, int at_x) {{ {body} }}"
    function = convert(source, memory="never")._conversion.attempts[0].kernel.function
    ((ours, theirs),) = restricted(function, positions_of(function)).apart
    given = (9, 1, 1), (8, 1, 1), {"threads_x": 11, "at_x": 19}
    assert [at_launch(one.end, *given) for one in (ours, theirs)] == [11 * 19, 11]
