"""Fits every model to measured launches, and keeps those that best predict a kernel they never saw."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from halfconv.diagnostics import Error
from halfconv.models.analytical import estimate
from halfconv.models.learned import Kind, Learned, features_of
from halfconv.models.power import watts_of
from halfconv.models.prediction import predict
from halfconv.models.profile import Profile
from halfconv.models.work import Sample, Work

try:
    from halfconv.models.fitting import fit_hardware, fit_power
    from halfconv.models.growing import grow
except ModuleNotFoundError as error:
    message = f"fitting needs {error.name}; install it with `pip install 'halfconv[predict]'`"
    raise Error("missing-extra", None, message) from None

LEAST_KERNELS = 3
_KINDS: tuple[Kind, ...] = ("residual", "trees")
_CPU_DOUBT = 3.0  # A CPU's starting figures come from no datasheet.


@dataclass(frozen=True)
class Fit:
    profile: Profile
    # Each model's mean relative error on unseen kernels, under "analytical", "residual" and "trees".
    time_errors: dict[str, float]
    power_errors: dict[str, float]  # Empty without power.


def fit(samples: Sequence[Sample], start: Profile, probes: Sequence[Sample] = ()) -> Fit:
    """`probes` are micro-benchmarks: they always help to fit, and are never scored.

    Power is fitted if `start` has it and enough kernels have watts. Otherwise it stays as it was.
    """
    kernels = sorted({sample.kernel for sample in samples})
    _check([*samples, *probes], len(kernels))
    powered = bool(start.power) and len({one.kernel for one in samples if one.watts}) >= LEAST_KERNELS
    times, powers = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for kernel in kernels:
        unseen = [sample for sample in samples if sample.kernel == kernel]
        seen = [*probes, *(sample for sample in samples if sample.kernel != kernel)]
        for name, profile in _candidates(seen, start, powered).items():
            pairs = [(predict(sample.work, profile, sample.clocks), sample) for sample in unseen]
            times[name].append(fmean(abs(guess.seconds / sample.seconds - 1) for guess, sample in pairs))
            watts = [abs(guess.watts / one.watts - 1) for guess, one in pairs if guess.watts and one.watts]
            if powered and watts:
                powers[name].append(fmean(watts))

    time_errors, power_errors = ({name: fmean(each[name]) for name in each} for each in (times, powers))
    candidates = _candidates([*probes, *samples], start, powered)
    best = min(time_errors, key=time_errors.__getitem__)
    uncertainty = replace(start.uncertainty, time=round(time_errors[best], 4))
    profile = replace(candidates[best], source="measured")
    if powered:
        best = min(power_errors, key=power_errors.__getitem__)
        uncertainty = replace(uncertainty, power=round(power_errors[best], 4))
        profile = replace(profile, learned_power=candidates[best].learned_power)
    return Fit(replace(profile, uncertainty=uncertainty), time_errors, power_errors)


def _check(samples: Sequence[Sample], kernels: int) -> None:
    if kernels < LEAST_KERNELS:
        cause = f"a fit is scored on kernels that it never saw, so it needs {LEAST_KERNELS} and has {kernels}"
        raise Error("bad-samples", None, f"{cause}; measure more of them")
    for sample in samples:
        for figure in sample.seconds, sample.watts, *(sample.clocks or ()):
            if figure is not None and not 0 < figure < math.inf:
                raise Error("bad-samples", None, f"a measurement of {sample.kernel} is {figure}; repeat it")


def _candidates(samples: Sequence[Sample], start: Profile, powered: bool) -> dict[str, Profile]:
    """The simplest comes first, and so wins a tie."""
    hardware = fit_hardware(samples, start.hardware, _CPU_DOUBT if start.kind == "cpu" else 1.0)
    drawing = [sample for sample in samples if sample.watts] if powered else []
    power = fit_power(drawing, hardware, start.power) if drawing and start.power else start.power
    plain = replace(start, hardware=hardware, power=power, learned_time=None, learned_power=None)

    def time_of(sample: Sample) -> tuple[float, float]:
        each = estimate(sample.work, hardware).seconds / max(sample.work.instructions, 1)
        return sample.seconds / estimate(sample.work, hardware, sample.clocks).seconds, each

    def power_of(sample: Sample) -> tuple[float, float]:
        assert power and sample.watts
        there, own = (
            watts_of(timing.queues, timing.seconds, clocks, hardware, power)
            for clocks in (sample.clocks or hardware.clocks, hardware.clocks)
            for timing in [estimate(sample.work, hardware, clocks)]
        )
        return sample.watts / there, own

    candidates = {"analytical": plain}
    for kind in _KINDS:
        candidates[kind] = replace(
            plain,
            learned_time=_learn(kind, samples, plain, time_of),
            learned_power=_learn(kind, drawing, plain, power_of) if drawing else None,
        )
    return candidates


def _learn(
    kind: Kind, samples: Sequence[Sample], plain: Profile, compare: Callable[[Sample], tuple[float, float]]
) -> Learned:
    """`compare` gives measured over analytical, and the analytical answer at the profile's own clocks."""
    targets = defaultdict[Work, list[float]](list)
    for sample in samples:
        ratio, analytical = compare(sample)
        targets[sample.work].append(math.log(ratio if kind == "residual" else ratio * analytical))
    rows = [features_of(work, estimate(work, plain.hardware), plain.hardware) for work in targets]
    trees = grow([[*row.values()] for row in rows], [fmean(each) for each in targets.values()])
    return Learned(kind, tuple(rows[0]), trees)
