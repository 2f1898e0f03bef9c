"""The variables that change in the same way in every iteration of a loop."""

from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import contains, defined, find, reads
from halfconv.ir.types import bits_of, is_integer


def steps_of(loop: ir.Loop) -> dict[Symbol, Expr]:
    """The variables that grow by the same amount in every iteration."""
    changing = defined(loop.body + loop.step)
    found = ((stmt.symbol, step_of(stmt)) for stmt in _regular_updates(loop))
    return {symbol: step for symbol, step in found if step is not None and not reads(step) & changing}


def scalings_of(loop: ir.Loop) -> dict[Symbol, bool]:
    """The integers that every iteration multiplies (True) or divides (False) by a constant."""
    found = {}
    for stmt in _regular_updates(loop):
        value = _unconverted(stmt.value)
        if isinstance(value, ir.Binary) and value.op in ("*", "<<", "/", ">>") and is_integer(value.type):
            factor = _unconverted(value.right)
            if isinstance(factor, ir.Literal) and factor.value > 0 and _is_itself(value.left, stmt):
                found[stmt.symbol] = value.op in ("*", "<<")
    return found


def step_of(stmt: ir.Assign) -> Expr | None:
    """`s`, if the statement amounts to `x += s` on an integer or a pointer."""
    value = _unconverted(stmt.value)
    if not isinstance(value, ir.Binary) or value.op not in ("+", "-") or not is_integer(value.right.type):
        return None
    if _is_itself(value.left, stmt):
        return value.right if value.op == "+" else ir.Unary("-", value.right, type=value.right.type)
    return value.left if value.op == "+" and _is_itself(value.right, stmt) else None


def _regular_updates(loop: ir.Loop) -> list[ir.Assign]:
    """The assignments that happen once in every iteration, and are the only ones to their variable."""
    everything = loop.body + loop.step
    every_time = loop.step if contains(loop.body, ir.Continue, into_loops=False) else everything
    updates = [node.symbol for node in find(everything, ir.Assign)]
    assignments = (stmt for stmt in (*loop.step, *every_time) if isinstance(stmt, ir.Assign))
    return [stmt for stmt in assignments if updates.count(stmt.symbol) == 1]


def _unconverted(value: Expr) -> Expr:
    while isinstance(value, ir.Convert) and bits_of(value.type) >= 32:
        value = value.operand
    return value


def _is_itself(value: Expr, stmt: ir.Assign) -> bool:
    return local_form(value) == Polynomial.of(variable_atom(stmt.symbol))
