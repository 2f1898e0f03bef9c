"""What each thread of a team holds, in terms of the one serial thread that stands for them all."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, read
from halfconv.ir.traverse import reads, rewrite, substitution
from halfconv.ir.types import bits_of, is_floating
from halfconv.passes.lifting.numbers import Flags, Integers, Variable

UNKNOWN = 0  # The code of a value that nothing may use.
_STANDARD = ("INFINITY", "FLT_MAX", "DBL_MAX", "HUGE_VALF", "HUGE_VAL", "CUDART_INF_F", "INT_MAX", "INT_MIN")


@dataclass(frozen=True)
class Same:
    """What the serial thread gets for `expr`."""

    expr: Expr


@dataclass(frozen=True)
class Own:
    """What its members get for `expr`, each with its own lane, combined by `op` if there are several."""

    expr: Expr
    op: str | None = None


@dataclass(frozen=True)
class Share:
    """What its members have put into a variable. The serial thread's has what all of them have."""

    symbol: Symbol
    op: str  # "+", "max" or "min".
    start: Expr | None = None  # The constant from which every member's maximum or minimum began.


Source = Same | Own | Share


class Values(NamedTuple):
    """One for each of some threads, or cells of shared memory."""

    codes: Integers  # Of their sources.
    members: NDArray[np.object_]  # Sets of threads, as bits.

    @staticmethod
    def of(code: int, count: int) -> "Values":
        return Values(np.full(count, code), np.zeros(count, object))

    def at(self, places: Integers | Flags) -> "Values":
        return Values(self.codes[places], self.members[places])

    def having(self, places: Integers | Flags, values: "Values") -> "Values":
        codes, members = self.codes.copy(), self.members.copy()
        codes[places], members[places] = values
        return Values(codes, members)

    def agrees(self, other: "Values") -> Flags:
        result: Flags = (self.codes == other.codes) & (self.members == other.members)
        return result


class Sources:
    """Numbers each source, so that the values of a whole team are two arrays."""

    def __init__(self) -> None:
        self.listed: list[Source | None] = [None]
        self._codes: dict[Source, int] = {}
        self._reads: list[set[Symbol]] = [set()]

    def code(self, source: Source) -> int:
        if (code := self._codes.setdefault(source, len(self.listed))) == len(self.listed):
            self.listed.append(source)
            self._reads.append({source.symbol} if isinstance(source, Share) else reads(source.expr))
        return code

    def reading(self, symbols: Set[Symbol]) -> list[int]:
        return [code for code, used in enumerate(self._reads) if used & symbols]

    def renamed(self, code: int, old: Symbol, new: Symbol) -> int:
        source = self.listed[code]
        assert source
        if isinstance(source, Share):
            return self.code(replace(source, symbol=new))
        return self.code(replace(source, expr=rewrite(source.expr, substitution({old: new}))))


@dataclass
class State:
    values: dict[Symbol, Values] = field(default_factory=dict)  # By thread; of a shared array, by cell.
    numbers: dict[Symbol, Variable] = field(default_factory=dict)
    constants: dict[Symbol, Expr] = field(default_factory=dict)  # What the serial thread's variables hold.

    def copy(self) -> "State":
        return State(dict(self.values), dict(self.numbers), dict(self.constants))

    def present(self, codes: list[int]) -> list[int]:
        held = np.concatenate([np.zeros(1, np.int64), *(one.codes for one in self.values.values())])
        counts = np.bincount(held, minlength=max(codes, default=0) + 1)
        return [code for code in codes if counts[code]]

    def recode(self, changes: dict[int, int], sources: Sources) -> None:
        table = np.arange(len(sources.listed))
        table[list(changes)] = list(changes.values())
        self.values = {symbol: Values(table[one.codes], one.members) for symbol, one in self.values.items()}

    def matches(self, other: "State") -> bool:
        def covers(ours: Values, theirs: Values | None) -> bool:
            is_unknown = ours.codes == UNKNOWN
            return bool((is_unknown if theirs is None else is_unknown | ours.agrees(theirs)).all())

        return (
            all(covers(one, other.values.get(symbol)) for symbol, one in self.values.items())
            and self.numbers.keys() == other.numbers.keys()
            and self.constants == other.constants
        )


def joined(one: State, other: State, sources: Sources, bits: NDArray[np.object_]) -> State:
    """What holds whichever of two ways the whole team has come. `bits` has each thread's own."""

    def is_serial(state: State, symbol: Symbol) -> Flags:
        names = read(symbol), state.constants.get(symbol, read(symbol))
        return np.isin(state.values[symbol].codes, [sources.code(Same(name)) for name in names])

    def has_yet_to_start(state: State, begun: Values, symbol: Symbol) -> bool:
        """Whether `begun` has each thread's share of a fold, which holds of `state` too."""
        share, start = sources.listed[begun.codes[0]], state.constants.get(symbol)
        if not isinstance(share, Share) or share.symbol is not symbol or not is_serial(state, symbol).all():
            return False
        is_neutral = constant_of(start) == 0 if share.op == "+" else share.start in (None, start)
        return is_neutral and bool(begun.agrees(Values(np.full(len(bits), begun.codes[0]), bits)).all())

    result = State()
    for symbol in (symbol for symbol in one.values if symbol in other.values):
        ours, theirs = one.values[symbol], other.values[symbol]
        if ours is theirs or has_yet_to_start(other, ours, symbol):
            result.values[symbol] = ours
        elif has_yet_to_start(one, theirs, symbol):
            result.values[symbol] = theirs
        else:
            is_held = is_serial(one, symbol) & is_serial(other, symbol)
            rest, agree = np.where(is_held, sources.code(Same(read(symbol))), UNKNOWN), ours.agrees(theirs)
            result.values[symbol] = Values(
                np.where(agree, ours.codes, rest), np.where(agree, ours.members, 0)
            )
    result.numbers = {symbol: it for symbol, it in one.numbers.items() if other.numbers.get(symbol) is it}
    result.constants = {
        symbol: it for symbol, it in one.constants.items() if other.constants.get(symbol) == it
    }
    return result


def is_constant(expr: Expr) -> bool:
    if isinstance(expr, ir.Convert | ir.Unary):
        return is_constant(expr.operand)
    return isinstance(expr, ir.Literal)


def constant_of(expr: Expr | None) -> float | None:
    """Its value, if every build gives it that one."""
    match expr:
        case ir.Literal(value, name) if name is None or name in _STANDARD:
            return None if math.isnan(value) else value
        case ir.Unary("-", operand) if getattr(expr.type, "kind", "") != "unsigned":
            inner = constant_of(operand)
            return None if inner is None else -inner
        case ir.Convert(operand) if (inner := constant_of(operand)) is not None:
            widens = is_floating(operand.type) and bits_of(expr.type) >= bits_of(operand.type)
            return inner if inner == 0 or (is_floating(expr.type) and (widens or math.isinf(inner))) else None
    return None


def is_absorbed(constant: Expr, source: Source | None, op: str) -> bool:
    """Whether combining it with a value of that source changes nothing."""
    value = constant_of(constant)
    if op == "+":
        return value == 0
    if isinstance(source, Same):
        return source.expr == constant
    if not isinstance(source, Share) or source.op != op or source.start is None:
        return False
    start = constant_of(source.start)
    if value is None or start is None:
        return constant == source.start
    return value <= start if op == "max" else value >= start


def groups(*codes: Integers) -> Iterator[tuple[tuple[int, ...], Flags]]:
    """Each combination of codes that occurs, and where."""
    left = np.ones(len(codes[0]), bool)
    while left.any():
        first = tuple(int(one[left.argmax()]) for one in codes)
        where = np.logical_and.reduce([one == code for one, code in zip(codes, first, strict=True)])
        left &= ~where
        yield first, where
