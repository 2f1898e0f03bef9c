"""One round of staging: the block copies its tiles in, each thread works on them, and it copies them out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from halfconv.analysis.polynomial import constant_value, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol, binary, converted, number, read
from halfconv.ir.traverse import copied
from halfconv.ir.types import INT
from halfconv.passes.memory.tiles.choice import Chooser, Tile
from halfconv.passes.memory.tiles.copies import Copier, Held, Owner, Side, named, through_tiles
from halfconv.passes.memory.tiles.counts import Count
from halfconv.passes.memory.tiles.forms import Path, bound, lesser
from halfconv.passes.memory.tiles.layouts import counting, when
from halfconv.passes.memory.tiles.places import Place
from halfconv.passes.memory.tiles.storage import Storage
from halfconv.passes.memory.tiles.windows import Window

FEWEST_TRIPS = 8  # A shorter loop does not repay its barriers.
BOTH_FENCES = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"


class Rounds:
    def __init__(self, chooser: Chooser) -> None:
        self.chooser, self.forms, self.layout = chooser, chooser.forms, chooser.layout
        self.storage = Storage(self.layout)

    def of_loop(self, loop: ir.Loop, count: Count, goes_on: Expr, place: Place) -> Body | None:
        """Less the loop's start. `goes_on` holds while any thread's test does."""
        ends = [local_form(left).substituted(constant_value).constant for left in count.left(count.start)]
        if any(trips is not None and trips < FEWEST_TRIPS for trips in ends):
            return None
        iteration = *loop.body, *loop.step
        sites = list(self.forms.sites(iteration, count.values, (*place.path, *count.tests)))
        tiles = self.chooser.tiles(sites, self.forms.written_in(iteration), count)
        if not tiles:
            return None
        depth, arrays = self.storage.hold(tiles)
        type_ = count.now.type
        first, step, steps = (
            Symbol(f"first_{count.now.name}", type_),
            Symbol("step", INT),
            Symbol("steps", type_, const=True),
        )
        nearest, *others = (named(left, place.names) for left in count.left(read(first)))
        steps = replace(steps, const=not others)
        limit = (
            ir.Declare(steps, lesser(nearest, number(depth, type_))),
            *(ir.Assign(steps, lesser(left, read(steps))) for left in others),
        )

        def owner_at(offset: Expr) -> Owner:
            return Owner({count.now: named(count.ahead(read(first), offset), place.names)})

        along = Side(depth, read(step), owner_at)

        def side(tile: Tile, axis: Symbol) -> Side:
            if tile.window and tile.window.at is axis:
                return self._window(tile.window, count, along, read(steps), place)
            return along if axis is count.now else self._side(axis)

        held = [Held(tile, arrays[tile], tuple(side(tile, axis) for axis in tile.axes)) for tile in tiles]
        body, updates = (through_tiles(part, held) for part in (loop.body, loop.step))
        inner = replace(counting(step, number(0), converted(read(steps), INT), 1, body), span=loop.span)
        if type_ != INT:  # Far below zero, it would not survive being narrowed.
            inner = replace(inner, condition=binary("<", converted(read(step), type_), read(steps)))
        if ir.fits_loop_header(updates):
            inner = replace(inner, step=inner.step + updates)
        else:
            inner = replace(inner, body=(ir.Block(body), *updates))

        copier, barrier = Copier(self.layout, place.names, place.known), self._barrier(tiles)
        loads, stores = copier.copies(held, inwards=True), copier.copies(held, inwards=False)
        guard = (
            copied(place.guard) if self.layout.has_helpers else place.guard_of(inner, set(arrays.values()))
        )
        work = *limit, *loads, barrier, *when(guard, (inner,)), barrier, *stores
        outer = place.counting(first, count, depth, bound(goes_on, {count.now: read(first)}), work)
        # A thread's own stores must be in memory before another thread copies them, and the other way round.
        is_stale = self.forms.may_overlap({tile.buffer for tile in tiles}, place.written)
        return *[barrier] * is_stale, replace(outer, span=loop.span), *[barrier] * bool(stores)

    def of_kernel(self, body: Body, place: Place) -> Body | None:
        """Each thread takes several positions in turn, so that square tiles need no more threads."""
        layout = self.layout
        sites = list(self.forms.sites(body, place.values, place.path))
        tiles = self.chooser.tiles(sites, self.forms.written_in(body), None)
        if not tiles:
            return None
        _, arrays = self.storage.hold(tiles)
        held = [Held(tile, arrays[tile], tuple(map(self._side, tile.axes))) for tile in tiles]
        copier, barrier = Copier(layout, place.names, place.known), self._barrier(tiles)
        loads, stores = copier.copies(held, inwards=True), copier.copies(held, inwards=False)
        _, down = layout.ranges
        position = ir.Declare(down, layout.position(down, layout.offsets[down]))
        work = position, *when(place.guard, through_tiles(body, held))
        turns = counting(layout.turn, number(0), number(layout.shape.counts[1]), layout.shape.block[1], work)
        return *loads, *[barrier] * bool(loads), turns, *[barrier] * bool(stores), *stores

    def _side(self, at: Symbol) -> Side:
        return Side(self.layout.ranges[at].count, self.layout.offsets[at], partial(self._position_at, at))

    def _position_at(self, at: Symbol, offset: Expr) -> Owner:
        return Owner({} if offset == self.layout.offsets[at] else {at: self.layout.position(at, offset)})

    def _window(self, window: Window, count: Count, along: Side, steps: Expr, place: Place) -> Side:
        plain, last = self._side(window.at), binary("-", steps, number(1))
        first = read(self.layout.ranges[window.at].first)

        def turned(step: Expr) -> Expr:
            """The window begins with the iteration that reaches furthest back."""
            return step if (window.sign > 0) == (count.op == "+") else binary("-", last, step)

        def owner_at(offset: Expr) -> Owner:
            shift, skipped = (Symbol(name, INT, const=True) for name in ("shift", "skipped"))
            tests: Path = (binary("<", offset, binary("+", steps, number(plain.count - 1))),)
            setup: Body = (ir.Declare(shift, lesser(offset, last)),)
            if window.least:
                gap = binary("-", named(window.least, place.names), first)
                is_later = binary(">", gap.left, first)
                setup = (
                    ir.Declare(skipped, ir.Select(is_later, gap, number(0), type=INT)),
                    ir.Declare(shift, lesser(binary("-", offset, read(skipped)), last)),
                )
                tests += (binary(">=", read(shift), number(0)),)
            position = self.layout.position(window.at, binary("-", offset, read(shift)))
            values = {window.at: position, **along.owner_at(turned(read(shift))).values}
            return Owner(values, setup, tests)

        return Side(plain.count + along.count - 1, binary("+", plain.own, turned(along.own)), owner_at)

    def _barrier(self, tiles: Sequence[Tile]) -> ir.Barrier:
        is_written = self.forms.may_overlap({tile.buffer for tile in tiles}, self.forms.buffers.written)
        return ir.Barrier(BOTH_FENCES) if is_written else ir.Barrier()
