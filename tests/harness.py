"""Converts kernels and runs the emitted text on the CPU device.

For OpenCL, pass `language="opencl"` to `convert`, and take the fixture `opencl` or `each_opencl`.
The settings of a launch then include `offset=(x, y, z)`, `any_block=True` (a NULL local size) and `repeats`.
"""

from dataclasses import replace

import numpy as np
import pytest

import halfconv
from halfconv.attempt import Attempt

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
SAXPY = f"""\
__global__ void saxpy(int n, float a, const float *x, float *y) {{
  {INDEX}
  if (i < n) y[i] = a * x[i] + y[i];
}}
"""
OPENCL_SAXPY = """\
__kernel void saxpy(int n, float a, __global const float *x, __global float *y) {
  int i = get_global_id(0);
  if (i < n) y[i] = a * x[i] + y[i];
}
"""


def elementwise(body, parameters="const float *x, float *y, int n", above=""):
    """A kernel `k` that runs `body` for each `i` below `n`."""
    return f"{above}\n__global__ void k({parameters}) {{\n  {INDEX}\n  if (i >= n) return;\n  {body}\n}}\n"


def convert(source, **options):
    result = halfconv.convert(source, **{"device": "cpu", "check": False, **options})
    assert "halfconv has a bug" not in str(result.report)
    return result


def entry(result, name=None):
    (found,) = [kernel for kernel in result.report["kernels"] if name in (None, kernel["name"])]
    return found


def names(result):
    return [diagnostic.name for diagnostic in result.diagnostics]


def original(result):
    """The same result with every kernel kept, so that `run` runs the user's own text."""
    conversion = result._conversion
    kept = [Attempt(attempt.program, attempt.kernel, attempt.planner) for attempt in conversion.attempts]
    return replace(result, _conversion=replace(conversion, attempts=kept))


def launch(result, grid, block, *arguments, name=None, **settings):
    """Updates the arrays in place, and returns the device's outcome."""
    kernel = halfconv.load(result, entry(result, name)["name"], device="cpu")
    return kernel.run(grid, block, arguments, **settings)


def run(result, grid, block, *arguments, name=None, **settings):
    """The arrays after a launch on copies of them."""
    copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
    launch(result, grid, block, *copies, name=name, **settings)
    return [value for value in copies if isinstance(value, np.ndarray)]


def uniform(count, low=-1.0, high=1.0, seed=0):
    """Values that half holds exactly, so that any error is the kernel's."""
    return np.random.default_rng(seed).uniform(low, high, count).astype(np.float16).astype(np.float32)


def blocks(count, size):
    return -(-count // size)


def relative_l2(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def mostly_slow(values, quick):
    """As parameters, of which `make test` runs only those that are `quick`."""
    return [one if one in quick else pytest.param(one, marks=pytest.mark.slow) for one in values]
