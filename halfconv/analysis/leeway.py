"""Which float values may differ a little from the author's, judged by where they go."""

from collections.abc import Callable, Iterable, Mapping, Set
from functools import cached_property

from halfconv.analysis.flows import computes, copied
from halfconv.analysis.intervals import Interval
from halfconv.analysis.magnitudes import Magnitudes, MixedValues, operator_of
from halfconv.analysis.reductions import partial_sums
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import find, operands
from halfconv.ir.types import BOOL, DOUBLE, FLOAT, HALF, is_floating, is_integer, is_narrow
from halfconv.plan import Plan

LOGARITHMS = ("log", "log2", "log10")
_SUMS = ("+", "-", "fma", "plus")
_STEPS = ("floor", "ceil", "trunc", "rint", "round", "fmod", "remainder", "nextafter", "==", "!=")
_END_AT_ONE = ("asin", "acos", "atanh", "acosh", "erfinv", "normcdfinv")
_END_AT_ZERO = ("sqrt", "rsqrt", "pow", *LOGARITHMS)
_SMOOTH = ("exp", "exp2", "tanh", "erf", "erfc", "normcdf", "saturate")


class Leeway:
    """Parameters go by name, so that it serves before and after precision is chosen."""

    def __init__(
        self, function: Function, plan: Plan, kept: Set[str], ranges: Mapping[str, Interval]
    ) -> None:
        named = {one.name: one for one in function.parameters}
        self.flow = MixedValues(function, {named[name]: known for name, known in ranges.items()})
        self.narrowed, self.kept = ({named[name] for name in names} for names in (plan.narrowed, kept))
        self.stored, self.keeps_bits = plan.stored, plan.keeps_bits
        self.magnitudes = Magnitudes(self.flow, lambda expr: self.stored == HALF and self.is_data(expr))
        self._stores = list(find(function.body, ir.Store))
        self._noisy: dict[int, bool] = {}

    def is_data(self, expr: Expr) -> bool:
        """Whether it is a load from a 16-bit buffer."""
        buffers = self.flow.buffers.of(expr.base) if isinstance(expr, ir.Load) else set()
        return is_narrow(self.stored) and bool(buffers) and buffers <= self.narrowed

    def allows(self, expr: Expr) -> bool:
        """Whether --fast-math may move it by a few of float's last digits."""
        if id(expr) in self._exact:
            return False
        # Rounding the data has already moved whatever threshold it meets.
        return id(expr) not in self._compared or id(expr) in self._from_data

    def hides(self, expr: Expr) -> bool:
        """Whether it reaches only 16-bit stores, and by steps that a last digit cannot upset."""
        return is_narrow(self.stored) and id(expr) not in self._exact and id(expr) not in self._shown

    def allows_short(self, expr: Expr) -> bool:
        """Whether it may be right only to half's digits, if no sum cancels them."""
        return is_narrow(self.stored) and id(expr) not in self._exact and id(expr) not in self._compared

    def may_cancel_later(self, expr: Expr) -> bool:
        return id(expr) in self._cancelled

    def is_magnified_if_tiny(self, expr: Expr) -> bool:
        """Whether it reaches a divisor, a root or a logarithm with nothing larger added on the way."""
        return id(expr) in self._magnified

    def is_noisy(self, expr: Expr) -> bool:
        """Whether rounding the buffers has put a relative error in it of about a 16-bit digit."""
        if id(expr) not in self._noisy:
            self._noisy[id(expr)], parts = False, self.flow.float_inputs(expr)
            if is_narrow(expr.type) or self.is_data(expr):
                self._noisy[id(expr)] = self.flow.range(expr).point is None
            elif operator_of(expr) in ("*", "/", "sqrt", "rsqrt"):
                self._noisy[id(expr)] = any(map(self.is_noisy, parts))
            elif parts and (not computes(expr) or operator_of(expr) in _SUMS):
                self._noisy[id(expr)] = all(map(self.is_noisy, parts))
        return self._noisy[id(expr)]

    def has_fixed_range(self, expr: Expr, limits: Interval) -> bool:
        """Whether it stays within them in every build, whatever macros are defined."""
        sources = self.flow.closure(
            [expr], lambda one: [] if isinstance(one, ir.Load) else self.flow.inputs(one)
        )
        is_named = any(isinstance(one, ir.Literal) and one.name for one in sources)
        return self.flow.range(expr) in limits and not is_named

    def _behind(self, seeds: Iterable[Expr], step: Callable[[Expr], Iterable[Expr]]) -> set[int]:
        return set(map(id, self.flow.closure(seeds, step)))

    def _sources(self, expr: Expr) -> list[Expr]:
        """Through memory too. Which of two integers is taken is a branch like any other."""
        if isinstance(expr, ir.Load):
            stored = [store.value for store in self._stores if self.flow.may_meet(store.base, expr.base)]
            return stored + self.flow.contents(expr)
        return operands(expr)[1:] if isinstance(expr, ir.Select) else self.flow.inputs(expr)

    def _written(self) -> list[tuple[Set[Symbol], Expr]]:
        """Each value that leaves the kernel, and the buffers that it may go to."""
        found: list[tuple[Set[Symbol], Expr]] = []
        atomics = find(self.flow.function.body, ir.Atomic)
        for stmt in list[ir.Store | ir.Atomic]([*self._stores, *atomics]):
            buffers = self.flow.buffers.of(stmt.base)
            if not buffers or any(one.space not in ("local", "shared") for one in buffers):
                found += [(buffers, value) for value in operands(stmt)[2:] if is_floating(value.type)]
        return found

    @cached_property
    def _exact(self) -> set[int]:
        flow, body = self.flow, self.flow.function.body
        seeds = [*flow.exit_tests, *(part for stmt in find(body, ir.Report) for part in stmt.arguments)]
        seeds += [value for buffers, value in self._written() if buffers & self.kept or not buffers]
        seeds += [one.value for one in find(body, ir.Assign) if one.symbol.space == "module"]
        authors = [expr for expr in flow.nodes.values() if _is_authors_half(expr)]
        for expr in flow.nodes.values():
            if self._takes_exact(expr):
                seeds += flow.float_inputs(expr)
        exact = self._behind(seeds + authors, self._sources) | self._behind(authors, flow.float_users)
        if self.stored == FLOAT:
            return exact
        summed = {id(value) for one in find(body, ir.Atomic) if "Add" in one.name for value in one.arguments}
        wide = [value for to, value in self._written() if not to <= self.narrowed and id(value) not in summed]
        return exact | self._behind(wide, lambda one: [] if self.is_total(one) else flow.float_inputs(one))

    def _takes_exact(self, user: Expr) -> bool:
        op = operator_of(user)
        if isinstance(user, ir.Foreign) or (isinstance(user, ir.Call) and user.function):
            return True
        if op in _END_AT_ZERO:  # As in `sqrtf(1 - x / largest)`, which a last digit could make a NaN.
            terms = copied(self.flow, operands(user)[:1])
            return self.flow.range(operands(user)[0]).low <= 0 and any(
                operator_of(one) == "-" and self.flow.range(one).point is None for one in terms
            )
        if op == "log1p":
            return self.flow.range(operands(user)[0]).low < -0.5
        is_cast = isinstance(user, ir.Convert) and user.type == BOOL
        return user.type == DOUBLE or is_integer(user.type) or is_cast or op in (*_STEPS, *_END_AT_ONE)

    def is_total(self, expr: Expr) -> bool:
        """Whether it is a sum round a loop or across threads."""
        if operator_of(expr) not in _SUMS:
            return False
        return id(expr) in self._partial or any(one is expr for one in copied(self.flow, operands(expr)))

    @cached_property
    def _partial(self) -> set[int]:
        return set(map(id, partial_sums(self.flow)))

    @cached_property
    def _compared(self) -> set[int]:
        tests = (expr for expr in self.flow.nodes.values() if expr.type == BOOL)
        return self._behind((side for test in tests for side in self.flow.float_inputs(test)), self._sources)

    @cached_property
    def _from_data(self) -> set[int]:
        return self._behind(filter(self.is_data, self.flow.nodes.values()), self.flow.float_users)

    @cached_property
    def _shown(self) -> set[int]:
        seeds = [value for buffers, value in self._written() if not buffers <= self.narrowed]
        for expr in self.flow.nodes.values():
            if operator_of(expr) == "/":
                seeds.append(operands(expr)[1])
            elif operator_of(expr) in _SMOOTH:  # `exp(x / t - most)` needs the difference to be exactly 0.
                inner = self.flow.closure([expr], self.flow.float_inputs)
                seeds += (one for one in inner if operator_of(one) in _SUMS)
            elif computes(expr) and operator_of(expr) not in (*_SUMS, "*"):
                seeds += self.flow.float_inputs(expr)
        return self._behind(seeds, self._sources)

    @cached_property
    def _cancelled(self) -> set[int]:
        def may_cancel(expr: Expr) -> bool:
            op, parts = operator_of(expr), [self.flow.range(one) for one in self.flow.float_inputs(expr)]
            if op in _SUMS and len(parts) > 1:
                first = parts[0] * parts[1] if op == "fma" else parts[0]
                last = -parts[-1] if op == "-" else parts[-1]
                return min(first.low, last.low) < 0 < max(first.high, last.high)
            return computes(expr) and op not in (*_SUMS, "*", "/", "sqrt", "rsqrt", "tanh")

        users = filter(may_cancel, self.flow.nodes.values())
        return self._behind((one for user in users for one in self.flow.float_inputs(user)), self._sources)

    @cached_property
    def _magnified(self) -> set[int]:
        def sources(expr: Expr) -> list[Expr]:
            is_lost = self.flow.range(expr).least > 2.0**-64 or operator_of(expr) in ("exp", "exp2")
            return [] if is_lost else self.flow.float_inputs(expr)

        users = (one for one in self.flow.nodes.values() if operator_of(one) in ("/", *_END_AT_ZERO))
        return self._behind((operands(user)[operator_of(user) == "/"] for user in users), sources)


def _is_authors_half(expr: Expr) -> bool:
    is_written = isinstance(expr, ir.Foreign) or (isinstance(expr, ir.Convert) and expr.cast is not None)
    return is_written and any(is_narrow(one.type) for one in (expr, *operands(expr)))
