"""Validation must fail when it should, and say what it could not check."""

from dataclasses import replace

import numpy as np
import pytest
from harness import INDEX, SAXPY, convert, elementwise, entry, names

import halfconv
from halfconv import attempt
from halfconv.validate.compare import compare


def validated(source, **options):
    return convert(source, check=True, **options)


def test_a_pass_reports_each_written_buffer():
    validation = entry(validated(SAXPY))["validation"]
    (buffer,) = validation["buffers"]
    assert (validation["status"], validation["device"], buffer["name"]) == ("passed", "cpu", "y")
    assert 1e-5 < validation["error"] == buffer["relative_l2"] < 1e-3
    assert buffer["worst_actual"] != buffer["worst_expected"]
    assert (buffer["new_nan"], buffer["new_inf"]) == (0, 0)


def sabotage(monkeypatch, old, new):
    emit = attempt.emit_kernel

    def emit_wrongly(*arguments, **options):
        emitted = emit(*arguments, **options)
        return replace(emitted, text=emitted.text.replace(old, new))

    monkeypatch.setattr(attempt, "emit_kernel", emit_wrongly)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("i + 7 < n", "i < n", "out-of-bounds"),
        ("i + lane < n", "i + lane < n - 1", "disagree at y["),
        ("load<8>(&x[i])", "load<8>(&x[i] + (i == 0))", "misaligned"),
        ("int lane = 0; lane < 8; ++lane", "volatile int lane = 0; lane < 8; lane = 0", "x8 fails"),
        ("x_lanes, y_lanes", "x_lanes, y_lames", "does not compile"),
    ],
)
def test_a_broken_packed_entry_is_dropped(monkeypatch, old, new, cause):
    sabotage(monkeypatch, old, new)
    result = validated(SAXPY)
    assert (entry(result)["width"], entry(result)["validation"]["status"]) == (1, "passed")
    assert cause in result.diagnostics[names(result).index("backed-off")].message
    assert "saxpy_half_x8" not in result.source


@pytest.mark.parametrize(
    "new", ["if (i < n / 2)", 'if (i == 3) y[i] = __float2half(nanf("")); else if (i < n)', "if (i <= n)"]
)
def test_a_broken_scalar_entry_keeps_the_kernel(monkeypatch, new):
    sabotage(monkeypatch, "if (i < n)", new)
    result = validated(SAXPY, tolerance=1e6 if "nan" in new else 1e-2)
    assert (entry(result)["status"], entry(result)["validation"]["status"]) == ("kept", "failed")
    assert result.source == SAXPY


def test_half_arithmetic_that_overflows_backs_off_to_float():
    result = validated(elementwise("float t = x[i] * 6000; y[i] = t * t * 0.001f;"), arith="half")
    assert (entry(result)["half_arithmetic"], entry(result)["narrowed"]) == (False, ["x", "y"])
    assert entry(result)["validation"]["status"] == "passed"
    assert "backed-off" in names(result)


@pytest.mark.parametrize(
    ("body", "narrowed"),
    [
        ("y[i] = x[i] * 1e6f;", ["x"]),
        ("y[i] = x[i] * 1e-9f;", ["x"]),
        ("y[i] += x[i] * 1e-5f;", ["x"]),
        ("y[i] = sinf(3000 * x[i]);", ["y"]),
    ],
)
def test_a_buffer_that_fails_goes_back_to_float(body, narrowed):
    kernel = entry(validated(elementwise(body)))
    assert (kernel["narrowed"], kernel["validation"]["status"]) == (narrowed, "passed")


def test_the_tolerance_decides():
    result = validated(SAXPY, tolerance=1e-6)
    assert entry(result)["status"] == "kept"
    assert "more than 1e-06" in entry(result)["reason"]


def test_declared_ranges_are_what_is_tested():
    body = "y[i] = x[i + 1] - x[i];"
    assert entry(validated(elementwise(body)))["narrowed"] == ["x", "y"]
    assert (
        "x"
        not in entry(validated(elementwise(body, above="#pragma halfconv range(x, 1000, 1001)")))["narrowed"]
    )


def test_results_at_a_threshold_are_counted_and_said():
    result = validated(
        elementwise(
            "y[i] = floorf(x[i] * 4) == 3 || x[i] > 0.6251f ? 1.0f : -1.0f;",
            above="#pragma halfconv value(n, 60000)",
        )
    )
    assert entry(result)["validation"]["threshold_crossings"] > 0
    assert "threshold" in names(result)


@pytest.mark.parametrize(
    ("body", "advice", "hint"),
    [
        ("y[i] = x[(int)p[i]];", "size(x, ELEMENTS)", "size(x, n) range(p, 0, n - 1)"),
        ("y[i] = sqrtf(x[i] - 50) + p[i];", "range(x, LOW, HIGH)", "range(x, 51, 99)"),
        ("if (n == 12345) y[i] = x[i];", "value(n, NUMBER)", "value(n, 12345)"),
        ("if (x[i] > 50) y[i] = x[i];", "range(x, LOW, HIGH)", "range(x, 0, 99)"),
    ],
)
def test_inputs_that_cannot_be_derived_name_the_pragma_that_helps(body, advice, hint):
    parameters = "const float *p, const float *x, float *y, int n"
    result = validated(elementwise(body, parameters))
    assert (entry(result)["status"], entry(result)["validation"]["status"]) == ("converted", "skipped")
    assert advice in result.diagnostics[names(result).index("not-validated")].message
    hinted = validated(elementwise(body, parameters, f"#pragma halfconv {hint}"))
    assert entry(hinted)["validation"]["status"] == "passed"


@pytest.mark.parametrize(
    "body", ["while (n) y[i] += x[i];", "y[i] = x[i]; y[1L << 40] = 0;", "y[i] = x[i * i * i * i];"]
)
def test_an_original_that_hangs_or_crashes_does_not_stop_its_neighbour(body):
    result = validated(elementwise(body) + SAXPY)
    assert entry(result, "k")["validation"]["status"] == "skipped"
    assert entry(result, "saxpy")["validation"]["status"] == "passed"


@pytest.mark.sampled
@pytest.mark.parametrize(
    "source",
    [
        "#define T 48\n__global__ void k(float *y, int n) { int i = blockIdx.x * T + threadIdx.x; "
        "if (i < n) y[i] *= 2; }",
        f"__global__ void k(float *y, int w) "
        f"{{ {INDEX} y[(blockIdx.y * blockDim.y + threadIdx.y) * w + i] *= 2; }}",
        "__global__ void k(float *y, int n) { for (int c = threadIdx.x; c < n; c += 24) y[c] *= y[c]; }",
        elementwise("y[i] = x[i - 2] + x[i + 2];"),
        elementwise("float at = i * step; y[i] = x[(int)at];", "const float *x, float *y, float step, int n"),
        elementwise(
            "for (int k = 0; k < m; ++k) y[i] += w[k] * x[i + k];",
            "const float *x, float *y, int m, int n",
            "__constant__ float w[9];",
        ),
        elementwise(
            "if (i >= r && i < n - r) for (int d = -r; d <= r; ++d) y[i] += x[i + d];",
            "const float *x, float *y, int r, int n",
        ),
        elementwise("y[to[i]] = x[i];", "const float *x, const int *to, float *y, int n"),
        elementwise("y[i] = x[i / c] / x[n + i % c];", "const float *x, float *y, int c, int n"),
        elementwise("for (int s = 1; s < n; s *= 2) y[i] += x[s];"),
        elementwise(
            "if (mask[i] && on) y[i] = logf(x[i]);",
            "const float *x, const bool *mask, bool on, float *y, int n",
        ),
    ],
)
def test_inputs_are_derived_without_hints(source):
    result = validated(source, pack="always")
    assert entry(result)["validation"]["status"] == "passed", result.diagnostics
    assert entry(result)["width"] > 1 and "backed-off" not in names(result)


def test_comparison_counts_each_kind_of_loss():
    before = np.array([1, 1, 1, 1, 1, 5], np.float32)
    expected = np.array([2, 1e-9, 1e6, 1.0001, 3, 5], np.float32)
    actual = np.array([2, 0, np.inf, 1, np.nan, 5], np.float16)
    one = compare("y", before, expected, before.astype(np.float16), actual, is_read=True)
    assert (one.elements, one.new_nan, one.new_inf, one.flushed_to_zero, one.lost_updates) == (5, 1, 1, 1, 1)
    assert one.problem(tolerance=1e30)


def test_hints_come_from_the_nearest_configuration(tmp_path):
    (tmp_path / "halfconv.toml").write_text(
        '[kernels.saxpy]\nkeep = ["x"]\nvalue = { n = "N + 1" }\nrange = { y = [-2, 2] }\n'
    )
    kernel = entry(validated("#define N (7 * 11)\n" + SAXPY, path=tmp_path / "src" / "a.cu"))
    assert (kernel["narrowed"], kernel["validation"]["buffers"][0]["elements"]) == (["y"], 78)


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        ("size(x, n", "cannot read"),
        ("sise(x, n)", "unknown hint"),
        ("size(z, n)", "choose from x and y"),
        ("size(x, n +)", "not a C expression"),
        ("size(x, m)", "neither a scalar parameter"),
        ("range(x, 1)", "range(name, least, greatest)"),
        ("range(x, 2, 1)", "is empty"),
        ("value(n, 1 / 0)", "cannot work out"),
        ("value(n, n)", "has no value"),
        ("block(4096)", "not a possible block"),
        ("width(3)", "1, 2, 4 or 8"),
    ],
)
def test_a_bad_pragma_is_an_error_at_its_line(hint, cause):
    with pytest.raises(halfconv.Error, match=r"^source\.cu:2:1: error: .* \[bad-hint\]$") as caught:
        validated(f"\n#pragma halfconv {hint}\n{SAXPY}")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "text", ["[kernels.saxpy\n", "tolerance = 1\n", "[kernels.saxpy]\nsise = 1\n", "kernels = 3\n"]
)
def test_a_bad_configuration_is_an_error_in_that_file(tmp_path, text):
    (tmp_path / "halfconv.toml").write_text(text)
    with pytest.raises(halfconv.Error, match=rf"halfconv\.toml:{1 + ('sise' in text)}:"):
        convert(SAXPY, path=tmp_path / "a.cu")


def test_sentinels_do_not_hide_the_error_of_other_results():
    source = elementwise(
        "y[i] = i % 16 ? x[i + 1] - x[i] : -1e9f;", above="#pragma halfconv range(x, 100, 100.1)"
    )
    assert entry(validated(source))["validation"]["status"] == "failed"


def test_a_kernel_that_only_zeroes_some_elements_in_place_is_validated():
    result = convert(elementwise("y[i] = fmaxf(y[i], 0.0f);", "float *y, int n"), check=True)
    assert entry(result)["validation"]["status"] == "passed"
