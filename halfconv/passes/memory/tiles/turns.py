"""Gives a thread of its own to each row that the author's threads take in turns.

    y = blockIdx.y * 32 + threadIdx.y;                   y = blockIdx.y * 32 + threadIdx.y;
    for (j = 0; j < 32; j += 8)                ->        out[x * m + y] = in[y * n + x];
      out[x * m + y + j] = in[(y + j) * n + x];          as if blocks had 32 rows of threads, and not 8

Only `threadIdx.y + j` may matter to an iteration, and none may depend on another. The kernel is then one
that a mapping can lay out afresh.
"""

from dataclasses import dataclass, replace

from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol, binary, coordinate, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_bodies,
    operands,
    reads,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import INT, UNSIGNED, is_index
from halfconv.passes.memory.geometry import Declined, Geometry, wide
from halfconv.passes.memory.tiles.forms import (
    MOST_NODES,
    Forms,
    bound,
    is_total,
    offset_form,
    plain_value,
    simpler,
    unconverted,
)
from halfconv.passes.memory.tiles.windows import Window

_ROWS = coordinate("blockDim", "y")


@dataclass(frozen=True)
class Turns:
    function: Function  # For blocks of `rows`.
    rows: Expr
    step: Expr  # The rows of threads in the author's blocks.

    def geometry(self, geometry: Geometry, function: Function) -> Geometry:
        """In terms of the author's launch. `function` has `restrict` wherever the launcher tests it."""
        forms = Forms(function)
        touched, written = forms.buffers.read | forms.buffers.written, forms.buffers.written
        if any(forms.may_overlap(touched - {one}, {one}) for one in written):
            raise Declined("its buffers may overlap, and a thread's turns then depend on each other")

        def rule(node: Node) -> Node:
            return wide(self.rows) if node == wide(_ROWS) else node

        rows, step, moved = wide(self.rows), wide(self.step), geometry.rewritten(rule)
        tests = (
            binary("==", wide(_ROWS), step),
            binary(">", wide(_ROWS), wide(1)),
            binary("==", binary("%", rows, wide(_ROWS)), wide(0)),
            *moved.tests,
        )
        return replace(moved, tests=tuple(test for test in tests if not _is_truism(test)))


def _is_truism(test: Expr) -> bool:
    return (
        isinstance(test, ir.Binary) and test.op == "==" and unconverted(test.left) == unconverted(test.right)
    )


def turns_of(function: Function) -> Turns | None:
    loops = list(find(function.body, ir.Loop))
    match loops:
        case [
            ir.Loop(
                [ir.Declare(counter, Expr() as start)], ir.Binary("<", left, ir.Literal() as rows), _, [_]
            ) as loop
        ]:
            step = steps_of(loop).get(counter)
        case _:
            return None
    if (
        counter.type != INT
        or plain_value(start) != 0
        or left != read(counter)
        or step is None
        or rows.value <= 1
    ):
        return None
    if not isinstance(step := unconverted(step), ir.Literal) and step != _ROWS:
        return None

    def unrolled(body: Body) -> Body:
        parts = (loop.body if stmt is loop else (map_bodies(stmt, unrolled),) for stmt in body)
        return tuple(stmt for part in parts for stmt in part)

    once = replace(function, body=unrolled(function.body))
    if not _is_all_that_is_done(function.body, loop) or not _are_independent(once, loop, counter):
        return None
    body = rewrite_body(rewrite_body(once.body, substitution({counter: number(0)})), simpler)
    return Turns(replace(function, body=body), rows, step)


def _is_all_that_is_done(body: Body, loop: ir.Loop) -> bool:
    *before, last = code_of(body)
    if not all(isinstance(stmt, ir.Declare) for stmt in before):
        return False
    is_guard = isinstance(last, ir.If) and not last.otherwise and bool(code_of(last.then))
    return last is loop or (isinstance(last, ir.If) and is_guard and _is_all_that_is_done(last.then, loop))


def _are_independent(once: Function, loop: ir.Loop, counter: Symbol) -> bool:
    """`once` has the body of `loop` in its place."""
    places = {one: Symbol(one.name, UNSIGNED) for one in find(once.body, ir.Coordinate)}
    row, changing = places.get(coordinate("threadIdx", "y")), assigned(once.body)
    kinds = ir.Return, ir.Break, ir.Continue, ir.Atomic, ir.Report, ir.Foreign, ir.Collective, ir.Barrier
    if not row or _ROWS in places or contains(once.body, *kinds) or not changing <= set(declared(loop.body)):
        return False
    body = rewrite_body(
        once.body, lambda node: read(places[node]) if isinstance(node, ir.Coordinate) else node
    )
    forms, window = Forms(replace(once, body=body)), Window(row, counter, 1)
    values: dict[Symbol, Expr] = {}
    stored: dict[Symbol, ir.Load] = {}
    for stmt in find(body, Stmt):
        parts = [bound(part, values) for part in operands(stmt)]
        if isinstance(stmt, ir.Declare) and is_index(stmt.symbol.type) and stmt.symbol not in changing:
            is_steady = changing.isdisjoint(reads(parts))
            if parts and is_steady and is_total(parts) and sum(1 for _ in walk(parts)) <= MOST_NODES:
                values[stmt.symbol] = parts[0]
                continue
        if isinstance(stmt, ir.Store):
            element, buffers = ir.load(parts[0], parts[1]), forms.buffers.of(stmt.base)
            slope = offset_form(element).slope(variable_atom(counter))
            is_alone = len(buffers) == 1 and all(
                stored.setdefault(one, element) == element for one in buffers
            )
            is_fixed = reads(element) <= {*places.values(), *once.parameters, counter}
            if not is_alone or not is_fixed or not slope or not slope.terms or buffers & forms.buffers.read:
                return False
            parts = [element, parts[2]]
        if not all(map(window.is_steady, parts)):
            return False
    return bool(stored)
