"""Follows a sum through the copies that an inlined function leaves.

    float given = sum;  given += x;  sum = given;        ->        sum += x;

One variable holds the sum at any time, and none of the others is used meanwhile.
"""

from collections.abc import Iterator, Set

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Stmt, Symbol
from halfconv.ir.traverse import assigned, defined, reads, rewrite, substitution
from halfconv.ir.types import FLOAT


def without_relays(body: Body, carried: Set[Symbol]) -> Body:
    """`body` is a loop's, and `carried` are the variables whose values outlive an iteration."""
    body = tuple(_flattened(body))
    for total in sorted(assigned(body) & carried, key=lambda one: one.name):
        body = (total.type == FLOAT and _direct(body, total, carried)) or body
    return body


def _flattened(body: Body) -> Iterator[Stmt]:
    for stmt in body:
        yield from _flattened(stmt.body) if isinstance(stmt, ir.Block) else (stmt,)


def _direct(body: Body, total: Symbol, carried: Set[Symbol]) -> Body | None:
    holder, holders, steps = total, {total}, list[tuple[Stmt, Symbol]]()
    for stmt in body:
        if isinstance(stmt, ir.Declare | ir.Assign) and stmt.value == ir.read(holder):
            holders.add(holder := stmt.symbol)
        else:
            steps.append((stmt, holder))
    others = holders - {total}
    steps = [
        (stmt, held)
        for stmt, held in steps
        if not (isinstance(stmt, ir.Declare) and stmt.symbol in others and stmt.value is None)
    ]
    is_crossed = any((reads(stmt) | defined(stmt)) & (holders - {held}) for stmt, held in steps)
    if holder is not total or is_crossed or any(one in carried or one.space != "local" for one in others):
        return None
    return tuple(rewrite(stmt, substitution(dict.fromkeys(others, total))) for stmt, _ in steps)
