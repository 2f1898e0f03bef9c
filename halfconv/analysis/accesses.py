"""Executes a kernel symbolically, to find each access's index and the conditions under which it happens.

Conditions err on the side of "may happen". `Access.exact` says when they do not err.
"""

from dataclasses import dataclass
from itertools import count

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.polynomial import Atom, Polynomial, expand, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.exits import always_exits
from halfconv.ir.inline import expand as expand_call
from halfconv.ir.inline import is_small
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import assigned, contains, defined, find, module_variables, operands, reads
from halfconv.ir.types import BOOL, Scalar, bits_of, count_of, element_of, innermost, is_floating, is_integer

ONE = Polynomial.of(1)
FROM_FLOAT = "from a float"  # The detail of an unknown that float data decides.
THREAD_X = Atom("threadIdx.x", "coordinate")


@dataclass(frozen=True)
class Condition:
    """`value >= 0`, `value = 0`, an "and" or "or" of `parts`, or "unknown"."""

    op: str
    value: Polynomial = ONE
    parts: tuple["Condition", ...] = ()

    @property
    def leaves(self) -> list["Condition"]:
        return [leaf for part in self.parts for leaf in part.leaves] if self.parts else [self]


UNKNOWN = Condition("unknown")


@dataclass(frozen=True)
class Operation:
    """The detail of an atom that is a quotient, a remainder, or a choice between `operands`."""

    op: str
    operands: tuple[Polynomial, ...]
    conditions: tuple[Condition, ...] = ()  # For a choice: when each operand may be the one.


@dataclass(frozen=True, eq=False)
class Access:
    node: ir.Load | ir.Store | ir.Atomic
    buffer: Symbol
    index: Polynomial  # In elements.
    conditions: tuple[Condition, ...]
    counters: tuple[Atom, ...]  # One per loop around it, counting iterations from 0.

    @property
    def writes(self) -> bool:
        return not isinstance(self.node, ir.Load)

    @property
    def element_bytes(self) -> int:
        return bits_of(innermost(self.buffer.type)) // 8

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


def find_accesses(function: Function, local_arrays: bool = False) -> list[Access]:
    """Every access to a parameter's buffer or a module's array, in source order."""
    executor = _Executor(function)
    executor.body(function.body)
    return [access for access in executor.accesses if local_arrays or access.buffer.space != "local"]


class _Executor:
    def __init__(self, function: Function) -> None:
        self.buffers = Buffers(function)
        self.accesses: list[Access] = []
        self.conditions: tuple[Condition, ...] = ()
        self.counters: tuple[Atom, ...] = ()
        self.serial = count()
        self.loaded: dict[tuple[frozenset[Symbol], Polynomial], Polynomial] = {}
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
        changing, steps = assigned(loop.body + loop.step), _steps(loop)
        counter = Atom(self.fresh(next((symbol.name for symbol in steps), "iteration")), "counter")
        entry = self.condition(loop.condition, True) if loop.tests_first else Condition(">=")
        induced = {
            symbol: self.values[symbol] + self.value(step) * Polynomial.of(counter)
            for symbol, step in steps.items()
            if symbol in self.values
        }
        self.counters = (*counters, counter)
        self.forget(changing)
        self.values |= induced
        self.conditions = (*conditions, Condition(">=", Polynomial.of(counter)), entry)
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
        index = self.value(node.base) + self.value(node.index)
        for buffer in sorted(self.buffers.of(node.base), key=lambda buffer: buffer.name):
            same_size = bits_of(innermost(buffer.type)) == bits_of(innermost(node.base.type))
            at = index if same_size else self.unknown()
            self.accesses.append(Access(node, buffer, at, self.conditions, self.counters))

    def value(self, expr: Expr) -> Polynomial:
        if not is_address(expr):
            return expand(expr, self.leaf)
        match expr:
            case ir.Read(symbol):
                return self.values.get(symbol, Polynomial())
            case ir.Binary(_, base, index) | ir.Row(base, index):
                step = self.value(index) * Polynomial.of(count_of(element_of(base.type)))
                return self.value(base) + (-step if getattr(expr, "op", "+") == "-" else step)
            case ir.Select(test, chosen, other):
                tests = self.condition(test, True), self.condition(test, False)
                return self.choice(tests, [self.value(chosen), self.value(other)])
            case ir.Convert(operand) if bits_of(innermost(operand.type)) == bits_of(innermost(expr.type)):
                return self.value(operand)
        return self.unknown()

    def leaf(self, expr: Expr) -> Polynomial:
        match expr:
            case ir.Read(symbol) if symbol in self.values and symbol.type != BOOL:
                return self.values[symbol]
            case ir.Load(base, index):
                key = frozenset(self.buffers.of(base)), self.value(base) + self.value(index)
                if len(key[0]) != 1 or key[0] & self.buffers.written:
                    return self.unknown()
                (buffer,) = key[0]
                data = Atom(self.fresh(buffer.name), "data", buffer, key[1].all_atoms)
                return self.loaded.setdefault(key, Polynomial.of(data))
            case ir.Binary("/" | "%" | "&" | ">>" as op, left, right):
                return self.operation(Operation(op, (self.value(left), self.value(right))))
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
                return _comparison("!=", self.value(operand), Polynomial(), holds, False)
            case ir.Binary(op, left, right) if is_integer(left.type) and isinstance(left.type, Scalar):
                return _comparison(
                    op, self.value(left), self.value(right), holds, left.type.kind == "unsigned"
                )
        return UNKNOWN


def _comparison(op: str, left: Polynomial, right: Polynomial, holds: bool, unsigned: bool) -> Condition:
    if op in ("==", "!="):
        differs = Condition(
            "or", parts=(Condition(">=", left - right - ONE), Condition(">=", right - left - ONE))
        )
        return Condition("=", left - right) if (op == "==") == holds else differs
    small, large = (left, right) if (op in ("<", "<=")) == holds else (right, left)
    plain = Condition(">=", large - small - ONE if (op in ("<", ">")) == holds else large - small)
    # An unsigned value that has gone below zero is larger than any other.
    if unsigned and any(coefficient < 0 for _, coefficient in small.terms):
        return Condition("and", parts=(plain, Condition(">=", small)))
    if unsigned and any(coefficient < 0 for _, coefficient in large.terms):
        return Condition("or", parts=(plain, Condition(">=", -large - ONE)))
    return plain


def _steps(loop: ir.Loop) -> dict[Symbol, Expr]:
    """The variables that grow by the same amount in every iteration."""
    everything = loop.body + loop.step
    every_time = loop.step if contains(loop.body, ir.Continue, into_loops=False) else everything
    changing = defined(everything)
    updates = [node.symbol for node in find(everything, ir.Assign)]
    steps: dict[Symbol, Expr] = {}
    for stmt in (*loop.step, *every_time):
        if isinstance(stmt, ir.Assign) and updates.count(stmt.symbol) == 1:
            step = step_of(stmt)
            if step is not None and not reads(step) & changing:
                steps[stmt.symbol] = step
    return steps


def step_of(stmt: ir.Assign) -> Expr | None:
    """`s`, if the statement amounts to `x += s` on an integer or a pointer."""
    value = stmt.value
    while isinstance(value, ir.Convert) and bits_of(value.type) >= 32:
        value = value.operand
    if not isinstance(value, ir.Binary) or value.op not in ("+", "-") or not is_integer(value.right.type):
        return None
    itself = Polynomial.of(variable_atom(stmt.symbol))
    if local_form(value.left) == itself:
        return value.right if value.op == "+" else ir.Unary("-", value.right, type=value.right.type)
    return value.left if value.op == "+" and local_form(value.right) == itself else None
