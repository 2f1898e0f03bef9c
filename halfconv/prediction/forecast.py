"""Predictions for a kernel and its conversion, held to whatever has been measured."""

from dataclasses import dataclass

from halfconv.models.counters import Counted
from halfconv.models.prediction import Prediction, predict, sweep
from halfconv.models.profile import Profile
from halfconv.models.work import Clocks, Sample, Work


@dataclass(frozen=True)
class Version:
    work: Work
    anchor: Sample | None = None

    def on(self, profile: Profile) -> Prediction:
        return predict(self.work, profile, self._clocks, self.anchor)

    def swept(self, profile: Profile) -> list[Prediction]:
        return sweep(self.work, profile, self.anchor)

    @property
    def _clocks(self) -> Clocks | None:
        return self.anchor.clocks if self.anchor else None


def versions(
    original: Work, converted: Work, profile: Profile, seconds: float | None, counted: Counted | None
) -> tuple[Version, Version]:
    """`seconds` and `counted` are of the original, on the GPU of that profile."""
    if not counted:
        anchor = Sample("", original, seconds) if seconds else None
        return Version(original, anchor), Version(converted, anchor)
    # The profiler saw a launch of its own size, and only the original.
    theirs, factor = profiled(counted, seconds), counted.work.warps / original.warps
    anchor = Sample("", original.scaled(factor), theirs.on(profile).seconds, clocks=counted.clocks)
    return theirs, Version(converted.scaled(factor), anchor)


def profiled(counted: Counted, seconds: float | None) -> Version:
    return Version(
        counted.work, Sample("", counted.work, seconds, clocks=counted.clocks) if seconds else counted.sample
    )
