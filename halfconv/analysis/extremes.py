"""Sentinels that only start a maximum or a minimum, and that any element replaces."""

from halfconv.analysis.flows import copied
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt, Symbol
from halfconv.ir.traverse import contains, find, walk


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
