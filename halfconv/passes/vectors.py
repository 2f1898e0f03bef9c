"""Reads and writes a narrowed vector in one access.

    float x = p[i].x, y = p[i].y;        ->        const auto p_members = load<2>(&p[i].x);
                                                   float x = p_members[0], y = p_members[1];

NVIDIA's compiler does this by itself for floats and integers, and not for 16-bit floats.
"""

import re
from dataclasses import replace
from functools import partial
from itertools import product

from halfconv.analysis.buffers import Buffers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    Tree,
    changed,
    contains,
    defined,
    find,
    map_bodies,
    map_operands,
    reads,
    surely_loaded,
    walk,
)
from halfconv.ir.types import VOID, Pack, Pointer, element_of, is_floating, is_narrow, vector_of

PAST_CACHE = ("__ldcv", "__ldcg", "__stwt", "__stcg")  # Blocks may talk to each other through these.


def row_of(base: Expr, index: Expr) -> ir.Row:
    return ir.Row(base, index, type=Pointer(element_of(element_of(base.type))))


def vector_members(row: ir.Row) -> list[str]:
    """Their names, fit to be part of a variable's. Empty unless the row is a vector."""
    vector = vector_of(row.base.type)
    return [re.sub(r"\W+", "_", path).strip("_") for path in vector.members] if vector else []


def stores_of_vector(body: Body, start: int) -> list[ir.Store]:
    """The statements from `start` on, if they set each member of one vector in turn and can do so at once."""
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
    is_settled = not any(
        Changes(stores[:position]).outdate(load)
        for position, store in enumerate(stores)
        for load in find(store, ir.Load)
    )
    return stores if len(stores) == count and is_settled else []


class Changes:
    """What some statements may change. Any two pointers may alias."""

    def __init__(self, tree: Tree) -> None:
        self._variables, self._stores = defined(tree), list(find(tree, ir.Store))
        self._is_unknown = contains(tree, ir.Atomic, ir.Barrier, ir.Evaluate) or any(
            map(ir.has_effects, walk(tree))
        )

    def outdate(self, load: ir.Load) -> bool:
        if self._is_unknown or reads(load) & self._variables:
            return True
        return any(_may_overlap(*pair) for pair in product(self._stores, find(load, ir.Load)))


def member_loads(row: ir.Row) -> list[ir.Load]:
    return [ir.load(row, ir.number(position)) for position in range(len(vector_members(row)))]


def _may_overlap(store: ir.Store, load: ir.Load) -> bool:
    if isinstance(store.base.type, Pack) or isinstance(load.base.type, Pack):
        return not reads(store.base).isdisjoint(reads(load.base))
    if not (_is_member(store) and _is_member(load)) or store.index == load.index:
        return True
    # Two vectors that are aligned to their size are one and the same, or share nothing.
    one, other = (_aligned_count(access.base) for access in (store, load))
    elements = {store.value.type, load.type}
    return not (one and one == other and (len(elements) == 1 or all(map(is_floating, elements))))


def _aligned_count(row: Expr) -> int:
    """How many members it has, if it is a vector that is aligned to its own size. Otherwise 0."""
    vector = vector_of(row.base.type) if isinstance(row, ir.Row) else None
    return vector.alignment if vector and len(vector.members) == vector.alignment else 0


def merge_members(function: Function) -> Function:
    return replace(function, body=_Merger(function).body(function.body))


class _Merger:
    def __init__(self, function: Function) -> None:
        self.buffers = Buffers(function)

    def is_whole(self, row: Expr) -> bool:
        """Whether it is a narrow vector in memory that is aligned to its own size."""
        if (
            _aligned_count(row) < 2
            or not is_narrow(element_of(row.type))
            or getattr(row.type, "volatile", False)
        ):
            return False
        buffers = self.buffers.of(row)
        in_memory = all(buffer.space in ("parameter", "shared") and not buffer.volatile for buffer in buffers)
        return bool(buffers) and in_memory

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        loaded: dict[ir.Load, Symbol] = {}
        position = 0
        while position < len(body):
            stmt, stores = body[position], stores_of_vector(body, position)
            is_merged = bool(stores) and self.is_whole(stores[0].base)
            position += len(stores) if is_merged else 1
            if is_merged:
                values = tuple(store.value for store in stores)
                whole = ir.Aggregate(values, type=Pack(values[0].type, len(values)))
                stmt = ir.Evaluate(ir.Helper("store", (stores[0].base, whole), type=VOID), span=stmt.span)
            if isinstance(stmt, ir.Loop):  # Its header takes no more statements.
                result.append(changed(stmt, body=self.body(stmt.body)))
            else:
                for member in filter(_is_plain_member, surely_loaded(stmt)):
                    if member not in loaded and isinstance(row := member.base, ir.Row) and self.is_whole(row):
                        result.append(declaration := self.load(row))
                        loaded |= dict.fromkeys(member_loads(row), declaration.symbol)
                result.append(map_bodies(map_operands(stmt, partial(_from_packs, loaded=loaded)), self.body))
            if loaded:
                changes = Changes(stmt)
                loaded = {member: pack for member, pack in loaded.items() if not changes.outdate(member)}
        return tuple(result)

    def load(self, row: ir.Row) -> ir.Declare:
        name = min(buffer.name for buffer in self.buffers.of(row))
        pack = Symbol(f"{name}_members", Pack(element_of(row.type), len(vector_members(row))), const=True)
        return ir.Declare(pack, ir.Helper("load", (row,), type=pack.type), span=row.span)


def _is_member(access: ir.Load | ir.Store) -> bool:
    members = vector_members(access.base) if isinstance(access.base, ir.Row) else []
    return any(access.index == ir.number(position) for position in range(len(members)))


def _is_plain_member(load: ir.Load) -> bool:
    return _is_member(load) and load.intrinsic not in PAST_CACHE


def _from_packs(expr: Expr, loaded: dict[ir.Load, Symbol]) -> Expr:
    if isinstance(expr, ir.Load) and _is_plain_member(expr) and expr in loaded:
        return ir.load(ir.read(loaded[expr]), expr.index, expr.span)
    return map_operands(expr, partial(_from_packs, loaded=loaded)) if loaded else expr
