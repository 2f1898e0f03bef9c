"""Decides which device buffers of a whole program get another layout, once their formats are settled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from halfconv.analysis.cost import Cost
from halfconv.attempt import Attempt, back_off
from halfconv.diagnostics import Span, Unsupported
from halfconv.host.buffers import Decision
from halfconv.host.cells import Cell
from halfconv.host.facts import Launch
from halfconv.host.layouts import Arranged, Arrangement, Arranger, Group, groups_of
from halfconv.host.likely import Likely
from halfconv.host.program import HostCode, Settled
from halfconv.passes.memory.changes import Change
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.layouts import Layout, suggested
from halfconv.plan import Options
from halfconv.rearranging.costs import Costs, keys_of, layouts_in
from halfconv.rearranging.variants import Variants, total
from halfconv.remapping import CLEARLY_FASTER, LEAST_GAIN, TIE

MOST_GROWTH = 2  # Of an allocation, by rounding up.
_MOST_TRIED = 3  # Layouts for one group.
_NO_FEWER = "its kernels would touch no fewer sectors"
Validate = Callable[[Sequence[Attempt]], None]  # Gives each its verdict.


@dataclass(frozen=True)
class _Suggestion:
    key: str
    layout: Layout
    span: Span | None


class Rearranger:
    def __init__(
        self, host: HostCode, settled: Settled, attempts: Sequence[Attempt], options: Options
    ) -> None:
        self.host, self.settled, self.formats = host, settled, settled.formats
        self.is_forced = options.memory == "always"
        self.arranger, likely = Arranger(settled.formats, host.integers), Likely(host.integers)
        self.kernels = {
            key: Variants(attempt, self.formats.launches[key], likely)
            for attempt in attempts
            if attempt.emitted and self.formats.launches.get(key := host.facts.key_of(attempt.kernel))
        }
        self.costs = Costs(self.kernels, self.formats, likely, options)
        self.decisions: dict[Group, Decision] = {}

    def result(self, validate: Validate) -> Settled:
        """Sets `Attempt.rearranged` for the kernels that are re-indexed."""
        groups, settled = groups_of(self.host.facts, self.formats), self.settled
        chosen = [one for group in groups if (one := self._best_for(group))]
        while chosen := self._worthwhile(chosen):
            variants = {key: self.kernels[key].attempt(layouts_in(key, chosen)) for key in keys_of(*chosen)}
            refused = self._invalid(chosen, variants, validate)
            rewritten = self.host.rearranged(self.settled, self._arranged(chosen, variants))
            if not (refused := refused or _unwritable(chosen, rewritten)):
                settled = rewritten
                for key, variant in variants.items():
                    self.kernels[key].base.rearranged = variant
                break
            for one, reason in refused.items():
                self._record(one.group, reason)
                chosen.remove(one)
        return replace(
            settled, layouts={cell: one for group, one in self.decisions.items() for cell in group.cells}
        )

    def _record(self, group: Group, reason: str | None, **known: Any) -> None:
        decision = self.decisions[group]
        change = replace(decision.change, made=not reason, text=reason or decision.layout, **known)
        self.decisions[group] = replace(decision, change=change)

    def _suggestions(self, group: Group) -> Iterator[_Suggestion]:
        """For each kernel, those of its innermost loops come first."""
        for key, path in (one for one in group.parameters if one[0] in self.kernels):
            kernel, spans = self.kernels[key], dict[Layout, Span | None]()
            accesses = (access for access in kernel.planner.accesses if access.buffer.name == path)
            for layout, access in suggested(
                kernel.planner.function, sorted(accesses, key=lambda one: -len(one.counters))
            ):
                spans.setdefault(layout, access.node.span)
            for layout, span in spans.items():
                with suppress(KeyError):  # Nothing shows that rows of an unknown length need padding.
                    if (
                        layout.kind == "panels"
                        or layout.places(dict(kernel.guesses[0][0].values)).is_worthwhile
                    ):
                        yield _Suggestion(key, layout, span)

    def _best_for(self, group: Group) -> Arrangement | None:
        suggestions = sorted(self._suggestions(group), key=lambda one: one.layout.kind == "padded")
        if not suggestions:
            return None
        self.decisions[group] = Decision(
            str(suggestions[0].layout), Change("layout", False, "", span=suggestions[0].span)
        )
        if obstacle := next(self.arranger.obstacles(group), None):
            self._record(group, obstacle.text, span=obstacle.span)
            return None
        try:
            after, best = self._cheapest(group, suggestions)
            plain, before = (self.costs.launches([best], [], is_planned) for is_planned in (False, True))
            rearranging = self.costs.rearranging(best)
        except Declined as cause:
            self._record(group, str(cause))
            return None
        self.decisions[group] = replace(self.decisions[group], layout=str(best), rearranging=rearranging)
        # These two need no second conversion of its kernels, which is what takes the time.
        if after.sectors >= plain.sectors:
            self._record(group, _NO_FEWER, before=plain, after=after)
        elif rearranging.seconds >= before.seconds and not self.is_forced:
            self._record(group, "rearranging it would take longer than all its launches do", before=before)
        else:
            return best
        return None

    def _cheapest(self, group: Group, suggestions: list[_Suggestion]) -> tuple[Cost, Arrangement]:
        """By its kernels' sectors, before anything else is done to them. Raises Declined."""
        found, causes = dict[str, tuple[Cost, Arrangement]](), list[Declined]()
        for suggestion in suggestions:
            try:
                one = self.arranger.arranged(group, suggestion.key, suggestion.layout)
                if not self.is_forced and self.costs.growth(one) > MOST_GROWTH:
                    raise Declined("it has so few rows that it would more than double in size")
                if str(one) not in found and len(found) < _MOST_TRIED:
                    found[str(one)] = self.costs.launches([one], [one], is_planned=False), one
            except Declined as cause:
                causes.append(cause)
        if not found:
            raise causes[0]
        return min(found.values(), key=lambda one: one[0].sectors)

    def _worthwhile(self, chosen: list[Arrangement]) -> list[Arrangement]:
        while idle := next(self._idle(chosen), None):
            chosen = [one for one in chosen if one not in idle]
        return chosen

    def _idle(self, chosen: list[Arrangement]) -> Iterator[list[Arrangement]]:
        """Each is judged beside the others, since a kernel may gain only once all its buffers change."""
        yield from ([one] for one in chosen[::-1] if not self._pays([one], chosen))
        # Each may be needed only because the others stand in the way of a mapping.
        yield from (linked for linked in _linked(chosen) if not self._pays(linked, chosen, False))

    def _pays(self, judged: list[Arrangement], chosen: list[Arrangement], records_gain: bool = True) -> bool:
        try:
            rest = [one for one in chosen if one not in judged]
            before, after = (self.costs.launches(judged, given) for given in (rest, chosen))
            reason = self._against(before, after, total((1, self.costs.rearranging(one)) for one in judged))
            estimates = {"before": before, "after": after}
        except Declined as cause:
            reason, estimates = str(cause), {}
        for one in judged if reason or records_gain else ():
            self._record(one.group, reason, **estimates)
        return not reason

    def _against(self, before: Cost, after: Cost, rearranging: Cost) -> str | None:
        if self.is_forced:
            return None if after.sectors < before.sectors else _NO_FEWER
        whole = total([(1, after), (1, rearranging)])
        if after.seconds >= before.seconds:
            return _NO_FEWER if after.sectors >= before.sectors else "its kernels would take no less time"
        # Sectors are counted and times only predicted, so a clear gain in them yields only to a clear loss.
        doubt = CLEARLY_FASTER if whole.sectors * CLEARLY_FASTER <= before.sectors else 1
        if whole.seconds >= before.seconds * doubt:
            return "rearranging it at each copy would cost more than its launches gain"
        if whole.sectors > before.sectors * TIE:
            return "with the rearranging, it would touch more sectors"
        if whole.sectors * LEAST_GAIN > before.sectors and whole.seconds * LEAST_GAIN > before.seconds:
            return "it would gain too little"
        return None

    def _arranged(self, chosen: list[Arrangement], variants: dict[str, Attempt]) -> Arranged:
        offers = {
            key: replace(self.formats.offers[key], kernel=variant.kernel, emitted=variant.emitted)
            for key, variant in variants.items()
        }
        return Arranged(tuple(chosen), offers)

    def _invalid(
        self, chosen: list[Arrangement], variants: dict[str, Attempt], validate: Validate
    ) -> dict[Arrangement, str]:
        while pending := [variant for variant in variants.values() if variant.needs_validation]:
            validate(pending)
            for variant in pending:
                if variant.verdict.status == "failed" and variant.verdict.blames in ("packing", "fallback"):
                    with suppress(Unsupported):
                        back_off(variant)
        return {
            one: f"re-indexed, {variant.kernel.name} is not validated: {variant.verdict.reason}"
            for key, variant in variants.items()
            if variant.verdict.status not in ("passed", self.kernels[key].base.verdict.status)
            for one in chosen
            if key in keys_of(one)
        }


def _linked(chosen: list[Arrangement]) -> list[list[Arrangement]]:
    """The sets of several that share kernels, at any remove."""
    sets: list[list[Arrangement]] = []
    for one in chosen:
        touching = [others for others in sets if set(keys_of(*others)) & set(keys_of(one))]
        sets = [others for others in sets if others not in touching]
        sets.append([*(other for others in touching for other in others), one])
    return [linked for linked in sets if len(linked) > 1]


def _unwritable(chosen: list[Arrangement], rewritten: Settled) -> dict[Arrangement, str]:
    def concerns(subject: Cell | Launch, one: Arrangement) -> bool:
        return (
            subject.kernel in keys_of(one) if isinstance(subject, Launch) else subject.root in one.group.cells
        )

    blames = rewritten.rewrite.blames
    own = {one: blame.reason.text for one in chosen for blame in blames if concerns(blame.subject, one)}
    return own or {one: blame.reason.text for one in chosen for blame in blames[:1]}
