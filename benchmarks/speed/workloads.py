"""A launch of each original on random data within its declared ranges.

Each takes a `side`, and its largest buffers hold about side * side elements. An odd side leaves ragged
ends and misaligned rows.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

Dim3 = tuple[int, int, int]


class Case(NamedTuple):
    grid: Dim3
    block: Dim3
    arguments: dict[str, Any]  # By name, in the kernel's order.


class Benchmark(NamedTuple):
    case: Callable[[int], Case]
    outputs: tuple[str, ...]
    bound: str  # What limits the float kernel on a GPU: "memory" or "arithmetic".
    sides: tuple[int, int]  # Those that are counted: a round one and an odd one.
    updates: bool  # Whether it reads its outputs too.
    timed_side: int | None  # Where the work grows faster than the data, so that the cache does not matter.


BENCHMARKS: dict[str, Benchmark] = {}
_LINE = (256, 1, 1)


def _benchmark(outputs, bound="memory", sides=(1024, 1001), updates=False, timed_side=None):
    def enter(build: Callable[..., Case]) -> None:
        @lru_cache(1)
        def case(side: int) -> Case:
            random = np.random.default_rng(side)

            def floats(count: int, low: float = -1, high: float = 1) -> np.ndarray:
                values = random.random(count, np.float32)
                values *= high - low
                values += low
                return values

            return build(side, floats)

        BENCHMARKS[build.__name__.rstrip("_")] = Benchmark(
            case, tuple(outputs.split()), bound, sides, updates, timed_side
        )

    return enter


def _covering(extents: tuple[int, ...], block: Dim3, /, **arguments: Any) -> Case:
    x, y, z = (-(-extent // size) for extent, size in zip((*extents, 1, 1), block, strict=False))
    return Case((x, y, z), block, arguments)


def _row_length(side: int) -> int:
    """Rows stay as long as a transformer's, and a larger side adds rows."""
    return min(side, 1001 if side % 2 else 1024)


@_benchmark("y", updates=True)
def saxpy(side, floats):
    n = side * side
    return _covering((n,), _LINE, n=n, a=1.7, x=floats(n), y=floats(n))


@_benchmark("out")
def gelu(side, floats):
    n = side * side
    return _covering((n,), _LINE, **{"in": floats(n, -5, 5)}, out=floats(n), n=n)


@_benchmark("next")
def stencil2d(side, floats):
    plates = {name: floats(side * side, 0, 100) for name in ("now", "next")}
    return _covering((side, side), (32, 8, 1), **plates, width=side, height=side, diffusion=0.2)


@_benchmark("call put", "arithmetic", (512, 501))
def black_scholes(side, floats):
    n = side * side
    prices = {name: floats(n, 5, 200) for name in ("call", "put", "spot", "strike")}
    return _covering((n,), _LINE, **prices, years=floats(n, 0.25, 10), rate=0.02, volatility=0.3, options=n)


@_benchmark("y", "arithmetic")
def polynomial(side, floats):
    n = side * side
    return _covering((n,), _LINE, x=floats(n), coefficients=floats(97), y=floats(n), n=n)


@_benchmark("y", sides=(2048, 2001))
def matvec(side, floats):
    return _covering((side,), _LINE, rows=side, cols=side, A=floats(side**2), x=floats(side), y=floats(side))


@_benchmark("C", "arithmetic", (1280, 1275), timed_side=4096)
def matmul(side, floats):
    k = side // 5 if 1024 < side < 2048 else side  # Enough tiles to fill a GPU, yet quick to count.
    matrices = {"A": floats(side * k), "B": floats(k * side), "C": floats(side * side)}
    return _covering((side, side), (16, 16, 1), m=side, n=side, k=k, **matrices)


@_benchmark("total", sides=(2048, 2001), updates=True)
def sum_(side, floats):
    n = side * side
    return _covering((n,), _LINE, x=floats(n, 0, 1), total=np.zeros(1, np.float32), n=n)


@_benchmark("out")
def softmax(side, floats):
    cols = _row_length(side)
    rows = side * side // cols
    return Case(
        (rows, 1, 1), _LINE, {"in": floats(rows * cols, -5, 5), "out": floats(rows * cols), "cols": cols}
    )


@_benchmark("out")
def layer_norm(side, floats):
    cols = _row_length(side)
    rows = side * side // cols
    buffers = {"out": floats(rows * cols), "in": floats(rows * cols, -4, 4)}
    buffers |= {"weight": floats(cols, -2, 2), "bias": floats(cols)}
    return _covering((rows * 32,), _LINE, **buffers, rows=rows, cols=cols)


@_benchmark("ax ay az", "arithmetic", (2048, 2001), timed_side=131_072)
def nbody(side, floats):
    places = {name: floats(side) for name in ("x", "y", "z")}
    pulls = {name: floats(side) for name in ("ax", "ay", "az")}
    return _covering((side,), _LINE, n=side, **places, mass=floats(side, 0.01, 0.1), **pulls)
