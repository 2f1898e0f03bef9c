"""One tuning from start to end: search, and confirm the winner on data that the search did not see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from halfconv.diagnostics import listed
from halfconv.tune.search import Search, Storage
from halfconv.tune.subject import Subject
from halfconv.tune.trials import Trial, Trials

Sets = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Tuned:
    trials: Trials
    winner: Trial | None  # None if the original is kept.
    reasons: dict[str, str] = field(default_factory=dict)  # Why a buffer could not be narrowed.
    obstacle: str | None = None  # Why there was no search.
    confirmation: Trial | None = None  # Of the winner, on the set that was held back.
    refuted: Trial | None = None  # An earlier winner that failed there, after which all sets were searched.
    unconfirmed: str | None = None  # Why the set that was held back shows nothing.


def tuned(
    subject_for: Callable[[Sets], Subject],
    sets: Sets,
    storages: Sequence[Storage],
    tolerance: float,
    progress: Callable[[Trial], None],
) -> Tuned:
    """With several sets of arguments, the last is held back."""
    first = _searched(subject_for(sets[:-1] or sets), storages, tolerance, progress)
    if len(sets) == 1 or not first.winner:
        return first
    unseen = subject_for(sets[-1:])
    if unseen.obstacle:
        return replace(first, unconfirmed=unseen.obstacle)
    verdict = unseen.run(first.winner.choices)
    passed = not verdict.fault and verdict.error <= tolerance
    trial = Trial(first.winner.choices, verdict, first.winner.seconds, passed, False)
    if passed:
        return Tuned(first.trials, first.winner, first.reasons, confirmation=trial)
    second = _searched(subject_for(sets), storages, tolerance, progress)
    return Tuned(second.trials, second.winner, second.reasons, second.obstacle, refuted=trial)


def _searched(
    subject: Subject, storages: Sequence[Storage], tolerance: float, progress: Callable[[Trial], None]
) -> Tuned:
    trials = Trials(subject, tolerance, progress)
    if subject.obstacle:
        return Tuned(trials, None, obstacle=subject.obstacle)
    search = Search(trials, storages)
    winner = search.best()
    reasons = {group.label: reason for group, reason in search.reasons.items()}
    for group in (one for one in subject.groups if one.unused):
        reasons[group.label] = f"no run used {listed(list(group.unused))}; add --args that do"
    return Tuned(trials, winner, reasons)
