"""Puts together again a vector that was read or written through `__ldcs` or its kin, and was not narrowed.

    float x = __ldcs(&p[i].x);        ->        const float4 whole = __ldcs(&p[i]);
    float y = __ldcs(&p[i].y);                  float x = whole.x, y = whole.y;

The compiler merges plain accesses to members by itself. These are assembly to it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import changed, defined, map_bodies, reads, walk
from halfconv.ir.types import VOID, Opaque, Pack, Vector, vector_of
from halfconv.passes.vectors import stores_of_vector

_OVERLOADED = re.compile(r"(u?(char|short|int)|float)[24]|(u?longlong|double)2")


def merge_cached(function: Function) -> Function:
    accesses = (node for node in walk(function.body) if isinstance(node, ir.Load | ir.Store))
    if not any(access.intrinsic and _vector(access.base) for access in accesses):
        return function
    return replace(function, body=_body(function.body))


def _vector(row: Expr) -> Vector | None:
    vector = vector_of(row.base.type) if isinstance(row, ir.Row) else None
    return vector if vector and _OVERLOADED.fullmatch(vector.name) else None


def _loaded(stmt: Stmt) -> ir.Load | None:
    """The member that it puts in a variable, or in a lane of one."""
    sets_lane = isinstance(stmt, ir.Store) and isinstance(stmt.base.type, Pack)
    value = getattr(stmt, "value", None) if sets_lane or isinstance(stmt, ir.Declare | ir.Assign) else None
    is_member = isinstance(value, ir.Load) and value.intrinsic and isinstance(value.index, ir.Literal)
    return value if isinstance(value, ir.Load) and is_member and _vector(value.base) else None


def _body(body: Body) -> Body:
    result: list[Stmt] = []
    position = 0
    while position < len(body):
        stores, loads = stores_of_vector(body, position), tuple(takewhile(_loaded, body[position:]))
        if stores and stores[0].intrinsic and _vector(stores[0].base):
            result.append(_whole_store(stores))
            position += len(stores)
        elif len(loads) > 1:
            result += _whole_loads(loads)
            position += len(loads)
        else:
            result.append(map_bodies(body[position], _body))
            position += 1
    return tuple(result)


def _whole_store(stores: list[ir.Store]) -> Stmt:
    first = stores[0]
    vector = _vector(first.base)
    assert vector and isinstance(first.base, ir.Row)
    members = ", ".join(f"{{{position}}}" for position, _ in enumerate(stores, 1))
    text = f"{first.intrinsic}(&{{0:place}}, make_{vector.name}({members}))"
    operands = (ir.address(first.base.base, first.base.index), *(store.value for store in stores))
    return ir.Evaluate(ir.Foreign(text, operands, "own", type=VOID), span=first.span)


def _whole_loads(run: Body) -> Iterator[Stmt]:
    wholes: dict[Expr, Symbol] = {}
    for stmt in run:
        load = _loaded(stmt)
        assert load and isinstance(load.base, ir.Row) and isinstance(load.index, ir.Literal)
        row, vector = load.base, _vector(load.base)
        assert vector
        if row not in wholes:
            wholes[row] = Symbol("whole", Opaque(vector.name), const=True)
            address = (ir.address(row.base, row.index),)
            fetch = ir.Foreign(f"{load.intrinsic}(&{{0:place}})", address, "own", type=wholes[row].type)
            yield ir.Declare(wholes[row], fetch, span=stmt.span)
        text = f"{{0}}.{vector.members[int(load.index.value)]}"
        yield changed(stmt, value=ir.Foreign(text, (ir.read(wholes[row]),), "none", type=load.type))
        written = defined(stmt) | (reads(stmt.base) if isinstance(stmt, ir.Store) else set())
        wholes = {other: whole for other, whole in wholes.items() if not reads(other) & written}
