"""Takes a loop that strides by the grid for a test, in a launch so large that it runs once.

    for (int t = first; t < m * n; t += threads)        ->        int t = first;
      out[t % n * m + t / n] = in[t];                             if (t < m * n)
                                                                    out[t % n * m + t / n] = in[t];

Tiles can then be laid along its rows and columns. A loop that they can stand in as it is stays, and so
suits every launch.
"""

from dataclasses import dataclass, replace

from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Symbol, binary, read
from halfconv.ir.traverse import assigned, contains, find, map_bodies, reads, walk
from halfconv.passes.memory.geometry import MOST_POSITIONS, threads_along, wide
from halfconv.passes.memory.positions import position_along
from halfconv.passes.memory.tiles.counts import at_launcher
from halfconv.passes.memory.tiles.forms import MOST_NODES, bound, is_wide, unconverted
from halfconv.passes.versions import without_newly_unread


@dataclass(frozen=True)
class Covered:
    function: Function
    tests: tuple[Expr, ...] = ()  # Under which it does what the original does.


def covered(function: Function) -> Covered:
    if not any(one.name == "gridDim" for one in find(function.body, ir.Coordinate)):
        return Covered(function)
    given, values = set(function.parameters) - assigned(function.body), _fixed_values(function)
    tests: list[Expr] = []
    counters: set[Symbol] = set()

    def opened(body: Body) -> Body:
        result: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.Loop) and (found := _covering_tests(stmt, values, given)):
                tests.extend(found)
                counters.update(assigned(stmt.step))
                result += (*stmt.start, ir.If(stmt.condition, opened(stmt.body), span=stmt.span))
            else:
                result.append(map_bodies(stmt, opened))
        return tuple(result)

    body = opened(function.body)
    divided = (one.left for one in find(body, ir.Binary) if one.op in ("/", "%"))
    if not (reads(divided) & counters or (len(counters) > 1 and not contains(body, ir.Loop))):
        return Covered(function)
    return Covered(replace(function, body=without_newly_unread(body, function.body)), tuple(tests))


def _fixed_values(function: Function) -> dict[Symbol, Expr]:
    """Those of the integers that never change, spelt out."""
    changing, values = assigned(function.body), dict[Symbol, Expr]()
    for stmt in find(function.body, ir.Declare):
        if stmt.value and stmt.symbol not in changing and is_wide(read(stmt.symbol)):
            value = bound(stmt.value, values)
            if sum(1 for _ in walk(value)) <= MOST_NODES:
                values[stmt.symbol] = value
    return values


def _covering_tests(loop: ir.Loop, values: dict[Symbol, Expr], given: set[Symbol]) -> list[Expr]:
    match loop:
        case ir.Loop([ir.Declare(counter, Expr() as first)], ir.Binary("<", left, end), body, [update]):
            step = steps_of(loop).get(counter)
        case _:
            return []
    is_plain = assigned(update) == {counter} and is_wide(read(counter)) and unconverted(left) == read(counter)
    if not step or not is_plain:
        return []
    count = at_launcher(bound(end, values), given)
    if not count or contains(body, ir.Break, ir.Continue, into_loops=False):
        return []
    forms = [local_form(bound(one, values)) for one in (first, step)]
    for axis in "xyz":
        threads = threads_along(axis)
        if forms == [local_form(position_along(axis)), local_form(threads)]:
            # Below zero, an unsigned end would be large. With more threads, the step might overflow.
            limits = binary(">=", count, wide(0)), binary("<=", threads, wide(MOST_POSITIONS))
            return [*limits, binary(">=", threads, count)]
    return []
