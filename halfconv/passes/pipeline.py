"""The passes, in order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from halfconv.analysis.intervals import Interval
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import copied_body, find, reads
from halfconv.ir.types import is_narrow
from halfconv.ir.verify import verify
from halfconv.passes.accumulators import hold_accumulators
from halfconv.passes.cached import merge_cached
from halfconv.passes.clamping import in_authors_terms, packed_with_one_guard
from halfconv.passes.inline import inline_calls
from halfconv.passes.jamming import jammed
from halfconv.passes.joining import join_members
from halfconv.passes.lifting.liftings import lifted
from halfconv.passes.loops import pack_loops, walked_accesses
from halfconv.passes.maths.steps import Maths
from halfconv.passes.memory.extents import Restricted, restricted
from halfconv.passes.memory.geometry import Declined, Mapped
from halfconv.passes.memory.groups import merge_members
from halfconv.passes.memory.interleaved import as_vectors, without_views
from halfconv.passes.memory.mappings import MAPPINGS, TAKE_ANY_BUFFERS
from halfconv.passes.memory.positions import Positions, positions_of
from halfconv.passes.memory.readonly import in_constant_memory, restrict_marks, with_parameters
from halfconv.passes.memory.strides import covered
from halfconv.passes.memory.tiles.turns import turns_of
from halfconv.passes.memory.tunings import tuned, with_sums_held
from halfconv.passes.memory.unswitch import unswitch
from halfconv.passes.memory.walks.in_place import taking_in_place
from halfconv.passes.packing import Packed, pack_threads
from halfconv.passes.partial_sums import with_partial_sums
from halfconv.passes.precision import Narrowed, narrow_precision
from halfconv.passes.scaling import scaled
from halfconv.passes.stores import round_stores
from halfconv.passes.tidying import tidied
from halfconv.passes.uniforms import with_wide_uniforms
from halfconv.plan import Plan

REMEMBERED = 4  # Planning tries the passes that conversion then runs.


@dataclass(frozen=True, eq=False)
class Stated:
    """What the user has said of a kernel's parameters."""

    ranges: dict[Symbol, Interval]
    keep: set[Symbol]

    def of(self, renamed: Mapping[Symbol, Symbol]) -> "Stated":
        ranges = {renamed[symbol]: interval for symbol, interval in self.ranges.items()}
        return Stated(ranges, {renamed[symbol] for symbol in self.keep})


@dataclass(frozen=True)
class Entries:
    scalar: Function
    packed: Packed | None
    guards: tuple[Expr, ...]  # Values that the format must hold for the packed entry to be right.
    fallback: "Entries | None" = None  # Of `Plan.fallen_back`.


def run_passes(function: Function, plan: Plan, stated: Stated) -> Entries:
    """Raises Declined if the plan's mapping does not apply."""
    entries = _two_entries(function, plan, stated)
    fallback = _two_entries(function, plan.fallen_back, stated) if plan.fallback else None
    return replace(entries, fallback=fallback) if fallback and fallback.packed else entries


def _two_entries(function: Function, plan: Plan, stated: Stated) -> Entries:
    narrowed = narrowest(function, plan, stated)
    # The rest changes no precision, so both entries share every decision about it.
    if plan.mapping:
        mapped, guards = mapper_for(function, plan, stated).mapped(plan.mapping)
        packed: Packed | None = _pack_mapped(mapped, plan)
    elif plan.width > 1 and plan.lanes == "threads" and plan.language == "cuda":
        own = _summed(_in_registers(narrowed.fast, plan), plan)
        packed = packed_with_one_guard(own, partial(_pack, plan=plan))
        guards = narrowed.guards
    else:
        packed = _pack(_summed(_in_registers(narrowed.fast, plan), plan), plan) if plan.width > 1 else None
        guards = narrowed.guards
    if packed:
        packed = jammed(replace(packed, function=tidied(_merged(packed.function, plan))), plan.width)
        packed = in_authors_terms(packed)
        verify(packed.function, "packing")
    # Packing alone changes no bits, so the scalar entry takes the partial sums of one that is only packed.
    scalar = _summed(_in_registers(narrowed.safe, plan), plan.fallen_back if plan.mapping else plan)
    return _with_read_only(Entries(_merged(scalar, plan), packed, guards), plan)


def scalar_form(function: Function, plan: Plan, stated: Stated) -> Function:
    """What would be packed, with the author's own threads."""
    return _in_registers(narrowest(function, plan, stated).fast, plan)


class Mapper:
    """Does once what the mappings of one kernel share. Raises Declined if none can apply."""

    def __init__(self, function: Function, plan: Plan, stated: Stated) -> None:
        self.lifted, self.given = lifted(function), function.parameters
        function = self.lifted.function if self.lifted else function
        self.turns, self.covered = turns_of(function), covered(function)
        self.function = self.turns.function if self.turns else self.covered.function
        self.plan, self.stated = plan, stated
        self.positions = positions_of(self.function)
        self._prepared: dict[bool, tuple[Restricted, Narrowed, Positions]] = {}
        self._mapped: dict[str, tuple[Mapped, tuple[Expr, ...]]] = {}

    def mapped(self, mapping: str) -> tuple[Mapped, tuple[Expr, ...]]:
        """With the values that the format must hold. Raises Declined."""
        if mapping not in self._mapped:
            self._mapped[mapping] = self._map(mapping)
        return self._mapped[mapping]

    def _map(self, mapping: str) -> tuple[Mapped, tuple[Expr, ...]]:
        if self.lifted and self.lifted.is_reduction and mapping.startswith("tiled"):
            raise Declined("one thread would add up what the author's threads share")
        is_apart = mapping not in TAKE_ANY_BUFFERS
        if is_apart not in self._prepared:
            own = restricted(self.function, self.positions) if is_apart else Restricted(self.function, (), ())
            renamed = dict(zip(self.function.parameters, own.function.parameters, strict=True))
            narrowed = narrowest(own.function, self.plan, self.stated.of(renamed))
            self._prepared[is_apart] = own, narrowed, positions_of(with_sums_held(narrowed.fast))
        own, narrowed, positions = self._prepared[is_apart]
        if self.lifted:
            self.lifted.check_apart(own.function)
        mapped = MAPPINGS[mapping](positions, self.plan)
        function = replace(mapped.function, body=copied_body(mapped.function.body), required_block=())
        verify(function, mapping)
        geometry = mapped.geometry.requiring(
            (*self.covered.tests, *own.tests), own.apart, function.parameters
        )
        geometry = self.turns.geometry(geometry, own.function) if self.turns else geometry
        if self.lifted:
            geometry = self.lifted.geometry(geometry)
            own_names = {one.name for one in self.given}
            if (
                self.lifted.is_reduction
                and mapped.longest_row
                and all(one.name in own_names for one in reads(mapped.longest_row))
            ):
                geometry = geometry.keeping_busy(mapped.longest_row)
            summary = f"{mapped.summary}, in place of {self.lifted.summary}"
            mapped = replace(mapped, summary=summary, reorders=mapped.reorders or self.lifted.reorders)
        mapped = replace(mapped, function=function, geometry=geometry).trimmed()
        return taking_in_place(mapped, self.lifted.apart if self.lifted else ()), narrowed.guards


def mapper_for(function: Function, plan: Plan, stated: Stated) -> Mapper:
    """Raises Declined if no mapping can apply."""
    return _mapper_once(function, plan.plain, stated)


_mapper_once = lru_cache(REMEMBERED)(Mapper)


def narrowest(function: Function, plan: Plan, stated: Stated) -> Narrowed:
    return _narrowest_once(function, plan.of_precision, stated)


@lru_cache(REMEMBERED)
def _narrowest_once(function: Function, plan: Plan, stated: Stated) -> Narrowed:
    function = Maths(plan, stated.ranges, stated.keep).with_calls_opened(function)
    # Inlining costs the reader the author's calls, so it stays only if it narrows more arithmetic.
    narrowed = _narrow(function, plan, stated)
    if plan.arith != "float" and any(call.function for call in find(function.body, ir.Call)):
        inlined = _narrow(verify(inline_calls(function), "inlining"), plan, stated)
        narrowed = max(narrowed, inlined, key=lambda choice: _narrow_results(choice.fast))
    return narrowed


def _pack_mapped(mapped: Mapped, plan: Plan) -> Packed:
    if mapped.is_packed:
        return Packed(mapped.function, "nothing", premises=frozenset(mapped.aligned), mapped=mapped)
    if (summed := _summed(mapped.function, plan)) is not mapped.function:
        mapped = replace(mapped, function=summed, reorders=True)
    packed = (_pack(mapped.function, plan) if plan.width > 1 else None) or Packed(mapped.function, "nothing")
    geometry = mapped.geometry
    if packed.shrinks != "nothing":
        shrunk = geometry.with_fewer_threads if packed.shrinks == "block" else geometry.with_fewer_blocks
        geometry = shrunk(plan.width)
        geometry = geometry.with_one_more_block() if packed.is_peeled else geometry
    return replace(packed, shrinks="nothing", block_multiple=1, mapped=replace(mapped, geometry=geometry))


def _pack(function: Function, plan: Plan) -> Packed | None:
    if plan.lanes == "threads":
        viewed = as_vectors(function) if plan.tunes_accesses else function
        packed = pack_threads(tuned(viewed, plan, "repeats"), plan)
        packed = packed if viewed is function else replace(packed, function=without_views(packed.function))
        return with_wide_uniforms(packed, plan.width) if plan.language == "cuda" else packed
    return (
        Packed(pack_loops(function, plan.width), "nothing") if walked_accesses(function, plan.width) else None
    )


def _summed(function: Function, plan: Plan) -> Function:
    """Partial sums in half change bits, so they need an entry that is packed or mapped."""
    is_wanted = plan.has_second_entry and plan.lanes == "threads" and not plan.keeps_bits
    return verify(with_partial_sums(function), "partial sums") if is_wanted else function


def _in_registers(function: Function, plan: Plan) -> Function:
    """It comes after precision is chosen, so that a value keeps the format that it had in memory."""
    return (
        tuned(unswitch(function), plan, "sums", "invariants", "carried") if plan.tunes_accesses else function
    )


def _merged(function: Function, plan: Plan) -> Function:
    """It comes last, because packing cannot see into the wide accesses that it makes."""
    function = merge_cached(merge_members(tuned(function, plan, "grouped", "repeats")))
    return join_members(function) if plan.language == "opencl" else function


def _with_read_only(entries: Entries, plan: Plan) -> Entries:
    marks, packed = restrict_marks(entries.scalar, plan.uniform), entries.packed
    if packed and not plan.mapping:  # A mapped entry has parameters of its own, which are marked already.
        premises = frozenset(
            marks.get(one, one) if isinstance(one, Symbol) else one for one in packed.premises
        )
        function = in_constant_memory(with_parameters(packed.function, marks), plan.constants)
        packed = replace(packed, function=function, premises=premises)
    return replace(entries, scalar=with_parameters(entries.scalar, marks), packed=packed)


def _narrow(function: Function, plan: Plan, stated: Stated) -> Narrowed:
    # Sums leave memory before precision is chosen, which then finds them as variables and pins them.
    buffers = {buffer for buffer in function.buffers if buffer.name in plan.narrowed}
    function = verify(hold_accumulators(function, buffers), "holding accumulators")
    function = scaled(function, plan.scales)
    maths = Maths(plan, stated.ranges, stated.keep)
    function = maths.before_precision(function)
    narrowed = narrow_precision(function, plan, stated.ranges, stated.keep, maths.after_precision)
    verify(narrowed.safe, "narrowing precision")
    if plan.language == "opencl":
        return replace(narrowed, fast=round_stores(narrowed.fast), safe=round_stores(narrowed.safe))
    return narrowed


def _narrow_results(function: Function) -> int:
    return sum(is_narrow(call.type) for call in find(function.body, ir.Call))
