"""Checks the invariants that every pass must keep. A failure here is halfconv's bug, never the user's."""

from functools import partial

from halfconv.ir.nodes import (
    COMPARISONS,
    Assign,
    Atomic,
    Binary,
    Body,
    Declare,
    Evaluate,
    Expr,
    Function,
    If,
    Load,
    Loop,
    Node,
    Read,
    Select,
    Stmt,
    Store,
    Symbol,
    has_effects,
)
from halfconv.ir.traverse import map_bodies, operands
from halfconv.ir.types import (
    BOOL,
    VOID,
    Array,
    Pack,
    Pointer,
    Type,
    element_of,
    innermost,
    is_integer,
    lane_type,
)


class BrokenInvariant(Exception):
    pass


def verify(function: Function, after: str) -> Function:
    try:
        _check_body(function.body, set(function.parameters))
    except BrokenInvariant as broken:
        raise BrokenInvariant(f"{after} broke {function.name}: {broken}") from None
    return function


def _check_body(body: Body, outer: set[Symbol]) -> Body:
    _check_statements(body, set(outer))
    return body


def _check_statements(body: Body, scope: set[Symbol]) -> None:
    for stmt in body:
        visible = scope
        if isinstance(stmt, Declare):
            scope.add(stmt.symbol)
        if isinstance(stmt, Loop):
            visible = set(scope)
            _check_statements(stmt.start, visible)
        _check(stmt, visible)
        map_bodies(stmt, partial(_check_body, outer=visible))


def _check(node: Node, scope: set[Symbol]) -> None:
    named = node.symbol if isinstance(node, Read | Assign | Atomic) else None
    if named and named not in scope and named.space != "module":
        raise BrokenInvariant(f"{named.name} is out of scope at {node.span}")
    if isinstance(node, Expr | Stmt) and not _is_well_typed(node):
        raise BrokenInvariant(f"ill-typed {type(node).__name__} at {node.span}")
    sets_lane = isinstance(node, Store) and isinstance(node.base.type, Pack)
    for operand in operands(node):
        if has_effects(operand) and not isinstance(node, Declare | Assign | Evaluate) and not sets_lane:
            raise BrokenInvariant(f"an effect stands inside a {type(node).__name__} at {node.span}")
        _check(operand, scope)


def _is_well_typed(node: Expr | Stmt) -> bool:
    match node:
        case Read(symbol):
            return node.type == symbol.type
        case Load(base, index):
            return node.type == element_of(base.type) and is_integer(index.type)
        case Store(base, index, value):
            return _agree(value.type, element_of(base.type)) and is_integer(index.type)
        case Assign(symbol, value) | Declare(symbol, Expr() as value):
            return _agree(symbol.type, value.type)
        case If(condition) | Loop(_, condition):
            return condition.type == BOOL
        case Select(condition, chosen, other):
            return condition.type == BOOL and _agree(chosen.type, node.type) and _agree(other.type, node.type)
        case Binary(op, left, right) if op not in ("<<", ">>") and not isinstance(left.type, Pointer | Array):
            result = BOOL if op in COMPARISONS else lane_type(left.type)
            return lane_type(left.type) == lane_type(right.type) and lane_type(node.type) == result
    return True


def _agree(a: Type, b: Type) -> bool:
    if isinstance(a, Pointer | Array) and isinstance(b, Pointer | Array):
        return innermost(a) == innermost(b) or VOID in (innermost(a), innermost(b))
    return a == b
