"""Tells the bits that only take a float to an atomic from those that are looked at.

    atomic_cmpxchg((__global uint *)sum, as_uint(old), as_uint(old + x[i]))

OpenCL C has no atomic sum of floats, so this stands for one. What it stores is a float again, and so `x` need
not stay float, as it must where its bits are read. The cast becomes a `Foreign`, whose operand is still
computed in float.
"""

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Symbol
from halfconv.ir.traverse import changed, find, operands, reads, rewrite_body, walk
from halfconv.ir.types import Pointer, innermost, is_floating, is_integer


def with_floats_exchanged(body: Body) -> Body:
    exchanges = [one for one in find(body, ir.Atomic) if one.name.endswith("xchg")]
    if not exchanges:
        return body
    punned = {one.symbol for one in find(body, ir.Declare) if one.value and _is_punned(one.value)}
    exchanges = [one for one in exchanges if _is_punned(one.base) or reads(one.base) & punned]
    stored = [one.arguments[-1] for one in exchanges]
    carriers = {one.symbol for one in stored if isinstance(one, ir.Read)} - _looked_at(body, exchanges)

    def rule(node: Node) -> Node:
        match node:
            case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value) if symbol in carriers:
                return changed(node, value=_carried(value))
            case ir.Atomic(arguments=(*others, value)) if node in exchanges:
                return changed(node, arguments=(*others, _carried(value)))
        return node

    return rewrite_body(body, rule)


def _is_punned(pointer: Expr) -> bool:
    casts = (one for one in find(pointer, ir.Convert) if isinstance(one.type, Pointer))
    return any(is_floating(innermost(one.operand.type)) for one in casts)


def _looked_at(body: Body, exchanges: list[ir.Atomic]) -> set[Symbol]:
    """The variables that are read for anything but an exchange, or to be a float again."""
    users = (
        node
        for node in walk(body)
        if not (isinstance(node, ir.Atomic) and node in exchanges)
        and not (isinstance(node, ir.Call) and node.op == "bits" and is_floating(node.type))
    )
    return {one.symbol for user in users for one in operands(user) if isinstance(one, ir.Read)}


def _carried(value: Expr) -> Expr:
    if isinstance(value, ir.Call) and value.op == "bits" and is_integer(value.type):
        return ir.Foreign(f"{value.name}({{0}})", value.arguments, "none", type=value.type, span=value.span)
    return value
