"""Says what a comparison comes to. A check passes only if it has no error to tell of."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.check.blame import Blame, Culprit
from halfconv.check.comparison import Comparison, Result
from halfconv.check.outputs import Output, compare_outputs
from halfconv.check.runs import Run
from halfconv.check.trace import Buffer, Download, Step
from halfconv.diagnostics import Diagnostic, Span, listed

# Errors that say that the check could not tell, not that the conversion is wrong.
INCONCLUSIVE = ("nothing-compared", "different-inputs", "original-failed")
_OUTLIER = 10  # Times the tolerance, of a buffer's largest value.
_MANY = 0.1  # Of a buffer's elements.


def error(name: str, message: str, span: Span | None = None) -> Diagnostic:
    return Diagnostic("error", name, span, message)


def _warning(name: str, message: str, span: Span | None = None) -> Diagnostic:
    return Diagnostic("warning", name, span, message)


@dataclass
class Match:
    """A later run against the original's."""

    original: Run
    other: Run
    comparison: Comparison
    outputs: list[Output]

    @classmethod
    def of(cls, original: Run, other: Run, tolerance: float) -> "Match":
        return cls(original, other, Comparison(original.trace, other.trace, tolerance), []).given(None)

    def given(self, again: Run | None) -> "Match":
        """With the outputs compared, less the numbers that vary in a second run of the original."""
        if self.was_cut_short:
            return self
        tolerance, in_step = self.comparison.tolerance, not self.comparison.parting
        return replace(self, outputs=compare_outputs(self.original, self.other, tolerance, in_step, again))

    @property
    def was_cut_short(self) -> bool:
        return bool(self.other.ending.failure or self.other.is_runaway)

    @property
    def wrong(self) -> list[Buffer]:
        """What a run that ended early never came to download is not wrong for that."""
        results, has_ended = self.comparison.results, self.other.ending.status != self.original.ending.status
        return [one for one in self.comparison.wrong if not (has_ended and results[one].mismatch)]

    @property
    def data_differs(self) -> bool:
        return bool(self.wrong or self.comparison.changed_input)

    @property
    def output_differs(self) -> bool:
        statuses = self.original.ending.status, self.other.ending.status
        return statuses[0] != statuses[1] or any(output.fails for output in self.outputs)


def judge(match: Match, control: Match | None, blame: Blame) -> tuple[list[Diagnostic], Culprit | None]:
    """`control` is a second run of the original. It shows whether a difference is the conversion's."""
    if control and control.data_differs:
        return [_unrepeatable(control)], None
    if status := match.original.ending.status:
        message = f"the original exits with {status}, so it is no reference; make it succeed first"
        return [error("original-failed", message)], None
    comparison = match.comparison
    found = [*(_wrong(buffer, comparison) for buffer in match.wrong), *_failures(match)]
    if control and control.output_differs and match.output_differs and not match.was_cut_short:
        found.append(_unrepeatable(control))
    else:
        found += _changed_outputs(match)
    stalled = [one.buffer for one in comparison.stalls() if one.is_fast(comparison.tolerance)]
    culprit = None
    if suspects := match.wrong or stalled:
        culprit = blame.culprit(suspects)
    elif any(one.name not in INCONCLUSIVE for one in found):
        if comparison.faults or comparison.stalls():
            culprit = blame.culprit(list(comparison.results))
        elif not match.was_cut_short:
            found += _closest(comparison, blame)
    found = [culprit.diagnostic, *found] if culprit else found
    found = found or list(_nothing_compared(match))
    return [*found, *_remarks(match), *(() if found else _cautions(comparison))], culprit


def _wrong(buffer: Buffer, comparison: Comparison) -> Diagnostic:
    result = comparison.results[buffer]
    found, download = result.difference, result.download
    assert download
    if result.mismatch or not found:
        account = f"in the converted program, {buffer.name} {result.mismatch}"
    elif found.overflowed:
        account = f"{buffer.name} comes back with {found.overflowed} new infinite or NaN values"
    else:
        account = (
            f"{buffer.name} comes back off by {found.relative_l2:.1e} (relative L2), more than the "
            f"tolerance of {comparison.tolerance:g}"
        )
    return error("wrong-result", f"after launch {download.launches_before}, {account}", download.site)


def _failures(match: Match) -> Iterator[Diagnostic]:
    ours, theirs, ending = match.original.trace, match.other.trace, match.other.ending
    last = theirs.launches[-1] if theirs.launches else None
    if match.other.is_runaway:
        yield error(
            "converted-failed",
            f"the converted program was stopped after {len(theirs.launches)} launches, where the original "
            f"makes {len(ours.launches)}; a loop may be waiting for a precision that it cannot reach",
        )
    elif ending.failure:
        how = (
            f"timed out after {ending.seconds:.0f} s" if ending.timed_out else f"crashed with {ending.signal}"
        )
        message = f"the converted program {how}, {f'in or after {last}' if last else 'before any launch'}"
        yield error("converted-failed", f"{message}; the original ran for {match.original.seconds:.1f} s")
    for problem in ending.problems:
        if problem.severity == "error" and problem not in match.original.ending.problems:
            yield error("converted-failed", f"in the converted program, {problem.message}")
    known = {(launch.kernel, launch.error) for launch in ours.launches}
    new = (one for one in theirs.launches if one.error and (one.kernel, one.error) not in known)
    if failed := next(new, None):
        yield error("converted-failed", f"{failed} fails with {failed.error} only once it is converted")
    for name in theirs.copy_errors.keys() - ours.copy_errors.keys():
        yield error("converted-failed", f"a copy fails with {name} only in the converted program")


def _changed_outputs(match: Match) -> Iterator[Diagnostic]:
    before, after = match.original.ending.status, match.other.ending.status
    if before != after and not match.was_cut_short:
        yield error(
            "changed-status", f"the converted program exits with {after}, and the original with {before}"
        )
    for output in (one for one in match.outputs if one.fails):
        change = next(one for one in output.changes if one.fails)
        yield error("changed-output", f"{output.name} differs: {change.reason}")


def _closest(comparison: Comparison, blame: Blame) -> Iterator[Diagnostic]:
    """For a program that is harder to please than the tolerance."""
    errors = {buffer: result.error for buffer, result in comparison.results.items() if result.error}
    for buffer in sorted(errors, key=errors.__getitem__)[-1:]:
        message = f"every download is within the tolerance, and {buffer.name} is furthest off, by "
        message += f"{errors[buffer]:.1e}; loosen the program's own test if it is meant for float"
        if culprit := blame.culprit([buffer]):
            message += f", or for {culprit.launch} try {culprit.advice}"
        yield Diagnostic("note", "within-tolerance", culprit.launch.site if culprit else None, message)


def _unrepeatable(control: Match) -> Diagnostic:
    comparison, span = control.comparison, None
    if comparison.changed_input:
        launch, buffer = comparison.changed_input
        what, span = f"{buffer.name if buffer else 'an argument'} differs before {launch}", launch.site
    else:
        what = f"{control.wrong[0].name} comes back different" if control.wrong else "its output differs"
    return error(
        "different-inputs",
        f"the runs got different inputs, or the program has a race: when the original itself is run twice, "
        f"{what}. Nothing can be said of the conversion; give the program a fixed seed",
        span,
    )


def _nothing_compared(match: Match) -> Iterator[Diagnostic]:
    trace, comparison = match.original.trace, match.comparison
    blind = [buffer.name for buffer, result in comparison.results.items() if _is_all_non_finite(result)]
    if not trace.launches:
        yield error("nothing-compared", "the program launches no kernel; give it the arguments that it needs")
    elif comparison.first_converted is None:
        yield error("nothing-compared", "no converted kernel ran, so there is nothing to compare")
    elif blind:
        message = f"every value of {listed(blind)} is infinite or NaN in the original already"
        yield error("nothing-compared", f"{message}; give it data on which it works")
    elif not _has_seen_results(comparison):
        message = "the program downloads nothing that a converted kernel computes; copy a result to the host"
        yield error("nothing-compared", message)


def _has_seen_results(comparison: Comparison) -> bool:
    """A result may also take a way that is not recorded, such as cuBLAS. Its rounding then gives it away."""
    compared = {buffer: result for buffer, result in comparison.results.items() if result.compared}
    feeding = comparison.original.feeding(compared)
    launches = (
        launch for launch in comparison.other.launches if launch.entry != launch.kernel and not launch.error
    )
    written = {use.buffer for launch in launches for use in launch.uses if use.may_write}
    return bool(written & feeding) or any(
        result.error and not buffer.format for buffer, result in compared.items()
    )


def _is_all_non_finite(result: Result) -> bool:
    return bool(result.already_non_finite and not result.already_non_finite.compared)


def _remarks(match: Match) -> Iterator[Diagnostic]:
    comparison, ours, theirs = match.comparison, match.original.trace, match.other.trace
    for buffer, result in comparison.results.items():
        if (found := result.already_non_finite) and result.download:
            message = (
                f"{found.already_non_finite} of {found.elements} values of {buffer.name} are infinite or NaN "
            )
            yield _warning(
                "already-non-finite", message + "in the original; the rest are compared", buffer.span
            )
    if comparison.parting and not match.was_cut_short:
        one, other = map(_doing, comparison.parting)
        message = (
            f"the original makes {len(ours.launches)} launches and the converted program "
            f"{len(theirs.launches)}. They part where one {one} and the other {other}; from there on, only "
            "results are compared"
        )
        yield _warning("different-launches", message)
    if failed := next((launch for launch in ours.launches if launch.error), None):
        yield _warning("failed-call", f"in the original, {failed} fails with {failed.error}", failed.site)
    for name, site in ours.copy_errors.items():
        yield _warning("failed-call", f"in the original, a copy fails with {name}", site)
    if ours.unseen:
        yield _warning(
            "not-recorded", f"what {listed(sorted(ours.unseen))} computes or copies is not looked at"
        )


def _cautions(comparison: Comparison) -> Iterator[Diagnostic]:
    """What a check that passes should not keep to itself."""
    results = comparison.results.items()
    judged = {
        buffer: result.difference
        for buffer, result in results
        if result.difference and not result.is_progress
    }
    for buffer, found in judged.items():
        if (worst := found.worst) and worst.error > _OUTLIER * comparison.tolerance * found.largest:
            message = f"{buffer.name} is within the tolerance as a whole, but its element {worst.index} is "
            yield _warning("outlier", f"{message}{worst.actual:.6g}, not {worst.expected:.6g}", buffer.span)
        if found.differing and buffer.element is not None and buffer.element.kind != "f":
            message = f"{found.differing} of the {found.elements} integers in {buffer.name} differ, within "
            message += "the tolerance; if they are indices or labels, that is a wrong result"
            yield _warning("changed-integers", message, buffer.span)
        if found.flushed > _MANY * found.elements:
            message = f"{buffer.name} is within the tolerance as a whole, but {found.flushed} of its "
            yield _warning("flush-to-zero", f"{message}{found.elements} values become zero", buffer.span)
    if not any(
        one.scan.low or one.scan.high or one.scan.low is None for one in comparison.original.downloads
    ):
        yield _warning("all-zero", "every finite value that is downloaded is zero, so this shows little")
    for fault in (one for one in comparison.faults.values() if one.kind == "overflow"):
        message = f"{fault.buffer.name} overflows at {fault.launch}, though no result shows it with this data"
        yield _warning("overflow", message, fault.launch.site)
    for stall in comparison.stalls():
        message = f"{stall.launch.kernel} loses most of its updates to {stall.buffer.name}, each about "
        message += f"{stall.rate:.1e} of a value; check again if it is to run for many more steps"
        yield _warning("lost-updates", message, stall.launch.site)


def _doing(step: Step | None) -> str:
    return (
        "ends"
        if step is None
        else f"downloads {step.buffer.name}"
        if isinstance(step, Download)
        else f"makes {step}"
    )
