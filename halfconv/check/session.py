"""One check from start to end: build, convert, run, and judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from halfconv.programs import process
from halfconv.programs.build import BuildError, build, resolve_device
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


def check_program(
    sources: Sequence[Source], options: Options, arguments: Sequence[str], timeout: float | None
) -> Outcome:
    """Raises Error if the original does not build or run."""
    device = resolve_device(options.device)
    with process.scratch() as folder:
        original = build(sources, folder, device, arch=options.arch, compile_flags=COMPILE_FLAGS)
        conversion = convert_sources([source.for_clang() for source in sources], options)
        if not any(attempt.emitted for attempt in conversion.attempts):
            message = "no kernel was converted, so there is nothing to compare"
            return Outcome(device, conversion, [error("nothing-compared", message)])
        try:
            written = _written(conversion, sources, folder / "converted")
            converted = build(written, folder, device, arch=options.arch, compile_flags=COMPILE_FLAGS)
        except BuildError as failure:
            message = "the converted program does not build, though the original does; please report it"
            return Outcome(
                device, conversion, [error("converted-failed", message)], log=str(failure).split("\n")[1:]
            )

        runner, names, kernels = (
            Runner(folder, arguments),
            Names(conversion.buffers),
            Kernels(conversion.attempts),
        )
        setting = Setting(kernels, names.describe, options.storage)
        first = runner.run(original, setting, timeout)
        has_problem = first.ending.failure or any(one.severity == "error" for one in first.ending.problems)
        if has_problem or (first.ending.status and not first.trace.downloads):
            raise OriginalError(first)

        most_launches = _MORE_LAUNCHES * len(first.trace.launches) + _SPARE_LAUNCHES
        setting = replace(setting, originals=first.places, most_launches=most_launches)
        timeout = timeout or _MORE_SECONDS * first.seconds + _SPARE_SECONDS
        second = runner.run(converted, setting, timeout)
        names.assign([*first.trace.buffers, *second.trace.buffers])
        match, control = Match.of(first, second, options.tolerance), None
        if match.data_differs or match.output_differs:
            control = Match.of(first, runner.run(original, setting, timeout), options.tolerance)
        diagnostics, culprit = judge(match, control, Blame(match.comparison, kernels, options.storage))
        return Outcome(device, conversion, diagnostics, match, culprit, tail(second) * match.was_cut_short)


def _written(conversion: Conversion, sources: Sequence[Source], folder: Path) -> list[Source]:
    tree = conversion.tree()
    for name, content in tree.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [
        replace(source, path=str(folder / name)) for source, name in zip(sources, tree.inputs, strict=True)
    ]
