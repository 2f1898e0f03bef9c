"""Has a warp take a row in packs of 16 bytes.

    for (j = 0; j < n; j++)            if (member < n - packed) sum += a[edge];
      sum += a[j];             ->      for (at = 0; at < left; at += 256) {
                                         a_lanes = load<8>(&a[first + at]);
                                         for (lane = 0; lane < 8; ++lane) sum += a_lanes[lane];
                                       }

A row that is held in registers has a fixed number of turns, which are unrolled.
"""

from collections.abc import Iterator
from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import (
    assigned,
    reads,
    rewrite,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import BOOL, INT, Array, Pack, is_narrow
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
        self.turns = kept.length // self.stride if kept else 0
        self.is_specialised = 0 < self.turns <= MOST_SPECIALISED
        self.turn, self.at, self.last = Symbol("turn", INT), Symbol("at", INT), Symbol("last", INT)
        # An even row is aligned, and fills its turns.
        self.even, self.may_be_even = Symbol("even", INT), self.is_specialised and cut.is_long
        self.is_ragged = binary("==", read(self.even), number(0)) if self.may_be_even else ir.TRUE
        self.in_turn = binary("*", read(self.turn), number(self.stride))
        self.offset = self.in_turn if kept else read(self.at)  # From a member's first pack.
        variables = (*next(iter(kept.steps.values())).loads, *kept.variables) if kept else ()
        self.arrays = {one: self._array_for(one) for one in variables}
        self.pointers: dict[Row, Symbol] = {}

    def _array_for(self, variable: Symbol) -> Symbol:
        name = f"{variable.name.removesuffix('_value')}_held"
        return Symbol(name, Array(Pack(variable.type, self.cut.width, is_narrow(variable.type)), self.turns))

    def around(self, loops: Body) -> Body:
        """Where there is a copy for each number of turns, only the last turn needs a test."""
        used = reads(loops) | assigned(loops)
        registers = (one for pair in self.arrays.items() for one in reversed(pair) if one in used)
        # Left unset, each would stay alive through every copy that comes before its own.
        body = (
            self.cut.place_at_edge(),
            *(ir.Declare(one, ir.Aggregate((), type=one.type)) for one in registers),
            *loops,
        )
        if not self.is_specialised:
            return body
        cut, stride = self.cut, number(self.stride)
        end: Expr = replace(binary("-", read(cut.packed), number(1)), parenthesised=True)
        end = end if cut.is_long else ir.Call("max", (end, number(0)), "max", type=INT)
        last, is_even = Symbol("last_turn", INT, const=True), Symbol("is_even", BOOL, const=True)
        body = (_specialised(self.last, read(last), self.turns, body),)
        if self.may_be_even:
            is_multiple = binary("==", binary("%", cut.length, stride), number(0))
            test = ir.Declare(is_even, binary("&&", binary("==", read(cut.head), number(0)), is_multiple))
            body = test, _specialised(self.even, converted(read(is_even), INT), 2, body)
        note = ir.Comment("// Unrolling the loops on `even` and `last` makes a copy for each shape of row.")
        return (
            ir.Declare(last, binary(">>", end, number(self.stride.bit_length() - 1))),
            *[note] * self.may_be_even,
            *body,
        )

    def loop(self, walk: Walk) -> Iterator[Stmt]:
        step = self.kept.steps[id(walk.loop)] if self.kept else step_of(walk)
        for row in dict.fromkeys((*step.loads.values(), *step.stores.values())):
            self.pointers[row] = Symbol(f"{row.buffer.name}_packs", row.address.type, const=True)
            yield ir.Declare(self.pointers[row], self.cut.first_pack(row))
        packs: dict[Symbol, Expr] = {
            one: ir.load(read(array), read(self.turn)) for one, array in self.arrays.items()
        }
        loads = {one: self.cut.loaded(row, self._address(row)) for one, row in step.loads.items()}
        # All of a member's loads are then in flight together.
        if early := tuple(set_pack(packs[one], value) for one, value in loads.items() if one in packs):
            yield from self._for_each_shift((self._held_turns(early),))
        yield self._at_edge(step)
        turn: list[Stmt] = []
        for one in (one for one in dict.fromkeys((*loads, *step.stores)) if one not in self.arrays):
            packs[one] = read(pack := pack_for(one, walk.width, const=one not in assigned(step.body)))
            turn.append(ir.Declare(pack, loads.get(one)))
        pairs, first = (
            Pairs(walk.folds, walk.width, self.plan),
            binary("+", read(self.cut.first), self.offset),
        )
        fixed, work = in_lanes(step, packs, _counter_at(walk, first), pairs)
        stores = (self.cut.stored(row, self._address(row), packs[one]) for one, row in step.stores.items())
        body = _joined_declarations((*turn, *work, *stores))
        yield from fixed
        yield from self._for_each_shift(self._held(body, pairs) if self.kept else self._streamed(body, pairs))

    def _address(self, row: Row) -> Expr:
        return ir.address(read(self.pointers[row]), self.offset)

    def _held(self, body: Body, pairs: Pairs) -> Body:
        most = min(pairs.most_turns or self.turns, self.turns)
        if most == self.turns:
            return pairs.around((self._held_turns(body),))
        if most == 1:
            return (self._held_turns(pairs.around(body)),)
        part, step = Symbol("part", INT), Symbol("step", INT)
        first = binary("*", read(part), number(most))
        turn = ir.Declare(self.turn, binary("+", first, read(step)))
        turns = pairs.around((over_lanes(step, most, (turn, self._if_within(body))),))
        if self.is_specialised:
            turns = (ir.If(binary("<=", first, read(self.last)), turns),)
        return (over_lanes(part, self.turns // most, turns),)

    def _held_turns(self, body: Body) -> Stmt:
        return over_lanes(self.turn, self.turns, (self._if_within(body),))

    def _if_within(self, body: Body) -> Stmt:
        turn, last = read(self.turn), read(self.last)
        is_within = binary("<", self.offset, read(self.cut.left))
        if self.may_be_even:
            is_within = binary("||", ir.negation(self.is_ragged), is_within)
        if self.is_specialised:
            is_within = binary(
                "||", binary("<", turn, last), binary("&&", binary("==", turn, last), is_within)
            )
        return ir.If(is_within, body)

    def _streamed(self, body: Body, pairs: Pairs) -> Body:
        most, left = pairs.most_turns, read(self.cut.left)

        def forwards(counter: Symbol, turns: int) -> Body:
            return (ir.Assign(counter, binary("+", read(counter), number(turns * self.stride)), sugar="op="),)

        loop = ir.Loop(
            (ir.Declare(self.at, number(0)),), binary("<", self.offset, left), body, forwards(self.at, 1)
        )
        if not most:
            return pairs.around((loop,))
        loop = replace(loop, body=pairs.around(body))
        if (most := min(most, MOST_AT_ONCE)) == 1:
            return (loop,)
        done = Symbol("done", INT)
        turns = over_lanes(
            self.turn, most, (ir.Declare(self.at, binary("+", read(done), self.in_turn)), *body)
        )
        has_room = binary("<", binary("+", read(done), number((most - 1) * self.stride)), left)
        rounds = ir.Loop((), has_room, pairs.around((turns,)), forwards(done, most), pragma="unroll 1")
        rest = replace(loop, start=(ir.Declare(self.at, read(done)),), pragma="unroll 1")
        return ir.Declare(done, number(0)), rounds, rest

    def _for_each_shift(self, body: Body) -> Body:
        """A shift by a constant takes one instruction for each word, or none."""
        cut = self.cut
        if cut.shift not in reads(body):
            return body
        if self.turns > MOST_SPECIALISED:
            return rewrite_body(body, substitution({cut.shift: cut.head}))
        if self.may_be_even:
            body = (ir.If(binary("||", self.is_ragged, binary("==", read(cut.shift), number(0))), body),)
        return (_specialised(cut.shift, read(cut.head), cut.width, body),)

    def _at_edge(self, step: Step) -> Stmt:
        walk, edge = step.walk, read(self.cut.edge)
        body = walk.loop.body
        if self.kept:
            loads = (
                (ir.Assign if one in self.arrays else ir.Declare)(one, ir.load(row.address, edge))
                for one, row in step.loads.items()
            )
            bare = (ir.Declare(one) for one in step.stores if one not in (*self.arrays, *step.loads))
            stores = (ir.Store(row.address, edge, read(one)) for one, row in step.stores.items())
            body = _joined_declarations((*loads, *bare, *step.body, *stores))
        return ir.If(
            ir.conjunction(self.is_ragged, self.cut.has_edge),
            rewrite_body(body, substitution({walk.counter: _counter_at(walk, edge)})),
        )


def _counter_at(walk: Walk, iteration: Expr) -> Expr:
    return rewrite(binary("+", walk.start, converted(iteration, walk.counter.type)), without_zero)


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
    own = read(constant)
    step = ir.Assign(constant, binary("-", own, number(1)), sugar="--x")
    start, test = ir.Declare(constant, number(count - 1)), binary(">=", own, number(0))
    return ir.Loop((start,), test, (ir.If(binary("==", value, own), body),), (step,), pragma="unroll")
