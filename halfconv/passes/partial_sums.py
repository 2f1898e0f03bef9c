"""Adds up a few terms of a sum in half, and only then adds them to the float sum.

                                                    __half sum_part = 0;
    for (j = 0; j < n; j++)                         for (term = 0; term < 16; ++term)
        sum += (float)a[j] * (float)b[j];    ->         sum_part = __hfma(a[j + term], b[j + term], sum_part);
                                                    sum += (float)sum_part;

Packed, each term then costs one instruction for two threads, and no conversion. `Assign.half_terms` says how
many terms can neither overflow, vanish nor stall. The few that a loop has left over are added in float.
Small products would underflow, so `Assign.half_scales` may lift a factor, and the flush undoes that.
"""

from collections import Counter
from dataclasses import replace

from halfconv.analysis.sums import Summand, half_summand, shared_parts
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import contains, declared, find, map_bodies, rewrite, walk
from halfconv.ir.types import FLOAT, HALF
from halfconv.passes.batches import batching_of

LEAST_BATCH, LARGEST_BATCH = 3, 16
MOST_NODES = 2500  # In one batch, written out.


def with_partial_sums(function: Function) -> Function:
    """`function` itself if it has none."""
    if not any(stmt.half_terms for stmt in find(function.body, ir.Assign)):
        return function
    body = _body(function.body)
    return function if body == function.body else replace(function, body=body)


def _body(body: Body) -> Body:
    return tuple(new for stmt in body for new in _statement(stmt))


def _statement(stmt: Stmt) -> Body:
    if not isinstance(stmt, ir.Loop) or contains(stmt.body, ir.Loop):
        return (map_bodies(stmt, _body),)
    limits, batching = _limits(stmt), batching_of(stmt)
    if not limits or not batching:
        return (stmt,)
    count = min(*limits.values(), LARGEST_BATCH, MOST_NODES // sum(1 for _ in walk(stmt.body)))
    # A limit of four may rest on four equal terms adding up exactly, which three do not.
    if batching.trips is not None and batching.trips <= count and count > 4:
        count = batching.trips
    elif count:
        count = 1 << count.bit_length() - 1
    return (
        batching.batched(count, lambda batch: _summed(batch, list(limits)))
        if LEAST_BATCH <= count <= (batching.trips or count)
        else (stmt,)
    )


def _limits(loop: ir.Loop) -> dict[Symbol, int]:
    """For each sum that the loop only adds to, how many of its iterations may share a partial sum."""
    updates = list(find(loop.body, ir.Assign))
    counts = Counter(update.symbol for update in updates)
    uses = Counter(read.symbol for read in find(loop, ir.Read))
    own = declared(loop.body)
    return {
        symbol: limit
        for symbol, (limit, _) in shared_parts(updates).items()
        if limit >= LEAST_BATCH and uses[symbol] == counts[symbol] and symbol not in own
    }


def _summed(batch: ir.Loop, sums: list[Symbol]) -> Body:
    parts = {total: Symbol(f"{total.name}_part", HALF) for total in sums}
    summands: dict[Symbol, Summand] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, ir.Assign) or node.symbol not in parts or not (found := half_summand(node)):
            return node
        part, summand = parts[node.symbol], found[1]
        summands[node.symbol] = summand
        first, *others = summand.factors
        if others:
            value = _call(
                "fma", _call("neg", first) if summand.is_subtracted else first, *others, ir.read(part)
            )
        else:
            value = _call("sub" if summand.is_subtracted else "add", ir.read(part), first)
        return ir.Assign(part, value, span=node.span)

    starts = (ir.Declare(part, ir.converted(ir.number(0.0, FLOAT), HALF)) for part in parts.values())
    added = rewrite(batch, rule)
    wide = {
        total: one.unscaled(ir.converted(ir.read(parts[total]), FLOAT)) for total, one in summands.items()
    }
    flushes = (ir.Assign(one, ir.binary("+", ir.read(one), part), sugar="op=") for one, part in wide.items())
    return *starts, added, *flushes


def _call(name: str, *arguments: Expr) -> ir.Call:
    return ir.Call(name, arguments, name, type=HALF, span=arguments[0].span)
