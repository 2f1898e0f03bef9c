"""Writes the operations of cooperative groups' tiles as the shuffles and votes that they are made of.

    sum = reduce(warp, sum, plus<float>());     ->     for (int distance = 16; distance > 0; distance >>= 1)
                                                         sum += __shfl_xor_sync(0xffffffff, sum, distance);

The order of a reduction is that of CUDA's own header, so no bit changes.
"""

import re
from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol, binary, number, read
from halfconv.ir.traverse import assigned, find, map_bodies, operands, reads, rewrite_body, without_variables
from halfconv.ir.types import INT, UNSIGNED, Opaque, Scalar, common_type

_FULL_WARP = ir.Literal(0xFFFFFFFF, text="0xffffffff", type=UNSIGNED)


def without_groups(function: Function) -> Function:
    body = _body(function.body)
    while unused := {symbol for symbol in _described(body) if symbol not in reads(body)}:
        body = _without(body, unused)
    return replace(function, body=body)


def _body(body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        call = next((part for part in operands(stmt) if isinstance(part, ir.Collective)), None)
        if call is None or not isinstance(call.members.type, Opaque):
            result.append(map_bodies(stmt, _body))
            continue
        size = ir.converted(call.width, UNSIGNED)
        is_warp = isinstance(call.width, ir.Literal) and not call.width.name and call.width.value == ir.WARP
        lane = binary("%", ir.coordinate("threadIdx", ir.ALL_AXES), number(ir.WARP, UNSIGNED))
        start = binary("*", binary("/", lane, size), size)
        ones = binary(">>", _FULL_WARP, binary("-", number(ir.WARP, UNSIGNED), size))
        plain = replace(call, members=_FULL_WARP if is_warp else binary("<<", ones, start), macro=None)
        if isinstance(stmt, ir.Evaluate):
            result += [] if call.op in ir.REDUCTIONS else [replace(stmt, call=plain)]
            continue
        assert isinstance(stmt, ir.Declare | ir.Assign)
        value: Expr = plain
        if call.op in ir.REDUCTIONS:
            total = Symbol("reduced", call.type)
            result += [ir.Declare(total, call.arguments[0], span=stmt.span), _reduction(plain, total)]
            value = read(total)
        elif call.op == "ballot" and not is_warp:
            votes = Symbol("votes", call.type, const=True)
            result.append(ir.Declare(votes, plain, span=stmt.span))
            value = binary(">>", read(votes), start)
        result.append(replace(stmt, value=value))
    return tuple(result)


def _reduction(call: ir.Collective, total: Symbol) -> ir.Loop:
    assert isinstance(total.type, Scalar)
    distance, other = Symbol("distance", INT), Symbol("other", total.type, const=True)
    combined: Expr
    if call.op == "plus":
        common = common_type(total.type, total.type)
        combined = ir.converted(
            binary("+", *(ir.converted(read(one), common) for one in (total, other))), total.type
        )
    else:
        lesser, greater = (other, total) if call.op == "less" else (total, other)
        test = binary("<", read(lesser), read(greater))
        combined = ir.Select(test, read(other), read(total), type=total.type)
    exchange = replace(call, op="shfl_xor", arguments=(read(total), read(distance)))
    return ir.Loop(
        (ir.Declare(distance, binary("/", ir.converted(call.width, INT), number(2))),),
        binary(">", read(distance), number(0)),
        (ir.Declare(other, exchange), ir.Assign(total, combined, sugar="op=")),
        (ir.Assign(distance, binary(">>", read(distance), number(1)), sugar="op="),),
        pragma="unroll",
        span=call.span,
    )


def _described(body: Body) -> list[Symbol]:
    """The opaque variables whose declarations do nothing, such as groups."""
    inert = (stmt for stmt in find(body, ir.Declare) if stmt.value and not ir.has_effects(stmt.value))
    return [
        stmt.symbol
        for stmt in inert
        if isinstance(stmt.symbol.type, Opaque) and stmt.symbol not in assigned(body)
    ]


def _without(body: Body, unused: set[Symbol]) -> Body:
    """The author's `warp.size()` gives way to what it stands for."""
    names = re.compile(rf"\b({'|'.join(re.escape(symbol.name) for symbol in unused)})\b")

    def rule(node: Node) -> Node:
        if isinstance(node, ir.Literal) and names.search(node.text or ""):
            node = replace(node, text=None)
        return (
            replace(node, macro=None) if isinstance(node, Expr) and names.search(node.macro or "") else node
        )

    return rewrite_body(without_variables(body, unused), rule)
