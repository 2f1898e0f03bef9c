"""The search, after Kang, Choi and Park's PreScaler.

Time can be predicted for any candidate, and only quality takes a trial. So everything is narrowed first, in
each format. If that fails, each buffer is tried alone. A decision tree over the buffers, in order of cost,
then ranks the sets whose errors together should pass, and the fastest are tried until one does. Last come
the bus, arithmetic and widths.
"""

import math
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from typing import Literal, TypeVar

from halfconv.choices import Choices, KernelChoice
from halfconv.tune.groups import Group
from halfconv.tune.trials import Trial, Trials

Storage = Literal["float", "bfloat16", "half"]
Narrowed = frozenset[Group]
Item = TypeVar("Item")

LEAST_GAIN = 1.01  # Of the whole, over the original.
_OPTIMISM = 1.5  # Errors that add up to so many times the tolerance may still cancel.
_BRANCHES, _FORECASTS = 256, 6  # The sets that the tree keeps at each level, and those then converted.
_BETTER = 1.03  # Of one kernel's time, for a choice other than the converter's own.


class Search:
    def __init__(self, trials: Trials, storages: Sequence[Storage]) -> None:
        self.trials, self.groups, self.storages = trials, trials.subject.groups, storages
        self.budget = 3 * sum(len(group.names) for group in self.groups) + 3
        self.reasons: dict[Group, str] = {}  # Why a buffer cannot be narrowed at all.

    def best(self) -> Trial | None:
        """None if nothing that passes beats the original."""
        wholes, failed = dict[Storage, Narrowed](), dict[Storage, float]()
        for storage in self.storages:
            # In two formats of one size, the same buffers take the same time.
            fastest = self._fastest()
            if fastest and self._allowed(storage) <= wholes[fastest.choices.storage]:
                continue
            wholes[storage] = whole = self._possible(storage)
            if whole and self._is_worth_a_trial(choices := self.choices(storage, whole)):
                trial = self.trials.of(choices)
                failed |= {} if trial.passed else {storage: trial.verdict.error}
        if hopeful := [one for one in failed if self._may_win(one, wholes[one])]:
            storage = min(hopeful, key=failed.__getitem__)
            self._mix(storage, wholes[storage])
        if not self._fastest():  # Memory access may still be worth repairing.
            self._try_if_faster(self.choices("float", frozenset(), every_kernel=True))
        for step in (self._wires, self._arithmetic, self._widths):
            if fastest := self._fastest():
                step(fastest.choices)
        return self._fastest()

    def choices(self, storage: Storage, narrowed: Set[Group], every_kernel: bool = False) -> Choices:
        ways = self.trials.subject.ways
        buffers = tuple(one.narrowed(storage, ways) if one in narrowed else one.wide for one in self.groups)
        takers = {name.partition(".")[0] for one in narrowed for name in one.parameters}
        names = sorted(self.trials.forecast(None).kernels if every_kernel else takers)
        return Choices(storage, buffers, tuple(map(KernelChoice, names)))

    def _fastest(self) -> Trial | None:
        limit = self.trials.baseline / LEAST_GAIN
        passed = (one for one in self.trials.made.values() if one.passed and one.seconds < limit)
        return min(passed, key=lambda one: one.seconds, default=None)

    @property
    def _left(self) -> int:
        return self.budget - len(self.trials.made)

    def _allowed(self, storage: Storage) -> Narrowed:
        return frozenset(one for one in self.groups if one.exponent(storage) is not None)

    def _possible(self, storage: Storage) -> Narrowed:
        """All that ranges and the converter allow, less those whose copies cost more than is saved."""
        whole = self._achieved(storage, self._allowed(storage))
        slight = self.trials.predicted(None) * (LEAST_GAIN - 1)
        savings = self._savings(storage, whole)
        paying = self._achieved(storage, frozenset(one for one in whole if savings[one] > -slight))
        return whole if self.trials.subject.measured and not paying else paying

    def _achieved(self, storage: Storage, wanted: Narrowed) -> Narrowed:
        while wanted:
            forecast = self.trials.forecast(self.choices(storage, wanted))
            if not (refused := {one for one in wanted if not forecast.narrowed.intersection(one.names)}):
                break
            for group in refused:
                self.reasons.setdefault(group, forecast.reasons.get(group.names[0], "no kernel narrows it"))
            wanted -= refused
        return wanted

    def _is_worth_a_trial(self, choices: Choices) -> bool:
        """Where times are measured, a prediction may yet prove wrong."""
        fastest = self._fastest()
        to_beat = self.trials.predicted(fastest.choices if fastest else None)
        is_open = bool(self.trials.subject.measured) and not fastest
        return is_open or self.trials.predicted(choices) * LEAST_GAIN < to_beat

    def _may_win(self, storage: Storage, whole: Narrowed) -> bool:
        fastest = self._fastest()
        limit = self.trials.predicted(fastest.choices if fastest else None) / (_BETTER if fastest else 1)
        return len(whole) > 1 and self.trials.predicted(self.choices(storage, whole)) < limit

    def _savings(self, storage: Storage, whole: Narrowed) -> dict[Group, float]:
        """What a kernel saves when all are narrowed is shared among its buffers by their sizes."""
        ways = self.trials.subject.ways
        savings = {
            one: one.transfer_seconds(one.wide, ways)
            - one.transfer_seconds(one.narrowed(storage, ways), ways)
            for one in whole
        }
        after = self.trials.forecast(self.choices(storage, whole)).kernels if whole else {}
        for kernel, seconds in after.items():
            taken = [one for one in whole if any(name.startswith(f"{kernel}.") for name in one.parameters)]
            for group in taken:
                share = group.size / max(sum(one.size for one in taken), 1)
                savings[group] += share * (self.trials.forecast(None).kernels[kernel] - seconds)
        return savings

    def _mix(self, storage: Storage, whole: Narrowed) -> None:
        savings, errors, failures = self._savings(storage, whole), dict[Group, float](), [whole]
        by_cost = sorted(whole, key=lambda one: (-savings[one], one.names))
        for group in by_cost:
            alone = frozenset([group])
            if not self._achieved(storage, alone):  # It is narrowed only along with others.
                errors[group] = 0.0
            elif (trial := self.trials.of(self.choices(storage, alone))).passed:
                errors[group] = trial.verdict.error
        allowed = [one for one in by_cost if one in errors]
        while self._left > 1:
            leaves = self._leaves(allowed, savings, errors, failures)
            ranked = (self._achieved(storage, one) for one in leaves[:_FORECASTS])
            sets = [one for one in ranked if one and not any(failure <= one for failure in failures)]
            if not sets:
                return
            chosen = min(sets, key=lambda one: self.trials.predicted(self.choices(storage, one)))
            if self.trials.of(self.choices(storage, chosen)).passed:
                return
            failures.append(chosen)

    def _leaves(
        self,
        groups: Sequence[Group],
        savings: dict[Group, float],
        errors: dict[Group, float],
        failures: Iterable[Narrowed],
    ) -> list[Narrowed]:
        """By falling savings. Roundings are independent, so their errors add in squares."""
        known = list(failures)

        def may_pass(narrowed: Narrowed) -> bool:
            error = math.hypot(*(errors[one] for one in narrowed))
            return error <= self.trials.tolerance * _OPTIMISM and not any(one <= narrowed for one in known)

        leaves: list[Narrowed] = [frozenset()]
        for group in groups:
            leaves += [more for leaf in leaves if may_pass(more := leaf | {group})]
            leaves = sorted(leaves, key=lambda leaf: -math.fsum(savings[one] for one in leaf))[:_BRANCHES]
        return leaves

    def _try_if_faster(self, choices: Choices) -> bool:
        return self._left > 0 and self._is_worth_a_trial(choices) and self.trials.of(choices).passed

    def _wires(self, choices: Choices) -> None:
        """For the buffers that could have been narrowed, but for their error."""
        ways, storage = self.trials.subject.ways, choices.storage
        wired = {
            at: group.wired(storage)
            for at, group in enumerate(self.groups)
            if not choices.buffers[at].is_narrowed and group.original == "float" and group not in self.reasons
            if group.exponent(storage) is not None
            if group.transfer_seconds(group.wired(storage), ways) < group.transfer_seconds(group.wide, ways)
        }
        for part in _all_then_each(list(wired)):
            buffers = tuple(wired[at] if at in part else one for at, one in enumerate(choices.buffers))
            if self._try_if_faster(candidate := replace(choices, buffers=buffers)):
                choices = candidate

    def _arithmetic(self, choices: Choices) -> None:
        modes: tuple[Literal["auto", "half"], ...] = "auto", "half"
        scaled = {
            path.partition(".")[0] for one in choices.buffers if one.exponent for path in one.parameters
        }
        free = [one for one in choices.kernels if one.name not in scaled and choices.storage != "float"]
        self._refine(choices, [[replace(one, arith=mode) for one in free] for mode in modes])

    def _widths(self, choices: Choices) -> None:
        free = [one for one in choices.kernels if one.name not in self.trials.forecast(choices).mapped]
        self._refine(choices, [[replace(one, width=width) for one in free] for width in (8, 4, 2)])

    def _refine(self, choices: Choices, options: Sequence[Sequence[KernelChoice]]) -> None:
        """Each option has choices for some kernels. A kernel takes the first that is clearly its fastest."""
        seconds, better = dict(self.trials.forecast(choices).kernels), dict[str, KernelChoice]()
        for option in filter(None, options):
            forecast = self.trials.forecast(_with_kernels(choices, option))
            for one in (one for one in option if one.name in forecast.converted and one.name in seconds):
                if forecast.kernels[one.name] * _BETTER < seconds[one.name]:
                    seconds[one.name], better[one.name] = forecast.kernels[one.name], one
        for part in _all_then_each(list(better)):
            if self._try_if_faster(candidate := _with_kernels(choices, [better[name] for name in part])):
                choices = candidate


def _with_kernels(choices: Choices, changed: Sequence[KernelChoice]) -> Choices:
    by_name = {one.name: one for one in changed}
    return replace(choices, kernels=tuple(by_name.get(one.name, one) for one in choices.kernels))


def _all_then_each(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Once all have been taken together, each alone changes nothing, and so is not tried."""
    if items:
        yield items
        yield from ([item] for item in items)
