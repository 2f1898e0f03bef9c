"""Works out expressions for a sample of warps, all at once.

Memory has no contents: a loaded integer is a guess, and a choice that data makes goes both ways.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.relations import Setting
from halfconv.analysis.traffic.arithmetic import (
    MAYBE,
    NO,
    YES,
    choose,
    compare,
    constant,
    convert,
    doubted,
    operate,
)
from halfconv.analysis.traffic.sampling import Grid, Sample, Value, scrambled
from halfconv.ir import nodes as ir
from halfconv.ir.inline import expand, is_small
from halfconv.ir.nodes import Body, Expr, Node, Symbol
from halfconv.ir.traverse import contains, operands
from halfconv.ir.types import BOOL, LONG, Array, Pointer, Type, count_of, element_of, is_floating, is_index

GUESSED_RANGE = 4096  # Of an integer that data decides.
_BUFFER_BITS = 44  # Each buffer has its own range of addresses.


class Evaluator:
    """`observe` is told of each access, with its address, and of each barrier and warp operation."""

    def __init__(
        self,
        buffers: Buffers,
        setting: Setting,
        sizes: Mapping[str, int],
        sample: Sample,
        most_rows: int,
        observe: Callable[[Any, Node, Value | None], None],
    ) -> None:
        self.buffers, self.setting, self.sizes, self.sample = buffers, setting, sizes, sample
        self.most_rows, self.observe = most_rows, observe
        self.is_doubtful = False  # Whether a guess decides that this code runs, or how often.
        self.warps: float | None = None  # How many entered the outermost loop around this code.
        self._is_unsure = False  # Within a branch on data.
        self._is_silent = False
        self._gaps: dict[int, Grid] = {}  # While silent: the left side of each comparison, less the right.
        self._left: dict[type, Grid] = {}  # The lanes that took each kind of jump.
        self.enclosing: Grid = sample.active  # The lanes that came to the innermost `if`.
        self._starts: dict[Symbol, int] = {}

    def body(self, body: Body) -> None:
        raise NotImplementedError

    @property
    def is_guessing(self) -> bool:
        return self.is_doubtful or self._is_unsure

    @contextmanager
    def where(self, truth: Grid, excluded: Grid) -> Iterator[bool]:
        sample, active, was_unsure = self.sample, self.sample.active, self._is_unsure
        sample.active = active & (truth != excluded)
        self._is_unsure |= bool((active & (truth == MAYBE)).any())
        yield bool(sample.active.any())
        sample.active, self._is_unsure = active, was_unsure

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

    def guess(
        self, type_: Type, inputs: list[Value | None], ends: tuple[int, int] | None = None
    ) -> Value | None:
        """It is the same in lanes whose inputs are."""
        if not is_index(type_):
            return Value(MAYBE) if type_ == BOOL else None
        shape, (low, high) = self.sample.active.shape, ends or (0, GUESSED_RANGE - 1)
        seeds = [one.data if one else np.arange(shape[0] * shape[1]).reshape(shape) for one in inputs]
        data = (float(low) + scrambled(sum(seeds, np.int64(0))) * min(high - low + 1, 1 << 31)).astype(
            np.int64
        )
        return Value(data << 16 if isinstance(type_, Pointer) else data, True)

    def number(self, expr: Expr) -> Value:
        value = self.value(expr) or self.guess(LONG, [None])
        assert value
        return convert(value, BOOL, LONG) if expr.type == BOOL else value

    def truth(self, expr: Expr) -> Grid:
        value = self.value(expr)
        return convert(value, expr.type, BOOL).data if value else MAYBE

    def value(self, expr: Expr) -> Value | None:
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
                ends = min(filter(None, ranges), default=None)
                return self.guess(expr.type, [self.access(expr, base, index)], ends)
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
                    both = (np.minimum if op == "&&" else np.maximum)(first, self.truth(right))
                return Value(both)
            case ir.Select(condition, chosen, other):
                truth = self.truth(condition)
                with self.where(truth, NO):
                    a = self.value(chosen)
                with self.where(truth, YES):
                    b = self.value(other)
                if not (found := a and b and choose(truth != NO, a, b)) or not np.any(truth == MAYBE):
                    return found
                return (unsure := doubted(found, expr.type)) and choose(truth == MAYBE, unsure, found)
            case ir.Helper("fits"):  # A launch is taken to have values that the format can hold.
                return Value(YES)
            case ir.Helper("between" | "overlap" | "apart" | "apart_or_same"):
                return Value(self.aliasing(expr).astype(np.int8) * YES)
            case ir.Helper("trusted", (address,)):  # A guessed index still shows the factors around it.
                return Value(self.number(address).data)
            case ir.Helper("whenever" | "refreshed", arguments):
                first_value, *_ = map(self.value, arguments)
                return first_value
            case ir.Call(_, arguments, _, ir.Function() as function) if _is_worth_following(function):
                work, result = expand(function, arguments)
                self.body(work)
                return self.value(result) if result else None
        return self.computed(expr, [self.value(operand) for operand in operands(expr)])

    def aliasing(self, test: ir.Helper) -> Grid:
        """The outcome of a test in generated code. Two buffers are never taken to overlap."""
        first, *others = (self.number(argument).data for argument in test.arguments)
        if test.name in ("between", "overlap"):
            end, *ends = (first, *others) if test.name == "between" else others
            starts_before = np.minimum(first, end) <= np.maximum(*ends)
            return starts_before & (np.minimum(*ends) <= np.maximum(first, end))
        gap = abs(others[0] - others[1])
        return (gap >= first * self.stride(test.arguments[1])) | ((gap == 0) & (test.name != "apart"))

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
        return self.guess(symbol.type, [None] if symbol.space == "local" else [])


def _is_worth_following(function: ir.Function) -> bool:
    steers = is_index(function.result) or function.result == BOOL
    return steers and is_small(function) and not contains(function.body, ir.Loop)
