"""Runs a kernel's statements for a sample of warps.

A loop's body runs once, on rows that each stand for some of its iterations.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from halfconv.analysis.inductions import scalings_of, step_of, steps_of
from halfconv.analysis.traffic.arithmetic import (
    MAYBE,
    NO,
    YES,
    choose,
    doubted,
)
from halfconv.analysis.traffic.expressions import Evaluator
from halfconv.analysis.traffic.instructions import Mix, instructions_in
from halfconv.analysis.traffic.sampling import Grid, Value, iterations_of, unrolled_turns
from halfconv.analysis.traffic.unrolling import label, partial_unrolling
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Stmt, Symbol
from halfconv.ir.traverse import assigned, contains, defined, find, operands, reads
from halfconv.ir.types import Array, Pointer

GUESSED_TRIPS = 16
_ENDLESS = 1 << 40


class Interpreter(Evaluator):
    lanes, iterations = 1, 1  # How many threads, or rounds of an innermost loop, packing would take at once.
    _share = 1.0  # Of a statement's runs, that would be left then.

    @cached_property
    def instructions(self) -> Mix:
        """Issued by the launch's warps, besides accesses."""
        return defaultdict(float)

    def count(self, stmt: Stmt) -> None:
        if not self._is_silent:
            lanes = round(self.lanes / self._share)
            warps = float(self.sample.weights @ self.sample.active.any(axis=1))
            for kind, count in instructions_in(stmt, lanes, self.warps is not None).items():
                self.instructions[kind] += count * self._share * warps

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        sample = self.sample
        self.count(stmt)
        match stmt:
            case ir.Declare(symbol, value):
                result = self.value(value) if value else None
                if not isinstance(symbol.type, Array):
                    sample.values[symbol] = result
            case ir.Assign(symbol, value):
                self.assign(symbol, self.value(value))
            case ir.Store(base, index) | ir.Atomic(_, base, index):
                for operand in operands(stmt)[2:]:
                    self.value(operand)
                address = self.access(stmt, base, index)
                for symbol in assigned(stmt):
                    self.assign(symbol, self.guess(symbol.type, [address]))
            case ir.If(condition, then, otherwise):
                truth, survivors = self.truth(condition), np.zeros_like(sample.active)
                outer, self.enclosing = self.enclosing, sample.active
                for side, excluded in ((then, NO), (otherwise, YES)):
                    with self.where(truth, excluded) as is_reached:
                        self.body(side if is_reached else ())
                        survivors |= sample.active
                sample.active, self.enclosing = survivors, outer
            case ir.Loop():
                self.loop(stmt)
            case ir.Block(body):
                self.body(body)
            case ir.Break() | ir.Continue() | ir.Return() if not self._is_unsure:
                self._left[type(stmt)] = self._left.get(type(stmt), False) | sample.active
                sample.active = np.zeros_like(sample.active)
            case ir.Break() | ir.Continue() | ir.Return():
                self.is_doubtful = True
            case ir.Barrier() if not self._is_silent:
                self.observe(self, stmt, None)
            case _:
                for operand in operands(stmt):
                    self.value(operand)

    def assign(self, symbol: Symbol, new: Value | None) -> None:
        old = self.sample.values.get(symbol)
        if new and self._is_unsure:
            new = doubted(new, symbol.type)
        is_whole = not old or not new or self.sample.active.all()
        self.sample.values[symbol] = new if is_whole else old and new and choose(self.sample.active, new, old)

    def loop(self, loop: ir.Loop) -> None:
        self.body(loop.start)
        outer, moves = self.sample, self.moves(loop)
        if not outer.active.any():
            return
        was_doubtful, warps, left = self.is_doubtful, self.warps, self._left
        jumps = contains(loop.body, ir.Break, into_loops=False) or contains(loop.body, ir.Return)
        trips = self.trips(loop, moves, jumps)
        reach = np.where(outer.active, trips + jumps, 0)
        if not self._is_silent and reach.any():
            self.warps = warps or float(outer.weights[reach.any(axis=1)].sum())
            factor, is_rest_first = partial_unrolling(loop)
            rest = reach % factor
            turns = rest.max(axis=1) + (reach - rest).max(axis=1)
            rows, turn, weights = iterations_of(outer.weights, turns, self.most_rows)
            self.sample = outer.take(rows, weights, {*reads(loop), *moves, *moves.values()})
            iteration, self.sample.active = unrolled_turns(turn[:, None], reach[rows], factor, is_rest_first)
            self.sample.values["turn", label(loop)] = Value(turn[:, None])
            self.sample.values["trips", label(loop)] = Value(reach[rows].max(axis=1, keepdims=True))
            is_in_step = np.all((iteration == turn[:, None]) | ~self.sample.active)
            self._share = 1.0 if contains(loop.body, ir.Loop) else 1 / self.iterations
            self.count(loop)
            self.iterate(loop, moves, turn[:, None] if is_in_step else iteration, whole=True)
            self._share = 1.0
        self.sample, self.warps, self._left = outer, warps, left
        self.is_doubtful = was_doubtful or (self.is_doubtful and contains(loop.body, ir.Return))
        if contains(loop.body, ir.Return):
            returned = self.probe(loop, moves, trips, jumps)[2]
            left[ir.Return] = left.get(ir.Return, False) | returned
            outer.active = outer.active & ~returned
        for symbol, value in self.advanced(loop, moves, trips).items():
            self.assign(symbol, value)

    def moves(self, loop: ir.Loop) -> dict[Symbol, Hashable]:
        """For each variable that changes regularly, the key under which the sample holds its step."""
        amounts = steps_of(loop)
        scaled = scalings_of(loop)
        for stmt in find(loop.body + loop.step, ir.Assign):
            if stmt.symbol in scaled:
                amounts[stmt.symbol] = next(find(stmt.value, ir.Binary))
        moves: dict[Symbol, Hashable] = {}
        with self.silence():
            for symbol, amount in amounts.items():
                op = amount.op if symbol in scaled and isinstance(amount, ir.Binary) else "+"
                step = self.number(amount if op == "+" else operands(amount)[1])
                if op == "+" and isinstance(symbol.type, Pointer):
                    step = replace(step, data=step.data * self.stride(ir.read(symbol)))
                elif op == "+" and getattr(amount.type, "bits", 0) == 32:  # It may be an unsigned -1.
                    step = replace(step, data=step.data.astype(np.int32).astype(np.int64))
                moves[symbol] = op, id(loop), symbol
                self.sample.values[moves[symbol]] = step
        for symbol, step in self.measured_steps(loop, moves).items():
            moves[symbol] = "+", id(loop), symbol
            self.sample.values[moves[symbol]] = step
        return moves

    def measured_steps(self, loop: ir.Loop, moves: Mapping[Symbol, Any]) -> dict[Symbol, Value]:
        """Of the variables that grow in several places, or in an inner loop, by as much in each iteration."""
        outer, left = self.sample, self._left
        updates = list(find(loop.body + loop.step, ir.Assign))
        irregular = {one.symbol for one in updates if step_of(one) is None}
        changing = defined(loop.body + loop.step)
        irregular |= assigned(one for one in find(loop.body, ir.If) if reads(one.condition) & changing)
        irregular |= moves.keys()
        growing = [
            one.symbol for one in updates if one.symbol not in irregular and outer.values.get(one.symbol)
        ]
        if not growing or contains(loop.body, ir.Break, ir.Continue):
            return {}
        self.sample, self._left = replace(outer, values=dict(outer.values)), {}
        states = [outer.values]
        with self.silence():
            for _ in range(2):
                self.body(loop.body + loop.step)
                states.append(dict(self.sample.values))
        self.sample, self._left, found = outer, left, {}
        for symbol in growing:
            a, b, c = (state[symbol] for state in states)
            if a and b and c and np.all((b.data - a.data == c.data - b.data) | ~outer.active):
                found[symbol] = Value(b.data - a.data, c.guessed)
        return found

    def advanced(self, loop: ir.Loop, moves: Mapping[Symbol, Any], by: Grid) -> dict[Symbol, Value | None]:
        """The variables after `by` iterations. One that changes irregularly is guessed to stay as it was."""
        values, found = self.sample.values, dict[Symbol, Value | None]()
        for symbol in assigned(loop.body + loop.step):
            start = values.get(symbol)
            if start and symbol in moves and (step := values[moves[symbol]]):
                op = moves[symbol][0]
                factor = 2.0**step.data if op in ("<<", ">>") else step.data * 1.0
                scale = 1 if op == "+" else np.minimum(factor**by, 1 << 31).astype(np.int64)
                data = start.data * scale if op in ("*", "<<") else start.data // scale
                data = start.data + step.data * by if op == "+" else data
                found[symbol] = Value(data, start.guessed | step.guessed)
            else:
                found[symbol] = start and doubted(start, symbol.type)
        return found

    def iterate(self, loop: ir.Loop, moves: Mapping[Symbol, Any], iteration: Grid, whole: bool) -> Grid:
        """Runs one iteration in each row, or only its test. Gives the outcome of the test."""
        sample, self._left = self.sample, {}
        sample.values.update(self.advanced(loop, moves, iteration).items())
        truth = self.truth(loop.condition)
        truth = truth if loop.tests_first else np.where(iteration == 0, YES, truth)
        sample.active = sample.active & (truth != NO)
        if whole:
            self.body(loop.body)
            sample.active = sample.active | self._left.get(ir.Continue, False)
            self.body(loop.step)
        return truth

    def probe(
        self, loop: ir.Loop, moves: Mapping[Symbol, Any], iteration: Grid, jumps: bool
    ) -> tuple[Grid, dict[int, Grid], Grid]:
        """Whether each lane would get through that iteration, what it compared, and whether it returned."""
        outer, left, gaps = self.sample, self._left, self._gaps
        self.sample, self._gaps = replace(outer, values=dict(outer.values)), {}
        with self.silence():
            truth = self.iterate(loop, moves, iteration, jumps)
        found = np.where(self.sample.active, truth, NO), self._gaps, self._left.get(ir.Return, np.False_)
        self.sample, self._left, self._gaps = outer, left, gaps
        return found

    def trips(self, loop: ir.Loop, moves: Mapping[Symbol, Any], jumps: bool) -> Grid:
        """How many iterations each lane completes."""

        def passes(iteration: Grid) -> Grid:
            return self.probe(loop, moves, iteration, jumps)[0]

        (first, before, _), (second, after, _) = (self.probe(loop, moves, np.int64(k), jumps) for k in (0, 1))
        trips = np.where(first == NO, 0, np.where(second == NO, 1, _ENDLESS))
        is_open = (first == MAYBE) | (second == MAYBE)
        # A loop most likely ends where the two sides of a comparison cross.
        for key in [key for key in before if key in after][:8]:
            if np.any(slope := before[key] - after[key]):
                crossing = np.maximum(before[key] // slope, 0).astype(np.int64)
                for candidate in (crossing, crossing + 1):
                    trips = np.where(passes(candidate) == NO, np.minimum(trips, candidate), trips)
        unsettled = (trips == _ENDLESS) & ~is_open | (trips > 1) & (passes(trips - 1) == NO)
        if unsettled.any():
            low, high = np.zeros_like(trips), np.where(unsettled, 2, 0)
            while (going := unsettled & (high < _ENDLESS) & (passes(high) != NO)).any():
                low, high = np.where(going, high, low), np.where(going, high * 8, high)
            low = np.where(high < _ENDLESS, low, high)
            while (high - low > 1).any():
                going = passes(middle := (low + high) // 2) != NO
                low, high = np.where(going, middle, low), np.where(going, high, middle)
            trips = np.where(unsettled, high, trips)
        self.is_doubtful |= bool((is_open | (trips >= _ENDLESS)).any())
        return np.where(trips >= _ENDLESS, GUESSED_TRIPS, trips)
