"""Fuses a 16-bit product with the one sum that takes it.

    __half scaled = __hmul_rn(a, x);
    y[i] = __hsub_rn(c, scaled);            ->        y[i] = __hfma(__hneg(a), x, c);

That drops a rounding and adds none. The compiler cannot do it: every 16-bit operation is written with its
rounding, so that all entries give the same bits.
"""

from collections import Counter
from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    changed,
    contains,
    find,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import FLOAT, is_narrow
from halfconv.passes.maths.terms import number, plain_value

_WRITE = (ir.Store, ir.Atomic, ir.Barrier, ir.Foreign, ir.Collective, ir.Evaluate)
_JUMPS = (ir.Break, ir.Continue)


def fuse_products(function: Function) -> Function:
    if not any(_is(call, "mul") for call in find(function.body, ir.Call)):
        return function
    uses = Counter(one.symbol for one in find(function.body, ir.Read))
    return replace(function, body=rewrite_body(_forwarded(function.body, uses), _fused))


def _is(node: Node, *names: str) -> bool:
    return isinstance(node, ir.Call) and node.op is not None and node.name in names and is_narrow(node.type)


def _negated(value: Expr) -> Expr:
    if _is(value, "neg"):
        return operands(value)[0]
    return _sign_absorbed(value) or ir.Call("neg", (value,), "neg", type=value.type, span=value.span)


def _sign_absorbed(value: Expr) -> Expr | None:
    """Its negative, if constants or arguments can take the sign."""
    parts = operands(value)
    if isinstance(value, ir.Convert) and parts[0].type == FLOAT and _is_set_at_launch(value):
        return changed(
            value,
            operand=number(-plain)
            if (plain := plain_value(parts[0]))
            else ir.Unary("-", parts[0], type=FLOAT),
        )
    if _is(value, "mul", "fma"):
        last = [_sign_absorbed(part) for part in parts[2:]]
        for position in range(2):
            if all(last) and (factor := _sign_absorbed(parts[position])):
                return changed(value, arguments=(*parts[:position], factor, *parts[position + 1 : 2], *last))
    return None


def _is_set_at_launch(value: Expr) -> bool:
    is_pure = not contains(value, ir.Load, ir.Coordinate, ir.Foreign, ir.Helper)
    return is_pure and all(one.space == "parameter" for one in reads(value))


def _factors(term: Expr) -> tuple[Expr, Expr] | None:
    if _is(term, "neg") and (inner := _factors(operands(term)[0])):
        return _negated(inner[0]), inner[1]
    return (operands(term)[0], operands(term)[1]) if _is(term, "mul") else None


def _fused(node: Node) -> Node:
    if _is(node, "fma"):
        return map_operands(node, lambda part: _negated(operands(part)[0]) if _is(part, "neg") else part)
    if isinstance(node, ir.Call) and _is(node, "add", "sub"):
        left, right = node.arguments
        right = _negated(right) if node.name == "sub" else right
        for term, other in ((left, right), (right, left)):
            if factors := _factors(term):
                return changed(node, name="fma", op="fma", arguments=(*factors, other))
    return node


def _forwarded(body: Body, uses: Counter[Symbol]) -> Body:
    """Each product moves into its sum, if that is later in the same list and nothing else reads it."""
    result = [map_bodies(stmt, lambda inner: _forwarded(inner, uses)) for stmt in body]
    for position in reversed(range(len(result))):
        stmt = result[position]
        if not isinstance(stmt, ir.Declare | ir.Assign) or not stmt.value or not _factors(stmt.value):
            continue
        symbol, later = stmt.symbol, result[position + 1 :]
        gap = next((k for k, one in enumerate(later) if symbol in reads(one) | assigned(one)), None)
        if gap is None or not _adds_once(later[gap], symbol) or _outdates(later[:gap], stmt.value):
            continue
        user = rewrite(later[gap], substitution({symbol: stmt.value}))
        if isinstance(user, ir.Assign) and user.symbol is symbol and not contains(later[:gap], *_JUMPS):
            is_first = isinstance(stmt, ir.Declare)
            user = replace(stmt, value=user.value) if is_first else replace(user, sugar=None)
        elif uses[symbol] > 1 or not isinstance(stmt, ir.Declare) or symbol in assigned(later):
            continue
        result[position : position + gap + 2] = [*later[:gap], user]
    return tuple(result)


def _adds_once(stmt: Stmt, symbol: Symbol) -> bool:
    if not isinstance(stmt, ir.Declare | ir.Assign | ir.Store):
        return False
    read = ir.read(symbol)
    sums = [node for node in walk(stmt) if _is(node, "add", "sub") and read in operands(node)]
    is_only = sum(node == read for node in find(stmt, ir.Read)) == 1
    return is_only and any(not any(map(_factors, operands(total))) for total in sums)


def _outdates(between: list[Stmt], value: Expr) -> bool:
    writes = contains(value, ir.Load, ir.Helper) and contains(between, *_WRITE)
    return writes or bool(reads(value) & assigned(between))
