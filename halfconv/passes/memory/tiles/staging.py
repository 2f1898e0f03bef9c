"""Rebuilds a kernel around the loops whose accesses are staged, for one layout.

    if (i < n)                            if (first >= n) return;
      for (k = 0; k < m; k++)             active = i < n;
        sum += a[i * m + k];       ->     for (first_k = 0; first_k < m; first_k += 32) {
                                            the block copies a tile of a;  barrier
                                            if (active)
                                              for (step = 0; step < steps; ++step) sum += a_tile[tx][step];
                                            barrier
                                          }

Each thread still runs its own statements in their order. What encloses a barrier is the same for the whole
block: a test that differs between its threads becomes a flag, and a loop goes on while any thread's does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    declared,
    defined,
    map_bodies,
    map_operands,
    reads,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import BOOL, INT
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.choice import Chooser, Tile
from halfconv.passes.memory.tiles.copies import Axis, Copier, Names, cell, named
from halfconv.passes.memory.tiles.counts import Count, count_of_loop
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Path,
    Unknown,
    Values,
    bound,
    is_total,
    without,
)
from halfconv.passes.memory.tiles.guards import guarded, without_idle_indices
from halfconv.passes.memory.tiles.layouts import Layout, counting, when
from halfconv.passes.memory.tiles.needs import Needs
from halfconv.passes.memory.tiles.storage import Storage

FEWEST_TRIPS = 8  # A shorter loop does not repay its barriers.
BOTH_FENCES = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"


@dataclass(frozen=True)
class _Place:
    """What is known at one point of the kernel."""

    values: Values
    path: Path
    guard: Expr  # Whether a thread is one that the original would have here.
    names: Names
    known: frozenset[Expr] = frozenset()  # The tests that the whole block has passed.
    is_reached: bool = True  # Whether the block's first thread is sure to be one.
    written: frozenset[Symbol] = frozenset()  # So far.
    is_last: bool = True  # Whether nothing comes after the statements at hand.


class Stager:
    def __init__(self, layout: Layout, forms: Forms) -> None:
        self.layout, self.forms, self.function = layout, forms, layout.space.function
        self.needs = Needs(layout.ranges, layout.space.naturals)
        self.chooser = Chooser(forms, self.needs, layout)
        self.storage = Storage(layout, self.chooser)
        self.changing = assigned(self.function.body)
        self.launch_tests: dict[Expr, None] = {}
        self.mutable: dict[Symbol, Symbol] = {}
        space = layout.space
        values = {symbol: read(symbol) for symbol in (*self.function.parameters, *space.at.values())}
        computes = layout.among_first(layout.shape.counts[0]) if layout.has_helpers else ir.TRUE
        known = (
            test[0] for test in map(self.needs.in_block, space.launched) if test and len(reads(test[0])) == 2
        )
        guard = _all([computes, *space.launched])
        self.start = _Place(values, space.launched, guard, {}, frozenset(known))

    def staged(self) -> Body | None:
        if self.layout.shape.depth:
            body = self.body(self.function.body, self.start)
        else:
            body = self.whole(self.function.body, self.start)
        if body is None:
            return None
        body = (*self.storage.declarations(), *self.layout.prologue(), ir.Comment(""), *body)
        return without_idle_indices(rewrite_body(body, substitution(self.mutable)))

    def body(self, body: Body, place: _Place) -> Body | None:
        """None if nothing in it is staged."""
        result: list[Stmt] = []
        begun, guard, is_last = 0, place.guard, place.is_last
        for position, stmt in enumerate(body):
            if contains(stmt, ir.Loop):
                later = body[position:]
                run = guarded(body[begun:position], guard, reads(later) | assigned(later), self.mutable)
                here = replace(self.with_names(run, place), is_last=is_last and not code_of(later[1:]))
                if (staged := self.statement(stmt, here)) is not None:
                    result += run + staged
                    begun, place = position + 1, here
            written = place.written | self.forms.written_in(stmt)
            place = replace(place, values=self.forms.after(stmt, place.values), written=written)
        return (*result, *guarded(body[begun:], guard, set(), self.mutable)) if begun else None

    def with_names(self, run: Body, place: _Place) -> _Place:
        """With the variables that `run` gives every thread."""
        names = dict(place.names)
        for stmt in run:
            if isinstance(stmt, ir.Declare) and stmt.value and stmt.symbol not in self.changing:
                own = reads(stmt) - self.start.values.keys() - set(names.values())
                value = place.values.get(stmt.symbol)
                if value and not own and not isinstance(value, ir.Literal | ir.Read):
                    names.setdefault(value, stmt.symbol)
        return replace(place, names=names)

    def statement(self, stmt: Stmt, place: _Place) -> Body | None:
        if isinstance(stmt, ir.Block):
            inner = self.body(stmt.body, place)
            return inner and (ir.Block(inner),)
        return self.branch(stmt, place) if isinstance(stmt, ir.If) else self.loop(stmt, place)

    def branch(self, stmt: ir.If, place: _Place) -> Body | None:
        sides = ((stmt.then, True), (stmt.otherwise, False))
        paths = [self.forms.tests(stmt.condition, holds, place.values) for _, holds in sides]
        if any(isinstance(test, Unknown) for path in paths for test in path):
            self.chooser.reasons.append("whether a thread reaches its loop cannot be told beforehand")
            return None
        flags: list[Stmt] = []
        results: list[Body] = []
        is_staged, is_last = False, place.is_last and not code_of(stmt.otherwise)
        for (side, holds), path in zip(sides, paths, strict=True):
            own = copied(stmt.condition if holds else ir.negation(stmt.condition))
            entered, inner, flag = self.entering(path, own, replace(place, is_last=is_last))
            staged = self.body(side, inner)
            place = replace(place, written=place.written | self.forms.written_in(side))
            is_staged |= staged is not None
            if staged is not None and is_last:
                return *when(ir.negation(entered), (ir.Return(),) * (entered != ir.TRUE)), *flag, *staged
            if staged is None and not flag:
                staged = guarded(side, inner.guard, set(), self.mutable)
            flags += flag * bool(side)
            results.append(when(inner.guard, side) if staged is None else when(entered, staged))
        return (*flags, *results[0], *results[1]) if is_staged else None

    def entering(self, path: Path, own: Expr, place: _Place) -> tuple[Expr, _Place, Body]:
        """Whether a block enters a branch, what is then known, and the flag of the threads that do."""
        shared, is_reached, is_exact = [], place.is_reached, True
        for test in path:
            found = self.needs.in_block(test) if is_reached or is_total(test) else None
            shared += [found[0]] if found else []
            is_reached &= bool(found and found[1])
            is_exact &= bool(found) and self.needs.is_uniform(test)
        guard, flag = place.guard, ()
        if not is_exact:
            active = Symbol("active", BOOL, const=True)
            guard, flag = read(active), (ir.Declare(active, ir.conjunction(copied(place.guard), own)),)
        inner = replace(
            place, path=place.path + path, guard=guard, known=place.known.union(shared), is_reached=is_reached
        )
        return _all(named(test, place.names) for test in shared), inner, flag

    def loop(self, loop: Stmt, place: _Place) -> Body | None:
        assert isinstance(loop, ir.Loop)
        values = self.forms.after_all(loop.start, place.values)
        place = replace(place, is_last=False, written=place.written | self.forms.written_in(loop.start))
        try:
            count = count_of_loop(loop, values, self.forms, self.needs, self.layout.space.given)
            goes_on = self.needs.in_block(count.test)
            if not goes_on or not (place.is_reached or is_total((count.start, count.stride, count.test))):
                raise Declined(
                    f"a block cannot tell how often its threads go round the loop over {count.counter.name}"
                )
        except Declined as reason:
            self.chooser.reasons.append(str(reason))
            return self.around_as_written(loop, None, place)
        staged = self.around(loop, count, place) if contains(loop.body, ir.Loop) else None
        staged = staged or self.tiled(loop, count, goes_on[0], place)
        if staged:
            self.launch_tests |= dict.fromkeys(count.launch_tests)
        return staged

    def is_same_for_all(self, loop: ir.Loop, place: _Place) -> Symbol | None:
        """The counter of a loop whose header every thread can run."""
        match loop:
            case ir.Loop([ir.Declare(counter, Expr() as first)], test, body, [ir.Assign(updated, following)]):
                values = {**without(place.values, defined(body)), counter: read(counter)}
                parts = [self.forms.closed(part, values) for part in (first, test, following)]
                if (
                    updated is counter
                    and counter not in assigned(body)
                    and not contains(body, ir.Break, into_loops=False)
                ):
                    if all(
                        part and self.needs.is_uniform(part) and (place.is_reached or is_total(part))
                        for part in parts
                    ):
                        return counter
        return None

    def around_as_written(self, loop: ir.Loop, count: Count | None, place: _Place) -> Body | None:
        counter = self.is_same_for_all(loop, place)
        if not counter:
            return None
        steady = {**without(place.values, defined(loop)), counter: read(counter)}
        induced = count.values if count else {}
        now = {count.now: converted(read(counter), count.now.type)} if count else {}
        values = {symbol: bound(value, now) for symbol, value in induced.items()} | steady
        written = place.written | self.forms.written_in(loop)
        body = self.body(loop.body, replace(place, values=values, written=written))

        def spelt(part: Expr) -> Expr:
            return named(self.forms.closed(part, steady) or part, place.names)

        start, step = (tuple(map_operands(stmt, spelt) for stmt in part) for part in (loop.start, loop.step))
        return body and (
            replace(loop, start=start, condition=spelt(loop.condition), body=body, step=step, pragma=None),
        )

    def around(self, loop: ir.Loop, count: Count, place: _Place) -> Body | None:
        """For a loop that holds staged ones."""
        if self.is_same_for_all(loop, place) is count.counter and count.test.left == read(count.now):
            return self.around_as_written(loop, count, place)
        written = place.written | self.forms.written_in(loop)
        inside = replace(place, values=count.values, written=written)
        goes_on, inner, flag = self.entering((count.test,), named(count.test, place.names), inside)
        body = self.body((*loop.body, *loop.step), inner)
        if body is None:
            return None
        self.mutable[count.now] = replace(count.now, name=f"{count.now.name}_offset", const=False)
        return self.counted(loop, count, count.now, goes_on, (*flag, *body), 1, place)

    def counted(
        self, loop: ir.Loop, count: Count, now: Symbol, test: Expr, body: Body, depth: int, place: _Place
    ) -> Body:
        """The start of `loop`, and a loop that takes `depth` of its iterations at a time."""
        following = named(count.ahead(read(now), number(depth)), place.names)
        first, step = ir.Declare(now, named(count.start, place.names)), ir.Assign(now, following, sugar="op=")
        start = guarded(loop.start, place.guard, set(declared(loop.start)), self.mutable)
        return *start, ir.Loop((first,), test, body, (step,), span=loop.span)

    def tiled(self, loop: ir.Loop, count: Count, goes_on: Expr, place: _Place) -> Body | None:
        end, iteration = count.end, (*loop.body, *loop.step)
        if isinstance(end, ir.Literal) and isinstance(count.start, ir.Literal):
            if end.value - count.start.value < FEWEST_TRIPS:
                return None
        sites = list(self.forms.sites(iteration, count.values, (*place.path, count.test)))
        tiles = self.chooser.tiles(sites, self.forms.written_in(iteration), count.now)
        if not tiles:
            return None
        depth, arrays = self.storage.hold(tiles, count.now)
        first, step = Symbol(f"first_{count.now.name}", count.now.type), Symbol("step", INT)
        axes = self.axes() | {count.now: Axis(depth, read(step), partial(count.ahead, read(first)))}
        copier = Copier(self.layout, axes, place.names, place.known)
        barrier = self.barrier(tiles)

        limit: Body = ()
        body, updates = (_through(part, arrays, axes) for part in (loop.body, loop.step))
        if end and self.needs.is_uniform(end):
            steps = Symbol("steps", INT, const=True)
            left = binary("-", named(end, place.names), read(first))
            fewer = ir.Select(
                binary("<", left, converted(number(depth), left.type)),
                converted(copied(left), INT),
                number(depth),
                type=INT,
            )
            limit, inner = (ir.Declare(steps, fewer),), counting(step, number(0), read(steps), 1, body)
        else:
            inner = counting(step, number(0), number(depth), 1, body)
            own = named(bound(count.test, {count.now: count.ahead(read(first), read(step))}), place.names)
            inner = replace(inner, condition=binary("&&", inner.condition, own))
        if ir.fits_loop_header(updates):
            inner = replace(inner, step=inner.step + updates, span=loop.span)
        else:
            inner = replace(inner, body=(ir.Block(body), *updates), span=loop.span)
        loads, stores = (
            [stmt for tile in tiles for stmt in copier.copy(tile, arrays[tile], inwards)]
            for inwards in (True, False)
        )
        work = (*loads, barrier, *limit, *when(copied(place.guard), (inner,)), replace(barrier), *stores)
        test = named(bound(goes_on, {count.now: read(first)}), place.names)
        *start, outer = self.counted(loop, count, first, test, work, depth, place)
        # A thread's own stores must be in memory before another thread copies them, and the other way round.
        is_stale = self.forms.may_overlap({tile.buffer for tile in tiles}, place.written)
        return *start, *[replace(barrier)] * is_stale, outer, *[replace(barrier)] * bool(stores)

    def whole(self, body: Body, place: _Place) -> Body | None:
        sites = list(self.forms.sites(body, place.values, place.path))
        tiles = self.chooser.tiles(sites, self.forms.written_in(body), None)
        if not tiles:
            return None
        (_, arrays), axes, layout = self.storage.hold(tiles, None), self.axes(), self.layout
        copier = Copier(layout, axes, {}, place.known)
        loads, stores = (
            [stmt for tile in tiles for stmt in copier.copy(tile, arrays[tile], inwards)]
            for inwards in (True, False)
        )
        down = list(layout.ranges)[1]
        work = (
            ir.Declare(down, layout.position(down, read(layout.turn))),
            *when(place.guard, _through(body, arrays, axes)),
        )
        turns = counting(
            layout.turn, read(layout.ty), number(layout.shape.counts[1]), layout.shape.block[1], work
        )
        return (
            *loads,
            *[self.barrier(tiles)] * bool(loads),
            turns,
            *[self.barrier(tiles)] * bool(stores),
            *stores,
        )

    def axes(self) -> dict[Symbol, Axis]:
        layout = self.layout
        return {
            at: Axis(span.count, layout.offsets[at], partial(layout.position, at))
            for at, span in layout.ranges.items()
        }

    def barrier(self, tiles: Sequence[Tile]) -> ir.Barrier:
        is_written = self.forms.may_overlap({tile.buffer for tile in tiles}, self.forms.buffers.written)
        return ir.Barrier(BOTH_FENCES) if is_written else ir.Barrier()


def _all(tests: Iterable[Expr]) -> Expr:
    return reduce(ir.conjunction, tests, ir.TRUE)


def _through(body: Body, arrays: dict[Tile, Symbol], axes: dict[Symbol, Axis]) -> Body:
    """With each staged access made to its tile."""
    cells = {
        id(site.node): cell(array, [axes[axis].own for axis in tile.axes])
        for tile, array in arrays.items()
        for site in tile.sites
    }

    def expression(expr: Expr) -> Expr:
        if id(expr) in cells:
            return replace(copied(cells[id(expr)]), span=expr.span)
        return map_operands(expr, expression)

    def statement(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Store) and (place := cells.get(id(stmt))):
            return replace(
                stmt, base=place.base, index=place.index, value=expression(stmt.value), intrinsic=None
            )
        return map_bodies(map_operands(stmt, expression), lambda inner: tuple(map(statement, inner)))

    return tuple(map(statement, body))
