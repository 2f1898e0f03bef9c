"""Which loops NVIDIA's compiler unrolls, wholly or in part."""

import operator
import re
from dataclasses import replace

from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import constant_value, local_form
from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node
from halfconv.ir.traverse import N, contains, copied_body, find, map_bodies, reads, walk
from halfconv.ir.types import is_integer

_FACTOR = 4
_MOST_NODES = 250  # Of a body that is unrolled in part.
_MOST_LOADS = 64  # In all the copies of one that is unrolled wholly. The compiler goes further, but slowly.
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne}


def labelled(node: N, number: int) -> N:
    """The label takes the place of the span, so that copies keep it."""
    return replace(node, span=Span("", number))


def label(node: Node) -> int:
    assert node.span
    return node.span.line


def partial_unrolling(loop: ir.Loop) -> tuple[int, bool]:
    """How many iterations make one round, and whether those that are left over come first."""
    steps, stated = steps_of(loop), re.fullmatch(r"unroll\W+(\d+)\W*", loop.pragma or "")
    is_counted = (
        isinstance(loop.condition, ir.Binary)
        and loop.condition.op in _TESTS
        and reads(loop.condition) & steps.keys()
    )
    if not is_counted or contains(loop.body, ir.Loop, ir.Break, ir.Return, ir.Barrier, ir.Collective):
        return 1, False
    factor = (
        max(int(stated[1]), 1) if stated else _FACTOR if sum(1 for _ in walk(loop.body)) <= _MOST_NODES else 1
    )
    starts = (stmt.value for stmt in loop.start if isinstance(stmt, ir.Declare | ir.Assign))
    return factor, all(_constant(start) is None for start in starts)


def unrolled(body: Body) -> Body:
    """With each short loop of constant length written out."""
    result: list[ir.Stmt] = []
    for stmt in body:
        stmt = map_bodies(stmt, unrolled)
        if isinstance(stmt, ir.Loop) and (trips := _trips(stmt)):
            result += [*stmt.start, *copied_body((stmt.body + stmt.step) * trips)]
        else:
            result.append(stmt)
    return tuple(result)


def _trips(loop: ir.Loop) -> int | None:
    loads, test = sum(1 for _ in find(loop.body, ir.Load)), loop.condition
    if (
        not loads
        or loop.pragma not in (None, "unroll")
        or contains(loop.body, ir.Loop, ir.Break, ir.Continue, ir.Return)
    ):
        return None
    match loop.start, test:
        case (ir.Declare(symbol, start) | ir.Assign(symbol, start),), ir.Binary(op, left, right) if (
            op in _TESTS
        ):
            first, step, end = map(_constant, (start, steps_of(loop).get(symbol), right))
            if (
                first is not None
                and step
                and end is not None
                and local_form(left) == local_form(ir.read(symbol))
            ):
                counts = range(_MOST_LOADS // loads + 1)
                return next((count for count in counts if not _TESTS[op](first + count * step, end)), None)
    return None


def _constant(expr: Expr | None) -> int | None:
    return local_form(expr).substituted(constant_value).constant if expr and is_integer(expr.type) else None
