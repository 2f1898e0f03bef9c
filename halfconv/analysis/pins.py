"""The values and buffers that must stay float, each for a way in which half goes wrong."""

import math
import re
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Literal

from halfconv.analysis.extremes import has_passed, masked_by, replacements
from halfconv.analysis.flows import COPIES, computes, copied
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.reductions import partial_sums
from halfconv.analysis.values import Values
from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import assigned, find, operands, walk
from halfconv.ir.types import BOOL, Scalar, is_floating, is_integer


@dataclass(frozen=True)
class Pin:
    reason: str
    span: Span | None
    # Which other buffers of a program it holds for: those that its values are copied to or from, or all
    # that they are computed from.
    reach: Literal["itself", "copies", "sources"] = "copies"


class Pins:
    def __init__(self, values: Values, narrow: Scalar) -> None:
        self.flow, self.narrow, self.limits = values, narrow, LIMITS[narrow]
        self.values: dict[int, Pin] = {}  # By `id`.
        self.buffers: dict[Symbol, Pin] = {}
        self._from_integers: set[int] = set()  # Their ranges are those of their types, and say little.
        self._stores = list(find(values.function.body, ir.Store))
        self._to_global = [
            store
            for store in self._stores
            if any(one.space in ("parameter", "module") for one in values.buffers.of(store.base))
        ]
        tests = (test for test in find(values.function.body, ir.Binary) if test.op in ("==", "!="))
        self._equalities = [test for test in tests if is_floating(test.left.type)]
        self._addresses()
        self._atomics()
        self._indices_and_exit_tests()
        self._foreign()
        self._accumulators()
        self._integers()
        self._constants()
        self._squares()
        self._ranges()

    def _pin_values(self, exprs: Iterable[Expr], pin: Pin) -> None:
        for expr in exprs:
            self.values.setdefault(id(expr), pin)

    def _pin_buffers(self, base: Expr, pin: Pin) -> None:
        for buffer in self.flow.buffers.of(base):
            self.buffers.setdefault(buffer, pin)

    def _pin_where_stored(
        self, exprs: Iterable[Expr], reason: str, sparing: Set[Symbol] = frozenset()
    ) -> None:
        for expr in exprs:
            for stmt in self.flow.statements[id(expr)]:
                if (
                    isinstance(stmt, ir.Store)
                    and stmt.value is expr
                    and self.flow.buffers.of(stmt.base) - sparing
                ):
                    self._pin_buffers(stmt.base, Pin(reason, stmt.span))

    def _downstream(self, start: Iterable[Expr], stops: Callable[[Expr, Expr], bool]) -> list[Expr]:
        return self.flow.closure(
            start, lambda expr: [u for u in self.flow.float_users(expr) if not stops(expr, u)]
        )

    def _is_small(self, expr: Expr) -> bool:
        """Small enough that the format counts through its range in steps of one."""
        return self.flow.range(expr).greatest <= 1 << self.limits.digits

    def _ends_small(self, _: Expr, user: Expr) -> bool:
        return self._is_small(user)

    def _addresses(self) -> None:
        buffers = self.flow.buffers
        for buffer, taker in buffers.escaped.items():
            callee = (
                re.search(r"[A-Za-z_][\w:]*(?=[<(])", taker.text) if isinstance(taker, ir.Foreign) else None
            )
            fate = "is stored in memory"
            if not isinstance(taker, ir.Store | ir.Aggregate):
                fate = f"goes to {callee[0] if callee else 'code'}, which halfconv does not look into"
            self.buffers[buffer] = Pin(f"its address {fate}", taker.span)
        for buffer, span in buffers.reinterpreted.items():
            self.buffers.setdefault(buffer, Pin("it is read as another type", span))
        for buffer, span in buffers.volatile.items():
            self.buffers.setdefault(buffer, Pin("it is volatile", span, "itself"))

    def _foreign(self) -> None:
        """Code that is not looked into may magnify any error."""
        flow = self.flow
        for call in find(flow.function.body, ir.Foreign):
            pin = Pin("it goes to foreign code", call.span)
            self._pin_values(flow.closure(flow.float_inputs(call), flow.float_inputs), pin)

    def _atomics(self) -> None:
        for atomic in find(self.flow.function.body, ir.Atomic):
            self._pin_buffers(atomic.base, Pin("it is the target of an atomic", atomic.span))

    def _indices_and_exit_tests(self) -> None:
        """Rounding these picks another element, or another number of iterations."""
        flow = self.flow
        accesses = [
            node for node in walk(flow.function.body) if isinstance(node, ir.Load | ir.Store | ir.Atomic)
        ]
        addresses = [part for access in accesses for part in (access.base, access.index)]
        for node in flow.nodes.values():
            if isinstance(node, ir.Foreign) and node.steers:
                addresses += flow.inputs(node)
            elif isinstance(node, ir.Collective):
                addresses += node.arguments[1:]  # The lane that a shuffle reads.
        bits = [node for node in flow.nodes.values() if isinstance(node, ir.Call) and node.op == "bits"]

        def sources(expr: Expr) -> list[Expr]:
            if isinstance(expr, ir.Load):
                stored = [store.value for store in self._to_global if flow.may_meet(store.base, expr.base)]
                return stored + flow.contents(expr)
            # Which of two indices is taken is a branch like any other.
            return operands(expr)[1:] if isinstance(expr, ir.Select) else flow.inputs(expr)

        for seeds, fate in (
            (addresses, "become an index"),
            (flow.exit_tests, "decide when a loop ends"),
            ([bit for bit in bits if not is_floating(bit.type)], "are read as bits"),
        ):
            for seed in seeds:
                fresh = flow.closure(
                    [seed], lambda expr: [s for s in sources(expr) if id(s) not in self.values]
                )
                pin = Pin(f"its values {fate}", seed.span, "sources")
                self._pin_values((expr for expr in fresh if is_floating(expr.type)), pin)
                for expr in fresh:
                    if isinstance(expr, ir.Load) and is_floating(expr.type):
                        self._pin_buffers(expr.base, pin)
        self._pin_where_stored(self._downstream(bits, lambda _, user: computes(user)), "it receives raw bits")
        for node in flow.nodes.values():
            if is_integer(node.type) and flow.float_inputs(node):
                self._pin_values(
                    flow.closure([node], flow.float_inputs), Pin("it becomes an integer", node.span)
                )
                self._pin_unchanged(node, Pin("its values are used as integers", node.span))

    def _accumulators(self) -> None:
        """A half sum stalls once it is 2,048 times its terms."""
        flow = self.flow
        updates: list[ir.Assign | ir.Store] = [*find(flow.function.body, ir.Assign), *self._stores]
        for update in updates:
            value = update.value
            if is_floating(value.type) and flow.depth[id(value)] and id(value) not in self.values:
                later = flow.closure(flow.float_users(value), flow.float_users)
                if any(expr is value for expr in later):
                    pin = Pin("it is carried round a loop", update.span)
                    self._pin_values(self._downstream([value], self._ends_small), pin)
        for total in partial_sums(flow):
            if id(total) not in self.values:
                pin = Pin("it is a sum across threads", total.span)
                self._pin_values(self._downstream([total], self._ends_small), pin)

    def _integers(self) -> None:
        """Half counts exactly to 2,048 and ends at 65,504."""
        flow = self.flow
        made = [
            node
            for node in flow.nodes.values()
            if is_floating(node.type)
            and isinstance(node, ir.Convert | ir.Call)
            and any(is_integer(part.type) and not self._is_small(part) for part in operands(node))
            and flow.range(node).point is None
        ]
        for node in made:
            derived = self._downstream([node], self._ends_small)
            self._pin_values(derived, Pin("it comes from an integer", node.span))
            self._from_integers |= set(map(id, derived))

        for test in self._equalities:
            if {id(expr) for expr in copied(self.flow, operands(test))} & {id(node) for node in made}:
                self._pin_compared(test, Pin("it is tested for equality with an integer", test.span))

        def stops_growing(_: Expr, user: Expr) -> bool:
            if isinstance(user, ir.Binary) and user.op == "-" and id(user.left) in self.values:
                return id(user.right) in self.values  # A distance, or the fraction in `x - (int)x`.
            is_function = isinstance(user, ir.Call) and user.op not in (*COPIES, "fma", "floor", "ceil")
            is_fetch = isinstance(user, ir.Foreign) and user.steers  # A position chooses the result.
            return is_function or is_fetch or _divisor_of(user) is not None or self._is_small(user)

        changing, converted = assigned(flow.function.body), set(map(id, made))

        def counts(expr: Expr) -> bool:
            """Whether it is a position or a count, and not a size that was passed in."""
            is_position = isinstance(expr, ir.Coordinate) and "Idx" in expr.name
            return is_position or (isinstance(expr, ir.Read) and expr.symbol in changing)

        def is_scaled(source: Expr, user: Expr) -> bool:
            """Integer data times a float that is no constant is a measurement like any other."""
            factors = operands(user) if getattr(user, "op", None) == "*" else []
            scales = (one for one in factors if one is not source and flow.range(one).point is None)
            return stops_growing(source, user) or any(
                converted.isdisjoint(map(id, copied(flow, [scale]))) for scale in scales
            )

        growing = []
        for node in (node for node in made if isinstance(node, ir.Convert)):
            inner = flow.closure(
                [node], lambda e: flow.contents(e) if isinstance(e, ir.Load) else flow.inputs(e)
            )
            if any(map(counts, inner)):
                growing += self._downstream([node], stops_growing)
            elif any(isinstance(expr, ir.Load) for expr in inner):
                growing += self._downstream([node], is_scaled)
        reason = f"it receives integers that may pass {1 << self.limits.digits}; declare its range if not"
        small = {buffer for buffer, known in flow.known.items() if known.greatest <= 1 << self.limits.digits}
        self._pin_where_stored(growing, reason, sparing=small)

    def _constants(self) -> None:
        """Epsilons become zero, and sentinels infinite or another number."""
        flow = self.flow
        for node in flow.nodes.values():
            value = flow.range(node).point
            if value is None or not is_floating(node.type):
                continue
            users = [user for user in flow.users(node) if flow.range(user).point is None or user.type == BOOL]
            for test in users:
                if isinstance(test, ir.Binary) and test.type == BOOL and self._changes_test(test.op, value):
                    reason = f"it is compared with {value:g}, which {self.narrow.name} cannot hold"
                    self._pin_compared(test, Pin(reason, test.span))
            if self.limits.holds(value) or not (users or flow.statements[id(node)]):
                continue
            pin = Pin(f"{self.narrow.name} cannot hold {value:g}", node.span)
            self._pin_values(flow.closure([node, *users], flow.float_inputs), pin)
            # What follows from a sentinel may become small again, but an epsilon always matters.
            stops = self._ends_small if abs(value) > 1 else _never
            self._pin_values(self._downstream([node], stops), pin)
            copies = self._downstream(
                [node], lambda source, user: computes(user) or _absorbs(flow, source, user)
            )
            if abs(value) > 1 and (updates := replacements(flow, node)):
                copies = [expr for expr in copies if not has_passed(flow, expr, updates)]
            copies += masked_by(flow, copies) if abs(value) > 1 else []
            self._pin_where_stored(copies, f"it receives {value:g}, which {self.narrow.name} cannot hold")
        for test in self._equalities:
            for expr in copied(self.flow, operands(test)):
                if isinstance(expr, ir.Read) and expr.symbol.space == "parameter":
                    self._pin_compared(
                        test, Pin(f"it is tested for equality with {expr.symbol.name}", test.span)
                    )

    def _changes_test(self, op: str, value: float) -> bool:
        if op in ("==", "!="):
            return not self.limits.holds_exactly(value)
        return self.limits.greatest < abs(value) < math.inf

    def _pin_compared(self, test: Expr, pin: Pin) -> None:
        self._pin_values(self.flow.closure([test], self.flow.float_inputs), pin)
        self._pin_unchanged(test, pin)

    def _pin_unchanged(self, user: Expr, pin: Pin) -> None:
        for expr in copied(self.flow, self.flow.float_inputs(user)):
            if isinstance(expr, ir.Load) and is_floating(expr.type):
                self._pin_buffers(expr.base, pin)

    def _squares(self) -> None:
        """A square has twice the exponent of its root. Flushed to zero and divided by, it is ruinous."""
        flow = self.flow
        squares = [node for node in flow.nodes.values() if is_floating(node.type) and _is_square(node)]
        divisors = [part for node in flow.nodes.values() if (part := _divisor_of(node))]
        divided_by = {id(expr) for expr in flow.closure(divisors, flow.float_inputs)}

        def is_root(_: Expr, user: Expr) -> bool:
            return isinstance(user, ir.Call) and user.op not in (*COPIES, "fma")

        for expr in self._downstream(squares, is_root):
            origins = flow.closure([expr], lambda e: flow.float_inputs(e) if isinstance(e, ir.Read) else [])
            if any(id(origin) in divided_by for origin in origins) and not flow.range(expr).least:
                self._pin_where_stored(
                    [expr], "it holds squares that are divided by, which may flush to zero"
                )

    def _ranges(self) -> None:
        """Where a range is declared or derived, and is beyond the format."""
        flow, limits, name = self.flow, self.limits, self.narrow.name
        for buffer, known in flow.known.items():
            if known.greatest > limits.greatest or 0 < known.greatest < limits.least:
                reason = f"its declared range, {known.low:g} to {known.high:g}, is beyond {name}"
                self.buffers.setdefault(buffer, Pin(reason, buffer.span))
        for node in flow.nodes.values():
            greatest = flow.range(node).greatest
            if is_floating(node.type) and greatest < math.inf and not limits.holds(greatest):
                self._pin_values([node], Pin(f"its magnitude may reach {greatest:.3g}", node.span))
                if id(node) not in self._from_integers:
                    self._pin_where_stored([node], f"it receives up to {greatest:.3g}, beyond {name}")


def _is_square(expr: Expr) -> bool:
    def factors(whole: Expr) -> list[Expr]:
        if isinstance(whole, ir.Convert) or (isinstance(whole, ir.Binary) and whole.op == "*"):
            return [factor for part in operands(whole) for factor in factors(part)]
        return [] if isinstance(whole, ir.Literal) else [whole]

    return isinstance(expr, ir.Binary) and len(set(factors(expr))) < len(factors(expr))


def _divisor_of(expr: Expr) -> Expr | None:
    is_quotient = getattr(expr, "op", None) in ("/", "fdivide", "rsqrt") and is_floating(expr.type)
    return operands(expr)[-1] if is_quotient else None


def _never(source: Expr, user: Expr) -> bool:
    return False


def _absorbs(flow: Values, source: Expr, user: Expr) -> bool:
    """`fmaxf(x, -1e30f)` is never the sentinel."""
    value, op = flow.range(source).point, getattr(user, "op", None)
    return value is not None and ((op == "max" and value < -1) or (op == "min" and value > 1))
