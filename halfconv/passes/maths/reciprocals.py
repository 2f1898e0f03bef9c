"""Multiplies by a reciprocal where many quotients share one divisor.

    for (j = 0; j < n; j++)                 for (j = 0; j < n; j++)
      y[j] = x[j] / total;          ->        y[j] = x[j] * (1.0f / total);

The compiler works the reciprocal out once for a loop, or for the lanes of a packed thread. The product may
differ from the quotient in float's last digit, so it must reach only 16-bit stores. The reciprocal of a
subnormal is infinite: a divisor that may be one goes to `halfconv::divided`, which scales both sides first.
"""

import math
from collections.abc import Iterator

from halfconv.analysis.leeway import Leeway
from halfconv.analysis.magnitudes import NORMAL, operator_of
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function
from halfconv.ir.traverse import contains, defined, find, map_operands, operands, reads, walk
from halfconv.ir.types import DOUBLE, FLOAT, is_floating
from halfconv.passes.maths.terms import helper, number, plain_value, with_expressions

MODEST = 2.0**32  # Over a divisor whose reciprocal is subnormal, such a dividend gives next to nothing.


def is_quotient(node: ir.Node) -> bool:
    is_operator = isinstance(node, ir.Binary) or (isinstance(node, ir.Call) and node.name == "div")
    return isinstance(node, Expr) and is_operator and is_floating(node.type) and operator_of(node) == "/"


def multiply_by_reciprocals(leeway: Leeway) -> Function:
    chosen = {id(one) for one in with_shared_operand(leeway) if leeway.hides(one)}

    def visit(expr: Expr) -> Expr:
        result = map_operands(expr, visit)
        if id(expr) not in chosen:
            return result
        dividend, divisor = (widened(part) for part in operands(result))
        if not has_normal_reciprocal(leeway, expr):
            return ir.converted(helper("divided", "fdivide", dividend, divisor), expr.type)
        return ir.converted(ir.binary("*", dividend, ir.binary("/", number(1), divisor)), expr.type)

    return with_expressions(leeway.flow.function, visit)


def widened(expr: Expr) -> Expr:
    """As a float, and unrounded if it was one."""
    is_rounded = isinstance(expr, ir.Convert) and expr.operand.type == FLOAT and expr.type != FLOAT
    return operands(expr)[0] if is_rounded else ir.converted(expr, FLOAT)


def has_normal_reciprocal(leeway: Leeway, quotient: Expr) -> bool:
    """Whether the divisor's reciprocal can stand for it, even if subnormals are flushed."""
    dividend, divisor = (leeway.magnitudes.of(widened_source(part)) for part in operands(quotient))
    return divisor.low >= NORMAL.low and (divisor.high <= NORMAL.high or dividend.high <= MODEST)


def widened_source(expr: Expr) -> Expr:
    """The node that `widened` gives the value of."""
    return operands(expr)[0] if isinstance(expr, ir.Convert) and expr.operand.type == FLOAT else expr


def with_shared_operand(leeway: Leeway, with_products: bool = False) -> Iterator[Expr]:
    """The quotients or products with one side, a divisor if any, that lanes or a loop's trips share."""
    flow, varying = leeway.flow, across_lanes(leeway.flow)
    # Mappings unroll a loop over the grid into threads, and every entry must make the same choice.
    loops = [loop for loop in find(flow.function.body, ir.Loop) if not _strides_over_grid(flow, loop)]
    innermost = {id(node): loop for loop in loops for node in walk(loop.body)}
    changing = {id(loop): defined(loop) for loop in loops}

    def is_invariant(expr: Expr, loop: ir.Loop) -> bool:
        return not contains(expr, ir.Load, ir.Foreign, ir.Helper) and not reads(expr) & changing[id(loop)]

    def is_from_arguments(expr: Expr) -> bool:
        sources = flow.closure([expr], flow.inputs)
        return not any(isinstance(one, ir.Load | ir.Coordinate | ir.Foreign) for one in sources)

    def shares(own: Expr, shared: Expr) -> bool:
        if leeway.keeps_bits:  # A mapping may have other loops and lanes, but has the same arguments.
            return is_from_arguments(shared) and not is_from_arguments(own)
        if id(own) in varying and id(shared) not in varying:
            return True
        loop = innermost.get(id(own))
        return loop is not None and is_invariant(shared, loop) and not is_invariant(own, loop)

    for expr in flow.nodes.values():
        if is_quotient(expr) and expr.type != DOUBLE:
            if not _is_power_of_two(widened_source(operands(expr)[1])) and shares(*operands(expr)):
                yield expr
        elif with_products and isinstance(expr, ir.Binary) and expr.op == "*" and expr.type == FLOAT:
            own, shared = (
                (expr.left, expr.right) if isinstance(expr.right, ir.Read) else (expr.right, expr.left)
            )
            yield from [expr] * shares(own, shared)


def across_lanes(flow: Values) -> set[int]:
    """The values that may differ between neighbouring threads."""
    places = find(flow.function.body, ir.Coordinate)
    lanes = (one for one in places if one.name == "threadIdx" and one.axis in ("x", ir.ALL_AXES))
    return set(map(id, flow.closure(lanes, flow.users)))


def _is_power_of_two(expr: Expr) -> bool:
    """The compiler multiplies by those itself."""
    value = plain_value(expr)
    return value is not None and abs(math.frexp(value)[0]) in (0, 0.5)


def _strides_over_grid(flow: Values, loop: ir.Loop) -> bool:
    counters = reads(loop.condition)
    steps = (one.value for one in find(loop.body + loop.step, ir.Assign) if one.symbol in counters)
    sources = flow.closure(steps, flow.inputs)
    return any(isinstance(one, ir.Coordinate) and one.name == "gridDim" for one in sources)
