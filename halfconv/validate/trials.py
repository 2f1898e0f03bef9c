"""Finds launches of the original that are worth comparing against.

A guess is put to the device. It is a bad one if the original faults, changes nothing, gives NaN, or gives
other results when its threads run backwards and its shared memory starts with other bytes.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from halfconv.devices.interface import DeviceError, KernelFault
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find
from halfconv.ir.types import innermost, is_floating
from halfconv.validate.arrays import Array, holds_floats
from halfconv.validate.compare import changed, compare
from halfconv.validate.guesses import OFFSET
from halfconv.validate.sizing import Sizes, Underivable
from halfconv.validate.workloads import FRACTIONS, POSITIVE, SIGNED, Generator, Scheme, Workload

LARGE = 4_000_000  # Elements. Such a kernel gets one launch, and runs alone, to stay under a gigabyte.
_ONE_LARGE_KERNEL = threading.RLock()
MOST_LAUNCHES, MOST_COOPERATING_LAUNCHES = 4, 12  # That are tried, for each one that is wanted.
CONFIRMATIONS = 2
ORDER_SHARE = 0.25  # Of the tolerance, which the order of atomic sums may use up.

Results = dict[str, Array]


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    scheme: Scheme
    workload: Workload
    expected: Results  # Less any that tell the time.


class _Unordered(Underivable):
    def __init__(self, text: str, trial: Trial) -> None:
        super().__init__(text)
        self.trial = trial


class _Hopeless(Underivable):
    """Another guess would cost too much."""


@contextmanager
def room_for(sizes: Sizes) -> Iterator[None]:
    with _ONE_LARGE_KERNEL if sizes.total > LARGE else nullcontext():
        yield


class Trials:
    def __init__(
        self,
        generator: Generator,
        run: Callable[[Workload, bool], Results],
        read: set[str],
        tolerance: float,
        rerun: Callable[[Workload], Results] | None = None,
        scout: "Trials | None" = None,
    ) -> None:
        """`run` runs the original, if so asked backwards. `rerun` gives what to expect, if that differs.

        `scout` tries each guess first, on a device that notices more.
        """
        self.generator, self.sizer, self.run = generator, generator.sizer, run
        self.read, self.tolerance, self.rerun, self.scout = read, tolerance, rerun, scout
        body = self.sizer.function.body
        atomics = list(find(body, ir.Atomic))
        self.is_foreign = any(map(ir.has_effects, find(body, ir.Foreign)))
        self.may_reorder_sums = bool(atomics) or self.is_foreign
        self.takes_tickets = any(atomic.symbol for atomic in atomics)
        self._rejected: list[tuple[object, Underivable]] = []

    def pair(self) -> list[Trial]:
        """One with ragged sizes, if the kernel takes them, and one with whole packs."""
        trials, causes = list[Trial](), list[Underivable]()
        for ragged in (True, False):
            try:
                trials.append(self.search(ragged))
            except _Hopeless as cause:
                causes.append(cause)
                break
            except Underivable as cause:
                causes.append(cause)
            if trials and trials[0].sizes.total > LARGE:
                break
        if not trials:
            raise causes[0]
        return trials

    def search(self, ragged: bool, is_wanted: Callable[[Sizes], bool] = lambda sizes: True) -> Trial:
        causes = list[Underivable]()
        offered = (
            one if is_wanted(one) else self.sizer.squarer(one) for one in self._launches(ragged, causes)
        )
        for sizes in (one for one in offered if one and is_wanted(one)):
            launch = sizes.grid, sizes.setting, sizes.extent
            cause = next((cause for rejected, cause in self._rejected if rejected == launch), None)
            try:
                with room_for(sizes):
                    trial = None if cause else self._usable(sizes, SIGNED if ragged else POSITIVE)
            except _Hopeless:
                raise
            except Underivable as failure:
                trial, cause = None, failure
                self._rejected.append((launch, failure))
            if trial:
                self.sizer.prefer(sizes.setting.block)
                return self._on_device(trial)
            causes += filter(None, [cause])
        # Slots that an atomic hands out go by the order of threads under any launch.
        for unordered in causes:
            if isinstance(unordered, _Unordered) and self.takes_tickets:
                return self._on_device(unordered.trial)
        raise (
            causes[0] if causes else Underivable(f"no launch that was tried suits it; {self.sizer.advice()}")
        )

    def _launches(self, ragged: bool, causes: list[Underivable]) -> Iterator[Sizes]:
        """`causes` grows as they are rejected."""
        cooperates, overlapping = self.sizer.usage.cooperates, list[Sizes]()
        for sizes in islice(
            self.sizer.candidates(ragged), MOST_COOPERATING_LAUNCHES if cooperates else MOST_LAUNCHES
        ):
            if causes and self._is_tiny(sizes):
                continue
            rejected = len(causes)
            yield sizes
            if sizes.total > LARGE and len(causes) > rejected and not cooperates:
                return
            is_unordered = any(isinstance(cause, _Unordered) for cause in causes[rejected:])
            if is_unordered and "grid" not in self.sizer.hints.geometry:
                overlapping.append(sizes)
                # Blocks past the end of a row write over the next one.
                if len(overlapping) in (2, 3) and max(sizes.grid) > 1:
                    x, y, z = (-(-extent // 2) for extent in sizes.grid)
                    yield replace(sizes, grid=(x, y, z))
        yield from (replace(sizes, grid=(1, 1, 1)) for sizes in overlapping[:1] if cooperates)

    def _on_device(self, trial: Trial) -> Trial:
        if not self.rerun:
            return trial
        try:
            results = self.rerun(trial.workload)
        except KernelFault as fault:
            raise _Hopeless(
                f"the original fails on generated inputs ({fault}); {self.sizer.advice()}"
            ) from None
        return replace(trial, expected={name: results[name] for name in trial.expected})

    def _is_tiny(self, sizes: Sizes) -> bool:
        """Almost any kernel gets through a launch over two elements, which shows next to nothing."""
        roles = self.sizer.usage.roles
        bounds = [value for name, value in sizes.setting.values.items() if "bound" in roles[name]]
        return bool(bounds) and max(bounds) <= OFFSET

    def _usable(self, sizes: Sizes, first_choice: Scheme) -> Trial:
        if self.scout:
            try:
                first_choice = self.scout._usable(sizes, first_choice).scheme
            except DeviceError:
                self.scout = None
            except _Unordered:
                if not self.takes_tickets:
                    raise
        floats = [b.name for b in self.sizer.function.buffers if is_floating(innermost(b.type))]
        inputs = [name for name in floats if name in self.read]
        for scheme in dict.fromkeys((first_choice, POSITIVE, FRACTIONS)):
            workload = self.generator.generate(sizes, scheme)
            expected = self._results(workload, False)
            before = self.generator.scalars_of(workload.buffers)
            written = [values[changed(before[name], values)] for name, values in expected.items()]
            # A kernel that only sets a flag has not been put to the test, if it has floats to write.
            results = [values for values in written if holds_floats(values.dtype) or not self._writes_floats]
            finite = [values[np.isfinite(values)] for values in results]
            if not any(values.size for values in results):
                outcome = "changes nothing"
            elif any(np.isnan(values).any() for values in written) or not any(one.size for one in finite):
                outcome = "gives NaN or infinity"
            elif (
                inputs
                and self._writes_floats
                and not any(values.any() for values in finite)
                and not any(
                    self._is_masked(before[name], expected[name]) for name in inputs if name in expected
                )
            ):
                outcome = "gives only zeros"
            else:
                return self._ordered(Trial(sizes, scheme, workload, expected))
        clauses = " ".join(f"range({name}, LOW, HIGH)" for name in inputs[:3] or ["NAME"])
        raise Underivable(
            f"the original {outcome} on generated inputs; add `#pragma halfconv {clauses}` above it"
        )

    @staticmethod
    def _is_masked(before: Array, after: Array) -> bool:
        """Whether a good share is zeroed in place and a good share kept, as by a ReLU."""
        return bool(0.2 < changed(before, after).mean() < 0.8)

    @property
    def _writes_floats(self) -> bool:
        stored = (store.buffer for store in self.sizer.stores if store.buffer.space == "parameter")
        return any(is_floating(innermost(buffer.type)) for buffer in stored)

    def _results(self, workload: Workload, backwards: bool) -> Results:
        try:
            return self.run(workload, backwards)
        except KernelFault as fault:
            ran_away = "runaway" in str(fault)
            advice = "reduce its sizes with -D, or " * ran_away + self.sizer.advice()
            kind = (
                _Hopeless
                if ran_away and any("runaway" in str(old) for _, old in self._rejected)
                else Underivable
            )
            raise kind(f"the original fails on generated inputs ({fault}); {advice}") from None

    def confirm(self, trial: Trial) -> None:
        """Where threads run at once, a race may have given the same results twice by chance. Raises if so."""
        for is_contrary in (False, True) * CONFIRMATIONS:
            try:
                self._repeated(trial, is_contrary)
            except _Unordered:
                if not (self.takes_tickets and is_contrary):
                    raise

    def _ordered(self, trial: Trial) -> Trial:
        """Raises unless the order of threads makes no difference."""
        return trial if trial.sizes.is_race_free else self._repeated(trial, True)

    def _repeated(self, trial: Trial, is_contrary: bool) -> Trial:
        backwards = self._results(trial.workload, is_contrary)
        before = self.generator.scalars_of(trial.workload.buffers)
        differing = [
            name for name, values in trial.expected.items() if changed(values, backwards[name]).any()
        ]
        # Integers that differ beside foreign code are readings of a clock, or of where a thread ran.
        clocks = [name for name in differing if self.is_foreign and not holds_floats(before[name].dtype)]
        for name in differing:
            one = compare(name, before[name], trial.expected[name], before[name], backwards[name], False)
            error = one.relative_l2 if one and self.may_reorder_sums else math.inf
            if not error <= self.tolerance * ORDER_SHARE and not (name in clocks and self._writes_floats):
                cause = f"{name} depends on the order of threads, or on unwritten shared memory"
                raise _Unordered(f"under the launches that were tried, {cause}; {self.sizer.advice()}", trial)
        return replace(
            trial, expected={name: one for name, one in trial.expected.items() if name not in clocks}
        )
