"""Measures each approximation of --fast-math over every half, and prints the table of docs/fast-math.md.

    python benchmarks/approximations.py [cpu|gpu]

The CPU device rounds each approximate instruction correctly, so it shows only what the helpers add. The
worst case adds, at each input, what the PTX ISA allows those instructions. A GPU must stay within that.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfconv.devices.interface import Address, Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.devices.select import open_device
from halfconv.emit.helpers import helper_block, read_sections
from halfconv.ir.types import HALF

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
DIVIDENDS = np.array([1, -3, 7, 0, 6e-8, 6.2e-5, 0.1, 0.999, 1.001, -1.999, 255, 3001, 65504], np.float16)
TOTALS = np.array([1, 3, 7, 4e-4, 0.1, 0.999, 1.001, 1.999, 255, 3001, 65504], np.float16)
BLOCK = 256

# The PTX ISA's bounds. They are relative but for the sine, the half tanh, and the logarithm near 1.
ULP = 2.0**-23
EX2, RCP, DIV, SQRT, RSQRT, TANH = 2.5 * ULP, ULP, 2 * ULP, 2.0**-23, 2.0**-22.9, 2.0**-11
LG2, SIN, HALF_EX2, HALF_TANH = 2.0**-22, 2.0**-20.5, 2.0**-9.9, 2.0**-10.987
HALF_ULP = 2.0**-10

_erfc = np.vectorize(math.erfc)


def _normcdf(x):
    return _erfc(-x / math.sqrt(2)) / 2


def _of_log2(x):
    return LG2 * np.where((x > 0.5) & (x < 2), 1, np.abs(np.log2(x)))


def _relative(bound: float):
    return lambda x, exact: bound * np.abs(exact)


def _absolute(bound: float):
    return lambda x, exact: bound


class Form(NamedTuple):
    title: str
    code: str  # Of floats `x` and `y`, or in half of pairs.
    exact: Callable[..., np.ndarray]
    allowance: Callable[..., np.ndarray | float]  # The absolute error that the hardware may add.
    is_relative: bool = True
    domain: tuple[float, float] = (-math.inf, math.inf)  # Of the magnitude of `x`.
    others: np.ndarray | None = None  # The values of `y`.


IN_FLOAT = (
    Form("`expf(x)`", "fast_exp2(1.442695f * x)", np.exp, _relative(EX2)),
    Form("`exp2f(x)`", "fast_exp2(x)", np.exp2, _relative(EX2)),
    Form("`exp2f(x)`, keeping subnormals", "fast_exp2_full(x)", np.exp2, _relative(EX2)),
    Form("`logf(x)` of data", "0.6931472f * fast_log2(x)", np.log, lambda x, _: math.log(2) * _of_log2(x)),
    Form(
        "`logf(x)` otherwise",
        "0.6931472f * fast_log2_near_1(x)",
        np.log,
        lambda x, _: math.log(2) * _of_log2(x) * (np.abs(x - 1) >= 2**-6),
    ),
    Form("`y / x`", "y * fast_rcp(x)", lambda x, y: y / x, _relative(RCP), others=DIVIDENDS),
    Form("`y / x`, any divisor", "fast_divide(y, x)", lambda x, y: y / x, _relative(DIV), others=DIVIDENDS),
    Form("`y / x`, any shared divisor", "divided(y, x)", lambda x, y: y / x, _absolute(0), others=DIVIDENDS),
    Form("`sqrtf(x)`", "fast_sqrt(x)", np.sqrt, _relative(SQRT)),
    Form("`sqrtf(x)`, keeping subnormals", "fast_sqrt_full(x)", np.sqrt, _relative(SQRT)),
    Form("`rsqrtf(x)`", "fast_rsqrt(x)", lambda x: 1 / np.sqrt(x), _relative(RSQRT)),
    Form(
        "`powf(x, 2.2f)`",
        "fast_exp2_full(2.2f * __log2f(fabsf(x)))",
        lambda x: np.abs(x) ** float(np.float32(2.2)),
        lambda x, exact: exact * (EX2 + 2.2 * math.log(2) * _of_log2(np.abs(x))),
    ),
    Form("`sinf(x)`", "fast_sin(x)", np.sin, _absolute(SIN), is_relative=False),
    Form("`cosf(x)`", "fast_cos(x)", np.cos, _absolute(SIN), is_relative=False),
    Form("`tanhf(x)`", "fast_tanh(x)", np.tanh, _relative(TANH)),
    Form(
        "`1 + tanhf(x)`",
        "2.0f * fast_rcp(1.0f + fast_exp2(-2.88539f * x))",
        lambda x: 2 / (1 + np.exp(-2 * x)),
        _relative(EX2 + RCP),
        domain=(0, 43),
    ),
    Form("`normcdff(x)`", "fast_normcdf(x)", _normcdf, _relative(EX2), domain=(0, 7)),
    Form("`normcdff(x)`", "fast_normcdf_above(-x)", _normcdf, _relative(EX2), is_relative=False),
)
IN_HALF = (
    Form("`exp2f(x)`", "half_exp2(x)", np.exp2, _relative(HALF_EX2)),
    Form("`expf(x)`", "half_exp2(__hmul2_rn(x, both(1.442695f)))", np.exp, _relative(HALF_EX2)),
    Form("`tanhf(x)`", "half_tanh(x)", np.tanh, _absolute(HALF_TANH), is_relative=False),
    Form(
        "`normcdff(x)`",
        "__hfma2(half_erf(x), both(0.5f), both(0.5f))",
        _normcdf,
        _absolute(HALF_TANH / 2 + HALF_ULP / 4),  # The sum may then round the other way.
        is_relative=False,
    ),
    Form(
        "`y / x`",
        "__hmul2_rn(y, h2rcp(x))",
        lambda x, y: y / x,
        _relative(RCP),
        True,
        (2**-14, 2**14),
        DIVIDENDS,
    ),
    Form(
        "`x / total`",
        "__hmul2_rn(__hmul2_rn(x, root(y)), root(y))",
        lambda x, y: x / y,
        _relative(2 * RSQRT),
        domain=(2**-14, math.inf),
        others=TOTALS,
    ),
)

_PRELUDE = """\
using namespace halfconv;
__device__ __half2 both(float value) { return __half2(half_constant(value), half_constant(value)); }
__device__ __half2 root(__half2 total) { return __float2half2_rn(fast_rsqrt(__low2float(total))); }
"""
_KERNEL = """\
extern "C" __global__ void form_{number}(const __half *first, const __half *second, float *results) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const auto x = {widen}(first[i]), y = {widen}(second[i]);
  results[i] = {result}({code});
}}
"""


class Measured(NamedTuple):
    title: str
    format: str
    error: float  # The greatest that was seen.
    worst_case: float  # The greatest with the hardware's allowance added.
    mismatches: int  # The inputs at which one side alone is a NaN, or an infinite input went wrong.


def measure(device: str) -> list[Measured]:
    """To judge a GPU, compare its `error` with the CPU device's `worst_case`."""
    forms = [(form, "float") for form in IN_FLOAT] + [(form, "half") for form in IN_HALF]
    spellings = {"float": ("__half2float", "float"), "half": ("__half2half2", "__high2float")}
    kernels = (
        _KERNEL.format(number=number, code=form.code, widen=spellings[name][0], result=spellings[name][1])
        for number, (form, name) in enumerate(forms)
    )
    helpers = helper_block(read_sections("kernel_helpers/0_approximations.cuh"), HALF, hide_half=False)
    ptx, found = compile_ptx(helpers + _PRELUDE + "".join(kernels)).ptx, []
    for number, (form, name) in enumerate(forms):
        others = np.zeros(1, np.float16) if form.others is None else form.others
        x, y = np.tile(HALVES, len(others)), np.repeat(others, len(HALVES))
        geometry = (len(x) // BLOCK, 1, 1), (BLOCK, 1, 1)
        buffers = x, y, np.zeros(len(x), np.float32)
        launch = Launch(ptx, f"form_{number}", *geometry, tuple(map(Address, range(3))), buffers)
        with np.errstate(all="ignore"):
            results = open_device(device).run(launch).buffers[2]
            found.append(_judged(form, name, x.astype(np.float64), y.astype(np.float64), results))
    return found


def _judged(form: Form, name: str, x: np.ndarray, y: np.ndarray, results: np.ndarray) -> Measured:
    """An error below the format's normal range counts against its least normal value."""
    limits = np.finfo(np.float16 if name == "half" else np.float32)
    exact = form.exact(x) if form.others is None else form.exact(x, y)
    in_domain = ~((np.abs(x) < form.domain[0]) | (np.abs(x) > form.domain[1]))
    is_special = (np.isnan(exact) | np.isnan(results) | np.isinf(exact)) & in_domain
    mismatches = is_special & (results != exact) & ~(np.isnan(exact) & np.isnan(results))
    # A result within 1% of the format's ends may round past them.
    is_flushed = (np.abs(exact) < 1.01 * limits.tiny) & (name == "float" and form.is_relative)
    counted = in_domain & (np.abs(exact) < 0.99 * float(limits.max)) & ~is_special & ~is_flushed
    scale = np.maximum(np.abs(exact), limits.tiny) if form.is_relative else 1
    errors = np.abs(results - exact)
    worst = errors + np.nan_to_num(form.allowance(x, exact))
    error, worst_case = (float((one / scale)[counted].max()) for one in (errors, worst))
    return Measured(_title(form), name, error, worst_case, int(mismatches.sum()))


def _title(form: Form) -> str:
    low, high = form.domain
    limits = [f"from {low:.2g}"] * (low > 0) + [f"to {high:g}"] * (high < math.inf)
    span = f" for magnitudes {' '.join(limits)}" * bool(limits)
    return f"{form.title}{span} | {'relative' if form.is_relative else 'absolute'}"


def table(measured: list[Measured]) -> str:
    lines = ["| in | form | error | measured | worst case |", "|---|---|---|---|---|"]
    lines += [f"| {one.format} | {one.title} | {one.error:.1e} | {one.worst_case:.1e} |" for one in measured]
    return "\n".join(lines)


def excesses(measured: list[Measured], on_cpu: list[Measured]) -> list[str]:
    """The forms in which a device goes beyond the documented worst case."""
    pairs = zip(measured, on_cpu, strict=True)
    return [seen.title for seen, model in pairs if seen.mismatches or seen.error > model.worst_case]


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    measured = measure(device)
    print(table(measured))
    if wrong := excesses(measured, measured if device == "cpu" else measure("cpu")):
        sys.exit(f"beyond the worst case: {', '.join(wrong)}")
