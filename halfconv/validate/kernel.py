"""Runs one kernel and its conversion on the same generated inputs."""

import math
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.blocks import MOST_THREADS
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.launches import launches_of
from halfconv.devices.interface import Address, Device, DeviceError, KernelFault, Launch
from halfconv.devices.nvrtc import Compiled
from halfconv.devices.select import open_device
from halfconv.diagnostics import as_refusal, listed
from halfconv.emit.kernel import Emitted
from halfconv.emit.launcher import Choice
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.types import BFLOAT16, FLOAT, HALF, Pointer, Scalar
from halfconv.passes.inline import inline_calls
from halfconv.plan import Plan
from halfconv.planner import Planner
from halfconv.validate.arrays import Array, is_handle
from halfconv.validate.compare import Comparison, changed, compare, crossings, first_disagreement
from halfconv.validate.module import (
    Module,
    address_of,
    as_packed,
    grouped,
    qualified,
    takes,
    uninitialised_variables,
)
from halfconv.validate.opencl import EXTENSION, Built
from halfconv.validate.scout import has_arrays, in_authors_words, scouting_launch
from halfconv.validate.sizing import Sizer, Sizes, Underivable
from halfconv.validate.trials import LARGE, Results, Trial, Trials, room_for
from halfconv.validate.verdict import Timing, Verdict
from halfconv.validate.workloads import Generator, Workload

# The compiler may fuse float products and sums differently in the two entries. This many last digits
# of the stored format cover that; a lane that is misplaced or missed is off by far more.
ENTRY_SLACK = 4
ORIGINAL_SECONDS, CONVERTED_SECONDS = 4, 40  # After so long, an OpenCL launch has run away.
REPEATS, LONGEST_TIMED = 5, 0.05  # Launches that are timed; and the seconds that one may take.
# The author's own 16-bit buffers may be coarser than the plan's.
_DIGITS = {"float16": LIMITS[HALF].digits, "bfloat16": LIMITS[BFLOAT16].digits}


class _Failure(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Validator:
    """The original runs once; each conversion that is tried is held to those results."""

    def __init__(
        self, program: Program, kernel: Kernel, planner: Planner, device: Device, tolerance: float
    ) -> None:
        self.kernel, self.device, self.tolerance = kernel, device, tolerance
        self.sizer = Sizer(planner.function, kernel.hints, launches_of(program, kernel))
        self.generator = Generator(
            self.sizer, inline_calls(planner.function), uninitialised_variables(program, kernel)
        )
        self.read = {buffer.name for buffer in planner.buffers.read}
        is_opencl, scout = planner.options.language == "opencl", None
        if is_opencl and has_arrays(planner.function):
            scout = Trials(self.generator, self._run_as_cuda, self.read, tolerance)
        # A GPU lets a bad guess at cooperating threads pass unnoticed, so the CPU device judges those.
        is_scouted = self.sizer.usage.cooperates and device.kind == "gpu" and not is_opencl
        self._scout = open_device("cpu") if is_scouted else device
        rerun = (lambda workload: self._run(self._launch(workload, converted=False))) if is_scouted else None
        self._search = Trials(self.generator, self._run_original, self.read, tolerance, rerun, scout)
        self._trials: list[Trial] = []
        self._longest = 0.0  # Of any launch, in seconds.

    def check(self, module: Module, plan: Plan, emitted: Emitted) -> Verdict:
        self.module, self.plan, self.emitted = module, plan, emitted
        self._untested: list[str] = []
        self._best: tuple[Trial, Launch] | None = None  # Of the packed entry, if it takes a trial.
        try:
            self._limit_blocks()
            self._trials = self._trials or self._search.pair()
            with room_for(max((trial.sizes for trial in self._trials), key=lambda sizes: sizes.total)):
                verdict = self._judge_branches(module) if isinstance(module, Built) else self._judge()
        except Underivable as cause:
            verdict = Verdict("skipped", reason=str(cause))
        except DeviceError as cause:
            verdict = Verdict("skipped", reason=f"the {self.device.kind} device cannot run it: {cause}")
        except Exception as cause:
            verdict = Verdict("skipped", reason=as_refusal(cause, self.kernel.span).reason)
        if verdict.status != "failed":  # No other plan will need them.
            self._trials = []
        return replace(verdict, device=self.device.kind, device_name=self.device.name)

    def _limit_blocks(self) -> None:
        name = self._entry(converted=False)
        if isinstance(self.module, Compiled):
            self.sizer.bound = _launch_bound(self.module, name)
            return
        if not {name, self._entry(converted=True)} <= self.module.entries.keys():
            raise DeviceError("its compiler takes a branch that leaves the kernel out")
        if handles := [one.name for one in self.kernel.inputs if is_handle(one)]:
            raise Underivable(f"no image or sampler is generated for {listed(handles)}")
        entry = self.module.entries[name]
        self.sizer.bound = entry.most_threads if entry.most_threads < MOST_THREADS else None
        self.sizer.required = entry.required_block

    def _judge_branches(self, module: Built) -> Verdict:
        verdict = self._judge()
        best = self._best
        if verdict.status == "passed" and module.without_half:
            self.module = module.without_half
            other = self._judge()
            if other.status == "failed":
                other = replace(other, reason=f"and without {EXTENSION}, {other.reason}")
            verdict = max(verdict, other, key=lambda one: (one.status == "failed", one.error or 0))
            self.module = module
        if verdict.status == "failed":
            for trial in self._trials:
                self._search.confirm(trial)
            return verdict
        if self.emitted.has_narrow_arithmetic and not self.device.has_half:
            self._untested.append(f"its half arithmetic, because the device lacks {EXTENSION}")
        return replace(verdict, untested=tuple(dict.fromkeys(self._untested)), timing=self._timing(best))

    def _timing(self, packed: tuple[Trial, Launch] | None) -> Timing | None:
        trial, converted = packed or (self._trials[-1], self._launch(self._trials[-1].workload, True))
        original, seconds = self._launch(trial.workload, converted=False), []
        if trial.sizes.total > LARGE or self._longest > LONGEST_TIMED:
            return None
        try:
            for launch in (original, converted):
                seconds.append(
                    self.device.run(grouped(replace(launch, repeats=REPEATS), self.kernel)).seconds
                )
        except (KernelFault, DeviceError):  # Each repeat starts from the results of the last.
            return None
        threads, size = (
            math.prod((*original.grid, *original.block)),
            sum(one.nbytes for one in original.buffers),
        )
        return Timing(seconds[0] or 0, seconds[1] or 0, converted.entry, threads, size)

    def _entry(self, converted: bool) -> str:
        return qualified(self.kernel, self.emitted.scalar_name if converted else self.kernel.name)

    def _launch(self, workload: Workload, converted: bool) -> Launch:
        parameters = self.emitted.inputs if converted else self.kernel.inputs
        launch = workload.launch(self.module.code, self.module.names, self._entry(converted), parameters)
        return replace(launch, time_limit=CONVERTED_SECONDS if converted else ORIGINAL_SECONDS)

    def _run(self, launch: Launch, device: Device | None = None) -> Results:
        return self._results(grouped(launch, self.kernel), device or self.device)

    def _results(self, launch: Launch, device: Device) -> Results:
        names = (symbol.name for symbol in self.kernel.inputs if isinstance(symbol.type, Pointer))
        outcome = device.run(launch)
        if device is self.device:
            self._longest = max(self._longest, outcome.seconds or 0)
        # An input that came back unchanged need not be held twice.
        kept = (
            new if changed(old, new).any() else old
            for old, new in zip(launch.buffers, outcome.buffers, strict=True)
        )
        return self.generator.scalars_of(dict(zip(names, kept, strict=True)))

    def _run_original(self, workload: Workload, backwards: bool) -> Results:
        """A GPU cannot be told to run backwards, but it has no fixed order, so a second run may differ."""
        launch = replace(self._launch(workload, converted=False), contrary=backwards)
        if backwards and isinstance(self.module, Built):
            launch = replace(launch, code=self.module.original)
        if self._scout is not self.device:
            with suppress(DeviceError):
                return self._run(launch, self._scout)
        return self._run(launch)

    def _run_as_cuda(self, workload: Workload, backwards: bool) -> Results:
        launch = scouting_launch(self.sizer.function, workload)
        try:
            return self._results(replace(launch, contrary=backwards), open_device("cpu"))
        except KernelFault as fault:
            raise in_authors_words(fault) from None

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
            runs.append((trial, launch, actual))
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
        for choice in self.emitted.choices:
            try:
                for one in self._check_packing(choice, runs):
                    worst[one.name] = max(worst.get(one.name, one), one, key=lambda c: c.relative_l2)
            except _Failure as failure:
                return failure.verdict
        return Verdict("passed", buffers=tuple(worst.values()), crossings=crossed)

    def _compare(self, trial: Trial, actual: dict[str, Array]) -> tuple[list[Comparison], int]:
        buffers = trial.workload.buffers
        stored = {s.name: trial.workload.stored(s) for s in self.emitted.inputs if s.name in buffers}
        before, uploaded = map(self.generator.scalars_of, (buffers, stored))

        def against(name: str, expected: Array) -> Comparison | None:
            return compare(name, before[name], expected, uploaded[name], actual[name], name in self.read)

        found = {name: one for name in trial.expected if (one := against(name, trial.expected[name]))}
        failing = [name for name, one in found.items() if one.problem(self.tolerance)]
        crossed = 0
        if failing:
            rounded = {name: stored[name].astype(values.dtype) for name, values in buffers.items()}
            on_rounded = self._run(self._launch(replace(trial.workload, buffers=rounded), converted=False))
            for name in failing:
                jumps = crossings(trial.expected[name], on_rounded[name], found[name].elements)
                if jumps is not None:
                    found[name] = (
                        against(name, np.where(jumps, on_rounded[name], trial.expected[name])) or found[name]
                    )
                    crossed += int(jumps.sum())
        return list(found.values()), crossed

    def _check_packing(self, choice: Choice, runs: list[tuple[Trial, Launch, Results]]) -> list[Comparison]:
        """A mapped entry may round otherwise than the scalar one. Gives its errors where it did."""
        name, launcher = choice

        def failure(reason: str) -> _Failure:
            verdict = Verdict("failed", reason=f"{name} {reason}", blames="packing")
            return _Failure(
                replace(verdict, blames="fallback") if choice is self.emitted.fallback else verdict
            )

        def accepts(sizes: Sizes) -> bool:
            scalars = {
                s.name: self.generator.scalar(s, sizes)
                for s in self.kernel.inputs
                if isinstance(s.type, Scalar)
            }
            starts = {
                s.name: address_of(Address(position, sizes.elements[s.name][0] * element_bytes(s.type)))
                for position, s in enumerate(self.emitted.inputs)
                if isinstance(s.type, Pointer)
            }
            return launcher.accepts(sizes.grid, sizes.setting.block, scalars | starts, any_size=True)

        runs = [(trial, launch, scalar) for trial, launch, scalar in runs if accepts(trial.sizes)]
        if not runs:
            try:
                trial = self._search.search(False, accepts)
                launch = self._launch(trial.workload, converted=True)
                runs = [(trial, launch, self._run(launch))]
            except (Underivable, KernelFault):
                raise failure("cannot take the launches that were tried") from None
        trial, usual, errors = runs[0][0], [launch for _, launch, _ in runs], list[Comparison]()
        rounds_itself = launcher.geometry and self.plan.arith != "float" and not self.plan.keeps_bits
        if trial.sizes.total <= LARGE:
            wide = self.generator.generate(trial.sizes, trial.scheme, widened=self.plan.narrowed)
            launch = self._launch(wide, converted=True)
            with suppress(KernelFault):  # Data outside the kernel's domain shows nothing about packing.
                runs.append((trial, launch, self._run(launch)))
        digits = min(LIMITS[self.plan.narrow if self.plan.narrowed else FLOAT].digits, 16)
        for trial, launch, scalar in runs:
            best = as_packed(launch, self.module.names[qualified(self.kernel, name)], self.emitted, launcher)
            if not takes(self.module, best):
                self._untested.append(f"{name}, because the device does not take its block of {best.block}")
                continue
            self._best = self._best or (trial, best)
            try:
                packed = self._run_packed(launch, best)
            except KernelFault as fault:
                raise failure(f"fails: {fault}") from None
            except DeviceError as cause:
                if isinstance(self.module, Compiled):  # The CPU device lacks some of PTX.
                    raise
                raise failure(f"cannot be run: {cause}") from None
            for buffer in trial.expected:
                slack = ENTRY_SLACK * 2.0 ** -min(digits, _DIGITS.get(scalar[buffer].dtype.name, digits))
                at = first_disagreement(scalar[buffer], packed[buffer], slack)
                if at is not None and rounds_itself:
                    at = first_disagreement(scalar[buffer], packed[buffer], self.tolerance)
                    if at is None and any(launch is one for one in usual):
                        errors += (one for one in self._compare(trial, packed)[0] if one.name == buffer)
                if at is not None:
                    raise failure(f"and {self.emitted.scalar_name} disagree at {buffer}[{at}]")
        for problem in filter(None, (one.problem(self.tolerance) for one in errors)):
            raise failure(f"is too far from the original: {problem}")
        return errors

    def _run_packed(self, scalar: Launch, packed: Launch) -> Results:
        """It may involve a lane outside a mask only if the author's code does."""
        try:
            return self._run(replace(packed, strict_masks=True))
        except KernelFault as fault:
            if not str(fault).startswith("mask"):
                raise
            try:
                self._run(replace(scalar, strict_masks=True))
            except KernelFault:
                return self._run(packed)
            raise


def _launch_bound(module: Compiled, entry: str) -> int | None:
    found = re.search(rf"\.entry\s+{re.escape(module.names[entry])}\([^{{]*?\.maxntid\s+(\d+)", module.ptx)
    return int(found[1]) if found else None
