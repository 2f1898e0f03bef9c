"""Where values go unchanged, and which buffers are computed from which."""

from collections.abc import Iterable
from itertools import product

from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import is_floating

COPIES = ("min", "max", "abs")


def computes(expr: Expr) -> bool:
    """Whether it makes a new value, as against passing one on."""
    if isinstance(expr, ir.Collective):
        return expr.op == "plus"
    passes = isinstance(expr, ir.Read | ir.Load | ir.Select | ir.Convert | ir.Unary)
    return not passes and not (isinstance(expr, ir.Call) and expr.op in COPIES)


def copied(flow: Values, exprs: Iterable[Expr]) -> list[Expr]:
    """Those, and the values that reach them unchanged."""
    return flow.closure(exprs, lambda expr: [] if computes(expr) else flow.float_inputs(expr))


def stored_from(flow: Values) -> list[tuple[Symbol, Symbol, bool]]:
    """Each buffer whose floats reach a store, the buffer stored to, and whether they arrive unchanged."""
    found: dict[tuple[Symbol, Symbol, bool], None] = {}
    parameters = set(flow.function.buffers)
    for store in find(flow.function.body, ir.Store):
        if not (targets := flow.buffers.of(store.base) & parameters):
            continue
        computed = flow.closure([store.value], flow.inputs)
        for is_copy, exprs in ((False, computed), (True, copied(flow, [store.value]))):
            for load in (expr for expr in exprs if isinstance(expr, ir.Load) and is_floating(expr.type)):
                pairs = product(flow.buffers.of(load.base) & parameters, targets)
                found |= {(source, to, is_copy): None for source, to in pairs}
    return sorted(found, key=lambda entry: (entry[0].name, entry[1].name, entry[2]))
