"""Gives the threads away from a border a copy of the code where no index is clamped, wrapped or tested.

    int left = max(x - 1, 0);                     if (x - 1 >= 0) { int left = x - 1; y[x] = a[left]; }
    y[x] = a[left];                     ->        else { int left = max(x - 1, 0); y[x] = a[left]; }

There the accesses are contiguous. The second copy is right for every thread, so a pack takes the first only
if all its lanes pass, and the second otherwise, with no mask. The tests only add and compare integers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from halfconv.analysis.lanes import Lanes
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.analysis.streams import Streams, transfers_in
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol, binary, read
from halfconv.ir.traverse import (
    assigned,
    conjuncts,
    contains,
    copied_body,
    declared,
    defined,
    find,
    map_bodies,
    meets,
    operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import INT, Pointer, Scalar, bits_of, is_enumeration, is_integer
from halfconv.passes.coordinates import coordinate_shapes
from halfconv.passes.memory.tiles.forms import all_of
from halfconv.passes.versions import without_newly_unread

INTERIOR = "interior"  # The `sugar` of an `if` whose second side is right whatever the test says.
MOST_NODES, MOST_IN_TEST = 1500, 40


def with_interiors(function: Function) -> Function:
    """It must have no `return` or `continue`."""
    if not any(_may_clamp(node) or _guarded_side(node) is not None for node in walk(function.body)):
        return function
    numbered = replace(function, body=_numbered(function.body))
    splitter = _Splitter(numbered)
    body = splitter.body(numbered.body, set())
    if not any(map(is_interior, walk(body))):
        return function
    split = replace(function, body=without_newly_unread(body, function.body))
    gains = splitter.frees_neighbours or _scattered(split, _lanes(split)) < _scattered(
        numbered, splitter.lanes
    )
    return split if gains else function


def _lanes(function: Function) -> Lanes:
    return Lanes(function, 2, coordinate_shapes(2))


def _scattered(function: Function, lanes: Lanes) -> int:
    body = rewrite_body(
        function.body, lambda node: replace(node, otherwise=()) if is_interior(node) else node
    )
    return sum(lanes.stride_of(one) is None for one, _ in transfers_in(body))


def is_interior(node: Node) -> bool:
    return isinstance(node, ir.If) and node.sugar == INTERIOR


def _is_index(expr: Expr) -> bool:
    return is_integer(expr.type) and bits_of(expr.type) >= 32 and not is_enumeration(expr.type)


def _may_clamp(node: Node) -> bool:
    match node:
        case ir.Call(_, (_, _), "min" | "max") | ir.Select():
            return _is_index(node)
        case ir.Binary("%", ir.Binary("+" | "-") as left, right):
            return _is_wrapped(left, right)
    return isinstance(node, ir.If) and _as_choice(node) is not node


def _guarded_side(node: Node) -> bool | None:
    """For a test of indices that stands before loads alone, the outcome that leads to them."""
    match node:
        case ir.If(test, chosen, other) | ir.Select(test, chosen, other) if _is_plain(test):
            loads = [contains(side, ir.Load) for side in (chosen, other)]
            if loads[0] != loads[1] and not contains(node, ir.Store, ir.Atomic, ir.Loop, ir.Break):
                return loads[0]
    return None


def _is_wrapped(value: Expr, length: Expr) -> bool:
    """As in `(x + 1) % n` and `(x + n - 1) % n`."""
    return bool(local_form(value).offset) and (isinstance(length, ir.Literal) or bool(reads(length)))


def _is_plain(expr: Expr) -> bool:
    """Whether any thread may work it out, at any time."""
    return all(
        isinstance(node, ir.Read | ir.Literal | ir.Coordinate | ir.Convert | ir.Select | ir.Unary)
        or (isinstance(node, ir.Binary) and node.op not in ("/", "%"))
        or (isinstance(node, ir.Call) and node.op in ("min", "max", "mul"))
        for node in walk(expr)
    )


def _as_choice(stmt: Stmt) -> Stmt:
    """`if (x < 0) x = 0;` as `x = x < 0 ? 0 : x;`."""
    if not isinstance(stmt, ir.If) or not _is_plain(stmt.condition):
        return stmt
    match (
        [_as_choice(one) for one in code_of(stmt.then)],
        [_as_choice(one) for one in code_of(stmt.otherwise)],
    ):
        case [ir.Assign(symbol, chosen)], [] if _is_index(chosen):
            other: Expr = read(symbol)
        case [ir.Assign(symbol, chosen)], [ir.Assign(same, other)] if same is symbol and _is_index(chosen):
            pass
        case _:
            return stmt
    if symbol.space != "local" or not (_is_plain(chosen) and _is_plain(other)):
        return stmt
    return ir.Assign(symbol, ir.Select(stmt.condition, chosen, other, type=chosen.type), span=stmt.span)


def _numbered(body: Body) -> Body:
    """An index that only this body sets gets a variable for each of its values."""
    body = tuple(_inside(_as_choice(stmt), _numbered) for stmt in body)
    nested = assigned(stmt for stmt in body if not isinstance(stmt, ir.Assign))
    own = {stmt.symbol for stmt in body if isinstance(stmt, ir.Declare) and _is_index(read(stmt.symbol))}
    result: list[Stmt] = []
    versions: dict[Symbol, Symbol] = {}
    for stmt in body:
        new = rewrite(stmt, substitution(versions)) if versions else stmt
        if isinstance(stmt, ir.Assign) and isinstance(new, ir.Assign) and stmt.symbol in own - nested:
            versions[stmt.symbol] = replace(stmt.symbol, authored=False)
            new = ir.Declare(versions[stmt.symbol], new.value, span=stmt.span)
        result.append(new)
    return tuple(result)


class _Splitter:
    def __init__(self, function: Function) -> None:
        self.lanes, self.form_of = _lanes(function), Streams(function).settled_form
        self.frees_neighbours = False

    def body(self, body: Body, counters: set[Symbol]) -> Body:
        """An index that `counters` move would seldom be aligned, so its clamp stays."""
        for position, stmt in enumerate(body):
            if self.is_at_border(stmt) and (branch := self.split(body[position:], counters)):
                return (*body[:position], branch)
        return tuple(
            _inside(stmt, partial(self.body, counters=counters | assigned(getattr(stmt, "step", ()))))
            for stmt in body
        )

    def is_at_border(self, stmt: Stmt) -> bool:
        own = [stmt, *walk(operands(stmt))]
        guarded = find([node for node in own if _guarded_side(node) is not None], ir.Load)
        is_simple = isinstance(stmt, ir.Declare | ir.Assign | ir.Store)
        return any(self.form_of(load.index).offset for load in guarded) or (
            is_simple and any(map(_may_clamp, own))
        )

    def split(self, rest: Body, counters: set[Symbol]) -> Stmt | None:
        is_plain = all(
            one.space == "local" and isinstance(one.type, Scalar | Pointer) for one in declared(rest)
        )
        leaves = contains(rest, ir.Break, into_loops=False)
        if meets(rest) or leaves or not is_plain or sum(1 for _ in walk(rest)) > MOST_NODES:
            return None
        resolver = _Resolver(self, rest, counters)
        if resolver.resolved(rest[:1]) == rest[:1]:
            return None
        inner = resolver.resolved(rest)
        self.frees_neighbours |= resolver.has_opened
        inner = copied_body(rewrite_body(inner, substitution({one: replace(one) for one in declared(inner)})))
        return ir.If(all_of(resolver.tests.values()), inner, rest, sugar=INTERIOR, span=rest[0].span)


def _flattened(body: Body) -> Body:
    """The sides that were chosen join the statements around them, where their names may be taken."""
    result: list[Stmt] = []
    for stmt in (map_bodies(stmt, _flattened) for stmt in body):
        if isinstance(stmt, ir.Block) and stmt.sugar == INTERIOR:
            own = {one: replace(one, authored=False) for one in declared(stmt.body)}
            result += rewrite_body(stmt.body, substitution(own))
        else:
            result.append(stmt)
    return tuple(result)


def _inside(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """A loop's header takes no new statement."""
    return replace(stmt, body=change(stmt.body)) if isinstance(stmt, ir.Loop) else map_bodies(stmt, change)


class _Resolver:
    """Replaces each clamp by its usual outcome, and collects the tests under which it is that."""

    def __init__(self, splitter: _Splitter, rest: Body, counters: set[Symbol]) -> None:
        self.lanes, self.form_of = splitter.lanes, splitter.form_of
        self.unknown, self.changing = defined(rest), assigned(rest)
        self.counters = set(map(variable_atom, counters))
        self.has_opened = False  # Whether a load has lost its guard.
        self.values: dict[Symbol, Expr] = {}  # In terms of what is known where the tests will stand.
        self.tests: dict[tuple[str, Polynomial], ir.Binary] = {}

    def resolved(self, body: Body) -> Body:
        return _flattened(rewrite_body(body, self.rule))

    def known(self, expr: Expr) -> Expr | None:
        spelt = rewrite(expr, substitution(self.values))
        is_small = sum(1 for _ in walk(spelt)) <= MOST_IN_TEST
        is_fixed = all(one not in self.unknown and one.space != "module" for one in reads(spelt))
        return spelt if is_small and is_fixed and _is_plain(spelt) else None

    def stride(self, expr: Expr) -> int | None:
        if not (spelt := self.known(expr)):
            return None
        stride = self.lanes.shape(spelt).stride
        slopes = map(self.form_of(spelt).slope, self.counters if stride else ())
        return None if any(slope is None or slope.constant for slope in slopes) else stride

    def rule(self, node: Node) -> Node:
        if isinstance(node, ir.If | ir.Select) and (holds := _guarded_side(node)) is not None:
            tests = conjuncts(node.condition if holds else ir.negation(node.condition))
            strides = list(map(self.strides, tests))
            if {0, 1} in strides and all(one in ({0}, {0, 1}) for one in strides):
                self.has_opened = all(map(self.note, tests))
                if isinstance(node, ir.Select):
                    return node.chosen if holds else node.other
                return ir.Block(node.then if holds else node.otherwise, sugar=INTERIOR)
        match node:
            case ir.Declare(symbol, Expr() as value) if _is_index(value) and symbol not in self.changing:
                if spelt := self.known(value):
                    self.values[symbol] = spelt
            case ir.Call(_, (one, other), "min" | "max" as op) if (
                _is_index(node) and one.type == other.type == node.type
            ):
                value, bound = (one, other) if self.stride(one) else (other, one)
                return value if self.assumes(binary("<=" if op == "min" else ">=", value, bound)) else node
            case ir.Select(test, chosen, other) if _is_index(node):
                holds = self.usually(test, chosen, other)
                if holds is not None and self.assumes(test if holds else ir.negation(test)):
                    return chosen if holds else other
            case ir.Binary("%", value, length) if (
                _may_clamp(node) and _is_index(node) and self.stride(value) == 1
            ):
                is_raised = bool(local_form(length).atoms & local_form(value).atoms)
                inside = binary("-", value, length) if is_raised else value
                zero = ir.number(0, value.type)
                tests = binary(">=", value, length if is_raised else zero), binary("<", inside, length)
                if self.stride(length) == 0 and all(map(self.assumes, tests)):
                    return inside
        return node

    def usually(self, test: Expr, chosen: Expr, other: Expr) -> bool | None:
        """The side that steps with the lanes. If both do, a border is at a number, or at a variable end."""
        steps = self.stride(chosen) == 1, self.stride(other) == 1
        if not any(steps) or not isinstance(test, ir.Binary) or test.op not in ir.COMPARISONS:
            return None
        if test.op in ("==", "!="):
            return test.op == "!="
        if not all(steps):
            return steps[0]
        is_left = bool(self.stride(test.left))
        is_near_zero = local_form(test.right if is_left else test.left).constant is not None
        return (test.op[0] == ">") == (is_left == is_near_zero)

    def strides(self, test: Expr) -> set[int | None]:
        """Of its two sides, if it compares indices and may hold in more than one lane."""
        if isinstance(test, ir.Binary) and test.op in ("<", "<=", ">", ">=", "!=") and _is_index(test.left):
            return {self.stride(test.left), self.stride(test.right)}
        return set()

    def assumes(self, test: Expr) -> bool:
        """If it compares a position with what all lanes share."""
        return self.strides(test) == {0, 1} and self.note(test)

    def note(self, test: Expr) -> bool:
        spelt = rewrite(test, substitution(self.values))
        assert isinstance(spelt, ir.Binary)
        gap = local_form(spelt.left) - local_form(spelt.right)
        # Of two signed tests that differ by a constant, one implies the other.
        is_ordered = spelt.op != "!=" and all(one.type == INT for one in find(spelt.left, Expr))
        is_ordered = is_ordered and all(one.type == INT for one in find(spelt.right, Expr))
        key = (spelt.op, gap - Polynomial.of(gap.offset)) if is_ordered else (repr(spelt), gap)
        before = self.tests.get(key)
        more = (gap - local_form(before.left) + local_form(before.right)).offset if before else 0
        if before is None or more * (1 if spelt.op[0] == "<" else -1) > 0:
            self.tests[key] = spelt
        return True
