"""Decides a kernel's plan: which buffers are narrowed, and in what its arithmetic is done."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.buffers import Buffers, holds_pointers
from halfconv.analysis.flows import stored_from
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.intervals import Interval
from halfconv.analysis.launches import Launched
from halfconv.analysis.pins import Pin, Pins
from halfconv.analysis.recurrences import recurrences
from halfconv.analysis.reductions import counts, totals
from halfconv.analysis.relations import Setting
from halfconv.analysis.typical import typical_launch
from halfconv.analysis.values import Values
from halfconv.diagnostics import Diagnostic, Unsupported, as_refusal
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Function, Member, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import DOUBLE, FLOAT, HALF, Opaque, innermost
from halfconv.passes.accumulators import hold_accumulators
from halfconv.passes.inline import inline_calls
from halfconv.passes.memory.changes import Change
from halfconv.passes.memory.strides import covered
from halfconv.passes.pipeline import Stated
from halfconv.plan import Options, Plan
from halfconv.remapping import Remapper, may_be_stencil, may_gain
from halfconv.tuning import Tuner
from halfconv.widths import with_packing


@dataclass
class Planner:
    function: Function
    hints: Hints
    options: Options
    launched: Callable[[], Launched] = Launched  # What the file's own launches say.
    notes: list[Diagnostic] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    pins: dict[Symbol, Pin] = field(default_factory=dict)

    @cached_property
    def stated(self) -> Stated:
        by_name = {symbol.name: symbol for symbol in self.function.parameters}
        ranges = {by_name[name]: Interval(*ends) for name, ends in self.hints.fixed_ranges().items()}
        return Stated(ranges, {by_name[name] for name in self.hints.keep})

    @cached_property
    def accesses(self) -> list[Access]:
        return find_accesses(self.function)

    @cached_property
    def launch(self) -> Setting:
        """The one at which costs are estimated."""
        return typical_launch(self.function, self.hints, self.launched())

    def launches(self) -> list[Setting]:
        """Those at which mappings are weighed. Sizes that are guesses are tried both even and odd."""
        launched = self.launched()
        if self.launch != typical_launch(self.function, self.hints, launched):
            return [self.launch]  # Host code has told more.
        function = covered(self.function).function
        even, odd = (typical_launch(function, self.hints, launched, is_ragged) for is_ragged in (False, True))
        return [even] + [odd] * (odd.values != even.values)

    @cached_property
    def buffers(self) -> Buffers:
        return Buffers(self.function)

    @property
    def used(self) -> list[Symbol]:
        """The float buffers that the kernel reads or writes, and with `narrow_double` the double ones."""
        formats = (FLOAT, *self.options.wide_formats)
        touched = self.buffers.read | self.buffers.written
        return [
            buffer
            for buffer in self.function.buffers
            if innermost(buffer.type) in formats and buffer in touched
        ]

    @cached_property
    def _candidates(self) -> list[Symbol]:
        formats = self.options.wide_formats
        return [
            buffer for buffer in self.function.buffers if innermost(buffer.type) in formats and buffer.name
        ]

    @cached_property
    def _values(self) -> Values:
        held = hold_accumulators(inline_calls(self.function), set(self._candidates))
        return Values(held, self.stated.ranges)

    @cached_property
    def flows(self) -> list[tuple[str, str, bool]]:
        """A buffer that is read, one that is written from it, and whether its values arrive unchanged."""
        return [(source.name, to.name, is_copy) for source, to, is_copy in stored_from(self._values)]

    def plan(self) -> Plan:
        """Raises Unsupported if there is nothing to gain."""
        options = self.options
        if not self.used:
            raise Unsupported(self._nothing_used(), self.function.span, "nothing-to-narrow")
        arith = "float" if options.arith == "auto" and options.storage != "half" else options.arith
        narrowed = self._narrowable() if self._candidates else []
        if options.storage != "float" and not set(narrowed) & set(self.used):
            reasons = "; ".join(f"{buffer.name}: {self.pins[buffer].reason}" for buffer in self.used)
            formats = " or ".join(dict.fromkeys(_format(buffer) for buffer in self.used))
            reason = f"every buffer must stay {formats} ({reasons})"
            raise Unsupported(reason, self.function.span, "nothing-to-narrow")
        for buffer in self.used:
            if buffer in self._candidates and (pin := self.pins.get(buffer)):
                self._note("buffer-stays-float", pin, f"{buffer.name} stays {_format(buffer)}")
        for buffer, pin in self._mixed_structs().items() if options.storage != "float" else ():
            self._note("buffer-stays-float", pin, f"{buffer.name} stays float")
        plan = Plan(options.storage, tuple(buffer.name for buffer in narrowed), arith, 1)
        plan = replace(plan, language=options.language, capability=options.capability)
        chosen = options.choices.narrowed_in(self.function.name) if options.choices else {}
        exponents = tuple((name, one.exponent) for name, one in chosen.items() if one.exponent)
        plan = replace(plan, hardware=options.profile.hardware, exponents=exponents)
        plan = replace(
            plan, fast_math=options.fast_math, tolerance=options.tolerance, keeps_bits=options.keeps_bits
        )
        plan = replace(plan, may_pack=options.pack != "never" and self.hints.width != 1)
        plan, obstacle = self._with_accesses(plan)
        if obstacle and not plan.mapping:
            self._note("not-packed", obstacle, f"{self.function.name} is not packed")
        return plan

    def _with_accesses(self, plan: Plan) -> tuple[Plan, Pin | None]:
        """A kernel that is beyond the memory optimiser is still narrowed and packed."""
        if self.options.memory != "never":
            try:
                return self._optimised(replace(plan, tunes_accesses=True))
            except Exception as cause:
                reason = as_refusal(cause, self.function.span).reason
                self.changes[:] = [Change("optimiser", False, reason, span=self.function.span)]
        return self._packed(plan)

    def _optimised(self, plan: Plan) -> tuple[Plan, Pin | None]:
        options = self.options
        tuner = Tuner(self.function, self.stated, options, lambda: self.launch, self.changes)
        plan, obstacle = self._packed(tuner.with_tunings(plan))
        tries_all = options.memory == "always" or may_gain(self.function, self.accesses)
        if tries_all or (options.language == "cuda" and may_be_stencil(self.accesses)):
            remapper = Remapper(self.function, self.hints, self.stated, options, self.launches)
            chosen, changes = remapper.choose(plan) if tries_all else remapper.choose(plan, ["strips"])
            plan = chosen.falling_back_to(plan) if chosen.mapping and plan.narrowed else chosen
            self.changes += changes
        return tuner.with_placements(plan, self.accesses), obstacle

    def unmapped(self, plan: Plan) -> Plan:
        return self._packed(plan.plain)[0]

    def _packed(self, plan: Plan) -> tuple[Plan, Pin | None]:
        return with_packing(plan, self.function, self.hints, self.options, launched=self.launched())

    def without(self, narrowed: tuple[str, ...], wide: set[str]) -> tuple[str, ...]:
        """`narrowed` less `wide`, and less what must share its format."""
        groups = [{buffer.name for buffer in group} for group in self.buffers.alike]
        while joined := [group for group in groups if group & wide and group - wide]:
            wide = wide.union(*joined)
        return tuple(name for name in narrowed if name not in wide)

    def _note(self, name: str, pin: Pin, what: str) -> None:
        self.notes.append(Diagnostic("note", name, pin.span or self.function.span, f"{what}: {pin.reason}"))

    def _nothing_used(self) -> str:
        touched = [
            buffer for buffer in self.function.buffers if buffer in self.buffers.read | self.buffers.written
        ]
        if any(innermost(buffer.type) == DOUBLE for buffer in touched):
            return "its buffers hold doubles, which only --narrow-double narrows"
        for buffer, pin in self._mixed_structs().items():
            return f"its only floats are in {buffer.name}, and {pin.reason}"
        return "it reads and writes no float buffer"

    def _mixed_structs(self) -> dict[Symbol, Pin]:
        """The buffers whose floats are members of structs that keep their layout."""
        found: dict[Symbol, Pin] = {}
        for member in find(self.function.body, Member):
            struct = innermost(member.base.type)
            if innermost(member.type) == FLOAT and isinstance(struct, Opaque):
                pin = Pin(f"{struct.name} has members that are not floats, or padding", member.span, "itself")
                found |= dict.fromkeys(self.buffers.of(member), pin)
        return {buffer: found[buffer] for buffer in self.function.buffers if buffer in found}

    def _narrowable(self) -> list[Symbol]:
        values, stored = self._values, self.options.stored
        pins = {buffer: replace(pin, reach="itself") for buffer, pin in recurrences(values).items()}
        pins |= Pins(values, stored).buffers
        asker = "the plan" if self.options.choices else "a hint"
        pins |= {one: Pin(f"{asker} says to keep it", one.span, "itself") for one in self.stated.keep}
        for buffer in self._candidates:
            if reason := _unfit(buffer):
                pins[buffer] = Pin(reason, buffer.span, "itself")
        self.pins = self._with_alike(pins)
        # A kernel that has no other buffer to narrow takes the risk, as a thread's own sum does.
        cautious = self._with_alike(self._totals() | pins)
        self.pins = cautious if set(self.used).intersection(self._candidates) - cautious.keys() else self.pins
        return [buffer for buffer in self._candidates if buffer not in self.pins]

    def _totals(self) -> dict[Symbol, Pin]:
        stored = self.options.stored
        reason = f"it receives a count, which may pass {1 << LIMITS[stored].digits}; declare its range if not"
        found = {one: Pin(reason, span) for one, span in counts(self._values).items() if stored != FLOAT}
        if stored == HALF:
            reason = "it receives a sum across threads, which may pass 65504; declare its range if not"
            found |= {one: Pin(reason, span, "itself") for one, span in totals(self._values).items()}
        return {one: pin for one, pin in found.items() if one not in self.stated.ranges}

    def _with_alike(self, pins: dict[Symbol, Pin]) -> dict[Symbol, Pin]:
        """Those for parameters, and one for each that shares a pointer with what is not narrowed."""
        pins, free = dict(pins), set(self._candidates) - pins.keys()
        while mixed := [group for group in self.buffers.alike if group & free and group - free]:
            reason = f"one pointer stands for it and for {min(buffer.name for buffer in mixed[0] - free)}"
            pins |= {buffer: Pin(reason, buffer.span, "itself") for buffer in mixed[0] & free}
            free -= mixed[0]
        return {buffer: pins[buffer] for buffer in self.function.buffers if buffer in pins}


def _format(buffer: Symbol) -> str:
    return "double" if innermost(buffer.type) == DOUBLE else "float"


def _unfit(buffer: Symbol) -> str | None:
    """Why its type has no narrow form."""
    if holds_pointers(buffer.type):
        return "it holds pointers, whose buffers halfconv cannot see"
    if "." in buffer.name and innermost(buffer.type) == DOUBLE:
        return "of a struct's members, only pointers to floats are narrowed"
    return None
