"""How an error in each value reaches each store, summed over all the ways there."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from halfconv.analysis.errors.ranges import ZERO, Accumulation, Ranges
from halfconv.analysis.intervals import Interval
from halfconv.analysis.sensitivity import Gain, Sensitivity, is_sum
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt
from halfconv.ir.traverse import operands
from halfconv.ir.types import is_floating, is_integer

ELSEWHERE = 0  # Stands for every use but a store to a narrowed buffer.
_STEEP = ("/", "fdivide", "sqrt", "rsqrt", "log", "log2", "log10")  # In their last operand, near zero.
_COPIES = ir.Read | ir.Select | ir.Unary

Reach = dict[int, Gain]  # By the `id` of what a store takes. Both gains are to that result's relative error.


class Headroom(NamedTuple):
    """How much smaller than their ranges allow the values may be against which underflow is judged."""

    results: float
    terms: float  # Those of a sum, which may be many.
    largest: float  # A range beyond this counts as this, but for `terms`.


def _is_square(expr: Expr) -> bool:
    return isinstance(expr, ir.Binary) and expr.op == "*" and expr.left == expr.right


def _through_square(step: Gain, onward: Gain) -> Gain:
    """A small root makes little absolute error in its square, and a large one little relative error."""
    gain, either = step * onward, math.sqrt((onward * Gain(onward.relative, 1)).absolute)
    return Gain(min(gain.absolute, either), gain.relative)


class Gains(Sensitivity):
    def __init__(
        self,
        ranges: Ranges,
        is_data: Callable[[Expr], bool],
        is_output: Callable[[Stmt], bool],
        headroom: Headroom,
    ) -> None:
        super().__init__(ranges.flow, is_data, is_output)
        self.ranges, self._headroom = ranges, headroom
        self.reach: dict[int, Reach] = {}
        self._carried = {id(one.summand.carried) for one in ranges.sums.values()}
        deviations = (one for one in self.flow.nodes.values() if self._is_deviation(one))
        centres = (ranges.averages.get(id(ranges.source(operands(one)[1]))) for one in deviations)
        self.means = {id(total.update.value) for total in centres if total}  # Sums that data is centred by.
        for expr in reversed(self.flow.nodes.values()):
            if is_floating(expr.type):
                self.reach[id(expr)] = self._reach(expr)

    def is_stored_value(self, expr: Expr) -> bool:
        return self.is_data(self.ranges.source(expr))

    @cached_property
    def overshoots(self) -> dict[int, int]:
        """How many terms each sum holds, if later ones may cancel them all, as an edge filter's do."""
        flow, counts = self.flow, dict[int, int]()

        def addends(expr: Expr) -> list[Expr]:
            parts = flow.float_inputs(expr) if is_sum(expr) or isinstance(expr, _COPIES) else []
            return parts[2:] if isinstance(expr, ir.Call) else parts

        for key, expr in flow.nodes.items():
            held = [counts.get(id(part), 1) for part in addends(expr)]
            count = sum(held) + isinstance(expr, ir.Call) if is_sum(expr) else max(held, default=1)
            counts[key] = 0 if flow.range(expr) == ZERO else count
        cancelling = (one for one in flow.nodes.values() if is_sum(one) and self._may_cancel(one))
        terms = flow.closure((part for one in cancelling for part in addends(one)), addends)
        return {id(one): counts[id(one)] for one in terms if is_sum(one) and counts[id(one)] > 1}

    def _per_absolute_error(self, result: Interval) -> float:
        return (
            self._headroom.results / min(result.greatest, self._headroom.largest)
            if result.greatest
            else math.inf
        )

    def _reach(self, expr: Expr) -> Reach:
        known, total = self.flow.range(expr), self.ranges.sums.get(id(expr))
        ways: list[tuple[int, Gain]] = []
        for stmt in self.flow.statements[id(expr)]:
            if self.is_output(stmt):
                ways.append((id(expr), Gain(self._per_absolute_error(known), 1)))
            elif not isinstance(stmt, ir.Declare | ir.Assign):
                ways.append((ELSEWHERE, Gain()))
        for user in self.flow.users(expr):
            if total and id(user) in self._carried:
                continue  # What reads the sum after its loop is a user too.
            # A user that is not yet known is no float, or is in the next trip of a loop.
            step, onward = self._step(expr, user), self.reach.get(id(user), {ELSEWHERE: Gain()})
            through = _through_square if _is_square(user) else Gain.__mul__
            ways += ((store, through(step, gain)) for store, gain in onward.items())
        reach: Reach = {}
        for store, gain in ways:
            reach[store] = reach.get(store, Gain(0, 0)) + gain
        if total:
            return {store: self._for_terms(total, gain) for store, gain in reach.items()}
        if known.least:
            return {
                key: Gain(min(one.absolute, one.relative / known.least), one.relative)
                for key, one in reach.items()
            }
        return reach

    def _for_terms(self, total: Accumulation, of_sum: Gain) -> Gain:
        """However many they are, the terms must stand clear of underflow themselves."""
        term = self.ranges.term(total)
        among_many = self._headroom.terms / term.greatest if term.greatest else math.inf
        absolute = max(of_sum.absolute, self._per_absolute_error(term), among_many)
        absolute = math.inf if self._is_normalised(total) else absolute
        return Gain(absolute, math.inf if self._is_written_to_cancel(total) else of_sum.relative)

    def _is_normalised(self, total: Accumulation) -> bool:
        """Whether a tiny sum may give a large result. What its terms lose then grows with their number."""

        def onward(expr: Expr) -> list[Expr]:
            return [user for user in self.flow.float_users(expr) if id(user) not in self.ranges.averages]

        after = self.flow.closure([total.update.value], onward)
        keys = set(map(id, after))
        return any(getattr(one, "op", None) in _STEEP and id(operands(one)[-1]) in keys for one in after)

    def _is_written_to_cancel(self, total: Accumulation) -> bool:
        signs: set[int] = set()
        for part in self.flow.inputs(total.summand.carried):
            if other := self.ranges.sums.get(id(part)):
                signs |= self._weights_of_term(other)
            elif self.flow.range(part) != ZERO:
                signs |= self._weights(part)
        term = self.ranges.term(total)
        is_chance = any(map(self._scales_with_data, total.summand.factors))
        is_chance = is_chance and not self._sums_to_nothing(total.summand.factors)
        return len(signs) > 1 or not (is_chance or term.low >= 0 or term.high <= 0)

    def _sums_to_nothing(self, factors: Sequence[Expr]) -> bool:
        """Deviations from a mean do, however the data was rounded, and so may their odd powers."""

        def is_odd(factor: Expr) -> bool:
            factor = self.ranges.source(factor)
            parts, op = operands(factor), getattr(factor, "op", None)
            if self._is_deviation(factor):
                return id(self.ranges.source(parts[1])) in self.ranges.averages
            if op in ("*", "/"):
                return self._sums_to_nothing(parts)
            return op in ("+", "-") and any(map(is_odd, parts))

        return sum(map(is_odd, factors)) % 2 == 1

    def _weights_of_term(self, total: Accumulation) -> set[int]:
        term, signs = self.ranges.term(total), {-1 if total.summand.is_subtracted else 1}
        if term.low >= 0 or term.high <= 0:
            return {1 if term.low >= 0 else -1}
        for factor in total.summand.factors:
            signs = {one * other for one in signs for other in self._weights(factor)}
        return signs

    def _is_deviation(self, expr: Expr) -> bool:
        """A stored value less another or less an average, which is as good as data."""
        if not isinstance(expr, ir.Binary) or expr.op != "-" or not self.is_stored_value(expr.left):
            return False
        return self.is_stored_value(expr.right) or id(self.ranges.source(expr.right)) in self.ranges.averages

    def _weights(self, expr: Expr) -> frozenset[int]:
        known = self.flow.range(expr)
        return (
            frozenset([1])
            if known.low < 0 < known.high and self._is_deviation(expr)
            else super()._weights(expr)
        )

    def _scales_with_data(self, expr: Expr) -> bool:
        if total := self.ranges.sums.get(id(expr)):
            if id(expr) not in self._scales:
                self._scales[id(expr)] = False
                self._scales[id(expr)] = any(map(self._scales_with_data, total.summand.factors))
            return self._scales[id(expr)]
        return self.flow.range(expr) == ZERO or super()._scales_with_data(expr)

    def _term_gain(self, term: list[Expr], total: Expr) -> float:
        if id(total) in self.ranges.sums:
            return math.inf if id(term[0]) in self._carried else 1
        gain = super()._term_gain(term, total)
        return min(gain, 1) if self._signs_agree(total) else gain

    def _step(self, source: Expr, user: Expr) -> Gain:
        if total := self.ranges.averages.get(id(user)):
            # Rounding a mean moves a deviation from it no more than storage does, and leaves that of equal
            # values zero. Rounding its terms would not.
            factors = total.summand.factors
            is_plain = len(factors) == 1 and self.is_stored_value(factors[0])
            is_safe = is_plain or id(total.update.value) not in self.means
            return Gain(1, 1) if is_safe and source is operands(user)[0] else Gain()
        if isinstance(user, ir.Binary) and user.op == "/" and source is user.left:
            divisor = self.ranges.source(user.right)
            if isinstance(divisor, ir.Convert) and is_integer(divisor.operand.type):
                return Gain(min(self.flow.range(divisor).reciprocal.greatest, 1), 1)
        return super()._step(source, user)
