"""The words and JSON for a search's trials and its result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from halfconv import report
from halfconv.choices import BufferChoice, Choices
from halfconv.cli.output import as_json, is_page
from halfconv.conversion import Conversion
from halfconv.diagnostics import listed
from halfconv.models.profile import Profile
from halfconv.tune.quality import Metric
from halfconv.tune.session import Tuned
from halfconv.tune.trials import Trial
from halfconv.units import quantity

_MOST_NAMED = 6


def said_of_choices(choices: Choices) -> str:
    narrowed, wired = (
        [name for one in choices.buffers if getattr(one, test) for name in one.names]
        for test in ("is_narrowed", "wire")
    )
    some = listed(narrowed) if len(narrowed) <= _MOST_NAMED else f"{len(narrowed)} buffers"
    parts = [f"{some} in {choices.storage}" if narrowed else "memory access alone"]
    parts += [f"{listed(wired)} only on the bus"] * bool(wired)
    parts += [f"{one.arith} arithmetic in {one.name}" for one in choices.kernels if one.arith != "float"]
    return ", ".join(parts + [f"{one.name} {one.width} wide" for one in choices.kernels if one.width])


def said_of_trial(trial: Trial) -> str:
    verdict = trial.verdict
    outcome = "passes" if trial.passed else f"fails: {verdict.fault}" if verdict.fault else "fails"
    return (
        f"{said_of_choices(trial.choices)}: error {verdict.error:.1e}, {outcome}"
        + " (cached)" * trial.was_cached
    )


def summary(tuned: Tuned, metric: Metric, profile: Profile) -> Iterator[str]:
    subject, winner = tuned.trials.subject, tuned.winner
    if subject.non_finite:
        yield f"{listed(subject.non_finite)}: non-finite already in float; such values are not judged"
    if zeros := [one.label for one in subject.groups if one.downloads and one.seen == (0, 0)]:
        yield f"{listed(zeros)}: all zeros in the original, which shows nothing of precision"
    if tuned.obstacle:
        yield f"the original is kept: {tuned.obstacle}, so no trial could be judged"
        return
    label = "measured" if subject.measured else f"predicted for {profile.name}"
    yield from _buffers(tuned)
    yield f"\ntime of transfers, conversions and kernels, {label}, against {metric}:"
    yield f"  {quantity(tuned.trials.baseline, 's'):>10}{'1.00x':>8}{'0':>10}  the original"
    for trial in sorted(tuned.trials.made.values(), key=lambda one: -one.seconds):
        mark = "chosen: " if trial is winner else "" if trial.passed else "fails: "
        figures = f"{quantity(trial.seconds, 's'):>10}{tuned.trials.baseline / trial.seconds:7.2f}x"
        yield f"  {figures}{trial.verdict.error:10.1e}  {mark}{said_of_choices(trial.choices)}"
    if tuned.refuted:
        yield f"\non the last set: {said_of_trial(tuned.refuted)}\nso all the sets were searched together"
    if not winner:
        yield f"\nnothing within {tuned.trials.tolerance:g} beats the original, so it is kept"
        return
    gain = f"{tuned.trials.baseline / winner.seconds:.2f}x ({label})"
    count = f"{len(tuned.trials.made)} trial{'s' * (len(tuned.trials.made) > 1)}"
    yield f"\ntuned in {count}: {gain}, with an error of {winner.verdict.error:.1e} (measured)"
    yield from (f"but {doubt}" for doubt in dict.fromkeys(winner.verdict.doubts))
    if tuned.confirmation:
        yield f"confirmed on the last set, unseen by the search: error {tuned.confirmation.verdict.error:.1e}"
    elif tuned.unconfirmed:
        yield f"not confirmed, for on the last set {tuned.unconfirmed}"
    else:
        yield "to confirm it on data that the search does not see, add another set with --args"


def _buffers(tuned: Tuned) -> Iterator[str]:
    groups = tuned.trials.subject.groups
    chosen = tuned.winner.choices.buffers if tuned.winner else [group.wide for group in groups]
    rows = [("buffer", "bytes", "range seen", "stored as")]
    for group, choice in zip(groups, chosen, strict=True):
        seen = "{:.4g} to {:.4g}".format(*group.seen) if group.seen else "-"
        why = "" if choice.is_narrowed else tuned.reasons.get(group.label, "")
        rows.append((group.label, f"{group.size:,}", seen, _said_of_format(choice) + f" ({why})" * bool(why)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _said_of_format(choice: BufferChoice) -> str:
    said = (
        choice.format
        + ", 16 bits on the bus" * choice.wire
        + f" over 2^{choice.exponent}" * bool(choice.exponent)
    )
    methods = (("uploaded", choice.upload), ("downloaded", choice.download))
    return said + "".join(f", {done} by {method}" for done, method in methods if method != "loop")


def report_of(tuned: Tuned, metric: Metric, conversion: Conversion | None) -> dict[str, Any]:
    trials, winner = tuned.trials, tuned.winner
    tuning = {
        "status": "tuned" if winner else "kept",
        "reason": tuned.obstacle,
        "metric": "command" if metric.command else metric.name,
        "times": "measured" if trials.subject.measured else "predicted",
        "tolerance": trials.tolerance,
        "original_seconds": trials.baseline,
        "non_finite_in_original": trials.subject.non_finite,
        "buffers": [
            {"names": one.names, "bytes": one.size, "range": one.seen, "uploads": len(one.uploads)}
            | {"downloads": len(one.downloads), "parameters": one.parameters}
            | {"reason": tuned.reasons.get(one.label)}
            for one in trials.subject.groups
        ],
        "winner": winner and _trial(winner),
        "confirmation": tuned.confirmation and _trial(tuned.confirmation),
        "trials": [_trial(one) for one in trials.made.values()],
    }
    return (report.report_of(conversion) if conversion else {"format": report.FORMAT}) | {"tuning": tuning}


def report_content(path: str, report: dict[str, Any], conversions: Sequence[Conversion]) -> bytes:
    if not is_page(path):
        return as_json(report)
    from halfconv.page.writing import page

    return page(conversions, tuning=report["tuning"])


def _trial(trial: Trial) -> dict[str, Any]:
    error = trial.verdict.error
    return {
        "summary": said_of_choices(trial.choices),
        "passed": trial.passed,
        "error": error if math.isfinite(error) else None,
        "fault": trial.verdict.fault or None,
        "seconds": trial.seconds,
        "cached": trial.was_cached,
        "doubts": trial.verdict.doubts,
        "histograms": trial.verdict.histograms,
        "choices": asdict(trial.choices),
    }
