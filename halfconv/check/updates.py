"""Finds the kernels whose updates are too small to register in half, long before the error shows it.

A launch updates a buffer if what it writes is close to what that buffer held, or to what another of its
buffers held, as in a stencil that swaps two. The changes are summed for each kernel and element, until that
element is given a new value. So an iteration that loses its last, tiny steps once it has converged is in
order, and one that never moves is not.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from halfconv.check.measure import values_of
from halfconv.check.store import SAMPLE, Blob
from halfconv.check.trace import Buffer, Launch, Use
from halfconv.validate.arrays import Array

Pair = tuple[Array, Array]  # The original's values, and the converted program's.
_NOISE = 1e-6  # A change of a few of float's last digits says nothing.
_FEW = 0.1  # Of a buffer's elements.
# A stall fails the check if the error would pass the tolerance within so many launches. There is less
# evidence that a copy into another buffer is meant to be repeated.
_HORIZON_IN_PLACE, _HORIZON_BETWEEN_BUFFERS = 10_000, 500


@dataclass(frozen=True)
class Stall:
    """Most of a kernel's updates to a buffer are lost, and so is most of their sum."""

    buffer: Buffer
    launch: Launch  # The first that lost most of its own.
    made: int
    lost: int
    rate: float  # The size of one launch's change, relative to the values.
    error: float  # Of the accumulated change, relative to it.
    is_repeated: bool
    is_in_place: bool

    def is_fast(self, tolerance: float) -> bool:
        return self.rate * (_HORIZON_IN_PLACE if self.is_in_place else _HORIZON_BETWEEN_BUFFERS) > tolerance


class Updates:
    """Of one buffer by one kernel, over the launches and elements that were sampled."""

    def __init__(self, buffer: Buffer, size: int) -> None:
        self.buffer = buffer
        self.made = self.lost = 0
        self.erased: Stall | None = None  # One that new values have since been written over.
        self._first_loss: Launch | None = None
        self._is_in_place = True
        # For each element: updates made and lost, the sums of both runs' changes, and squares for the rate.
        self._sums = np.zeros((6, size))

    def add(self, launch: Launch, moved: Array, before: Pair, after: Pair, is_in_place: bool) -> None:
        wanted, got = after[0] - before[0], after[1] - before[1]
        terms = np.array([moved, got == 0, wanted, got, wanted**2, after[0] ** 2])
        terms[:, ~moved] = 0
        self._sums += terms
        made, lost = map(int, terms[:2].sum(axis=1))
        self.made, self.lost = self.made + made, self.lost + lost
        self._is_in_place &= is_in_place
        self._first_loss = self._first_loss or (launch if lost * 2 > made else None)

    def restart(self, elements: Array) -> None:
        if self.erased is None and (stall := self.stall()) and stall.is_repeated:
            self.erased = stall
        self._sums[:, elements] = 0

    def stall(self) -> Stall | None:
        made, lost, wanted, got, steps, values = self._sums
        if not self._first_loss or lost.sum() * 2 <= made.sum() or np.mean(lost > 0) < _FEW:
            return None
        error = math.sqrt(_squared(got - wanted) / (_squared(wanted) or math.inf))
        rate = math.sqrt(steps.sum() / (values.sum() or math.inf))
        if error <= 0.5 or rate <= _NOISE:
            return None
        counts, is_repeated = (int(made.sum()), int(lost.sum())), bool(np.mean(lost > 1) >= _FEW)
        return Stall(self.buffer, self._first_loss, *counts, rate, error, is_repeated, self._is_in_place)


class Ledger:
    def __init__(self) -> None:
        self.updates: dict[Buffer, dict[str, Updates]] = defaultdict(dict)  # By kernel.
        self.computed: set[Buffer] = set()  # Those that a launch has given new values.

    def add(self, launch: Launch, pairs: list[tuple[Use, Use]]) -> None:
        """`pairs` has each buffer's use in the original's launch and in the converted one."""
        read = ((ours.buffer, _read(ours, ours.before, theirs.before)) for ours, theirs in pairs)
        befores = {buffer: samples for buffer, samples in read if samples}
        for ours, theirs in pairs:
            after = _read(ours, ours.after, theirs.after) if ours.may_write else None
            if after and ours.buffer in befores:
                with np.errstate(all="ignore"):
                    self._add(launch, ours.buffer, befores, after)

    def _add(self, launch: Launch, buffer: Buffer, befores: dict[Buffer, Pair], after: Pair) -> None:
        want, held = after[0], befores[buffer][0]
        written = (want != held) & ~(np.isnan(want) & np.isnan(held))
        distances = {
            other: _squared((want - before)[written & np.isfinite(want)])
            for other, (before, _) in {buffer: befores[buffer], **befores}.items()
            if other.size == buffer.size and other.floating == buffer.floating
        }
        source = min(distances, key=distances.__getitem__)
        is_close = distances[source] < _squared(want[written & np.isfinite(want)]) / 4
        renewed = written & ~np.isfinite(want) if is_close else written
        if renewed.any():
            self.computed.add(buffer)
            for updates in self.updates[buffer].values():
                updates.restart(renewed)
        if is_close and distances[source]:  # Otherwise it is a plain copy.
            before = befores[source]
            moved = written & (want != before[0]) & np.isfinite([*before, *after]).all(axis=0)
            if launch.kernel not in self.updates[buffer]:
                self.updates[buffer][launch.kernel] = Updates(buffer, want.size)
            self.updates[buffer][launch.kernel].add(launch, moved, before, after, source is buffer)


def _read(use: Use, ours: Blob | None, theirs: Blob | None) -> Pair | None:
    """None unless the samples are of floats, and as long as that buffer's first ones."""
    element = use.buffer.floating
    if element is None or not (ours and theirs and ours.size == theirs.size == min(use.buffer.size, SAMPLE)):
        return None
    with np.errstate(invalid="ignore"):
        return (
            values_of(ours.read(), element).astype(np.float64),
            values_of(theirs.read(), element).astype(np.float64),
        )


def _squared(values: Array) -> float:
    total = float(np.square(values).sum())
    return math.inf if math.isnan(total) else total
