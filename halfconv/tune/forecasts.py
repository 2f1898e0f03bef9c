"""Predicts the kernels' times under a conversion, at the launches that profiling saw."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from halfconv.analysis.cost import estimate
from halfconv.analysis.relations import Setting
from halfconv.attempt import Attempt
from halfconv.diagnostics import Unsupported
from halfconv.estimates import converted_cost
from halfconv.ir.nodes import Function
from halfconv.models.hardware import Hardware

MOST_SETTINGS = 3  # Of one kernel. They stand for all its launches.


class KernelTimes:
    def __init__(self, launches: Mapping[str, Sequence[Setting]], gpu: Hardware) -> None:
        """`launches` are by the name of their kernel, in order."""
        self._gpu = gpu
        self._launches = {name: _standing_for(settings) for name, settings in launches.items()}
        self._known: dict[object, float] = {}

    def of(self, attempts: Sequence[Attempt], launched: bool = True) -> dict[str, float]:
        """With `launched`, a conversion counts only if host code was rewritten to launch it."""
        by_name = {one.kernel.name: one for one in reversed(attempts) if one.kernel.function}
        return {
            name: self._seconds(by_name[name], bool(by_name[name].is_launched or not launched))
            for name in self._launches
            if name in by_name
        }

    def _seconds(self, attempt: Attempt, is_launched: bool) -> float:
        name, function = attempt.kernel.name, attempt.kernel.function
        assert function
        is_converted = is_launched and bool(attempt.emitted)
        key = name, attempt.emitted.text if attempt.emitted and is_converted else None
        if key not in self._known:
            each = (
                times * self._one(attempt, function, is_converted, at) for at, times in self._launches[name]
            )
            self._known[key] = sum(each)
        return self._known[key]

    def _one(self, attempt: Attempt, function: Function, is_converted: bool, launch: Setting) -> float:
        with suppress(Unsupported):
            if is_converted and attempt.planner and attempt.plan and attempt.entries:
                return converted_cost(attempt.planner, attempt.plan, attempt.entries, launch).seconds
            return estimate(function, launch, gpu=self._gpu).seconds
        return self._gpu.launch_seconds


def _standing_for(settings: Sequence[Setting]) -> list[tuple[Setting, float]]:
    """The middle one of each equal run of them, with how many it stands for."""
    count = min(len(settings), MOST_SETTINGS)
    chosen = [settings[(2 * part + 1) * len(settings) // (2 * count)] for part in range(count)]
    distinct = [one for at, one in enumerate(chosen) if one not in chosen[:at]]
    return [(one, chosen.count(one) * len(settings) / count) for one in distinct]
