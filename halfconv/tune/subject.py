"""What the search needs of the thing that it tunes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from halfconv.choices import Choices
from halfconv.models.transfers import Way
from halfconv.tune.groups import Group


@dataclass(frozen=True)
class Forecast:
    """What a conversion comes to, without running it."""

    kernels: Mapping[str, float]  # The predicted seconds of all the launches of each.
    narrowed: frozenset[str]  # The names of the buffers that did get another format.
    converted: frozenset[str]  # Of the kernels.
    reasons: Mapping[str, str]  # Why a buffer did not.
    mapped: frozenset[str] = frozenset()  # The kernels whose threads are not their author's.


@dataclass(frozen=True)
class Verdict:
    error: float  # By the user's metric.
    fault: str = ""  # Whatever fails it besides, such as a crash or a changed exit status.
    seconds: float | None = None  # Of transfers, conversions and kernels, if they were measured.
    histograms: Mapping[str, Sequence[int]] = field(default_factory=dict)  # By buffer, on the last set.
    doubts: Sequence[str] = ()  # What does not fail it, and may on other data.


class Subject(Protocol):
    """It has been profiled, on every set of arguments that the search may see."""

    @property
    def groups(self) -> Sequence[Group]: ...

    @property
    def ways(self) -> Sequence[Way]:
        """Of copying to and from its device."""

    @property
    def obstacle(self) -> str | None:
        """Why no trial could show that a conversion is right."""

    @property
    def non_finite(self) -> list[str]:
        """The buffers that come back from the original with values that are not finite."""

    @property
    def measured(self) -> float | None:
        """The original's `Verdict.seconds`."""

    @property
    def fingerprint(self) -> str:
        """Changes with all that a verdict depends on, other than the choices."""

    def forecast(self, choices: Choices | None) -> Forecast:
        """None stands for the original."""

    def run(self, choices: Choices) -> Verdict:
        """A build that fails, a crash and a hang are each a fault."""
