"""Removes what taking structs apart and inlining leave behind. The kernel's own variables stay.

float sum_x;                        float v_x = a + b;
sum_x = a + b;             ->
float v_x = sum_x;
"""

from dataclasses import replace

from halfconv.frontend.bits import without_bit_casts
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Stmt, Symbol
from halfconv.ir.traverse import (
    copied,
    declared,
    map_bodies,
    map_operands,
    reads,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import Array, Pointer, Scalar


def tidied(body: Body, generated: set[Symbol]) -> Body:
    inlined = {one for one in declared(body) if not one.authored and isinstance(one.type, Scalar | Pointer)}
    if not generated and not inlined:
        return body
    body = _apart(body)
    body = _without_unread(without_bit_casts(body, generated), generated | inlined)
    return _merged(body, generated)


def _apart(body: Body) -> Body:
    """Analyses tell expressions apart by identity, and a member's may have been used twice."""
    return tuple(map_bodies(map_operands(stmt, copied), _apart) for stmt in body)


def _named(tree: Stmt) -> set[Symbol]:
    kinds = ir.Read | ir.Assign | ir.Declare | ir.Atomic
    return {node.symbol for node in walk(tree) if isinstance(node, kinds) and node.symbol}


def _written(stmt: Stmt) -> Symbol | None:
    if isinstance(stmt, ir.Store) and isinstance(stmt.base, ir.Read) and isinstance(stmt.base.type, Array):
        return stmt.base.symbol
    return stmt.symbol if isinstance(stmt, ir.Declare | ir.Assign) else None


def _without_unread(body: Body, generated: set[Symbol]) -> Body:
    """Compilers warn of them."""

    def without(body: Body) -> Body:
        kept: list[Stmt] = []
        for stmt in body:
            if _written(stmt) not in unread:
                rest = map_bodies(stmt, without)
                is_emptied = (
                    isinstance(rest, ir.If) and rest is not stmt and not code_of(rest.then + rest.otherwise)
                )
                kept += [] if is_emptied else [rest]
            elif isinstance(value := getattr(stmt, "value", None), ir.Foreign | ir.Collective):
                kept += [ir.Evaluate(value, span=stmt.span)] * ir.has_effects(value)
        return tuple(kept)

    while True:
        nodes = list(walk(body))
        targets = {id(node.base) for node in nodes if isinstance(node, ir.Store) and _written(node)}
        used = {
            node.symbol for node in nodes if isinstance(node, ir.Read | ir.Atomic) and id(node) not in targets
        }
        unread = {node.symbol for node in nodes if isinstance(node, ir.Declare)} & generated - used
        if not unread:
            return body
        body = without(body)


def _merged(body: Body, generated: set[Symbol]) -> Body:
    def inside(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Loop):  # What its header declares is used in its body.
            return replace(stmt, body=_merged(stmt.body, generated))
        return map_bodies(stmt, lambda inner: _merged(inner, generated))

    return _without_copies(_declared_late(tuple(map(inside, body)), generated), generated)


def _declared_late(body: Body, generated: set[Symbol]) -> Body:
    """Joins a declaration to the assignment that first names its variable."""
    result: list[Stmt | None] = []
    waiting: dict[Symbol, int] = {}
    for stmt in body:
        if isinstance(stmt, ir.Declare) and stmt.value is None and stmt.symbol in generated:
            waiting[stmt.symbol] = len(result)
        elif waiting:
            if isinstance(stmt, ir.Assign) and stmt.symbol in waiting and stmt.symbol not in reads(stmt):
                result[waiting[stmt.symbol]] = None
                stmt = ir.Declare(stmt.symbol, stmt.value, span=stmt.span)
            for symbol in _named(stmt):
                waiting.pop(symbol, None)
        result.append(stmt)
    return tuple(stmt for stmt in result if stmt)


def _without_copies(body: Body, generated: set[Symbol]) -> Body:
    """A variable that is copied and then never named again gives way to its copy."""
    if not any(isinstance(stmt, ir.Declare) and stmt.symbol in generated for stmt in body):
        return body
    last = {symbol: position for position, stmt in enumerate(body) for symbol in _named(stmt)}
    result: list[Stmt] = []
    here: set[Symbol] = set()
    renamed: dict[Symbol, Symbol] = {}
    for position, stmt in enumerate(body):
        match stmt:
            case ir.Declare(copy, ir.Read(source)) | ir.Assign(copy, ir.Read(source)) if (
                source in here and last[source] == position and copy.type == source.type
            ):
                before = result[-1]
                value = before.value if isinstance(before, ir.Declare) and before.symbol is source else None
                hides = isinstance(stmt, ir.Declare) and any(one.name == copy.name for one in reads(before))
                if value and not hides:
                    result[-1] = replace(stmt, value=value)
                    here |= {copy} & generated if isinstance(stmt, ir.Declare) else set()
                    continue
                if isinstance(stmt, ir.Declare) and copy in generated and not copy.const:
                    renamed = {old: copy if new is source else new for old, new in renamed.items()}
                    renamed[source] = copy
                    here.add(copy)
                    continue
        if isinstance(stmt, ir.Declare) and stmt.symbol in generated:
            here.add(stmt.symbol)
        result.append(stmt)
    return rewrite_body(tuple(result), substitution(renamed)) if renamed else tuple(result)
