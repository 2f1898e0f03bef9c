"""The members of vectors in memory, and what may outdate a value that was loaded."""

import re
from itertools import product

from halfconv.analysis.aliasing import are_other_lanes
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr
from halfconv.ir.traverse import (
    Tree,
    contains,
    defined,
    find,
    reads,
    walk,
)
from halfconv.ir.types import Pack, Pointer, count_of, element_of, is_floating, vector_of

PAST_CACHE = ("__ldcv", "__ldcg", "__stwt", "__stcg")  # Blocks may talk to each other through these.


def row_of(base: Expr, index: Expr) -> ir.Row:
    return ir.Row(base, index, type=Pointer(element_of(element_of(base.type))))


def vector_members(row: ir.Row) -> list[str]:
    """Their names, fit to be part of a variable's. Empty unless the row is a vector.

    The fourth place of OpenCL's `float3` counts, because it lies between one vector and the next.
    """
    if not (vector := vector_of(row.base.type)):
        return []
    names = [re.sub(r"\W+", "_", path).strip("_") for path in vector.members]
    return names + ["padding"] * (count_of(element_of(row.base.type)) - len(names))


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
    elements = {store.value.type, load.type}
    return not (are_other_lanes(store, load) and (len(elements) == 1 or all(map(is_floating, elements))))
