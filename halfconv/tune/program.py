"""A whole CUDA program, as the search sees it. Trials are those of `check`."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from halfconv.check.runs import Run
from halfconv.check.session import Outcome, Programs, Reference
from halfconv.choices import Choices
from halfconv.conversion import Conversion, convert_sources
from halfconv.models.transfers import Way, assumed_ways
from halfconv.plan import Options
from halfconv.plan_file import subjects_of
from halfconv.programs.build import BuildError
from halfconv.project import Source
from halfconv.tune.forecasts import KernelTimes
from halfconv.tune.groups import Group
from halfconv.tune.profiling import groups_in, launches_in, results_of
from halfconv.tune.quality import Metric
from halfconv.tune.subject import Forecast, Verdict

# With another metric, `check` is left to find crashes, a changed status and values that are not finite.
_ANY_ERROR = 1e6


class Profiled:
    """The original, built, and run on each set of arguments. Raises Error if it fails."""

    def __init__(
        self, sources: Sequence[Source], options: Options, folder: Path, timeout: float | None
    ) -> None:
        self.sources, self.options, self.folder, self.timeout = sources, options, folder, timeout
        self.converted = lru_cache(maxsize=8)(self._converted)
        self.programs = Programs(sources, options, folder)
        # A plan that narrows nothing finds the kernels and the buffers soonest.
        self.plain = self.converted(Choices("half", (), ()))
        self._references: dict[tuple[str, ...], Reference] = {}

    def _converted(self, choices: Choices) -> Conversion:
        options = replace(self.options, storage=choices.storage, choices=choices)
        return convert_sources([source.for_clang() for source in self.sources], options)

    def reference(self, arguments: Sequence[str]) -> Reference:
        if (key := tuple(arguments)) not in self._references:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            self._references[key] = self.programs.reference(self.plain, folder, arguments, self.timeout)
        return self._references[key]


class Program:
    def __init__(self, profiled: Profiled, argument_sets: Sequence[Sequence[str]], metric: Metric) -> None:
        self._profiled, self._sets, self._metric = profiled, argument_sets, metric
        self._references = [profiled.reference(arguments) for arguments in argument_sets]
        self._traces = [one.run.trace for one in self._references]
        launches = launches_in(self._traces, self._references[0].setting.kernels)
        self._times = KernelTimes(launches, profiled.options.profile.hardware)
        self.groups: Sequence[Group] = groups_in(self._traces, profiled.plain.buffers)
        self.ways: Sequence[Way] = profiled.options.profile.transfers or assumed_ways()

    @property
    def obstacle(self) -> str | None:
        for run in (one.run for one in self._references):
            if run.ending.status:
                return f"the original exits with {run.ending.status}"
        downloads = [one for trace in self._traces for one in trace.downloads if one.launches_before]
        if not downloads:
            return "nothing that a kernel computes is downloaded"
        if all(one.scan.non_finite and one.scan.low is None for one in downloads):
            return "its results are not finite already in float"
        return None

    @property
    def non_finite(self) -> list[str]:
        downloads = (one for trace in self._traces for one in trace.downloads)
        return list(dict.fromkeys(one.buffer.name for one in downloads if one.scan.non_finite))

    @property
    def measured(self) -> float | None:
        return self._seconds([one.run for one in self._references], None)

    @cached_property
    def fingerprint(self) -> str:
        profiled, digest = self._profiled, hashlib.sha256()
        for results in (results_of(one.run) for one in self._references):
            for values in results.arrays.values():
                digest.update(values.tobytes())
        given = profiled.sources, profiled.options, self._sets, self._metric.fingerprint, profiled.timeout
        return repr((subjects_of(profiled.plain.units), given, profiled.programs.device, digest.hexdigest()))

    def forecast(self, choices: Choices | None) -> Forecast:
        conversion = self._profiled.converted(choices) if choices else self._profiled.plain
        return Forecast(
            self._times.of(conversion.attempts),
            frozenset(one.name for one in conversion.buffers if one.format != one.original),
            frozenset(one.kernel.name for one in conversion.attempts if one.is_launched),
            {one.name: one.reason for one in conversion.buffers if one.reason},
            frozenset(one.kernel.name for one in conversion.attempts if one.plan and one.plan.mapping),
        )

    def run(self, choices: Choices) -> Verdict:
        programs, conversion = self._profiled.programs, self._profiled.converted(choices)
        try:
            executable = programs.built(conversion)
        except BuildError:
            return Verdict(math.inf, "it does not build")
        tolerance = self._profiled.options.tolerance if self._metric == Metric() else _ANY_ERROR
        worst, runs, doubts = 0.0, list[Run](), list[str]()
        try:
            for reference in self._references:
                outcome = programs.compare(
                    reference, conversion, executable, tolerance, self._profiled.timeout
                )
                assert outcome.match
                runs.append(outcome.match.other)
                worst = max(worst, self._error(outcome))
                doubts += _doubts(outcome)
                if faults := [one.message for one in outcome.diagnostics if one.severity == "error"]:
                    return Verdict(worst, faults[0].partition("; ")[0])
            results = outcome.match.comparison.results.items() if outcome.match else ()
            counts = {buffer.name: one.difference.histogram for buffer, one in results if one.difference}
            return Verdict(worst, "", self._seconds(runs, choices), counts, doubts)
        finally:
            for folder in (executable.path.parents[1], *(run.folder for run in runs)):
                shutil.rmtree(folder)

    def _error(self, outcome: Outcome) -> float:
        match = outcome.match
        if not match or match.was_cut_short:
            return math.inf
        if self._metric == Metric():
            return max((one.error or 0 for one in match.comparison.results.values()), default=0)
        steering = {buffer for buffer, one in match.comparison.results.items() if one.is_progress}
        runs = match.original, match.other
        return self._metric.error(*(results_of(*pair, steering) for pair in (runs, runs[::-1])))

    def _seconds(self, runs: Sequence[Run], choices: Choices | None) -> float | None:
        """A helper converts between its calls, where the recorder does not see, so copies go by the table."""
        if self._profiled.programs.device != "gpu":
            return None
        chosen = choices.buffers if choices else [group.wide for group in self.groups]
        copies = (
            group.transfer_seconds(one, self.ways) for group, one in zip(self.groups, chosen, strict=True)
        )
        return sum(copies) + sum(launch.seconds for run in runs for launch in run.trace.launches)


def _doubts(outcome: Outcome) -> Iterator[str]:
    yield from (one.message.partition("; ")[0] for one in outcome.diagnostics if one.severity == "warning")
    for buffer, result in outcome.match.comparison.results.items() if outcome.match else ():
        for updates in (one for one in result.updates if 2 * one.lost > one.made):
            yield f"{buffer.name} loses {updates.lost:,} of {updates.made:,} updates, and may drift with time"
