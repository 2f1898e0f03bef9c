"""Under --fast-math, drops the shift from exponentials that are only divided by their own sum.

    for (j...) most = fmaxf(most, x[j]);
    for (j...) total += expf(x[j] - most);          ->        for (j...) total += expf(x[j]);
    for (j...) y[j] = expf(x[j] - most) / total;              for (j...) y[j] = expf(x[j]) / total;

The shift is there to stop an overflow, which the declared range of `x` rules out. It multiplies every
exponential by one factor. Each value is given the power of that factor which it holds, and every use but a
sum, a product or a quotient must find a power of zero.
"""

from dataclasses import replace

from halfconv.analysis.intervals import Interval
from halfconv.analysis.leeway import Leeway
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    defined,
    find,
    map_bodies,
    map_operands,
    operands,
    reads,
    walk,
)
from halfconv.ir.types import FLOAT
from halfconv.passes.maths.terms import with_expressions

_EXPONENTS = Interval(-30, 30)  # Float then holds any sum of the exponentials, and the product of two sums.
_MOST_POWER = 2


def without_shift(leeway: Leeway) -> Function:
    flow, function = leeway.flow, leeway.flow.function
    by_shift: dict[Symbol, list[ir.Binary]] = {}
    for call in find(function.body, ir.Call):
        match call:
            case ir.Call(_, (ir.Binary("-", left, ir.Read(shift)) as difference,), "exp", type=type_):
                if type_ == FLOAT and leeway.has_fixed_range(left, _EXPONENTS) and leeway.allows(call):
                    by_shift.setdefault(shift, []).append(difference)
    for shift, differences in by_shift.items():
        scaled = _scaled_variables(flow, differences)
        if scaled is not None and _is_one_factor(function.body, shift, differences, scaled):
            return _dropped(function, shift, differences)
    return function


def _scaled_variables(flow: Values, differences: list[ir.Binary]) -> set[Symbol] | None:
    """Those that hold a power of the factor; None unless it cancels wherever else it goes."""
    powers = {id(call): 1 for one in differences for call in flow.users(one)}
    reached = flow.closure([call for one in differences for call in flow.users(one)], flow.users)
    sources, affected = set(powers), set(map(id, reached))

    def power_of(expr: Expr) -> int | None:
        """None for zero, which holds any power, and for what is not yet known."""
        return powers.get(id(expr)) if id(expr) in affected or flow.range(expr).point == 0 else 0

    def candidates(expr: Expr) -> set[int]:
        parts = [power_of(one) for one in flow.inputs(expr)]
        known = {one for one in parts if one is not None}
        match expr, parts:
            case _ if id(expr) in sources:
                return {1} if power_of(operands(operands(expr)[0])[0]) == 0 else {0, 1}
            case ir.Binary("*" | "/" as op), [left, right]:
                return set() if left is None or right is None else {left + (right if op == "*" else -right)}
            case ((ir.Binary("+" | "-") | ir.Unary("-")), _) if expr.type == FLOAT:
                return known
            case ir.Read() as variable, _ if flow.is_set_in_body(variable):
                return known
        return known | {0}

    pending = [expr for expr in flow.nodes.values() if id(expr) in affected]
    for _ in range(len(pending)):
        fresh = {id(expr): min(found) for expr in pending if (found := candidates(expr))}
        powers |= fresh
        pending = [expr for expr in pending if id(expr) not in fresh]
        if not fresh:
            break
    if pending or any(len(candidates(expr)) > 1 or abs(powers[id(expr)]) > _MOST_POWER for expr in reached):
        return None
    takers = [stmt for expr in reached if powers[id(expr)] for stmt in flow.statements[id(expr)]]
    symbols = [stmt.symbol if isinstance(stmt, ir.Declare | ir.Assign) else None for stmt in takers]
    return {one for one in symbols if one} if all(one and one.space == "local" for one in symbols) else None


def _is_one_factor(body: Body, shift: Symbol, differences: list[ir.Binary], scaled: set[Symbol]) -> bool:
    """Whether all the exponentials follow the shift's last change, and no older sum lives on."""
    position = next(
        (k for k, stmt in enumerate(body) if isinstance(stmt, ir.Declare) and stmt.symbol is shift), None
    )
    if position is None:
        inner = (part for stmt in body if shift in declared(stmt) for part in _bodies(stmt))
        return any(_is_one_factor(part, shift, differences, scaled) for part in inner)
    last = max(k for k, stmt in enumerate(body) if shift in defined(stmt))
    after = set(map(id, walk(body[last + 1 :])))
    return all(id(one) in after for one in differences) and scaled <= set(declared(body))


def _bodies(stmt: Stmt) -> list[Body]:
    found: list[Body] = []

    def note(body: Body) -> Body:
        found.append(body)
        return body

    map_bodies(stmt, note)
    return found


def _dropped(function: Function, shift: Symbol, differences: list[ir.Binary]) -> Function:
    chosen = {id(one): one.left for one in differences}

    def visit(expr: Expr) -> Expr:
        return chosen.get(id(expr)) or map_operands(expr, visit)

    function = with_expressions(function, visit)
    return replace(function, body=_without_search(function.body, shift))


def _without_search(body: Body, shift: Symbol) -> Body:
    """Less the loops that only work out the shift and its copies, if nothing else reads them."""
    dead = {shift}
    while True:
        updates = (
            one for one in walk(body) if isinstance(one, ir.Declare | ir.Assign) and one.symbol in dead
        )
        feeders = {one for one in reads(updates) if one.type == FLOAT and one in assigned(body)} - dead
        if not feeders:
            break
        dead |= feeders

    def pruned(inner: Body) -> Body:
        kept = (stmt for stmt in inner if not (defined(stmt) & dead and _changes_only(stmt, dead)))
        return tuple(map_bodies(stmt, pruned) for stmt in kept)

    result = pruned(body)
    return body if (reads(result) | assigned(result)) & dead else result


def _changes_only(stmt: Stmt, symbols: set[Symbol]) -> bool:
    kinds = ir.Store, ir.Atomic, ir.Report, ir.Barrier, ir.Collective, ir.Foreign, ir.Evaluate
    if contains(stmt, *kinds, ir.Return, ir.Break, ir.Continue):
        return False
    own = set() if isinstance(stmt, ir.Declare) else set(declared(stmt))
    return defined(stmt) - own <= symbols
