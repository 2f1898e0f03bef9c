"""The serial thread's variables, and the work that each thread of a team does without the others."""

from collections.abc import Iterable, Set
from dataclasses import replace

import numpy as np

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.inductions import steps_of
from halfconv.analysis.liveness import Liveness
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Expr, Stmt, Symbol, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    defined,
    find,
    operands,
    reads,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import bits_of, is_floating
from halfconv.passes.lifting.folds import Combination, MemberLoops, by_one, fold_in
from halfconv.passes.lifting.numbers import Integers, Known, Variable, known
from halfconv.passes.lifting.shares import UNKNOWN, Own, Same, Share, Values, constant_of, groups, is_constant
from halfconv.passes.lifting.teams import Team
from halfconv.passes.lifting.values import NOT_A_REDUCTION, Evaluator
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.forms import MOST_NODES, bound, is_wide, plain_value, unconverted


class Turns(Evaluator):
    def __init__(self, team: Team, size: int, buffers: Buffers, loops: MemberLoops, live: Liveness) -> None:
        super().__init__(team, size, buffers, loops)
        self.live = live
        self.is_guarded = False  # Under a test that only each thread itself can work out.
        self.reloaded: set[Symbol] = (
            set()
        )  # The buffers that the serial thread reads later than the team did.

    def hold(self, symbol: Symbol, threads: Integers, values: Values) -> None:
        old = self.state.values.get(symbol) or Values.of(UNKNOWN, self.size)
        self.state.values[symbol] = old.having(threads, values)

    def forget(self, symbols: Set[Symbol]) -> None:
        """The serial thread no longer has their values."""
        self.state.recode(dict.fromkeys(self.sources.reading(symbols), UNKNOWN), self.sources)
        self.state.constants = {one: it for one, it in self.state.constants.items() if one not in symbols}

    def release(self, symbol: Symbol) -> None:
        """The serial thread is about to overwrite it, and threads may still hold its value elsewhere."""
        self.state.constants.pop(symbol, None)
        if codes := self.state.present(self.sources.reading({symbol})):
            copy = Symbol(f"old_{symbol.name}", symbol.type, spelling=symbol.spelling)
            self.serial.append(ir.Declare(copy, read(symbol)))
            self.state.recode(
                {code: self.sources.renamed(code, symbol, copy) for code in codes}, self.sources
            )

    def assign(self, stmt: ir.Declare | ir.Assign, threads: Integers) -> None:
        symbol, value = stmt.symbol, stmt.value
        found = known(value, threads, self.state.numbers) if value else None
        if value is None or (found and self.is_combining):
            values = Values.of(UNKNOWN, len(threads))
        else:
            values = self.value(value, threads)
        if isinstance(stmt, ir.Declare):
            self.state.values[symbol] = Values.of(UNKNOWN, self.size)
        self.hold(symbol, threads, values)
        self.hold(symbol, threads, self.kept(values, threads, stmt))
        old = self.state.numbers.pop(symbol, None)
        if found or old:
            numbers = old.known.numbers.copy() if old else np.zeros(self.size, np.int64)
            is_set = old.is_set.copy() if old else np.zeros(self.size, bool)
            numbers[threads], is_set[threads] = found.numbers if found else 0, found is not None
            rests_on = frozenset[ir.Literal]().union(
                *(one.rests_on for one in (found, old and old.known) if one)
            )
            self.state.numbers[symbol] = Variable(Known(numbers, rests_on), is_set)

    def kept(self, values: Values, threads: Integers, stmt: ir.Declare | ir.Assign) -> Values:
        """The serial thread works out what is new among them, in `stmt`. A mere copy is only remembered."""
        symbol, is_silent = stmt.symbol, self.is_combining or self.is_guarded
        values, new = self.remembered(values), None
        for (code,), where in groups(values.codes):
            source = self.sources.listed[code]
            if not isinstance(source, Same):
                continue
            is_copy = isinstance(source.expr, ir.Read) or is_constant(source.expr)
            if is_copy and (is_silent or isinstance(stmt, ir.Assign) or source.expr != stmt.value):
                continue
            if self.is_guarded:
                values = values.having(where, self.remembered(self.own(Own(source.expr), threads[where])))
            elif new or is_silent:
                values = values.having(where, Values.of(UNKNOWN, int(where.sum())))
            else:
                new = source.expr, where
        if new is None:
            if isinstance(stmt, ir.Declare) and not symbol.const and not is_silent:
                self.serial.append(replace(stmt, value=None))
            return values
        expr, where = new
        if isinstance(stmt, ir.Assign):
            self.hold(symbol, threads, values.having(where, Values.of(UNKNOWN, int(where.sum()))))
            self.release(symbol)
            values = self.state.values[symbol].at(threads)
        self.serial.append(stmt if expr == stmt.value else replace(stmt, value=expr, sugar=None))
        if is_constant(expr):
            self.state.constants[symbol] = expr
            return values
        return values.having(where, self.same(read(symbol), threads[where]))

    def remembered(self, values: Values) -> Values:
        """A thread's own value is worked out again wherever it is needed."""
        for (code,), where in groups(values.codes):
            if isinstance(source := self.sources.listed[code], Own):
                readers = (one for one in walk(source.expr) if isinstance(one, ir.Load | ir.Foreign))
                pointers = (part for one in readers for part in operands(one) if is_address(part))
                self.reloaded.update(
                    *(self.buffers.of(one) or self.team.function.buffers for one in pointers)
                )
                if sum(1 for _ in walk(source.expr)) > MOST_NODES:
                    values = values.having(where, Values.of(UNKNOWN, int(where.sum())))
        return values

    def held(self, symbol: Symbol, threads: Integers) -> Same | Own | None:
        found = self.source(read(symbol), threads)
        return Same(read(symbol)) if found and self.state.constants.get(symbol) == found.expr else found

    def settle(self, symbols: Iterable[Symbol], threads: Integers) -> None:
        """Brings the serial thread's variables up to date, where the threads agree on them."""
        for symbol in symbols:
            if not isinstance(found := self.held(symbol, threads), Same):
                continue
            if found.expr != read(symbol):
                self.release(symbol)
                self.serial.append(ir.Assign(symbol, found.expr))
                self.state.constants |= {symbol: found.expr} if is_constant(found.expr) else {}
            self.hold(symbol, threads, self.same(self.state.constants.get(symbol, read(symbol)), threads))

    def inputs(self, stmt: Stmt, threads: Integers, may_differ: bool) -> dict[Symbol, Expr | Symbol]:
        """For the variables that it reads and does not set."""
        found: dict[Symbol, Expr | Symbol] = {}
        for symbol in reads(stmt) - defined(stmt):
            source = self.held(symbol, threads)
            if source is None or (isinstance(source, Own) and not may_differ):
                raise Declined(NOT_A_REDUCTION)
            found |= {symbol: source.expr} if source.expr != read(symbol) else {}
        return found

    def outputs(self, stmt: Stmt) -> list[Symbol]:
        outer = assigned(stmt) - set(declared(stmt))
        return list(dict.fromkeys(one.symbol for one in find(stmt, ir.Assign) if one.symbol in outer))

    def as_it_is(self, loop: ir.Loop, threads: Integers) -> None:
        """One in which all do the same."""
        stores = [one for one in self.global_accesses(loop) if not isinstance(one, ir.Load)]
        if len(threads) > 1 and (stores or contains(loop, ir.Report)):
            raise Declined(NOT_A_REDUCTION)
        outputs = self.outputs(loop)
        self.settle(outputs, threads)
        for symbol in outputs:
            if symbol in self.live.before[id(loop)] and self.held(symbol, threads) != Same(read(symbol)):
                raise Declined(NOT_A_REDUCTION)
            self.release(symbol)
        self.serial.append(rewrite(loop, substitution(self.inputs(loop, threads, False))))
        for symbol in outputs:
            self.state.numbers.pop(symbol, None)
            self.hold(symbol, threads, self.same(read(symbol), threads))

    def striding(self, loop: ir.Loop, threads: Integers) -> None:
        """`for (i = first + lane; i < end; i += size)` visits each of `first` to `end` once."""
        if not loop.step and code_of(loop.body):
            last = code_of(loop.body)[-1]
            whole = replace(loop, body=tuple(one for one in loop.body if one is not last), step=(last,))
        else:
            whole = loop
        counter, first = self.counted(whole, threads)
        fresh = counter if counter in declared(loop.start) else replace(counter)
        body = rewrite(replace(whole, start=(), step=()), substitution({counter: fresh}))
        serial = replace(body, start=(ir.Declare(fresh, number(0, fresh.type)),), step=(by_one(fresh),))
        before = self.live.into(loop.body) | self.live.after[id(loop)]
        shares, private = self.opened(serial, before)
        if any(symbol in before for symbol in private):
            raise Declined(NOT_A_REDUCTION)
        serial = rewrite(serial, substitution(self.inputs(serial, threads, False)))
        start = ir.Declare(fresh, first)
        self.serial.append(replace(serial, start=(start,)))
        self.closed(shares, [counter, *private])

    def counted(self, loop: ir.Loop, threads: Integers) -> tuple[Symbol, Expr]:
        """Its counter, and where that starts in the first thread."""
        match loop.condition, loop.step:
            case ir.Binary("<" | "<=", left, end), [ir.Assign(counter)] if unconverted(left) == read(counter):
                step = steps_of(loop).get(counter)
            case _:
                raise Declined(NOT_A_REDUCTION)
        match loop.start:
            case [ir.Declare(symbol, Expr() as start) | ir.Assign(symbol, start)] if symbol is counter:
                source = self.source(start, threads)
            case _:
                source = None if loop.start else self.source(read(counter), threads)
        strides = self.numbers(step, threads) if step else None
        is_plain = (
            len(threads) == self.size
            and loop.tests_first
            and is_wide(read(counter))
            and bits_of(left.type) >= bits_of(counter.type)
            and counter not in assigned(loop.body)
            and not contains(loop.body, ir.Break, into_loops=False)
            and not reads(end) & defined(loop)
            and not (contains(end, ir.Load) and contains(loop, ir.Store, ir.Atomic))
        )
        if not is_plain or not isinstance(source, Own) or strides is None or (strides != self.size).any():
            raise Declined(NOT_A_REDUCTION)
        lane = self.team.lane
        first = bound(source.expr, {lane: number(0, lane.type)})
        # From just below zero, a later thread would wrap into range.
        sums = (one for one in find(source.expr, ir.Binary) if lane in reads(one))
        may_wrap = any(getattr(one.type, "kind", "") == "unsigned" for one in (left, read(counter))) or any(
            bits_of(one.type) < bits_of(counter.type) for one in sums
        )
        moves_by_one = local_form(source.expr).slope(variable_atom(lane)) == Polynomial.of(1)
        if not moves_by_one or (may_wrap and plain_value(first) != 0) or reads(first) & assigned(loop):
            raise Declined(NOT_A_REDUCTION)
        return counter, first

    def in_turns(self, stmt: Stmt, threads: Integers) -> None:
        """Each thread does all of it, and then the next."""
        if len(threads) < self.size or self.is_guarded or self.is_combining or self.cooperates(stmt):
            raise Declined(NOT_A_REDUCTION)
        if contains(stmt, ir.Break, into_loops=False):
            raise Declined(NOT_A_REDUCTION)
        live = self.live.before[id(stmt)]
        shares, private = self.opened(stmt, live)
        values, start = self.inputs(stmt, threads, True), []
        for symbol in private:
            values[symbol] = copy = replace(symbol, space="local", authored=False)
            source = self.held(symbol, threads) if symbol in live else None
            if symbol in live and source is None:
                raise Declined(NOT_A_REDUCTION)
            start.append(ir.Declare(copy, source.expr if source else None))
        # Renaming comes first, since an input may be spelt with what a private variable held before.
        copies = {symbol: values.pop(symbol) for symbol in private}
        own = rewrite(rewrite(stmt, substitution(copies)), substitution(values))
        self.serial.append(self.loops.over([*start, own]))
        self.closed(shares, private)

    def opened(self, stmt: Stmt, live: Set[Symbol]) -> tuple[list[Share], list[Symbol]]:
        """Starts the serial thread's folds. With the other variables from outside that `stmt` sets."""
        shares, private = [], []
        for symbol in self.outputs(stmt):
            fold = fold_in(stmt, symbol) if symbol in live else None
            if fold and (share := self.started(symbol, fold)):
                self.reorders |= is_floating(symbol.type) and (fold.op == "+" or fold.compares)
                self.release(symbol)
                shares.append(share)
            else:
                private.append(symbol)
                if symbol not in live:
                    self.release(symbol)
        return shares, private

    def started(self, symbol: Symbol, fold: Combination) -> Share | None:
        self.settle([symbol], self.everyone)
        held, start = self.held(symbol, self.everyone), self.state.constants.get(symbol)
        if isinstance(held, Same) and fold.op == "+":  # Any other start would count once for each thread.
            return Share(symbol, "+") if constant_of(start) == 0 else None
        if isinstance(held, Same):
            is_number = start is not None and all(one.value == one.value for one in find(start, ir.Literal))
            return Share(symbol, fold.op, start if is_number else None)
        if isinstance(held, Own) and not (fold.compares and is_floating(symbol.type)):
            self.release(symbol)
            again = self.held(symbol, self.everyone)
            assert again
            first, loop = self.gathering(symbol, fold.op, again.expr)
            self.serial += ir.Assign(symbol, first), loop
            return Share(symbol, fold.op)
        values = self.value(read(symbol), self.everyone)
        share = self.sources.listed[values.codes[0]]
        if isinstance(share, Share) and (share.symbol, share.op) == (symbol, fold.op):
            is_own = values.agrees(self.own(share, self.everyone)).all()
            return share if is_own and (share.op == "+" or share.start) else None
        return None

    def closed(self, shares: list[Share], lost: list[Symbol]) -> None:
        for symbol in (*lost, *(share.symbol for share in shares)):
            self.state.numbers.pop(symbol, None)
            self.state.values[symbol] = Values.of(UNKNOWN, self.size)
        self.state.values |= {share.symbol: self.own(share, self.everyone) for share in shares}
