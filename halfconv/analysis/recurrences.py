"""Values that go round a loop through memory, as in a prefix sum. Rounded on every trip, they stall."""

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.pins import Pin
from halfconv.analysis.relations import TYPICAL_BLOCK, Relations, Setting
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.types import FLOAT


def recurrences(values: Values) -> dict[Symbol, Pin]:
    """The buffers on a cycle of stores, each computed from a load of the one before."""
    accesses = [access for access in find_accesses(values.function) if access.counters]
    relations = Relations(accesses, Setting(TYPICAL_BLOCK))
    stores = {a: a.node for a in accesses if isinstance(a.node, ir.Store) and a.node.value.type == FLOAT}

    def sources(expr: Expr) -> list[Expr]:
        return [] if isinstance(expr, ir.Helper) else values.float_inputs(expr)

    feeds: dict[Access, set[Access]] = {store: set() for store in stores}
    carried = []
    for store, node in stores.items():
        used = {id(expr) for expr in values.closure([node.value], sources)}
        for load in (access for access in accesses if id(access.node) in used):
            for earlier in (other for other in stores if other.buffer is load.buffer):
                is_carried = relations.is_revisited(earlier, load)
                carried += [(earlier, store)] * is_carried
                if is_carried or accesses.index(earlier) < accesses.index(load):
                    feeds[earlier].add(store)

    def reached_from(start: Access) -> set[Access]:
        reached = {start}
        while more := set[Access]().union(*(feeds[store] for store in reached)) - reached:
            reached |= more
        return reached

    on_cycle = {
        between
        for earlier, later in carried
        for between in reached_from(later)
        if earlier in reached_from(between)
    }
    return {s.buffer: Pin("a loop accumulates in it", s.node.span) for s in stores if s in on_cycle}
