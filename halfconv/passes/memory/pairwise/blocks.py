"""The code of a block whose warps split the elements that its threads all meet."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from halfconv.analysis.sums import shared_parts
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied_body,
    declared,
    find,
    map_bodies,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import (
    FLOAT,
    INT,
    UNSIGNED,
    Array,
    Pack,
    Type,
    bits_of,
    count_of,
    innermost,
)
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.pairwise.lanes import WIDTH, Iterations, in_cells, paired_update, speculated
from halfconv.passes.memory.pairwise.meetings import Meeting
from halfconv.passes.memory.tiles.forms import (
    Path,
    all_of,
    bound,
    lesser,
    simplified,
)
from halfconv.passes.memory.tiles.guards import tidied
from halfconv.passes.memory.tiles.layouts import counting
from halfconv.passes.versions import without_newly_unread
from halfconv.passes.widen import over_lanes
from halfconv.plan import Plan

WARPS, OWNERS = 8, 4  # There is a warp for each element that a pack may leave over.
THREADS, POSITIONS = WARPS * ir.WARP, OWNERS * ir.WARP
TILE, LONGEST_BATCH = 1024, 64
MOST_BYTES = 48 << 10


def _until(body: Body, last: Body) -> Body:
    """What a thread that reaches the loop does before it, and then `last`."""
    place, stmt = next((place, stmt) for place, stmt in enumerate(body) if contains(stmt, ir.Loop))
    before = tuple(one for one in body[:place] if not isinstance(one, ir.Comment))
    if isinstance(stmt, ir.If):
        return *before, *_until(stmt.then, last)
    return *before, *(_until(stmt.body, last) if isinstance(stmt, ir.Block) else last)


def _replacing(body: Body, loop: Stmt, others: Body) -> Body:
    return tuple(
        new
        for stmt in body
        for new in (
            others if stmt is loop else (map_bodies(stmt, lambda inner: _replacing(inner, loop, others)),)
        )
    )


def _without_loop(body: Body) -> Body:
    """What a thread does if it never reaches the loop. Empty if that has no effect."""
    guards = [one for one in find(body, ir.If) if contains(one, ir.Loop)]
    if not guards:
        return ()
    rest = _replacing(body, guards[-1], (replace(guards[-1], then=()),))
    acts = contains(rest, ir.Store, ir.Atomic, ir.Report) or any(map(ir.has_effects, walk(rest)))
    sets_module = any(one.space == "module" for one in assigned(rest))
    return _renamed(without_newly_unread(rest, body)) if acts or sets_module else ()


def _sum(*terms: Expr) -> Expr:
    return terms[0] if len(terms) == 1 else simplified(binary("+", _sum(*terms[:-1]), terms[-1]))


def _times(symbol: Symbol, factor: int) -> Expr:
    return binary("*", read(symbol), number(factor))


def _array(name: str, type_: Type, length: int, is_shared: bool = False) -> Symbol:
    return Symbol(name.replace(".", "_"), Array(type_, length), "shared" if is_shared else "local")


class Sharing:
    def __init__(self, meeting: Meeting, plan: Plan) -> None:
        self.meeting = meeting
        self.thread, self.warp, self.member = (
            Symbol(one, INT, const=True) for one in ("thread", "warp", "member")
        )
        self.owner = Symbol("owner", INT)
        self.tiles = {
            one: replace(_array(f"{one.name}_tile", one.type, TILE, True), alignment=16)
            for one in meeting.sources
        }
        self.brought = {one: _array(f"{one.name}_brought", one.type, POSITIONS, True) for one in meeting.own}
        self.parts = {
            one: _array(f"{one.name}_parts", FLOAT, WARPS * POSITIONS, True) for one in meeting.sums
        }
        self.own = {one: _array(f"{one.name}_own", one.type, OWNERS) for one in (*meeting.own, *meeting.sums)}
        self.wide_body = speculated(meeting.body, meeting.sums)
        updates = [found[0] for stmt in self.wide_body if (found := paired_update(stmt))]
        self.halves = {} if plan.keeps_bits else shared_parts(updates)
        limits = {one: trips for one, (trips, _) in self.halves.items() if 2 * trips >= WIDTH}
        self.pairs = {one: _array(f"{one.name}_pairs", UNSIGNED, OWNERS) for one in limits}
        self.batch = min([LONGEST_BATCH, *(2 * terms // WIDTH * WIDTH for terms in limits.values())])

    def cells(self, arrays: Mapping[Symbol, Symbol]) -> dict[Symbol, ir.Load]:
        return {one: ir.load(read(array), read(self.owner)) for one, array in arrays.items()}

    def for_each_owner(self, body: Body) -> ir.Loop:
        return over_lanes(self.owner, OWNERS, body)

    def body(self, authors: Body, loop: ir.Loop, at: Symbol, path: Path, launched: Expr) -> Body:
        meeting, thread = self.meeting, read(self.thread)
        shared = *self.tiles.values(), *self.brought.values(), *self.parts.values()
        if sum(count_of(one.type) * bits_of(innermost(one.type)) for one in shared) > MOST_BYTES * 8:
            raise Declined(f"it would take more than {MOST_BYTES >> 10} KB of shared memory")
        first = binary("*", coordinate("blockIdx"), number(POSITIONS, UNSIGNED))
        is_owner = binary("<", thread, number(POSITIONS))
        stores = tuple(ir.Store(read(self.brought[one]), thread, value) for one, value in meeting.own.items())
        # A thread beyond the end repeats the block's first, so the loop meets only real values.
        stand_in = replace(at, name="active")
        active = ir.Select(all_of(path), read(at), first, type=UNSIGNED)
        bringing = without_newly_unread(_until(authors, stores), authors)
        bringing = rewrite_body(bringing, substitution({at: stand_in}))
        finish = without_newly_unread(_replacing(authors, loop, tuple(self.totals())), authors)
        idle = _without_loop(authors)
        leave = *[ir.If(ir.conjunction(is_owner, launched), idle)] * bool(idle), ir.Return()
        place = _sum(_times(self.owner, ir.WARP), read(self.member))
        own = self.cells(self.own)
        taken = (
            ir.Store(
                cell.base,
                cell.index,
                ir.load(read(self.brought[one]), place) if one in self.brought else number(0.0, FLOAT),
            )
            for one, cell in own.items()
        )
        given = (
            ir.Store(read(array), _sum(_times(self.warp, POSITIONS), place), own[one])
            for one, array in self.parts.items()
        )
        return tidied(
            copied_body(
                (
                    *map(ir.Declare, shared),
                    ir.Declare(self.thread, converted(coordinate("threadIdx"), INT)),
                    *(
                        ir.Declare(
                            one,
                            converted(binary(op, coordinate("threadIdx"), number(ir.WARP, UNSIGNED)), INT),
                        )
                        for one, op in ((self.warp, "/"), (self.member, "%"))
                    ),
                    ir.Declare(at, binary("+", first, coordinate("threadIdx"))),
                    ir.If(ir.negation(bound(all_of(path), {at: first})), leave),
                    ir.If(is_owner, _renamed((ir.Declare(stand_in, active), *bringing))),
                    ir.Barrier(),
                    *map(ir.Declare, self.own.values()),
                    self.for_each_owner(tuple(taken)),
                    ir.Comment(""),
                    self.rounds(),
                    ir.Comment(""),
                    self.for_each_owner(tuple(given)),
                    ir.Barrier(),
                    ir.If(ir.conjunction(is_owner, launched), finish),
                )
            )
        )

    def totals(self) -> Iterator[Stmt]:
        other = Symbol("other", INT)
        place = _sum(_times(other, POSITIONS), read(self.thread))
        updates = (
            ir.Assign(one, binary("+", read(one), ir.load(read(array), place)), sugar="op=")
            for one, array in self.parts.items()
        )
        yield over_lanes(other, WARPS, tuple(updates))

    def rounds(self) -> Stmt:
        meeting, start, turn = self.meeting, Symbol("first", INT), Symbol("turn", INT)
        count, whole, cell = (Symbol(name, INT, const=True) for name in ("count", "in_packs", "cell"))
        end = converted(meeting.end, INT)

        def counter_at(*offsets: Expr) -> dict[Symbol, Expr]:
            return {meeting.counter: converted(_sum(read(start), *offsets), meeting.counter.type)}

        copies = tuple(
            ir.Store(read(self.tiles[one]), read(cell), bound(value, counter_at(read(cell))))
            for one, value in meeting.sources.items()
        )
        own_cell = ir.Declare(cell, _sum(_times(turn, THREADS), read(self.thread)))
        fill = over_lanes(
            turn, TILE // THREADS, (own_cell, ir.If(binary("<", read(cell), read(count)), copies))
        )
        last = _sum(read(whole), read(self.warp))
        single = {one: ir.load(read(tile), last) for one, tile in self.tiles.items()}
        cells = {**self.cells(self.own), **single, **counter_at(last)}
        rest = _renamed(
            tuple(in_cells(stmt, cells) for stmt in meeting.body if not isinstance(stmt, ir.Comment))
        )
        body = (
            ir.Declare(count, lesser(binary("-", end, read(start)), number(TILE))),
            ir.Declare(whole, binary("&", read(count), number(-WIDTH))),
            fill,
            ir.Barrier(),
            *self.batches(read(whole), read(start)),
            ir.If(binary("<", last, read(count)), (self.for_each_owner(rest),)),
            ir.Barrier(),
        )
        return counting(start, converted(meeting.first, INT), end, TILE, body)

    def batches(self, whole: Expr, start: Expr) -> Body:
        meeting, batch, cell, lane = self.meeting, *(Symbol(name, INT) for name in ("batch", "cell", "lane"))
        packs = {one: Symbol(f"{one.name}_terms", Pack(one.type, WIDTH), const=True) for one in self.tiles}
        loads = (
            ir.Declare(
                pack, ir.Helper("load", (ir.address(read(self.tiles[one]), read(cell)),), type=pack.type)
            )
            for one, pack in packs.items()
        )
        own, pairs = self.cells(self.own), self.cells(self.pairs)
        values: dict[Symbol, Expr] = {one: own[one] for one in meeting.own}
        values |= {one: ir.load(read(pack), read(lane)) for one, pack in packs.items()}
        values[meeting.counter] = converted(_sum(start, read(cell), read(lane)), meeting.counter.type)
        iterations = Iterations(lane, pairs, {one: own[one] for one in meeting.sums})
        work = self.for_each_owner(iterations.body(rewrite_body(self.wide_body, substitution(values))))
        share, share_end, end = (
            Symbol(name, INT, const=True) for name in ("share", "share_end", "batch_end")
        )
        steps = replace(counting(cell, read(batch), read(end), WIDTH, (*loads, work)), pragma="unroll 1")
        totals = {one: self.halves[one][1].unscaled(_both_halves(pair)) for one, pair in pairs.items()}
        flushes = tuple(
            ir.Store(own[one].base, own[one].index, binary("+", own[one], total), sugar="op=")
            for one, total in totals.items()
        )
        body = (
            ir.Declare(end, lesser(binary("+", read(batch), number(self.batch)), read(share_end))),
            *(ir.Declare(array, ir.Aggregate((), type=array.type)) for array in self.pairs.values()),
            steps,
            *([self.for_each_owner(flushes)] if flushes else []),
        )
        rounded = binary("/", binary("+", whole, number(WARPS * WIDTH - 1)), number(WARPS * WIDTH))
        first = binary("*", read(self.warp), read(share))
        return (
            ir.Declare(share, binary("*", rounded, number(WIDTH))),
            ir.Declare(share_end, lesser(binary("+", first, read(share)), whole)),
            replace(counting(batch, first, read(share_end), self.batch, body), pragma="unroll 1"),
        )


def _both_halves(pair: Expr) -> Expr:
    return ir.Helper("word_total", (pair,), type=FLOAT)


def _renamed(body: Body) -> Body:
    """A copy with variables of its own."""
    return rewrite_body(body, substitution({one: replace(one) for one in declared(body)}))
