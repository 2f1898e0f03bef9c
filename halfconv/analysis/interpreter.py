"""Works out a kernel's addresses for a sample of its warps, all at once.

A loop's body runs once, on rows that each stand for some of its iterations. Memory has no contents: a loaded
integer is a guess, and a branch on data is taken both ways.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.arithmetic import MAYBE, NO, YES, choose, compare, constant, convert, operate
from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.inductions import scalings_of, steps_of
from halfconv.analysis.relations import Setting
from halfconv.analysis.sampling import Grid, Sample, Value, iterations_of, scrambled
from halfconv.ir import nodes as ir
from halfconv.ir.inline import expand, is_small
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol
from halfconv.ir.traverse import assigned, contains, find, operands, reads
from halfconv.ir.types import BOOL, LONG, Array, Pointer, Type, count_of, element_of, is_floating, is_index

GUESSED_TRIPS = 16
GUESSED_RANGE = 4096  # Of an integer that data decides.
_ENDLESS = 1 << 40
_BUFFER_BITS = 44  # Each buffer has its own range of addresses.
# A launch is taken to have the buffers and values that the generated code hopes for.
_HOPED = {"fits": YES, "apart": YES, "apart_or_same": YES, "between": NO, "overlap": NO}


class Interpreter:
    """`observe` is told of each access, with its address, and of each barrier and warp operation."""

    def __init__(
        self,
        buffers: Buffers,
        setting: Setting,
        sizes: Mapping[str, int],
        sample: Sample,
        most_rows: int,
        observe: Callable[["Interpreter", Node, Value | None], None],
    ) -> None:
        self.buffers, self.setting, self.sizes, self.sample = buffers, setting, sizes, sample
        self.most_rows, self.observe = most_rows, observe
        self.is_doubtful = False  # Whether a guess decides that this code runs, or how often.
        self.warps: float | None = None  # How many entered the outermost loop around this code.
        self._is_unsure = False  # Within a branch on data.
        self._is_silent = False
        self._gaps: dict[int, Grid] = {}  # While silent: the left side of each comparison, less the right.
        self._left: dict[type, Grid] = {}  # The lanes that took each kind of jump.
        self._starts: dict[Symbol, int] = {}

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        sample = self.sample
        match stmt:
            case ir.Declare(symbol, value):
                result = value and self.value(value)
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
                for side, excluded in ((then, NO), (otherwise, YES)):
                    with self.where(truth, excluded) as is_reached:
                        self.body(side if is_reached else ())
                        survivors |= sample.active
                sample.active = survivors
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

    @property
    def is_guessing(self) -> bool:
        return self.is_doubtful or self._is_unsure

    def assign(self, symbol: Symbol, new: Value | None) -> None:
        old = self.sample.values.get(symbol)
        if new and self._is_unsure:
            new = _doubted(new, symbol.type)
        is_whole = not old or not new or self.sample.active.all()
        self.sample.values[symbol] = new if is_whole else old and new and choose(self.sample.active, new, old)

    @contextmanager
    def where(self, truth: Grid, excluded: Grid) -> Iterator[bool]:
        sample, active, was_unsure = self.sample, self.sample.active, self._is_unsure
        sample.active = active & (truth != excluded)
        self._is_unsure |= bool((active & (truth == MAYBE)).any())
        yield bool(sample.active.any())
        sample.active, self._is_unsure = active, was_unsure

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
            rows, iterations, weights = iterations_of(outer.weights, reach.max(axis=1), self.most_rows)
            self.warps = warps or float(outer.weights[reach.any(axis=1)].sum())
            self.sample = outer.take(rows, weights, {*reads(loop), *moves, *moves.values()})
            self.sample.active = iterations[:, None] < reach[rows]
            self.iterate(loop, moves, iterations[:, None], whole=True)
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
        return moves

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
                found[symbol] = start and _doubted(start, symbol.type)
        return found

    def iterate(self, loop: ir.Loop, moves: Mapping[Symbol, Any], iteration: Grid, whole: bool) -> Grid:
        """Runs one iteration in each row, or only its test. Gives the outcome of the test."""
        sample, self._left = self.sample, {}
        sample.values.update(self.advanced(loop, moves, iteration).items())
        sample.values["iteration", id(loop)] = Value(iteration)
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

    @contextmanager
    def silence(self) -> Iterator[None]:
        was_silent, self._is_silent = self._is_silent, True
        yield
        self._is_silent = was_silent

    def stride(self, pointer: Expr) -> int:
        """The bytes from one of its elements to the next."""
        sizes = (
            self.sizes[buffer.name]
            for buffer in self.buffers.of(pointer)
            if buffer.name in self.sizes and element_bytes(buffer.type) == element_bytes(pointer.type)
        )
        return min(sizes, default=element_bytes(pointer.type)) * count_of(element_of(pointer.type))

    def address(self, base: Expr, index: Expr, sign: int = 1) -> Value:
        start, offset = self.number(base), self.number(index)
        return Value(start.data + offset.data * (sign * self.stride(base)), start.guessed | offset.guessed)

    def access(self, node: Node, base: Expr, index: Expr) -> Value:
        if not is_address(base):
            self.value(base)
            return self.number(index)
        address = self.address(base, index)
        if not self._is_silent and self.sample.active.any():
            self.observe(self, node, address)
        return address

    def guess(self, type_: Type, inputs: list[Value | None], ends: tuple[int, int] | None = None) -> Any:
        """It is the same in lanes whose inputs are."""
        if not is_index(type_):
            return Value(MAYBE) if type_ == BOOL else None
        shape, (low, high) = self.sample.active.shape, ends or (0, GUESSED_RANGE - 1)
        seeds = [one.data if one else np.arange(shape[0] * shape[1]).reshape(shape) for one in inputs]
        data = (low + scrambled(sum(seeds, np.int64(0))) * min(high - low + 1, 1 << 31)).astype(np.int64)
        return Value(data << 16 if isinstance(type_, Pointer) else data, True)

    def number(self, expr: Expr) -> Value:
        value: Value = self.value(expr) or self.guess(LONG, [None])
        return convert(value, BOOL, LONG) if expr.type == BOOL else value

    def truth(self, expr: Expr) -> Grid:
        value = self.value(expr)
        return convert(value, expr.type, BOOL).data if value else MAYBE

    def value(self, expr: Expr) -> Value | None:
        found: Value | None = None
        match expr:
            case ir.Literal(number):
                return constant(number, expr.type)
            case ir.Read(symbol):
                return self.variable(symbol)
            case ir.Coordinate(name, ir.ALL_AXES):
                x, y, z = (self.number(ir.coordinate(name, axis)).data for axis in "xyz")
                width, height, _ = self.setting.block
                return Value(x + width * (y + height * z) if name == "threadIdx" else x * y * z)
            case ir.Coordinate(name, axis):
                return self.sample.values[name, axis]
            case ir.Load(base, index):
                ranges = (self.setting.contents.get(buffer.name) for buffer in self.buffers.of(base))
                found = self.guess(
                    expr.type, [self.access(expr, base, index)], min(filter(None, ranges), default=None)
                )
                return found
            case ir.Row(base, index):
                return self.address(base, index)
            case ir.Binary("+" | "-" as op, base, index) if is_address(expr):
                return self.address(base, index, 1 if op == "+" else -1)
            case ir.Member(base, index, _, offset):
                start = self.address(base, index)
                return replace(start, data=start.data + offset)
            case ir.Unary("!", operand):
                return Value(YES - self.truth(operand))
            case ir.Binary("&&" | "||" as op, left, right):
                first = self.truth(left)
                with self.where(first, NO if op == "&&" else YES):
                    return_value = (np.minimum if op == "&&" else np.maximum)(first, self.truth(right))
                return Value(return_value)
            case ir.Select(condition, chosen, other):
                truth = self.truth(condition)
                with self.where(truth, NO):
                    a = self.value(chosen)
                with self.where(truth, YES):
                    b = self.value(other)
                found = a and b and choose(truth != NO, a, b)
                return (
                    found and choose(truth == MAYBE, _doubted(found, expr.type), found)
                    if np.any(truth == MAYBE)
                    else found
                )
            case ir.Helper(name) if name in _HOPED:
                return Value(_HOPED[name])
            case ir.Helper("whenever" | "refreshed", (first_argument, *_)):
                return self.value(first_argument)
            case ir.Call(_, arguments, _, ir.Function() as function) if _is_worth_following(function):
                work, result = expand(function, arguments)
                self.body(work)
                return result and self.value(result)
        return self.computed(expr, [self.value(operand) for operand in operands(expr)])

    def computed(self, expr: Expr, inputs: list[Value | None]) -> Value | None:
        known, found = [one for one in inputs if one], None
        if isinstance(expr, ir.Collective) and not self._is_silent:
            self.observe(self, expr, None)
        elif len(known) == len(inputs):
            match expr:
                case ir.Convert(operand) if (
                    is_index(expr.type) or is_floating(expr.type) or expr.type == BOOL
                ):
                    found = convert(known[0], operand.type, expr.type)
                case ir.Binary(op, left) if op in ir.COMPARISONS:
                    found = compare(op, known[0], known[1], left.type)
                    if self._is_silent:
                        self._gaps[id(expr)] = known[0].data - known[1].data
                case ir.Binary("-", left) if is_address(left):
                    found = Value((known[0].data - known[1].data) // self.stride(left), known[0].guessed)
                case ir.Binary(op) | ir.Unary(op) | ir.Call(_, _, str(op)):
                    found = operate(op, known, expr.type)
        return found or self.guess(expr.type, inputs)

    def variable(self, symbol: Symbol) -> Value | None:
        if value := self.sample.values.get(symbol):
            return value
        if isinstance(symbol.type, Array) or (isinstance(symbol.type, Pointer) and symbol.space != "local"):
            return constant(self._starts.setdefault(symbol, len(self._starts) + 1) << _BUFFER_BITS, LONG)
        if symbol.space != "local" and symbol.name in self.setting.values:
            return constant(self.setting.values[symbol.name], symbol.type)
        guessed: Value | None = self.guess(symbol.type, [None] if symbol.space == "local" else [])
        return guessed


def _doubted(value: Value, type_: Type) -> Any:
    return Value(MAYBE) if type_ == BOOL else None if is_floating(type_) else Value(value.data, True)


def _is_worth_following(function: ir.Function) -> bool:
    steers = is_index(function.result) or function.result == BOOL
    return steers and is_small(function) and not contains(function.body, ir.Loop)
