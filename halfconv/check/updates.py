"""Finds the kernels whose updates are too small to register in half, long before the error shows it.

A launch updates a buffer if what it writes is close to what that buffer held, or to what another of its
buffers held, as in a stencil that swaps two. The changes are summed for each kernel and buffer. So an
iteration that loses its last, tiny steps once it has converged is in order, and one that never moves is not.
"""

import math
from dataclasses import dataclass

import numpy as np

from halfconv.check.measure import FLOAT, values_of
from halfconv.check.store import Blob
from halfconv.check.trace import Buffer, Launch, Use
from halfconv.validate.arrays import Array

_NOISE = 1e-6  # A change of a few of float's last digits says nothing.
_FEW = 0.1  # Of a buffer's elements.
# A stall fails the check if the error would pass the tolerance within so many launches. There is less
# evidence that a copy into another buffer is meant to be repeated.
_HORIZON_IN_PLACE, _HORIZON_BETWEEN_BUFFERS = 10_000, 500


@dataclass
class Updates:
    """Of one buffer by one kernel, over the launches and elements that were sampled."""

    buffer: Buffer
    first: Launch
    wanted: Array  # The sum of the original's changes.
    got: Array
    is_lost: Array  # At any launch.
    first_loss: Launch | None = None
    made: int = 0
    lost: int = 0
    steps_squared: float = 0.0
    values_squared: float = 0.0
    is_in_place: bool = True

    @property
    def error(self) -> float:
        """Of the accumulated change, relative to it."""
        norm = float(np.linalg.norm(self.wanted))
        return float(np.linalg.norm(self.got - self.wanted)) / norm if norm else 0.0

    @property
    def rate(self) -> float:
        """The size of one launch's change, relative to the values."""
        return math.sqrt(self.steps_squared / self.values_squared) if self.values_squared else 0.0

    @property
    def is_stalled(self) -> bool:
        is_widespread = self.lost * 2 > self.made and self.is_lost.mean() >= _FEW
        return bool(is_widespread and self.error > 0.5 and self.rate > _NOISE)

    def fails(self, tolerance: float) -> bool:
        horizon = _HORIZON_IN_PLACE if self.is_in_place else _HORIZON_BETWEEN_BUFFERS
        return self.is_stalled and self.rate * horizon > tolerance


class Ledger:
    def __init__(self) -> None:
        self.updates: dict[tuple[str, Buffer, int], Updates] = {}

    def add(self, launch: Launch, pairs: list[tuple[Use, Use]]) -> None:
        """`pairs` has each buffer's use in the original's launch and in the converted one."""
        befores = {
            ours.buffer: samples
            for ours, theirs in pairs
            if (samples := _read(ours, ours.before, theirs.before))
        }
        for ours, theirs in pairs:
            afters = _read(ours, ours.after, theirs.after) if ours.may_write else None
            if afters and ours.buffer in befores:
                with np.errstate(all="ignore"):
                    self._add(launch, ours.buffer, befores, *afters)

    def _add(
        self,
        launch: Launch,
        buffer: Buffer,
        befores: dict[Buffer, tuple[Array, Array]],
        want: Array,
        got: Array,
    ) -> None:
        if befores[buffer][0].size != want.size:
            return
        written = (want != befores[buffer][0]) & np.isfinite(want) & np.isfinite(got)
        distances = {
            other: _squared((want - before)[written])
            for other, (before, _) in {buffer: befores[buffer], **befores}.items()
            if other.size == buffer.size and before.size == want.size
        }
        source = min(distances, key=distances.__getitem__)
        size = _squared(want[written])
        if not 0 < distances[source] < size / 4:  # A plain copy, or new values.
            return
        before, narrow_before = befores[source]
        moved = written & (want != before) & np.isfinite(narrow_before)
        lost = moved & (got == narrow_before)
        key = (launch.kernel, buffer, want.size)
        if key not in self.updates:
            sums = np.zeros(want.size), np.zeros(want.size)
            self.updates[key] = Updates(buffer, launch, *sums, np.zeros(want.size, bool))
        updates = self.updates[key]
        updates.wanted += np.where(moved, want - before, 0)
        updates.got += np.where(moved, got - narrow_before, 0)
        updates.is_lost |= lost
        updates.made += int(moved.sum())
        updates.lost += int(lost.sum())
        updates.steps_squared += distances[source]
        updates.values_squared += size
        updates.is_in_place &= source is buffer
        if updates.first_loss is None and lost.sum() * 2 > moved.sum():
            updates.first_loss = launch


def _read(use: Use, ours: Blob | None, theirs: Blob | None) -> tuple[Array, Array] | None:
    is_float = use.buffer.element is not None and use.buffer.element == FLOAT
    if not (is_float and ours and theirs and ours.size == theirs.size):
        return None
    with np.errstate(invalid="ignore"):
        return values_of(ours.read()).astype(np.float64), values_of(theirs.read()).astype(np.float64)


def _squared(values: Array) -> float:
    total = float(np.square(values).sum())
    return math.inf if math.isnan(total) else total
