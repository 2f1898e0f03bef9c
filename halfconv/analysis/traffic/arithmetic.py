"""C's operators on the values of a sample. None is a float that data decides."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from halfconv.analysis.traffic.sampling import Grid, Value
from halfconv.ir.nodes import COMPARE
from halfconv.ir.types import BOOL, Scalar, Type, bits_of, is_floating, is_integer

NO, MAYBE, YES = np.int8(0), np.int8(1), np.int8(2)


def _quotient(a: Grid, b: Grid) -> Grid:
    return a // b if np.min(a) >= 0 and np.min(b) >= 0 else (a - np.fmod(a, b)) // b


_OPERATIONS: dict[tuple[str, int], Callable[..., Any]] = {
    ("+", 1): operator.pos,
    ("-", 1): operator.neg,
    ("abs", 1): np.abs,
    ("floor", 1): np.floor,
    ("ceil", 1): np.ceil,
    ("sqrt", 1): np.sqrt,
    ("+", 2): operator.add,
    ("-", 2): operator.sub,
    ("*", 2): operator.mul,
    ("mul", 2): operator.mul,
    ("/", 2): operator.truediv,
    ("min", 2): np.minimum,
    ("max", 2): np.maximum,
}
_ON_INTEGERS: dict[tuple[str, int], Callable[..., Any]] = _OPERATIONS | {
    ("~", 1): operator.invert,
    ("/", 2): _quotient,
    ("%", 2): np.fmod,
    ("<<", 2): operator.lshift,
    (">>", 2): operator.rshift,
    ("&", 2): operator.and_,
    ("|", 2): operator.or_,
    ("^", 2): operator.xor,
}


def constant(number: float, type_: Type) -> Value:
    if type_ == BOOL:
        return Value(YES if number else NO)
    if is_floating(type_):
        return Value(np.float64(number))
    return Value(np.int64((int(number) + (1 << 63)) % (1 << 64) - (1 << 63)))


def any_guessed(*values: Value) -> Grid:
    return reduce(operator.or_, (value.guessed for value in values), False)


def operate(op: str | None, values: list[Value], type_: Type) -> Value | None:
    function = (_ON_INTEGERS if is_integer(type_) else _OPERATIONS).get((op or "", len(values)))
    if function is None or not (is_integer(type_) or is_floating(type_)):
        return None
    data = function(*(value.data for value in values))
    wraps = isinstance(type_, Scalar) and type_.kind == "unsigned"
    return Value(_wrapped(data, type_) if wraps else data, any_guessed(*values))


def compare(op: str, left: Value, right: Value, type_: Type) -> Value:
    a, b = left.data, right.data
    if isinstance(type_, Scalar) and (type_.kind, type_.bits) == ("unsigned", 64):
        a, b = a.astype(np.uint64), b.astype(np.uint64)
    truth, guessed = COMPARE[op](a, b).astype(np.int8) * YES, any_guessed(left, right)
    if type_ == BOOL:
        guessed = (a == MAYBE) | (b == MAYBE)
    return Value(truth if guessed is False else np.where(guessed, MAYBE, truth))


def convert(value: Value, old: Type, new: Type) -> Value:
    if old == new:
        return value
    if new == BOOL:
        return compare("!=", value, constant(0, old), old)
    data, guessed = (value.data > NO, value.data == MAYBE) if old == BOOL else (value.data, value.guessed)
    if is_floating(new):
        return Value(data.astype(np.float32 if bits_of(new) < 64 else np.float64), guessed)
    return Value(_wrapped(data.astype(np.int64, copy=False), new), guessed)


def choose(where: Grid, chosen: Value, other: Value) -> Value:
    is_sure = chosen.guessed is False and other.guessed is False
    guessed = False if is_sure else np.where(where, chosen.guessed, other.guessed)
    return Value(np.where(where, chosen.data, other.data), guessed)


def _wrapped(data: Grid, type_: Type) -> Grid:
    if not isinstance(type_, Scalar) or type_.bits == 64:
        return data
    low, high = type_.limits
    return ((data - low) & (high - low)) + low if low else data & high


def doubted(value: Value, type_: Type) -> Value | None:
    return Value(MAYBE) if type_ == BOOL else None if is_floating(type_) else Value(value.data, True)
