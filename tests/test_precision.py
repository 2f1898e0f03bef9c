"""Each pinned value, on data that would go wrong without the pin, and where half arithmetic is used."""

import numpy as np
import pytest
from harness import SAXPY, blocks, convert, elementwise, entry, launch, original, relative_l2, run, uniform

MODES = [{"arith": arith, "pack": pack} for arith in ("auto", "half") for pack in ("never", "always")]
every_mode = pytest.mark.parametrize("options", MODES, ids=str)


def error(result, *arguments, n=64):
    """Of the last array, against the original kernel."""
    assert entry(result)["status"] == "converted", entry(result)["reason"]
    launch_ = blocks(n, 32), 32, *arguments
    return relative_l2(run(result, *launch_)[-1], run(original(result), *launch_)[-1])


def zeros(count=64):
    return np.zeros(count, np.float32)


@pytest.mark.sampled
@every_mode
@pytest.mark.parametrize(
    "body",
    [
        "float sum = 0; for (int k = 0; k < 6000; ++k) sum += x[k]; y[i] = sum;",
        "y[i] = 0; for (int k = 0; k < 6000; ++k) y[i] += x[k];",
        "for (int k = 0; k < 6000; ++k) y[i] = y[i] + x[k] * x[i];",
        "for (int r = 0; r < n; ++r) for (int k = 0; k < 90; ++k) y[i] += x[r * 90 + k];",
        "y[i] = 0; for (int k = 0; k < 6000; ++k) y[i] += 100 * x[k]; y[i] /= 6000;",
        "float a[2] = {0, 0}; for (int k = 0; k < 6000; ++k) a[k & 1] += x[k] * x[i]; y[i] = a[0] + a[1];",
        "float *p = &y[i]; int k = 0; while (k < 6000) *p += x[k++];",
        "for (int k = 0; k < 6000; ++k) { float old = y[i]; y[i] = old + x[k]; }",
    ],
)
def test_sums_do_not_stall_and_their_buffer_is_still_narrowed(body, options):
    result = convert(elementwise(body), **options)
    assert entry(result)["narrowed"] == ["x", "y"]
    assert error(result, uniform(6000, 0.5, 1), zeros(), 64) < 1e-3


@pytest.mark.parametrize(
    "body",
    [
        "for (int k = 0; k < 6000; ++k) if (x[k] > 0) y[i] += x[k];",
        "for (int k = 0; k < 3000; ++k) for (int j = 0; j < 2; ++j) y[2 * i + j] += x[k];",
        "for (int k = 1; k < 6000; ++k) y[i * 6000 + k] = y[i * 6000 + k - 1] + x[k];",
        "y[i] = 9; for (int k = 1; k < 6000; ++k) y[k * n + i] = y[(k - 1) * n + i] * (1 - x[k] * 2e-4f);",
        "for (int k = 0; k < 6000; ++k) atomicAdd(&y[i], x[k]);",
    ],
)
def test_a_sum_that_must_live_in_memory_keeps_its_buffer_float(body):
    result = convert(elementwise(body), arith="half")
    assert entry(result)["narrowed"] == ["x"]
    assert error(result, uniform(6000, 0.5, 1), zeros(64 * 6000), 64) < 1e-3


def test_an_update_of_each_element_once_is_not_a_sum():
    assert entry(convert(elementwise("for (int k = 0; k < n; ++k) y[k * n + i] += x[k];")))["narrowed"] == [
        "x",
        "y",
    ]


@every_mode
def test_a_held_sum_follows_aliased_reads_and_writes(options):
    body = "for (int k = 0; k < m; ++k) { y[i] += x[i + k * n]; z[i] += 1; }"
    result = convert(elementwise(body, "const float *x, float *y, float *z, int m, int n"), **options)
    outcomes = []
    for version in (original(result), result):
        data = np.arange(64 * 3, dtype=np.float32) % 5
        launch(version, 2, 32, data, data[64:128], data[64:128], 3, 64)
        outcomes.append(data)
    np.testing.assert_array_equal(*outcomes)


@every_mode
def test_a_loop_that_never_runs_does_not_touch_its_sum(options):
    result = convert(
        elementwise("for (int k = 0; k < m; ++k) y[i] += x[k];", "const float *x, float *y, int m, int n"),
        **options,
    )
    outcome = launch(result, 2, 32, zeros(), zeros(0), 0, 64, count=True)
    assert outcome.counts.global_accesses == 0


@pytest.mark.parametrize(
    ("body", "above", "stays_float"),
    [
        ("y[i] = x[(int)p[i]];", "", "p"),
        ("int k = __float2int_rn(p[i] * 2); y[i] = x[k];", "", "p"),
        ("y[i] = x[cell(p[i])];", "__device__ int cell(float v) { if (v < 0) return 0; return v; }", "p"),
        ("float t = 0; while (t < p[i]) t += 1; y[i] = t * x[i];", "", "p"),
        ("for (int k = 0; k < 9; ++k) { if (k > p[i]) break; y[i] = x[k]; }", "", "p"),
        ("y[i] = (__float_as_int(p[i]) & 1) ? x[i] : 0;", "", "p"),
        ("y[i] = ((const int *)p)[i] ? x[i] : 0;", "", "p"),
        ("y[i] = p[i] == -9999.0f ? 0 : x[i];", "", "p"),
        ("float v = p[i]; y[i] = v < 1e30f ? x[i] : 0;", "", "p"),
        ("y[i] = x[i] - (i == (int)p[i]);", "", "p"),
        ("y[i] = p[i] == i ? x[i] : 0;", "", "p"),
        ("y[i] = x[i] + p[i] + i;", "", "y"),
        ("int best = 0; for (int k = 0; k < n; ++k) if (x[k] > p[i]) best = k; y[i] = best;", "", "y"),
        ("y[i] = x[i] > p[i] ? 1e30f : 0;", "", "y"),
        ("y[i] = fmaxf(x[i] * p[i], 1e-12f);", "", "y"),
        ("y[i] = x[i] * p[i];", "#pragma halfconv range(p, 0, 1e6)", "p"),
        ("y[i] = x[i] * p[i];", "#pragma halfconv range(p, 0, 1e3) range(x, 0, 1e3)", "y"),
        ("y[i] = x[i] * p[i] * 1e6f;", "#pragma halfconv range(p, 0, 1) range(x, 0, 1)", "y"),
        ("y[i] = x[i] * p[i];", "#pragma halfconv keep(p)", "p"),
        ("float v = y[i] + 0.1f * x[i] * x[i]; y[i] = v; ((float *)p)[i] /= sqrtf(v) + n;", "", "y"),
        ("y[i] += x[i] * x[i]; ((float *)p)[i] *= rsqrtf(y[i]);", "", "y"),
    ],
)
def test_buffers_that_stay_float(body, above, stays_float):
    result = convert(elementwise(body, "const float *p, const float *x, float *y, int n", above))
    assert set(entry(result)["narrowed"]) == {"p", "x", "y"} - {stays_float}
    assert any(f"{stays_float} stays float" in diagnostic.message for diagnostic in result.diagnostics)


def test_buffers_behind_one_pointer_share_a_format():
    source = elementwise(
        "y[i] = (n & 1 ? p : x)[i];",
        "const float *p, const float *x, float *y, int n",
        "#pragma halfconv keep(p)",
    )
    assert entry(convert(source))["narrowed"] == ["y"]


@every_mode
def test_a_thread_index_stays_float(options):
    n = 96000
    result = convert(elementwise("float t = (float)i / n; y[i] = x[i] * sinf(2764.6f * t);"), **options)
    assert error(result, uniform(n, 0.5, 1), zeros(n), n, n=n) < 1e-3


@every_mode
def test_an_epsilon_and_what_it_is_added_to_stay_float(options):
    x = uniform(64, -900, 900)
    x[::7] = 0
    assert (
        error(convert(elementwise("y[i] = x[i] / (sqrtf(x[i] * x[i]) + 1e-12f);"), **options), x, zeros(), 64)
        < 1e-3
    )


@every_mode
@pytest.mark.parametrize(
    "body",
    ["y[i] = expf(x[i]) - 1;", "y[i] = (x[i] + 100) - 100;", "float s = 1 + x[i]; y[i] = s * s + -1.0f;"],
)
def test_differences_that_cancel_stay_float(body, options):
    assert error(convert(elementwise(body), **options), uniform(64, 1e-3, 2e-3), zeros(), 64) < 1e-3


@every_mode
@pytest.mark.parametrize(("a", "scale"), [(1e-8, 6e4), (1e6, 1e-3), (-3e-6, 1e4), (0.0, 1), (2.5, 1)])
def test_a_scalar_argument_may_be_anything(a, scale, options):
    result = convert(SAXPY, **options)
    assert entry(result)["half_arithmetic"]
    assert error(result, 64, a, uniform(64, scale / 2, scale), uniform(64, 1e-4, 2e-4)) < 1e-3


@every_mode
def test_a_value_derived_from_arguments_may_be_anything(options):
    result = convert(
        elementwise("float gain = a * a; y[i] = gain * x[i];", "float a, const float *x, float *y, int n"),
        **options,
    )
    assert error(result, 1e3, uniform(64, 1e-3, 1e-2), zeros(), 64) < 1e-3


@pytest.mark.parametrize(
    ("body", "low", "high"),
    [
        ("y[i] = (x[i] + x[0]) * 0.5f;", 4e4, 6e4),
        ("y[i] = sqrtf(x[i] * x[i] + x[0] * x[0]);", 300, 900),
        ("y[i] = x[i] * x[i] * 60000;", 1e-4, 2e-4),
        ("y[i] = logf(expf(x[i]));", 12, 20),
        ("y[i] = fmaxf(x[i], 0.f) + logf(1.f + expf(-fabsf(x[i])));", -9.5, -8),
        ("y[i] = 0.5f * tanhf(0.5f * x[i]) + 0.5f;", -9.5, -7),
        ("float a = n * -4.2679f; y[i] = x[i] + a;", 273, 274),
        ("y[i] = fmaf(x[i], 3.3f, -901.0f);", 273, 274),
    ],
)
def test_auto_lets_no_intermediate_overflow_or_vanish(body, low, high):
    assert error(convert(elementwise(body), pack="always"), uniform(64, low, high), zeros(), 64) < 1e-3


HORNER = "float v = x[i], p = 0.05f; p = p * v + 0.15f; p = p * v + 0.5f; p = p * v + 1; y[i] = p * v + 1;"


def half2_instructions(result):
    """For each pack, in a launch whose threads may take two."""
    return launch(result, 16, 8, uniform(128), zeros(128), 128, count=True).counts.half2_instructions // 16


def test_a_declared_range_unlocks_half_arithmetic():
    unknown = convert(elementwise(HORNER), pack="always")
    declared = convert(elementwise(HORNER, above="#pragma halfconv range(x, -1, 1)"), pack="always")
    assert (half2_instructions(unknown), half2_instructions(declared)) == (0, 16)
    assert error(declared, uniform(64), zeros(), 64) < 1e-3


def test_arith_float_narrows_storage_only():
    result = convert(elementwise("y[i] = x[i] + y[i];"), pack="always", arith="float")
    assert (entry(result)["narrowed"], half2_instructions(result)) == (["x", "y"], 0)


def test_arith_half_reaches_into_helpers_and_auto_keeps_the_call():
    source = elementwise(
        "y[i] = f(x[i]);", above="__device__ float f(float v) { float s = v * v; return s * s + v; }"
    )
    assert half2_instructions(convert(source, pack="always", arith="half")) == 8
    assert "f(__half2float(x[i]))" in convert(source).source


def test_the_cut_converts_a_shared_value_once():
    """One float operation feeds three cheap ones: converting its result once beats widening the rest."""
    body = "float t = tanhf(x[i]); y[i] = t * a[i]; z[i] = t * b[i]; w[i] = t * c[i];"
    parameters = (
        "const float *x, const float *a, const float *b, const float *c, float *y, float *z, float *w, int n"
    )
    scalar = convert(elementwise(body, parameters), arith="half", pack="never").source.partition(
        "void k_half"
    )[2]
    assert (scalar.count("__half2float"), scalar.count("__float2half"), scalar.count("__hmul_rn")) == (
        1,
        1,
        3,
    )


def test_the_cut_leaves_a_lone_cheap_operation_in_float():
    source = elementwise("y[i] = tanhf(tanhf(x[i]) * 0.5f);", above="#pragma halfconv range(x, -1, 1)")
    assert not entry(convert(source))["half_arithmetic"]


@pytest.mark.sampled
@pytest.mark.parametrize("storage", ["half", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        "sqrtf",
        "rsqrtf",
        "expf",
        "exp2f",
        "logf",
        "log2f",
        "log10f",
        "sinf",
        "cosf",
        "floorf",
        "ceilf",
        "truncf",
        "rintf",
    ],
)
def test_scalar_and_paired_maths_agree_on_every_value(function, storage):
    import ml_dtypes

    x = np.arange(65536, dtype=np.uint16).view(np.float16 if storage == "half" else ml_dtypes.bfloat16)
    source = elementwise(f"y[i] = {function}(x[i]);")
    results = [convert(source, storage=storage, arith="half", pack=pack) for pack in ("never", "always")]
    assert entry(results[1])["half_arithmetic"]
    scalar, packed = (
        run(result, 256, 256, x, np.zeros_like(x), x.size)[1].astype(np.float32) for result in results
    )
    np.testing.assert_array_equal(scalar, packed)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", ["<", "<=", ">", ">=", "==", "!="])
def test_half_comparisons_treat_nan_and_zeros_as_float_does(op):
    result = convert(elementwise(f"y[i] = x[i] {op} y[i] ? 1.0f : 2.0f;"), arith="half", pack="always")
    assert entry(result)["half_arithmetic"]
    values = np.array([np.nan, -np.inf, -1, -0.0, 0, 6e-8, 1, np.inf], np.float16).astype(np.float32)
    arguments = 1, 64, np.repeat(values, 8), np.tile(values, 8), 64
    np.testing.assert_array_equal(run(result, *arguments)[1], run(original(result), *arguments)[1])


def test_bfloat16_holds_what_half_cannot():
    result = convert(SAXPY, storage="bfloat16", pack="always")
    assert entry(result)["params"][3]["type"] == "__nv_bfloat16 *"
    x = np.linspace(1e9, 2e9, 64, dtype=np.float32)
    assert 1e-4 < error(result, 64, 3.0, x, x) < 5e-3


@pytest.mark.parametrize(
    ("limit", "stored", "hint", "narrowed"),
    [
        ("256", "k", "", ["y"]),
        ("n", "k", "", []),
        ("n", "(float)k / 48", "", ["y"]),
        ("n", "k", "#pragma halfconv range(n, 0, 1000)", ["y"]),
        ("n", "k", "#pragma halfconv range(y, 0, 1000)", ["y"]),
    ],
)
def test_a_count_is_narrowed_if_it_is_known_to_be_small(limit, stored, hint, narrowed):
    body = f"int k = 0; float v = x[i]; while (k < {limit} && v < 9) {{ v += v * v; k++; }} y[i] = {stored};"
    assert entry(convert(elementwise(body, above=hint)))["narrowed"] == narrowed


@every_mode
@pytest.mark.parametrize(
    ("body", "low", "high"),
    [
        ("y[i] = 0.0625f * x[i] + -0.3125f * x[i + 1] + 0.25f * x[i + 2];", 300, 301),
        ("const float w = -0.7f; float s = 0.7f * x[i]; s += w * x[i + 1]; y[i] = s;", 300, 301),
        ("y[i] = 0.5f * (1.f + erff(x[i] * 0.7071f));", -3.8, -3),
        ("y[i] = logf(1.f + x[i]);", 1e-4, 3e-4),
    ],
)
def test_cancellation_is_found_however_it_is_written(body, low, high, options):
    assert error(convert(elementwise(body), **options), uniform(66, low, high), zeros(), 64) < 1e-3


def test_an_argument_that_may_cancel_is_not_rounded_by_auto():
    result = convert(elementwise("y[i] = x[i] + a;", "float a, const float *x, float *y, int n"))
    assert error(result, -273.15, uniform(64, 273, 274), zeros(), 64) < 1e-3


def test_the_fraction_of_a_coordinate_does_not_keep_a_buffer_float():
    body = "float at = i * 0.37f; int k = at; float t = at - k; y[i] = x[k] + t * (x[k + 1] - x[k]);"
    assert entry(convert(elementwise(body)))["narrowed"] == ["x", "y"]


@pytest.mark.parametrize(
    "body",
    [
        "for (int k = 0; k < m; ++k) if (k & 1) y[i] = z[i] + x[i]; else z[i] = y[i] + x[i];",
        "for (int k = 1; k < m; ++k) { z[k] = y[k - 1] + x[k]; y[k] = z[k - 1] + x[k]; }",
    ],
)
def test_a_sum_that_passes_through_two_buffers_keeps_both_float(body):
    source = elementwise(body, "const float *x, float *y, float *z, int m, int n")
    assert entry(convert(source))["narrowed"] == ["x"]


def test_aliasing_is_followed_where_an_unsigned_index_would_wrap():
    body = "for (unsigned k = 0; k < 3; ++k) { y[4 * i] += 1; if (k > 0) z[4 * i + k] = (x + 4 * i)[k - 1]; }"
    result, outcomes = convert(elementwise(body, "float *x, float *y, float *z, int n")), []
    for version in (original(result), result):
        data, copies = np.ones(256, np.float32), zeros(256)
        launch(version, 2, 32, data, data, copies, 64)
        outcomes.append(copies)
    np.testing.assert_array_equal(*outcomes)


def test_arith_half_moves_no_threshold():
    result = convert(elementwise("y[i] = x[i] >= 2048.5f ? 1.0f : 2.0f;"), arith="half")
    assert error(result, np.full(64, 2048, np.float32), zeros(), 64) == 0


@pytest.mark.parametrize(
    "body", ["a *= 2e5f; y[i] = x[i] * a;", "y[i] = x[i] * expf(a);", "a *= a; a *= a * a; y[i] = x[i] * a;"]
)
def test_arith_half_rounds_no_unguarded_function_of_an_argument(body):
    result = convert(elementwise(body, "float a, const float *x, float *y, int n"), arith="half")
    assert error(result, 12.0, uniform(64, 1e-3, 2e-3), zeros(), 64) < 1e-3
