"""Runs a team of one size in lockstep, and writes down what one serial thread must do in its place.

Lockstep is one of the schedules that a GPU may choose, so barriers need no thought. Whatever a thread holds
that the serial thread cannot name is unknown, and the team is declined if an effect comes to depend on it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, read
from halfconv.ir.traverse import (
    assigned,
    changed,
    conjuncts,
    contains,
    declared,
    map_operands,
    meets,
    operands,
    reads,
)
from halfconv.ir.types import Array
from halfconv.passes.lifting.folds import as_selection, proportional_to
from halfconv.passes.lifting.numbers import Integers, known
from halfconv.passes.lifting.shares import UNKNOWN, Own, Same, State, Values, joined
from halfconv.passes.lifting.turns import Turns
from halfconv.passes.lifting.values import NOT_A_REDUCTION
from halfconv.passes.memory.geometry import Declined

MOST_TRIPS = (
    1100  # Of the loops that combine, for each of them: one thread may add up a whole block's results.
)
_EFFECTS = (ir.Store, ir.Atomic, ir.Report)


class Lockstep(Turns):
    trips = 0

    def run(self, body: Body, threads: Integers) -> None:
        remarks: list[Stmt] = []
        is_kept = False
        for stmt in body if len(threads) else ():
            if isinstance(stmt, ir.Comment):
                if not stmt.trailing or is_kept:
                    (self.serial if stmt.trailing else remarks).append(stmt)
                continue
            before = len(self.serial)
            self.statement(stmt, threads)
            new = self.serial[before:]
            is_kept = any(not isinstance(one, ir.Declare) or one.value for one in new)
            self.serial[before:before] = remarks if is_kept else []
            remarks = []

    def statement(self, stmt: Stmt, threads: Integers) -> None:
        match stmt:
            case ir.Barrier() | ir.Evaluate(ir.Collective()):
                pass
            case ir.Declare(symbol) if symbol.space == "shared":
                pass
            case ir.Declare(symbol, Expr() as value) if self.is_shared(value):
                if symbol in assigned(self.team.function.body):
                    raise Declined("a pointer moves through shared memory")
                array, places = self.cells(value, threads)
                self.pointers[symbol] = array, np.zeros(self.size, np.int64)
                self.pointers[symbol][1][threads] = places
            case ir.Declare(symbol) | ir.Assign(symbol) if not isinstance(symbol.type, Array):
                self.assign(stmt, threads)
            case ir.Store(base) if self.is_shared(base):
                self.store(stmt, threads)
            case ir.Atomic(_, base) if self.is_shared(base):
                self.accumulate(stmt, threads)
            case ir.Store() | ir.Atomic() | ir.Report():
                self.effect(stmt, threads)
            case ir.Block(body):
                self.run(body, threads)
            case ir.If():
                self.branch(stmt, threads)
            case ir.Loop():
                self.loop(stmt, threads)
            case _:
                raise Declined(NOT_A_REDUCTION)

    def store(self, stmt: ir.Store, threads: Integers) -> None:
        array, places = self.written(stmt, threads)
        name = Symbol(f"{array.name}_value", stmt.value.type, const=True)
        values = self.kept(self.value(stmt.value, threads), threads, ir.Declare(name))
        contents = self.contents(array).having(places, values)
        torn = places[~contents.at(places).agrees(values)]
        self.state.values[array] = contents.having(torn, Values.of(UNKNOWN, len(torn)))

    def accumulate(self, stmt: ir.Atomic, threads: Integers) -> None:
        if stmt.name != "atomicAdd" or self.is_guarded:
            raise Declined(NOT_A_REDUCTION)
        array, places = self.written(stmt, threads)
        if len(set(places.tolist())) > 1:
            raise Declined(NOT_A_REDUCTION)
        total, cell = self.reduced("+", self.value(stmt.arguments[0], threads)), places[:1]
        total = self.combined("+", self.contents(array).at(cell), total)
        self.state.values[array] = self.contents(array).having(cell, total)

    def written(self, stmt: ir.Store | ir.Atomic, threads: Integers) -> tuple[Symbol, Integers]:
        array, places = self.cells(ir.Row(stmt.base, stmt.index, type=stmt.base.type), threads)
        if places.min() < 0 or places.max() >= len(self.contents(array).codes):
            raise Declined(f"its threads overrun {array.name}")
        if self.is_guarded and (places != threads).any():
            raise Declined(NOT_A_REDUCTION)
        return array, places

    def effect(self, stmt: ir.Store | ir.Atomic | ir.Report, threads: Integers) -> None:
        if self.is_combining or self.is_guarded:
            raise Declined(NOT_A_REDUCTION)
        found = [self.source(one, threads) for one in operands(stmt)]
        parts = [one.expr for one in found if one]
        is_same = [isinstance(one, Same) for one in found]
        if isinstance(stmt, ir.Atomic) and stmt.name == "atomicAdd" and is_same == [True, True, False]:
            parts, is_same, threads = (
                [*parts[:2], self.added(stmt.arguments[0], threads)],
                [True],
                threads[:1],
            )
        elif None in found:
            raise Declined(NOT_A_REDUCTION)
        remaining = iter(parts)
        serial = map_operands(stmt, lambda _: next(remaining))
        if all(is_same) and (len(threads) == 1 or isinstance(stmt, ir.Store)):
            self.serial.append(serial)
        elif len(threads) == self.size:
            self.serial.append(self.loops.over([serial]))
        else:
            raise Declined(NOT_A_REDUCTION)

    def added(self, term: Expr, threads: Integers) -> Expr:
        """The sum over `threads`, which must come to the whole team's."""
        if isinstance(term, ir.Binary) and proportional_to(term):
            factor = self.source(term.right, threads)
            if isinstance(factor, Same):
                return changed(term, left=self.added(term.left, threads), right=factor.expr)
        total = self.reduced("+", self.value(term, threads))
        if not isinstance(whole := self.single(total, threads[:1]), Same):
            raise Declined(NOT_A_REDUCTION)
        return whole.expr

    def branch(self, stmt: ir.If, threads: Integers) -> None:
        ways: list[Callable[[], None]] = [lambda: self.tested(stmt, conjuncts(stmt.condition), threads)]
        if not meets(stmt) and len(threads) == self.size:
            if not contains(stmt, ir.Loop) and not any(
                isinstance(one, _EFFECTS) for one in self.global_accesses(stmt)
            ):
                ways.append(lambda: self.guarded(stmt))
            elif not self.cooperates(stmt):
                ways.append(lambda: self.in_turns(stmt, threads))
        self.first_of(ways)

    def first_of(self, ways: Sequence[Callable[[], None]]) -> None:
        for way in ways[:-1]:
            state, length, rests_on = self.state.copy(), len(self.serial), set(self.rests_on)
            try:
                return way()
            except Declined:
                self.state, self.serial[length:], self.rests_on = state, [], rests_on
        return ways[-1]()

    def tested(self, stmt: ir.If, tests: Sequence[Expr], threads: Integers) -> None:
        """Those that a thread's place decides pick the threads. The whole team must agree on the rest."""
        is_inner = self.is_combining or self.is_guarded or self.cooperates(stmt)
        rest, taking = list[Expr](), threads
        for test in tests:
            is_known = len(taking) and known(test, taking, self.state.numbers)
            if is_known and (is_inner or not isinstance(self.source(test, self.everyone), Same)):
                taking = taking[self.numbers(test, taking) != 0]
            elif len(taking):
                rest.append(test)
        selection = as_selection(replace(stmt, condition=rest[0])) if len(rest) == 1 else None
        if selection and len(taking) and not self.global_accesses(stmt):
            return self.statement(selection, taking)
        others = np.setdiff1d(threads, taking, assume_unique=True)
        if rest and (self.is_combining or self.is_guarded or (stmt.otherwise and len(others))):
            raise Declined(NOT_A_REDUCTION)
        if rest and len(taking):
            condition: Expr = ir.TRUE
            for test in rest:
                condition = ir.conjunction(condition, self.uniform(test, taking))
            self.either(stmt, stmt.condition if condition == stmt.condition else condition, taking)
        else:
            self.run(stmt.then, taking)
        self.run(stmt.otherwise, others)

    def either(self, stmt: ir.If, condition: Expr, threads: Integers) -> None:
        changing = self.outputs(stmt)
        if not reads(condition) & set(changing):
            self.settle(changing, threads)
        before, sides, ends = self.state, [], []
        for side in (stmt.then, stmt.otherwise):
            self.state = before.copy()
            with self.scope() as inner:
                self.run(side, threads)
                self.settle(changing, threads)
            sides.append(tuple(inner))
            ends.append(self.state)
        self.state = joined(ends[0], ends[1], self.sources, self.bits)
        self.serial.append(replace(stmt, condition=condition, then=sides[0], otherwise=sides[1]))

    def guarded(self, stmt: ir.If) -> None:
        """A test that each thread makes for itself, after which it holds one value or another."""
        if (test := self.source(stmt.condition, self.everyone)) is None:
            raise Declined(NOT_A_REDUCTION)
        before, was_guarded, ends = self.state, self.is_guarded, list[State]()
        try:
            for side in (stmt.then, stmt.otherwise):
                self.state, self.is_guarded = before.copy(), True
                self.run(side, self.everyone)
                ends.append(self.state)
        finally:
            self.is_guarded = was_guarded
        self.state = joined(ends[0], ends[1], self.sources, self.bits)
        for symbol, merged in self.state.values.items():
            chosen, other = (end.values[symbol] for end in ends)
            if chosen is other or len(merged.codes) < self.size:
                continue
            one, two = (self.single(side.at(self.everyone), self.everyone) for side in (chosen, other))
            if one and two and one != two:
                choice = Own(ir.Select(test.expr, one.expr, two.expr, type=one.expr.type))
                own = self.remembered(self.own(choice, self.everyone))
                self.state.values[symbol] = merged.having(self.everyone, own)

    def loop(self, loop: ir.Loop, threads: Integers) -> None:
        ways: list[Callable[[], None]] = []
        if self.cooperates(loop) or self.is_combining:
            if not self.global_accesses(loop):
                ways.append(lambda: self.combining(loop, threads))
        elif not self.is_guarded:
            ways += lambda: self.as_it_is(loop, threads), lambda: self.striding(loop, threads)
        if not self.is_combining and not self.is_guarded:
            if self.cooperates(loop) or contains(loop.body, ir.Loop):
                ways.append(lambda: self.together(loop, threads))
            if not self.cooperates(loop):
                ways.append(lambda: self.in_turns(loop, threads))
        if not ways:
            raise Declined(NOT_A_REDUCTION)
        self.first_of(ways)

    def combining(self, loop: ir.Loop, threads: Integers) -> None:
        was_combining, self.is_combining = self.is_combining, True
        self.trips *= was_combining
        try:
            self.run(loop.start + (() if loop.tests_first else loop.body), threads)
            while len(threads):
                self.trips += 1
                if (holds := self.numbers(loop.condition, threads)) is None or self.trips > MOST_TRIPS:
                    raise Declined("the block's size does not tell how often its threads meet")
                self.run(loop.body + loop.step, threads := threads[holds != 0])
        finally:
            self.is_combining = was_combining

    def together(self, loop: ir.Loop, threads: Integers) -> None:
        """A loop that all go round alike, such as one over rows."""
        if not loop.tests_first:
            raise Declined(NOT_A_REDUCTION)
        changing, outside = self.outputs(replace(loop, start=())), len(self.serial)
        self.run(loop.start, threads)
        self.settle(changing, threads)
        while True:
            entry, length = self.state.copy(), len(self.serial)
            condition = self.uniform(loop.condition, threads)
            if len(self.serial) > length:  # The test itself ends a reduction.
                raise Declined(NOT_A_REDUCTION)
            with self.scope() as body:
                self.run(loop.body, threads)
                self.settle(changing, threads)
            step = tuple(self.stepped(one, threads) for one in loop.step)
            self.state = joined(entry, self.state, self.sources, self.bits)
            if entry.matches(self.state):
                break
        start = self.serial[outside:]
        if declared(start) != declared(loop.start) or not ir.fits_loop_header(start):
            start = []
        self.serial[len(self.serial) - len(start) :] = [
            replace(loop, start=tuple(start), condition=condition, body=tuple(body), step=step)
        ]
        self.forget(set(declared(start)))

    def stepped(self, step: Stmt, threads: Integers) -> Stmt:
        if not isinstance(step, ir.Assign):
            raise Declined(NOT_A_REDUCTION)
        value = self.uniform(step.value, threads)
        self.forget({step.symbol})
        self.state.numbers.pop(step.symbol, None)
        self.hold(step.symbol, threads, self.same(read(step.symbol), threads))
        return step if value == step.value else replace(step, value=value, sugar=None)

    @contextmanager
    def scope(self) -> Iterator[list[Stmt]]:
        outer, self.serial = self.serial, []
        try:
            yield self.serial
            self.forget(set(declared(self.serial)))
        finally:
            self.serial = outer
