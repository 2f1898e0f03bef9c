"""The packed entry that stands behind a mapped one."""

from dataclasses import replace

import numpy as np
import pytest
from harness import convert, entry, names, uniform

import halfconv
import halfconv.attempt

PRODUCT = """
__global__ void k(int m, int n, int depth, const float *a, const float *b, float *c) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (row >= m || column >= n) return;
  float sum = 0;
  for (int i = 0; i < depth; ++i) sum += a[row * depth + i] * b[i * n + column];
  c[row * n + column] = sum;
}
"""


def launched(result, grid, *arguments):
    kernel = halfconv.load(result, "k", device="cpu")
    kernel(grid, (16, 16), arguments)
    return kernel._launch(grid, (16, 16), arguments, {})[0].entry


@pytest.fixture(scope="module")
def product():
    return convert(PRODUCT)


@pytest.mark.parametrize(
    ("depth", "rows", "key"), [(16, 17, "mapped_entry"), (0, 17, "fallback_entry"), (0, 2, "scalar_entry")]
)
def test_a_launch_takes_the_first_entry_that_accepts_it(product, depth, rows, key):
    m, n = rows * 16 - 3, 264
    a, b, c = uniform(m * 16), uniform(16 * n, seed=1), np.ones(m * n, np.float32)
    name = entry(product)[key]
    assert f"{len(name)}{name}" in launched(product, (17, rows), m, n, depth, a, b, c)
    expected = a[: m * depth].reshape(m, depth) @ b[: depth * n].reshape(depth, n)
    np.testing.assert_allclose(c, expected.ravel(), atol=1e-2)


def test_the_launcher_tries_them_in_that_order(product):
    launcher = product.source.partition("void halfconv_launch_k")[2]
    places = [
        launcher.index(entry(product)[key] + "<<<")
        for key in ("mapped_entry", "fallback_entry", "scalar_entry")
    ]
    assert places == sorted(places)


def test_a_wrong_fallback_is_dropped_and_the_mapped_entry_stays(monkeypatch):
    emit = halfconv.attempt.emit_kernel

    def spoilt(*arguments, **options):
        emitted = emit(*arguments, **options)
        if not emitted.fallback:
            return emitted
        at = emitted.text.index("{", emitted.text.index(f"{emitted.fallback.name}(")) + 1
        return replace(emitted, text=f"{emitted.text[:at]} --depth; {emitted.text[at:]}")

    monkeypatch.setattr(halfconv.attempt, "emit_kernel", spoilt)
    result = convert(PRODUCT, check=True)
    report = entry(result)
    assert report["mapped_entry"] and not report["fallback_entry"] and "backed-off" in names(result)
    assert report["validation"]["status"] == "passed"
