"""--fast-math, and the algebra that is done without it."""

import math
import re
from pathlib import Path

import approximations
import numpy as np
import pytest
from harness import INDEX, blocks, convert, entry, names, original, relative_l2, run, uniform

pytestmark = pytest.mark.filterwarnings("ignore:.*came back infinite or NaN")

N = 1003
GRID = blocks(N, 64)


def kernels(bodies, hints=""):
    """Each takes the same parameters, and has `v` for `x[i]`."""
    head = "(const float *x, float *y, int *index, float a, int n)"
    return "".join(
        f"{hints}\n__global__ void {name}{head} {{\n  {INDEX}\n  if (i >= n) return;\n"
        f"  float v = x[i];\n  {body}\n}}\n"
        for name, body in bodies.items()
    )


def text_of(result, name):
    return re.search(rf"^__global__ void {name}_half\(.*?^}}", result.source, re.DOTALL | re.MULTILINE)[0]


def results(result, name, x, a=1.5):
    arrays = np.asarray(x, np.float32), np.zeros(len(x), np.float32), np.zeros(len(x), np.int32)
    return run(result, blocks(len(x), 64), 64, *arrays, a, len(x), name=name)[1]


def rounded(values):
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float16).astype(np.float32)


def test_the_documented_errors_are_the_measured_ones():
    measured = approximations.measure("cpu")
    assert approximations.table(measured) in (Path(__file__).parents[1] / "docs/fast-math.md").read_text()
    assert not approximations.excesses(measured, measured)


APPROXIMATED = {
    "gelu": ("float c = 0.044715f * v * v * v; y[i] = 0.5f * v * (1 + tanhf(ROOT * (v + c)));", "fast_rcp"),
    "gelu_erf": ("y[i] = 0.5f * v * (1.0f + erff(v / sqrtf(2.0f)));", "fast_normcdf"),
    "swish": ("y[i] = v * logistic(v);", "fast_exp2"),
    "falling": ("y[i] = 1 - tanhf(v);", "fast_rcp"),
    "tails": ("y[i] = erfcf(v) * erfcf(-v);", "fast_normcdf"),
    "near_one": ("y[i] = 1000 * logf(1 + v * v / 4096);", "fast_log2_near_1"),
    "wave": ("y[i] = sinf(v) * cosf(v);", "fast_sin"),
    "gamma": ("y[i] = powf(v, 2.2f) + powf(v, 3.0f);", "fast_exp2_full"),
    "ratio": ("y[i] = v / sqrtf(v * v + 1) / a;", "fast_rsqrt"),
}
ABOVE = "#define ROOT 0.7978846f\n__device__ float logistic(float u) { return 1 / (1 + expf(-u)); }\n"


@pytest.fixture(scope="module")
def approximated():
    bodies = {name: body for name, (body, _) in APPROXIMATED.items()}
    return convert(ABOVE + kernels(bodies), fast_math=True, arith="float", pack="never")


@pytest.mark.parametrize("name", APPROXIMATED)
def test_a_float_approximation_keeps_the_last_digit_of_half(approximated, name):
    assert APPROXIMATED[name][1] in text_of(approximated, name)
    x = np.concatenate([uniform(N, -9, 9), rounded([0, -0.0, 6e-8, 1e-3, 65504, -65504, np.inf, np.nan])])
    expected = rounded(results(original(approximated), name, x))
    # The original's own `1 + tanhf` has no digits left in its tail.
    np.testing.assert_allclose(results(approximated, name, x), expected, rtol=2**-10, atol=5e-7)


EXACT = {
    "gather": "y[i] = x[(int)expf(a) % n];",
    "counted": "float s = v; while (expf(a) > s) s += 1; y[i] = v;",
    "in_double": "double d = expf(v); y[i] = d * d;",
    "to_integer": "index[i] = 100 * expf(a); y[i] = v;",
    "hashed": "float h = expf(v) * 43758.5f; y[i] = h - floorf(h);",
    "at_an_edge": "y[i] = acosf(v / a);",
    "threshold": "y[i] = sqrtf(i) <= 5 ? v : 0;",
    "cancelled": "y[i] = v - tanhf(v);",
    "far_angle": "y[i] = v * sinf(a);",
    "any_power": "y[i] = powf(v, a);",
}


def test_what_a_last_digit_could_upset_is_not_approximated():
    kept = kernels({"kept": "y[i] = expf(v) / a;"}, "#pragma halfconv keep(y)")
    result = convert(kernels(EXACT) + kept, fast_math=True, arith="float", pack="never")
    assert [name for name in (*EXACT, "kept") if "halfconv::" in text_of(result, name)] == []


IN_HALF = {
    "gelu": ("y[i] = 0.5f * v * (1 + tanhf(0.7978846f * (v + 0.044715f * v * v * v)));", "half_tanh"),
    "tails": ("y[i] = v * normcdff(v) + 3 * normcdff(-v);", "half_erf"),
}


def test_half_approximations_give_the_same_bits_in_both_entries():
    source = kernels({name: body for name, (body, _) in IN_HALF.items()}, "#pragma halfconv range(x, -4, 4)")
    packed, plain = (convert(source, fast_math=True, pack=pack) for pack in ("always", "never"))
    x = uniform(N, -4, 4)
    for name, (_, helper) in IN_HALF.items():
        assert text_of(packed, name).count(helper) == 1
        assert results(packed, name, x).tobytes() == results(plain, name, x).tobytes()
        assert relative_l2(results(packed, name, x), results(original(plain), name, x)) < 1e-3


def softmax(name, last, hints="#pragma halfconv range(x, -8, 8)"):
    return f"""{hints}
__global__ void {name}(const float *x, float *y, int n) {{
  float most = -INFINITY, total = 0;
  for (int j = 0; j < n; j++) most = fmaxf(most, x[j]);
  for (int j = 0; j < n; j++) total += expf(x[j] - most);
  for (int j = 0; j < n; j++) y[j] = {last};
}}
"""


def test_a_shift_goes_only_where_it_cancels_and_the_range_allows():
    source = softmax("dropped", "expf(x[j] - most) / total")
    source += softmax("any_data", "expf(x[j] - most) / total", hints="")
    source += softmax("logarithm", "x[j] - most - logf(total)")
    source += softmax("offset", "expf(x[j] - most) / (1 + total)")
    source += "#define SCALE 1.0f\n" + softmax("scaled", "expf(x[j] - most) / total").replace(
        "(x[j]", "(SCALE * x[j]"
    )
    source += softmax("halfway", "expf(x[j]) / total")
    result = convert(source, fast_math=True, pack="never", memory="never")
    assert "fast_rsqrt(total)" in text_of(result, "dropped")
    for name in ("dropped", "any_data", "logarithm", "offset", "scaled", "halfway"):
        assert ("most" in text_of(result, name)) == (name != "dropped")
        x = uniform(N, -8, 8) + 200 * (name == "any_data")
        ours, theirs = (
            run(one, 1, 1, rounded(x), x * 0, N, name=name)[1] for one in (result, original(result))
        )
        assert relative_l2(ours, theirs) < 3e-3


DIVISIONS = {
    "by_argument": "y[i] = v * 1e-37f / a;",
    "by_constant": "y[i] = (v + 1) / 3.0f;",
    "under_a_root": "y[i] = sqrtf(1 - v / a);",
    "in_an_exponent": "y[i] = expf(v / a - x[0] / a);",
    "compared": "y[i] = v / a >= 1 ? v : 0;",
}


def test_a_shared_divisor_is_inverted_only_where_no_one_could_tell():
    result = convert(kernels(DIVISIONS), arith="float", pack="never")
    assert "halfconv::divided" in text_of(result, "by_argument")
    assert "(1.0f / 3.0f)" in text_of(result, "by_constant")
    assert all("v / a" in text_of(result, name) for name in ("under_a_root", "in_an_exponent", "compared"))
    x = np.concatenate([uniform(61, -3, 3), [0, np.inf, np.nan]])
    for a in (1e-40, 1e-37, 0.0, 3e38, math.inf, math.nan):
        expected = rounded(results(original(result), "by_argument", x, a))
        np.testing.assert_allclose(results(result, "by_argument", x, a), expected, rtol=2**-10)


def test_float_storage_divides_as_written():
    result = convert(kernels({"k": "y[i] = v / 3.0f;"}), storage="float", arith="float", pack="never")
    assert "v / 3.0f" in text_of(result, "k")


FUSED = {
    "named": ("float p = v * x[i + 1]; y[i] = 2 - p;", 0),
    "updated": ("float p = v * v; p += v; y[i] = p;", 0),
    "negated": ("y[i] = -(v * x[i + 1]) + v;", 0),
    "read_twice": ("float p = v * v; y[i] = p + v; y[i + n] = p;", 1),
    "outdated": ("float p = v * v; v = x[i + 1]; y[i] = p + v;", 1),
}


def test_a_half_product_is_fused_with_its_only_sum():
    source = kernels({name: body for name, (body, _) in FUSED.items()}, "#pragma halfconv range(x, 0, 0.5)")
    result, x = convert(source, arith="half", pack="never"), uniform(N + 1, 0, 0.5)
    for name, (_, products) in FUSED.items():
        assert text_of(result, name).count("__hmul") == products, name
        arguments = x, np.zeros(2 * N, np.float32), np.zeros(1, np.int32), 1.0, N
        ours, theirs = (run(one, GRID, 64, *arguments, name=name)[1] for one in (result, original(result)))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_validation_drops_fast_math_first():
    remainder = {"k": "y[i] = 10000 * (normcdff(v) - 0.5f - 0.39894228f * v);"}
    source = kernels(remainder, "#pragma halfconv range(x, -0.1, 0.1)")
    result = convert(source, fast_math=True, check=True, arith="float", pack="never")
    assert "backed-off" in names(result)
    assert entry(result)["validation"]["status"] == "passed"
    assert "normcdff" in text_of(result, "k")
