"""Gives an index or a pointer a new variable where it takes on a new meaning.

    x += threadIdx.x;        ->        const float *x_now = x + threadIdx.x;

A variable has one shape across the lanes. This one would be uniform at first and step later, and so
be taken for neither. A parameter is one value for all lanes, so one that changes becomes a variable too.
"""

from dataclasses import replace

from halfconv.analysis.lanes import Lanes
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    changed,
    contains,
    declared,
    defined,
    find,
    map_bodies,
    operands,
    reads,
    rewrite_body,
    substitution,
    without_variables,
)
from halfconv.ir.types import is_index
from halfconv.passes.coordinates import coordinate_shapes


def with_versions(function: Function) -> Function:
    """It must have no `return` or `continue`."""
    body = function.body
    if any(is_index(symbol.type) for symbol in assigned(body)):
        body = without_newly_unread(_versioned(body, Lanes(function, 2, coordinate_shapes(2))), body)
    changing = [symbol for symbol in function.parameters if symbol in assigned(body)]
    copies = {symbol: _version_of(symbol) for symbol in changing}
    setup = tuple(ir.Declare(copy, ir.read(symbol)) for symbol, copy in copies.items())
    return replace(function, body=setup + rewrite_body(body, substitution(copies)) if copies else body)


def _versioned(body: Body, lanes: Lanes) -> Body:
    result: list[Stmt] = []
    versions: dict[Symbol, Symbol] = {}
    outliving = lanes.live.after[id(body[-1])]
    for position, original in enumerate(body):
        if isinstance(original, ir.Loop):  # Its header takes no declaration.
            stmt: Stmt = changed(original, body=original.body and _versioned(original.body, lanes))
        else:
            stmt = map_bodies(original, lambda inner: _versioned(inner, lanes))
        (stmt,) = rewrite_body((stmt,), substitution(versions)) if versions else (stmt,)
        if isinstance(original, ir.Assign) and isinstance(stmt, ir.Assign):
            symbol, value = original.symbol, original.value
            is_mixed = (
                is_index(symbol.type)
                and lanes.of_variable(symbol).stride is None
                and not contains(value, ir.Load)
            )
            ends_here = symbol not in outliving and not contains(body[position:], ir.Break, into_loops=False)
            if is_mixed and ends_here and symbol in lanes.live.after[id(original)]:
                versions[symbol] = _version_of(symbol)
                stmt = ir.Declare(versions[symbol], stmt.value, span=stmt.span)
        result.append(stmt)
    return tuple(result)


def without_newly_unread(body: Body, original: Body) -> Body:
    """Compilers warn of variables that are only set."""
    while unread := _only_set(body) - _only_set(original):
        body = without_variables(body, unread)
    return body


def _only_set(body: Body) -> set[Symbol]:
    """The variables that nothing reads, and that no effect gives a value."""
    of_effects = (
        stmt
        for stmt in find(body, ir.Stmt)
        if isinstance(stmt, ir.Atomic) or any(map(ir.has_effects, operands(stmt)))
    )
    return set(declared(body)) - reads(body) - defined(list(of_effects))


def _version_of(symbol: Symbol) -> Symbol:
    return replace(symbol, name=f"{symbol.name}_now", space="local", authored=False, restrict=False)
