"""Roughly how many instructions a statement takes, besides its accesses."""

from halfconv.analysis.buffers import is_address
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt
from halfconv.ir.traverse import contains, find, operands
from halfconv.ir.types import DOUBLE, Pack, innermost, is_floating, is_narrow

_LIBRARY, _QUICK, _DIVISION = 12.0, 2.0, 8.0
_PLAIN_CALLS = ("fma", "min", "max", "abs", "add", "sub", "mul", "neg")
_IN_LOOP = 0.25  # Of integer arithmetic, which the compiler hoists, steps, or folds as it unrolls.
_UNROLLED, _LOOP_ROUND = 4, 3


def instructions_in(stmt: Stmt, lanes: int = 1, is_in_loop: bool = False) -> float:
    """For one run of it, or for a loop one round of its test. `lanes` share their integer arithmetic."""
    if isinstance(stmt, ir.Loop):
        is_rolled = stmt.pragma == "unroll 1" or contains(stmt.body, ir.Loop, ir.Barrier)
        return 0 if stmt.pragma == "unroll" else _LOOP_ROUND / (1 if is_rolled else _UNROLLED)
    return isinstance(stmt, ir.If) + sum(_within(one, lanes, is_in_loop) for one in operands(stmt))


def _within(expr: Expr, lanes: int, is_in_loop: bool) -> float:
    parts = operands(expr)
    inner = sum(_within(part, lanes, is_in_loop) for part in parts)
    if isinstance(expr, ir.Call) and expr.function:
        return inner + sum(instructions_in(stmt, lanes) for stmt in find(expr.function.body, ir.Stmt))
    formats = [innermost(one.type) for one in (expr, *parts) if not is_address(one)]
    if not any(map(is_floating, formats)):
        is_dear = isinstance(expr, ir.Binary) and expr.op in "/%" and not isinstance(expr.right, ir.Literal)
        return inner + _own(expr, is_dear) * (_IN_LOOP if is_in_loop else 1)
    lanes *= expr.type.width if isinstance(expr.type, Pack) else 1
    in_pairs = is_narrow(innermost(expr.type)) and lanes > 1
    return inner + _own(expr, True) * lanes * (0.5 if in_pairs else 2 if DOUBLE in formats else 1)


def _own(expr: Expr, divides: bool) -> float:
    match expr:
        case ir.Binary("/" | "%") if divides:
            return _DIVISION
        case ir.Binary("+" | "-", ir.Binary("*"), _) | ir.Binary("+" | "-", _, ir.Binary("*")):
            return 0  # It is fused with the product.
        case ir.Call(name, _, op):
            return (
                1
                if op in _PLAIN_CALLS
                else _QUICK
                if name.startswith(("__", "halfconv::")) or name.endswith("_approx")
                else _LIBRARY
            )
        case ir.Helper(name):
            return not name.startswith(("load", "store", "broadcast"))
        case ir.Binary() | ir.Unary() | ir.Select() | ir.Convert():
            return 1
    return 0
