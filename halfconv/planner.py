"""Decides a kernel's plan: which buffers are narrowed, and how wide it is packed."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.intervals import Interval
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.pins import Pin, Pins, stored_from
from halfconv.analysis.recurrences import recurrences
from halfconv.analysis.relations import TYPICAL_BLOCK, Relations, Setting
from halfconv.analysis.values import Values
from halfconv.diagnostics import Diagnostic, Unsupported
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import contains, declared, find, reads
from halfconv.ir.types import FLOAT, Array, Pointer, Scalar, innermost, is_floating
from halfconv.passes.accumulators import hold_accumulators
from halfconv.passes.inline import inline_calls
from halfconv.passes.pipeline import Stated
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.plan import Options, Plan, narrow_format

LEAST_PACKED_THREADS = 8192  # Two warps for each multiprocessor of a large GPU.
WIDTH_BY_VARIABLES = ((16, 8), (40, 4))  # Each float variable takes a register per lane.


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
        width = self._width(4 if options.storage == "float" else 2)
        least = LEAST_PACKED_THREADS * width if options.pack == "auto" and width > 1 else 0
        return Plan(options.storage, tuple(buffer.name for buffer in narrowed), arith, width, least)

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

    def _width(self, element_bytes: int) -> int:
        if self.options.pack == "never" or self.hints.width == 1:
            return 1
        obstacle = self._obstacle() or (
            self._no_gain() if self.options.pack == "auto" and not self.hints.width else None
        )
        if obstacle:
            self._note("not-packed", obstacle, f"{self.function.name} is not packed")
            return 1
        variables = sum(is_floating(symbol.type) for symbol in declared(self.function.body))
        width = next((width for most, width in WIDTH_BY_VARIABLES if variables <= most), 2)
        return self.hints.width or min(width, ACCESS_BYTES // element_bytes)

    def _obstacle(self) -> Pin | None:
        body = self.function.body
        for atomic in find(body, ir.Atomic):
            if atomic.symbol:
                return Pin("its threads may be waiting for each other through an atomic", atomic.span)
        for stmt in find(body, ir.Declare):
            is_table = (
                stmt.value is not None and not reads(stmt.value) and not contains(stmt.value, ir.Coordinate)
            )
            if isinstance(stmt.symbol.type, Array) and (not is_table or stmt.symbol in self.buffers.written):
                return Pin(f"each thread has its own array {stmt.symbol.name}", stmt.span)
        return self._exchange()

    def _exchange(self) -> Pin | None:
        """A race between neighbours may work by luck of the schedule, which packing would change."""
        exact = [access for access in self.accesses if access.exact]
        relations = Relations(self.accesses, Setting(TYPICAL_BLOCK))
        for store in (access for access in exact if isinstance(access.node, ir.Store)):
            for load in exact:
                is_neighbour = load.buffer is store.buffer and (load.index - store.index).constant
                if is_neighbour and not load.writes and relations.is_shared(store, load, within=8):
                    return Pin(
                        f"a thread reads an element of {load.buffer.name} that its neighbour writes",
                        load.node.span,
                    )
        return None

    def _no_gain(self) -> Pin | None:
        """Packing spreads a warp over more memory, which only contiguous accesses repay."""

        def weight(accesses: list[Access]) -> int:
            return sum(
                LOOP_TRIPS ** len(access.index.all_atoms & set(access.counters)) for access in accesses
            )

        strides = [(access, access.lane_stride and access.lane_stride.constant) for access in self.accesses]
        contiguous = [
            access for access, stride in strides if stride == 1 and not isinstance(access.node, ir.Atomic)
        ]
        scattered = [access for access, stride in strides if stride not in (0, 1)]
        if contiguous and weight(contiguous) >= weight(scattered):
            return None
        worst = max(scattered, key=lambda access: len(access.counters), default=None)
        where = f" of {worst.buffer.name}" if worst else ""
        reason = (
            f"neighbouring threads do not always touch neighbouring elements{where}; --pack always "
            f"overrides this"
        )
        return Pin(reason, worst.node.span if worst else None)
