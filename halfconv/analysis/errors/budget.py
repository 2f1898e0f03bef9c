"""Spends a share of the tolerance on roundings, the cheapest first.

Intervals prove that a value cannot overflow, and bound what its underflow can do. Its rounding is weighed by
its gain to each store, and separate roundings add as independent errors do, by their squares.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from halfconv.analysis.errors.gains import Gains, Headroom
from halfconv.analysis.errors.ranges import Accumulation, Ranges
from halfconv.analysis.errors.samples import Samples
from halfconv.analysis.errors.trace import Trace
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.intervals import Interval
from halfconv.analysis.sensitivity import is_sum
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import find, operands, walk
from halfconv.ir.types import FLOAT, HALF, is_floating, is_integer

SHARE, FAST_SHARE = 1 / 3, 0.6  # Of the tolerance. They leave storage 94% and 80% of it.
HEADROOM, FAST_HEADROOM = Headroom(2**12, 2**24, 1), Headroom(2**8, 2**8, 16)
ROUNDING, WORST_ROUNDING, UNDERFLOW = 2.0**-12, 2.0**-11, 2.0**-25
GREATEST = LIMITS[HALF].greatest / 2  # Leaves room for the errors themselves.
TERMS = (32, 16, 8, 4)
EXACT_TERMS = 4  # So many equal values add up exactly, so that a constant row has no deviation.
MOST_NODES = 3000

# The typical errors of the functions that only `--fast-math` has in half. They are absolute.
APPROXIMATE = {"tanh": 2.5e-4, "normcdf": 4e-4}
_EXACT = ("abs", "min", "max", "fma")  # Other functions count as two roundings.

Errors = dict[int, float]  # Relative, in each store.
Partial = tuple[int, tuple[int, ...]]  # See `Assign.half_terms` and `Assign.half_scales`.


@dataclass(frozen=True)
class Allowance:
    """Expressions are given by `id`."""

    values: set[int] = field(default_factory=set)  # They may be computed in half, or rounded to it.
    terms: dict[int, Partial] = field(default_factory=dict)  # For the new value of a sum.
    assumes: tuple[str, ...] = ()  # What must hold of the macros that set a trip count.


@dataclass(frozen=True)
class Kernel:
    """What the budget needs to be told of a kernel's expressions and statements."""

    is_data: Callable[[Expr], bool]  # A load from a narrowed buffer.
    is_output: Callable[[Stmt], bool]  # A store to one.
    is_exact: Callable[[Expr], bool]
    is_barred: Callable[[Expr], bool]


def allowance(
    function: Function, declared: Mapping[Symbol, Interval], kernel: Kernel, tolerance: float, fast_math: bool
) -> Allowance:
    if not declared or sum(1 for _ in walk(function.body)) > MOST_NODES:
        return Allowance()
    return _Budget(function, declared, kernel, tolerance, fast_math).spend()


class _Budget:
    def __init__(
        self,
        function: Function,
        declared: Mapping[Symbol, Interval],
        kernel: Kernel,
        tolerance: float,
        fast_math: bool,
    ) -> None:
        self.kernel, self.tolerance, self.fast_math = kernel, tolerance, fast_math
        self.trace = trace = Trace(function)
        self.ranges = Ranges(trace.function, declared)
        self.flow = flow = self.ranges.flow
        outputs = {id(stmt.value) for stmt in find(function.body, ir.Store) if kernel.is_output(stmt)}
        self.gains = Gains(
            self.ranges,
            lambda copy: id(copy) in trace.original and kernel.is_data(trace.original[id(copy)]),
            lambda stmt: isinstance(stmt, ir.Store) and id(trace.original[id(stmt.value)]) in outputs,
            FAST_HEADROOM if fast_math else HEADROOM,
        )
        self._samples, self._sampled = Samples(self.ranges), dict[int, dict[int, tuple[float, float]]]()
        self._spent, self._spent_at_worst = defaultdict[int, float](float), defaultdict[int, float](float)
        # With no range for an input, nothing says how small what is made from it may be.
        unknown = (one for one in flow.nodes.values() if self._is_undeclared(one))
        self._undeclared = set(map(id, flow.closure(unknown, flow.float_users)))
        fresh = [*trace.walked, *(update.value for update in trace.updates)]
        self._differs_by_trip = set(map(id, flow.closure(fresh, flow.float_users)))
        updates = [update.value for update in trace.updates]
        self._after = set(map(id, flow.closure(updates, flow.float_users)))
        self._before = set(map(id, flow.closure(updates, flow.float_inputs)))

    def spend(self) -> Allowance:
        originals = (self.trace.original[id(copies[0])] for copies in self.trace.copies.values())
        offers = [(one, self._errors(one)) for one in originals if self._is_candidate(one)]
        offers.sort(key=lambda offer: max(offer[1].values(), default=0))
        # A product is seldom rounded apart from the sum that takes it, so it gets what is left.
        values = {id(one) for one, errors in offers if not self._is_fused(one) and self._pay(one, errors)}
        terms = self._terms()
        values |= {id(one) for one, errors in offers if self._is_fused(one) and self._pay(one, errors)}
        copies = {id(copy) for key in (*values, *terms) for copy in self.trace.copies[key]}
        assumes = self.trace.assumes if copies & (self._before | self._after) else []
        return Allowance(values | self._variables(values), terms, tuple(assumes))

    def _is_undeclared(self, expr: Expr) -> bool:
        is_input = isinstance(expr, ir.Load | ir.Foreign) or self._is_argument(expr)
        return is_input and is_floating(expr.type) and self.flow.range(expr).greatest == math.inf

    def _is_argument(self, copy: Expr) -> bool:
        return isinstance(copy, ir.Read) and not self.flow.is_set_in_body(copy)

    def _may_stall(self, copy: Expr) -> bool:
        """Whether it is a step of a recurrence, other than the `p * t + c` of a polynomial with a stored `t`.

        There, storage has put an error in `t` that grows as fast as any stall.
        """
        if id(copy) not in self._before or id(copy) not in self._after:
            return False
        parts = operands(copy)
        carried = [part for part in parts if id(part) in self._after]
        if is_sum(copy) and len(parts) == 2 and len(carried) == 1:
            product = self.ranges.source(carried[0])
            return getattr(product, "op", None) != "*" or self._may_stall(product)
        is_product = getattr(copy, "op", None) in ("*", "fma") and len(carried) == 1
        is_product = is_product and any(carried[0] is part for part in parts[:2])
        return not (is_product and any(map(self.gains.is_stored_value, parts[:2])))

    def _is_candidate(self, original: Expr) -> bool:
        if (
            not is_floating(original.type)
            or self.kernel.is_exact(original)
            or self.kernel.is_barred(original)
        ):
            return False
        return all(map(self._is_in_range, self.trace.copies[id(original)]))

    def _is_in_range(self, copy: Expr) -> bool:
        known, limits = self.flow.range(copy), LIMITS[HALF]
        if id(copy) in self._undeclared or id(copy) in self.ranges.sums or known.greatest > GREATEST:
            return False
        if isinstance(copy, ir.Read):
            return self._is_argument(copy) and not self.flow.inputs(copy)
        if isinstance(copy, ir.Convert) and is_integer(copy.operand.type):
            return known.greatest <= 1 << limits.digits
        points = (self.flow.range(one).point for one in (copy, *operands(copy)) if is_floating(one.type))
        return all(point is None or limits.holds(point) for point in points)  # No epsilon, and no sentinel.

    def _is_fused(self, original: Expr) -> bool:
        users = self.flow.users(self.trace.copies[id(original)][0])
        return getattr(original, "op", None) == "*" and any(map(is_sum, users))

    def _errors(self, original: Expr) -> Errors:
        """Trips that round the same value make the same error, so theirs add up in full."""
        squares, same = defaultdict[int, float](float), defaultdict[int, float](float)
        for copy in self.trace.copies[id(original)]:
            for store in self.gains.reach[id(copy)]:
                error = self._error(copy, store)
                squares[store] += error * error if id(copy) in self._differs_by_trip else 0
                same[store] += 0 if id(copy) in self._differs_by_trip else error
        return {store: math.sqrt(squares[store]) + same[store] for store in squares}

    def _error(self, copy: Expr, store: int) -> float:
        gain, known = self.gains.reach[id(copy)][store], self.flow.range(copy)
        if known.point is not None and LIMITS[HALF].holds_exactly(known.point):
            return 0
        relative, absolute = gain.relative, gain.absolute
        if (
            self.fast_math and gain.absolute < math.inf and store in self.flow.nodes
        ):  # No pole hides between samples.
            if store not in self._sampled:
                self._sampled[store] = self._samples.gains(self.flow.nodes[store])
            sampled = self._sampled[store].get(id(copy), (math.inf, math.inf))
            relative, absolute = min(relative, sampled[0]), min(absolute, sampled[1])
        op = getattr(copy, "op", None)
        roundings = 2.0 if op == "/" and self.fast_math else 1.0
        if isinstance(copy, ir.Call) and op not in _EXACT:
            roundings = 2 + (
                self.flow.range(copy.arguments[0]).greatest if self.fast_math and op == "exp" else 0
            )
        roundings *= 1 if self.fast_math else self.gains.overshoots.get(id(copy), 1)
        errors = [relative * roundings * ROUNDING]
        errors += [absolute * APPROXIMATE[op]] if self.fast_math and op in APPROXIMATE else []
        errors += (
            [gain.absolute * UNDERFLOW]
            if known.least < LIMITS[HALF].least and not self._is_whole(copy)
            else []
        )
        return math.hypot(*errors)

    def _is_whole(self, copy: Expr) -> bool:
        """A sum of stored values is exact where it is subnormal."""
        return (
            isinstance(copy, ir.Binary)
            and is_sum(copy)
            and all(map(self.gains.is_stored_value, operands(copy)))
        )

    def _pay(self, original: Expr, errors: Errors) -> bool:
        """Small updates may be lost in every trip, so a recurrence must meet the tolerance even then."""
        worst = defaultdict[int, float](float)
        for copy in filter(self._may_stall, self.trace.copies[id(original)]):
            for store, gain in self.gains.reach[id(copy)].items():
                worst[store] += gain.relative * WORST_ROUNDING
        if any(self._spent_at_worst[store] + error > self.tolerance for store, error in worst.items()):
            return False
        limit = self.tolerance * (FAST_SHARE if self.fast_math else SHARE)
        if not all(math.hypot(self._spent[store], error) <= limit for store, error in errors.items()):
            return False
        for store, error in errors.items():
            self._spent[store] = math.hypot(self._spent[store], error)
            self._spent_at_worst[store] += worst[store]
        return True

    def _terms(self) -> dict[int, Partial]:
        found = {}
        for key in dict.fromkeys(id(self.trace.original[key]) for key in self.ranges.sums):
            totals = [self.ranges.sums.get(id(copy)) for copy in self.trace.copies[key]]
            original = self.trace.original[id(self.trace.copies[key][0])]
            is_mean = any(id(copy) in self.gains.means for copy in self.trace.copies[key])
            counts = (EXACT_TERMS,) if is_mean else TERMS
            for count in counts if all(totals) and not self.kernel.is_barred(original) else ():
                scales = self._scales([total for total in totals if total], count)
                each = [self._partial_errors(total, count, math.prod(scales)) for total in totals if total]
                errors = {store: max(one.get(store, 0) for one in each) for some in each for store in some}
                if errors and self._pay(original, errors):
                    found[key] = count, scales
                    break
        return found

    def _scales(self, totals: list[Accumulation], count: int) -> tuple[int, ...]:
        """For the factors of a product that may underflow. One that lanes share is the cheaper to scale."""
        factors, terms = totals[0].summand.factors, [self.ranges.term(one) for one in totals]
        if self.fast_math or len(factors) == 1 or min(term.least for term in terms) >= LIMITS[HALF].least:
            return (1,) * len(factors)
        sizes = [self.flow.range(factor).greatest for one in totals for factor in one.summand.factors]
        room = GREATEST / max(1, *sizes, *(term.greatest * count for term in terms))
        scale = 1 << max(int(room).bit_length() - 1, 0)
        sources = self.flow.closure([factors[1]], self.flow.inputs)
        is_shared = not any(isinstance(one, ir.Coordinate) for one in sources)
        return (1, scale) if is_shared else (scale, 1)

    def _partial_errors(self, total: Accumulation, count: int, scale: int) -> Errors:
        """Of adding up `count` terms in half. If each were lost in turn, the tolerance must still be met."""
        factors, term = total.summand.factors, self.ranges.term(total)
        fits = term.greatest * count <= GREATEST and self._undeclared.isdisjoint(map(id, factors))
        stall = count * (ROUNDING if self.fast_math else WORST_ROUNDING)
        is_exact = len(factors) == 1 or term.least >= LIMITS[HALF].least
        lost = UNDERFLOW / scale
        # Terms of both signs may come in runs, and leave a sum that is no larger than one of them.
        has_runs = term.low < 0 < term.high and not self.fast_math
        roundings = math.hypot(*range(1, count + 1)) if has_runs else math.sqrt(count)
        return {
            store: math.hypot(gain.relative * roundings * ROUNDING, 0 if is_exact else gain.absolute * lost)
            if fits and gain.relative * stall <= self.tolerance
            else math.inf
            for store, gain in self.gains.reach[id(total.update.value)].items()
        }

    def _variables(self, values: set[int]) -> set[int]:
        """The reads of what may be rounded already. Rounding that again changes nothing."""
        free: set[int] = set()
        for key, copy in self.flow.nodes.items():
            original = self.trace.original.get(key, copy)
            if isinstance(copy, ir.Read) and copy.type == FLOAT and not self._is_argument(copy):
                origins = self.flow.inputs(copy)
                free |= {key} if origins and free.issuperset(map(id, origins)) else set()
            elif id(original) in values or (is_floating(copy.type) and self.kernel.is_exact(original)):
                free.add(key)
        return {key for key, copies in self.trace.copies.items() if free.issuperset(map(id, copies))}
