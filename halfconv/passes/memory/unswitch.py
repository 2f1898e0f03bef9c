"""Takes the tests for overlapping arguments out of loops.

    for (j = 0; j < n; j++) {                  if (y_is_aliased) {
      y_value += a[j];                ->         for (j = 0; j < n; j++) { y_value += a[j]; y[i] = y_value; }
      if (y_is_aliased) y[i] = y_value;        } else {
    }                                            for (j = 0; j < n; j++) y_value += a[j];
                                               }

The flags are constant in the loop, so the usual path has neither the tests nor the stores.
"""

from dataclasses import replace

from halfconv.analysis.aliasing import alias_flags, needs_flag
from halfconv.analysis.overlap import any_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    Tree,
    copied_body,
    declared,
    find,
    map_bodies,
    meets,
    reads,
    without_variables,
)


def unswitch(function: Function) -> Function:
    flags = alias_flags(function.body)
    return replace(function, body=_body(function.body, flags)) if flags else function


def usual_path(function: Function) -> Function:
    """As if no test could find an overlap. It is for judging a kernel, never for running it."""
    flags = alias_flags(function.body)
    return replace(function, body=without_variables(_settled(function.body, flags, holds=False), flags))


def can_be_doubled(tree: Tree) -> bool:
    """Whether threads may take different copies of it. Assembly may hold a label, or wait for others."""
    is_lone = not any(one.effects == "any" for one in find(tree, ir.Foreign))
    return is_lone and not meets(tree) and not any(symbol.space == "shared" for symbol in declared(tree))


def _body(body: Body, flags: set[Symbol]) -> Body:
    result: list[Stmt] = []
    for stmt in (_statement(one, flags) for one in body):
        match result[-1:], stmt:
            case [ir.If(earlier, first, ())], ir.If(test, then) if earlier == test and needs_flag(
                test, flags
            ):
                result[-1] = replace(stmt, then=first + then)
            case _:
                result.append(stmt)
    return tuple(result)


def _statement(stmt: Stmt, flags: set[Symbol]) -> Stmt:
    if isinstance(stmt, ir.If) and needs_flag(stmt.condition, flags):
        return replace(stmt, otherwise=_body(stmt.otherwise, flags))
    if isinstance(stmt, ir.Loop) and can_be_doubled(stmt):
        outer = flags - set(declared(stmt))
        tests = (one.condition for one in find(stmt, ir.If) if needs_flag(one.condition, outer))
        if used := sorted(reads(tests) & outer, key=lambda flag: flag.name):
            (usual,) = _settled(copied_body((stmt,)), set(used), holds=False)
            rare = _settled((stmt,), set(used), holds=True) if len(used) == 1 else (stmt,)
            return ir.If(any_of(map(ir.read, used)), rare, (_statement(usual, flags),), span=stmt.span)
    return map_bodies(stmt, lambda inner: _body(inner, flags))


def _settled(body: Body, flags: set[Symbol], holds: bool) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        stmt = map_bodies(stmt, lambda inner: _settled(inner, flags, holds))
        if not isinstance(stmt, ir.If) or not needs_flag(stmt.condition, flags):
            result.append(stmt)
        elif not holds:
            result += stmt.otherwise
        else:
            result += stmt.then if isinstance(stmt.condition, ir.Read) else (stmt,)
    return tuple(result)
