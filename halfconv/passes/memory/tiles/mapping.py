"""Stages what a block reuses, or would read across the grain of memory, through shared tiles.

    sum += A[row * n + k] * B[k * n + col];        ->        sum += A_tile[ty][step] * B_tile[step][tx];

A block copies each tile with neighbouring threads on neighbouring elements, and only the elements that a
thread of the original launch would have touched. Each thread then does its own arithmetic in its own order,
so no bit changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_continues, without_returns
from halfconv.ir.nodes import Body, Function
from halfconv.ir.traverse import assigned, contains, copied_body, find, walk
from halfconv.passes.memory.geometry import Declined, Mapped
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.tiles.choice import sectors_per_element
from halfconv.passes.memory.tiles.forms import Forms
from halfconv.passes.memory.tiles.guards import with_own_counters
from halfconv.passes.memory.tiles.layouts import Layout, Shape
from halfconv.passes.memory.tiles.spaces import spaces_of
from halfconv.passes.memory.tiles.staging import Stager
from halfconv.passes.versions import with_versions
from halfconv.plan import Plan

SQUARE = Shape((16, 16), (16, 16), 16)
LARGE_SQUARE = Shape((32, 32), (32, 32), 32)
ROWS = Shape((32, 8), (32,), 64)  # Eight threads load for each that computes, since rows are seldom many.
MANY_ROWS = Shape((32, 4), (128,), 32)
LINE = Shape((256, 1), (256,), 256)
SHORT_LINE = Shape((128, 1), (128,), 128)
TURNED = Shape((32, 8), (32, 32), 0)
TRIPS = 256  # Taken for any loop, in choosing a layout.


def tiled(positions: Positions, plan: Plan) -> Mapped:
    return _cheapest(positions, (SQUARE, ROWS, LINE, TURNED))


def tiled_large(positions: Positions, plan: Plan) -> Mapped:
    """For a launch with so many rows that every thread can have one, or for threads that will be packed."""
    return _cheapest(positions, (SHORT_LINE, MANY_ROWS, LARGE_SQUARE))


def _cheapest(positions: Positions, shapes: Sequence[Shape]) -> Mapped:
    found: list[tuple[float, Stager, Body]] = []
    reasons: list[str] = []
    for stager in _stagers(positions, shapes):
        try:
            if body := stager.staged():
                # A position that is taken apart asks more of the launch, so it must gain more.
                is_split = len(stager.layout.space.at) > len(positions.at)
                found.append((_sectors(stager) * (1 + is_split), stager, body))
        except Declined as reason:
            reasons.append(str(reason))
        reasons += stager.chooser.reasons
    if not found:
        raise Declined(
            reasons[0] if reasons else "a block neither reuses what it loads nor loads it scattered"
        )
    _, stager, body = min(found, key=lambda one: one[0])
    layout = stager.layout
    counts = zip("xyz", layout.axes, (*layout.shape.counts, 1, 1), strict=False)
    covers = {new: (old, count) for new, old, count in counts}
    geometry = layout.space.geometry((*layout.shape.block, 1), covers)
    geometry = replace(geometry, tests=(*geometry.tests, *stager.launch_tests))
    return Mapped(replace(stager.function, body=body), geometry, stager.rounds.storage.summary())


def _stagers(positions: Positions, shapes: Sequence[Shape]) -> Iterator[Stager]:
    has_loops = contains(positions.function.body, ir.Loop)
    shapes = [shape for shape in shapes if has_loops or not shape.depth]
    divides = any(one.op in ("/", "%") for one in find(positions.function.body, ir.Binary))
    if not shapes or not (has_loops or divides or len(positions.at) > 1):
        return
    for space in spaces_of(positions, _structured(positions.function)):
        forms = Forms(space.function)
        for shape in shapes:
            for spanned in permutations(space.at, len(shape.counts)):
                axes = (*spanned, *(axis for axis in space.at if axis not in spanned))
                yield Stager(Layout(space, shape, axes), forms)


def _structured(function: Function) -> Function:
    function = replace(function, body=copied_body(without_continues(without_returns(function.body))))
    if assigned(function.body).intersection(function.parameters):
        function = with_versions(function)
    return replace(function, body=copied_body(with_own_counters(copied_body(function.body))))


def _sectors(stager: Stager) -> float:
    """For one position. It is rough, and only picks a layout: the estimate judges the result."""
    function, chooser = stager.function, stager.chooser
    values = dict(stager.start.values)
    settings = (stmt for stmt in walk(function.body) if isinstance(stmt, ir.Declare | ir.Assign))
    for stmt in settings:  # Any value will do, if it has the right slopes.
        closed = stmt.value and stager.forms.closed(stmt.value, values)
        values[stmt.symbol] = closed or ir.read(stmt.symbol)
    staged = {id(site.node): tile for tile in stager.rounds.storage.tiles for site in tile.sites}
    total = 0.0
    for site in stager.forms.sites(function.body, stager.start.values, ()):
        node = site.node
        if tile := staged.get(id(node)):
            total += TRIPS**site.depth * chooser.sectors(tile) / len(tile.sites)
        elif any(buffer.space != "local" for buffer in stager.forms.buffers.of(node.base)):
            base, index = (stager.forms.closed(part, values) for part in (node.base, node.index))
            element = ir.load(base, index) if base and index else None
            total += TRIPS**site.depth * sectors_per_element(element, chooser.across)
    return total
