"""One kernel under each set of layouts: its second conversion, and what its launches would cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.launches import Launched
from halfconv.analysis.relations import Dim3, Setting
from halfconv.analysis.typical import typical_launch
from halfconv.attempt import Attempt, apply
from halfconv.diagnostics import Unsupported, as_refusal, listed
from halfconv.emit.kernel import launcher_name, scalar_name
from halfconv.estimates import converted_cost
from halfconv.frontend.text import identifiers
from halfconv.host.facts import Launch
from halfconv.host.likely import Likely
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import find, reads
from halfconv.ir.types import is_integer
from halfconv.limits import budget
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.layouts import Layout
from halfconv.passes.memory.offsets import Touch
from halfconv.passes.memory.reindex import reindexed
from halfconv.passes.pipeline import run_passes
from halfconv.plan import Plan
from halfconv.planner import Planner

Layouts = frozenset[tuple[str, Layout]]  # By the name of a parameter.
_DIVISION_INSTRUCTIONS = 30
_MOST_SETTINGS = 3  # Launches of other sizes are costed as the commonest is.


@dataclass(frozen=True)
class _Guess:
    grid: Dim3 | None
    block: Dim3 | None
    values: tuple[tuple[str, int], ...]


def total(costs: Iterable[tuple[float, Cost]]) -> Cost:
    """Of each so many times."""
    costs = list(costs)
    return Cost(
        round(sum(times * cost.sectors for times, cost in costs)),
        sum(times * cost.seconds for times, cost in costs),
        all(cost.exact for _, cost in costs),
    )


class Variants:
    """Its methods raise Declined."""

    def __init__(self, attempt: Attempt, launches: list[Launch], likely: Likely) -> None:
        assert attempt.planner and attempt.plan
        self.base, self.planner, self.plan = attempt, attempt.planner, attempt.plan
        self._launches, self._likely = launches, likely
        self._functions: dict[Layouts, Function] = {frozenset(): attempt.planner.function}
        self._attempts: dict[Layouts, Attempt] = {frozenset(): attempt}
        self._costs: dict[tuple[Layouts, bool], list[Cost]] = {}

    @cached_property
    def guesses(self) -> list[tuple[_Guess, float]]:
        """Each with how often it is launched."""
        times = defaultdict[_Guess, float](float)
        for launch in self._launches:
            given = zip(self.base.kernel.parameters, launch.cursor.arguments, strict=False)
            values = (
                (one.name, self._likely.value(at, launch.instance))
                for one, at in given
                if is_integer(one.type)
            )
            known = tuple((name, int(value)) for name, value in values if value is not None)
            times[_Guess(*self._likely.geometry(launch), known)] += self._likely.times(launch)
        (first, most), *others = sorted(times.items(), key=lambda one: -one[1])
        kept, rest = others[: _MOST_SETTINGS - 1], others[_MOST_SETTINGS - 1 :]
        return [(first, most + sum(count for _, count in rest)), *kept]

    @cached_property
    def settings(self) -> list[Setting]:
        found = []
        for guess, _ in self.guesses:
            launched = Launched((guess.block,) if guess.block else (), guess.values)
            setting = typical_launch(self.planner.function, self.planner.hints, launched)
            # A grid that is known goes with a guessed size only by luck.
            is_whole = guess.block == setting.block and setting.values.keys() <= dict(guess.values).keys()
            found.append(replace(setting, grid=guess.grid) if guess.grid and is_whole else setting)
        return found

    @property
    def has_known_sizes(self) -> bool:
        return self.guesses[0][0].grid is not None

    def function(self, layouts: Layouts) -> Function:
        if layouts not in self._functions:
            kernel, original = self.base.kernel, self.planner.function
            if self.base.alternatives:
                raise Declined(f"the code of {kernel.name} differs between GPUs")
            function = reindexed(original, dict(layouts))
            assumed = identifiers(" ".join(function.assumes[len(original.assumes) :]))
            if names := sorted(set(assumed).intersection(kernel.template.names if kernel.template else ())):
                raise Declined(f"in {kernel.name}, its rows depend on the template's {listed(names)}")
            self._functions[layouts] = function
        return self._functions[layouts]

    def attempt(self, layouts: Layouts) -> Attempt:
        """It keeps the formats that were settled for the original."""
        if layouts not in self._attempts:
            function, base = self.function(layouts), self.base
            words = listed([f"{name}'s {layout}" for name, layout in sorted(layouts, key=lambda one: one[0])])
            kernel = replace(base.kernel, function=function, rearranged=words)
            names = tuple(kernel.scope + name for name in (scalar_name(kernel), launcher_name(kernel)))
            twin = f"{kernel.scope}{launcher_name(kernel).removeprefix('halfconv_launch_')}"
            for name in sorted(
                one for one in base.program.declared_names if one.startswith(names) or one == twin
            ):
                raise Declined(f"the name {name} is taken")
            planner = Planner(function, kernel.hints, self.planner.options)
            planner.launch = self.settings[0]
            attempt = Attempt(base.program, kernel, planner, is_exported=base.is_exported)
            attempt.layouts, attempt.original = dict(layouts), self.planner
            try:
                with budget(kernel.span):
                    apply(attempt, self._plan_for(planner))
            except Exception as cause:
                raise Declined(
                    f"re-indexed, {kernel.name} is kept: {as_refusal(cause, kernel.span).reason}"
                ) from None
            self._attempts[layouts] = attempt
        return self._attempts[layouts]

    def _plan_for(self, planner: Planner) -> Plan:
        try:
            plan = replace(planner.plan(), narrowed=self.plan.narrowed, arith=self.plan.arith)
        except Unsupported:  # Its indices may now hide what let the original's buffers be narrowed.
            plan = planner.unmapped(self.plan)
        if plan.mapping or plan.width == 1 or planner.options.pack == "always" or planner.hints.width:
            return plan
        # Here the launch is known, and may be too small to keep a GPU busy once it is packed.
        return min(plan, plan.plain, key=lambda one: _at_best(planner, one, self.settings[0]).seconds)

    def costs(self, layouts: Layouts, is_planned: bool) -> list[Cost]:
        """For each setting: at its best, or else only re-indexed, which is quick to estimate."""
        if (key := (layouts, is_planned)) not in self._costs:
            try:
                with budget(self.base.kernel.span):
                    self._costs[key] = [self._cost(*key, setting) for setting in self.settings]
            except Unsupported as cause:
                raise Declined(f"{self.base.kernel.name} cannot be estimated: {cause.reason}") from None
        return self._costs[key]

    def _cost(self, layouts: Layouts, is_planned: bool, setting: Setting) -> Cost:
        if not is_planned:
            sizes: Mapping[str, int] = dict.fromkeys(self.plan.narrowed, self.plan.stored.bits // 8)
            return estimate(self.function(layouts), setting, sizes, gpu=self.plan.hardware)
        attempt = self.attempt(layouts)
        assert attempt.planner and attempt.plan
        cost = _at_best(attempt.planner, attempt.plan, setting)
        added = self._divisions(layouts, setting) - self._divisions(frozenset(), setting) if layouts else 0
        gpu = self.plan.hardware
        cycles = max(added, 0) * _DIVISION_INSTRUCTIONS * gpu.issue_cycles / gpu.multiprocessors
        return replace(cost, seconds=cost.seconds + cycles / (gpu.core_mhz * 1e6))

    def _divisions(self, layouts: Layouts, setting: Setting) -> float:
        """How often a warp divides an index by a variable, which an estimate of memory leaves out."""
        shares = self.costs(layouts, False)[self.settings.index(setting)].shares
        indices = ((one.requests, one.node.index) for one in shares if isinstance(one.node, Touch))
        return sum(
            requests
            for requests, index in indices
            if any(one.op in "/%" and reads(one.right) for one in find(index, ir.Binary))
        )

    def cost(self, layouts: Layouts, is_planned: bool) -> Cost:
        return total(zip((times for _, times in self.guesses), self.costs(layouts, is_planned), strict=True))

    def elements(self, name: str) -> int:
        """How many of a buffer's its commonest launch spans."""
        size = self.plan.stored.bits // 8 if name in self.plan.narrowed else 4
        shares = [
            one for one in self.costs(frozenset(), False)[0].shares if one.buffer == name and one.sectors
        ]
        ends = [end for share in shares for end in share.extent]
        return (max(ends) - min(ends)) // size if ends else 0


def _at_best(planner: Planner, plan: Plan, setting: Setting) -> Cost:
    return converted_cost(planner, plan, run_passes(planner.function, plan, planner.stated), setting)
