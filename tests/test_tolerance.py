"""Half arithmetic that declared ranges and the tolerance allow, and what they do not allow."""

import re

import numpy as np
import pytest
from harness import blocks, convert, elementwise, original, relative_l2, run, uniform

PARAMETERS = "const float *x, const float *c, float *y, int n, int m"
UNIT = "range(x, -1, 1) range(c, -1, 1)"
HORNER = "float t = x[i], p = c[DEGREE]; for (int k = DEGREE - 1; k >= 0; k--) p = p * t + c[k]; y[i] = p;"
COLUMNS = "float sum = 0; for (int k = 0; k < m; ++k) sum += x[k * n + i] * c[k]; y[i] = sum;"
GELU = "float v = x[i]; y[i] = 0.5f * v * (1 + tanhf(0.7978846f * (v + 0.044715f * v * v * v)));"
N = 72
MANY = 2048  # Blocks of 32 threads: enough for the launcher to take the packed entry.


def converted(body, ranges=UNIT, above="", **options):
    above += f"\n#pragma halfconv {ranges}" * bool(ranges)
    return convert(elementwise(body, PARAMETERS, above), **{"memory": "never", **options})


def scalar_text(result):
    return re.search(r"void k_half\(.*?\n}\n", result.source, re.DOTALL)[0]


def outputs(result, x, c, n=N, m=0, grid=None):
    return run(result, grid or blocks(n, 32), 32, x, c, np.zeros(n, np.float32), n, m)[-1]


def error(result, x, c, **sizes):
    return relative_l2(outputs(result, x, c, **sizes), outputs(original(result), x, c, **sizes))


def full(count, value):
    return np.full(count, np.float16(value), np.float32)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "body",
    [
        HORNER,
        "float p = 0; for (int k = 0; k <= DEGREE; ++k) p = fmaf(x[i], p, c[k]); y[i] = p;",
        "float p = c[0]; for (unsigned k = 21; k > 1; --k) { p *= x[i]; p += c[k + 2]; } y[i] = p;",
    ],
)
def test_horners_rule_runs_in_half_and_packing_changes_no_bits(body):
    packed, plain = (converted(body, above="#define DEGREE 45", pack=pack) for pack in ("always", "never"))
    assert "__half p" in scalar_text(packed)
    assert "c_terms" in packed.source
    assert ("(DEGREE) == 45" in packed.source) == ("DEGREE" in body)
    x, c = uniform(N), uniform(46, seed=1)
    assert error(packed, x, c, n=N - 3) < 3e-3
    assert outputs(packed, x, c, n=N - 3).tobytes() == outputs(plain, x, c, n=N - 3).tobytes()


def test_a_table_of_numbers_is_judged_by_its_own_entries():
    body = "const float a[5] = {%s}; float p = 0; for (int k = 4; k >= 0; k--) p = p * x[i] + a[k]; y[i] = p;"
    series = converted(body % "1, 1, 1.0f / 2, 1.0f / 6, 1.0f / 24", "range(x, 0, 1)", pack="never")
    assert "__hfma" in scalar_text(series)
    assert error(series, uniform(N, 0, 1), uniform(1)) < 2e-3
    cancelling = converted(
        body % "100.1f, -400.4f, 600.6f, -400.4f, 100.1f", "range(x, 0.7, 1)", pack="never"
    )
    assert error(cancelling, uniform(N, 0.7, 1), uniform(1)) < 2e-3


@pytest.mark.parametrize(
    ("body", "ranges", "options"),
    [
        (HORNER, "", {}),
        (HORNER, "range(x, -1, 1)", {}),
        (HORNER, "range(x, -1.5, 1.5) range(c, -1, 1)", {}),
        (HORNER, UNIT, {"tolerance": 2e-3}),
        (HORNER.replace("DEGREE", "m"), UNIT, {"fast_math": True}),
        (HORNER.replace("x[i]", "0.999f * x[i]"), UNIT, {}),
    ],
    ids=["no ranges", "one range", "overflow", "tolerance", "any degree", "rounded point"],
)
def test_a_recurrence_without_a_bound_stays_float(body, ranges, options):
    result = converted(body, ranges, "#define DEGREE 45", pack="never", **options)
    assert "float p" in scalar_text(result)


@pytest.mark.parametrize(
    "step", ["p += v * c[0];", "float next = p + v * c[0]; p = fminf(next, 9);", "p += v * c[0]; v *= c[1];"]
)
def test_small_steps_of_a_recurrence_are_not_lost(step):
    body = f"float p = x[i], v = x[i]; for (int k = 0; k < 60; ++k) {{ {step} }} y[i] = p;"
    result = converted(body, "range(x, 1, 2) range(c, 0, 1)", pack="never", fast_math=True)
    assert error(result, full(N, 1), np.array([4.7e-4, 1], np.float16).astype(np.float32)) < 1e-2


@pytest.mark.parametrize(
    "body",
    [
        COLUMNS,
        "float sum = 0; for (int k = m - 1; k >= 0; k--) if (k != i) sum -= c[k] * x[i]; y[i] = sum;",
        "float sum = 0; for (int k = 1; k <= m; k += 2) { float d = c[k] - x[i]; sum += d * d; } y[i] = sum;",
    ],
)
def test_partial_sums_take_any_number_of_terms_and_both_entries_agree(body):
    result = converted(body)
    assert "sum_part" in scalar_text(result)
    assert "c_terms" in result.source or "k += 2" in body or "k != i" in body
    x, c = uniform(70 * N), uniform(70, seed=1)
    for m in (-3, 16, 47):
        scalar, packed = outputs(result, x, c, m=m), outputs(result, x, c, m=m, grid=MANY)
        assert scalar.tobytes() == packed.tobytes()
        assert np.allclose(packed, outputs(original(result), x, c, m=m), rtol=4e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("body", "memory", "sign"),
    [(COLUMNS, "never", "sum_part"), (COLUMNS.replace("k * n + i", "i * m + k"), "auto", "add_products")],
    ids=["columns", "rows"],
)
def test_small_products_are_lifted_for_a_partial_sum_and_lowered_after_it(body, memory, sign):
    result = converted(body, memory=memory)
    assert sign in result.source
    x, c = uniform(1024 * N, 2e-4, 4e-4), uniform(1024, 2e-4, 4e-4, seed=1)
    assert error(result, x, c, m=1024) < 2e-3


@pytest.mark.parametrize("length", ["m", "16"])
def test_an_edge_filter_is_not_added_up_in_long_runs(length):
    result = converted(COLUMNS.replace("k < m", f"k < {length}"))
    assert error(result, uniform(16 * N, 0.7, 0.9), np.repeat(np.float32([1, -1]), 8), m=16) < 1e-2


def test_partial_sums_do_not_stall():
    assert error(converted(COLUMNS), full(6000 * 8, 0.7), full(6000, 0.9), n=8, m=6000) < 2e-3


@pytest.mark.parametrize(
    ("body", "ranges", "options"),
    [
        (COLUMNS, "range(x, -1, 1)", {"arith": "half"}),
        (COLUMNS, "range(x, -200, 200) range(c, -200, 200)", {}),
        (COLUMNS, "range(x, -0.001, 0.001) range(c, -0.001, 0.001)", {}),
        (COLUMNS, UNIT, {"pack": "always"}),
        (COLUMNS, UNIT, {"tolerance": 1e-3}),
        (COLUMNS, UNIT + " keep(y)", {}),
        (COLUMNS.replace("sum = 0", "sum = x[i]").replace("+=", "-="), UNIT, {}),
        (COLUMNS.replace("= sum;", "= sum - x[i];"), UNIT, {}),
        (COLUMNS.replace("= sum;", "= sum > 0.5f;"), UNIT, {}),
        (COLUMNS.replace("= sum;", "= x[i] * rsqrtf(sum + 0.01f);"), "range(x, 0, 1) range(c, 0, 1)", {}),
    ],
    ids=[
        "no range",
        "overflow",
        "underflow",
        "bits",
        "tolerance",
        "kept",
        "residual",
        "difference",
        "test",
        "norm",
    ],
)
def test_a_sum_that_half_could_spoil_has_no_partial_sums(body, ranges, options):
    assert "sum_part" not in converted(body, ranges, **options).source


def test_pairwise_forces_are_worked_out_in_half_unless_their_softening_is_too_small():
    body = """float sum = 0;
      for (int k = 0; k < m; ++k) { float d = c[k] - x[i], r = rsqrtf(d * d + %s); sum += r * r * r * d; }
      y[i] = sum;"""
    x = uniform(N)
    result = converted(body % "0.02f")
    assert "__half r" in scalar_text(result)
    assert error(result, x, x, m=N) < 3e-3
    assert error(converted(body % "1e-4f", pack="never"), x, x + 2.0**-7, m=N) < 3e-3


def test_only_fast_math_lets_a_difference_cancel_and_only_where_the_norm_hides_it():
    fast = converted(GELU, "range(x, -8, 8)", pack="never", fast_math=True)
    assert "half_tanh" in scalar_text(fast)
    assert error(fast, uniform(N, -4, 4), uniform(1)) < 2e-3
    tail = uniform(N, -3.5, -3)
    assert error(converted(GELU, "range(x, -8, 8)", pack="never"), tail, uniform(1)) < 2e-3
    assert error(converted(GELU, "range(x, -8, -3)", pack="never", fast_math=True), tail, uniform(1)) < 1e-2


def test_fast_math_keeps_epsilons_indices_and_large_intermediates():
    body = "float v = x[i], w = v * 300; y[i] = w * w * 0.01f + c[(int)(v * 3000 + 0.5f)] + v / (v + 1e-8f);"
    result = converted(body, "range(x, 0, 1) range(c, -1, 1)", pack="never", fast_math=True)
    assert error(result, np.append(uniform(N - 2, 0, 1), np.float32([0, 1])), uniform(3001)) < 2e-3


def test_an_error_in_a_mean_does_not_add_up_in_a_sum_of_deviations():
    body = """float sum = 0, slope = 0;
      for (int k = 0; k < m; ++k) sum += x[k * n + i];
      float mean = sum / m;
      for (int k = 0; k < m; ++k) { float d = x[k * n + i] - mean; slope += d * c[k]; }
      y[i] = slope;"""
    assert error(converted(body), uniform(99 * N, 0.8, 1), uniform(99, 0.8, 1, seed=1), m=99) < 2e-3


def test_a_row_of_equal_values_has_no_deviation_from_its_mean():
    body = """float sum = 0, squares = 0;
      for (int k = 0; k < m; ++k) sum += x[k * n + i];
      float mean = sum / m;
      for (int k = 0; k < m; ++k) { float d = x[k * n + i] - mean; squares += d * d; }
      y[i] = (x[i] - mean) * rsqrtf(squares / m + 1e-5f) * c[0];"""
    result = converted(body, "range(x, -4, 4) range(c, -1, 1)", fast_math=True)
    assert "sum_part" in result.source
    assert "squares_part" in result.source
    assert not outputs(result, np.tile(uniform(N, -4, 4), 99), full(1, 1), m=99).any()
    for scale in (4, 1e-3):
        assert error(result, uniform(99 * N, -scale, scale), full(1, 1), m=99) < 3e-3


@pytest.mark.parametrize(
    ("body", "ranges"),
    [
        (HORNER, UNIT),
        ("float v = x[i], w = v * v; y[i] = v * (w * (w * 0.25f + 0.5f) + 2);", "range(x, -1, 1)"),
    ],
)
def test_a_thread_with_several_packs_gives_the_same_bits_at_any_size(body, ranges):
    result = converted(body, ranges, "#define DEGREE 19")
    assert "[turn]" in result.source
    x, c = uniform(9000), uniform(20, seed=1)
    expected = outputs(result, x, c, n=9000)
    for n, grid in ((1, MANY), (9000, MANY), (8999, 4 * MANY + 1)):
        assert outputs(result, x, c, n=n, grid=grid).tobytes() == expected[:n].tobytes()
    for n in (4 * MANY * 32, 4 * MANY * 32 + 77):
        assert outputs(result, np.resize(x, n), c, n=n).tobytes() == np.resize(expected, n).tobytes()
