"""Which values may be rounded to the narrow format, and so which operations may be done in it."""

from collections.abc import Mapping
from dataclasses import replace

from halfconv.analysis.errors.budget import APPROXIMATE, Allowance, Kernel, allowance
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.intervals import Interval
from halfconv.analysis.pins import Pins
from halfconv.analysis.sensitivity import Gain, Sensitivity
from halfconv.analysis.sums import Summand, summand_of
from halfconv.analysis.values import Values
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import assigned, contains, find, map_operands, operands
from halfconv.ir.types import BOOL, DOUBLE, HALF, is_floating, is_narrow
from halfconv.plan import Plan

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_OPERATORS |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
MATHS = (
    "sqrt",
    "rsqrt",
    "exp",
    "exp2",
    "log",
    "log2",
    "log10",
    "sin",
    "cos",
    "floor",
    "ceil",
    "trunc",
    "rint",
)
_PASS_ON = ("copy", "select", "neg", "abs", "min", "max")  # The result is one of the operands, but for sign.

MOST_GAIN = Gain(absolute=2, relative=4)  # For an intermediate's error, on its way to a store.


def operation_of(expr: Expr) -> tuple[str, list[Expr]] | None:
    """The narrow operation that could stand for `expr`, and its float operands. `a * b + c` is one."""
    if any(is_narrow(part.type) for part in (expr, *operands(expr))):
        return None  # The author's own 16-bit code stays as it is.
    match expr:
        case ir.Binary("+" | "-", ir.Binary("*", a, b), c) | ir.Binary("+" | "-", c, ir.Binary("*", a, b)):
            return ("fma", [a, b, c]) if is_floating(expr.type) else None
        case ir.Binary(op, left, right) if op in _OPERATORS and is_floating(left.type):
            return _OPERATORS[op], [left, right]
        case ir.Unary("-", operand) if is_floating(expr.type):
            return "neg", [operand]
        case ir.Convert(operand) if is_floating(expr.type) and is_floating(operand.type):
            return "copy", [operand]
        case ir.Select(_, chosen, other) if is_floating(expr.type):
            return "select", [chosen, other]
        case ir.Call(_, arguments, str(op)) if op in (*MATHS, *APPROXIMATE, "abs", "min", "max", "fma"):
            return (op, list(arguments)) if all(is_floating(part.type) for part in arguments) else None
    return None


class Rounding:
    """Under `auto`, a value is rounded if it cannot overflow or vanish unless a stored result does, or if
    declared ranges show that the tolerance allows for it."""

    def __init__(
        self,
        function: Function,
        narrowed: set[Symbol],
        kept: set[Symbol],
        declared: Mapping[Symbol, Interval],
        plan: Plan,
    ) -> None:
        narrow, proven = plan.narrow, plan.arith == "auto"
        self._has_partial_sums = plan.language == "cuda"
        self.approximates = plan.fast_math and narrow == HALF and plan.language == "cuda"
        self.narrowed, self.narrow, self.proven, self.limits = narrowed, narrow, proven, LIMITS[narrow]
        stored = dict.fromkeys(narrowed, Interval(-self.limits.greatest, self.limits.greatest))
        self.flow = Values(function, stored | dict(declared))
        self._changing, self._kept = assigned(function.body), kept
        # A guard has a second copy of the code behind it, which would repeat shared arrays and labels.
        self._may_guard = not any(stmt.symbol.space == "shared" for stmt in find(function.body, ir.Declare))
        self._may_guard &= not any(map(ir.has_effects, find(function.body, ir.Foreign)))
        self._exact: dict[int, bool] = {}
        self._sensitivity = Sensitivity(self.flow, self.is_narrow_load, self.stores_narrow)
        loads = (expr for expr in self.flow.nodes.values() if isinstance(expr, ir.Load))
        self._from_data = set(map(id, self.flow.closure(loads, self.flow.users)))
        barred = set(map(id, self._around_float_data()))
        # By `id`, with the reason.
        self.pinned = dict.fromkeys(map(id, self._cancelling()), "it leads to a difference that may cancel")
        self.pinned |= dict.fromkeys(barred, "it comes from or goes to data that keeps its format")
        self.pinned |= {
            key: pin.reason for key, pin in Pins(Values(function, declared), narrow).values.items()
        }
        self.allowance = Allowance()
        if narrow == HALF and narrowed:
            kernel = Kernel(
                self.is_narrow_load, self.stores_narrow, self.is_exact, lambda one: id(one) in barred
            )
            self.allowance = allowance(function, declared, kernel, plan.tolerance, plan.fast_math)

    def is_narrow_load(self, expr: Expr) -> bool:
        return isinstance(expr, ir.Load) and bool(self.flow.buffers.of(expr.base) & self.narrowed)

    def stores_narrow(self, stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Store) and bool(self.flow.buffers.of(stmt.base) & self.narrowed)

    def can_narrow(self, expr: Expr) -> bool:
        """Whether the operation may be done in the narrow format."""
        operation = operation_of(expr)
        is_allowed = id(expr) in self.allowance.values
        if operation is None or (id(expr) in self.pinned and not is_allowed) or self.is_set_at_launch(expr):
            return False
        if operation[0] in APPROXIMATE and not (self.approximates and (is_allowed or not self.proven)):
            return False
        return all(map(self.can_round, operation[1])) and (expr.type == BOOL or self.can_round(expr))

    def can_round(self, expr: Expr) -> bool:
        if self.is_exact(expr):
            return True
        if not self._may_guard and self.guard_for(expr) is not None:
            return False
        if id(expr) in self.allowance.values:
            return True
        if id(expr) in self.pinned:
            return False
        if not self.proven:
            return self._is_fair_risk(expr)
        if self._is_stored_as_is(expr):
            return True
        gain = self._sensitivity.gain(expr)
        # A constant is known to be in range, and a guard tests an argument.
        in_range = (
            gain.absolute <= MOST_GAIN.absolute and self.flow.range(expr).greatest <= self.limits.greatest
        )
        return gain.relative <= MOST_GAIN.relative and (in_range or self.is_set_at_launch(expr))

    def why_wide(self, expr: Expr) -> str | None:
        """Why it may not be rounded."""
        if self.can_round(expr):
            return None
        if id(expr) in self.pinned:
            return self.pinned[id(expr)]
        if self.is_set_at_launch(expr):
            return "it is set at the launch, and rounding it may move a result too far"
        if self.proven and self._sensitivity.gain(expr).relative > MOST_GAIN.relative:
            return "later steps may magnify its rounding error"
        return "it may overflow or vanish where the result does not; a declared range can rule that out"

    def partial_sum(self, stmt: ir.Stmt) -> Summand | None:
        """What the statement adds to a float sum, if several such terms may first be added up in half."""
        is_allowed = (
            self._has_partial_sums and isinstance(stmt, ir.Assign) and id(stmt.value) in self.allowance.terms
        )
        summand = summand_of(stmt) if is_allowed else None
        return summand if summand and all(map(self.can_round, summand.factors)) else None

    def _is_fair_risk(self, expr: Expr) -> bool:
        """`--arith half` trusts the data to stay in range. It trusts no argument, and moves no threshold."""
        if self.is_set_at_launch(expr):
            return not any(user.type == BOOL for user in self.flow.users(expr))
        return id(expr) in self._from_data or self.flow.range(expr).greatest <= self.limits.greatest

    def is_set_at_launch(self, expr: Expr) -> bool:
        return self.flow.range(expr).point is not None or self._in_arguments(expr) is not None

    def guard_for(self, expr: Expr) -> Expr | None:
        """`expr` in terms of the kernel's arguments, if only a test at run time can show that it fits."""
        known = self.flow.range(expr)
        fits = known.point is not None or (
            known.least and all(map(self.limits.holds, (known.least, min(known.greatest, 1e300))))
        )
        is_settled = fits or self.narrow != HALF or id(expr) in self.allowance.values
        return None if is_settled else self._in_arguments(expr)

    def _in_arguments(self, expr: Expr) -> Expr | None:
        match expr:
            case _ if is_narrow(expr.type):
                return None
            case ir.Literal():
                return expr
            case ir.Read(symbol) if symbol not in self._changing and is_floating(symbol.type):
                if symbol.space == "parameter":
                    return expr
                return next((self._in_arguments(origin) for origin in self.flow.inputs(expr)), None)
            case ir.Convert() | ir.Unary("-") | ir.Binary("+" | "-" | "*" | "/") if is_floating(expr.type):
                parts = {id(part): self._in_arguments(part) for part in operands(expr)}
                if all(parts.values()):
                    return replace(map_operands(expr, lambda part: parts[id(part)] or part), macro=None)
        return None

    def is_exact(self, expr: Expr) -> bool:
        """Whether the value is one that the format holds, so that rounding it changes nothing."""
        if id(expr) not in self._exact:
            self._exact[id(expr)] = False  # A value that depends on itself is not.
            point, operation = self.flow.range(expr).point, operation_of(expr)
            is_variable = isinstance(expr, ir.Read) and self.flow.is_set_in_body(expr)
            sources = self.flow.inputs(expr) if is_variable else []
            sources = operation[1] if operation and operation[0] in _PASS_ON else sources
            is_held = point is not None and self.limits.holds_exactly(point) and not contains(expr, ir.Load)
            is_copy = bool(sources) and all(map(self.is_exact, sources))
            self._exact[id(expr)] = is_held or is_copy or self.is_narrow_load(expr)
        return self._exact[id(expr)]

    def _is_stored_as_is(self, expr: Expr) -> bool:
        """Rounding commutes with signs, choices and clamps, so the store would round it just the same."""

        def passes_on(user: Expr) -> bool:
            operation = operation_of(user)
            return isinstance(user, ir.Read) or (operation is not None and operation[0] in _PASS_ON)

        reached = self.flow.closure(
            [expr], lambda e: [user for user in self.flow.users(e) if passes_on(user)]
        )
        takers = [stmt for e in reached for stmt in self.flow.statements[id(e)]]
        only_stored = all(
            self.stores_narrow(stmt) or isinstance(stmt, ir.Declare | ir.Assign) for stmt in takers
        )
        return only_stored and all(passes_on(user) for e in reached for user in self.flow.users(e))

    def _around_float_data(self) -> list[Expr]:
        """What comes from, or goes into, data that keeps its format: that may be why it does."""
        flow, sources, sinks = self.flow, list[Expr](), list[Expr]()
        for expr in flow.nodes.values():
            if not is_floating(expr.type):
                continue
            match expr:
                case _ if is_narrow(expr.type):
                    sources.append(expr)
                    sinks.append(expr)
                case ir.Load() if self.is_narrow_load(expr):
                    pass
                case ir.Load(base) if expr.type == DOUBLE or flow.buffers.of(base) & self._kept:
                    sources.append(expr)
                case ir.Read(symbol) if expr.type == DOUBLE or symbol in self._kept:
                    sources.append(expr)
            for stmt in flow.statements[id(expr)]:
                into_kept = isinstance(stmt, ir.Store) and (
                    (expr.type == DOUBLE and not self.stores_narrow(stmt))
                    or flow.buffers.of(stmt.base) & self._kept
                )
                sinks += [expr] if into_kept or isinstance(stmt, ir.Atomic | ir.Report) else []
        return flow.closure(sources, flow.float_users) + flow.closure(sinks, flow.float_inputs)

    def _cancelling(self) -> list[Expr]:
        """Differences of rounded values, and whatever was rounded on the way to them."""

        def loses_digits(expr: Expr) -> bool:
            _, parts = operation_of(expr) or ("", [])
            is_rounded = not all(map(self.is_exact, parts)) and not self.is_set_at_launch(expr)
            return is_rounded and self._sensitivity.is_difference(expr)

        def sources(expr: Expr) -> list[Expr]:
            return [source for source in self.flow.float_inputs(expr) if not self.is_set_at_launch(source)]

        return self.flow.closure(filter(loses_digits, self.flow.nodes.values()), sources)
