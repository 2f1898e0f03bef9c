"""A launch on random data for each kernel in this folder, shared by the tests and the benchmarks.

Each takes a `side`, and its largest buffers hold about side * side elements. An odd side leaves ragged
ends and misaligned rows; a multiple of 256 leaves none.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Dim3 = tuple[int, int, int]


class Case(NamedTuple):
    grid: Dim3
    block: Dim3
    arguments: dict[str, Any]  # By name, in the kernel's order.


WORKLOADS: dict[str, Callable[[int], Case]] = {}
_LINE, _TILE, _BRICK = (256, 1, 1), (32, 8, 1), (32, 4, 2)


def _workload(build: Callable[[int, "_Data"], Case]) -> None:
    WORKLOADS[build.__name__] = lambda side: build(side, _Data(side))


class _Data:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def floats(self, *shape: int, low: float = -1, high: float = 1) -> np.ndarray:
        """Outputs are filled too, so that an element that was not written shows."""
        values = self.random.random(shape, np.float32)
        values *= high - low
        values += low
        return values


def _covering(extents: tuple[int, ...], block: Dim3, /, **arguments: Any) -> Case:
    x, y, z = (-(-extent // size) for extent, size in zip((*extents, 1, 1), block, strict=False))
    return Case((x, y, z), block, arguments)


@_workload
def saxpy(side, data):
    n = side * side
    return _covering((n,), _LINE, n=n, a=1.7, x=data.floats(n), y=data.floats(n))


@_workload
def blend(side, data):
    count = side * side
    out, back, front = (data.floats(count, low=0) for _ in range(3))
    return _covering((count // 2,), _LINE, out=out, back=back, front=front, opacity=0.3, count=count)


@_workload
def gelu(side, data):
    n = side * side
    return _covering((n,), _LINE, **{"in": data.floats(n, low=-5, high=5)}, out=data.floats(n), n=n)


@_workload
def black_scholes(side, data):
    n = side * side
    prices = {name: data.floats(n, low=5, high=200) for name in ("call", "put", "spot", "strike")}
    years = data.floats(n, low=0.25, high=10)
    return _covering((n,), _LINE, **prices, years=years, rate=0.02, volatility=0.3, options=n)


@_workload
def horner(side, data):
    n = side * side
    return _covering((n,), _LINE, x=data.floats(n), y=data.floats(n), n=n)


@_workload
def stencil2d(side, data):
    width, height = side, side + 2
    plates = {name: data.floats(height, width, low=0, high=100) for name in ("now", "next")}
    return _covering((width, height), _TILE, **plates, width=width, height=height, diffusion=0.2)


@_workload
def stencil3d(side, data):
    nx, ny = side, math.isqrt(side)
    nz = side // ny + 2
    fields = {name: data.floats(nz, ny, nx) for name in ("out", "u", "source")}
    return _covering((nx, ny, nz), _BRICK, **fields, nx=nx, ny=ny, nz=nz, h2=0.01)


@_workload
def sobel(side, data):
    width, height = side, side + 2
    images = {name: data.floats(height, width, low=0) for name in ("image", "edges")}
    return _covering((width, height), _TILE, **images, width=width, height=height)


@_workload
def matmul(side, data):
    m, n, k = side + 2, side, 45
    matrices = {"A": data.floats(m, k), "B": data.floats(k, n), "C": data.floats(m, n)}
    return _covering((n, m), _TILE, m=m, n=n, k=k, **matrices)


@_workload
def matvec_columns(side, data):
    rows, cols = 19, side * side // 2
    operands = {"A": data.floats(rows, cols), "x": data.floats(rows), "y": data.floats(cols)}
    return _covering((cols,), _LINE, rows=rows, cols=cols, **operands)


@_workload
def spmv_csr(side, data):
    """A band matrix with up to 16 entries in a row, and some rows empty."""
    rows = side * side // 8
    lengths = data.random.integers(0, 17, rows)
    row_start = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    diagonal = np.repeat(np.arange(rows, dtype=np.int32), lengths)
    column = (diagonal + data.random.integers(-500, 500, diagonal.size, np.int32)) % rows
    floats = {"value": data.floats(column.size), "x": data.floats(rows), "y": data.floats(rows)}
    return _covering((rows,), _LINE, rows=rows, row_start=row_start, column=column, **floats)


@_workload
def embedding(side, data):
    tokens, dim, words = side + 2, side, side // 2
    ids = data.random.integers(1, words, tokens, np.int32)
    ids[::10] = 0
    floats = {"out": data.floats(tokens, dim), "table": data.floats(words, dim)}
    return _covering((dim, tokens), _TILE, **floats, ids=ids, tokens=tokens, dim=dim, scale=22.6)


@_workload
def adam(side, data):
    n = side * side
    state = {
        "weight": data.floats(n),
        "momentum": data.floats(n, low=-1e-3, high=1e-3),
        "variance": data.floats(n, low=1e-8, high=1e-6),
        "gradient": data.floats(n, low=-1e-3, high=1e-3),
    }
    return _covering((n,), _LINE, **state, step_size=1e-3, n=n)


@_workload
def mandelbrot(side, data):
    width, height = side, side + 2
    view = {"left": -2.0, "top": -1.25, "span": 2.5}
    shade = data.floats(height, width)
    return _covering((width, height), _TILE, shade=shade, width=width, height=height, **view)


@_workload
def bias_leaky_relu(side, data):
    batch, features = side + 2, side
    floats = {"activations": data.floats(batch, features), "bias": data.floats(features)}
    return _covering((features, batch), _LINE, **floats, batch=batch, features=features)


@_workload
def nbody(side, data):
    n, massive = side * side, 21
    positions = {name: data.floats(n) for name in ("x", "y", "z")}
    pulls = {name: data.floats(n) for name in ("ax", "ay", "az")}
    return _covering(
        (n,), _LINE, n=n, massive=massive, **positions, mass=data.floats(massive, low=0), **pulls
    )
