"""Decides whether a kernel's work is given to other threads, by the estimated cost of each way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from statistics import fmean

from halfconv.analysis.accesses import Access
from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.evaluation import at_launch
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.relations import Dim3, Setting
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Atomic, Function
from halfconv.ir.traverse import contains, meets, walk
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
MOMENT = 0.5e-6  # In seconds. The model cannot tell times apart that differ by less.
CLEARLY_FASTER = 1.25
FAR_FEWER = 4  # Sectors are counted and times only predicted, so such a gain yields only to a clear loss.
WORTH_LANES = 1.5  # The gain in sectors for which packed threads, and their fewer instructions, are given up.
WORTH_CODE = 1.5  # The same, for which threads are made to work together where that saves no time.
MOST_IN_BLOCK = 256  # Threads. Many OpenCL devices take no more.


def may_gain(function: Function, accesses: Sequence[Access]) -> bool:
    """A quick test: whether threads meet, or an access is uncoalesced or repeated by other threads."""
    if meets(function.body) or contains(function.body, Atomic):
        return True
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


def may_be_stencil(accesses: Sequence[Access]) -> bool:
    """A quick test: whether threads in a plane read several elements of one buffer."""
    axes = {atom.name for access in accesses for atom in access.index.all_atoms if "threadIdx" in atom.name}
    loads = [one for one in accesses if not one.writes and one.lane_stride]
    is_several = len({(one.buffer, one.index) for one in loads}) > len({one.buffer for one in loads})
    return len(axes) > 1 and (is_several or any(one.counters for one in loads))


@dataclass(frozen=True)
class _Version:
    plan: Plan
    mapped: Mapped
    costs: Sequence[Cost]  # For each launch that it takes.

    @property
    def sectors(self) -> float:
        return fmean(cost.sectors for cost in self.costs)

    @property
    def seconds(self) -> float:
        return fmean(cost.seconds for cost in self.costs)

    @property
    def is_plain(self) -> bool:
        return not (self.mapped.is_packed or meets(self.mapped.function.body))

    def yields_to(self, other: "_Version") -> bool:
        """Times are only predicted, so a small gain does not justify more sectors and a change of bits."""
        is_leaner = other.sectors < self.sectors and other.seconds < self.seconds * CLEARLY_FASTER
        return self.mapped.reorders and not other.mapped.reorders and is_leaner


@dataclass
class Remapper:
    function: Function
    hints: Hints
    stated: Stated
    options: Options
    launches: Callable[[], Sequence[Setting]]  # A gain is judged at the first, and ranked at all.

    def choose(self, plan: Plan, names: Iterable[str] = MAPPINGS) -> tuple[Plan, list[Change]]:
        """The cheapest plan, which may be `plan`, and what became of each mapping."""
        try:
            self._check_allowed()
            mapper = mapper_for(self.function, plan, self.stated)
        except Declined as reason:
            return plan, [Change("mapping", False, str(reason), span=self.function.span)]
        launch, *others = self.launches()
        is_packed = prod(launch.grid or ()) * prod(launch.block) >= plan.least_threads
        own = scalar_form(self.function, plan, self.stated)
        if is_packed and plan.width > 1:
            before = _cost(own, launch, plan)
        else:
            before = _cost(tuned(own, plan, "grouped", "repeats"), launch, plan.plain)
        changes, gains = dict[str, Change](), list[_Version]()
        for name in names:
            change = Change(name, False, "", span=self.function.span)
            try:
                mapped, _ = mapper.mapped(name)
                best = self._best(list(self._versions(mapped, replace(plan, mapping=name), launch, others)))
            except Declined as reason:
                changes[name] = replace(change, text=str(reason))
                continue
            reason_against = self._against(mapped, before, after := best.costs[0])
            loses_lanes = plan.lanes == "threads" and plan.width > best.plan.width == 1
            if loses_lanes and self.options.memory == "auto" and after.sectors * WORTH_LANES > before.sectors:
                reason_against = reason_against or "it would give up packing for too little"
            changes[name] = replace(
                change, text=reason_against or "another costs less", before=before, after=after
            )
            gains += [best] * (not reason_against)
        if gains:
            plan = (best := self._best(gains)).plan
            changes[plan.mapping] = replace(changes[plan.mapping], made=True, text=best.mapped.summary)
        return plan, list(changes.values())

    def _check_allowed(self) -> None:
        if self.options.memory == "auto" and (self.options.pack == "never" or self.hints.width == 1):
            raise Declined("it needs a second entry, and packing is off; --memory always overrides this")
        if sum(1 for _ in walk(self.function.body)) > MAX_PACKED_SIZE:
            raise Declined(f"it has more than {MAX_PACKED_SIZE:,} nodes")

    def _versions(
        self, mapped: Mapped, plan: Plan, launch: Setting, others: Sequence[Setting]
    ) -> Iterator[_Version]:
        launches = [self._launch_of(mapped, launch)]
        with suppress(Declined):
            launches += [self._launch_of(mapped, other) for other in others]
        for one in self._packings(mapped, plan):
            costs = [mapped_cost(mapped, launch, one) for launch in launches]
            yield _Version(replace(one, mapping=plan.mapping), mapped, costs)

    def _packings(self, mapped: Mapped, plan: Plan) -> Iterator[Plan]:
        """Packed, if it can be, and unless packing is demanded, unpacked."""
        geometry = mapped.geometry
        if mapped.is_packed:
            yield replace(plan.plain, width=ACCESS_BYTES * 8 // plan.stored.bits)
            return
        packed = replace(
            with_packing(plan.plain, mapped.function, self.hints, self.options, is_mapped=True)[0],
            least_threads=0,
        )
        is_packed = packed.width > 1 and geometry.block[0] % packed.width == 0
        if prod(geometry.block) > MOST_IN_BLOCK:
            if not is_packed or prod(geometry.block) > MOST_IN_BLOCK * packed.width:
                raise Declined(f"its blocks would have more than {MOST_IN_BLOCK} threads")
            yield packed
            return
        if is_packed:
            yield packed
        if not is_packed or not (self.options.pack == "always" or self.hints.width):
            yield plan.plain

    def _launch_of(self, mapped: Mapped, launch: Setting) -> Setting:
        geometry = mapped.geometry
        assert launch.grid
        given = launch.grid, launch.block, launch.values
        if not all(at_launch(test, *given) for test in geometry.tests):
            raise Declined("it would not take a launch of this shape and size")
        return relaunched(launch, mapped.function, *geometry.launch(*given))

    def _best(self, versions: Sequence[_Version]) -> _Version:
        """Of those that are about as fast as any, the one that touches least."""
        if self.options.memory != "always":
            versions = [one for one in versions if not any(one.yields_to(other) for other in versions)]
            least = min(one.seconds for one in versions)
            versions = [one for one in versions if not _is_slower(one.seconds, least)]
            most = min(one.sectors for one in versions) * WORTH_CODE
            versions = [one for one in versions if one.is_plain and one.sectors <= most] or versions
        fewest = min(one.sectors for one in versions)
        return min((one for one in versions if one.sectors <= fewest * TIE), key=lambda one: one.seconds)

    def _against(self, mapped: Mapped, before: Cost, after: Cost) -> str | None:
        options = self.options
        if options.memory == "always":
            return None if after.sectors < before.sectors else "it would touch no fewer sectors"
        if mapped.reorders and options.keeps_bits:
            return "it would reorder a sum, where these options change no bits; --memory always allows that"
        if after.sectors * LEAST_GAIN > before.sectors and after.seconds * LEAST_GAIN > before.seconds:
            return "it would gain too little"
        if after.sectors > before.sectors * TIE:
            return "it would touch more sectors"
        doubt = CLEARLY_FASTER if after.sectors * FAR_FEWER <= before.sectors else 1
        return "it would take longer" if _is_slower(after.seconds, before.seconds * doubt) else None


def _is_slower(seconds: float, other: float) -> bool:
    return seconds > max(other * TIE, other + MOMENT)


def relaunched(launch: Setting, entry: Function, grid: Dim3, block: Dim3, added: Sequence[int]) -> Setting:
    """`added` has the values of the entry's last parameters."""
    names = [symbol.name for symbol in entry.parameters[len(entry.parameters) - len(added) :]]
    values = {**launch.values, **dict(zip(names, added, strict=True))}
    return replace(launch, block=block, grid=grid, values=values)


def _cost(function: Function, launch: Setting, plan: Plan) -> Cost:
    return estimate(function, launch, width=plan.width, lanes=plan.lanes, gpu=plan.hardware)


def mapped_cost(mapped: Mapped, launch: Setting, plan: Plan) -> Cost:
    if mapped.cost:
        return mapped.cost(launch)
    return _cost(mapped.function, launch, plan.plain if mapped.is_packed else plan)
