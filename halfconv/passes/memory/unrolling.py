"""Writes out a short loop, so that its iterations can share accesses.

for (c = 0; c < 2; c++) sum += p[2 * i + c];        ->        sum += p[2 * i]; sum += p[2 * i + 1];
"""

from dataclasses import replace

from halfconv.analysis.overlap import counter_of, simplified
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Symbol
from halfconv.ir.traverse import (
    changed,
    contains,
    copied_body,
    declared,
    find,
    map_bodies,
    operands,
    reads,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import INT, Array, Pack

MOST_TRIPS = 16
MOST_NODES = 800


def unrolled(loop: ir.Loop, below_zero: bool = False) -> tuple[Body, list[ir.Literal]] | None:
    """With the macros whose values it rests on. None unless the loop is short and plain."""
    counter = counter_of(loop)
    if counter is None or not _is_plain(loop, counter.symbol):
        return None
    header = counter.first, counter.last, counter.step
    if (values := counter.values) is None:
        return None
    first, last = values.start, values.stop - (1 if counter.rises else -1)
    end, literals = values.start + len(values) * values.step, list(find(header, ir.Literal))
    is_short = 2 <= len(values) <= MOST_TRIPS and len(values) * sum(1 for _ in walk(loop.body)) <= MOST_NODES
    is_signed = all(one.type == INT for one in (ir.read(counter.symbol), *operands(loop.condition)))
    if (
        not is_short
        or (min(first, last, end) < 0 and not (below_zero and is_signed))
        or any(one.assumes for one in literals)
    ):
        return None
    macros = list(dict.fromkeys(one for one in literals if one.name))
    body = [
        stmt for value in values for stmt in _iteration(loop, counter.symbol, value, value == first, macros)
    ]
    if not declared(loop.start):
        body.append(ir.Assign(counter.symbol, ir.number(end, counter.symbol.type)))
    return tuple(body), macros


def written_out(body: Body) -> tuple[Body, list[ir.Literal]]:
    """With every loop unrolled that can be, from the inside out."""
    macros: list[ir.Literal] = []

    def opened(body: Body) -> Body:
        result: list[ir.Stmt] = []
        for stmt in (map_bodies(stmt, opened) for stmt in body):
            found = unrolled(stmt, below_zero=True) if isinstance(stmt, ir.Loop) else None
            inner, its = found or ((stmt,), [])
            result += inner
            macros.extend(its)
        return tuple(result)

    return opened(body), list(dict.fromkeys(macros))


def differs(macro: ir.Literal) -> Expr:
    """Whether this build, or this instance of a template, gives it another value."""
    return ir.binary("!=", replace(macro), ir.number(macro.value, macro.type))


def _is_plain(loop: ir.Loop, counter: Symbol) -> bool:
    is_over_lanes = counter.name == "lane" and not counter.authored
    is_packed = is_over_lanes or any(isinstance(symbol.type, Pack) for symbol in reads(loop))
    has_arrays = any(isinstance(symbol.type, Array) for symbol in declared(loop.body))
    jumps = contains(loop.body, ir.Loop, ir.Break, ir.Continue)
    return loop.pragma in (None, "unroll") and not (is_packed or has_arrays or jumps)


def _iteration(loop: ir.Loop, counter: Symbol, value: int, is_first: bool, macros: list[ir.Literal]) -> Body:
    own = {symbol: replace(symbol, authored=False) for symbol in declared(loop.body)}
    rename = substitution({**own, counter: ir.number(value, counter.type)})

    def rule(node: Node) -> Node:
        match node := rename(node):
            case ir.Literal() if node in macros:
                return ir.number(node.value, node.type)
            case ir.Load(_, index) | ir.Store(_, index):
                return changed(node, index=simplified(index))
        return node

    kept = tuple(stmt for stmt in loop.body if is_first or not isinstance(stmt, ir.Comment))
    return rewrite_body(copied_body(kept), rule)
