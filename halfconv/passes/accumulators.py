"""Moves an element that a thread updates again and again into a float variable.

    y[i] = 0;                           float y_value = 0;
    for (j = 0; j < n; j++)      ->     for (j = 0; j < n; j++)
      y[i] += a[j];                       y_value += a[j];
                                        y[i] = y_value;

Rounded to half at every step, the sum would stall. So this is done for every buffer that is narrowed,
whatever it costs. `memory/registers.py` does it for the others, once precision is settled.
"""

from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.aliasing import Aliases, Place, Transfer, lets_others_see
from halfconv.analysis.overlap import any_of, meeting_tests
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import Tree, contains, find
from halfconv.passes.holding import Hold, Holder, surely_reaches


def hold_accumulators(function: Function, narrowed: set[Symbol]) -> Function:
    return (
        replace(function, body=_Accumulators(function, narrowed).body(function.body))
        if narrowed
        else function
    )


class _Accumulators(Holder):
    def __init__(self, function: Function, narrowed: set[Symbol]) -> None:
        super().__init__(function, Aliases(function, narrowed))
        self.buffers, self.narrowed = self.aliases.buffers, narrowed

    def candidates(self, body: Body) -> Iterator[tuple[int, Transfer]]:
        last_loads = {place: k for k, stmt in enumerate(body) for place in _places(stmt, ir.Load)}
        for position, stmt in enumerate(body):
            in_loops = _places(list(find(stmt, ir.Loop)), ir.Store)
            for store in find(stmt, ir.Store):
                place, buffers = Place.of(store), self.buffers.of(store.base)
                is_reused = place in in_loops or (stmt is store and last_loads.get(place, 0) > position)
                if is_reused and buffers & self.narrowed and not buffers & self.buffers.volatile.keys():
                    yield position, store

    def is_barrier(self, node: Node) -> bool:
        return lets_others_see(node)

    def has_steady_index(self, access: Transfer, stmt: Stmt) -> bool:
        loads = find((access.base, access.index), ir.Load)
        return not any(self.buffers.of(load.base) & self.buffers.written for load in loads)

    def refreshed(self, value: Expr, element: Expr) -> Expr:
        return ir.Helper("refreshed", (value, element), type=element.type)

    def promoted(self, body: Body, position: int, access: Transfer) -> Body | None:
        place, stmt = Place.of(access), body[position]
        first, end = self.span_of(body, position, access)
        in_loop = any(
            place.is_in(loop, ir.Load) and place.is_in(loop, ir.Store) for loop in find(stmt, ir.Loop)
        )
        if not in_loop and not (stmt is access and place.is_in(body[position + 1 : end], ir.Load)):
            return None
        written: Expr | None = ir.TRUE
        if not any(map(place.is_at, body[first:end])):
            first, end, written = position, position + 1, surely_reaches(stmt, place)
        if written is None:
            return None
        region = self.region(body[first:end], access)
        rivals = region.rivals(region.others)
        tests = (
            meeting_tests(rivals, region.changing) if not rivals or contains(region.body, ir.Loop) else None
        )
        outdating = [
            site for _, site in rivals if site.writes and (tests is not None or region.is_followed(site))
        ]
        hold = Hold(written, ir.TRUE if tests is None else any_of(tests), outdating, defers=True)
        return body[:first] + self.held(region, hold) + body[end:]


def _places(tree: Tree, kind: type[ir.Load] | type[ir.Store]) -> set[Place]:
    return {Place.of(node) for node in find(tree, Node) if isinstance(node, kind)}
