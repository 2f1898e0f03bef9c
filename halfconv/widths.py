"""Decides whether a kernel is packed, and how wide."""

from dataclasses import dataclass, replace

from halfconv.analysis.accesses import Access
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.pins import Pin
from halfconv.analysis.relations import TYPICAL_BLOCK, Relations, Setting
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import contains, declared, find, reads
from halfconv.ir.types import Array, is_floating
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.plan import Options, Plan

LEAST_PACKED_THREADS = 8192  # Two warps for each multiprocessor of a large GPU.
WIDTH_BY_VARIABLES = ((16, 8), (40, 4))  # Each float variable takes a register per lane.


def with_packing(
    plan: Plan, function: Function, accesses: list[Access], hints: Hints, options: Options
) -> tuple[Plan, Pin | None]:
    """The plan with its width, and what stands in the way of packing."""
    if options.pack == "never" or hints.width == 1:
        return plan, None
    judge = _Judge(function, accesses, Buffers(function))
    if obstacle := judge._obstacle() or (
        judge._no_gain() if options.pack == "auto" and not hints.width else None
    ):
        return plan, obstacle
    variables = sum(is_floating(symbol.type) for symbol in declared(function.body))
    width = next((width for most, width in WIDTH_BY_VARIABLES if variables <= most), 2)
    width = hints.width or min(width, ACCESS_BYTES // (4 if options.storage == "float" else 2))
    least = LEAST_PACKED_THREADS * width if options.pack == "auto" else 0
    return replace(plan, width=width, least_threads=least), None


@dataclass
class _Judge:
    function: Function
    accesses: list[Access]
    buffers: Buffers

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
