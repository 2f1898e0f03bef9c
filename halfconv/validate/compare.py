"""How far a buffer is from the original's."""

import math
from dataclasses import dataclass

import numpy as np

from halfconv.validate.arrays import Array
from halfconv.validate.histogram import histogram

SENTINEL = 9000  # Values beyond this, such as -9999 and -1e9, may be markers and not results.


@dataclass(frozen=True)
class Comparison:
    """Over the elements that either kernel changed, so that untouched ones cannot dilute an error."""

    name: str
    elements: int
    relative_l2: float  # Infinite if there is a NaN or a new infinity.
    worst_index: int
    worst_expected: float
    worst_actual: float
    worst_error: float  # Over the largest magnitude expected.
    new_nan: int
    new_inf: int
    flushed_to_zero: int
    lost_updates: int  # Elements that the original changed and the conversion left as they were.
    histogram: tuple[int, ...] = ()

    def problem(self, tolerance: float) -> str | None:
        if self.new_nan or self.new_inf:
            return f"{self.name} gets {self.new_nan} NaN and {self.new_inf} infinite values"
        if not self.relative_l2 <= tolerance:
            return f"{self.name} is off by {self.relative_l2:.1e} (relative L2), more than {tolerance:g}"
        if self.lost_updates * 2 > self.elements >= 16:
            return f"{self.lost_updates} of {self.elements} updates to {self.name} are too small to register"
        return None


def changed(before: Array, after: Array) -> Array:
    """Bit for bit, so that a NaN counts."""
    bits = f"u{before.itemsize}"
    result: Array = before.view(bits) != after.view(bits)
    return result


def compare(
    name: str, before: Array, expected: Array, uploaded: Array, actual: Array, is_read: bool
) -> Comparison | None:
    """`uploaded` is `before` in the converted kernel's format. None if neither kernel changed anything."""
    moved, followed = changed(before, expected), changed(uploaded, actual)
    at = np.flatnonzero(moved | followed)
    if not at.size:
        return None
    want, got = expected[at].astype(np.float64), actual[at].astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    new_nan = int(np.isnan(got).sum() + (np.isnan(want) & ~np.isnan(got)).sum())
    new_inf = int(((np.isinf(got) | np.isinf(want)) & (got != want) & ~np.isnan(got)).sum())
    errors = np.abs(np.where(finite, got, 0) - np.where(finite, want, 0))
    worst = int(np.argmax(np.where(finite | (got == want), errors, np.inf)))
    # Sentinels that came through unchanged would drown every other element's error.
    largest_wrong = np.abs(want[errors > 0]).max(initial=0)
    weighed = want[finite & (np.abs(want) <= max(SENTINEL, largest_wrong))]
    scale = float(np.abs(weighed).max(initial=0))
    return Comparison(
        name,
        elements=int(at.size),
        relative_l2=math.inf if new_nan or new_inf else _ratio(_norm(errors), _norm(weighed)),
        worst_index=int(at[worst]),
        worst_expected=float(want[worst]),
        worst_actual=float(got[worst]),
        worst_error=_ratio(float(errors.max()), scale),
        new_nan=new_nan,
        new_inf=new_inf,
        flushed_to_zero=int(((got == 0) & (want != 0)).sum()),
        lost_updates=int((moved & ~followed).sum()) if is_read else 0,
        histogram=tuple(histogram(want, got)),
    )


def _norm(values: Array) -> float:
    return math.sqrt(float(np.square(values).sum()))


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else math.inf if error else 0.0


def first_disagreement(scalar: Array, packed: Array, slack: float) -> int | None:
    """Where two entries differ by more than `slack` of the largest result. A NaN matches only a NaN."""
    at = np.flatnonzero(changed(scalar, packed))
    if not at.size:
        return None
    a, b, everything = (values.astype(np.float64) for values in (scalar[at], packed[at], scalar))
    with np.errstate(invalid="ignore"):
        ordinary = np.abs(everything[np.abs(everything) <= SENTINEL]).max(initial=0)
        scale = np.maximum(ordinary, np.minimum(np.abs(a), np.abs(b)))
        wrong = ~(np.abs(a - b) <= slack * scale) & ~(np.isnan(a) & np.isnan(b))
    return int(at[np.argmax(wrong)]) if wrong.any() else None


def crossings(expected: Array, on_rounded: Array, elements: int) -> Array | None:
    """The few elements at which the original itself jumps once its inputs are rounded: a threshold.

    None if they are many, or larger than other results, as near a division by zero.
    """
    want, other = expected.astype(np.float64), on_rounded.astype(np.float64)
    if not (np.isfinite(want).all() and np.isfinite(other).all()):
        return None
    typical = np.quantile(np.abs(want), 0.99)
    jumps: Array = np.abs(want - other) > 0.02 * typical
    is_bounded = np.abs(want - other).max() <= 2.5 * typical
    return jumps if 0 < jumps.sum() <= max(elements // 400, 1) and elements >= 100 and is_bounded else None
