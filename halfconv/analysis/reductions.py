"""Sums across threads. They are accumulators, and they may overflow where none of their terms does."""

from collections import defaultdict
from itertools import filterfalse

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.conditions import Condition, Operation
from halfconv.analysis.flows import computes, copied
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.analysis.sensitivity import is_sum
from halfconv.analysis.values import Values
from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import find, operands
from halfconv.ir.types import is_floating

MOST_LEADERS = 8  # Threads. Half a tile of 16 is no longer a few.


def partial_sums(flow: Values) -> list[Expr]:
    """The additions that take a shuffled value or carry on a sum in shared memory, and what atomics sum."""

    def is_shared(expr: Expr) -> bool:
        return isinstance(expr, ir.Load) and _is_shared(flow, expr.base)

    def is_partial(expr: Expr) -> bool:
        if isinstance(expr, ir.Collective):
            return expr.op == "plus"
        if isinstance(expr, ir.Foreign):  # Such as a library's reduction over a block.
            return expr.effects == "any" and bool(flow.float_inputs(expr))
        terms = copied(flow, operands(expr)) if is_sum(expr) else []
        is_shuffled = any(isinstance(term, ir.Collective) for term in terms)
        return is_shuffled or (any(map(is_shared, terms)) and any(map(is_sum, terms)))

    return [expr for expr in flow.nodes.values() if is_floating(expr.type) and is_partial(expr)] + _gathered(
        flow
    )


def totals(flow: Values) -> dict[Symbol, Span | None]:
    """The buffers in which a few threads of many store sums as they are. They take little of the traffic."""
    if not (sums := _sums(flow)):
        return {}
    large, gathered = _grown(flow, sums), _grown(flow, _gathered(flow))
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
        and (id(access.node.value) in gathered or all(map(_is_by_few, accesses)))
    }


def counts(flow: Values) -> dict[Symbol, Span | None]:
    """The buffers that receive a sum of whole numbers alone, as `if (x[k] < v) rank += 1.0f` makes."""

    def is_whole(expr: Expr) -> bool:
        if isinstance(expr, ir.Literal):
            return float(expr.value).is_integer()
        if isinstance(expr, ir.Load):
            spaces = {buffer.space for buffer in flow.buffers.of(expr.base)}
            return bool(spaces) and spaces <= {"local", "shared"}
        if isinstance(expr, ir.Read):
            return flow.is_set_in_body(expr)
        return not computes(expr) or is_sum(expr) or isinstance(expr, ir.Collective)

    floats = (expr for expr in flow.nodes.values() if is_floating(expr.type))
    measured = set(map(id, flow.closure(filterfalse(is_whole, floats), flow.float_users)))
    whole = [one for one in _sums(flow) if id(one) not in measured]
    counted = set(map(id, flow.closure(whole, flow.float_users))) - measured
    return {
        buffer: store.span
        for store in find(flow.function.body, ir.Store)
        if id(store.value) in counted
        for buffer in flow.buffers.of(store.base)
        if buffer.space == "parameter"
    }


def _sums(flow: Values) -> list[Expr]:
    """Those that run round a loop, or across threads."""
    running = (expr for expr in flow.nodes.values() if is_sum(expr) and flow.depth[id(expr)])
    carried = [one for one in running if any(term is one for term in copied(flow, operands(one)))]
    return carried + partial_sums(flow)


def _gathered(flow: Values) -> list[Expr]:
    """The loads from shared memory that atomics add to, as in a block's histogram."""
    additions = (atomic for atomic in find(flow.function.body, ir.Atomic) if "atomicAdd" in atomic.name)
    targets = [atomic.base for atomic in additions if _is_shared(flow, atomic.base)]
    loads = (expr for expr in flow.nodes.values() if isinstance(expr, ir.Load) and is_floating(expr.type))
    return [load for load in loads if any(flow.may_meet(load.base, target) for target in targets)]


def _is_shared(flow: Values, pointer: Expr) -> bool:
    return any(one.space == "shared" for one in flow.buffers.of(pointer))


def _grown(flow: Values, sums: list[Expr]) -> set[int]:
    """The `id` of each value that may be as large as one of them."""
    return set(
        map(id, flow.closure(sums, lambda expr: [u for u in flow.float_users(expr) if not _shrinks(flow, u)]))
    )


def _shrinks(flow: Values, expr: Expr) -> bool:
    """Whether it is a mean, a root or the like."""

    def is_quotient(value: Expr) -> bool:
        return getattr(value, "op", None) in ("/", "fdivide", "rsqrt")

    if isinstance(expr, ir.Binary) and expr.op == "*":
        is_fraction = any(flow.range(factor).greatest < 1 / 16 for factor in operands(expr))
        return is_fraction or any(map(is_quotient, copied(flow, operands(expr))))
    return is_quotient(expr) or (isinstance(expr, ir.Call) and computes(expr) and not is_sum(expr))


def _is_by_few(store: Access) -> bool:
    """Whether it is under a test such as `lane == 0` or `t < 8`, or has one element for a warp or a block."""
    return any(map(_picks_few, store.conditions)) or not _tells_neighbours_apart(store.index)


def _picks_few(test: Condition) -> bool:
    if test.parts:
        return (any if test.op == "and" else all)(map(_picks_few, test.parts))
    value = test.value
    if not any(atom.name.startswith("threadIdx") for atom in value.all_atoms) or _has_counter(value):
        return False
    factors = [factor for monomial, factor in value.terms if monomial]
    return test.op == "=" or (len(factors) == 1 and factors[0] < 0 and value.offset < MOST_LEADERS)


def _tells_neighbours_apart(index: Polynomial) -> bool:
    """`threadIdx.x / 32` does not."""

    def does(atom: Atom) -> bool:
        is_quotient = isinstance(atom.detail, Operation) and atom.detail.op in ("/", ">>")
        return not is_quotient and any(one.name.startswith("threadIdx") for one in (atom, *atom.inputs))

    return any(map(does, index.atoms))


def _has_counter(value: Polynomial) -> bool:
    return any(atom.kind == "counter" for atom in value.all_atoms)
