"""Lets the author's own guard turn away the surplus threads of a packed launch.

    if (first >= threads) return;
    if (i + 7 < n) ...                    ->        if (i + 7 < n) ...

The launcher passes, as `n`, the lesser of that and the number of threads. A thread of the original launch is
below the one just when it is below the other, and a surplus thread never is. What comes before the guard only
works out variables, so a surplus thread may run it. Where `n` has other uses, or the bound is a product, the
entry takes the lesser itself. Until `in_authors_terms`, the lesser is its last parameter.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Node, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    find,
    meets,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import INT, UNSIGNED, Scalar, bits_of, is_enumeration, is_integer
from halfconv.passes.coordinates import POSITION, shares_a_block
from halfconv.passes.packing import Packed
from halfconv.passes.versions import without_newly_unread

MOST_CLAMPED = 0x7FFF0000  # Threads along x. An int then holds the position of each surplus thread too.


@dataclass(frozen=True, kw_only=True)
class Clamped(Packed):
    bound: Expr  # What the author's guard compares with. It must be positive.
    lowered: Symbol | None = (
        None  # That, if it is a parameter which must be no more than the threads along x.
    )


def packed_with_one_guard(function: Function, pack: Callable[[Function], Packed | None]) -> Packed | None:
    if found := _clamped(function):
        clamped, bound = found
        if (packed := pack(clamped)) and (lean := _unguarded(packed, clamped)):
            return Clamped(**vars(lean), bound=bound)
    return pack(function)


def _clamped(function: Function) -> tuple[Function, Expr] | None:
    body = function.body
    tells_more = any(one.axis != "x" or one.name == "gridDim" for one in find(body, ir.Coordinate))
    if tells_more or meets(body) or shares_a_block(function):
        return None
    code, changing, values = code_of(body), assigned(body), dict[Symbol, Expr]()
    for stmt in code:
        if not isinstance(stmt, ir.Declare) or not _is_harmless(stmt):
            break
        if stmt.value and stmt.symbol not in changing and is_integer(stmt.symbol.type):
            values[stmt.symbol] = rewrite(stmt.value, substitution(values))
    else:
        return None
    match stmt:
        case ir.If(test, then, ()) if code_of(then) == (ir.Return(),):
            joint, below, above = "||", ">=", "<="
        case ir.If(test, _, ()) if stmt is code[-1]:
            joint, below, above = "&&", "<", ">"
        case _:
            return None
    while isinstance(test, ir.Binary) and test.op == joint:
        test = test.left
    if not isinstance(test, ir.Binary) or test.op not in (below, above):
        return None
    index, limit = (test.left, test.right) if test.op == below else (test.right, test.left)
    bound = _bound(rewrite(limit, substitution(values)), set(function.parameters) - changing)
    if bound is None or not _is_position(index, values) or _is_compared_again(index, test, function):
        return None
    # A position that the author holds in 64 bits is compared in 32.
    index = _bare(index) if bits_of(_bare(index).type) == 32 else copied(POSITION)
    count = Symbol("active_threads", INT if index.type == INT else UNSIGNED, "parameter")
    guard = ir.binary(below, index, ir.read(count))
    guarded = tuple(rewrite(one, lambda node: guard if node is test else node) for one in body)
    body = without_newly_unread(guarded, body)
    return replace(function, parameters=(*function.parameters, count), body=body), bound


def _is_harmless(stmt: ir.Declare) -> bool:
    calls = any(call.function for call in find(stmt, ir.Call))
    divides = any(one.op in ("/", "%") and reads(one.right) for one in find(stmt, ir.Binary))
    return not calls and not divides and not contains(stmt, ir.Load, ir.Foreign, ir.Helper)


def _bare(value: Expr) -> Expr:
    return _bare(value.operand) if isinstance(value, ir.Convert) else value


def _is_whole_word(node: Node) -> bool:
    type_ = node.type if isinstance(node, Expr) else INT
    return is_integer(type_) and bits_of(type_) >= 32 and not is_enumeration(type_)


def _is_position(index: Expr, values: Mapping[Symbol, Expr]) -> bool:
    value = rewrite(index, substitution(values))
    is_named = any(one.name for one in find(value, ir.Literal))
    return (
        not is_named and all(map(_is_whole_word, walk(value))) and local_form(value) == local_form(POSITION)
    )


def _is_compared_again(index: Expr, guard: Expr, function: Function) -> bool:
    """Packing may then need to know how the author's bounds are related."""
    tests = (one for one in find(function.body, ir.Binary) if one.op in ir.COMPARISONS and one is not guard)
    return any(is_integer(one.left.type) and reads(one) & reads(index) for one in tests)


def _bound(limit: Expr, fixed: set[Symbol]) -> Expr | None:
    """As the host can work it out in any build. Where it is positive, it equals `limit`."""

    def is_known(node: Node) -> bool:
        match node:
            case ir.Read(symbol):
                return symbol in fixed
            case ir.Literal(_, None, text):
                return (text or "0")[0].isdigit()
            case ir.Binary("/", _, divisor):
                return isinstance(literal := _bare(divisor), ir.Literal) and literal.value > 0
            case ir.Binary(op):
                return op in ("+", "-", "*")
        return isinstance(node, ir.Convert)

    if not all(_is_whole_word(one) and not one.macro and is_known(one) for one in find(limit, ir.Expr)):
        return None
    while isinstance(limit, ir.Convert) and _greatest(limit) >= _greatest(limit.operand):
        limit = limit.operand
    return limit if reads(limit) and not isinstance(limit, ir.Convert) else None


def _greatest(value: Expr) -> int:
    assert isinstance(value.type, Scalar)
    return value.type.limits[1]


def _unguarded(packed: Packed, clamped: Function) -> Packed | None:
    """Less the number of threads, if only its own guard reads that."""
    *parameters, threads = packed.function.parameters
    if packed.shrinks != "grid" or packed.is_peeled or len(parameters) != len(clamped.parameters):
        return None
    readers = [stmt for stmt in packed.function.body if threads in reads(stmt)]
    match readers:
        case [ir.If(ir.Binary(">=", first, ir.Read(symbol)), (ir.Return(),), ()) as guard] if (
            symbol is threads
        ):
            body = tuple(stmt for stmt in packed.function.body if stmt is not guard)
            body = _with_early_exit(body, first, parameters[-1])
            return replace(packed, function=replace(packed.function, parameters=tuple(parameters), body=body))
    return None


def _with_early_exit(body: Body, first: Expr, count: Symbol) -> Body:
    """A surplus thread need not try each of its lanes."""
    last, copies = code_of(body)[-1], (stmt for stmt in body if isinstance(stmt, ir.Declare) and stmt.value)
    if not isinstance(last, ir.If) or not last.otherwise or count not in reads(last.condition):
        return body
    own = (one.symbol for one in copies if one.value == ir.converted(first, count.type))
    index = next((ir.read(one) for one in own if one not in assigned(body)), ir.converted(first, count.type))
    ragged = ir.If(ir.binary("<", copied(index), ir.read(count)), last.otherwise)
    return tuple(replace(last, otherwise=(ragged,)) if stmt is last else stmt for stmt in body)


def in_authors_terms(packed: Packed) -> Packed:
    """An entry's added parameter is the number of threads or nothing, so that it can be launched by hand."""
    if not isinstance(packed, Clamped):
        return packed
    (*parameters, active), body, bound = packed.function.parameters, packed.function.body, packed.bound
    lowered = bound.symbol if isinstance(bound, ir.Read) and "." not in bound.symbol.name else None
    lowered = None if lowered in reads(body) else lowered
    if lowered:
        lesser: Expr = ir.converted(bound, active.type)
    else:
        parameters.append(threads := Symbol("threads", UNSIGNED, "parameter"))
        is_less = ir.binary("<", copied(bound), ir.converted(ir.read(threads), bound.type))
        sides = (ir.converted(one, active.type) for one in (copied(bound), ir.read(threads)))
        lesser = ir.Select(is_less, *sides, type=active.type)
    if isinstance(lesser, ir.Read):
        body = rewrite_body(body, substitution({active: lesser}))
    else:
        local = replace(active, space="local", const=True)
        body = (ir.Declare(local, lesser), *rewrite_body(body, substitution({active: local})))
    function = replace(packed.function, parameters=tuple(parameters), body=body)
    return replace(packed, function=function, lowered=lowered)
