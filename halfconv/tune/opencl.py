"""An unmodified OpenCL program, as the search sees it. Every trial runs it under the layer."""

import hashlib
import json
import math
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import cache as once
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from halfconv.choices import NOTHING, Choices
from halfconv.conversion import Conversion
from halfconv.devices import cache
from halfconv.diagnostics import Error
from halfconv.files import cache_path
from halfconv.frontend.program import Kernel
from halfconv.interposing.answers import Answer, answer_of, narrowed_in
from halfconv.interposing.replaying import converter_stamp
from halfconv.interposing.running import NOT_LOADED, Interposer, Mode, Run
from halfconv.interposing.sources import Build
from halfconv.models.transfers import Way, assumed_ways
from halfconv.plan import Options
from halfconv.plan_file import Subject
from halfconv.tune.forecasts import KernelTimes
from halfconv.tune.groups import Group
from halfconv.tune.opencl_profile import Profile
from halfconv.tune.quality import Metric, Results, histograms
from halfconv.tune.stopwatch import Times, quietest, share_of, total
from halfconv.tune.subject import Forecast, Verdict

REPEATS = 5
_HOPELESS = 1.5  # Times the original's time, after which two runs are enough.
# With no --timeout, a trial gets so many times the original's, and so many seconds more.
_PATIENCE, _BUILDING_SECONDS = 20, 60
_METHODS = "plain", "loop", "threads"  # Those that the layer has.


class Command:
    """The program, and what is known of it whatever its arguments."""

    def __init__(self, words: Sequence[str], options: Options, folder: Path, timeout: float | None) -> None:
        self.words, self.options, self.timeout = words, options, timeout
        self._interposer = Interposer(folder, options.device)
        self.converted = lru_cache(maxsize=64)(lambda build, choices: build.converted(options, choices))
        self.reference = once(self._reference)
        self.subjects: dict[Build, Subject] = {}

    def run(self, arguments: Sequence[str], mode: Mode, choices: Choices, timeout: float | None) -> Run:
        """What it prints is in the files `stdout` and `stderr` of the run's folder."""
        with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as said:
            run = self._interposer.run(
                [*self.words, *arguments],
                mode,
                choices,
                lambda build: self._answer(build, choices),
                measures_ways=mode == Mode.PROFILED and not self.options.profile.transfers,
                timeout=timeout,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=said,
            )
            for name, stream in (("stdout", printed), ("stderr", said)):
                stream.seek(0)
                (run.folder / name).write_bytes(stream.read())
        return run

    def _answer(self, build: Build, choices: Choices) -> Answer | None:
        is_wanted = choices.kernels and build in self.subjects
        return answer_of(self.converted(build, choices), choices) if is_wanted else None

    def _reference(self, arguments: tuple[str, ...]) -> Run:
        """Raises Error if the original fails, or is not seen."""
        run = self.run(arguments, Mode.PROFILED, NOTHING, self.timeout)
        if run.ending.failure or run.ending.status:
            cause = run.ending.failure.message if run.ending.failure else f"it exits with {run.ending.status}"
            said = (run.folder / "stderr").read_text(errors="replace").strip().splitlines()[-1:]
            raise Error("original-failed", None, ", saying: ".join([f"the original fails: {cause}", *said]))
        if not run.trace.processes:
            raise Error("not-interposed", None, NOT_LOADED)
        return run

    def kernels(self, build: Build) -> Mapping[str, Kernel] | str:
        try:
            conversion = self.converted(build, NOTHING)
        except Error as error:
            return error.diagnostic.message
        self.subjects[build] = build.subject(conversion)
        return {one.kernel.name: one.kernel for one in conversion.attempts}


class Interposed:
    def __init__(self, command: Command, argument_sets: Sequence[Sequence[str]], metric: Metric) -> None:
        self._command, self._sets, self._metric = command, argument_sets, metric
        self._references = [command.reference(tuple(one)) for one in argument_sets]
        self._traces = [one.trace for one in self._references]
        builds = dict.fromkeys(one.build for trace in self._traces for one in trace.launches if one.build)
        self._profile = Profile(self._traces, {one: command.kernels(one) for one in builds})
        self._launches = {one: found for one in builds if (found := self._profile.launches(one))}
        hardware = command.options.profile.hardware
        self._times = {build: KernelTimes(found, hardware) for build, found in self._launches.items()}
        self._builds = [one for one in builds if one in command.subjects]
        self._expected = [self._results(at, run) for at, run in enumerate(self._references)]
        self.groups: Sequence[Group] = self._profile.groups
        self.device = next((name for trace in self._traces for name in trace.devices), None)

    @cached_property
    def obstacle(self) -> str | None:
        for trace in self._traces:
            if len(trace.owners) > 1:
                return "it uses OpenCL from several processes"
            if trace.obstacle or not trace.devices:
                return trace.obstacle or "it launches no kernel"
        results = [values for one in self._expected for values in one.arrays.values()]
        if not results:
            return "nothing that a kernel computes is read from a buffer"
        if not self.groups:
            return "no kernel whose source can be read takes a buffer of floats"
        if not any(np.isfinite(one).any() for one in results):
            return "its results are not finite already in float"
        again, _ = self._judged(NOTHING)
        if again.fault or again.error > self._command.options.tolerance:
            return "its results differ from one run to the next"
        return None

    @property
    def non_finite(self) -> list[str]:
        arrays = (pair for one in self._expected for pair in one.arrays.items())
        return sorted({name.partition(" ")[0] for name, values in arrays if not np.isfinite(values).all()})

    @cached_property
    def fingerprint(self) -> str:
        command, digest = self._command, hashlib.sha256()
        for values in (values for one in self._expected for values in one.arrays.values()):
            digest.update(values.tobytes())
        for launch in (one for trace in self._traces for one in trace.launches):
            digest.update(repr(replace(launch, build=None)).encode())
        subjects = [command.subjects[one] for one in self._builds]
        given = (
            command.words,
            self._sets,
            command.options,
            command.timeout,
            self._metric.fingerprint,
            self.groups,
        )
        return repr((subjects, given, self.device, digest.hexdigest(), converter_stamp()))

    @cached_property
    def _original(self) -> tuple[dict[str, float], list[Way]]:
        """Its times by kernel, and its device's ways. They are kept, as the trials that go by them are."""
        if self.obstacle:
            return quietest([[one for trace in self._traces for one in trace.times]]), []
        path = cache_path("trials", self.fingerprint, "the original")
        if not (stored := cache.read(path)):
            runs = [times for _ in range(REPEATS) if (times := self._timed(NOTHING))]
            if not runs:
                raise Error("original-failed", None, "the original fails when it is run again")
            ways = list(map(astuple, self._traces[0].measured_ways))
            cache.write(path, stored := json.dumps([quietest(runs), ways]).encode())
        seconds, ways = json.loads(stored)
        return seconds, [Way(direction, method, tuple(x), tuple(y)) for direction, method, x, y in ways]

    @property
    def measured(self) -> float | None:
        return sum(self._original[0].values())

    @property
    def ways(self) -> Sequence[Way]:
        known = self._command.options.profile.transfers or self._original[1] or assumed_ways()
        return [one for one in known if one.method in _METHODS]

    def forecast(self, choices: Choices | None) -> Forecast:
        """A kernel's time is the original's measured one, times the share that the model predicts."""
        before, after = self._predicted(NOTHING), self._predicted(choices or NOTHING)
        seconds = {name: self._original[0].get(name, 0) * after[name] / before[name] for name in before}
        conversions = [self._command.converted(one, choices or NOTHING) for one in self._builds]
        refused = {path: why for one in conversions for path, why in self._refused(one).items()}
        reasons = {
            one.names[0]: refused[path] for one in self.groups for path in one.parameters if path in refused
        } | self._profile.reasons
        return Forecast(
            seconds,
            frozenset(one.names[0] for one in self.groups) - reasons.keys(),
            frozenset(one.kernel.name for each in conversions for one in each.attempts if one.emitted),
            reasons,
        )

    def _predicted(self, choices: Choices) -> dict[str, float]:
        sums = defaultdict[str, float](float)
        for build, times in self._times.items():
            attempts = self._command.converted(build, choices).attempts
            for name, seconds in times.of(attempts, launched=False).items():
                sums[name] += seconds
        wanted = self._command.options.kernels
        return {name: seconds for name, seconds in sums.items() if not wanted or name in wanted}

    def _refused(self, conversion: Conversion) -> dict[str, str]:
        """Why each parameter that is not narrowed is not."""
        found, wanted = {}, self._command.options.kernels
        for attempt in conversion.attempts:
            name, pins = attempt.kernel.name, attempt.planner.pins if attempt.planner else {}
            reasons = {buffer.name: f"in {name}, {pin.reason}" for buffer, pin in pins.items()}
            narrowed, otherwise = narrowed_in(attempt), f"{name} does not narrow it"
            if wanted and name not in wanted:
                narrowed, otherwise = set(), f"--kernel does not name {name}"
            elif attempt.refusal:
                otherwise = f"{name} is kept: {attempt.refusal.reason}"
            for one in (one for one in attempt.kernel.parameters if one.name not in narrowed):
                found[f"{name}.{one.name}"] = reasons.get(one.name, otherwise)
        return found

    def run(self, choices: Choices) -> Verdict:
        """The original is timed again beside each candidate, because a machine's speed drifts."""
        narrowed = {path for one in choices.buffers if one.is_narrowed for path in one.parameters}
        for group in (one for one in self.groups if narrowed.intersection(one.parameters)):
            if reason := self._profile.reasons.get(group.label):  # The choices are from other arguments.
                return Verdict(math.inf, f"{group.label} must stay float: {reason}")
        verdict, times = self._judged(choices)
        if verdict.fault:
            return verdict
        originals: list[Times] = [[one for trace in self._traces for one in trace.times]]
        candidates = [times]
        if verdict.error <= self._command.options.tolerance:
            originals, candidates = [], []
            for turn in range(REPEATS):
                before, after = self._timed(NOTHING), self._timed(choices)
                if not before or not after:
                    return Verdict(verdict.error, "it fails when it is run again")
                originals.append(before)
                candidates.append(after)
                if turn and min(map(total, candidates)) > _HOPELESS * max(map(total, originals)):
                    break
        return replace(verdict, seconds=sum(self._original[0].values()) * share_of(originals, candidates))

    def _judged(self, choices: Choices) -> tuple[Verdict, Times]:
        worst, times = 0.0, list[tuple[str, float]]()
        for at, expected in enumerate(self._expected):
            run = self._run(at, Mode.RECORDED, choices)
            try:
                if fault := _fault(run):
                    return Verdict(math.inf, fault), []
                worst = max(worst, self._metric.error(expected, actual := self._results(at, run)))
                times += run.trace.times
            finally:
                shutil.rmtree(run.folder)
        return Verdict(worst, histograms=histograms(expected, actual)), times

    def _timed(self, choices: Choices) -> Times | None:
        runs = [self._run(at, Mode.TIMED, choices) for at in range(len(self._sets))]
        for run in runs:
            shutil.rmtree(run.folder)
        return None if any(map(_fault, runs)) else [one for run in runs for one in run.trace.times]

    def _run(self, at: int, mode: Mode, choices: Choices) -> Run:
        for build in self._builds:  # Now, and not against the clock.
            self._command.converted(build, choices)
        timeout = self._command.timeout or _PATIENCE * self._references[at].ending.seconds + _BUILDING_SECONDS
        return self._command.run(self._sets[at], mode, choices, timeout)

    def _results(self, at: int, run: Run) -> Results:
        return self._profile.results(at, run.trace, (run.folder / "stdout").read_bytes())


def _fault(run: Run) -> str | None:
    if cause := run.trace.stale or run.trace.failed or run.trace.obstacle:
        return cause
    if run.ending.failure:
        return run.ending.failure.message.partition("; ")[0]
    return f"it exits with {run.ending.status}" if run.ending.status else None
