"""The integers that a thread's place in its team decides, for a team of one size."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import COMPARE, Expr, Symbol
from halfconv.ir.traverse import operands
from halfconv.ir.types import BOOL, Scalar, is_floating

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

_LARGEST = 1 << 32
_OPERATIONS: dict[tuple[str | None, int], Callable[..., Any]] = {
    ("+", 1): operator.pos,
    ("-", 1): operator.neg,
    ("~", 1): operator.invert,
    ("!", 1): np.logical_not,
    ("+", 2): operator.add,
    ("-", 2): operator.sub,
    ("*", 2): operator.mul,
    ("/", 2): lambda a, b: (a - np.fmod(a, b)) // b,
    ("%", 2): np.fmod,
    ("<<", 2): operator.lshift,
    (">>", 2): operator.rshift,
    ("&", 2): operator.and_,
    ("|", 2): operator.or_,
    ("^", 2): operator.xor,
    ("&&", 2): np.logical_and,
    ("||", 2): np.logical_or,
    **{(op, 2): test for op, test in COMPARE.items()},
    ("min", 2): np.minimum,
    ("max", 2): np.maximum,
}


class Known(NamedTuple):
    numbers: Integers  # One for each thread that was asked about.
    rests_on: frozenset[ir.Literal] = frozenset()  # The named constants that went into them.


class Variable(NamedTuple):
    known: Known  # For the whole team.
    is_set: Flags


def known(expr: Expr, threads: Integers, variables: Mapping[Symbol, Variable]) -> Known | None:
    """None unless it is known in each of `threads`."""
    if not isinstance(expr.type, Scalar) or is_floating(expr.type):
        return None
    match expr:
        case ir.Literal(value, name) if abs(value) <= _LARGEST:
            return Known(np.full(len(threads), int(value)), frozenset([expr] if name else []))
        case ir.Read(symbol) if (one := variables.get(symbol)) and one.is_set[threads].all():
            return Known(one.known.numbers[threads], one.known.rests_on)
        case ir.Unary() | ir.Binary() | ir.Select() | ir.Convert() | ir.Call(function=None):
            parts = []
            for operand in operands(expr):
                if (part := known(operand, threads, variables)) is None:
                    return None
                parts.append(part)
            numbers = _result(expr, expr.type, [part.numbers for part in parts])
            rests_on = frozenset[ir.Literal]().union(*(part.rests_on for part in parts))
            return None if numbers is None else Known(numbers, rests_on)
    return None


def _result(expr: Expr, type_: Scalar, parts: list[Integers]) -> Integers | None:
    op = getattr(expr, "op", None)
    if isinstance(expr, ir.Select):
        return np.where(parts[0], parts[1], parts[2])
    if isinstance(expr, ir.Convert):
        result = parts[0] != 0 if type_ == BOOL else parts[0]
    elif (op, len(parts)) in _OPERATIONS and _is_defined(op, parts):
        result = _OPERATIONS[op, len(parts)](*parts)
    else:
        return None
    numbers: Integers = np.asarray(result, np.int64)
    low, high = type_.limits
    if type_.kind == "unsigned" and type_.bits < 64:
        return numbers & high
    fits = numbers.min() >= max(low, -_LARGEST) and numbers.max() <= min(high, _LARGEST)
    return numbers if fits else None


def _is_defined(op: str | None, parts: list[Integers]) -> bool:
    if op in ("/", "%"):
        return bool(parts[1].all())
    if op in ("<<", ">>"):
        return bool(parts[1].min() >= 0 and parts[1].max() < 31)
    return op != "*" or int(abs(parts[0]).max()) * int(abs(parts[1]).max()) < 1 << 62
