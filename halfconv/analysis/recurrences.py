"""Values that go round a loop through memory, as in a prefix sum. Rounded on every trip, they stall."""

from dataclasses import replace

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.flows import computes, copied
from halfconv.analysis.pins import Pin
from halfconv.analysis.polynomial import Polynomial
from halfconv.analysis.relations import TYPICAL_BLOCK, Relations, Setting
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import find, walk
from halfconv.ir.types import is_floating


def recurrences(values: Values) -> dict[Symbol, Pin]:
    """The buffers on a cycle of stores, each computed from a load of the one before."""
    accesses = [_rejoined(access) for access in find_accesses(values.function) if access.counters]
    relations = Relations(accesses, Setting(TYPICAL_BLOCK))
    stores = {a: a.node for a in accesses if isinstance(a.node, ir.Store) and is_floating(a.node.value.type)}
    loops = [(set(map(id, walk(loop))), loop) for loop in find(values.function.body, ir.Loop) if _waits(loop)]

    def is_read_later(store: Access, load: Access) -> bool:
        around = [loop for inside, loop in loops if {id(store.node), id(load.node)} <= inside]
        across_blocks = any(call.effects == "any" for call in find(around, ir.Foreign))
        return relations.is_revisited(store, load) or bool(
            around and relations.is_handed_on(store, load, len(around), across_blocks)
        )

    def sources(expr: Expr) -> list[Expr]:
        if isinstance(expr, ir.Foreign):
            return values.inputs(expr)
        return [] if isinstance(expr, ir.Helper) else values.float_inputs(expr)

    feeds: dict[Access, set[Access]] = {store: set() for store in stores}
    carried = []
    for store, node in stores.items():
        used = {id(expr) for expr in values.closure([node.value], sources)}
        for load in (access for access in accesses if id(access.node) in used):
            for earlier in (other for other in stores if other.buffer is load.buffer):
                is_carried = is_read_later(earlier, load)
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
    moved = copied(values, (stores[store].value for store in on_cycle))
    if not any(computes(expr) and values.float_inputs(expr) for expr in moved):
        return {}  # A sort moves values again and again, and rounds none of them.
    return {s.buffer: Pin("a loop accumulates in it", s.node.span) for s in stores if s in on_cycle}


def _rejoined(access: Access) -> Access:
    """With `row` for `row / n * n + row % n`, which isl cannot follow while `n` is unknown."""
    index = access.index
    parts = {(a.detail.op, a.detail.operands): a for a in index.atoms if a.kind == "operation"}
    for (op, sides), remainder in parts.items():
        quotient, scale = parts.get(("/", sides)), index.slope(remainder)
        if op == "%" and quotient and scale and index.slope(quotient) == scale * sides[1]:
            index += scale * (sides[0] - sides[1] * Polynomial.of(quotient) - Polynomial.of(remainder))
    return replace(access, index=index)


def _waits(loop: ir.Loop) -> bool:
    """Whether threads may pass values to each other from one iteration to the next."""
    return any(
        isinstance(node, ir.Barrier | ir.Collective)
        or (isinstance(node, ir.Foreign) and node.effects == "any")
        for node in walk(loop)
    )
