"""Totals, counts and masks that half cannot hold, and doubles that float cannot stand in for."""

import numpy as np
import pytest
from harness import convert, entry, original, run, uniform

COUNT = 9001
TOTAL = """float sum = 0;
  for (int j = t; j < n; j += 64) sum += 40 * x[j];
  for (int d = 16; d; d >>= 1) sum += __shfl_xor_sync(~0u, sum, d);"""
STAYS_FLOAT = {
    "first_few": f"{TOTAL} if (t < 2) z[t] = sum;",
    "after_return": f"{TOTAL} if (t % 32 > 0) return; z[t] = sum;",
    "one_for_a_warp": f"{TOTAL} z[t / 32] = sum;",
    "histogram": """__shared__ float bins[64]; bins[t] = 0; __syncthreads();
      for (int j = t; j < n; j += 64) atomicAdd(&bins[j & 1], 40 * x[j]);
      __syncthreads(); z[t] = bins[t];""",
    "rank": "float below = 0; for (int j = 0; j < n; ++j) if (x[j] < x[t]) below += 1.0f; z[t] = below;",
    "chosen_mask": "z[t] = x[t] + (t > 9 ? -1e9f : 0.0f);",
    "switched_mask": "z[t] = x[t] - (t & 1) * 1e9f;",
}
IS_NARROWED = {
    "each_threads_own": f"{TOTAL} z[t] = sum / n * x[t];",
    "share": "float below = 0; for (int j = 0; j < n; ++j) below += x[j] < x[t]; z[t] = below / n;",
    "less_a_maximum": """float top = -1e30f;
      for (int j = 0; j < n; ++j) top = fmaxf(top, x[j]);
      z[t] = x[t] - top;""",
}
DOUBLES = {
    "rounding": "(v + 6755399441055744.0) - 6755399441055744.0",
    "softmax": "exp(200 * v) / (exp(200 * v) + exp(199 * v))",
    "log_sum": "log(exp(200 * v) + exp(199 * v))",
}


@pytest.fixture(scope="module")
def floats():
    head = "(const float *x, float *y, float *z, int n) { int t = threadIdx.x; y[t] = x[t];"
    return convert(
        "".join(
            f"__global__ void {name}{head} {body} }}\n" for name, body in (STAYS_FLOAT | IS_NARROWED).items()
        )
    )


@pytest.mark.parametrize("name", STAYS_FLOAT | IS_NARROWED)
def test_a_buffer_stays_float_if_half_would_spoil_what_it_receives(floats, name):
    arguments = uniform(COUNT, 0.5, 1), np.zeros(64, np.float32), np.zeros(64, np.float32), COUNT
    actual, expected = (run(result, 1, 64, *arguments, name=name)[2] for result in (floats, original(floats)))
    stays = name in STAYS_FLOAT
    assert entry(floats, name)["params"][2]["type"] == ("float *" if stays else "__half *")
    np.testing.assert_allclose(actual, expected, rtol=1e-5 if stays else 1e-3)


def test_doubles_keep_the_digits_and_the_range_that_a_result_leans_on():
    head = "(const double *x, double *y) { double v = x[threadIdx.x]; y[threadIdx.x] ="
    source = "".join(f"__global__ void {name}{head} {value}; }}\n" for name, value in DOUBLES.items())
    result = convert(source, storage="float", narrow_double=True)
    arguments = uniform(64, 0.1, 0.9).astype(np.float64), np.zeros(64)
    for name in DOUBLES:
        actual, expected = (run(one, 1, 64, *arguments, name=name)[1] for one in (result, original(result)))
        assert entry(result, name)["params"][1]["type"] == "float *"
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
