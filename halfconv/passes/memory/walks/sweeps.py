"""Has a warp take a row in packs of 16 bytes.

    for (j = 0; j < n; j++)            if (edge < n) sum += a[edge];
      sum += a[j];             ->      for (at = first; at < end; at += 256) {
                                         a_lanes = load<8>(&a[at]);
                                         for (lane = 0; lane < 8; ++lane) sum += a_lanes[lane];
                                       }

A row that is held in registers has a fixed number of turns, which are unrolled.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import (
    assigned,
    copied,
    reads,
    rewrite,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import INT, Array, Pack
from halfconv.passes.memory.walks.cuts import Cut
from halfconv.passes.memory.walks.held import Held
from halfconv.passes.memory.walks.lanes import in_lanes, pack_for, set_pack
from halfconv.passes.memory.walks.pairs import Pairs
from halfconv.passes.memory.walks.rows import Row, Step, Walk, step_of, without_zero
from halfconv.passes.widen import over_lanes
from halfconv.plan import Plan

MOST_SPECIALISED = 4  # Turns. The code grows with the square of this.
MOST_AT_ONCE = 4  # Turns of a loop that streams.


class Sweep:
    """One version of the loops that share a cut."""

    def __init__(self, cut: Cut, kept: Held | None, plan: Plan) -> None:
        self.cut, self.kept, self.plan = cut, kept, plan
        self.stride = ir.WARP * cut.width
        self.turn, self.at = Symbol("turn", INT), Symbol("at", INT, const=bool(kept))
        self.whole, self.count = Symbol("whole", INT), Symbol("whole_turns", INT, const=True)
        self.turns = kept.length // self.stride if kept else 0
        self.is_specialised = 0 < self.turns <= MOST_SPECIALISED
        variables = (*next(iter(kept.steps.values())).loads, *kept.variables) if kept else ()
        self.arrays = {one: self.array_for(one) for one in variables}

    def array_for(self, variable: Symbol) -> Symbol:
        name = f"{variable.name.removesuffix('_value')}_held"
        return Symbol(name, Array(Pack(variable.type, self.cut.width), self.turns))

    def registers(self) -> Iterator[Stmt]:
        for variable, array in self.arrays.items():
            yield from (ir.Declare(array), ir.Declare(variable))

    def loop(self, walk: Walk) -> Iterator[Stmt]:
        step = self.kept.steps[id(walk.loop)] if self.kept else step_of(walk)
        starts: dict[Row, Expr] = {}
        for row in (*step.loads.values(), *step.stores.values()):
            if row not in starts and not isinstance(starts.setdefault(row, row.address), ir.Read):
                starts[row] = read(pointer := Symbol(f"{row.buffer.name}_row", row.address.type, const=True))
                yield ir.Declare(pointer, row.address)
        early = {one: row for one, row in step.loads.items() if one in self.arrays}
        if early:  # All of a member's loads are then in flight together.
            yield from self.for_each_shift((self.held_turns(tuple(self.loads(early, starts, {}))),))
        yield self.at_edge(step, starts)
        packs: dict[Symbol, Expr] = {
            one: ir.load(read(array), read(self.turn)) for one, array in self.arrays.items()
        }
        late = {one: row for one, row in step.loads.items() if one not in early}
        turn = list(self.loads(late, starts, packs, assigned(step.body)))
        for one in (one for one in step.stores if one not in packs):
            packs[one] = read(pack := pack_for(one, self.cut.width))
            turn.append(ir.Declare(pack))
        pairs = Pairs(walk.folds, walk.width, self.plan)
        fixed, work = in_lanes(step, packs, _counter_at(walk, self.at), pairs)
        stores = (
            self.cut.stored(row, starts[row], read(self.at), packs[one]) for one, row in step.stores.items()
        )
        body = _joined_declarations((*turn, *work, *stores))
        yield from fixed
        yield from self.for_each_shift(self.in_turns(body, pairs))

    def in_turns(self, body: Body, pairs: Pairs) -> Body:
        most, first, end = pairs.most_turns, read(self.cut.first), read(self.cut.end)
        if self.kept and most and most < self.turns:
            return (self.held_turns(pairs.around(body)),)
        if self.kept:
            return pairs.around((self.held_turns(body),))
        step = ir.Assign(self.at, binary("+", read(self.at), number(self.stride)), sugar="op=")
        loop = ir.Loop((ir.Declare(self.at, first),), binary("<", read(self.at), end), body, (step,))
        if not most:
            return pairs.around((loop,))
        loop = replace(loop, body=pairs.around(body))
        if (most := min(most, MOST_AT_ONCE)) == 1:
            return (loop,)
        start = Symbol("start", INT)
        turns = over_lanes(self.turn, most, (self.place(read(start)), *body))
        has_room = binary("<", binary("+", read(start), number((most - 1) * self.stride)), end)
        leap = ir.Assign(start, binary("+", read(start), number(most * self.stride)), sugar="op=")
        rounds = ir.Loop((), has_room, pairs.around((turns,)), (leap,), pragma="unroll 1")
        rest = replace(loop, start=(ir.Declare(self.at, read(start)),), pragma="unroll 1")
        return ir.Declare(start, first), rounds, rest

    def place(self, first: Expr) -> Stmt:
        return ir.Declare(self.at, binary("+", first, binary("*", read(self.turn), number(self.stride))))

    def held_turns(self, body: Body) -> Stmt:
        is_within = binary("<", read(self.at), read(self.cut.end))
        is_whole = binary("<", read(self.turn), read(self.whole))
        is_last = binary("==", read(self.turn), read(self.whole))
        if self.is_specialised:
            is_within = binary("||", is_whole, binary("&&", is_last, is_within))
        return over_lanes(self.turn, self.turns, (self.place(read(self.cut.first)), ir.If(is_within, body)))

    def for_each_shift(self, body: Body) -> Body:
        """A shift by a constant takes one instruction for each word, or none."""
        cut = self.cut
        if cut.shift not in reads(body):
            return body
        if self.turns > MOST_SPECIALISED:
            return rewrite_body(body, substitution({cut.shift: cut.head}))
        return (_specialised(cut.shift, read(cut.head), cut.width, body),)

    def for_each_length(self, body: Body) -> Body:
        """Only the last turn then needs a test, and none is made in vain."""
        if not self.is_specialised:
            return body
        packed = binary("-", read(self.cut.end), read(self.cut.head))
        last: Expr = binary("-", packed, number(1))
        last = last if self.cut.is_long else ir.Call("max", (last, number(0)), "max", type=INT)
        count = binary(">>", replace(last, parenthesised=True), number(self.stride.bit_length() - 1))
        return ir.Declare(self.count, count), _specialised(self.whole, read(self.count), self.turns, body)

    def loads(
        self,
        rows: Mapping[Symbol, Row],
        starts: Mapping[Row, Expr],
        packs: dict[Symbol, Expr],
        changing: Sequence[Symbol] | set[Symbol] = (),
    ) -> Iterator[Stmt]:
        for one, row in rows.items():
            value = self.cut.loaded(row, starts[row], read(self.at))
            if one in self.arrays:
                yield set_pack(ir.load(read(self.arrays[one]), read(self.turn)), value)
            else:
                packs[one] = read(pack := pack_for(one, self.cut.width, const=one not in changing))
                yield ir.Declare(pack, value)

    def at_edge(self, step: Step, starts: Mapping[Row, Expr]) -> Stmt:
        walk, edge = step.walk, read(self.cut.edge)
        body = walk.loop.body
        if self.kept:
            loads = (
                (ir.Assign if one in self.arrays else ir.Declare)(one, ir.load(starts[row], edge))
                for one, row in step.loads.items()
            )
            bare = (ir.Declare(one) for one in step.stores if one not in (*self.arrays, *step.loads))
            stores = (ir.Store(starts[row], edge, read(one)) for one, row in step.stores.items())
            body = _joined_declarations((*loads, *bare, *step.body, *stores))
        body = rewrite_body(body, substitution({walk.counter: _counter_at(walk, self.cut.edge)}))
        return ir.If(binary("<", edge, copied(self.cut.length)), body)


def _counter_at(walk: Walk, iteration: Symbol) -> Expr:
    return rewrite(binary("+", walk.start, converted(read(iteration), walk.counter.type)), without_zero)


def _joined_declarations(body: Body) -> Body:
    """A bare declaration moves down to the statement that first sets its variable."""
    result = list(body)
    for bare in (stmt for stmt in body if isinstance(stmt, ir.Declare) and not stmt.value):
        at, user = next(
            ((at, one) for at, one in enumerate(result) if bare.symbol in reads(one) | assigned(one)),
            (0, bare),
        )
        if isinstance(user, ir.Assign) and bare.symbol not in reads(user):
            result[at] = ir.Declare(user.symbol, user.value, span=user.span)
            result.remove(bare)
    return tuple(result)


def _specialised(constant: Symbol, value: Expr, count: int, body: Body) -> Stmt:
    """Has the compiler make a copy of `body` for each value below `count`."""
    loop = over_lanes(constant, count, (ir.If(binary("==", value, read(constant)), body),))
    return replace(loop, condition=binary("&&", loop.condition, binary("<=", read(constant), value)))
