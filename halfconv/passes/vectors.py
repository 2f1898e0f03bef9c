"""Reads and writes a narrowed vector in one access.

    float x = p[i].x, y = p[i].y;        ->        const auto p_members = load<2>(&p[i].x);
                                                   float x = p_members[0], y = p_members[1];

NVIDIA's compiler does this by itself for floats and integers, and not for 16-bit floats.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from halfconv.analysis.buffers import Buffers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    contains,
    defined,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite,
    surely_loaded,
    walk,
)
from halfconv.ir.types import VOID, Pack, Pointer, element_of, is_narrow, vector_of

PAST_CACHE = ("__ldcv", "__ldcg", "__stwt", "__stcg")  # Blocks may talk to each other through these.


def row_of(base: Expr, index: Expr) -> ir.Row:
    return ir.Row(base, index, type=Pointer(element_of(element_of(base.type))))


def vector_members(row: ir.Row) -> list[str]:
    """Their names, fit to be part of a variable's. Empty unless the row is a vector."""
    vector = vector_of(row.base.type)
    return [re.sub(r"\W+", "_", path).strip("_") for path in vector.members] if vector else []


def stores_of_vector(body: Body, start: int) -> list[ir.Store]:
    """The statements from `start` on, if they set each member of one vector in turn and read no memory."""
    first = body[start]
    if not isinstance(first, ir.Store) or not isinstance(first.base, ir.Row):
        return []
    count = len(vector_members(first.base))
    stores = [
        stmt
        for position, stmt in enumerate(body[start : start + count])
        if isinstance(stmt, ir.Store) and (stmt.base, stmt.index) == (first.base, ir.number(position))
    ]
    # A later value or address could be what an earlier store has just written.
    loads = (node for stmt in stores[1:] for node in walk(operands(stmt)) if isinstance(node, ir.Load))
    is_settled = all(isinstance(load.base.type, Pack) for load in loads)
    return stores if len(stores) == count and is_settled else []


def merge_members(function: Function) -> Function:
    return replace(function, body=_Merger(function).body(function.body))


class _Merger:
    def __init__(self, function: Function) -> None:
        self.buffers = Buffers(function)

    def is_whole(self, row: Expr) -> bool:
        """Whether it is a narrow vector in memory that is aligned to its own size."""
        vector = vector_of(row.base.type) if isinstance(row, ir.Row) else None
        if not vector or not is_narrow(element_of(row.type)) or getattr(row.type, "volatile", False):
            return False
        buffers = self.buffers.of(row)
        in_memory = all(buffer.space in ("parameter", "shared") and not buffer.volatile for buffer in buffers)
        return bool(buffers) and in_memory and 1 < len(vector.members) == vector.alignment

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        loaded: dict[Expr, Symbol] = {}
        position = 0
        while position < len(body):
            stmt, stores = body[position], stores_of_vector(body, position)
            is_merged = bool(stores) and self.is_whole(stores[0].base)
            position += len(stores) if is_merged else 1
            if is_merged:
                values = tuple(store.value for store in stores)
                whole = ir.Aggregate(values, type=Pack(values[0].type, len(values)))
                stmt = ir.Evaluate(ir.Helper("store", (stores[0].base, whole), type=VOID), span=stmt.span)
            if not isinstance(stmt, ir.Loop):
                for row in self.surely_read(stmt):
                    if row not in loaded:
                        result.append(declaration := self.load(row))
                        loaded[row] = declaration.symbol
                stmt = map_operands(stmt, partial(_from_packs, loaded=loaded))
            result.append(map_bodies(stmt, self.body))
            stores_in = (node for node in walk(stmt) if isinstance(node, ir.Store))
            writes = any(not isinstance(store.base.type, Pack) for store in stores_in)
            if (
                writes
                or contains(stmt, ir.Atomic, ir.Barrier, ir.Evaluate)
                or any(map(ir.has_effects, walk(stmt)))
            ):
                loaded = {}
            loaded = {row: pack for row, pack in loaded.items() if not reads(row) & defined(stmt)}
        return tuple(result)

    def surely_read(self, stmt: Stmt) -> Iterator[ir.Row]:
        for load in surely_loaded(stmt):
            is_plain = _is_member(load) and load.intrinsic not in PAST_CACHE
            if is_plain and isinstance(load.base, ir.Row) and self.is_whole(load.base):
                yield load.base

    def load(self, row: ir.Row) -> ir.Declare:
        name = min(buffer.name for buffer in self.buffers.of(row))
        pack = Symbol(f"{name}_members", Pack(element_of(row.type), len(vector_members(row))), const=True)
        return ir.Declare(pack, ir.Helper("load", (row,), type=pack.type), span=row.span)


def _is_member(load: ir.Load) -> bool:
    members = vector_members(load.base) if isinstance(load.base, ir.Row) else []
    return any(load.index == ir.number(position) for position in range(len(members)))


def _from_packs(expr: Expr, loaded: dict[Expr, Symbol]) -> Expr:
    def rule(node: Node) -> Node:
        if isinstance(node, ir.Load) and _is_member(node) and node.base in loaded:
            return ir.load(ir.read(loaded[node.base]), node.index, node.span)
        return node

    return rewrite(expr, rule) if loaded else expr
