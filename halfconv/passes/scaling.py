"""Stores a buffer's values over a power of two, which brings them into half's range with all its digits.

    p[i] = 287.05f * d[i] * t[i];        ->        p[i] = 287.05f * d[i] * t[i] * 0.0625f;
    sum += p[j];                                   sum += p[j] * 16.0f;

Both products are exact in float, so the kernel computes what it did before.
"""

from collections.abc import Mapping
from dataclasses import replace

from halfconv.analysis.buffers import Buffers
from halfconv.diagnostics import Unsupported
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node
from halfconv.ir.traverse import rewrite_body
from halfconv.ir.types import FLOAT


def scaled(function: Function, exponents: Mapping[str, int]) -> Function:
    """`exponents` are by buffer."""
    if not exponents:
        return function
    buffers = Buffers(function)

    def exponent_of(access: ir.Load | ir.Store) -> int:
        reached = buffers.of(access.base)
        found = {exponents.get(one.name, 0) if one.space == "parameter" else 0 for one in reached}
        value = access.value if isinstance(access, ir.Store) else access
        if len(found) > 1 or (any(found) and value.type != FLOAT):
            raise Unsupported("an access to a scaled buffer is not to one of its floats alone", access.span)
        return found.pop() if found else 0

    def rule(node: Node) -> Node:
        match node:
            case ir.Load():
                return _times(node, exponent_of(node))
            case ir.Store():
                exponent = exponent_of(node)
                return replace(node, value=_times(node.value, -exponent), sugar=None) if exponent else node
            case ir.Helper("refreshed", (value, ir.Binary("*", ir.Load() as element))):
                exponent = exponent_of(element)
                return _times(replace(node, arguments=(_times(value, -exponent), element)), exponent)
        return node

    return replace(function, body=rewrite_body(function.body, rule))


def _times(value: Expr, exponent: int) -> Expr:
    return ir.binary("*", value, ir.number(2.0**exponent, FLOAT)) if exponent else value
