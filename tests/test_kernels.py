"""Every kernel in kernels/ converts, validates, and agrees with NumPy in double precision."""

import math
import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import halfconv

KERNELS = Path(__file__).parents[1] / "kernels"
NAMES = sorted(path.stem for path in KERNELS.glob("*.cu"))
WORKLOADS = runpy.run_path(str(KERNELS / "workloads.py"))["WORKLOADS"]
TOLERANCE = 1e-2  # halfconv's default.
SMALL_SIDE, LARGE_SIDE = 37, 371  # Launchers pick the scalar entry for one, and the packed for the other.
NOT_PACKED = {"sobel", "spmv_csr"}

# Each takes the kernel's arguments, and gives the buffers that it writes.
REFERENCES = {}


def reference(function):
    REFERENCES[function.__name__] = function


@reference
def saxpy(v):
    return {"y": v.a * v.x + v.y}


@reference
def blend(v):
    return {"out": v.back + v.opacity * (v.front - v.back)}


@reference
def gelu(v):
    x = getattr(v, "in")
    return {"out": x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))}


@reference
def black_scholes(v):
    normal = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    discounted, spread = v.strike * np.exp(-v.rate * v.years), v.volatility * np.sqrt(v.years)
    middle = np.log(v.spot / discounted) / spread
    call = v.spot * normal(middle + spread / 2) - discounted * normal(middle - spread / 2)
    return {"call": call, "put": call - v.spot + discounted}


@reference
def horner(v):
    return {"y": sum(v.x**power / math.factorial(power) for power in range(6))}


def neighbours(field):
    return sum(np.roll(field, step, axis) for axis in range(field.ndim) for step in (-1, 1))


def with_interior(border, interior):
    inside, result = (slice(1, -1),) * border.ndim, border.copy()
    result[inside] = interior[inside]
    return result


@reference
def stencil2d(v):
    return {"next": with_interior(v.next, v.now + v.diffusion * (neighbours(v.now) - 4 * v.now))}


@reference
def stencil3d(v):
    return {"out": with_interior(v.out, (neighbours(v.u) + v.h2 * v.source) / 6)}


@reference
def sobel(v):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(v.image, 1, "edge"), (3, 3))
    mask = np.outer([1, 2, 1], [-1, 0, 1])
    return {"edges": np.hypot(np.tensordot(windows, mask), np.tensordot(windows, mask.T))}


@reference
def matmul(v):
    return {"C": v.A @ v.B}


@reference
def matvec_columns(v):
    return {"y": v.y + v.x @ v.A}


@reference
def spmv_csr(v):
    row = np.repeat(np.arange(v.rows), np.diff(v.row_start))
    return {"y": np.bincount(row, v.value * v.x[v.column], v.rows)}


@reference
def embedding(v):
    return {"out": v.scale * v.table[v.ids] * (v.ids != 0)[:, None]}


@reference
def adam(v):
    momentum, variance = 0.9 * v.momentum + 0.1 * v.gradient, 0.999 * v.variance + 0.001 * v.gradient**2
    weight = v.weight - v.step_size * momentum / (np.sqrt(variance) + 1e-8)
    return {"weight": weight, "momentum": momentum, "variance": variance}


@reference
def mandelbrot(v):
    y, x = np.indices(v.shade.shape) * v.span / v.width
    z = c = v.left + x + 1j * (v.top + y)
    nearest = np.full(c.shape, 2.0)
    for _ in range(48):
        nearest = np.minimum(nearest, abs(z))
        z = np.where(abs(z) > 2, z, z * z + c)
    return {"shade": nearest}


@reference
def bias_leaky_relu(v):
    biased = v.activations + v.bias
    return {"activations": np.maximum(biased, 0.1 * biased)}


@reference
def nbody(v):
    positions = np.stack([v.x, v.y, v.z])
    offsets = positions[:, None, : v.massive] - positions[:, :, None]
    pulls = offsets * v.mass / ((offsets**2).sum(axis=0) + 0.01) ** 1.5
    return dict(zip(("ax", "ay", "az"), pulls.sum(axis=2), strict=True))


@cache
def converted(name):
    path = KERNELS / f"{name}.cu"
    return halfconv.convert(path.read_text(), path=path, device="cpu")


def test_every_kernel_has_a_workload_and_a_reference():
    assert sorted(WORKLOADS) == sorted(REFERENCES) == NAMES


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_converts_and_validates(name):
    result = converted(name)
    (kernel,) = result.report["kernels"]
    warnings = [one.name for one in result.diagnostics if one.severity != "note"]
    assert warnings == ["no-gain"] * (name == "mandelbrot")  # Its loop must stay in float.
    assert (kernel["name"], kernel["status"], kernel["validation"]["status"]) == (name, "converted", "passed")
    assert any("__half" in parameter["type"] for parameter in kernel["params"])
    assert kernel["width"] > 1 or name in NOT_PACKED


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("side", [SMALL_SIDE, LARGE_SIDE])
def test_agrees_with_numpy(name, side):
    grid, block, arguments = WORKLOADS[name](side)
    arrays = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
    before = {key: array.astype(float) for key, array in arrays.items() if array.dtype == np.float32}
    expected = REFERENCES[name](SimpleNamespace(**arguments | before))

    kernel = halfconv.load(converted(name), name, device="cpu")
    outcome = kernel.run(grid, block, list(arguments.values()), count=True)

    (report,) = converted(name).report["kernels"]
    if not report["mapped_entry"]:  # A mapping has its own number of threads, and its own least size.
        was_packed = outcome.counts.threads < math.prod(grid + block)
        assert was_packed == (side == LARGE_SIDE and report["width"] > 1)
    elif side == LARGE_SIDE:
        taken = kernel._launch(grid, block, [*arguments.values()], {})[0].entry
        assert any(report[key] in taken for key in ("mapped_entry", "fallback_entry") if report[key])
    for key, old in before.items():
        if key not in expected:
            np.testing.assert_array_equal(arrays[key], old, err_msg=key)
            continue
        # Against the change too, where that is the smaller: a step that went missing must not pass.
        error = arrays[key] - expected[key]
        scale = min(np.linalg.norm(expected[key]), np.linalg.norm(expected[key] - old))
        assert np.linalg.norm(error) <= TOLERANCE * scale, key
        # A norm would hide one wrong element at a ragged end.
        assert np.abs(error).max() <= TOLERANCE * np.abs(expected[key]).max(), key
