"""Sees through floats that are moved as integers, so that their buffer can still be narrowed.

int4 bits = *(int4 *)p;                     float bits_x = ((float4 *)p)->x; ...
memcpy(values, &bits, 16);        ->        values[0] = bits_x; ...
"""

from dataclasses import replace

from halfconv.frontend.clang import Cursor
from halfconv.frontend.values import Stored, decayed, element_at
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Symbol
from halfconv.ir.traverse import changed, copied, find, operands, rewrite_body, walk
from halfconv.ir.types import FLOAT, INT, UNSIGNED, Array, Pointer, Type, Vector, innermost

_CASTS = {
    (FLOAT, INT): "__float_as_int",
    (FLOAT, UNSIGNED): "__float_as_uint",
    (INT, FLOAT): "__int_as_float",
    (UNSIGNED, FLOAT): "__uint_as_float",
}
_FLOAT_VECTORS = {
    f"{sign}int{length}": Array(FLOAT, length, Vector(f"float{length}", tuple("xyzw"[:length]), length))
    for sign in ("", "u")
    for length in (2, 4)
}


def can_bit_cast(source: Type, target: Type) -> bool:
    return source == target or (source, target) in _CASTS


def bit_cast(value: Expr, type_: Type) -> Expr:
    if value.type == type_:
        return value
    if (inner := _uncast(value)) and inner.type == type_:
        return inner
    name = _CASTS[value.type, type_]  # type: ignore[index]
    return ir.Call(name, (value,), "bits", type=type_, span=value.span)


def as_floats(struct: Expr, cursor: Cursor) -> list[Expr] | None:
    """The floats that an integer vector in memory really is, if a cast of their address made it."""
    if not isinstance(struct, Stored) or not isinstance(cast := struct.base, ir.Convert):
        return None
    vector, type_ = _FLOAT_VECTORS.get(struct.shape.name), cast.type
    source = decayed(cast.operand)
    if vector is None or struct.shape.declaration.is_users or struct.offset or not isinstance(type_, Pointer):
        return None
    if type_.element != struct.shape.declaration.element_type or not isinstance(source, Pointer):
        return None
    if innermost(source) != FLOAT or isinstance(source.element, Pointer):
        return None
    base = replace(cast, type=replace(type_, element=vector), macro=None)
    rows = (element_at(copied(base), copied(struct.index), cursor) for _ in range(vector.length))
    return [ir.load(row, ir.number(position), cursor.span) for position, row in enumerate(rows)]


def without_bit_casts(body: Body, generated: set[Symbol]) -> Body:
    """Makes floats of the generated variables that only carry a float's bits."""
    if not any(_uncast(call) for call in find(body, ir.Call)):
        return body
    carriers = {symbol for symbol in generated if symbol.type in (INT, UNSIGNED)}
    while unfit := _unfit(body, carriers):
        carriers -= unfit
    floats = {symbol: replace(symbol, type=FLOAT) for symbol in carriers}
    generated.update(floats.values())

    def rule(node: Node) -> Node:
        match node:
            case ir.Read(symbol) if symbol in floats:
                return bit_cast(ir.read(floats[symbol]), symbol.type)
            case ir.Declare(symbol, value) | ir.Assign(symbol, value) if symbol in floats:
                return changed(node, symbol=floats[symbol], value=value and bit_cast(value, FLOAT))
            case ir.Call() if inner := _uncast(node):
                return bit_cast(inner, node.type) if _uncast(inner) else node
        return node

    return rewrite_body(body, rule)


def _uncast(value: Expr) -> Expr | None:
    is_cast = isinstance(value, ir.Call) and value.op == "bits" and value.name in _CASTS.values()
    return value.arguments[0] if isinstance(value, ir.Call) and is_cast else None


def _unfit(body: Body, carriers: set[Symbol]) -> set[Symbol]:
    unfit: set[Symbol | None] = set()
    for node in walk(body):
        is_move = isinstance(node, ir.Call) and _uncast(node) is not None
        if isinstance(node, ir.Declare | ir.Assign) and node.symbol in carriers and node.value:
            is_move = isinstance(node.value, ir.Read) and node.value.symbol in carriers
            unfit |= set() if is_move or _uncast(node.value) else {node.symbol}
        if isinstance(node, ir.Atomic):
            unfit.add(node.symbol)
        if not is_move:
            unfit |= {one.symbol for one in operands(node) if isinstance(one, ir.Read)}
    return {symbol for symbol in carriers if symbol in unfit}
