"""Sums across threads. They are accumulators, and they may overflow where none of their terms does."""

from collections import defaultdict

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.flows import computes, copied
from halfconv.analysis.polynomial import Polynomial
from halfconv.analysis.sensitivity import is_sum
from halfconv.analysis.values import Values
from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import operands
from halfconv.ir.types import is_floating


def partial_sums(flow: Values) -> list[Expr]:
    """The additions that take a shuffled value, or that carry on a sum through shared memory."""

    def is_shared(expr: Expr) -> bool:
        return isinstance(expr, ir.Load) and any(one.space == "shared" for one in flow.buffers.of(expr.base))

    def is_partial(expr: Expr) -> bool:
        if isinstance(expr, ir.Collective):
            return expr.op == "plus"
        if isinstance(expr, ir.Foreign):  # Such as a library's reduction over a block.
            return expr.effects == "any" and bool(flow.float_inputs(expr))
        terms = copied(flow, operands(expr)) if is_sum(expr) else []
        is_shuffled = any(isinstance(term, ir.Collective) for term in terms)
        return is_shuffled or (any(map(is_shared, terms)) and any(map(is_sum, terms)))

    return [expr for expr in flow.nodes.values() if is_floating(expr.type) and is_partial(expr)]


def totals(flow: Values) -> dict[Symbol, Span | None]:
    """The buffers in which one thread of many stores a sum as it is. They take little of the traffic."""
    running = (expr for expr in flow.nodes.values() if is_sum(expr) and flow.depth[id(expr)])
    sums = [one for one in running if any(term is one for term in copied(flow, operands(one)))]
    if not (sums := sums + partial_sums(flow)):
        return {}
    grown = flow.closure(sums, lambda expr: [u for u in flow.float_users(expr) if not _shrinks(flow, u)])
    large = set(map(id, grown))
    stores: dict[Symbol, list[Access]] = defaultdict(list)
    for access in find_accesses(flow.function):
        if isinstance(access.node, ir.Store) and access.buffer.space == "parameter":
            stores[access.buffer].append(access)
    return {
        buffer: access.node.span
        for buffer, accesses in stores.items()
        for access in accesses
        if isinstance(access.node, ir.Store)
        and id(access.node.value) in large
        and all(map(_is_by_leader, accesses))
    }


def _shrinks(flow: Values, expr: Expr) -> bool:
    """Whether it is a mean, a root or the like."""

    def is_quotient(value: Expr) -> bool:
        return getattr(value, "op", None) in ("/", "fdivide", "rsqrt")

    if isinstance(expr, ir.Binary) and expr.op == "*":
        is_fraction = any(flow.range(factor).greatest < 1 / 16 for factor in operands(expr))
        return is_fraction or any(map(is_quotient, copied(flow, operands(expr))))
    return is_quotient(expr) or (isinstance(expr, ir.Call) and computes(expr) and not is_sum(expr))


def _is_by_leader(store: Access) -> bool:
    """Whether it is under a test such as `lane == 0`, or has one element for the whole block."""

    def tells_threads_apart(value: Polynomial) -> bool:
        return any(atom.name.startswith("threadIdx") for atom in value.all_atoms)

    tests = (leaf for condition in store.conditions for leaf in condition.leaves if leaf.op == "=")
    is_chosen = any(tells_threads_apart(test.value) and not _has_counter(test.value) for test in tests)
    return is_chosen or not tells_threads_apart(store.index)


def _has_counter(value: Polynomial) -> bool:
    return any(atom.kind == "counter" for atom in value.all_atoms)
