"""Sentinels: those that only start a maximum or a minimum, and those that are added as masks."""

from itertools import filterfalse

from halfconv.analysis.flows import computes, copied
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt, Symbol
from halfconv.ir.traverse import contains, find, operands, walk
from halfconv.ir.types import is_floating


def replacements(flow: Values, sentinel: Expr) -> list[Expr]:
    """The values that take its place in a loop, as in `top = fmaxf(top, x[k])`, whatever the data are."""
    starts = [stmt for stmt in flow.statements[id(sentinel)] if isinstance(stmt, ir.Declare | ir.Assign)]
    is_maximum = flow.range(sentinel).high < 0
    updates = (
        (stmt, _update(stmt, start.symbol, is_maximum))
        for start in starts
        for loop in find(flow.function.body, ir.Loop)
        for stmt in find(loop.body, ir.Stmt)
    )
    return [value for stmt, value in updates if value and not _data_may_skip(flow, stmt)]


def has_passed(flow: Values, value: Expr, updates: list[Expr]) -> bool:
    """Whether `value` is taken after one of those."""
    return not set(map(id, updates)).isdisjoint(map(id, copied(flow, [value])))


def masked_by(flow: Values, copies: list[Expr]) -> list[Expr]:
    """The sums that take a sentinel on, as `score + (hidden ? -1e9f : 0)` and `score - hidden * 1e9f` do."""

    def users(exprs: list[Expr], *ops: str) -> list[Expr]:
        found = (user for expr in exprs for user in flow.float_users(expr))
        return [user for user in found if isinstance(user, ir.Binary) and user.op in ops]

    def is_switch(factor: Expr) -> bool:
        sources = flow.closure([factor], flow.float_inputs)
        return any(isinstance(one, ir.Convert) and not is_floating(one.operand.type) for one in sources) or (
            isinstance(factor, ir.Binary) and factor.op == "-" and flow.range(factor.left).point == 1
        )

    switched = [product for product in users(copies, "*") if any(map(is_switch, operands(product)))]
    chosen = switched + [expr for expr in copies if isinstance(expr, ir.Select)]
    sums = users(_passed_on(flow, chosen), "+", "-")
    return _passed_on(flow, sums)


def _passed_on(flow: Values, exprs: list[Expr]) -> list[Expr]:
    return flow.closure(exprs, lambda expr: filterfalse(computes, flow.float_users(expr)))


def _update(stmt: Stmt, variable: Symbol, is_maximum: bool) -> Expr | None:
    held = ir.read(variable)

    def beats(test: Expr, rival: Expr) -> bool:
        if not isinstance(test, ir.Binary) or test.op not in ("<", "<=", ">", ">="):
            return False
        return (test.left, test.right) == ((rival, held) if (">" in test.op) == is_maximum else (held, rival))

    match stmt:
        case ir.Assign(symbol, ir.Call(_, arguments, op) as value) if symbol is variable:
            return value if held in arguments and op == ("max" if is_maximum else "min") else None
        case ir.Assign(symbol, ir.Select(test, chosen, other) as value) if symbol is variable:
            return value if other == held and beats(test, chosen) else None
        case ir.If(test, then):
            taken = (one.value for one in then if isinstance(one, ir.Assign) and one.symbol is variable)
            return next((value for value in taken if beats(test, value)), None)
    return None


def _data_may_skip(flow: Values, update: Stmt) -> bool:
    """As a mask or an empty row does. The sentinel is then a result, which others may test for."""

    def is_data(test: Expr) -> bool:
        return any(isinstance(expr, ir.Load | ir.Foreign) for expr in flow.closure([test], flow.inputs))

    def governs(stmt: ir.If | ir.Loop) -> bool:
        jumps = isinstance(stmt, ir.If) and contains(stmt, ir.Break, ir.Continue)
        return jumps or any(node is update for node in walk(stmt))

    tests = (stmt for stmt in walk(flow.function.body) if isinstance(stmt, ir.If | ir.Loop))
    return any(stmt is not update and governs(stmt) and is_data(stmt.condition) for stmt in tests)
