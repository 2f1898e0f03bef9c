"""Moves an element that a thread updates again and again into a float variable.

    y[i] = 0;                           float y_value = 0;
    for (j = 0; j < n; j++)      ->     for (j = 0; j < n; j++)
      y[i] += a[j];                       y_value += a[j];
                                        y[i] = y_value;

Rounded to half at every step, the sum would stall. Another pointer may reach the same element, so
where that cannot be ruled out the thread tests for it, and if so keeps memory up to date as it goes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from halfconv.analysis.accesses import step_of
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    Tree,
    assigned,
    children,
    contains,
    defined,
    find,
    map_bodies,
    map_operands,
    reads,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import BOOL, UNSIGNED

COHERENT = ("__ldcg", "__ldcv", "__stcg", "__stwt")  # These bypass a cache; the others are only hints.


def hold_accumulators(function: Function, narrowed: set[Symbol]) -> Function:
    return replace(function, body=_Promoter(function, narrowed).body(function.body, frozenset()))


@dataclass(frozen=True)
class _Cell:
    base: Expr
    offset: Polynomial

    @staticmethod
    def of(access: ir.Load | ir.Store) -> "_Cell":
        return _Cell(access.base, local_form(access.index))

    def is_at(self, node: Node) -> bool:
        return isinstance(node, ir.Load | ir.Store) and node.base == self.base and _Cell.of(node) == self

    def is_in(self, tree: Tree, kind: type[Node] = Node) -> bool:
        return any(isinstance(node, kind) and self.is_at(node) for node in walk(tree))


class _Promoter:
    def __init__(self, function: Function, narrowed: set[Symbol]) -> None:
        self.buffers, self.narrowed = Buffers(function), narrowed
        self._changes: dict[int, tuple[Stmt, set[Symbol] | None]] = {}

    def body(self, body: Body, done: frozenset[_Cell]) -> Body:
        last_loads = {load: k for k, stmt in enumerate(body) for load in _cells(stmt, ir.Load)}
        for position, stmt in enumerate(body):
            in_loops = _cells(list(find(stmt, ir.Loop)), ir.Store)
            for store in find(stmt, ir.Store):
                cell = _Cell.of(store)
                if (
                    cell not in done
                    and (cell in in_loops or (stmt is store and last_loads.get(cell, 0) > position))
                    and self.buffers.of(store.base) & self.narrowed
                    and self.is_steady(store, stmt)
                ):
                    promoted = self.promote(body, position, store)
                    if promoted:
                        return self.body(promoted, done | {cell})
        return tuple(map_bodies(stmt, lambda inner: self.body(inner, done)) for stmt in body)

    def is_steady(self, store: ir.Store, stmt: Stmt) -> bool:
        """Whether `store` names one element throughout `stmt`, which no other thread may look at
        meanwhile, and control comes out at the end."""
        place = store.base, store.index
        loaded = set[Symbol]().union(*(self.buffers.of(load.base) for load in find(place, ir.Load)))
        changes = self.changes(stmt)
        is_seen = store.intrinsic in COHERENT or self.buffers.of(store.base) & self.buffers.volatile.keys()
        return not (changes is None or is_seen or loaded & self.buffers.written or reads(place) & changes)

    def changes(self, stmt: Stmt) -> set[Symbol] | None:
        """The variables that it defines. None if it jumps away, or lets other threads look at memory."""
        if id(stmt) not in self._changes:  # Every store asks about every statement around it.
            jumps = contains(stmt, ir.Return) or contains(stmt, ir.Break, ir.Continue, into_loops=False)
            is_open = jumps or any(map(_lets_others_see, walk(stmt)))
            self._changes[id(stmt)] = stmt, None if is_open else defined(stmt)
        return self._changes[id(stmt)][1]

    def promote(self, body: Body, position: int, store: ir.Store) -> Body | None:
        cell, first, last = _Cell.of(store), position, position
        while first and self.is_steady(store, body[first - 1]):
            first -= 1
        while last + 1 < len(body) and self.is_steady(store, body[last + 1]):
            last += 1
        mentions = [k for k in range(first, last + 1) if cell.is_in(body[k])]
        first, last = mentions[0], mentions[-1]
        stmt = body[position]
        in_loop = any(
            cell.is_in(loop, ir.Load) and cell.is_in(loop, ir.Store) for loop in find(stmt, ir.Loop)
        )
        read_back = stmt is store and cell.is_in(body[position + 1 : last + 1], ir.Load)
        if not in_loop and not read_back:
            return None
        # The element may be touched early, or written back, only if the original surely writes it.
        written: Expr | None = ir.TRUE
        if not any(cell.is_at(other) for other in body[first : last + 1]):
            first = last = position
            written = _surely_written(stmt, cell)
        if written is None:
            return None
        return body[:first] + self.held(body[first : last + 1], store, written) + body[last + 1 :]

    def held(self, region: Body, store: ir.Store, written: Expr) -> Body:
        cell, element = _Cell.of(store), ir.load(store.base, store.index, store.span)
        name = min(buffer.name for buffer in self.buffers.of(store.base))
        value, setup = Symbol(f"{name}_value", element.type), list[Stmt]()
        write_back = ir.Store(store.base, store.index, ir.read(value), span=store.span)
        aliased = self.overlap(region, store)
        if not isinstance(aliased, ir.Literal):
            flag = Symbol(f"{name}_is_aliased", BOOL, const=True)
            setup.append(ir.Declare(flag, ir.Helper("whenever", (aliased,), type=BOOL)))
            aliased = ir.read(flag)

        def from_variable(node: Node) -> Node:
            return (
                replace(ir.read(value), span=node.span)
                if isinstance(node, ir.Load) and cell.is_at(node)
                else node
            )

        def statement(stmt: Stmt) -> Iterator[Stmt]:
            stmt = map_bodies(map_operands(stmt, lambda operand: rewrite(operand, from_variable)), statements)
            if isinstance(stmt, ir.Store) and cell.is_at(stmt):
                yield ir.Assign(value, stmt.value, span=stmt.span, sugar=stmt.sugar)
                yield from _when(aliased, replace(write_back, value=ir.read(value)))
                return
            yield stmt
            if isinstance(stmt, ir.Store) and self.may_alias(stmt, store):
                newer = ir.Helper("refreshed", (ir.read(value), replace(element)), type=element.type)
                yield from _when(ir.conjunction(aliased, written), ir.Assign(value, newer))

        def statements(body: Body) -> Body:
            return tuple(new for stmt in body for new in statement(stmt))

        if not isinstance(written, ir.Literal):
            flag = Symbol(f"{name}_is_updated", BOOL, const=True)
            setup += [ir.Declare(flag, written), ir.Declare(value, ir.Literal(0.0, type=element.type))]
            written = ir.read(flag)
            setup.append(ir.If(written, (ir.Assign(value, element),)))
        body = statements(region)
        if written == ir.TRUE and cell.is_at(region[0]) and not cell.is_in(region[0], ir.Load):
            assert isinstance(body[0], ir.Assign)
            body = (ir.Declare(value, body[0].value, span=body[0].span), *body[1:])
        elif written == ir.TRUE:
            setup.append(ir.Declare(value, element))
        return (*setup, *body, *(() if aliased == ir.TRUE else _when(written, write_back)))

    def may_alias(self, access: ir.Load | ir.Store, other: ir.Store) -> bool:
        if access.base == other.base and (local_form(access.index) - local_form(other.index)).constant:
            return False  # As two members of a vector are.
        ours, theirs = (self.buffers.of(side.base) & self.narrowed for side in (access, other))
        return any(a is b or not (a.restrict or b.restrict) for a in ours for b in theirs)

    def overlap(self, region: Body, store: ir.Store) -> Expr:
        """A condition that holds if any other access in `region` reaches the element."""
        cell, changing, tests = _Cell.of(store), defined(region), dict[Expr, None]()
        for access, loops in _accesses(region, ()):
            if not cell.is_at(access) and self.may_alias(access, store):
                ends = _extent(access, loops, changing)
                if ends is None or not contains(region, ir.Loop):
                    return ir.TRUE
                tests[ir.Helper("between", (ir.address(store.base, store.index), *ends), type=BOOL)] = None
        return reduce(lambda a, b: ir.binary("||", a, b), tests) if tests else ir.FALSE


def _cells(tree: Tree, kind: type[ir.Load | ir.Store]) -> set[_Cell]:
    return {_Cell.of(node) for node in walk(tree) if isinstance(node, kind)}


def _lets_others_see(node: Node) -> bool:
    is_coherent = isinstance(node, ir.Load | ir.Store) and node.intrinsic in COHERENT
    return is_coherent or isinstance(node, ir.Barrier) or ir.has_effects(node)


def _when(condition: Expr, stmt: Stmt) -> Body:
    return () if condition == ir.FALSE else (stmt,) if condition == ir.TRUE else (ir.If(condition, (stmt,)),)


def _accesses(
    tree: Tree, loops: tuple[ir.Loop, ...]
) -> Iterator[tuple[ir.Load | ir.Store, tuple[ir.Loop, ...]]]:
    for node in [tree] if isinstance(tree, Node) else tree:
        if isinstance(node, ir.Load | ir.Store):
            yield node, loops
        yield from _accesses(children(node), (*loops, node) if isinstance(node, ir.Loop) else loops)


def _surely_written(stmt: Stmt, cell: _Cell) -> Expr | None:
    """A condition, tested beforehand, that says whether `stmt` stores to the cell."""
    if cell.is_at(stmt):
        return ir.TRUE
    inner = stmt.body if isinstance(stmt, ir.Loop | ir.Block) else ()
    if not inner or contains(inner, ir.Break, ir.Continue, into_loops=False):
        return None
    parts = [part for part in inner if cell.is_in(part)]
    tests = [_surely_written(part, cell) for part in parts]
    test = ir.TRUE if ir.TRUE in tests else tests[0] if len(tests) == 1 else None
    if test is None or reads(test) & defined(stmt) or contains(test, ir.Load):
        return None
    if not isinstance(stmt, ir.Loop) or not stmt.tests_first:
        return test
    entry = stmt.condition
    for first in reversed(stmt.start):
        if not isinstance(first, ir.Declare | ir.Assign) or first.value is None:
            return None
        entry = rewrite(entry, substitution({first.symbol: first.value}))
    return ir.conjunction(entry, test)


def _extent(
    access: ir.Load | ir.Store, loops: tuple[ir.Loop, ...], changing: set[Symbol]
) -> tuple[Expr, Expr] | None:
    """Two addresses that every execution of `access` lies between."""
    moving = reads(access.index) & changing
    if reads(access.base) & changing or contains((access.base, access.index), ir.Load) or len(moving) > 1:
        return None
    if not moving:
        return ir.address(access.base, access.index), ir.address(access.base, access.index)
    if access.index.type == UNSIGNED:  # At an end that a test keeps it from, it may have wrapped.
        return None
    (counter,) = moving
    limits = next(filter(None, (_limits(loop, counter) for loop in loops)), None)
    if limits is None or local_form(access.index).slope(variable_atom(counter)) is None:
        return None
    if reads(limits) & changing or contains(limits, ir.Load):
        return None
    first, last = (
        rewrite(access.index, substitution({counter: ir.converted(at, counter.type)})) for at in limits
    )
    return ir.address(access.base, _simplified(first)), ir.address(access.base, _simplified(last))


def _limits(loop: ir.Loop, counter: Symbol) -> tuple[Expr, Expr] | None:
    """Where a counter starts and what it is compared with, if it moves steadily from one to the other."""
    match loop.start, loop.condition, loop.step:
        case (
            [ir.Declare(symbol, Expr() as first) | ir.Assign(symbol, first)],
            ir.Binary("<" | "<=" | ">" | ">=", left, bound),
            [ir.Assign() as step],
        ) if symbol is counter and step.symbol is counter and counter not in assigned(loop.body):
            amount = step_of(step)
            is_counter = local_form(left) == Polynomial.of(variable_atom(counter))
            if is_counter and amount is not None and not reads(amount) & defined(loop):
                return first, bound
    return None


def _simplified(index: Expr) -> Expr:
    """Drops the terms that a counter of zero leaves behind."""

    def rule(node: Expr) -> Expr:
        zero = ir.number(0, node.type)
        if (
            not isinstance(node, ir.Binary)
            or node.op not in ("+", "*")
            or zero not in (node.left, node.right)
        ):
            return node
        return zero if node.op == "*" else node.right if node.left == zero else node.left

    return rewrite(index, rule)
