"""One check from start to end: build, convert, run, and judge."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from halfconv.check.blame import Blame, Culprit
from halfconv.check.kernels import Kernels
from halfconv.check.names import Names
from halfconv.check.outputs import tail
from halfconv.check.recording import Setting
from halfconv.check.runs import COMPILE_FLAGS, Run, Runner
from halfconv.check.verdict import INCONCLUSIVE, Match, error, judge
from halfconv.conversion import Conversion, convert_sources
from halfconv.diagnostics import Diagnostic, Error
from halfconv.plan import Options
from halfconv.programs.build import BuildError, Executable, build, resolve_device
from halfconv.project import Source

# A loop that waits for float's precision may never end in half. These bound it by what the original took.
_MORE_LAUNCHES, _SPARE_LAUNCHES = 10, 1000
_MORE_SECONDS, _SPARE_SECONDS = 20, 60


@dataclass
class Outcome:
    device: str
    conversion: Conversion
    diagnostics: list[Diagnostic]
    match: Match | None = None
    culprit: Culprit | None = None
    log: list[str] = field(default_factory=list)  # The last words of a program or compiler that failed.

    @property
    def status(self) -> str:
        errors = {one.name for one in self.diagnostics if one.severity == "error"}
        return "failed" if errors.difference(INCONCLUSIVE) else "inconclusive" if errors else "passed"


class OriginalError(Error):
    def __init__(self, run: Run) -> None:
        ending = run.ending
        problem = ending.failure or next((one for one in ending.problems if one.severity == "error"), None)
        cause = problem.message if problem else f"it exits with {ending.status} before it downloads anything"
        super().__init__(problem.name if problem else "original-failed", None, f"the original fails: {cause}")
        self.log = [line for line in tail(run) if cause not in line]

    def __str__(self) -> str:
        return "\n".join([str(self.diagnostic), *(f"  | {line}" for line in self.log)])


@dataclass(frozen=True)
class Reference:
    """The original's run on one set of arguments."""

    runner: Runner
    run: Run
    setting: Setting


class Programs:
    """The original and its conversions, built in `folder`, which comes from `process.scratch`.

    Raises Error if the original does not build.
    """

    def __init__(self, sources: Sequence[Source], options: Options, folder: Path) -> None:
        self._sources, self._options, self._folder = sources, options, folder
        self.device = resolve_device(options.device)
        self._original = self._build(sources)

    @cached_property
    def conversion(self) -> Conversion:
        return convert_sources([source.for_clang() for source in self._sources], self._options)

    @cached_property
    def _converted(self) -> Executable | BuildError:
        try:
            return self.built(self.conversion)
        except BuildError as failure:
            return failure

    def check(self, arguments: Sequence[str], timeout: float | None) -> Outcome:
        """Raises Error if the original does not run."""
        conversion = self.conversion
        if not any(attempt.emitted for attempt in conversion.attempts):
            message = "no kernel was converted, so there is nothing to compare"
            return Outcome(self.device, conversion, [error("nothing-compared", message)])
        if isinstance(self._converted, BuildError):
            message = "the converted program does not build, though the original does; please report it"
            log = str(self._converted).splitlines()[1:]
            return Outcome(self.device, conversion, [error("converted-failed", message)], log=log)
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            reference = self.reference(conversion, Path(folder), arguments, timeout)
            return self.compare(reference, conversion, self._converted, self._options.tolerance, timeout)

    def built(self, conversion: Conversion) -> Executable:
        """Raises BuildError."""
        return self._build(_written(conversion, self._sources, self._folder / "converted"))

    def _build(self, sources: Sequence[Source]) -> Executable:
        return build(sources, self._folder, self.device, arch=self._options.arch, compile_flags=COMPILE_FLAGS)

    def reference(
        self, conversion: Conversion, folder: Path, arguments: Sequence[str], timeout: float | None
    ) -> Reference:
        """`conversion` names the buffers and the kernels. Raises Error if the original does not run."""
        names, runner = Names(conversion.buffers), Runner(folder, arguments)
        setting = Setting(Kernels(conversion.attempts), names.describe, conversion.options.storage)
        run = runner.run(self._original, setting, timeout)
        has_problem = run.ending.failure or any(one.severity == "error" for one in run.ending.problems)
        if has_problem or (run.ending.status and not run.trace.downloads):
            raise OriginalError(run)
        names.assign(run.trace.buffers)
        return Reference(runner, run, setting)

    def compare(
        self,
        reference: Reference,
        conversion: Conversion,
        converted: Executable,
        tolerance: float,
        timeout: float | None,
    ) -> Outcome:
        first, runner, storage = reference.run, reference.runner, conversion.options.storage
        names, kernels = Names(conversion.buffers), Kernels(conversion.attempts)
        if conversion.options.choices:
            names.follow(first.trace.buffers)
        most_launches = _MORE_LAUNCHES * len(first.trace.launches) + _SPARE_LAUNCHES
        setting = Setting(kernels, names.describe, storage, first.places, most_launches)
        timeout = timeout or _MORE_SECONDS * first.seconds + _SPARE_SECONDS
        second = runner.run(converted, setting, timeout)
        names.assign([*first.trace.buffers, *second.trace.buffers])
        match, control = Match.of(first, second, tolerance), None
        if match.data_differs or match.output_differs:
            again = runner.run(self._original, setting, timeout)
            match, control = match.given(again), Match.of(first, again, tolerance).given(again)
        diagnostics, culprit = judge(match, control, Blame(match.comparison, kernels, storage))
        log = tail(second) if match.was_cut_short else []
        return Outcome(self.device, conversion, diagnostics, match, culprit, log)


def _written(conversion: Conversion, sources: Sequence[Source], folder: Path) -> list[Source]:
    tree = conversion.tree()
    for name, content in tree.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [
        replace(source, path=str(folder / name)) for source, name in zip(sources, tree.inputs, strict=True)
    ]
