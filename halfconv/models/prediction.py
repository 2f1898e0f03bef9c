"""Time, power and energy from the models that a profile holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfconv.models.analytical import estimate
from halfconv.models.learned import features_of
from halfconv.models.power import watts_of
from halfconv.models.profile import Profile
from halfconv.models.work import Clocks, Sample, Work


@dataclass(frozen=True)
class Prediction:
    seconds: float
    watts: float | None  # None if the profile knows nothing of power.
    bound: str
    clocks: Clocks
    model: str  # That gave the time: "analytical", "anchored", "residual" or "trees".
    time_uncertainty: float  # A mean relative error.
    power_uncertainty: float
    throttled: bool  # It would pass the power limit, so the card will lower its clocks and take longer.

    @property
    def joules(self) -> float | None:
        return None if self.watts is None else self.watts * self.seconds


def predict(
    work: Work, profile: Profile, clocks: Clocks | None = None, anchor: Sample | None = None
) -> Prediction:
    """`anchor` is a measured run of this launch or of another version of it. It overrides a learned time."""
    prediction = _unlimited(work, profile, clocks or profile.hardware.clocks, anchor)
    if not profile.power or (watts := prediction.watts) is None:
        return prediction
    if anchor and anchor.watts:
        there = _unlimited(anchor.work, profile, anchor.clocks or profile.hardware.clocks, anchor)
        watts *= anchor.watts / (there.watts or anchor.watts)
    limit = profile.power.limit_watts
    return replace(prediction, watts=min(watts, limit), throttled=watts > limit)


def sweep(work: Work, profile: Profile, anchor: Sample | None = None) -> list[Prediction]:
    """At every pair of the profile's clocks, by rising memory clock and then core clock."""
    return [
        predict(work, profile, Clocks(core, memory), anchor)
        for memory in sorted({*profile.memory_steps_mhz, profile.hardware.memory_mhz})
        for core in sorted({*profile.core_steps_mhz, profile.hardware.core_mhz})
    ]


def least_energy(predictions: Sequence[Prediction]) -> Prediction | None:
    """Clocks that the card would not hold come last. None if power is unknown."""
    known = [prediction for prediction in predictions if prediction.joules is not None]
    return min(known, key=lambda prediction: (prediction.throttled, prediction.joules), default=None)


def _unlimited(work: Work, profile: Profile, clocks: Clocks, anchor: Sample | None) -> Prediction:
    hardware, uncertainty = profile.hardware, profile.uncertainty
    timing = estimate(work, hardware, clocks, anchor)
    time_factor, power_factor = _learned_factors(work, profile)
    seconds, model, doubt = timing.seconds, "analytical", uncertainty.time
    if anchor:
        model, doubt = "anchored", uncertainty.scaling if anchor.work == work else doubt
    elif profile.learned_time:
        seconds, model = seconds * time_factor, profile.learned_time.kind
    watts = None
    if profile.power:  # Its parameters were fitted with the analytical time, so it is not given the learned.
        watts = watts_of(timing.queues, timing.seconds, clocks, hardware, profile.power) * power_factor
    return Prediction(seconds, watts, timing.bound, clocks, model, doubt, uncertainty.power, throttled=False)


def _learned_factors(work: Work, profile: Profile) -> tuple[float, float]:
    """For time and for power. Trees know only the profile's own clocks, and the formulas scale from there."""
    time = power = 1.0
    if not (profile.learned_time or profile.learned_power):
        return time, power
    hardware = profile.hardware
    timing = estimate(work, hardware)
    features = features_of(work, timing, hardware)
    if profile.learned_time:  # Time per instruction lets trees reach sizes that they never saw.
        time = profile.learned_time.factor(features, timing.seconds / max(work.instructions, 1))
    if profile.learned_power and profile.power:
        watts = watts_of(timing.queues, timing.seconds, hardware.clocks, hardware, profile.power)
        power = profile.learned_power.factor(features, watts)
    return time, power
