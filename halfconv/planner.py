"""Decides a kernel's plan: which buffers are narrowed, and in what its arithmetic is done."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.intervals import Interval
from halfconv.analysis.pins import Pin, Pins, stored_from
from halfconv.analysis.recurrences import recurrences
from halfconv.analysis.values import Values
from halfconv.diagnostics import Diagnostic, Unsupported
from halfconv.frontend.hints import Hints
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.types import FLOAT, Pointer, Scalar, innermost
from halfconv.passes.accumulators import hold_accumulators
from halfconv.passes.inline import inline_calls
from halfconv.passes.pipeline import Stated
from halfconv.plan import Options, Plan, narrow_format
from halfconv.widths import with_packing


@dataclass
class Planner:
    function: Function
    hints: Hints
    options: Options
    notes: list[Diagnostic] = field(default_factory=list)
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
    def buffers(self) -> Buffers:
        return Buffers(self.function)

    @property
    def used(self) -> list[Symbol]:
        """The float buffers that the kernel reads or writes."""
        touched = self.buffers.read | self.buffers.written
        return [
            buffer
            for buffer in self.function.buffers
            if innermost(buffer.type) == FLOAT and buffer in touched
        ]

    @cached_property
    def _floats(self) -> list[Symbol]:
        buffers = self.function.buffers
        return [b for b in buffers if isinstance(b.type, Pointer) and b.type.element == FLOAT and b.name]

    @cached_property
    def _values(self) -> Values:
        return Values(hold_accumulators(inline_calls(self.function), set(self._floats)), self.stated.ranges)

    @cached_property
    def flows(self) -> list[tuple[str, str, bool]]:
        """A buffer that is read, one that is written from it, and whether its values arrive unchanged."""
        return [(source.name, to.name, is_copy) for source, to, is_copy in stored_from(self._values)]

    def plan(self) -> Plan:
        """Raises Unsupported if there is nothing to gain."""
        options = self.options
        if not self.used:
            raise Unsupported("it reads and writes no float buffer", self.function.span, "nothing-to-narrow")
        arith = "float" if options.arith == "auto" and options.storage != "half" else options.arith
        narrowed = [] if options.storage == "float" else self._narrowable(narrow_format(options.storage))
        if options.storage != "float" and not set(narrowed) & set(self.used):
            reasons = "; ".join(f"{buffer.name}: {self.pins[buffer].reason}" for buffer in self.used)
            raise Unsupported(
                f"every buffer must stay float ({reasons})", self.function.span, "nothing-to-narrow"
            )
        for buffer in self.used:
            if pin := self.pins.get(buffer):
                self._note("buffer-stays-float", pin, f"{buffer.name} stays float")
        plan = Plan(options.storage, tuple(buffer.name for buffer in narrowed), arith, 1)
        plan, obstacle = with_packing(plan, self.function, self.accesses, self.hints, options)
        if obstacle:
            self._note("not-packed", obstacle, f"{self.function.name} is not packed")
        return plan

    def without(self, narrowed: tuple[str, ...], wide: set[str]) -> tuple[str, ...]:
        """`narrowed` less `wide`, and less what must share its format."""
        groups = [{buffer.name for buffer in group} for group in self.buffers.alike]
        while joined := [group for group in groups if group & wide and group - wide]:
            wide = wide.union(*joined)
        return tuple(name for name in narrowed if name not in wide)

    def _note(self, name: str, pin: Pin, what: str) -> None:
        self.notes.append(Diagnostic("note", name, pin.span or self.function.span, f"{what}: {pin.reason}"))

    def _narrowable(self, narrow: Scalar) -> list[Symbol]:
        floats = self._floats
        self.pins = {
            buffer: replace(pin, reach="itself") for buffer, pin in recurrences(self._values).items()
        }
        self.pins |= Pins(self._values, narrow).buffers
        self.pins |= {one: Pin("a hint says to keep it", one.span, "itself") for one in self.stated.keep}
        while mixed := [
            group
            for group in self.buffers.alike
            if 0 < len(group & set(floats) - self.pins.keys()) < len(group)
        ]:
            for group in mixed:
                others = sorted(
                    buffer.name for buffer in group if buffer in self.pins or buffer not in floats
                )
                for buffer in group:
                    self.pins.setdefault(
                        buffer, Pin(f"one pointer stands for it and for {others[0]}", buffer.span, "itself")
                    )
        return [buffer for buffer in floats if buffer not in self.pins]
