"""The kernel's own arrays that can be narrowed with no rounding, since they hold only what already is."""

import math
from collections.abc import Set

from halfconv.analysis.buffers import holds_pointers, is_dynamic
from halfconv.analysis.flows import computes, copied
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import find, walk
from halfconv.ir.types import DOUBLE, FLOAT, Array, Scalar, bits_of, count_of, innermost, is_floating

LEAST_LOCAL_ELEMENTS = 64  # A smaller array may live in registers, where narrowing only adds conversions.


def exact_arrays(flow: Values, narrowed: Set[Symbol], stored: Scalar) -> set[Symbol]:
    buffers, body = flow.buffers, flow.function.body
    origins: dict[Symbol, list[Expr]] = {array: [] for array in _candidates(flow, stored)}
    for store in find(body, ir.Store):
        for array in buffers.of(store.base) & origins.keys():
            origins[array] += copied(flow, [store.value])

    def is_exact(expr: Expr, arrays: Set[Symbol]) -> bool:
        """Given that all that it is copied from is."""
        if isinstance(expr, ir.Load):
            return bool(sources := buffers.of(expr.base)) and sources <= arrays | narrowed
        if isinstance(expr, ir.Convert) and not is_floating(expr.operand.type):
            return _is_held(flow, expr, stored)
        if isinstance(expr, ir.Read):
            return flow.is_set_in_body(expr)
        return not computes(expr) or _is_held(flow, expr, stored)

    def is_copy(array: Symbol, arrays: Set[Symbol]) -> bool:
        loads = (buffers.of(expr.base) for expr in origins[array] if isinstance(expr, ir.Load))
        return (
            any(sources & narrowed for sources in loads)
            and all(is_exact(expr, arrays) for expr in origins[array])
            and all(group <= arrays for group in buffers.alike if array in group)
        )

    exact = set(origins)
    while failing := {array for array in exact if not is_copy(array, exact)}:
        exact -= failing
    return exact


def _is_held(flow: Values, expr: Expr, stored: Scalar) -> bool:
    """Another build may give a macro another value."""
    value = flow.range(expr).point
    if value is None or not LIMITS[stored].holds_exactly(value):
        return False
    is_open = (
        isinstance(node, ir.Read) or (isinstance(node, ir.Literal) and node.name) for node in walk(expr)
    )
    return math.isinf(value) or not any(is_open)


def _candidates(flow: Values, stored: Scalar) -> list[Symbol]:
    buffers, body = flow.buffers, flow.function.body
    barred = {*buffers.reinterpreted, *buffers.volatile, *buffers.escaped}
    barred = barred.union(*(buffers.of(atomic.base) for atomic in find(body, ir.Atomic)))
    # Foreign code can declare its own view of dynamic memory.
    is_sole_view = len(buffers.dynamic) == 1 and not any(map(ir.has_effects, find(body, ir.Foreign)))

    def is_eligible(array: Symbol) -> bool:
        if not isinstance(array.type, Array) or array in barred or holds_pointers(array.type):
            return False
        if innermost(array.type) not in (FLOAT, DOUBLE) or bits_of(innermost(array.type)) <= stored.bits:
            return False
        if is_dynamic(array):
            element = array.type.element
            return is_sole_view and not (isinstance(element, Array) and not element.vector)
        return count_of(array.type) >= (2 if array.space == "shared" else LEAST_LOCAL_ELEMENTS)

    return [stmt.symbol for stmt in find(body, ir.Declare) if not stmt.value and is_eligible(stmt.symbol)]
