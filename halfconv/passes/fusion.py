"""Joins the loops over lanes that packing leaves side by side."""

from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Stmt, Symbol
from halfconv.ir.traverse import declared, find, map_bodies, reads
from halfconv.ir.types import Pack


def fused(body: Body, lane: Symbol) -> Body:
    """Only comments and bare declarations may stand between them."""

    def is_over_lanes(stmt: Stmt) -> bool:
        return isinstance(stmt, ir.Loop) and declared(stmt.start) == [lane] and stmt.pragma == "unroll"

    def is_inert(stmt: Stmt) -> bool:
        is_bare = isinstance(stmt, ir.Declare) and isinstance(stmt.symbol.type, Pack) and not reads(stmt)
        return isinstance(stmt, ir.Comment) or is_bare

    result: list[Stmt] = []
    for stmt in (map_bodies(stmt, lambda inner: fused(inner, lane)) for stmt in body):
        last = next((k for k in reversed(range(len(result))) if not is_inert(result[k])), None)
        previous = result[last] if last is not None else stmt
        if last is not None and isinstance(previous, ir.Loop) and is_over_lanes(previous):
            between = result[last + 1 :]
            captures = {symbol.name for symbol in declared(between)} & {
                symbol.name for symbol in reads(previous)
            }
            if (
                isinstance(stmt, ir.Loop)
                and is_over_lanes(stmt)
                and not captures
                and not declared(previous.body)
            ):
                comments = tuple(find(between, ir.Comment))
                result[last:] = [
                    *code_of(tuple(between)),
                    replace(stmt, body=_merged(previous.body, comments, stmt.body)),
                ]
                continue
            if isinstance(stmt, ir.Comment) and stmt.trailing and not between:
                result[last] = replace(previous, body=(*previous.body, stmt))
                continue
        result.append(stmt)
    return tuple(result)


def _merged(first: Body, comments: Body, second: Body) -> Body:
    """Two statements under one mask share its test."""
    match first, second:
        case [ir.If(ir.Load(ir.Read(mask)) as test, then, ())], [ir.If(other, more, ())] if test == other:
            is_set = any(store.base == ir.read(mask) for store in find(then, ir.Store))
            if isinstance(mask.type, Pack) and not is_set and not declared(then):
                return (ir.If(test, then + comments + more),)
    return first + comments + second
