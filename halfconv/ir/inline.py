"""Expands a call in place."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from halfconv.ir.exits import code_of, without_returns
from halfconv.ir.nodes import (
    FALSE,
    NULL,
    TRUE,
    AddressOf,
    Assign,
    Binary,
    Body,
    Call,
    Convert,
    Coordinate,
    Declare,
    Expr,
    Function,
    Literal,
    Load,
    Node,
    Read,
    Return,
    Stmt,
    Store,
    Symbol,
    number,
    read,
)
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import BOOL, VOID, Pointer

SMALL = 2000  # Nodes in a function that is inlined, or seen through, by choice.


@lru_cache(maxsize=256)
def size_of(function: Function) -> int:
    """In nodes, with every call expanded."""
    calls = (call.function for call in find(function.body, Call) if call.function)
    return sum(1 for _ in walk(function.body)) + sum(map(size_of, calls))


def is_small(function: Function) -> bool:
    return size_of(function) <= SMALL


def is_one_expression(function: Function) -> bool:
    code = code_of(function.body)
    return len(code) == 1 and isinstance(code[0], Return)


def with_arguments(
    arguments: Mapping[Symbol, Expr], body: Body, result: Expr | None
) -> tuple[Body, Body, Expr | None]:
    """Gives each parameter its argument: in place of its uses, or else in a declaration that comes first."""
    tree = (*body, result) if result else body
    changing, uses = assigned(tree), Counter(node.symbol for node in find(tree, Read))
    exposed = changing | {node.symbol for node in find(arguments.values(), AddressOf)}
    is_one_step = not code_of(body) or (len(code_of(body)) == 1 and isinstance(code_of(body)[0], Return))
    values: dict[Symbol, Expr] = {}
    setup: list[Stmt] = []
    for parameter, argument in arguments.items():
        is_cheap = _is_trivial(argument) or (is_one_step and uses[parameter] <= 1)
        if parameter not in changing and (
            not uses[parameter] or (is_cheap and not reads(argument) & exposed)
        ):
            values[parameter] = argument
        else:
            setup.append(Declare(parameter, argument, span=argument.span))
    substitute = substitution(values)

    def rule(node: Node) -> Node:
        return _through_address(substitute(node))

    # A body is expanded again at each level of calls, so one that needs no change is not rebuilt.
    is_same = not any(uses[parameter] for parameter in values) and not contains(body, AddressOf)
    return tuple(setup), body if is_same else rewrite_body(body, rule), result and rewrite(result, rule)


def expand(function: Function, arguments: Sequence[Expr]) -> tuple[Body, Expr | None]:
    """The statements that do the call's work, and the expression for its result."""
    own = (*function.parameters, *declared(function.body))
    fresh = {symbol: _fresh(symbol) for symbol in own if symbol.space != "shared"}
    given = {fresh[parameter]: value for parameter, value in zip(function.parameters, arguments, strict=True)}
    setup, body, _ = with_arguments(given, rewrite_body(function.body, substitution(fresh)), None)
    if function.result == VOID:
        return (*setup, *without_returns(body)), None
    *work, last = code_of(body) or (None,)
    if isinstance(last, Return) and last.value is not None and not contains(body[: len(body) - 1], Return):
        if not work and not contains(last.value, Load):
            return setup, last.value
        # A later call in the same expression may write what this one read, so the value is held.
        result = Symbol(f"{function.name}_result", function.result, const=True)
        return (*setup, *body[:-1], Declare(result, last.value, span=last.span)), read(result)
    result = Symbol(f"{function.name}_result", function.result)
    return (*setup, Declare(result), *without_returns(body, result)), read(result)


def as_expression(function: Function, arguments: Sequence[Expr]) -> Expr:
    """The value of a function that is one `return`, given arguments that may be evaluated again."""
    (only,) = code_of(function.body)
    assert isinstance(only, Return) and only.value is not None
    return rewrite(only.value, substitution(dict(zip(function.parameters, arguments, strict=True))))


def _fresh(symbol: Symbol) -> Symbol:
    # The author's name for the type may be a template parameter, or out of scope at the call.
    return replace(symbol, space="local", authored=False, spelling=None, restrict=False)


def _is_trivial(argument: Expr) -> bool:
    if isinstance(argument, Convert):
        return _is_trivial(argument.operand) and not isinstance(argument.type, Pointer)
    return isinstance(argument, Literal | Read | Coordinate | AddressOf) and argument != NULL


def _through_address(node: Node) -> Node:
    """`*&x` is `x`, and `&x` is not null."""
    match node:
        case Convert(AddressOf()) if node.type == BOOL:
            return TRUE
        case Binary("==" | "!=" as op, AddressOf(), null) if null == NULL:
            return TRUE if op == "!=" else FALSE
        case Load(AddressOf(symbol), index) if index == number(0):
            return replace(read(symbol), span=node.span)
        case Store(AddressOf(symbol), index, value) if index == number(0):
            return Assign(symbol, value, span=node.span, sugar=node.sugar)
    return node
