"""Roughly which instructions a statement takes, besides its accesses."""

from collections import defaultdict
from collections.abc import Iterator

from halfconv.analysis.buffers import is_address
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt
from halfconv.ir.traverse import contains, find, operands
from halfconv.ir.types import DOUBLE, Pack, innermost, is_floating, is_narrow

Mix = dict[str, float]  # By the names of `Work`'s fields.

_LIBRARY, _QUICK, _DIVISION = 12.0, 2.0, 8.0
_PLAIN_CALLS = ("fma", "min", "max", "abs", "add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")
_IN_LOOP = 0.25  # Of integer arithmetic, which the compiler hoists, steps, or folds as it unrolls.
_UNROLLED, _LOOP_ROUND = 4, 3


def instructions_in(stmt: Stmt, lanes: int = 1, is_in_loop: bool = False) -> Mix:
    """For one run of it, or for a loop one round of its test. `lanes` share their integer arithmetic."""
    mix = defaultdict[str, float](float)
    for kind, count in _in_statement(stmt, lanes, is_in_loop):
        mix[kind] += count
        mix["instructions"] += count
    return mix


def _in_statement(stmt: Stmt, lanes: int, is_in_loop: bool) -> Iterator[tuple[str, float]]:
    if isinstance(stmt, ir.Loop):
        is_rolled = stmt.pragma == "unroll 1" or contains(stmt.body, ir.Loop, ir.Barrier)
        rounds = 0 if stmt.pragma == "unroll" else 1 if is_rolled else 1 / _UNROLLED
        yield from (("control", rounds), ("integer", rounds * (_LOOP_ROUND - 1)))
        return
    if isinstance(stmt, ir.If):
        yield "control", 1
    for operand in operands(stmt):
        yield from _within(operand, lanes, is_in_loop)


def _within(expr: Expr, lanes: int, is_in_loop: bool) -> Iterator[tuple[str, float]]:
    parts = operands(expr)
    for part in parts:
        yield from _within(part, lanes, is_in_loop)
    if isinstance(expr, ir.Call) and expr.function:
        for stmt in find(expr.function.body, ir.Stmt):
            yield from _in_statement(stmt, lanes, False)
        return
    formats = [innermost(one.type) for one in (expr, *parts) if not is_address(one)]
    if not any(map(is_floating, formats)):
        is_dear = isinstance(expr, ir.Binary) and expr.op in "/%" and not isinstance(expr.right, ir.Literal)
        yield "integer", _own(expr, is_dear) * (_IN_LOOP if is_in_loop else 1)
        return
    lanes *= expr.type.width if isinstance(expr.type, Pack) else 1
    is_half, count = is_narrow(innermost(expr.type)), _own(expr, True)
    kind = "double" if DOUBLE in formats else "half" + "2" * (lanes > 1) if is_half else "single"
    if count > 1:  # A division or a function goes through the special unit once.
        yield from (("special", lanes), (kind, (count - 1) * lanes / (2 if kind == "half2" else 1)))
    elif isinstance(expr, ir.Convert) and not is_narrow(innermost(expr.operand.type)):
        yield "conversions", lanes / (2 if kind == "half2" else 1)
    else:
        yield kind, count * lanes / (2 if kind == "half2" else 1)


def _own(expr: Expr, divides: bool) -> float:
    match expr:
        case ir.Binary("/" | "%") if divides:
            return _DIVISION
        case ir.Binary("+" | "-", ir.Binary("*"), _) | ir.Binary("+" | "-", _, ir.Binary("*")):
            return 0  # It is fused with the product.
        case ir.Call(op=op) if op in _PLAIN_CALLS:
            return 1
        case ir.Call(name):
            return _QUICK if name.startswith(("__", "halfconv::")) or name.endswith("_approx") else _LIBRARY
        case ir.Helper(name):
            return not name.startswith(("load", "store", "broadcast"))
        case ir.Convert(ir.Literal()):
            return 0
        case ir.Binary() | ir.Unary() | ir.Select() | ir.Convert():
            return 1
    return 0
