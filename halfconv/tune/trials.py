"""Runs each candidate once. Verdicts are kept on disk, so an interrupted search resumes."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from halfconv.choices import Choices
from halfconv.devices import cache
from halfconv.files import cache_path
from halfconv.tune.subject import Forecast, Subject, Verdict


@dataclass(frozen=True)
class Trial:
    choices: Choices
    verdict: Verdict
    seconds: float  # Measured if the verdict's are, and otherwise predicted.
    passed: bool
    was_cached: bool


@dataclass
class Trials:
    subject: Subject
    tolerance: float
    progress: Callable[[Trial], None]
    made: dict[Choices, Trial] = field(default_factory=dict)
    _forecasts: dict[Choices | None, Forecast] = field(default_factory=dict)

    @property
    def baseline(self) -> float:
        return self.subject.measured or self.predicted(None)

    def forecast(self, choices: Choices | None) -> Forecast:
        if choices not in self._forecasts:
            self._forecasts[choices] = self.subject.forecast(choices)
        return self._forecasts[choices]

    def predicted(self, choices: Choices | None) -> float:
        """Of transfers, conversions and kernels together."""
        subject = self.subject
        chosen = choices.buffers if choices else [group.wide for group in subject.groups]
        pairs = zip(subject.groups, chosen, strict=True)
        copies = sum(group.transfer_seconds(choice, subject.ways) for group, choice in pairs)
        return copies + sum(self.forecast(choices).kernels.values())

    def of(self, choices: Choices) -> Trial:
        if choices not in self.made:
            path = cache_path("trials", self.subject.fingerprint, repr(choices))
            stored = cache.read(path)
            verdict = Verdict(**json.loads(stored)) if stored else self.subject.run(choices)
            cache.write(path, json.dumps(asdict(verdict)).encode())
            passed = not verdict.fault and verdict.error <= self.tolerance
            seconds = verdict.seconds or self.predicted(choices)
            self.made[choices] = Trial(choices, verdict, seconds, passed, bool(stored))
            self.progress(self.made[choices])
        return self.made[choices]
