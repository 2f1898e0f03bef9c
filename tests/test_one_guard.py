"""The author's guard in place of the one for surplus threads."""

import itertools

import numpy as np
import pytest
from harness import INDEX, convert, original, uniform

import halfconv

SIZE, WIDE = 1200, "size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;"
STEP = "y[i] += x[i];"
MERGED = {
    "plain": ("int n, int m", f"{INDEX} if (i < n) {STEP}"),
    "early_exit": ("int n, int m", f"{INDEX} if (n <= i || m == 0) return; y[i] += x[i] + n;"),
    "product": ("int n, int m", f"{INDEX} const int total = n * m - 1; if (i < total) {STEP}"),
    "unsigned": ("unsigned n, unsigned m", f"unsigned {INDEX[4:]} if (i < n - m) {STEP}"),
    "wide": ("long long n, int m", f"long long {WIDE[7:]} if (i < n) {STEP}"),
    "negative_is_huge": ("int n, int m", f"{WIDE} if (i < n) {STEP}"),
    "named_parts": (
        "int n, int m",
        f"int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t; if (i < n) {STEP}",
    ),
}
APART = {
    "store_before": ("int n, int m", f"{INDEX} y[i] += 1; if (i < n) {STEP}"),
    "store_after": ("int n, int m", f"{INDEX} if (i < n) {STEP} y[i] += 1;"),
    "otherwise": ("int n, int m", f"{INDEX} if (i < n) {STEP} else y[i] += 1;"),
    "load_before": ("int n, int m", f"{INDEX} float v = x[i]; if (i < n) y[i] += v;"),
    "either": ("int n, int m", f"{INDEX} if (i < n || m == 1) {STEP}"),
    "both": ("int n, int m", f"{INDEX} if (i >= n && m != 1) return; {STEP}"),
    "offset": ("int n, int m", f"{INDEX[:-1]} + 8; if (i < n) {STEP}"),
    "short": ("int n, int m", f"{INDEX} if ((unsigned char)i < n) {STEP}"),
    "narrowed_bound": ("long long n, int m", f"{INDEX} if (i < (int)n) {STEP}"),
    "macro": ("int n, int m", f"{INDEX}\n#define MARGIN 3\nif (i < n - MARGIN) {STEP}"),
}
KERNELS = MERGED | APART


@pytest.fixture(scope="module")
def result():
    kernels = (
        f"__global__ void k_{name}(const float *x, float *y, {sizes}) {{ {body} }}"
        for name, (sizes, body) in KERNELS.items()
    )
    return convert("\n".join(kernels), pack="always", storage="float", arith="float", memory="never")


def test_guards_merge_only_where_the_authors_covers_every_effect(result):
    attempts = result._conversion.attempts
    assert {one.kernel.name[2:] for one in attempts if one.emitted.launcher.bound} == MERGED.keys()


@pytest.mark.parametrize("name", MERGED)
def test_no_thread_beyond_the_launch_or_the_bound_works(result, name):
    x, y = uniform(SIZE), uniform(SIZE, seed=1)
    sizes = [(1001, 1), (333, 2), (5000, 1), (0, 1), (5, 0)]
    sizes += [((1 << 32) + 5, 1)] if name == "wide" else [] if name == "unsigned" else [(-3, 1)]
    ours, theirs = (halfconv.load(one, f"k_{name}", "cpu") for one in (result, original(result)))
    for (n, m), (grid, block) in itertools.product(sizes, [(9, 128), (11, 37)]):
        actual, expected = y.copy(), y.copy()
        ours(grid, block, (x, actual, n, m))
        theirs(grid, block, (x, expected, n, m))
        np.testing.assert_array_equal(actual, expected)
    assert "_x4" in ours._launch(11, 37, (x, y, 333, 2), {})[0].entry
