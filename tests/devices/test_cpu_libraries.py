"""What cuda_fp16.h, cuda_bf16.h and the maths library expand into, against NumPy."""

import math

import numpy as np
import pytest
from devices.ptx_harness import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    HALF,
    assert_same,
    awkward,
    evaluate,
    every,
    ulps_apart,
    wide,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
narrow = pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
architectures = pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])

EXACT = {"ceil": np.ceil, "floor": np.floor, "trunc": np.trunc, "rint": np.rint}
APPROXIMATE = {
    **{"sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "rcp": lambda x: 1 / x},
    **{"log": np.log, "log2": np.log2, "log10": np.log10, "sin": np.sin, "cos": np.cos},
    **{"exp": np.exp, "exp2": np.exp2, "exp10": lambda x: 10.0**x, "tanh": np.tanh, "tanh_approx": np.tanh},
}
RELATIONS = {
    **{"eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


@pytest.mark.sampled
@narrow
@pytest.mark.parametrize(("arch", "lanes"), [("sm_75", 1), ("sm_80", 2), ("sm_90", 1), ("sm_120", 2)])
def test_unary_functions_of_every_number(dtype, arch, lanes):
    a, prefix, suffix = every(dtype), "h2" if lanes == 2 else "h", "2" if lanes == 2 else ""
    exact = {f"{prefix}{name}(a)": function for name, function in EXACT.items()}
    exact |= {f"__habs{suffix}(a)": np.abs, f"__hneg{suffix}(a)": np.negative}
    approximate = {f"{prefix}{name}(a)": function for name, function in APPROXIMATE.items()}
    got = evaluate([*exact, *approximate], dtype, a, arch=arch, lanes=lanes)
    for text, function in exact.items():
        assert_same(got[text], function(wide(a)), text)
    for text, function in approximate.items():  # The headers correct for a GPU's errors, which we lack.
        assert ulps_apart(got[text], function(wide(a)).astype(dtype)) <= 1, text


@narrow
@architectures
def test_arithmetic(dtype, arch):
    a, b = awkward(dtype, 2)
    x, y = wide(a), wide(b)

    def saturated(values):
        return np.where(values > 0, np.minimum(values, 1), 0)

    either_nan = np.isnan(x) | np.isnan(y)
    larger = np.where(x == y, np.where(np.signbit(x), y, x), np.fmax(x, y))
    smaller = np.where(x == y, np.where(np.signbit(x), x, y), np.fmin(x, y))
    cases = {
        **{"__hadd@(a, b)": x + y, "__hsub@(a, b)": x - y, "__hmul@(a, b)": x * y},
        **{"__hadd@_rn(a, b)": x + y, "__hsub@_rn(a, b)": x - y, "__hmul@_rn(a, b)": x * y},
        **{"__hadd@_sat(a, b)": saturated(x + y), "__hmul@_sat(a, b)": saturated(x * y)},
        **{"__hmax@(a, b)": larger, "__hmax@_nan(a, b)": np.where(either_nan, np.nan, larger)},
        **{"__hmin@(a, b)": smaller, "__hmin@_nan(a, b)": np.where(either_nan, np.nan, smaller)},
    }
    if (dtype, arch) == (BFLOAT, "sm_75"):  # The header's substitute takes the first of two zeros.
        cases["__hmax@_nan(a, b)"] = np.where(x == y, x, cases["__hmax@_nan(a, b)"])
        cases["__hmin@_nan(a, b)"] = np.where(x == y, x, cases["__hmin@_nan(a, b)"])
    for lanes, suffix in ((1, ""), (2, "2")):
        texts = {text.replace("@", suffix): expected for text, expected in cases.items()}
        got = evaluate([*texts, "a / b"], dtype, a, b, arch=arch, lanes=lanes)
        for text, expected in texts.items():
            assert_same(got[text], expected, text)
        assert ulps_apart(got["a / b"], (x / y).astype(dtype)) <= 1


@narrow
@architectures
def test_comparisons(dtype, arch):
    a, b = awkward(dtype, 2)
    x, y = wide(a), wide(b)
    truths = {name: relation(x, y) for name, relation in RELATIONS.items()}
    truths |= {f"{name}u": truth | np.isnan(x) | np.isnan(y) for name, truth in truths.items()}
    scalar = evaluate([f"__h{name}(a, b)" for name in truths], np.int32, a, b, arch=arch)
    ones = evaluate([f"__h{name}2(a, b)" for name in truths], dtype, a, b, arch=arch, lanes=2)
    texts = [text for name in truths for text in (f"__h{name}2_mask(a, b)", f"__hb{name}2(a, b)")]
    masks = evaluate(texts, np.uint16, a, b, arch=arch, lanes=2)
    for name, truth in truths.items():
        assert_same(scalar[f"__h{name}(a, b)"], truth, name)
        assert_same(ones[f"__h{name}2(a, b)"], truth, name)
        assert_same(masks[f"__h{name}2_mask(a, b)"], truth * 0xFFFF, name)
        assert_same(masks[f"__hb{name}2(a, b)"].view("u4"), truth[::2] & truth[1::2], name)


@narrow
@architectures
def test_conversions(dtype, arch):
    name, a = "half" if dtype == HALF else "bfloat16", every(dtype)
    x = np.nan_to_num(wide(a))
    whole = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
    cases = {
        f"__{name}2{target}_{mode}(a)": np.clip(function(x), np.iinfo(limits).min, np.iinfo(limits).max)
        for target, limits in {"short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}.items()
        for mode, function in whole.items()
    }
    cases[f"__{name}2char_rz(a)"] = np.clip(np.trunc(x), -128, 127)
    for text, got in evaluate(cases, np.int64, a, arch=arch).items():
        assert_same(got, cases[text], text)
    integers = np.arange(-70000, 70000, 7, dtype=np.int32)
    texts = [f"__int2{name}_rn(a)", f"__ll2{name}_rn(a)", f"__float2{name}(a)", f"__double2{name}(a)"]
    for text, got in evaluate(texts, dtype, integers, arch=arch).items():
        assert_same(got, integers.astype(FLOAT), text)


# The reference, and the error in ulps that CUDA's programming guide allows: in float, then in double.
LIBRARY = {
    **{"exp(a)": (np.exp, 2, 1), "exp2(a)": (np.exp2, 2, 1), "expm1(a)": (np.expm1, 1, 1)},
    **{"log(a)": (np.log, 1, 1), "log2(a)": (np.log2, 1, 1), "log10(a)": (np.log10, 2, 1)},
    **{
        "log1p(a)": (np.log1p, 1, 1),
        "cbrt(a)": (np.cbrt, 1, 1),
        "sqrt(a)": (lambda x: np.sqrt(x.astype(DOUBLE)), 0, 0),
    },
    **{"sin(a)": (np.sin, 2, 2), "cos(a)": (np.cos, 2, 2), "tan(a)": (np.tan, 4, 2)},
    **{"asin(a)": (np.arcsin, 2, 2), "acos(a)": (np.arccos, 2, 2), "atan(a)": (np.arctan, 2, 2)},
    **{"sinh(a)": (np.sinh, 3, 2), "cosh(a)": (np.cosh, 2, 1), "tanh(a)": (np.tanh, 2, 1)},
    **{"asinh(a)": (np.arcsinh, 3, 3), "acosh(a)": (np.arccosh, 4, 3), "atanh(a)": (np.arctanh, 3, 2)},
    **{"pow(a, b)": (np.power, 4, 2), "atan2(a, b)": (np.arctan2, 3, 2), "hypot(a, b)": (np.hypot, 3, 2)},
    **{"fmod(a, b)": (np.fmod, 0, 0), "rsqrt(a)": (lambda x: 1 / np.sqrt(x), 2, 1)},
    **{"erf(a)": (lambda x: np.vectorize(math.erf)(x.astype(DOUBLE)), 2, 2), "rint(a)": (np.rint, 0, 0)},
}


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE], ids=str)
def test_maths_library_keeps_its_error_bounds(dtype):
    a, b = awkward(dtype, 2, 3000)
    for text, got in evaluate(LIBRARY, dtype, a, b).items():
        function, *bounds = LIBRARY[text]
        inputs = [array.astype(np.longdouble) for array in (a, b)[: 1 + ("b)" in text)]]
        assert ulps_apart(got, function(*inputs).astype(dtype)) <= bounds[dtype == DOUBLE], text


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE], ids=str)
@pytest.mark.parametrize("options", [(), ("--use_fast_math",)], ids=["precise", "fast"])
def test_the_rest_of_the_maths_library_satisfies_identities(dtype, options):
    a = np.linspace(0.1, 0.9, 50).astype(dtype)
    zeros = [
        "erf(erfinv(a)) - a",
        "erfc(erfcinv(a)) - a",
        "normcdf(normcdfinv(a)) - a",
        "log(tgamma(a)) - lgamma(a)",
        "sinpi(a) * sinpi(a) + cospi(a) * cospi(a) - 1",
        "j1(a) * y0(a) - j0(a) * y1(a) - 2 / (3.141592653589793 * a)",
        "ldexp(a, 3 - ilogb(a)) / 8 - scalbn(a, -(int)logb(a))",
        "remainder(a + 4, decltype(a)(2)) - a",
        "log10(exp10(a)) - a + llround(a) - round(a)",
    ]
    for text, got in evaluate(zeros, dtype, a, options=options).items():
        assert np.abs(got).max() < (1e-5 if dtype == FLOAT else 1e-13), text
