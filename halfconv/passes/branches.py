"""Reshapes branches so that the accesses in and around them can be wide.

    if (x[i] > 0) y[i] = a;                  float y_value;
    else y[i] = b;                    ->     if (x[i] > 0) y_value = a; else y_value = b;
                                             y[i] = y_value;

A load behind `&&` or `?:` may be out of bounds for a lane that does not reach it, so it cannot be made
wide there. As the body of an `if`, it is wide whenever all lanes agree.
"""

from dataclasses import replace
from functools import partial

from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import contains, defined, map_bodies, map_operands, reads
from halfconv.ir.types import is_floating


def expose_accesses(function: Function) -> Function:
    return replace(function, body=_body(function.body))


def _body(body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, ir.Loop):
            result.append(replace(stmt, body=_body(stmt.body)))
        elif isinstance(stmt, ir.If):
            result += _branch(stmt)
        else:
            stmt = map_operands(stmt, partial(_guarded_loads, ahead=result))
            result.append(map_bodies(stmt, _body))
    return tuple(result)


def _branch(stmt: ir.If) -> Body:
    match stmt:
        case ir.If(ir.Binary("&&", left, right), then, ()) if contains(right, ir.Load) and not contains(
            left, ir.Load
        ):
            return (replace(stmt, condition=left, then=_branch(replace(stmt, condition=right))),)
        case ir.If(condition, then, otherwise) if _tests_data(condition):
            store = _last_store(then)
            if store and otherwise and _ends_with((stmt,), store) and not contains(stmt, ir.Break):
                place = store.base, store.index
                if not reads(place) & defined(stmt) and not contains(place, ir.Load):
                    value = Symbol(f"{min(s.name for s in reads(store.base))}_value", store.value.type)
                    merged = replace(store, value=ir.read(value), sugar=None)
                    return ir.Declare(value), *_body(_assigning((stmt,), value)), merged
    return (map_bodies(stmt, _body),)


def _tests_data(condition: Expr) -> bool:
    return contains(condition, ir.Load) or any(is_floating(symbol.type) for symbol in reads(condition))


def _last_store(body: Body) -> ir.Store | None:
    last = next(reversed(code_of(body)), None)
    return _last_store(last.then) if isinstance(last, ir.If) else last if isinstance(last, ir.Store) else None


def _ends_with(body: Body, store: ir.Store) -> bool:
    last = next(reversed(code_of(body)), None)
    if isinstance(last, ir.If):
        return _ends_with(last.then, store) and _ends_with(last.otherwise, store)
    return isinstance(last, ir.Store) and (last.base, last.index) == (store.base, store.index)


def _assigning(body: Body, value: Symbol) -> Body:
    last = code_of(body)[-1]
    if isinstance(last, ir.Store):
        new: Stmt = ir.Assign(value, last.value, span=last.span)
    else:
        new = map_bodies(last, lambda branch: _assigning(branch, value))
    return tuple(new if stmt is last else stmt for stmt in body)


def _guarded_loads(expr: Expr, ahead: list[Stmt]) -> Expr:
    match expr:
        case ir.Select(test, chosen, other) if is_floating(expr.type) and contains((chosen, other), ir.Load):
            if _tests_data(test):
                return expr  # Lanes will seldom agree about data.
            value = Symbol("chosen", expr.type)
            then, otherwise = (_body((ir.Assign(value, side, span=expr.span),)) for side in (chosen, other))
            ahead += [ir.Declare(value), ir.If(test, then, otherwise, span=expr.span)]
            return ir.read(value)
        case ir.Select() | ir.Binary("&&" | "||"):
            return expr
    return map_operands(expr, lambda operand: _guarded_loads(operand, ahead))
