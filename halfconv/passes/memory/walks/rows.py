"""Finds the rows that a loop walks, and writes an iteration in terms of one variable for each.

    y[j] += a[i * n + j];        ->        y_value += a_value;      // Loaded before, and stored after.

Iterations are independent already. Each surely touches its element of every row, so those may be moved.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from halfconv.analysis.accesses import Access, element_bytes
from halfconv.analysis.buffers import Buffers, holds_pointers
from halfconv.analysis.iterations import Fold, Independent, counter_at
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import Scalar, bits_of, element_of, innermost, is_floating, is_integer
from halfconv.passes.streams import stays_in_order, streams_of, without_unread

FAR = 16  # Elements from one iteration to the next, at which each has a sector to itself anyway.

Place = tuple[Symbol, Polynomial]  # A buffer, and an index at the first iteration.


@dataclass(frozen=True, eq=False)
class Row:
    buffer: Symbol
    index: Polynomial  # At the first iteration, like `address`.
    address: Expr
    nodes: tuple[ir.Load | ir.Store, ...]
    is_loaded: bool  # Or else it is overwritten unread.

    @property
    def place(self) -> Place:
        return self.buffer, self.index

    @property
    def is_stored(self) -> bool:
        return any(isinstance(node, ir.Store) for node in self.nodes)

    def variable(self) -> Symbol:
        return Symbol(f"{self.buffer.name}_value", element_of(self.address.type))


@dataclass(frozen=True, eq=False)
class Walk:
    loop: ir.Loop
    counter: Symbol
    start: Expr
    folds: tuple[Fold, ...]
    rows: tuple[Row, ...]
    fixed: frozenset[Symbol]  # The author's parameters that never change.
    width: int  # The iterations that one access of 16 bytes covers.

    @property
    def bound(self) -> Expr:
        return operands(self.loop.condition)[1]

    @property
    def fixed_length(self) -> Expr | None:
        """Its trips, if they are a parameter or a constant, and so a launcher can test them."""
        bound = self.bound
        is_widened = isinstance(bound, ir.Convert) and bits_of(bound.type) >= bits_of(bound.operand.type)
        bound = operands(bound)[0] if is_widened else bound
        is_fixed = isinstance(bound, ir.Literal) or (
            isinstance(bound, ir.Read) and bound.symbol in self.fixed
        )
        is_from_zero = rewrite(self.start, without_zero) == ir.number(0, self.start.type)
        is_below = getattr(self.loop.condition, "op", "") == "<"
        return bound if is_fixed and is_from_zero and is_below and is_integer(bound.type) else None


@dataclass(frozen=True, eq=False)
class Step:
    """One iteration. Its body may use variables that another step has loaded or set."""

    walk: Walk
    loads: Mapping[Symbol, Row]
    body: Body
    stores: Mapping[Symbol, Row]
    elements: frozenset[Symbol]  # Those of all its rows.


def walk_of(
    loop: ir.Loop,
    found: Independent,
    accesses: Sequence[Access],
    depth: int,
    buffers: Buffers,
    widest: int,
    fixed: frozenset[Symbol],
) -> Walk | None:
    """None if lanes would spread any of the loop's `accesses` over more sectors."""
    (first,) = loop.start
    assert isinstance(first, ir.Declare | ir.Assign) and first.value
    if stays_in_order(loop) or contains(first, ir.Load):
        return None
    of_node = {id(access.node): access for access in accesses}
    at_start = substitution({found.counter: first.value})
    rows: dict[Place, Row] = {}
    for stream in streams_of(loop, found.counter, buffers):
        access = of_node.get(id(stream.first))
        counter = access and counter_at(access, depth)
        slope = access.index.slope(counter) if access and counter else None
        if not access or not counter or slope is None or len(buffers.of(stream.first.base)) != 1:
            return None
        if slope.constant is None or not 0 < abs(slope.constant) < FAR:
            continue
        index = access.index - Polynomial.of(counter)
        buffer = access.buffer
        is_plain = buffer.space == "parameter" and buffer not in buffers.reinterpreted
        is_plain &= not holds_pointers(buffer.type) and isinstance(innermost(buffer.type), Scalar)
        if not (stream.is_wide and stream.address and is_plain) or (access.buffer, index) in rows:
            return None
        is_overwritten = isinstance(stream.first, ir.Store) and stream.first is stream.sure[0]
        address = rewrite(rewrite(stream.address, at_start), without_zero)
        nodes = tuple(stream.nodes.values())
        rows[access.buffer, index] = Row(access.buffer, index, address, nodes, not is_overwritten)
    if not any(is_floating(element_of(row.address.type)) for row in rows.values()):
        return None
    width = min(widest, *(ACCESS_BYTES // element_bytes(row.address.type) for row in rows.values()))
    walk = Walk(loop, found.counter, first.value, found.folds, tuple(rows.values()), fixed, width)
    return walk if all(isinstance(one.type, Scalar) for one in declared(step_of(walk).body)) else None


def without_zero(node: Node) -> Node:
    match node:
        case ir.Convert(ir.Literal(0, None)) if isinstance(node.type, Scalar) and not is_floating(node.type):
            return ir.number(0, node.type)
        case ir.Binary("+" | "-", left, ir.Literal(0, None)) if left.type == node.type:
            return left
        case ir.Binary("+", ir.Literal(0, None), right) if right.type == node.type:
            return right
    return node


def remainder(index: Polynomial, width: int) -> Polynomial:
    """Two indices with the same one are equally aligned."""
    return Polynomial.summing((monomial, factor % width) for monomial, factor in index.terms)


def is_shared(row: Row, position: Atom) -> bool:
    """Whether neighbouring threads walk the very same elements."""
    return not any(atom == position or atom.kind == "unknown" for atom in row.index.all_atoms)


def step_of(walk: Walk, variables: Mapping[Row, Symbol] | None = None) -> Step:
    variables = variables or {row: row.variable() for row in walk.rows}
    of_node = {id(node): variables[row] for row in walk.rows for node in row.nodes}

    def expression(expr: Expr) -> Expr:
        return ir.read(of_node[id(expr)]) if id(expr) in of_node else map_operands(expr, expression)

    def statement(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Store) and id(stmt) in of_node:
            return ir.Assign(of_node[id(stmt)], expression(stmt.value), span=stmt.span)
        return map_bodies(map_operands(stmt, expression), lambda body: tuple(map(statement, body)))

    body = _with_own_variables(walk, tuple(map(statement, walk.loop.body)))
    loads = {variables[row]: row for row in walk.rows if row.is_loaded}
    stores = {variables[row]: row for row in walk.rows if row.is_stored}
    return Step(walk, loads, without_unread(body), stores, frozenset(variables.values()))


def _with_own_variables(walk: Walk, body: Body) -> Body:
    """Declares anew what is declared outside the loop, and carries nothing between iterations."""
    outer = assigned(walk.loop.body) - set(declared(body)) - {fold.symbol for fold in walk.folds}
    for old in dict.fromkeys(one.symbol for one in find(body, ir.Assign) if one.symbol in outer):
        new = replace(old, space="local")
        body = rewrite_body(body, substitution({old: new}))
        at, first = next((at, stmt) for at, stmt in enumerate(body) if new in assigned(stmt) | reads(stmt))
        if isinstance(first, ir.Assign) and first.symbol is new:
            body = (*body[:at], ir.Declare(new, first.value, span=first.span), *body[at + 1 :])
        else:
            body = (*body[:at], ir.Declare(new), *body[at:])
    return body
