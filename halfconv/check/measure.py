"""How far recorded values are from the original's."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from halfconv.check.trace import Scan
from halfconv.validate.arrays import Array
from halfconv.validate.compare import SENTINEL
from halfconv.validate.histogram import BINS, histogram

FLOAT, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_LEAST_NORMAL = np.finfo(np.float32).smallest_normal
_USUAL = 1e9  # Most other bytes, read as floats, are greater than this or less than its inverse.
_FEWEST_FLOATS = 8  # So many may look like floats by chance.


def values_of(content: bytes, element: np.dtype = FLOAT) -> Array:
    """A ragged end is filled up with zeros."""
    return np.frombuffer(content + bytes(-len(content) % element.itemsize), element)


def scan_of(content: bytes, element: np.dtype = FLOAT) -> Scan:
    values = values_of(content, element)
    low, high = (float(values.min()), float(values.max())) if values.size else (math.nan, math.nan)
    if math.isfinite(low) and math.isfinite(high):
        return Scan(0, low, high)
    finite = values[np.isfinite(values)]
    ends = (float(finite.min()), float(finite.max())) if finite.size else ()
    return Scan(values.size - finite.size, *ends)


def joined(scans: Iterable[Scan]) -> Scan:
    scans = list(scans)
    return Scan(
        sum(scan.non_finite for scan in scans),
        min((scan.low for scan in scans if scan.low is not None), default=None),
        max((scan.high for scan in scans if scan.high is not None), default=None),
    )


@dataclass(frozen=True)
class Element:
    index: int
    expected: float
    actual: float

    @property
    def error(self) -> float:
        return abs(self.actual - self.expected) if math.isfinite(self.actual) else math.inf


@dataclass
class Difference:
    """Elements that are not finite in the original are counted, and then left out."""

    elements: int = 0
    already_non_finite: int = 0
    overflowed: int = 0  # Infinite or NaN, though finite in the original.
    flushed: int = 0
    differing: int = 0
    other_words: int = 0  # That differ and are no floats, in memory of unknown type.
    error_squared: float = 0.0
    norm_squared: float = 0.0
    largest: float = 0.0
    worst: Element | None = None
    histogram: tuple[int, ...] = (0,) * BINS

    @property
    def compared(self) -> int:
        return self.elements - self.already_non_finite

    @property
    def relative_l2(self) -> float:
        if self.overflowed or (self.error_squared and not self.norm_squared):
            return math.inf
        share = self.other_words / self.elements if self.other_words else 0.0
        return max(math.sqrt(self.error_squared / (self.norm_squared or 1)), math.sqrt(share))

    def add(self, expected: bytes, actual: bytes, element: np.dtype | None) -> None:
        want, got = (values_of(side, element or FLOAT) for side in (expected, actual))
        start, self.elements = self.elements, self.elements + want.size
        with np.errstate(all="ignore"):
            if element is None:
                want, got = self._floats_among(want, got)
            counted = np.isfinite(want)
            self.already_non_finite += want.size - _count(counted)
            differs = counted & (want != got)
            at = np.flatnonzero(differs)
            wanted, gotten = want[at].astype(np.float64), got[at].astype(np.float64)
            errors, is_finite = np.abs(gotten - wanted), np.isfinite(gotten)
            if at.size:
                worst = int(np.argmax(np.where(is_finite, errors, np.inf)))
                found = Element(start + int(at[worst]), float(wanted[worst]), float(gotten[worst]))
                self.worst = found if self.worst is None or found.error > self.worst.error else self.worst
            counts = histogram(wanted, gotten, _count(counted) - at.size)
            self.histogram = tuple(map(operator.add, self.histogram, counts))
            self.differing += at.size
            self.overflowed += at.size - _count(is_finite)
            self.flushed += _count(gotten == 0) if want.dtype.kind == "f" else 0
            self.error_squared += _squared(errors[is_finite])
            # Markers such as FLT_MAX that came through unchanged would drown every other element's error.
            magnitudes = np.abs(want.astype(np.float64))
            weighed = magnitudes[magnitudes <= max(SENTINEL, np.abs(wanted).max(initial=0))]
            self.norm_squared += _squared(weighed)
            self.largest = max(self.largest, float(weighed.max(initial=0)))

    def _floats_among(self, want: Array, got: Array) -> tuple[Array, Array]:
        """Small integers read as subnormal floats, and negative ones as NaN. Those must be equal."""
        is_float = np.isfinite(want) & ((np.abs(want) >= _LEAST_NORMAL) | (np.abs(got) >= _LEAST_NORMAL))
        differing = _count(~is_float & (want.view(np.uint32) != got.view(np.uint32)))
        self.other_words += differing
        self.differing += differing
        return np.where(is_float, want, 0), np.where(is_float, got, 0)


def difference(expected: bytes, actual: bytes, element: np.dtype | None) -> Difference:
    result = Difference()
    result.add(expected, actual, element)
    return result


def error_of_floats_in(expected: bytes, actual: bytes) -> float | None:
    """Of a file's floats or doubles, behind a header of any length. None if it does not read as such."""
    steps = np.frombuffer(expected, np.uint8).astype(np.int16) - np.frombuffer(actual, np.uint8)
    if np.abs(steps).max(initial=0) <= 2:  # An image of one shade may look like floats.
        return None
    errors = []
    for element in (FLOAT, DOUBLE):
        for start in range(min(element.itemsize, len(expected))):
            want, got = (values_of(side[start:], element) for side in (expected, actual))
            with np.errstate(invalid="ignore"):
                is_usual = (np.abs(want) > 1 / _USUAL) & (np.abs(want) < _USUAL)
                is_changed, is_kept = (want != got) & (want != 0), is_usual | (want == 0)
            if _count(is_usual & is_changed) > max(0.9 * _count(is_changed), _FEWEST_FLOATS):
                errors.append(
                    difference(want[is_kept].tobytes(), got[is_kept].tobytes(), element).relative_l2
                )
    return min(errors, default=None)


def _squared(values: Array) -> float:
    return float(np.square(values).sum())


def _count(flags: Array) -> int:
    return int(np.count_nonzero(flags))
