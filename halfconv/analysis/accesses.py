"""Executes a kernel symbolically, to find each access's index and the conditions under which it happens.

Conditions err on the side of "may happen". `Access.exact` says when they do not err.
"""

from dataclasses import dataclass
from itertools import count

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.conditions import ONE, UNKNOWN, Condition, Operation, comparison
from halfconv.analysis.inductions import scalings_of, steps_of
from halfconv.analysis.inductions import step_of as step_of
from halfconv.analysis.polynomial import Atom, Polynomial, expand
from halfconv.ir import nodes as ir
from halfconv.ir.exits import always_exits
from halfconv.ir.inline import expand as expand_call
from halfconv.ir.inline import is_small
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import assigned, contains, find, module_variables, operands, reads
from halfconv.ir.types import (
    BOOL,
    Opaque,
    Scalar,
    Type,
    bits_of,
    count_of,
    element_of,
    innermost,
    is_floating,
    is_integer,
)

FROM_FLOAT = "from a float"  # The detail of an unknown that float data decides.
THREAD_X = Atom("threadIdx.x", "coordinate")


@dataclass(frozen=True, eq=False)
class Access:
    node: ir.Load | ir.Store | ir.Atomic
    buffer: Symbol
    index: Polynomial  # In elements.
    conditions: tuple[Condition, ...]
    counters: tuple[Atom, ...]  # One per loop around it, counting iterations from 0.
    phase: int = 0  # How many barriers come before it in the source.

    @property
    def writes(self) -> bool:
        return not isinstance(self.node, ir.Load)

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.buffer.type)

    @property
    def reach(self) -> int:
        """How many elements it covers: more than one where the buffer is read as a wider type."""
        return -(-element_bytes(self.node.base.type) // self.element_bytes)

    @property
    def lane_stride(self) -> Polynomial | None:
        """How many elements lie between the accesses of neighbouring threads."""
        return self.index.slope(THREAD_X)

    @property
    def atoms(self) -> frozenset[Atom]:
        values = [leaf.value for condition in self.conditions for leaf in condition.leaves]
        return self.index.all_atoms.union(*(value.all_atoms for value in values))

    @property
    def exact(self) -> bool:
        guessed = any(leaf == UNKNOWN for condition in self.conditions for leaf in condition.leaves)
        return not guessed and not any(atom.kind in ("data", "unknown") for atom in self.atoms)


@dataclass(frozen=True)
class Trace:
    accesses: list[Access]  # To every kind of memory.
    assertions: list[Condition]


def trace(function: Function) -> Trace:
    executor = _Executor(function)
    executor.body(function.body)
    return Trace(executor.accesses, executor.assertions)


def find_accesses(function: Function, local_arrays: bool = False, shared: bool = False) -> list[Access]:
    """Every access to a parameter's buffer or a module's array, in source order.

    What a `Foreign` does through a pointer is not among them.
    """
    wanted = {"local": local_arrays, "shared": shared}
    return [access for access in trace(function).accesses if wanted.get(access.buffer.space, True)]


def element_bytes(address: Type) -> int:
    """The size of what a pointer or an array holds in the end. For `void` it is one."""
    element = innermost(address)
    return max(element.size, 1) if isinstance(element, Opaque) else bits_of(element) // 8


def _unit(address: Type) -> int:
    """The bytes in which a pointer's offset is counted."""
    return 1 if isinstance(innermost(address), Opaque) else element_bytes(address)


def _stride(type_: Type) -> Polynomial:
    """How far adding one moves an integer, or a pointer's offset."""
    if isinstance(type_, Scalar):
        return ONE
    return Polynomial.of(count_of(element_of(type_)) * element_bytes(type_) // _unit(type_))


class _Executor:
    def __init__(self, function: Function) -> None:
        self.buffers = Buffers(function)
        handed = (argument for node in find(function.body, ir.Foreign) for argument in node.arguments)
        self.changing = self.buffers.written.union(*map(self.buffers.of, handed))
        self.accesses: list[Access] = []
        self.assertions: list[Condition] = []
        self.phase = 0
        used = {node.axis for node in find(function.body, ir.Coordinate) if node.name == "threadIdx"}
        self.axes = [axis for axis in "xyz" if axis == "x" or axis in used]  # The block is flat on others.
        self.conditions: tuple[Condition, ...] = ()
        self.counters: tuple[Atom, ...] = ()
        self.serial = count()
        self.loaded: dict[tuple[frozenset[Symbol], Polynomial, Type], Polynomial] = {}
        # A pointer's value is its offset into its buffer, and a bool's is a pair of conditions.
        self.values: dict[Symbol, Polynomial] = {
            parameter: Polynomial.of(Atom(parameter.name, "parameter") if is_integer(parameter.type) else 0)
            for parameter in (*function.parameters, *module_variables(function))
        }
        self.truths: dict[Symbol, tuple[Condition, Condition]] = {}
        self.data: set[Symbol] = set()  # The float variables that hold something loaded.

    def fresh(self, name: str) -> str:
        return f"{name}#{next(self.serial)}"

    def unknown(self, name: str = "unknown", detail: object = None) -> Polynomial:
        return Polynomial.of(Atom(self.fresh(name), "unknown", detail, frozenset([THREAD_X, *self.counters])))

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, ir.Loop):
            return self.loop(stmt)
        for operand in operands(stmt):
            self.loads(operand)
        match stmt:
            case ir.Declare(_, ir.Aggregate()):
                pass
            case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value):
                if symbol.type == BOOL:
                    self.truths[symbol] = self.condition(value, False), self.condition(value, True)
                elif is_address(value) or is_integer(value.type):
                    self.values[symbol] = self.value(value)
                elif self.is_float_data(value):
                    self.data.add(symbol)
            case ir.Store() | ir.Atomic():
                self.record(stmt)
                self.forget(assigned(stmt))
            case ir.Block(body):
                self.body(body)
            case ir.If():
                self.branch(stmt)
            case ir.Barrier() | ir.Evaluate(ir.Collective("sync")):
                self.phase += 1
            case ir.Report("assert", (test, *_)):
                self.assertions.append(self.condition(test, True))

    def forget(self, symbols: set[Symbol]) -> None:
        for symbol in sorted(symbols, key=lambda symbol: symbol.name):
            self.values[symbol] = self.unknown(symbol.name)
            self.truths.pop(symbol, None)

    def branch(self, stmt: ir.If) -> None:
        tests = self.condition(stmt.condition, True), self.condition(stmt.condition, False)
        conditions, values, truths = self.conditions, self.values, self.truths
        survivors = []
        for test, body in zip(tests, (stmt.then, stmt.otherwise), strict=True):
            self.conditions, self.values, self.truths = (*conditions, test), dict(values), dict(truths)
            self.body(body)
            if not always_exits(body):
                survivors.append((self.conditions, self.values, self.truths))
        if len(survivors) == 1:
            self.conditions, self.values, self.truths = survivors[0]
            return
        jumps = contains(stmt, ir.Return, ir.Break, ir.Continue)
        self.conditions, self.values = (*conditions, UNKNOWN) if jumps else conditions, dict(values)
        self.truths = {symbol: truth for symbol, truth in truths.items() if symbol not in assigned(stmt)}
        for symbol in sorted(assigned(stmt), key=lambda symbol: symbol.name):
            sides = [side[symbol] for _, side, _ in survivors if symbol in side]
            if sides:
                self.values[symbol] = self.choice(tests, sides)

    def loop(self, loop: ir.Loop) -> None:
        self.body(loop.start)
        conditions, counters = self.conditions, self.counters
        changing, steps = assigned(loop.body + loop.step), steps_of(loop)
        counter = Atom(self.fresh(next((symbol.name for symbol in steps), "iteration")), "counter")
        entry = self.condition(loop.condition, True) if loop.tests_first else Condition(">=")
        induced = {
            symbol: self.values[symbol] + self.value(step) * _stride(symbol.type) * Polynomial.of(counter)
            for symbol, step in steps.items()
            if symbol in self.values
        }
        self.counters = (*counters, counter)
        scaled = {
            symbol: self.scaled(symbol, grows)
            for symbol, grows in scalings_of(loop).items()
            if symbol in self.values
        }
        self.forget(changing)
        self.values |= induced | {symbol: value for symbol, (value, _) in scaled.items()}
        bounds = (bound for _, bound in scaled.values())
        self.conditions = (*conditions, Condition(">=", Polynomial.of(counter)), entry, *bounds)
        self.loads(loop.condition)
        test = self.condition(loop.condition, True)
        if not loop.tests_first:
            test = Condition("or", parts=(test, Condition("=", Polynomial.of(counter))))
        cut_short = contains(loop.body, ir.Break, ir.Return)
        self.conditions += (test, UNKNOWN) if cut_short else (test,)
        inside = self.conditions
        self.body(loop.body)
        self.conditions = inside
        self.body(loop.step)
        self.conditions, self.counters = (*conditions, *[UNKNOWN] * contains(loop, ir.Return)), counters
        self.forget(changing)

    def scaled(self, symbol: Symbol, grows: bool) -> tuple[Polynomial, Condition]:
        """Its value in some iteration of a loop that halves or doubles it, and what is known of that."""
        start = self.values[symbol]
        value = Polynomial.of(
            Atom(self.fresh(symbol.name), "unknown", None, start.all_atoms | {self.counters[-1]})
        )
        ends = (value - start,) if grows else (value, start - value)
        within = Condition("and", parts=tuple(Condition(">=", end) for end in ends))
        return value, Condition("or", parts=(within, Condition(">=", -start - ONE)))

    def loads(self, expr: Expr) -> None:
        if ir.short_circuits(expr):
            test, *sides = operands(expr)
            self.loads(test)
            outer = self.conditions
            for side, holds in zip(sides, (getattr(expr, "op", "&&") == "&&", False), strict=False):
                if contains(side, ir.Load):
                    self.conditions = (*outer, self.condition(test, holds))
                    self.loads(side)
            self.conditions = outer
            return
        for operand in operands(expr):
            self.loads(operand)
        if isinstance(expr, ir.Load):
            self.record(expr)

    def record(self, node: ir.Load | ir.Store | ir.Atomic) -> None:
        offset = self.offset(node.base, node.index)
        for buffer in sorted(self.buffers.of(node.base), key=lambda buffer: buffer.name):
            index = self.rescaled(offset, _unit(node.base.type), element_bytes(buffer.type))
            self.accesses.append(Access(node, buffer, index, self.conditions, self.counters, self.phase))

    def offset(self, base: Expr, index: Expr, sign: int = 1) -> Polynomial:
        return self.value(base) + self.value(index) * _stride(base.type) * Polynomial.of(sign)

    def rescaled(self, offset: Polynomial, old: int, new: int) -> Polynomial:
        """An offset in units of `old` bytes, in units of `new` bytes."""
        if old == new:
            return offset
        terms = (offset * Polynomial.of(old)).terms
        whole = Polynomial.summing((m, c // new) for m, c in terms if c % new == 0)
        rest = Polynomial.summing((m, c) for m, c in terms if c % new)
        if rest.constant is not None:
            return whole + Polynomial.of(rest.constant // new)
        return whole + self.operation(Operation("/", (rest, Polynomial.of(new)), of_bytes=True))

    def value(self, expr: Expr) -> Polynomial:
        if not is_address(expr):
            return expand(expr, self.leaf)
        match expr:
            case ir.Read(symbol):
                return self.values.get(symbol, Polynomial())
            case ir.Binary(_, base, index) | ir.Row(base, index):
                return self.offset(base, index, -1 if getattr(expr, "op", "+") == "-" else 1)
            case ir.Member(base, index, _, offset):
                place = self.offset(base, index) * Polynomial.of(_unit(base.type)) + Polynomial.of(offset)
                return self.rescaled(place, 1, _unit(expr.type))
            case ir.Select(test, chosen, other):
                tests = self.condition(test, True), self.condition(test, False)
                return self.choice(tests, [self.value(chosen), self.value(other)])
            case ir.Convert(operand) if is_address(operand):
                return self.rescaled(self.value(operand), _unit(operand.type), _unit(expr.type))
        return self.unknown()

    def leaf(self, expr: Expr) -> Polynomial:
        match expr:
            case ir.Read(symbol) if symbol in self.values and symbol.type != BOOL:
                return self.values[symbol]
            case ir.Coordinate(name, ir.ALL_AXES):
                rank, size = Polynomial(), ONE
                for axis in self.axes:
                    rank += size * self.value(ir.coordinate("threadIdx", axis))
                    size *= self.value(ir.coordinate("blockDim", axis))
                return rank if name == "threadIdx" else size
            case ir.Load(base, index):
                place = self.offset(base, index) * Polynomial.of(_unit(base.type))
                key = frozenset(self.buffers.of(base)), place, expr.type
                if len(key[0]) != 1 or key[0] & self.changing:
                    return self.unknown()
                (buffer,) = key[0]
                data = Atom(self.fresh(buffer.name), "data", buffer, key[1].all_atoms)
                return self.loaded.setdefault(key, Polynomial.of(data))
            case ir.Binary("/" | "%" | "&" | ">>" as op, left, right):
                return self.operation(Operation(op, (self.value(left), self.value(right))))
            case ir.Binary("<<", left, right):
                return self.value(left) * self.operation(Operation("<<", (ONE, self.value(right))))
            case ir.Select(test, chosen, other):
                tests = self.condition(test, True), self.condition(test, False)
                return self.choice(tests, [self.value(chosen), self.value(other)])
            case ir.Call(_, (left, right), "min" | "max" as op):
                a, b = self.value(left), self.value(right)
                gap = a - b if op == "max" else b - a
                return self.choice((Condition(">=", gap), Condition(">=", -gap - ONE)), [a, b])
            case ir.Call(_, (operand,), "abs"):
                a = self.value(operand)
                return self.choice((Condition(">=", a), Condition(">=", -a - ONE)), [a, -a])
            case ir.Call(_, arguments, _, ir.Function() as function) if is_small(function) and not contains(
                function.body, ir.Loop
            ):
                work, result = expand_call(function, arguments)
                recorded, conditions = len(self.accesses), self.conditions
                self.body(work)
                del self.accesses[recorded:]  # `loads` has seen the arguments.
                self.conditions = conditions
                return self.value(result) if result else self.unknown()
            case ir.Convert(operand) if operand.type == BOOL:
                return self.choice(
                    (self.condition(operand, True), self.condition(operand, False)), [ONE, ONE - ONE]
                )
            case ir.Convert(operand) if is_integer(operand.type) and bits_of(operand.type) <= bits_of(
                expr.type
            ):
                return self.value(operand)
        return self.unknown(detail=FROM_FLOAT if self.is_float_data(expr) else None)

    def is_float_data(self, expr: Expr) -> bool:
        return any(is_floating(load.type) for load in find(expr, ir.Load)) or bool(reads(expr) & self.data)

    def choice(self, tests: tuple[Condition, Condition], sides: list[Polynomial]) -> Polynomial:
        return sides[0] if len(set(sides)) == 1 else self.operation(Operation("choice", tuple(sides), tests))

    def operation(self, operation: Operation) -> Polynomial:
        leaves = [leaf for condition in operation.conditions for leaf in condition.leaves]
        values = [*operation.operands, *(leaf.value for leaf in leaves)]
        inputs = frozenset[Atom]().union(*(value.all_atoms for value in values))
        if UNKNOWN in leaves:
            inputs |= self.unknown().all_atoms
        if sum(atom.kind == "operation" for atom in inputs) > 12:  # More would take isl too long.
            return self.unknown()
        left, right = (f"({v.text()})" if len(v.terms) > 1 else v.text() for v in operation.operands)
        name = self.fresh("choice") if operation.op == "choice" else f"({left} {operation.op} {right})"
        return Polynomial.of(Atom(name, "operation", operation, inputs))

    def condition(self, expr: Expr, holds: bool) -> Condition:
        match expr:
            case ir.Literal(value):
                return Condition(">=", ONE if bool(value) == holds else -ONE)
            case ir.Read(symbol) if symbol in self.truths:
                return self.truths[symbol][holds]
            case ir.Unary("!", operand):
                return self.condition(operand, not holds)
            case ir.Binary("&&" | "||" as op, left, right):
                parts = self.condition(left, holds), self.condition(right, holds)
                return Condition("and" if (op == "&&") == holds else "or", parts=parts)
            case ir.Convert(operand) if is_integer(operand.type):
                return comparison("!=", self.value(operand), Polynomial(), holds, False)
            case ir.Binary(op, left, right) if is_integer(left.type) and isinstance(left.type, Scalar):
                return comparison(
                    op, self.value(left), self.value(right), holds, left.type.kind == "unsigned"
                )
        return UNKNOWN
