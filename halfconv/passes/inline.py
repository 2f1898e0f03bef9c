"""Expands calls to the user's float functions, so that their arithmetic can be narrowed too.

    y[i] = twice(x[i]) + 1;        ->        y[i] = 2 * x[i] + 1;

These functions see no memory, so their work can move ahead of the statement. A call that runs only on
a condition stays a call, unless it is one expression.
"""

from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.inline import expand, is_small
from halfconv.ir.nodes import Body, Expr, Function, Stmt
from halfconv.ir.traverse import changed, map_bodies, map_operands


def inline_calls(function: Function) -> Function:
    return replace(function, body=_body(function.body))


def _body(body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Loop):
            result.append(replace(stmt, body=_body(stmt.body)))
        else:
            stmt = map_operands(stmt, lambda operand: _expression(operand, result))
            result.append(map_bodies(stmt, _body))
    return tuple(result)


def _expression(expr: Expr, ahead: list[Stmt] | None) -> Expr:
    """`ahead` takes the statements that must run first; None where none may."""
    match expr:
        case ir.Select(condition, chosen, other):
            sides = {"chosen": _expression(chosen, None), "other": _expression(other, None)}
            return changed(expr, condition=_expression(condition, ahead), **sides)
        case ir.Binary("&&" | "||", left, right):
            return changed(expr, left=_expression(left, ahead), right=_expression(right, None))
    expr = map_operands(expr, lambda operand: _expression(operand, ahead))
    if not isinstance(expr, ir.Call) or expr.function is None or not is_small(expr.function):
        return expr
    work, result = expand(inline_calls(expr.function), expr.arguments)
    if result is None or (work and ahead is None):
        return expr
    if ahead is not None:
        ahead += work
    return result
