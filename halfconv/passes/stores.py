"""Says in the IR that a store rounds, for OpenCL devices that do narrow arithmetic in float.

    y[i] = hmul(a, x[i]);        ->        y[i] = half(float(hmul(a, x[i])));

That is the same value wherever the product is a half. Where it is a float, a later pass may keep it in a
register in place of reading `y[i]` back, and must get what memory would have given.
"""

from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Node
from halfconv.ir.traverse import find, rewrite_body
from halfconv.ir.types import FLOAT, is_narrow


def round_stores(function: Function) -> Function:
    def rule(node: Node) -> Node:
        if not isinstance(node, ir.Store) or not is_narrow(node.value.type):
            return node
        if isinstance(node.value, ir.Load | ir.Convert):
            return node
        return replace(node, value=ir.converted(ir.converted(node.value, FLOAT), node.value.type))

    computes = any(is_narrow(call.type) for call in find(function.body, ir.Call))
    return replace(function, body=rewrite_body(function.body, rule)) if computes else function
