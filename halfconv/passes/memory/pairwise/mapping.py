"""Gives a lane four of the author's threads, and has the warps of a block split the elements that they all
meet.

    float xi = x[i], sum = 0;            128 threads put their xi in shared memory, and each lane takes four
    for (j = 0; j < n; j++)              for each tile of x and mass:
      sum += mass[j] * f(x[j] - xi);  ->   each warp takes a share, eight at a time, for its lanes' sums
    force[i] = sum;                      128 threads run the author's code, with the warps' total for her loop

So an element that is loaded serves four sums, and there are twice as many warps as before. The loop writes
no memory, and nothing before it has an effect, so what comes before may run twice. Terms are added in
another order.
"""

from dataclasses import replace

from halfconv.analysis.liveness import Liveness
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_continues, without_returns
from halfconv.ir.nodes import Body, binary, read
from halfconv.ir.traverse import (
    assigned,
    conjuncts,
    contains,
    copied_body,
    find,
    walk,
)
from halfconv.passes.memory.geometry import MOST_POSITIONS, Declined, Mapped, threads_along
from halfconv.passes.memory.pairwise.blocks import OWNERS, POSITIONS, THREADS, TILE, WARPS, Sharing
from halfconv.passes.memory.pairwise.meetings import meeting_of
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.products.sizes import Sizes
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Path,
    Values,
    simplified,
    unconverted,
)
from halfconv.plan import Plan

LEAST_TRIPS, LEAST_POSITIONS = 32, 32


def pairwise(positions: Positions, plan: Plan) -> Mapped:
    function = positions.function
    if plan.language != "cuda" or set(positions.at) != {"x"} or len(list(find(function.body, ir.Loop))) != 1:
        raise Declined("it is not a CUDA kernel with one axis and one loop")
    if assigned(function.body).intersection(function.parameters):
        raise Declined("it changes a parameter")
    body = copied_body(without_continues(without_returns(function.body)))
    at, forms = positions.at["x"], Forms(replace(function, body=body))
    values: Values = {one: read(one) for one in (*function.parameters, at)}
    loop, values, path = _way_to_loop(body, values, conjuncts(positions.is_launched("x")), forms)
    meeting, sizes = meeting_of(loop, values, at, forms, Liveness(body)), Sizes(positions)
    for test in path:
        if not isinstance(test, ir.Binary) or test.op != "<" or unconverted(test.left) != read(at):
            raise Declined("the threads that reach its loop are not just the first so many")
        sizes.within(test.right, LEAST_POSITIONS)
    first, end = (sizes.within(one, 0, MOST_POSITIONS) for one in (meeting.first, meeting.end))
    sizes.require(simplified(binary("-", end, first)), ">=", LEAST_TRIPS)
    sizes.require(threads_along("x"), ">=", LEAST_POSITIONS)
    geometry = positions.geometry((THREADS, 1, 1), {"x": ("x", POSITIONS)})
    names = listed(list(dict.fromkeys(one.name for one in meeting.sources)))
    return Mapped(
        replace(function, body=Sharing(meeting, plan).body(body, loop, at, path, positions.is_launched("x"))),
        replace(geometry, tests=(*geometry.tests, *sizes.tests)),
        f"{names} staged in tiles of {TILE}, which {WARPS} warps split, with {OWNERS} threads to a lane",
        reorders=True,
        is_packed=True,
    )


def _way_to_loop(body: Body, values: Values, path: Path, forms: Forms) -> tuple[ir.Loop, Values, Path]:
    for stmt in body:
        match stmt:
            case ir.Loop():
                return stmt, values, path
            case ir.Block(inner) if contains(inner, ir.Loop):
                return _way_to_loop(inner, values, path, forms)
            case ir.If(test, then) if contains(then, ir.Loop):
                return _way_to_loop(then, values, path + forms.tests(test, True, values), forms)
        is_module = any(one.space == "module" for one in assigned(stmt))
        if (
            contains(stmt, ir.Store, ir.Atomic, ir.Report, ir.Loop)
            or is_module
            or any(map(ir.has_effects, walk(stmt)))
        ):
            break
        values = forms.after(stmt, values)
    raise Declined("a thread has effects before its loop")
