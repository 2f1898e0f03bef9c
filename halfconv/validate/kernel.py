"""Runs one kernel and its conversion on the same generated inputs."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from halfconv.analysis.formats import LIMITS
from halfconv.devices.interface import Address, Device, DeviceError, KernelFault, Launch
from halfconv.devices.nvrtc import Compiled
from halfconv.diagnostics import as_refusal
from halfconv.emit.kernel import Emitted
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.types import FLOAT, Pointer, innermost, is_floating
from halfconv.passes.inline import inline_calls
from halfconv.plan import Plan
from halfconv.planner import Planner
from halfconv.validate.arrays import Array
from halfconv.validate.compare import Comparison, changed, compare, crossings, first_disagreement
from halfconv.validate.module import as_packed, grouped, qualified, uninitialised_variables
from halfconv.validate.sizing import Sizer, Sizes, Underivable
from halfconv.validate.verdict import Verdict
from halfconv.validate.workloads import FRACTIONS, POSITIVE, SIGNED, Generator, Scheme, Workload

# The compiler may fuse float products and sums differently in the two entries. This many last digits
# of the stored format cover that; a lane that is misplaced or missed is off by far more.
ENTRY_SLACK = 4

LARGE = 4_000_000  # Elements. Such a kernel gets one launch, and runs alone, to stay under a gigabyte.
_ONE_LARGE_KERNEL = threading.Lock()

T = TypeVar("T")


@dataclass(frozen=True)
class _Trial:
    sizes: Sizes
    scheme: Scheme
    workload: Workload
    expected: dict[str, Array]


class _Failure(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Validator:
    """The original runs once; each conversion that is tried is held to those results."""

    def __init__(
        self, program: Program, kernel: Kernel, planner: Planner, device: Device, tolerance: float
    ) -> None:
        self.kernel, self.device, self.tolerance = kernel, device, tolerance
        self.sizer = Sizer(planner.function, kernel.hints)
        self.generator = Generator(
            self.sizer, inline_calls(planner.function), uninitialised_variables(program, kernel)
        )
        self.read = {buffer.name for buffer in planner.buffers.read}
        self._trials: list[_Trial] = []

    def check(self, module: Compiled, plan: Plan, emitted: Emitted) -> Verdict:
        self.module, self.plan, self.emitted = module, plan, emitted
        try:
            is_large = any(sizes.total > LARGE for sizes, _ in self._launches)
            with _ONE_LARGE_KERNEL if is_large else nullcontext():
                self._trials = self._trials or self._run_original()
                verdict = self._judge()
        except Underivable as cause:
            verdict = Verdict("skipped", reason=str(cause))
        except DeviceError as cause:
            verdict = Verdict("skipped", reason=f"the {self.device.kind} device cannot run it: {cause}")
        except _Failure as failure:
            verdict = failure.verdict
        except Exception as cause:
            verdict = Verdict("skipped", reason=as_refusal(cause, self.kernel.span).reason)
        if verdict.status != "failed":  # No other plan will need them.
            self._trials = []
        return replace(verdict, device=self.device.kind)

    def _launch(self, workload: Workload, converted: bool) -> Launch:
        name = self.emitted.scalar_name if converted else self.kernel.name
        parameters = self.emitted.inputs if converted else self.kernel.inputs
        return workload.launch(self.module.ptx, self.module.names, qualified(self.kernel, name), parameters)

    def _run(self, launch: Launch) -> dict[str, Array]:
        names = (symbol.name for symbol in self.kernel.inputs if isinstance(symbol.type, Pointer))
        pairs = zip(launch.buffers, self.device.run(grouped(launch, self.kernel)).buffers, strict=True)
        # An input that came back unchanged need not be held twice.
        return dict(zip(names, (new if changed(old, new).any() else old for old, new in pairs), strict=True))

    @cached_property
    def _launches(self) -> list[tuple[Sizes, Scheme]]:
        def sized(ragged: bool, scheme: Scheme) -> tuple[Sizes, Scheme]:
            return self.sizer.find(ragged), scheme

        launches = _those_derivable([partial(sized, True, SIGNED), partial(sized, False, POSITIVE)])
        return launches[:1] if launches[0][0].total > LARGE else launches

    def _run_original(self) -> list[_Trial]:
        return _those_derivable([partial(self._usable_trial, *launch) for launch in self._launches])

    def _usable_trial(self, sizes: Sizes, first_choice: Scheme) -> _Trial:
        floats = [
            b.name
            for b in self.sizer.function.buffers
            if is_floating(innermost(b.type)) and b.name in self.read
        ]
        clauses = " ".join(f"range({name}, LOW, HIGH)" for name in floats[:3] or ["NAME"])
        ranges = f"add `#pragma halfconv {clauses}` above it"
        for scheme in dict.fromkeys((first_choice, POSITIVE, FRACTIONS)):
            workload = self.generator.generate(sizes, scheme)
            try:
                expected = self._run(self._launch(workload, converted=False))
            except KernelFault as fault:
                advice = "reduce its sizes with -D, or " * ("runaway" in str(fault)) + self.sizer.advice()
                raise Underivable(f"the original fails on generated inputs ({fault}); {advice}") from None
            written = [values[changed(workload.buffers[name], values)] for name, values in expected.items()]
            if not any(np.isnan(values).any() for values in written) and any(
                np.isfinite(values).any() for values in written
            ):
                return _Trial(sizes, scheme, workload, expected)
        outcome = "gives NaN or infinity" if any(values.size for values in written) else "changes nothing"
        raise Underivable(f"the original {outcome} on generated inputs; {ranges}")

    def _judge(self) -> Verdict:
        worst: dict[str, Comparison] = {}
        runs, crossed = [], 0
        for trial in self._trials:
            launch = self._launch(trial.workload, converted=True)
            try:
                actual = self._run(launch)
            except KernelFault as fault:
                return Verdict(
                    "failed", reason=f"{self.emitted.scalar_name} fails: {fault}", blames="precision"
                )
            comparisons, at_thresholds = self._compare(trial, actual)
            crossed += at_thresholds
            for one in comparisons:
                worst[one.name] = max(
                    worst.get(one.name, one),
                    one,
                    key=lambda c: (bool(c.problem(self.tolerance)), c.relative_l2),
                )
            runs.append((trial.workload, launch, actual))
        problems = {name: problem for name, one in worst.items() if (problem := one.problem(self.tolerance))}
        if problems:
            return Verdict(
                "failed",
                None,
                next(iter(problems.values())),
                "precision",
                tuple(worst.values()),
                tuple(problems),
            )
        if self.emitted.launcher:
            self._check_packing(runs)
        return Verdict("passed", buffers=tuple(worst.values()), crossings=crossed)

    def _compare(self, trial: _Trial, actual: dict[str, Array]) -> tuple[list[Comparison], int]:
        before = trial.workload.buffers
        uploaded = {s.name: trial.workload.stored(s) for s in self.emitted.inputs if s.name in before}

        def against(name: str, expected: Array) -> Comparison | None:
            return compare(name, before[name], expected, uploaded[name], actual[name], name in self.read)

        found = {name: one for name in before if (one := against(name, trial.expected[name]))}
        failing = [name for name, one in found.items() if one.problem(self.tolerance)]
        crossed = 0
        if failing:
            rounded = {name: uploaded[name].astype(values.dtype) for name, values in before.items()}
            on_rounded = self._run(self._launch(replace(trial.workload, buffers=rounded), converted=False))
            for name in failing:
                jumps = crossings(trial.expected[name], on_rounded[name], found[name].elements)
                if jumps is not None:
                    found[name] = (
                        against(name, np.where(jumps, on_rounded[name], trial.expected[name])) or found[name]
                    )
                    crossed += int(jumps.sum())
        return list(found.values()), crossed

    def _check_packing(self, runs: list[tuple[Workload, Launch, dict[str, Array]]]) -> None:
        launcher, name = self.emitted.launcher, self.emitted.packed_name
        assert launcher and name

        def failure(reason: str) -> _Failure:
            return _Failure(Verdict("failed", reason=f"{name} {reason}", blames="packing"))

        trial = self._trials[0]
        if trial.sizes.total <= LARGE:
            wide = self.generator.generate(trial.sizes, trial.scheme, widened=self.plan.narrowed)
            launch = self._launch(wide, converted=True)
            with suppress(KernelFault):  # Data outside the kernel's domain shows nothing about packing.
                runs = [*runs, (wide, launch, self._run(launch))]
        digits = LIMITS[self.plan.narrow if self.plan.narrowed else FLOAT].digits
        slack = ENTRY_SLACK * 2.0 ** -min(digits, 16)
        tested = False
        for workload, launch, scalar in runs:
            pointers = zip(self.kernel.inputs, launch.arguments, strict=True)
            arguments = workload.scalars | {
                s.name: at.offset for s, at in pointers if isinstance(at, Address)
            }
            if not launcher.accepts(launch.grid, launch.block, arguments, any_size=True):
                continue
            tested = True
            try:
                packed = self._run(
                    as_packed(launch, self.module.names[qualified(self.kernel, name)], launcher)
                )
            except KernelFault as fault:
                raise failure(f"fails: {fault}") from None
            for buffer, values in scalar.items():
                if (at := first_disagreement(values, packed[buffer], slack)) is not None:
                    raise failure(f"and {self.emitted.scalar_name} disagree at {buffer}[{at}]")
        if not tested:
            raise failure("cannot take the launches that were tried")


def _those_derivable(attempts: Sequence[Callable[[], T]]) -> list[T]:
    """Raises the first one's cause if none is."""
    results, causes = [], []
    for attempt in attempts:
        try:
            results.append(attempt())
        except Underivable as cause:
            causes.append(cause)
    if not results:
        raise causes[0]
    return results
