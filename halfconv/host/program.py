"""The host code of one invocation, from reading it to the edits that convert it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from halfconv.diagnostics import Diagnostic
from halfconv.emit.edits import Edit
from halfconv.emit.homes import home_of
from halfconv.emit.kernel import Emitted
from halfconv.emit.vectors import element_name
from halfconv.frontend.program import Kernel
from halfconv.frontend.units import Unit
from halfconv.host.buffers import Buffer, Decision, buffers_of
from halfconv.host.cells import Cell
from halfconv.host.facts import Facts, Launch
from halfconv.host.flow import read_host_code
from halfconv.host.formats import Blame, Formats, Offer
from halfconv.host.integers import Integers
from halfconv.host.layouts import Arranged
from halfconv.host.rewrite import Limits, Rewrite
from halfconv.host.syntax import callee_of
from halfconv.ir.types import Array
from halfconv.plan import Options, Plan
from halfconv.planner import Planner


@dataclass(frozen=True)
class Settled:
    facts: Facts
    formats: Formats
    rewrite: Rewrite
    layouts: Mapping[Cell, Decision] = field(default_factory=dict)

    def narrowed(self, kernel: Kernel) -> tuple[str, ...] | None:
        """None if no launch of it is rewritten."""
        return self.formats.narrowed.get(self.facts.key_of(kernel))

    def edits(self, converted: Iterable[tuple[Kernel, Emitted]]) -> list[Edit]:
        prototypes = {self.facts.key_of(kernel): emitted.launcher_prototype for kernel, emitted in converted}
        declared = [Edit(place, f"\n{prototypes[key]}") for place, key in self.rewrite.prototypes]
        return declared + self.rewrite.edits

    def vectors(self, edits: Iterable[Edit], converted: Iterable[Emitted]) -> set[Array]:
        """The narrowed vectors that these edits name, in host code or in the prototypes of launchers."""
        text = " ".join(edit.text for edit in edits)
        known = self.rewrite.types.vectors.union(*(emitted.vectors for emitted in converted))
        return {vector for vector in known if element_name(vector) in text}

    def buffers(self, storage: str) -> tuple[list[Buffer], list[Diagnostic]]:
        return buffers_of(self.facts, self.formats, storage, self.layouts)


class HostCode:
    def __init__(self, units: Sequence[Unit], kernels: Sequence[Kernel], options: Options) -> None:
        self.facts, self.storage = read_host_code(units, kernels, options), options.storage
        self.limits = Limits(
            {file for unit in units for file in unit.read_only},
            {file for unit in units if not unit.is_cuda for file in unit.texts},
        )
        self._programs = {id(one): u.program for u in units if u.program for one in u.program.kernels}
        self._choices = options.choices
        self._blames: list[Blame] = []
        self.integers = Integers(self.facts, units)

    def launches_by_prototype(self, kernel: Kernel) -> bool:
        """Whether a launch, perhaps in another file, sees only a prototype of it."""
        key = self.facts.key_of(kernel)
        launches = (site for site in self.facts.sites if isinstance(site, Launch) and site.kernel == key)
        return any(self.facts.prototype_seen(callee_of(launch.cursor)) for launch in launches)

    def _offer(
        self, kernel: Kernel, planner: Planner | None, plan: Plan | None, emitted: Emitted | None
    ) -> Offer:
        home = home_of(self._programs[id(kernel)], kernel, emitted.text) if emitted else None
        return Offer(kernel, planner, plan, emitted, home.after if home else None)

    def rearranged(self, settled: Settled, arranged: Arranged) -> Settled:
        """The same formats under these layouts. It is of no use if its rewrite has blames."""
        return replace(
            settled, rewrite=Rewrite(self.facts, settled.formats, self.storage, self.limits, arranged)
        )

    def settle(
        self, kernels: Iterable[tuple[Kernel, Planner | None, Plan | None, Emitted | None]]
    ) -> Settled:
        """Each kernel comes with the plan that it would have on its own; a kept one with none."""
        offers = {self.facts.key_of(one[0]): self._offer(*one) for one in kernels}
        while True:
            formats = Formats(self.facts, offers, self._blames, self._choices)
            rewrite = Rewrite(self.facts, formats, self.storage, self.limits, Arranged())
            if not rewrite.blames:
                # Plans will follow these formats, and must not then be taken for the cause of them.
                self._blames += [Blame(cell, reason) for cell, reason in formats.wide.items()]
                return Settled(self.facts, formats, rewrite)
            blamed = {blame.subject for blame in self._blames}
            assert any(blame.subject not in blamed for blame in rewrite.blames), "blame makes no progress"
            self._blames += rewrite.blames
