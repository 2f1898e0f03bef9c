"""Writes out a short loop, so that its iterations can share accesses.

for (c = 0; c < 2; c++) sum += p[2 * i + c];        ->        sum += p[2 * i]; sum += p[2 * i + 1];
"""

from dataclasses import replace

from halfconv.analysis.overlap import counter_of, simplified
from halfconv.analysis.polynomial import constant_value, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Stmt
from halfconv.ir.traverse import (
    contains,
    copied_body,
    declared,
    find,
    map_operands,
    reads,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import Array, Pack

MOST_TRIPS = 16
MOST_NODES = 800


def unrolled(loop: ir.Loop) -> tuple[Body, list[str]] | None:
    """With what must hold of the macros that gave its bounds. None unless it is short and plain."""
    counter = counter_of(loop)
    if counter is None or loop.pragma not in (None, "unroll") or not loop.tests_first:
        return None
    header = counter.first, counter.last, counter.step
    first, last, step = (local_form(one).substituted(constant_value).constant for one in header)
    if first is None or last is None or not step or min(first, last) < 0:
        return None
    values = range(first, last + (1 if counter.rises else -1), step)
    if not 2 <= len(values) <= MOST_TRIPS or len(values) * sum(1 for _ in walk(loop.body)) > MOST_NODES:
        return None
    is_packed = any(isinstance(symbol.type, Pack) for symbol in reads(loop)) or (
        counter.symbol.name == "lane" and not counter.symbol.authored
    )
    has_arrays = any(isinstance(symbol.type, Array) for symbol in declared(loop.body))
    if (
        is_packed
        or has_arrays
        or contains(loop.body, ir.Loop, ir.Break, ir.Continue)
        or first + len(values) * step < 0
    ):
        return None
    body = [stmt for value in values for stmt in _iteration(loop, counter.symbol, value, value == first)]
    if not declared(loop.start):
        body.append(ir.Assign(counter.symbol, ir.number(first + len(values) * step, counter.symbol.type)))
    literals = list(find((*loop.start, loop.condition, *loop.step), ir.Literal))
    assumed = [f"({one.name}) == {one.value}" for one in literals if one.name]
    return tuple(body), assumed + [one.assumes for one in literals if one.assumes]


def _iteration(loop: ir.Loop, counter: ir.Symbol, value: int, has_comments: bool) -> Body:
    own = {symbol: replace(symbol, authored=False) for symbol in declared(loop.body)}
    rename = substitution({**own, counter: ir.number(value, counter.type)})

    def rule(node: ir.Node) -> ir.Node:
        node = rename(node)
        is_access = isinstance(node, ir.Load | ir.Store)
        return (
            map_operands(
                node, lambda part: part if part is getattr(node, "value", None) else simplified(part)
            )
            if is_access
            else node
        )

    kept: list[Stmt] = [stmt for stmt in loop.body if has_comments or not isinstance(stmt, ir.Comment)]
    return rewrite_body(copied_body(tuple(kept)), rule)
