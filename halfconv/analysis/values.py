"""The flow of values through a function, and the range of each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.intervals import Interval, result_of
from halfconv.ir import nodes as ir
from halfconv.ir.exits import always_exits
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import assigned, find, operands, reads
from halfconv.ir.types import BOOL, Array, Scalar, innermost, is_floating, vector_of

_COORDINATES = {"threadIdx": Interval(0, 1023), "blockDim": Interval(1, 1024)}


@dataclass(frozen=True)
class _Held:
    """What a variable may hold, and the expressions that may have put it there."""

    interval: Interval
    origins: tuple[Expr, ...] = ()
    is_outside: bool = False  # It may also hold an argument, or what an atomic returned.

    def __or__(self, other: "_Held") -> "_Held":
        origins = {id(origin): origin for origin in self.origins + other.origins}
        return _Held(
            self.interval | other.interval, tuple(origins.values()), self.is_outside or other.is_outside
        )


class Values:
    """Expressions are told apart by `id`. `known` gives the ranges of parameters and their buffers, and
    `proved` those of expressions that another analysis has bounded."""

    def __init__(
        self,
        function: Function,
        known: Mapping[Symbol, Interval],
        proved: Mapping[int, Interval] | None = None,
    ) -> None:
        self._proved = proved or {}
        self.function, self.known, self.buffers = function, known, Buffers(function)
        self.nodes: dict[int, Expr] = {}  # Operands come before their users.
        self.depth: dict[int, int] = {}  # How many loops are around it.
        self.statements: dict[int, list[Stmt]] = defaultdict(list)  # Those that take it directly.
        self.exit_tests: list[Expr] = []
        self._ranges: dict[int, Interval] = {}
        self._origins: dict[int, _Held] = {}
        self._in_arrays: dict[Symbol, list[tuple[Expr, Expr]]] = defaultdict(list)  # A base, and a value.
        self._contents: dict[int, list[Expr]] = {}
        self._loops = 0
        self._held = {
            symbol: _Held(known.get(symbol) or Interval.of_type(symbol.type), is_outside=True)
            for symbol in function.parameters
        }
        self._body(function.body, ())
        self._users: dict[int, list[Expr]] = defaultdict(list)
        for node in self.nodes.values():
            for source in self.inputs(node):
                self._users[id(source)].append(node)

    def range(self, expr: Expr) -> Interval:
        return self._ranges.get(id(expr), Interval())

    def inputs(self, expr: Expr) -> list[Expr]:
        """Its operands; for a variable or a local or shared array, the values that it may hold here."""
        if isinstance(expr, ir.Read):
            return [origin for origin in self._origins[id(expr)].origins if id(origin) in self.nodes]
        return operands(expr) + self.contents(expr)

    def contents(self, reader: Expr) -> list[Expr]:
        """What any thread may have put where a load, or foreign code, reads. Global memory is left out."""
        if not isinstance(reader, ir.Load | ir.Foreign):
            return []
        if id(reader) not in self._contents:
            found = {
                id(value): value
                for pointer in filter(is_address, operands(reader))
                for array in sorted(self.buffers.of(pointer), key=lambda array: array.name)
                for base, value in self._in_arrays.get(array, ())
                if self.may_meet(pointer, base)
            }
            self._contents[id(reader)] = list(found.values())
        return self._contents[id(reader)]

    def may_meet(self, one: Expr, other: Expr) -> bool:
        """Whether two pointers may reach one element."""
        if not (common := self.buffers.of(one) & self.buffers.of(other)):
            return False
        if isinstance(one, ir.Member) and isinstance(other, ir.Member) and one.base.type == other.base.type:
            return _may_overlap(one, other)
        if common - self.buffers.dynamic or is_floating(innermost(one.type)) == is_floating(
            innermost(other.type)
        ):
            return True
        return not self._is_carved(one) and not self._is_carved(other)

    def _is_carved(self, pointer: Expr) -> bool:
        """Whether it is cast from an offset that threads share, as a second array in dynamic memory is."""

        def sources(expr: Expr) -> list[Expr]:
            return self.inputs(expr) if isinstance(expr, ir.Read) else operands(expr)

        casts = (e for e in self.closure([pointer], sources) if isinstance(e, ir.Convert) and is_address(e))
        before = self.closure((cast.operand for cast in casts), sources)
        is_per_thread = any(isinstance(expr, ir.Coordinate) and expr.name == "threadIdx" for expr in before)
        return not is_per_thread and any(isinstance(expr, ir.Binary) and is_address(expr) for expr in before)

    def is_set_in_body(self, variable: ir.Read) -> bool:
        """Whether its `inputs` are all that it may hold."""
        return not self._origins[id(variable)].is_outside

    def users(self, expr: Expr) -> list[Expr]:
        return self._users[id(expr)]

    def closure(self, start: Iterable[Expr], step: Callable[[Expr], Iterable[Expr]]) -> list[Expr]:
        found = {id(expr): expr for expr in start}
        pending = list(found.values())
        while pending:
            fresh = {id(expr): expr for expr in step(pending.pop()) if id(expr) not in found}
            found |= fresh
            pending += fresh.values()
        return list(found.values())

    def float_inputs(self, expr: Expr) -> list[Expr]:
        return [source for source in self.inputs(expr) if is_floating(source.type)]

    def float_users(self, expr: Expr) -> list[Expr]:
        return [user for user in self.users(expr) if is_floating(user.type)]

    def _body(self, body: Body, tests: tuple[Expr, ...]) -> None:
        """`tests` are the conditions passed since the innermost loop began."""
        for stmt in body:
            if isinstance(stmt, ir.Loop):
                self._loop(stmt)
                continue
            for operand in operands(stmt):
                self._evaluate(operand)
                self.statements[id(operand)].append(stmt)
            if isinstance(stmt, ir.Store | ir.Atomic):
                self._put(stmt.base, operands(stmt)[2:])
            match stmt:
                case ir.Declare(symbol, Expr() as value) if isinstance(symbol.type, Array):
                    items = [item for rows in find(value, ir.Aggregate) for item in rows.items]
                    self._put(ir.read(symbol), items or [value])
                case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value):
                    self._held[symbol] = _Held(self.range(value), (value,))
                case ir.Declare(symbol):
                    self._held.pop(symbol, None)
                case ir.Atomic(symbol=Symbol() as symbol):
                    self._held[symbol] = _Held(Interval.of_type(symbol.type), is_outside=True)
                case ir.Block(inner):
                    self._body(inner, tests)
                case ir.If():
                    self._branch(stmt, (*tests, stmt.condition))
                case ir.Break() | ir.Return() if self._loops:
                    self.exit_tests += tests

    def _put(self, base: Expr, values: list[Expr]) -> None:
        for array in self.buffers.of(base):
            if array.space in ("local", "shared"):
                self._in_arrays[array] += [(base, value) for value in values]

    def _branch(self, stmt: ir.If, tests: tuple[Expr, ...]) -> None:
        before, after = self._held, dict[Symbol, _Held]()
        for branch in (stmt.then, stmt.otherwise):
            self._held = dict(before)
            self._body(branch, tests)
            if not always_exits(branch):
                for symbol, held in self._held.items():
                    after[symbol] = after[symbol] | held if after.get(symbol, held) is not held else held
        self._held = after or before

    def _loop(self, loop: ir.Loop) -> None:
        self._body(loop.start, ())
        counted = self._counted(loop)
        for update in find(loop.body + loop.step, ir.Assign):
            anything = _Held(
                counted.get(update.symbol) or Interval.of_type(update.symbol.type), (update.value,)
            )
            self._held[update.symbol] = self._held.get(update.symbol, anything) | anything
        for symbol in filter(None, (atomic.symbol for atomic in find(loop.body, ir.Atomic))):
            returned = _Held(Interval.of_type(symbol.type), is_outside=True)
            self._held[symbol] = self._held.get(symbol, returned) | returned
        at_head = dict(self._held)
        self._loops += 1
        self._evaluate(loop.condition)
        self.exit_tests.append(loop.condition)
        self._body(loop.body, ())
        self._held = self._held | at_head
        self._body(loop.step, ())
        self._loops -= 1
        self._held = at_head

    def _counted(self, loop: ir.Loop) -> dict[Symbol, Interval]:
        """The range of each counter that climbs, one constant step an iteration, while below a bound."""
        inside, ranges = loop.body + loop.step, {}
        tests = [loop.condition] if loop.tests_first else []
        while tests:
            match tests.pop():
                case ir.Binary("&&", left, right):
                    tests += [left, right]
                # A macro is no bound, because another build may give it any value.
                case ir.Binary("<" | "<=", ir.Read(counter), ir.Literal(_, None) | ir.Read() as bound):
                    step = _only_step(counter, inside)
                    if step and counter in self._held and not reads(bound) & assigned(inside):
                        last = self._evaluate(bound).high + step
                        ranges[counter] = self._held[counter].interval | Interval.around(last)
        return ranges

    def _evaluate(self, expr: Expr) -> Interval:
        parts = [self._evaluate(operand) for operand in operands(expr)]
        interval, key = self._rule(expr, parts), id(expr)
        interval = self._proved.get(key, interval)
        if isinstance(expr, ir.Foreign) and ir.has_effects(expr):
            for pointer in filter(is_address, expr.arguments):
                self._put(pointer, [expr])
        self._ranges[key] = self._ranges.get(key, interval) | interval
        self.nodes[key], self.depth[key] = expr, max(self._loops, self.depth.get(key, 0))
        return interval

    def _rule(self, expr: Expr, parts: list[Interval]) -> Interval:
        whole = Interval.of_type(expr.type)
        match expr:
            case ir.Literal(value):
                return Interval.around(value)
            case ir.Read(symbol):
                held = self._held.get(symbol, _Held(whole, is_outside=symbol.space != "local"))
                self._origins[id(expr)] = self._origins.get(id(expr), held) | held
                return held.interval
            case ir.Coordinate(name):
                return _COORDINATES.get(name, Interval(0, 2**31 - 1))
            case ir.Load(base):
                ranges = [self.known.get(buffer, whole) for buffer in self.buffers.of(base)] or [whole]
                return Interval(min(r.low for r in ranges), max(r.high for r in ranges))
            case ir.Select():
                return parts[1] | parts[2]
            case ir.Collective(op) if op.startswith("shfl") or op in ("less", "greater"):
                return parts[2]
            case ir.Convert(operand) if expr.type != BOOL:
                truncated = is_floating(operand.type) and not is_floating(expr.type)
                return (parts[0] | Interval(0, 0) if truncated else parts[0]) if parts[0] in whole else whole
            case ir.Binary(_, ir.Literal(int(), str()), other) | ir.Binary(
                _, other, ir.Literal(int(), str())
            ) if self.range(other).point is None:
                return whole  # Another build may give the macro any value.
            case ir.Binary("*", left, right) if left == right:
                return result_of("*", [parts[0].magnitude] * 2, expr.type)
            case ir.Call(_, (left, right, _), "fma") if left == right:
                return result_of("fma", [parts[0].magnitude] * 2 + parts[2:], expr.type)
            case ir.Unary(op) | ir.Binary(op) | ir.Call(op=op):
                return result_of(op, parts, expr.type)
        return whole


def _may_overlap(one: ir.Member, other: ir.Member) -> bool:
    """Those of a union do."""
    first, second = sorted((one, other), key=lambda member: member.offset)
    element = innermost(first.type)
    if first.is_array or not isinstance(element, Scalar) or vector_of(first.type):
        return True
    return second.offset < first.offset + element.bits // 8


def _only_step(counter: Symbol, body: Body) -> int | None:
    """The positive constant by which `body` raises `counter`, if it does so at most once."""
    in_inner_loop = any(counter in assigned(loop) for loop in find(body, ir.Loop))
    match [update.value for update in find(body, ir.Assign) if update.symbol is counter]:
        case [ir.Binary("+", ir.Read(same), ir.Literal(int(step), None))] if same is counter and step > 0:
            return None if in_inner_loop else step
    return None
