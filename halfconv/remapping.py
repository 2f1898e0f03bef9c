"""Decides whether a kernel's work is given to other threads, by the estimated cost of each way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from halfconv.analysis.accesses import Access
from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.evaluation import at_launch
from halfconv.analysis.relations import Setting
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import walk
from halfconv.ir.types import FLOAT
from halfconv.limits import MAX_PACKED_SIZE
from halfconv.passes.memory.changes import Change
from halfconv.passes.memory.geometry import Declined, Mapped
from halfconv.passes.memory.mappings import MAPPINGS
from halfconv.passes.memory.tunings import tuned
from halfconv.passes.pipeline import Stated, mapper_for, scalar_form
from halfconv.plan import Options, Plan
from halfconv.widths import with_packing

TIE = 1.02  # Large launches are sampled.
LEAST_GAIN = 1.1  # Below this the estimate is not to be trusted, and the longer code is not worth reading.
MOST_IN_BLOCK = 256  # Threads. Many OpenCL devices take no more.


def may_gain(accesses: Sequence[Access]) -> bool:
    """A quick test: whether some access is uncoalesced, or is repeated in a loop by other threads."""
    axes = {atom.name for access in accesses for atom in access.index.all_atoms if "threadIdx" in atom.name}
    for access in (access for access in accesses if access.buffer.space == "parameter"):
        atoms, stride = access.index.all_atoms, access.lane_stride
        if any(atom.kind in ("data", "unknown") for atom in atoms):
            continue
        if stride is None or stride.constant is None or abs(stride.constant) > 4:
            return True
        if atoms.intersection(access.counters) and not axes <= {atom.name for atom in atoms}:
            return True
    return False


@dataclass
class Remapper:
    function: Function
    hints: Hints
    stated: Stated
    options: Options
    launch: Callable[[], Setting]

    def choose(self, plan: Plan) -> tuple[Plan, list[Change]]:
        """The cheapest plan, which may be `plan`, and what became of each mapping."""
        try:
            self._check_allowed()
            mapper = mapper_for(self.function, plan, self.stated)
        except Declined as reason:
            return plan, [Change("mapping", False, str(reason), span=self.function.span)]
        launch = self.launch()
        is_packed = prod(launch.grid or ()) * prod(launch.block) >= plan.least_threads
        own = scalar_form(self.function, plan, self.stated)
        if is_packed and plan.width > 1:
            before = _cost(own, launch, plan)
        else:
            before = _cost(tuned(own, plan, "grouped", "repeats"), launch, plan.plain)
        changes, gains = dict[str, Change](), list[tuple[Cost, Plan, str]]()
        for name in MAPPINGS:
            change = Change(name, False, "", span=self.function.span)
            try:
                mapped, _ = mapper.mapped(name)
                after, packed = min(self._versions(mapped, plan), key=lambda one: self._measure(one[0]))
            except Declined as reason:
                changes[name] = replace(change, text=str(reason))
                continue
            reason_against = self._against(mapped, before, after)
            changes[name] = replace(
                change, text=reason_against or "another costs less", before=before, after=after
            )
            gains += [(after, replace(packed, mapping=name), mapped.summary)] * (not reason_against)
        if gains:
            _, plan, summary = min(gains, key=lambda one: self._measure(one[0]))
            changes[plan.mapping] = replace(changes[plan.mapping], made=True, text=summary)
        return plan, list(changes.values())

    def _check_allowed(self) -> None:
        if self.options.memory == "auto" and (self.options.pack == "never" or self.hints.width == 1):
            raise Declined("it needs a second entry, and packing is off; --memory always overrides this")
        if sum(1 for _ in walk(self.function.body)) > MAX_PACKED_SIZE:
            raise Declined(f"it has more than {MAX_PACKED_SIZE:,} nodes")

    def _versions(self, mapped: Mapped, plan: Plan) -> Iterator[tuple[Cost, Plan]]:
        """Packed, if it can be, and unless packing is demanded, unpacked."""
        launch, geometry = self._launch_of(mapped), mapped.geometry
        packed = replace(
            with_packing(plan.plain, mapped.function, self.hints, self.options)[0], least_threads=0
        )
        is_packed = packed.width > 1 and geometry.block[0] % packed.width == 0
        if prod(geometry.block) > MOST_IN_BLOCK:
            if not is_packed or prod(geometry.block) > MOST_IN_BLOCK * packed.width:
                raise Declined(f"its blocks would have more than {MOST_IN_BLOCK} threads")
            yield _cost(mapped.function, launch, packed), packed
            return
        if is_packed:
            yield _cost(mapped.function, launch, packed), packed
        if not is_packed or not (self.options.pack == "always" or self.hints.width):
            yield _cost(mapped.function, launch, plan.plain), plan.plain

    def _launch_of(self, mapped: Mapped) -> Setting:
        launch, geometry = self.launch(), mapped.geometry
        assert launch.grid
        given = launch.grid, launch.block, launch.values
        if not all(at_launch(test, *given) for test in geometry.tests):
            raise Declined("it would not take a launch of this shape and size")
        grid, block, added = geometry.launch(*given)
        names = [symbol.name for symbol in mapped.function.parameters[len(self.function.parameters) :]]
        return replace(
            launch, block=block, grid=grid, values={**launch.values, **dict(zip(names, added, strict=True))}
        )

    def _measure(self, cost: Cost) -> tuple[float, float]:
        return (
            (cost.sectors, cost.seconds) if self.options.memory == "always" else (cost.seconds, cost.sectors)
        )

    def _against(self, mapped: Mapped, before: Cost, after: Cost) -> str | None:
        options = self.options
        if options.memory == "always":
            return None if after.sectors < before.sectors else "it would touch no fewer sectors"
        is_exact = options.pack == "always" or (options.stored == FLOAT and options.arith == "float")
        if mapped.reorders and is_exact:
            return "it would reorder a sum, where these options change no bits; --memory always allows that"
        if after.sectors * LEAST_GAIN > before.sectors and after.seconds * LEAST_GAIN > before.seconds:
            return "it would gain too little"
        if after.sectors > before.sectors * TIE:
            return "it would touch more sectors"
        return "it would take longer" if after.seconds > before.seconds * TIE else None


def _cost(function: Function, launch: Setting, plan: Plan) -> Cost:
    return estimate(function, launch, width=plan.width, lanes=plan.lanes)
