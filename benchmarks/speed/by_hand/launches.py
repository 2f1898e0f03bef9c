"""How the kernels are launched. `NAME.cu` here holds the three that rival `originals/NAME.cu`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """It takes the original's parameters, in order."""

    name: str  # With any template arguments.
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


class Rivals(NamedTuple):
    tuned: Entry  # Float, optimised as the baseline is.
    naive: Entry  # The original with its types changed to half.
    baseline: Entry
    stay_float: tuple[str, ...] = ()  # The buffers that the last two take as float.


# From the original's grid, its block and its arguments by name.
RIVALS: dict[str, Callable[[Any, Any, Mapping[str, Any]], Rivals]] = {}

_PER_PACK = {"float": 4, "half": 8}  # Elements in 16 bytes.
_THREADS = 256
_LONGEST_HELD_ROW = 2048  # A longer one does not fit in a warp's registers.


def _rivals(stay_float: tuple[str, ...] = ()):
    """Enters a launcher of the fast kernel for one type. Where it declines, the naive kernel runs."""

    def enter(fast: Callable[..., Entry | None]) -> None:
        def rivals(grid: Any, block: Any, arguments: Mapping[str, Any]) -> Rivals:
            tuned, baseline = (
                fast(kind, grid=grid, **arguments) or Entry(f"naive<{kind}>", grid, block)
                for kind in _PER_PACK
            )
            return Rivals(tuned, Entry("naive<half>", grid, block), baseline, stay_float)

        RIVALS[fast.__name__.removeprefix("_")] = rivals

    return enter


def _blocks(count: int, each: int) -> int:
    return max(-(-count // each), 1)


def _line(blocks: int, *template: object, threads: int = _THREADS) -> Entry:
    return Entry(f"fast<{', '.join(map(str, template)).lower()}>", (blocks, 1, 1), (threads, 1, 1))


def _stream(kind: str, n: int, packs: int) -> Entry:
    return _line(_blocks(n, _THREADS * packs * _PER_PACK[kind]), kind)


def _held_rows(kind: str, rows: int, cols: int, warps: int) -> Entry | None:
    if cols > _LONGEST_HELD_ROW:
        return None
    packs, loose = divmod(cols, _PER_PACK[kind])
    return _line(_blocks(rows, warps), kind, _blocks(packs, 32), loose == 0, threads=32 * warps)


@_rivals()
def _saxpy(kind, n, **_):
    return _stream(kind, n, 1)


@_rivals()
def _gelu(kind, n, **_):
    return _stream(kind, n, 2)


@_rivals()
def _black_scholes(kind, options, **_):
    return _stream(kind, options, 1)


@_rivals()
def _polynomial(kind, n, **_):
    return _stream(kind, n, 4)


@_rivals(stay_float=("total",))
def _sum(kind, n, **_):
    return _stream(kind, n, 16)


@_rivals()
def _stencil2d(kind, width, height, **_):
    if width < 16:
        return None
    pack = _PER_PACK[kind]
    skew = (width + pack // 2) % pack - pack // 2
    pitch = width - skew
    grid = _blocks(pitch, 32 * pack), _blocks(width * (height - 1), 32 * pitch), 1
    return Entry(f"fast<{kind}, {skew}>", grid, (32, 4, 1))


@_rivals()
def _matvec(kind, rows, cols, **_):
    return _line(_blocks(rows, 32), kind, cols % _PER_PACK[kind] == 0)


@_rivals()
def _softmax(kind, grid, cols, **_):
    # The kernel is not told how many rows there are, so the warps of a block must divide them.
    rows = grid[0]
    return _held_rows(kind, rows, cols, next(warps for warps in (4, 3, 2, 5, 7, 1) if rows % warps == 0))


@_rivals()
def _layer_norm(kind, rows, cols, **_):
    return _held_rows(kind, rows, cols, 8)


@_rivals()
def _nbody(kind, n, **_):
    return _line(_blocks(n, 128), kind)


@_rivals()
def _matmul(kind, m, n, k, **_):
    is_aligned = n % _PER_PACK[kind] == k % _PER_PACK[kind] == 0
    grid, variant = (_blocks(n, 128), _blocks(m, 128), 1), str(is_aligned).lower()
    if kind == "float":
        return Entry(f"in_registers<{variant}>", grid, (_THREADS, 1, 1))
    stages, stage_bytes = 3 if is_aligned else 2, 2 * (128 * 40 + 32 * 136)
    return Entry(f"on_tensor_cores<{variant}>", grid, (128, 1, 1), stages * stage_bytes)
