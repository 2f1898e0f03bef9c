"""Expands a call in place."""

from collections.abc import Sequence, Set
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
from halfconv.ir.traverse import assigned, contains, declared, find, rewrite, rewrite_body, substitution, walk
from halfconv.ir.types import BOOL, VOID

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


def expand(
    function: Function, arguments: Sequence[Expr], by_name: Set[int] = frozenset()
) -> tuple[Body, Expr | None]:
    """The statements that do the call's work, and the expression for its result.

    The arguments at the positions `by_name` are bound to references, and are read anew at each use.
    One that the function assigns to must be a variable.
    """
    values: dict[Symbol, Expr | Symbol] = {symbol: _fresh(symbol) for symbol in declared(function.body)}
    changing = assigned(function.body)
    bound = ((function.parameters[position], arguments[position]) for position in by_name)
    written = {name: to.symbol for name, to in bound if name in changing and isinstance(to, Read)}
    exposed = {*(node.symbol for node in find(arguments, AddressOf)), *written.values()}
    setup: list[Stmt] = []
    for position, (parameter, argument) in enumerate(zip(function.parameters, arguments, strict=True)):
        uses = sum(node.symbol is parameter for node in find(function.body, Read))
        stable = not any(node.symbol in exposed for node in find(argument, Read))
        cheap = _is_trivial(argument) or (is_one_expression(function) and uses <= 1)
        if parameter in written:
            values[parameter] = written[parameter]
        elif position in by_name or (parameter not in changing and (not uses or (stable and cheap))):
            values[parameter] = argument
        else:
            values[parameter] = copy = _fresh(parameter)
            setup.append(Declare(copy, argument, span=argument.span))

    rename = substitution(values)
    body = rewrite_body(function.body, lambda node: _through_address(rename(node)))
    if function.result == VOID:
        return (*setup, *without_returns(body)), None
    *work, last = code_of(body) or (None,)
    if isinstance(last, Return) and last.value is not None and not contains(body[: len(body) - 1], Return):
        if not work and not contains(last.value, Load):
            return tuple(setup), last.value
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
        return _is_trivial(argument.operand)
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
