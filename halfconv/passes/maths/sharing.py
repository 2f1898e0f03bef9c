"""Names the 16-bit values that are worked out twice, or on every trip of a loop.

    a = half_erf(d) * s;                const __half d_erf = half_erf(d);
    b = half_erf(d) * k;        ->      a = d_erf * s;
                                        b = d_erf * k;

CUDA's 16-bit operations are blocks of assembly, which its optimiser neither merges nor hoists. They have no
effects, so working one out early changes nothing.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import contains, defined, find, map_bodies, map_operands, operands, reads, walk
from halfconv.ir.types import is_narrow
from halfconv.passes.elementwise import divides_integers


def share_values(function: Function) -> Function:
    return replace(function, body=_shared(function.body))


def _shared(body: Body) -> Body:
    counts, rest = Counter(_candidates(body)), list(body)
    if not counts:
        return body
    result: list[Stmt] = []
    while rest:
        if found := _next_value(rest, counts):
            value, reach = found
            symbol = Symbol(_name_for(value), value.type, const=True)
            named = [_replaced(stmt, value, symbol) for stmt in rest[:reach]]
            rest[:reach] = [ir.Declare(symbol, value, span=value.span), *named]
            counts = Counter(_candidates(rest))
        elif isinstance(stmt := rest.pop(0), ir.Loop):  # Its header takes no declaration.
            result.append(replace(stmt, body=_shared(stmt.body)))
        else:
            result.append(map_bodies(stmt, _shared))
    return tuple(result)


def _next_value(rest: list[Stmt], counts: Counter[Expr]) -> tuple[Expr, int] | None:
    """One to declare before the first statement, and how many statements it serves."""
    first = rest[0]
    if isinstance(first, ir.Loop):
        changing = defined(first)
        return next(((one, 1) for one in _candidates([first]) if not reads(one) & changing), None)
    for value in _candidates(operands(first)):
        if counts[value] > 1 and not reads(value) & defined(rest):
            return value, len(rest)
    return None


def _candidates(tree: Sequence[Node]) -> Iterator[Expr]:
    """Outer ones first."""
    for node in walk(tree):
        if isinstance(node, ir.Call | ir.Convert) and is_narrow(node.type) and reads(node):
            is_pure = not contains(node, ir.Load, ir.Foreign, ir.Helper) and not divides_integers(node)
            is_own = all(one.space in ("local", "parameter") for one in reads(node))
            if is_pure and is_own and not any(call.function for call in find(node, ir.Call)):
                yield node


def _replaced(stmt: Stmt, value: Expr, symbol: Symbol) -> Stmt:
    def visit(expr: Expr) -> Expr:
        return ir.read(symbol) if expr == value else map_operands(expr, visit)

    def inside(body: Body) -> Body:
        return tuple(_replaced(one, value, symbol) for one in body)

    return map_bodies(map_operands(stmt, visit), inside)


def _name_for(value: Expr) -> str:
    operation = next((call.op for call in find(value, ir.Call) if call.op != "convert"), None)
    return f"{next(find(value, ir.Read)).symbol.name.replace('.', '_')}_{operation or 'rounded'}"
